"""Sample calls of the samplers."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from infini.contracts.sampling import TEMPERATURES
from infini.core import dtypes
from infini.samples.generators import Array, FuzzGenerator, InputGenerator
from infini.samples.registry import Case, Workload, cases_of, variation_of, workloads_of


def allowed_tokens(logits: Array, k: int, p: float, joint: bool = False) -> Array:
    """Returns the token ids that top-k and top-p sampling may draw, allowing for rounding."""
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
    """Returns a random vocabulary size, and each row's `top_k` and `top_p`."""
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


def _penalized(row: int, given: dict[str, Any]) -> Array:
    """Returns a row of the logits of a call of `sample_tokens`, after its penalties."""
    values: Array = given["logits"][row].astype(np.float64)
    if given.get("token_ids") is None:
        return values
    history = given["token_ids"][slice(*given["cu_seqlens"][row : row + 2])].astype(np.int64)
    seen, factor = np.unique(history), _setting(given, "repetition_penalty", row)
    values[seen] *= np.where(values[seen] > 0, 1 / factor, factor)
    output = history[int(_setting(given, "prompt_lens", row)) :]
    seen, counts = np.unique(output, return_counts=True)
    values[seen] -= counts * _setting(given, "frequency_penalty", row)
    values[seen] -= _setting(given, "presence_penalty", row)
    return values


def _setting(given: dict[str, Any], name: str, row: int) -> float:
    neutral = name in ("temperature", "top_p", "repetition_penalty")
    return float(neutral if given.get(name) is None else given[name][row])


def _may_draw(row: int, token: int, given: dict[str, Any]) -> bool:
    """Whether the filters keep the token, if rounding in float32 goes its way."""
    values = np.fmax(_penalized(row, given), -np.inf)
    heat, k, p, min_p = (_setting(given, name, row) for name in _FILTERS)
    if not np.isfinite(top := values.max()):
        return bool(token == values.argmax())
    changed = values != given["logits"][row].astype(np.float64)
    error = np.where(changed & np.isfinite(values), 1e-6 * (abs(values) + 4), 0)
    values = values - error
    values[token] += 2 * error[token]
    top, ids = values.max(), np.arange(len(values))
    is_ahead = (values > values[token]) | ((values == values[token]) & (ids < token))
    if heat < TEMPERATURES[0] or not is_ahead.any():
        return not is_ahead.any()
    floor = top + heat * np.log(min_p) * (1 + 1e-5) - 1e-6 * abs(top) if min_p else -np.inf
    kept = np.sort(values[values >= floor])[::-1][: int(k) if k > 0 else None]
    weights, rank = np.exp((kept - top) / heat), is_ahead.sum()
    is_kept = rank < len(kept) and weights[rank] > 0
    return bool(is_kept and weights[:rank].sum() < (p + 1e-4) * weights.sum())


def _judge_each(after: dict[str, Any]) -> None:
    for row, token in enumerate(after["out"].tolist()):
        with np.errstate(all="ignore"):
            if not (0 <= token < after["logits"].shape[1] and _may_draw(row, token, after)):
                raise AssertionError(f"token {token} should have been filtered out of row {row}")


_FILTERS: dict[str, list[float]] = {
    "temperature": [1, 0, 0.7, 2, 0.3],
    "top_k": [0, 5, 1, 40, -1, 10**6, 3],
    "top_p": [1, 0.9, 0.3, 1, 0.6, 0.95, 1, 0],
    "min_p": [0, 0.05, 0, 0.5, 0, 0.001, 0, 0, 1],
}
_PENALTIES: dict[str, list[float]] = {
    "repetition_penalty": [1, 1.5, 4, 0.75],
    "presence_penalty": [0, 2, -1, 0, 0.5, 0],
    "frequency_penalty": [0, 0.25, 2, -0.5, 0, 0],
}


def _requests(
    draw: InputGenerator, vocabulary: int, settings: dict[str, list[float]], lengths: list[int]
) -> dict[str, Any]:
    """The rows take each setting's values in turn. Histories favour the likely tokens."""
    rows = len(lengths)
    given = {"logits": draw.normal(rows, vocabulary, scale=3)}
    for name, values in settings.items():
        dtype = dtypes.int32 if name == "top_k" else dtypes.float32
        given[name] = draw.array(np.resize(values, rows), dtype)
    given |= {"seed": draw.indices(2**63, rows), "offset": draw.array(lengths, dtypes.int64)}
    if settings.keys() & _PENALTIES:
        ranked = np.argsort(-given["logits"].astype(np.float32))
        histories = [
            ids[draw.random.integers(0, min(vocabulary, count + 1), count)]
            for ids, count in zip(ranked, lengths, strict=True)
        ]
        given["token_ids"] = draw.array(np.concatenate([[0], *histories, [0]]), dtypes.int32)
        given["cu_seqlens"] = draw.array(np.cumsum([1, *lengths]), dtypes.int32)
        given["prompt_lens"] = draw.array(
            [draw.random.integers(n + 1) for n in lengths], dtypes.int32
        )
    return given


@cases_of("sample_tokens")
def _cases_of_each(draw: InputGenerator) -> Iterator[Case]:
    lengths = [0, 1, 7, 40, 3, 19, 300] * 2
    for vocabulary in (1, 7, 5003):
        arguments = _requests(draw, vocabulary, _FILTERS | _PENALTIES, lengths)
        yield Case(f"{vocabulary} tokens", arguments, judge=_judge_each)
    yield Case("no rows", _requests(draw, 9, _FILTERS | _PENALTIES, []), judge=_judge_each)
    alone = _requests(draw, 300, {"top_k": [3, 1]}, [0] * 4) | {"check_nan": True}
    yield Case("top_k alone", alone, judge=_judge_each)


@variation_of("sample_tokens")
def _variation_of_each(draw: FuzzGenerator) -> Case:
    vocabulary, top_k, _ = varied_filters(draw)
    settings: dict[str, list[float]] = {}
    for name, values in (_FILTERS | _PENALTIES | {"top_k": [*top_k, 0]}).items():
        if draw.option(True, True, False):
            settings[name] = [draw.pick(*values) for _ in top_k]
    lengths = [draw.between(0, draw.pick(3, 50, 500)) for _ in top_k]
    arguments = _requests(draw, vocabulary, settings, lengths)
    for name in ("seed", "offset", "prompt_lens"):
        arguments[name] = draw.option(arguments.get(name), None)
    return Case("", arguments, judge=_judge_each)


@workloads_of("sample_tokens")
def _workloads_of_each(draw: InputGenerator) -> Iterator[Workload]:
    usual: dict[str, list[float]] = {"temperature": [0.7], "top_k": [50], "top_p": [0.9]}
    for label, rows, settings in (
        ("greedy", 1, {"temperature": [0.0]}),
        ("k 50, p 0.9", 1, usual),
        ("p 0.9", 1, {"top_p": [0.9]}),
        ("k 50, p 0.9", 16, usual),
        ("k 50, p 0.9, penalties on 1024", 16, usual | {name: [1.25] for name in _PENALTIES}),
    ):
        make = functools.partial(_requests, draw, 49152, settings, [1024] * rows)
        yield Workload(f"{rows} x 49152, {label}", make)
