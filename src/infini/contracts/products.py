"""Matrix products. They accumulate in float32, or in float64 if an operand is."""

import functools
import math
from collections.abc import Iterator, Sequence

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Tolerance, contract
from infini.core.dtypes import DType
from infini.core.samples import Array, Case, Draw, Workload, case
from infini.core.tensor import Shape, Tensor

_TOLERANCE = Tolerance(1e-4, 1e-2, 1e-2)
_INTEGERS = (dtypes.int8, dtypes.int16, dtypes.int32, dtypes.int64, dtypes.uint8)
_NUMBERS = (*dtypes.FLOATS, *_INTEGERS, dtypes.complex64, dtypes.complex128)


def _output_dtypes(first: Tensor, *others: Tensor | None) -> Sequence[DType]:
    """Floats mix freely. Only the PyTorch slot has other dtypes, and there all are the same."""
    if first.dtype.is_float:
        checks.floats(first, *others)
        return dtypes.FLOATS
    checks.dtype_in(first, _NUMBERS)
    checks.same_dtype(first, *others)
    return ()


def _batch(left: Tensor, right: Tensor) -> Shape:
    batch = checks.broadcast(left.shape[:-2], right.shape[:-2])
    if batch is None:
        rule = f"leading axes that broadcast with {left.shape[:-2]} of `{left.name}`"
        checks.refuse(right.name, rule, f"shape {right.shape}")
    return batch


def _same_depth(left: Tensor, depth: int, right: Tensor, axis: int) -> None:
    rule = f"a size of {depth} on axis {axis} to match `{left.name}`"
    checks.require(right.shape[axis] == depth, right.name, rule, f"shape {right.shape}")


@contract("input, weight, bias?, out", tolerance=_TOLERANCE)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """`out = input @ weight.T + bias`, for `input` of `[..., K]` and `weight` of `[N, K]`.

    `weight`, `bias` and a given `out` may each have another float dtype than `input`. Integer
    and complex tensors, all of one dtype, run in the PyTorch slot.
    """
    allowed = _output_dtypes(input, weight, bias)
    checks.rank(input, 1, math.inf)
    checks.shape(weight, (None, input.shape[-1]), like=input)
    checks.shape(bias, weight.shape[:1], like=weight)
    checks.output(out, (*input.shape[:-1], weight.shape[0]), input.dtype, also=allowed)


def _linear_arguments(
    draw: Draw, rows: tuple[int, ...], width: int, depth: int
) -> dict[str, object]:
    weight = draw.normal(width, depth, scale=max(depth, 1) ** -0.5)
    return {"input": draw.normal(*rows, depth), "weight": weight}


@linear.cases
def _linear_cases(draw: Draw) -> Iterator[Case]:
    sizes = [
        ((), 5, 7),
        ((0,), 4, 8),
        ((3,), 9, 0),
        ((40,), 9, 0),
        ((1,), 1001, 576),
        ((2, 3), 33, 70),
    ]
    sizes += [((7,), 6, 131), ((17,), 50, 33), ((77,), 301, 1100), ((3, 150), 19, 64)]
    for rows, width, depth in sizes:
        arguments = _linear_arguments(draw, rows, width, depth)
        yield case(f"{rows} x {width} x {depth}", **arguments, bias=draw.normal(width))
    for count in (2, 50):
        yield Case(f"{count} rows, no bias", _linear_arguments(draw, (count,), 21, 100))
        weight = draw.normal(21, 100, scale=0.1, dtype=dtypes.bfloat16)
        yield case(f"{count} rows, bfloat16 weight", input=draw.normal(count, 100), weight=weight)


@linear.workloads
def _linear_workloads(draw: Draw) -> Iterator[Workload]:
    sizes = [(rows, 4096, 4096) for rows in (1, 4, 16, 77, 128, 512)]
    for rows, width, depth in [*sizes, (1, 3072, 576), (512, 3072, 576), (300, 3420, 1280)]:
        make = functools.partial(_linear_arguments, draw, (rows,), width, depth)
        flops = 2 * rows * width * depth
        yield Workload(f"{rows} x {width} x {depth}", make, flops, cold=("weight",))


@contract(
    "a, b, y: out",
    "a, b, c?, alpha: float?, beta: float?, trans_a: int?, trans_b: int?, y: out",
    tolerance=_TOLERANCE,
    implied={"alpha": 1.0, "beta": 1.0, "trans_a": 0, "trans_b": 0},
)
def gemm(a: Tensor, b: Tensor, c: Tensor | None, trans_a: int, trans_b: int, y: Tensor) -> None:
    """`y = alpha * A @ B + beta * c`, as ONNX's `Gemm`, for `A` of `[M, K]` and `B` of `[K, N]`.

    `A` is `a`, with its last two axes swapped if `trans_a` is true, and likewise `B`. Leading axes
    broadcast, and `c` broadcasts to `y`, which it may be. `alpha` and `beta` default to 1. Without
    a `c`, or with a `beta` of 0, there is no second term: the old contents of `y` never enter.
    The tensors may differ in their float dtypes.

    A third positional tensor with nothing after it is `y`, not `c`.
    """
    checks.floats(a, b, c)
    checks.rank(a, 2, math.inf)
    checks.rank(b, 2, math.inf)
    height, depth = (a.transpose(-1, -2) if trans_a else a).shape[-2:]
    _same_depth(a, depth, b, -1 if trans_b else -2)
    batch = _batch(a, b)
    if checks.is_given(y) and checks.broadcast(batch, y.shape[:-2]) == y.shape[:-2]:
        batch = y.shape[:-2]
    shape = (*batch, height, b.shape[-2 if trans_b else -1])
    checks.output(y, shape, a.dtype, also=dtypes.FLOATS)
    checks.broadcasts_to(c, shape)


def _operands(draw: Draw, left: Shape, right: Shape, depth: int) -> list[Array]:
    return [draw.normal(*left), draw.normal(*right, scale=max(depth, 1) ** -0.5)]


def _gemm_arguments(
    draw: Draw, height: int, width: int, depth: int, trans_a: int = 0, trans_b: int = 0
) -> dict[str, object]:
    left = (depth, height) if trans_a else (height, depth)
    a, b = _operands(draw, left, (width, depth) if trans_b else (depth, width), depth)
    return {"a": a, "b": b, "trans_a": trans_a, "trans_b": trans_b}


@gemm.cases
def _gemm_cases(draw: Draw) -> Iterator[Case]:
    shapes = [((0, 5), (5, 3)), ((20, 0), (0, 17)), ((2, 50), (50, 37)), ((3, 19, 40), (40, 23))]
    for left, right in shapes:
        a, b = _operands(draw, left, right, left[-1])
        yield case(f"{left} by {right}", a=a, b=b)
    yield case("`a` swapped", **_gemm_arguments(draw, 29, 45, 70, trans_a=True), alpha=0.5, beta=2)
    for label, c in (("a row", draw.normal(21)), ("a matrix", draw.normal(33, 21))):
        arguments = _gemm_arguments(draw, 33, 21, 500, trans_b=1)
        yield case(f"`b` swapped, plus {label}", **arguments, c=c, alpha=-1.5, beta=0.25)
    yield case("`alpha` of 0", **arguments, c=c, alpha=0, beta=0.25)


@gemm.workloads
def _gemm_workloads(draw: Draw) -> Iterator[Workload]:
    sizes = [(1024, 1024, 1024, trans_a, trans_b) for trans_a in (0, 1) for trans_b in (0, 1)]
    for height, width, depth, trans_a, trans_b in [
        *sizes,
        (1, 4096, 4096, 0, 0),
        (64, 4096, 4096, 0, 0),
        (300, 3420, 1280, 0, 0),
    ]:
        make = functools.partial(_gemm_arguments, draw, height, width, depth, trans_a, trans_b)
        label = f"{height} x {width} x {depth}, {'NT'[trans_a]}{'NT'[trans_b]}"
        yield Workload(label, make, 2 * height * width * depth, cold=("b",))


@contract("input, other, out", tolerance=_TOLERANCE)
def matmul(input: Tensor, other: Tensor, out: Tensor) -> None:
    """`out = input @ other`, as `torch.matmul`.

    Leading axes broadcast. An operand of rank 1 is a row on the left and a column on the right, and
    that axis is absent from `out`. The tensors may differ in their float dtypes. Integer and
    complex tensors, all of one dtype, run in the PyTorch slot.
    """
    allowed = _output_dtypes(input, other)
    checks.rank(input, 1, math.inf)
    checks.rank(other, 1, math.inf)
    _same_depth(input, input.shape[-1], other, -min(other.rank, 2))
    columns = other.shape[-1:] if other.rank > 1 else ()
    shape = (*_batch(input, other), *input.shape[-2:-1], *columns)
    checks.output(out, shape, input.dtype, also=allowed)


def _matmul_arguments(draw: Draw, left: Shape, right: Shape) -> dict[str, object]:
    return dict(zip(("input", "other"), _operands(draw, left, right, left[-1]), strict=True))


@matmul.cases
def _matmul_cases(draw: Draw) -> Iterator[Case]:
    shapes: list[tuple[Shape, Shape]] = [((37,), (37,)), ((3, 30), (30,)), ((30,), (2, 30, 41))]
    shapes += [((0, 4, 3), (3, 2)), ((2, 9, 35), (35, 18)), ((3, 1, 17, 20), (2, 20, 26))]
    for left, right in shapes:
        yield Case(f"{left} by {right}", _matmul_arguments(draw, left, right))


@matmul.workloads
def _matmul_workloads(draw: Draw) -> Iterator[Workload]:
    shapes: list[tuple[Shape, Shape]] = [((4, 77, 1280), (1280, 3420)), ((512, 4096), (4096, 4096))]
    shapes += [((32, 512, 128), (32, 128, 512)), ((32, 512, 512), (32, 512, 128))]
    for left, right in shapes:
        make = functools.partial(_matmul_arguments, draw, left, right)
        yield Workload(f"{left} by {right}", make, 2 * math.prod(left) * right[-1])
