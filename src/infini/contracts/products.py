"""Matrix products. They accumulate in float32, or in float64 if an operand is float64."""

import math
from collections.abc import Sequence

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Tolerance, contract
from infini.core.dtypes import DType
from infini.core.tensor import Shape, Tensor

_TOLERANCE = Tolerance(1e-5, (2e-3, 1e-3), 1e-2)
_INTEGERS = (dtypes.int8, dtypes.int16, dtypes.int32, dtypes.int64, dtypes.uint8)
_NUMBERS = (*dtypes.FLOATS, *_INTEGERS, dtypes.complex64, dtypes.complex128)


def _output_dtypes(first: Tensor, *others: Tensor | None) -> Sequence[DType]:
    """Checks the operands' dtypes, and returns those that the output may have besides `first`'s.

    Float dtypes may be mixed. Other dtypes run only in the PyTorch slot, and must all be the same.
    """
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
