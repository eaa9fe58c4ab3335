"""Choosing tokens from logits."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Contents, Rule, contract
from infini.core.tensor import Number, Tensor

Filter = Tensor | Number | None
"""A `top_k` or a `top_p`."""

MAX_VOCABULARY = 2**24
"""So that counts of tokens are exact in float32."""
SMALLEST_P = 1e-30
"""A smaller positive `top_p` acts as this, since one that was flushed to 0 would filter nothing."""
TEMPERATURES = (1e-37, 1e37)
"""Others act as the nearer of these, whose reciprocals are normal float32 numbers."""


class HasNoNan(NamedTuple):
    tensor: Tensor

    def verify(self, contents: Contents) -> None:
        for place in np.argwhere(np.isnan(contents.array(self.tensor)))[:1].tolist():
            checks.refuse(
                self.tensor.name, "to hold no NaN, as `check_nan` is set", f"one at {place}"
            )


class HasTokens(NamedTuple):
    """The rule that each row to draw from has a logit above `-inf`."""

    logits: Tensor
    indices: Tensor | None

    def verify(self, contents: Contents) -> None:
        empty = np.flatnonzero(~(contents.array(self.logits) > -np.inf).any(-1))
        if self.indices is not None:
            empty = empty[np.isin(empty, contents.array(self.indices))]
        if empty.size:
            rule = "a token to draw in each row, as `check_nan` is set"
            checks.refuse(self.logits.name, rule, f"only -inf in row {empty[0]}")


def check_logits(logits: Tensor) -> None:
    checks.floats(logits)
    rule = f"1 to {MAX_VOCABULARY} columns"
    checks.require(1 <= logits.shape[-1] <= MAX_VOCABULARY, "logits", rule, f"shape {logits.shape}")


def filter_tensors(k: Filter, p: Filter) -> Iterator[Tensor]:
    """Yields those of the two filters that are tensors, with their dtypes checked."""
    for given, allowed in ((k, dtypes.INDICES), (p, dtypes.FLOATS)):
        if isinstance(given, Tensor):
            checks.dtype_in(given, allowed)
            yield given


_FILTERS = (
    "top_k, top_p",
    "top_k: ~int?, top_p: float?",
    "top_k, top_p: float?",
    "top_k: ~int?, top_p",
)


@contract(
    *(
        f"logits, {filters}, indices?, filter_apply_order: str = 'top_k_first', "
        "deterministic: bool = True, check_nan: bool = False, seed: ~int?, offset: ~int?, out"
        for filters in _FILTERS
    ),
    on_host=("top_k", "top_p"),
)
def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Filter,
    top_p: Filter,
    indices: Tensor | None,
    filter_apply_order: str,
    check_nan: bool,
    offset: Number | None,
    out: Tensor,
) -> Iterator[Rule]:
    """Draws a token id for each row of `logits`, `[B, V]`, or for the rows that `indices` names.

    `top_k` and `top_p` are each a number for all outputs, a tensor with an entry for each, which
    may be on the CPU, or `None` for no filter. First the `k` largest logits are kept, all if
    `k <= 0`. Then, if `0 < p < 1`, the fewest of the largest whose probability reaches `p`: among
    those kept for `"top_k_first"`, and in the whole row for `"joint"`. Among equal logits the lower
    ids are kept. The draw follows the softmax of what remains; scale the logits first for a
    temperature.

    A logit of `-inf` or NaN is never drawn while its row has another, and the first `inf` always
    is. A row with nothing else has no token to draw. With `check_nan`, such a row among those drawn
    from, or a NaN anywhere, raises `ValueError` with its place before anything is written. Without
    `check_nan`, or on an accelerator, where checking would wait for the device, the row gives id 0.

    Equal `seed` and `offset` give equal results, with output `r` using random number `offset + r`;
    no seed means a fresh one. `out` is int32, or has the dtype of `indices`.
    """
    checks.rank(logits, 2)
    check_logits(logits)
    if indices is not None:
        checks.rank(indices, 1)
        yield checks.indices(indices, logits.shape[0])
    rows = indices or logits
    for tensor in filter_tensors(top_k, top_p):
        checks.shape(tensor, rows.shape[:1], like=rows)
    checks.one_of("filter_apply_order", filter_apply_order, ("top_k_first", "joint"))
    if offset is not None:
        checks.within(offset, 0)
    checks.output(out, rows.shape[:1], indices.dtype if indices else dtypes.int32, dtypes.INDICES)
    if check_nan:
        yield HasNoNan(logits)
        yield HasTokens(logits, indices)
