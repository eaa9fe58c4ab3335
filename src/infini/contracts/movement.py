"""Copying, converting and gathering."""

import math
from collections.abc import Iterator

from infini.contracts import checks, shapes
from infini.core import dtypes
from infini.core.contract import Rule, Tolerance, contract
from infini.core.dtypes import DType
from infini.core.samples import Case, Draw, Workload, case
from infini.core.tensor import Number, Tensor


@contract("src, non_blocking: bool, out", tested_dtypes=dtypes.REALS)
def copy(src: Tensor, out: Tensor) -> None:
    """`out = src`, broadcast to the shape of `out`. `non_blocking` has no effect."""
    checks.output(out, out.shape if checks.is_given(out) else src.shape, src.dtype)
    checks.broadcasts_to(src, out.shape)


@copy.cases
def _copy_cases(draw: Draw) -> Iterator[Case]:
    for shape in shapes.ELEMENTWISE:
        yield case(str(shape), src=draw.normal(*shape), non_blocking=False)
    yield case("broadcast", src=draw.normal(3, 1), non_blocking=True, out=draw.output(2, 3, 70))


copy.workloads(
    shapes.row_workloads(4096, lambda draw, *n: {"src": draw.normal(*n), "non_blocking": False})
)


@contract(
    "input, out",
    "input, dtype: dtype, out",
    tolerance=Tolerance(0.0, 1e-3, (1e-2, 5e-3), 0.0),
    tested_dtypes=dtypes.REALS,
)
def cast(input: Tensor, dtype: DType | None, out: Tensor) -> None:
    """Converts each element to the dtype of `out`. `cast(input, dtype)` returns the result.

    The two need the same number of elements, which are paired in row-major order. A float loses
    its fraction on becoming an integer; one that is out of range or NaN gives an unspecified value.
    """
    if checks.is_given(out):
        checks.output(out, out.shape, dtype or out.dtype)
        rule = f"{input.size} elements to match `input`"
        checks.require(out.size == input.size, "out", rule, f"shape {out.shape}")
    elif dtype is not None:
        checks.output(out, input.shape, dtype)


@cast.cases
def _cast_cases(draw: Draw) -> Iterator[Case]:
    values = draw.array(draw.random.random((3, 45)) * 100)
    for dtype in dtypes.REALS:
        yield Case(f"to {dtype}", {"input": values, "out": draw.output(3, 45, dtype=dtype)}, True)
    yield Case("by dtype", {"input": draw.normal(37, 3420), "dtype": dtypes.float64}, True)
    yield Case("reshaped", {"input": values, "out": draw.output(9, 15, dtype=dtypes.float32)}, True)


@cast.workloads
def _cast_workloads(draw: Draw) -> Iterator[Workload]:
    dtype = dtypes.bfloat16 if draw.dtype is dtypes.float32 else dtypes.float32
    return shapes.unary_workloads(dtype=dtype)(draw)


@contract(
    "input, weight, out",
    "input, weight: inout, padding_idx: int?, max_norm: float?, norm_type: float, "
    "scale_grad_by_freq: bool, sparse: bool, out",
    "input, weight, padding_idx: int, scale_grad_by_freq: bool, sparse: bool, out",
    tolerance=Tolerance((1e-3, 0), (1e-2, 0), (5e-2, 0)),
)
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None,
    max_norm: Number | None,
    norm_type: Number,
    out: Tensor,
) -> list[Rule]:
    """`out = weight[input]`, for int32 or int64 `input` of any shape and `weight` of `[V, D]`.

    With `max_norm`, `weight` is changed first: each row that is looked up and whose
    `norm_type`-norm `n` exceeds `max_norm` is multiplied, once, by `max_norm / (n + 1e-7)`.
    The other attributes matter only to gradients, so the padding row is not zeroed.
    """
    checks.rank(weight, 2)
    count, width = weight.shape
    if padding_idx is not None and not -count <= padding_idx < count:
        checks.refuse("padding_idx", f"to be from {-count} to {count - 1}", padding_idx, IndexError)
    if max_norm is None:
        checks.left_unchanged(weight)
    else:
        checks.floats(weight)
        checks.within(norm_type, -math.inf)
    checks.output(out, (*input.shape, width), weight.dtype)
    return [checks.indices(input, count)]


@embedding.cases
def _embedding_cases(draw: Draw) -> Iterator[Case]:
    flags = {"scale_grad_by_freq": False, "sparse": False}
    for shape, dtype in (((), dtypes.int64), ((0,), dtypes.int64), ((3, 70), dtypes.int32)):
        ids = draw.indices(50, *shape, dtype=dtype)
        yield case(str(shape), input=ids, weight=draw.normal(50, 577))
    ids = draw.indices(9, 30)
    yield case("padding", input=ids, weight=draw.normal(12, 8), padding_idx=-12, **flags)
    for norm_type, max_norm in ((2.0, 6.0), (1.0, 29.0), (3.5, 3.5), (math.inf, 2.2)):
        renorm = {"padding_idx": None, "max_norm": max_norm, "norm_type": norm_type, **flags}
        yield case(f"{norm_type}-norm", input=ids, weight=draw.normal(12, 37), **renorm)


@embedding.workloads
def _embedding_workloads(draw: Draw) -> Iterator[Workload]:
    def make(draw: Draw, rows: int, width: int) -> dict[str, object]:
        return {"input": draw.indices(8192, rows), "weight": draw.normal(8192, width)}

    for rows, workload in zip(
        shapes.TIMED_ROWS, shapes.row_workloads(4096, make)(draw), strict=True
    ):
        yield workload._replace(moved_bytes=2 * rows * 4096 * draw.dtype.size)
