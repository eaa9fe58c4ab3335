"""Sample calls of the samplers."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from infini.core import dtypes
from infini.samples.generators import Array, FuzzGenerator, InputGenerator
from infini.samples.registry import Case, Workload, cases_of, variation_of, workloads_of


def allowed_tokens(logits: Array, k: int, p: float, joint: bool = False) -> Array:
    """The ids that a draw may give, allowing for rounding in the sums."""
    values = np.fmax(logits.astype(np.float64), -np.inf)
    ranked = np.argsort(-values, kind="stable")
    if not np.isfinite(values.max()):
        return ranked[:1]
    kept = ranked[:k] if k > 0 else ranked
    kept = kept[values[kept] > -np.inf]
    if not 0 < p < 1:
        return kept
    weights = np.exp(values[ranked if joint else kept] - values.max())
    return kept[: 1 + np.searchsorted(np.cumsum(weights), (p + 1e-5) * weights.sum())]


def _judge(after: dict[str, Any]) -> None:
    logits, indices = after["logits"], after.get("indices")
    rows = logits if indices is None else logits[indices]
    joint = after.get("filter_apply_order") == "joint"
    judge_draws(rows, after.get("top_k"), after.get("top_p"), after["out"], joint)


def judge_draws(rows: Array, top_k: Any, top_p: Any, tokens: Array, joint: bool) -> None:
    filters = (np.broadcast_to(0 if x is None else x, len(tokens)) for x in (top_k, top_p))
    for row, k, p, token in zip(rows, *filters, tokens, strict=True):
        if token not in allowed_tokens(row, int(k), float(p), joint):
            raise AssertionError(f"token {token} should have been filtered out by k={k}, p={p}")


def _arguments(
    draw: InputGenerator, vocabulary: int, top_k: list[int], top_p: list[float], **changes: object
) -> dict[str, Any]:
    return {
        "logits": draw.normal(len(top_k), vocabulary, scale=3),
        "top_k": draw.array(top_k, dtypes.int32),
        "top_p": draw.array(top_p, dtypes.float32),
        "indices": None,
        "filter_apply_order": "top_k_first",
        "deterministic": True,
        "check_nan": False,
        "seed": 7,
        **changes,
    }


@cases_of("top_k_top_p_sampling_from_logits")
def _cases(draw: InputGenerator) -> Iterator[Case]:
    top_k, top_p = [1, 5, 0, 40, 10**6, -1, 3] * 3, [1.0, 1.0, 0.3, 0.6, 0.1, 0.0, 1e-9] * 3
    for vocabulary in (1, 7, 5003):
        yield Case(f"{vocabulary} tokens", _arguments(draw, vocabulary, top_k, top_p), judge=_judge)
    options = {"filter_apply_order": "joint", "check_nan": True, "seed": None, "offset": 5}
    joint = _arguments(draw, 300, top_k, top_p, indices=draw.indices(21, 21), **options)
    yield Case("joint, indices", joint, judge=_judge)
    yield Case("no rows", _arguments(draw, 9, [], []), judge=_judge)
    for numbers in ({"top_k": 5, "top_p": 0.6}, {"top_p": 0.3}, {"top_k": 2}):
        arguments = _arguments(draw, 300, top_k[:7], top_p[:7]) | numbers
        yield Case(str(numbers), arguments, judge=_judge)


def varied_filters(draw: FuzzGenerator) -> tuple[int, list[int], list[float]]:
    """The size of a vocabulary, and each row's `k` and `p`."""
    rows = draw.pick(0, *[1, 1, 2, 3, 9] * 4)
    (vocabulary,) = draw.sizes(1, least=1, room=1 / max(rows, 1))
    top_k = [
        draw.pick(0, draw.between(-1, 9), draw.between(1, vocabulary + 1)) for _ in range(rows)
    ]
    return vocabulary, top_k, [draw.pick(0, 1, 1e-9, 0.1, 0.5, 0.9, 0.999) for _ in range(rows)]


@variation_of("top_k_top_p_sampling_from_logits")
def _variation(draw: FuzzGenerator) -> Case:
    vocabulary, top_k, top_p = varied_filters(draw)
    options = {
        "filter_apply_order": draw.option("top_k_first", "joint"),
        "indices": draw.option(None, draw.indices(max(len(top_k), 1), len(top_k))),
        "seed": draw.between(0, 2**64 - 1),
        "offset": draw.pick(None, draw.between(0, 2**64 - 1)),
    }
    arguments = _arguments(draw, vocabulary, top_k, top_p, **options)
    for name, values in (("top_k", top_k), ("top_p", top_p)):
        arguments[name] = draw.option(arguments[name], None, values[0] if values else 0)
    return Case("", arguments, judge=_judge)


@workloads_of("top_k_top_p_sampling_from_logits")
def _workloads(draw: InputGenerator) -> Iterator[Workload]:
    for rows, k, p in ((1, 1, 1.0), (1, 50, 0.9), (1, 0, 0.9), (16, 50, 0.9)):
        make = functools.partial(_arguments, draw, 128256, [k] * rows, [p] * rows)
        yield Workload(f"{rows} x 128256, k {k}, p {p}", make)
