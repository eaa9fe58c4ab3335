"""The deprecated samplers."""

import numpy as np

from infini.contracts import checks
from infini.contracts.sampling import (
    Filter,
    check_vocabulary,
    filter_tensors,
    top_k_top_p_sampling_from_logits,
)
from infini.core import dtypes
from infini.core.contract import Arguments, contract
from infini.core.tensor import Number, Tensor

_REPLACEMENT = top_k_top_p_sampling_from_logits.name
# Every overload after the first requires a number, so that a call without one matches the first.
_FILTERS = ("k?, p?", "k: ~int, p: float", "k?, p: float", "k: ~int, p?")


def _check_filters(logits: Tensor, k: Filter, p: Filter, out: Tensor) -> None:
    checks.rank(logits, 2)
    check_vocabulary(logits)
    for tensor in filter_tensors(k, p):
        checks.broadcasts_to(tensor, logits.shape[:1])
    checks.output(out, logits.shape[:1], dtypes.int32, dtypes.INDICES)


def _as_sampling_from_logits(
    logits: Tensor, k: Filter, p: Filter, out: Tensor, **others: object
) -> Arguments:
    top_k, top_p = (x.broadcast_to(out.shape) if isinstance(x, Tensor) else x for x in (k, p))
    filters = {"top_k": top_k, "top_p": top_p, "filter_apply_order": "top_k_first"}
    return {"logits": logits, **filters, **others, "out": out}


@contract(
    *(f"logits, {filters}, out" for filters in _FILTERS),
    on_host=("k", "p"),
    replacement=_REPLACEMENT,
)
def top_k_top_p_sampler(logits: Tensor, k: Filter, p: Filter, out: Tensor) -> None:
    """`top_k_top_p_sampling_from_logits` with `"top_k_first"`, a fresh seed and no `check_nan`.

    `k` and `p` are numbers, or tensors with one entry for each row or one for all. `None` turns
    that filter off.
    """
    _check_filters(logits, k, p, out)


top_k_top_p_sampler.adapts_to(top_k_top_p_sampling_from_logits)(_as_sampling_from_logits)


@contract(
    *(f"logits, {filters}, seed: ~int, offset: ~int, out" for filters in _FILTERS),
    on_host=("k", "p"),
    replacement=_REPLACEMENT,
)
def top_k_top_p_sample_infinilm(
    logits: Tensor, k: Filter, p: Filter, seed: Number, offset: Number, out: Tensor
) -> None:
    """`top_k_top_p_sampler` with a `seed` and an `offset`, neither of them negative."""
    _check_filters(logits, k, p, out)
    checks.within(seed, 0)
    checks.within(offset, 0)


top_k_top_p_sample_infinilm.adapts_to(top_k_top_p_sampling_from_logits)(_as_sampling_from_logits)


@contract(
    "logits, random_val: float, topp: float, topk: ~int, temperature: float, out",
    replacement=_REPLACEMENT,
)
def random_sample_infinilm(
    logits: Tensor, random_val: Number, topp: Number, topk: Number, temperature: Number, out: Tensor
) -> None:
    """Picks a token id from one row of `logits`, `[V]`, by the caller's `random_val`, 0 to 1.

    Rank the row by descending logit, lower ids first among equals, and let `C` be the running total
    of `softmax(logits / temperature)` over the whole row. The result is the first entry with
    `C >= random_val * min(topp, C[min(topk, V) - 1])`. It is the argmax if `topk` is 1, or if
    `random_val`, `topp` or `temperature` is 0. A logit of `-inf` or NaN is never picked, except
    that a row with nothing else gives id 0.

    `out` is one element of an integer dtype that can hold every id, and int32 when returned.
    """
    checks.rank(logits, 1)
    check_vocabulary(logits)
    checks.within(random_val, 0, 1)
    checks.within(topp, 0)
    checks.within(topk, 1, 2**63 - 1024)
    checks.within(temperature, 0)
    checks.output(out, out.shape if checks.is_given(out) else (), dtypes.int32, dtypes.INTEGERS)
    checks.require(out.size == 1, "out", "one element", f"shape {out.shape}")
    if logits.size - 1 > np.iinfo(out.dtype.numpy).max:
        checks.refuse(
            "out", f"a dtype that holds ids up to {logits.size - 1}", out.dtype, TypeError
        )
