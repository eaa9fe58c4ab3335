"""FlashAttention's functions, a sequence at a time. They read lengths back from the device."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from infini.backends.aten.formulas import formula, widened
from infini.backends.aten.rotary import rotated

_MOST_SCORES = 1 << 24


class Scoring(NamedTuple):
    scale: float | None
    causal: bool = False
    window: Sequence[int] = (-1, -1)
    softcap: float = 0.0
    slopes: Tensor | None = None


def attend(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, number: int) -> tuple[Tensor, Tensor]:
    """Sequence `number`, as `[length, heads, D]`. Returns the result and its lse, heads first."""
    queries, heads, size = q.shape
    k, v = (widened(x).repeat_interleave(heads // k.shape[1], 1) for x in (k, v))
    left, right = scoring.window[0], 0 if scoring.causal else scoring.window[1]
    positions = torch.arange(queries, device=q.device) + len(k) - queries
    step = max(_MOST_SCORES // max(heads * len(k), 1), 1)
    results, lses = [], []
    for part, position in zip(
        torch.split(widened(q), step), torch.split(positions, step), strict=True
    ):
        scores = torch.einsum("qhd,khd->hqk", part, k)
        scores *= size**-0.5 if scoring.scale is None else scoring.scale
        if scoring.softcap:
            scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
        ahead = torch.arange(len(k), device=q.device) - position[:, None]
        if scoring.slopes is not None:
            slopes = scoring.slopes if scoring.slopes.dim() == 1 else scoring.slopes[number]
            scores -= slopes.to(scores.dtype)[:, None, None] * ahead.abs()
        hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
        scores.masked_fill_(hidden, -math.inf)
        weights = scores.softmax(-1).masked_fill_(hidden, 0)
        # A key that no query sees may hold anything, NaN included.
        results.append(
            torch.einsum("hqk,khd->qhd", weights, v.masked_fill(hidden.all(0)[:, None, None], 0))
        )
        lses.append(scores.logsumexp(-1))
    return torch.cat(results), torch.cat(lses, 1)


def places(
    table: Tensor | None, row: int, begin: int, end: int, cache: Tensor
) -> tuple[Tensor, Tensor]:
    """The first two indices in `cache` of one sequence's keys."""
    keys = torch.arange(begin, end, device=cache.device)
    if table is None:
        return torch.full_like(keys, row), keys
    return table[row].long()[keys // cache.shape[1]], keys % cache.shape[1]


@formula()
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | None,
    block_table: Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    out: Tensor,
    softmax_lse: Tensor | None,
) -> None:
    scoring = Scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    ranges = (itertools.pairwise(totals.tolist()) for totals in (cu_seqlens_q, cu_seqlens_k))
    for number, ((first, last), (begin, end)) in enumerate(zip(*ranges, strict=True)):
        keys = (
            slice(begin, end)
            if block_table is None
            else places(block_table, number, 0, end - begin, k)
        )
        out[first:last], lse = attend(q[first:last], k[keys], v[keys], scoring, number)
        if softmax_lse is not None:
            softmax_lse[:, first:last] = lse


@formula()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_seqlens: Tensor | int | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    rotary_interleaved: bool,
    out: Tensor,
    softmax_lse: Tensor | None,
) -> None:
    def per_sequence(source: Tensor | int | None, default: int) -> list[int]:
        if isinstance(source, Tensor):
            return source.tolist()
        return [default if source is None else source] * len(q)

    def turned(tokens: Tensor, start: int, advance: bool) -> Tensor:
        if rotary_cos is None or rotary_sin is None:
            return tokens
        at, width = (
            start + advance * torch.arange(len(tokens), device=q.device),
            2 * rotary_cos.shape[1],
        )
        front = rotated(tokens[..., :width], rotary_cos[at], rotary_sin[at], rotary_interleaved)
        return torch.cat([front.to(tokens.dtype), tokens[..., width:]], -1)

    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    rows = range(len(q)) if cache_batch_idx is None else cache_batch_idx.tolist()
    sequences = list(
        zip(
            rows, per_sequence(cache_leftpad, 0), per_sequence(cache_seqlens, capacity), strict=True
        )
    )
    appended = 0 if k is None else k.shape[1]
    if k is not None and v is not None:
        for number, (row, _, end) in enumerate(sequences):
            new = places(block_table, row, end, end + appended, k_cache)
            k_cache[new], v_cache[new] = turned(k[number], end, True), v[number]
    scoring = Scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    for number, (row, begin, end) in enumerate(sequences):
        keys = places(block_table, row, begin, end + appended, k_cache)
        queries = turned(q[number], end, causal or max(window_size) >= 0)
        out[number], lse = attend(queries, k_cache[keys], v_cache[keys], scoring, number)
        if softmax_lse is not None:
            softmax_lse[number] = lse
