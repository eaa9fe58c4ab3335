"""Choosing tokens from logits."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Contents, Rule, contract
from infini.core.samples import Array, Case, Draw, Vary, Workload, varies
from infini.core.tensor import Number, Tensor

MAX_VOCABULARY = 2**24
"""So that counts of tokens are exact in float32."""
TEMPERATURES = (1e-37, 1e37)
"""Others act as the nearer of these, whose reciprocals are normal float32 numbers."""


class HasNoNan(NamedTuple):
    tensor: Tensor

    def verify(self, contents: Contents) -> None:
        for place in np.argwhere(np.isnan(contents.array(self.tensor)))[:1].tolist():
            checks.refuse(
                self.tensor.name, "to hold no NaN, as `check_nan` is set", f"one at {place}"
            )


def check_logits(logits: Tensor) -> None:
    checks.floats(logits)
    rule = f"1 to {MAX_VOCABULARY} columns"
    checks.require(1 <= logits.shape[-1] <= MAX_VOCABULARY, "logits", rule, f"shape {logits.shape}")


@contract(
    "logits, top_k, top_p, indices?, filter_apply_order: str, deterministic: bool, "
    "check_nan: bool, seed: ~int?, offset: ~int?, out",
    on_host=("top_k", "top_p"),
)
def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    indices: Tensor | None,
    filter_apply_order: str,
    check_nan: bool,
    offset: Number | None,
    out: Tensor,
) -> Iterator[Rule]:
    """Draws a token id for each row of `logits`, `[B, V]`, or for the rows that `indices` names.

    `top_k` and `top_p` have an entry for each output, and may be on the CPU. First the `k` largest
    logits are kept, all if `k <= 0`. Then, if `0 < p < 1`, the fewest of the largest whose
    probability reaches `p`: among those kept for `"top_k_first"`, and in the whole row for
    `"joint"`. Among equal logits the lower ids are kept. The draw follows the softmax of what
    remains; scale the logits first for a temperature.

    A NaN logit is never drawn, or is an error with `check_nan`. Equal `seed` and `offset` give
    equal results, with output `r` using random number `offset + r`; no seed means a fresh one.
    `out` is int32, or has the dtype of `indices`.
    """
    checks.rank(logits, 2)
    check_logits(logits)
    if indices is not None:
        checks.rank(indices, 1)
        yield checks.indices(indices, logits.shape[0])
    rows = indices or logits
    checks.dtype_in(top_k, dtypes.INDICES)
    checks.floats(top_p)
    checks.shape(top_k, rows.shape[:1], like=rows)
    checks.shape(top_p, rows.shape[:1], like=rows)
    checks.one_of("filter_apply_order", filter_apply_order, ("top_k_first", "joint"))
    if offset is not None:
        checks.within(offset, 0)
    checks.output(out, rows.shape[:1], indices.dtype if indices else dtypes.int32, dtypes.INDICES)
    if check_nan:
        yield HasNoNan(logits)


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
    rows = after["logits"] if after["indices"] is None else after["logits"][after["indices"]]
    joint = after["filter_apply_order"] == "joint"
    judge_draws(rows, after["top_k"], after["top_p"], after["out"], joint)


def judge_draws(rows: Array, top_k: Array, top_p: Array, tokens: Array, joint: bool) -> None:
    for row, k, p, token in zip(rows, top_k, top_p, tokens, strict=True):
        if token not in allowed_tokens(row, int(k), float(p), joint):
            raise AssertionError(f"token {token} should have been filtered out by k={k}, p={p}")


def _arguments(
    draw: Draw, vocabulary: int, top_k: list[int], top_p: list[float], **changes: object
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


@top_k_top_p_sampling_from_logits.cases
def _cases(draw: Draw) -> Iterator[Case]:
    top_k, top_p = [1, 5, 0, 40, 10**6, -1, 3] * 3, [1.0, 1.0, 0.3, 0.6, 0.1, 0.0, 1e-9] * 3
    for vocabulary in (1, 7, 5003):
        yield Case(f"{vocabulary} tokens", _arguments(draw, vocabulary, top_k, top_p), judge=_judge)
    options = {"filter_apply_order": "joint", "check_nan": True, "seed": None, "offset": 5}
    joint = _arguments(draw, 300, top_k, top_p, indices=draw.indices(21, 21), **options)
    yield Case("joint, indices", joint, judge=_judge)
    yield Case("no rows", _arguments(draw, 9, [], []), judge=_judge)


def varied_filters(draw: Vary) -> tuple[int, list[int], list[float]]:
    """The size of a vocabulary, and each row's `k` and `p`."""
    rows = draw.pick(0, *[1, 1, 2, 3, 9] * 4)
    (vocabulary,) = draw.sizes(1, least=1, room=1 / max(rows, 1))
    top_k = [
        draw.pick(0, draw.between(-1, 9), draw.between(1, vocabulary + 1)) for _ in range(rows)
    ]
    return vocabulary, top_k, [draw.pick(0, 1, 1e-9, 0.1, 0.5, 0.9, 0.999) for _ in range(rows)]


@varies(top_k_top_p_sampling_from_logits)
def _variation(draw: Vary) -> Case:
    vocabulary, top_k, top_p = varied_filters(draw)
    options = {
        "filter_apply_order": draw.option("top_k_first", "joint"),
        "indices": draw.option(None, draw.indices(max(len(top_k), 1), len(top_k))),
        "seed": draw.between(0, 2**64 - 1),
        "offset": draw.pick(None, draw.between(0, 2**64 - 1)),
    }
    return Case("", _arguments(draw, vocabulary, top_k, top_p, **options), judge=_judge)


@top_k_top_p_sampling_from_logits.workloads
def _workloads(draw: Draw) -> Iterator[Workload]:
    for rows, k, p in ((1, 1, 1.0), (1, 50, 0.9), (1, 0, 0.9), (16, 50, 0.9)):
        make = functools.partial(_arguments, draw, 128256, [k] * rows, [p] * rows)
        yield Workload(f"{rows} x 128256, k {k}, p {p}", make)
