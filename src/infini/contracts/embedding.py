"""The embedding operator, which looks up rows in a table."""

import math

from infini.contracts import checks
from infini.core.contract import Rule, Tolerance, contract
from infini.core.tensor import Number, Tensor


@contract(
    "input, weight, out",
    "input, weight: inout, padding_idx: int?, max_norm: float?, norm_type: float = 2.0, "
    "scale_grad_by_freq: bool = False, sparse: bool = False, out",
    deprecated="input, weight, padding_idx: int, scale_grad_by_freq: bool, sparse: bool, out",
    tolerance=Tolerance((2e-6, 0), (2e-3, 0), (2e-2, 0)),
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
