"""Softmax: plain, scaled and causal."""

import math

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Tolerance, alias, contract
from infini.core.dtypes import DType
from infini.core.tensor import Number, Tensor

_TOLERANCE = Tolerance((1e-5, 1e-6), (2e-3, 1e-4), (1e-2, 1e-3))


@contract("input, dim: int, dtype: dtype?, out", tolerance=_TOLERANCE)
def softmax(input: Tensor, dim: int, dtype: DType | None, out: Tensor) -> None:
    """`out = exp(input) / sum(exp(input))` along `dim`, without overflow.

    With `dtype`, `input` is converted to it first, and `out` has that dtype. A line that holds NaN
    or `inf`, or nothing but `-inf`, becomes NaN.
    """
    checks.floats(input)
    checks.axis("dim", dim, input)
    if dtype is not None and dtype not in dtypes.FLOATS:
        checks.refuse("dtype", f"to be {' or '.join(map(str, dtypes.FLOATS))}", dtype, TypeError)
    checks.output(out, input.shape, dtype or input.dtype)


alias("softmax_infinilm", softmax)


@contract("input, scale: float, out", tolerance=_TOLERANCE, replacement="softmax")
def scaled_softmax(input: Tensor, scale: Number, out: Tensor) -> None:
    """`out = softmax(scale * input)` along the last axis, for a finite `scale`."""
    checks.float_like(input, out)
    checks.rank(input, 1, math.inf)
    checks.finite(scale)


alias("scaled_softmax_infinilm", scaled_softmax)


@contract("input, out", tolerance=_TOLERANCE, replacement="softmax")
def causal_softmax(input: Tensor, out: Tensor) -> None:
    """The softmax of attention scores, `[..., Q, K]` with `Q <= K`, under a causal mask.

    Row `i` covers the columns `j <= i + K - Q`, so the diagonal ends at the bottom right. The other
    columns are written as 0, whatever they held.
    """
    checks.float_like(input, out)
    checks.rank(input, 2, math.inf)
    queries, keys = input.shape[-2:]
    checks.require(queries <= keys, "input", "no more rows than columns", f"shape {input.shape}")


alias("causal_softmax_infinilm", causal_softmax)
