"""Sample calls of speculative sampling."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from infini.contracts.speculative import WEIGHTS
from infini.core import dtypes
from infini.samples.generators import Array, FuzzGenerator, InputGenerator
from infini.samples.registry import Case, Workload, cases_of, variation_of, workloads_of
from infini.samples.sampling import varied_filters

_VOCABULARY = 128256
_EARLIER = 5
"""What a chain's running totals start from."""


def _softmax(logits: Array) -> Array:
    weights: Array = np.exp(logits - logits.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return weights


def _renorm_arguments(
    draw: InputGenerator, name: str, vocabulary: int, limits: list[Any], scale: float = 3
) -> dict[str, Any]:
    logits = draw.normal(len(limits), vocabulary, scale=scale, dtype=dtypes.float32)
    dtype = dtypes.int32 if name == "top_k" else dtypes.float32
    return {"probs": draw.array(_softmax(logits)), name: draw.array(limits, dtype)}


def _renorm_cases(name: str, limits: list[Any], draw: InputGenerator) -> Iterator[Case]:
    def weights(vocabulary: int, limits: list[Any]) -> dict[str, Any]:
        """Returns arguments whose `probs` are not normalised, so that finite differences can
        measure their gradient."""
        values = np.exp(draw.normal(len(limits), vocabulary, scale=2, dtype=dtypes.float64))
        return _renorm_arguments(draw, name, vocabulary, limits) | {"probs": draw.array(values)}

    for vocabulary in (1, 7, 5003):
        yield Case(f"{vocabulary} tokens", weights(vocabulary, limits))
    yield Case("no rows", weights(9, []))
    yield Case("one number", weights(300, limits[:3]) | {name: limits[1], "is_deterministic": True})


def _renorm_variation(name: str, draw: FuzzGenerator) -> Case:
    vocabulary, top_k, top_p = varied_filters(draw)
    limits: list[Any] = top_k if name == "top_k" else top_p
    arguments = _renorm_arguments(draw, name, vocabulary, limits, draw.pick(0.1, 3, 10))
    return Case("", arguments | draw.option({}, {name: limits[0] if limits else 0}))


def _renorm_workloads(
    name: str, kinds: Sequence[tuple[int, float, float]], draw: InputGenerator
) -> Iterator[Workload]:
    for rows, limit, scale in kinds:
        make = functools.partial(_renorm_arguments, draw, name, _VOCABULARY, [limit] * rows, scale)
        yield Workload(f"{rows} x {_VOCABULARY}, {name[-1]} {limit}, logits of sd {scale}", make)


for _name, _limits, _kinds in (
    ("top_k", [1, 5, 0, 40, 10**6, -1, 2000], [(1, 50, 3), (1, 2000, 3), (64, 50, 3)]),
    ("top_p", [1.0, 0.6, 0.3, 0.9, 0.0, 1e-9, 2.0], [(1, 0.9, 6), (1, 0.9, 3), (64, 0.9, 3)]),
):
    cases_of(f"{_name}_renorm_probs")(functools.partial(_renorm_cases, _name, _limits))
    variation_of(f"{_name}_renorm_probs")(functools.partial(_renorm_variation, _name))
    workloads_of(f"{_name}_renorm_probs")(functools.partial(_renorm_workloads, _name, _kinds))


def _chains(
    draw: InputGenerator, rows: int, drafts: int, vocabulary: int, noise: float = 0.7
) -> dict[str, Any]:
    """The draft's logits are the target's with noise, so that most of its tokens pass."""
    logits = draw.normal(rows, drafts + 1, vocabulary, scale=3, dtype=dtypes.float32)
    errors = draw.normal(rows, drafts, vocabulary, scale=noise, dtype=dtypes.float32)
    draft = _softmax(logits[:, :-1] + errors)
    ids = (draft.cumsum(-1)[..., :-1] < draw.random.random((rows, drafts, 1))).sum(-1)
    return {
        "draft_probs": draw.array(draft),
        "draft_token_ids": draw.array(ids, dtypes.int32),
        "target_probs": draw.array(_softmax(logits)),
        "seed": 7,
    }


def _weights(probs: Array) -> Array:
    values = probs.astype(np.float64)
    return np.where(values >= WEIGHTS[0], np.minimum(values, WEIGHTS[1]), 0)


def _judge(after: dict[str, Any], earlier: int | None = None) -> None:
    """Raises unless some random numbers give these tokens and counts. Running totals are judged
    only if it is known that they started from `earlier`."""
    for row, ids in enumerate(after["draft_token_ids"].tolist()):
        draft, target = (_weights(after[name][row]) for name in ("draft_probs", "target_probs"))
        ids = ids[: [*ids, -1].index(-1)]
        may_pass = [target[place, token] > 0 for place, token in enumerate(ids)]
        must_pass = [0 < target[i, token] >= draft[i, token] for i, token in enumerate(ids)]
        tokens = after["out"][row].tolist()
        *kept, drawn = [token for token in tokens if token != -1]
        count, weights = len(kept), target[len(kept)]
        if count < len(ids) and (weights > draft[count]).any():
            weights = weights - draft[count]
        is_right = (
            tokens[: count + 1] == [*ids[:count], drawn]
            and all(may_pass[:count])
            and not any(must_pass[count : count + 1])
            and drawn in (np.flatnonzero(weights > 0) if weights.any() else [0])
        )
        later = [count + sum(passes[count + 1 :]) for passes in (must_pass, may_pass)]
        for name, (low, high) in (("accepted", later), ("emitted_draft", (count, count))):
            total = after.get(f"maybe_output_{name}_token_num")
            start = 0 if total is None else earlier
            for counts in (total, after.get(f"{name}_token_num")):
                if counts is not None and start is not None:
                    is_right &= low <= counts[row] - start <= high
        if not is_right:
            raise AssertionError(
                f"the drafts {ids} of row {row} cannot give {tokens} or its counts"
            )


def _totals(draw: InputGenerator, rows: int) -> dict[str, Array]:
    names = ("maybe_output_accepted_token_num", "maybe_output_emitted_draft_token_num")
    return {name: draw.array([_EARLIER] * rows, dtypes.int32) for name in names}


def _streams(draw: InputGenerator, rows: int) -> dict[str, Array]:
    return {"seed": draw.indices(2**63, rows), "offset": draw.indices(4096, rows)}


@cases_of("chain_speculative_sampling")
def _chain_cases(draw: InputGenerator) -> Iterator[Case]:
    for vocabulary in (1, 7, 5003):
        yield Case(f"{vocabulary} tokens", _chains(draw, 6, 3, vocabulary), judge=_judge)
    yield Case("no rows", _chains(draw, 0, 3, 9), judge=_judge)
    yield Case("no drafts", _chains(draw, 2, 0, 9), judge=_judge)
    ragged = _chains(draw, 4, 3, 300) | _totals(draw, 4) | _streams(draw, 4)
    ragged["draft_token_ids"][np.triu_indices(3)] = -1
    judge = functools.partial(_judge, earlier=_EARLIER)
    yield Case("ragged, with totals and seeds", ragged, judge=judge)


@variation_of("chain_speculative_sampling")
def _chain_variation(draw: FuzzGenerator) -> Case:
    rows, drafts = draw.pick(0, *[1, 2, 3, 9] * 4), draw.between(0, 5)
    (vocabulary,) = draw.sizes(1, least=1, room=1 / max(rows * drafts, 1))
    arguments = _chains(draw, rows, drafts, vocabulary, draw.pick(0, 0.7, 5))
    ids = arguments["draft_token_ids"]
    is_stray = draw.random.random(ids.shape) < draw.pick(0, 0.3)
    ids[is_stray] = draw.random.integers(-1, vocabulary, is_stray.sum())
    numbers = {"seed": draw.between(0, 2**64 - 1), "offset": draw.between(0, 2**64 - 1)}
    arguments |= _streams(draw, rows) if draw.option(False, True) else numbers
    arguments |= draw.option({}, _totals(draw, rows))
    return Case("", arguments, judge=_judge)


@workloads_of("chain_speculative_sampling")
def _chain_workloads(draw: InputGenerator) -> Iterator[Workload]:
    def rejected(rows: int) -> dict[str, Any]:
        """The last draft cannot pass, so that every chain reads a row of both distributions."""
        arguments = _chains(draw, rows, 3, _VOCABULARY)
        arguments["target_probs"][np.arange(rows), 2, arguments["draft_token_ids"][:, 2]] = 0
        return arguments

    for rows in (1, 16):
        yield Workload(
            f"{rows} x {_VOCABULARY}, 3 drafts",
            functools.partial(rejected, rows),
            moved_bytes=rows * 2 * _VOCABULARY * draw.dtype.size,
        )
