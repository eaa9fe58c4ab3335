"""Looking rows up in a table."""

import math
from collections.abc import Iterator

from infini.contracts import checks, shapes
from infini.core import dtypes
from infini.core.contract import Rule, Tolerance, contract
from infini.core.samples import Case, Draw, Workload, case
from infini.core.tensor import Number, Tensor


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
    unlimited = {"padding_idx": 3, "max_norm": None, "norm_type": 2.0, **flags}
    yield case("no norm", input=ids, weight=draw.normal(12, 8), **unlimited)
    for norm_type, max_norm in ((2.0, 6.0), (1.0, 29.0), (3.5, 3.5), (math.inf, 2.2)):
        renorm = {"padding_idx": None, "max_norm": max_norm, "norm_type": norm_type, **flags}
        yield case(f"{norm_type}-norm", input=ids, weight=draw.normal(12, 37), **renorm)


@embedding.workloads
def _embedding_workloads(draw: Draw) -> Iterator[Workload]:
    def make(draw: Draw, rows: int, width: int) -> dict[str, object]:
        return {"input": draw.indices(8192, rows), "weight": draw.normal(8192, width)}

    for rows in shapes.timed_rows(draw):
        workload = shapes.workload(make, draw, rows, 4096)
        yield workload._replace(moved_bytes=2 * rows * 4096 * draw.dtype.size)
