"""The deprecated samplers."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from infini.contracts import checks
from infini.contracts.sampling import (
    check_logits,
    judge_draws,
    top_k_top_p_sampling_from_logits,
    varied_filters,
)
from infini.core import dtypes
from infini.core.contract import Arguments, contract
from infini.core.samples import Case, Draw, Vary, Workload, varies
from infini.core.tensor import Number, Tensor

_REPLACEMENT = top_k_top_p_sampling_from_logits.name


def _check_filters(logits: Tensor, k: Tensor | None, p: Tensor | None, out: Tensor) -> None:
    checks.rank(logits, 2)
    check_logits(logits)
    if k is not None:
        checks.dtype_in(k, dtypes.INDICES)
    checks.floats(p)
    checks.broadcasts_to(k, logits.shape[:1])
    checks.broadcasts_to(p, logits.shape[:1])
    checks.output(out, logits.shape[:1], dtypes.int32, dtypes.INDICES)


def _as_sampling_from_logits(
    logits: Tensor, k: Tensor | None, p: Tensor | None, out: Tensor, **others: object
) -> Arguments:
    top_k, top_p = (x and x.broadcast_to(out.shape) for x in (k, p))
    filters = {"top_k": top_k, "top_p": top_p, "filter_apply_order": "top_k_first"}
    return {"logits": logits, **filters, **others, "out": out}


def _judge(after: dict[str, Any]) -> None:
    k, p = (np.broadcast_to(0 if after[n] is None else after[n], len(after["out"])) for n in "kp")
    judge_draws(after["logits"], k, p, after["out"], joint=False)


def _filter_cases(draw: Draw, **others: object) -> Iterator[Case]:
    for label, rows, k, p in (
        ("for each row", 4, [1, 5, 0, 40], [1.0, 0.0, 0.3, 0.6]),
        ("shared", 9, [7], [0.5]),
        ("no p", 3, [1, 2, 3], None),
        ("no k", 3, None, [0.1, 0.2, 0.3]),
        ("no rows", 0, None, None),
    ):
        filters = {
            "k": None if k is None else draw.array(k, dtypes.int32),
            "p": None if p is None else draw.array(p, dtypes.float32),
        }
        arguments = {"logits": draw.normal(rows, 301, scale=3), **filters, **others}
        yield Case(label, arguments, judge=_judge)


def _filter_variation(draw: Vary, **others: object) -> Case:
    vocabulary, top_k, top_p = varied_filters(draw)
    k, p = draw.array(top_k, dtypes.int32), draw.array(top_p, dtypes.float32)
    filters = {"k": draw.option(None, k, k[:1]), "p": draw.option(None, p, p[:1])}
    logits = draw.normal(len(k), vocabulary, scale=3)
    return Case("", {"logits": logits, **filters, **others}, judge=_judge)


@contract("logits, k?, p?, out", on_host=("k", "p"), replacement=_REPLACEMENT)
def top_k_top_p_sampler(logits: Tensor, k: Tensor | None, p: Tensor | None, out: Tensor) -> None:
    """`top_k_top_p_sampling_from_logits` with `"top_k_first"` and a fresh seed.

    `k` and `p` have one entry for each row, or one for all. `None` turns that filter off.
    """
    _check_filters(logits, k, p, out)


top_k_top_p_sampler.adapts_to(top_k_top_p_sampling_from_logits)(_as_sampling_from_logits)
top_k_top_p_sampler.cases(_filter_cases)
varies(top_k_top_p_sampler)(_filter_variation)


@contract(
    "logits, k?, p?, seed: ~int, offset: ~int, out", on_host=("k", "p"), replacement=_REPLACEMENT
)
def top_k_top_p_sample_infinilm(
    logits: Tensor, k: Tensor | None, p: Tensor | None, seed: Number, offset: Number, out: Tensor
) -> None:
    """`top_k_top_p_sampler` with a `seed` and an `offset`, neither of them negative."""
    _check_filters(logits, k, p, out)
    checks.within(seed, 0)
    checks.within(offset, 0)


top_k_top_p_sample_infinilm.adapts_to(top_k_top_p_sampling_from_logits)(_as_sampling_from_logits)
top_k_top_p_sample_infinilm.cases(functools.partial(_filter_cases, seed=2**64 - 1, offset=5))
varies(top_k_top_p_sample_infinilm)(functools.partial(_filter_variation, seed=3, offset=5))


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
    `random_val`, `topp` or `temperature` is 0. A NaN logit is never picked.

    `out` is one element of an integer dtype that can hold every id, and int32 when returned.
    """
    checks.rank(logits, 1)
    check_logits(logits)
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


def _ranked_arguments(
    draw: Draw, vocabulary: int, random_val: float, topp: float, topk: int, temperature: float
) -> dict[str, Any]:
    numbers = {"random_val": random_val, "topp": topp, "topk": topk, "temperature": temperature}
    return {"logits": draw.normal(vocabulary, scale=3), **numbers}


@random_sample_infinilm.cases
def _ranked_cases(draw: Draw) -> Iterator[Case]:
    for numbers in (
        (1, 0.5, 0.9, 3, 1.0),
        (7, 0.99, 1.0, 100, 4.0),
        (5003, 0.8, 0.9, 50, 0.7),
        (5003, 0.6, 0.5, 5003, 2.0),
        (300, 0.0, 0.9, 50, 1.0),
        (300, 0.5, 0.9, 50, 0.0),
    ):
        yield Case(str(numbers), _ranked_arguments(draw, *numbers))
    out = draw.output(1, dtype=dtypes.int64)
    yield Case("int64", {**_ranked_arguments(draw, 300, 0.9, 0.9, 5, 1.0), "out": out})


@varies(random_sample_infinilm)
def _ranked_variation(draw: Vary) -> Case:
    (vocabulary,) = draw.sizes(1, least=1)
    topp, topk = draw.pick(0.0, 0.3, 0.9, 1.0), draw.between(1, vocabulary + 1)
    numbers = draw.random.random(), topp, topk, draw.pick(0.0, 0.05, 0.7, 1.0, 30.0)
    return Case("", _ranked_arguments(draw, vocabulary, *numbers))


@random_sample_infinilm.workloads
def _ranked_workloads(draw: Draw) -> Iterator[Workload]:
    for topk in (50, 128256):
        make = functools.partial(_ranked_arguments, draw, 128256, 0.6, 0.9, topk, 0.8)
        yield Workload(f"128256, k {topk}, p 0.9", make)
