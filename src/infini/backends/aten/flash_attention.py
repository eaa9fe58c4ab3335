"""Attention over packed sequences and KV caches. These formulas copy the lengths to the host."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from infini.backends.aten.attention import torch_attention
from infini.backends.aten.formulas import formula, widened
from infini.backends.aten.rotary import rotated
from infini.contracts.kv_cache import FLOAT8_CACHES
from infini.core.dtypes import int8
from infini.dispatch.torch_bridge import torch_dtype

_MOST_SCORES = 1 << 24


class Scoring(NamedTuple):
    scale: float | None
    causal: bool = False
    window: Sequence[int] = (-1, -1)
    softcap: float = 0.0
    slopes: Tensor | None = None
    sinks: Tensor | None = None
    drafts: Tensor | None = None
    """One sequence's bool mask. Each row is a query, and column `j` is the `j`th new token."""

    def count_unseen(self, queries: int, keys: int) -> int:
        """Counts the keys before the first query's window. Those may hold anything, or have no
        page."""
        return max(keys - queries - self.window[0], 0) if self.window[0] >= 0 else 0

    def of(self, sequences: slice) -> "Scoring":
        if self.slopes is None or self.slopes.dim() == 1:
            return self
        return self._replace(slopes=self.slopes[sequences])


def _attend(
    q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, out: Tensor, lse: Tensor | None
) -> None:
    """Writes to `out` the attention of equally long sequences, shaped `[B, length, heads, D]`.

    `k` and `v` leave out the keys that `count_unseen` counts. `lse` is `[B, heads, length]`.
    """
    if not out.numel():
        return
    q, k, v, out = (x.transpose(1, 2) for x in (q, k.to(q.dtype), v.to(q.dtype), out))
    queries, keys = q.shape[2], k.shape[2]
    left, right = (size if size >= 0 else queries + keys for size in scoring.window)
    right = 0 if scoring.causal else right
    extras = lse, scoring.slopes, scoring.sinks, scoring.drafts
    is_plain = keys and not scoring.softcap and all(extra is None for extra in extras)
    scale, is_grouped = scoring.scale, q.shape[1] != k.shape[1]
    # With two head sizes, as in latent attention, torch would copy the cache for each query head.
    is_plain = is_plain and not (is_grouped and k.shape[3] != v.shape[3])
    sees_all = right >= queries - 1
    if is_plain and left >= keys - 1 and (sees_all or (right == 0 and queries == keys)):
        out.copy_(torch_attention(q, k, v, None, 0.0, not sees_all, scale, is_grouped))
        return
    step = max(_MOST_SCORES // max(len(q) * q.shape[1] * keys, 1), 1)
    for first in range(0, queries, step):
        part = slice(first, min(first + step, queries))
        low, high = part.start + keys - queries, part.stop + keys - queries
        near = slice(max(low - left, 0), min(max(high + right, 1), keys))
        positions = torch.arange(low, high, device=q.device)
        ahead = torch.arange(near.start, near.stop, device=q.device) - positions[:, None]
        own_q, own_k, own_v = q[:, :, part], k[:, :, near], v[:, :, near]
        seen = (ahead >= -left) & (ahead <= right)
        if scoring.drafts is not None:
            columns = torch.arange(near.start, near.stop, device=q.device) - (keys - queries)
            padded = torch.nn.functional.pad(scoring.drafts[part], (1, 1), value=True)
            seen = seen & padded[:, (columns + 1).clamp(0, padded.shape[1] - 1)]
        if is_plain:
            result = torch_attention(own_q, own_k, own_v, seen, 0.0, False, scale, is_grouped)
            # Not every device's kernel gives zeros for a query that sees no key.
            out[:, :, part] = result.where(seen.any(-1, keepdim=True), 0)
            continue
        scores = _scores(own_q, own_k, ahead, scoring).where(seen, -math.inf)
        totals = scores.logsumexp(-1)
        weights = scores.softmax(-1).masked_fill(totals.isneginf()[..., None], 0)
        if scoring.sinks is not None:
            sinks = scoring.sinks[:, None].to(totals.dtype)
            share = torch.sigmoid(totals - sinks).masked_fill(totals.isneginf(), 0)
            weights, totals = weights * share[..., None], totals.logaddexp(sinks)
        out[:, :, part] = _grouped_product(weights, widened(own_v))
        if lse is not None:
            lse[:, :, part] = totals


def _scores(q: Tensor, k: Tensor, ahead: Tensor, scoring: Scoring) -> Tensor:
    scores = _grouped_product(widened(q), widened(k).mT)
    scores *= q.shape[-1] ** -0.5 if scoring.scale is None else scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    if scoring.slopes is not None:
        scores -= scoring.slopes.to(scores.dtype)[..., None, None] * ahead.abs()
    return scores


def _grouped_product(rows: Tensor, shared: Tensor) -> Tensor:
    """Returns `rows @ shared`, where each head of `shared` serves a group of heads of `rows`."""
    batch, heads, count, depth = rows.shape
    kv_heads, width = shared.shape[1], shared.shape[3]
    grouped = rows.reshape(batch, kv_heads, heads // kv_heads * count, depth)
    return (grouped @ shared).view(batch, heads, count, width)


def _cached(
    cache: Tensor, table: Tensor | None, rows: slice | list[int], begin: int, end: int
) -> Tensor:
    """Returns the keys or values from `begin` to `end` of the sequences in `rows`.

    The result has shape `[B, length, Hkv, D]`.
    """
    if table is None:
        return cache[:, begin:end][rows]
    if begin == end:
        begin = end = 0
    first, skipped = divmod(begin, cache.shape[1])
    pages = table[:, first : math.ceil(end / cache.shape[1])].long()[rows]
    gathered = torch.unflatten(cache.index_select(0, pages.flatten()), 0, pages.shape)
    return gathered.flatten(1, 2)[:, skipped : skipped + end - begin]


def _attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_totals: Tensor,
    key_ranges: Iterable[tuple[int, int]],
    table: Tensor | None,
    scoring: Scoring,
    out: Tensor,
    lse: Tensor | None = None,
) -> None:
    ranges = zip(itertools.pairwise(query_totals.tolist()), key_ranges, strict=True)
    for number, ((first, last), (begin, end)) in enumerate(ranges):
        own = slice(number, number + 1)
        unseen = scoring.count_unseen(last - first, end - begin)
        keys, values = (
            cache[None, begin + unseen : end]
            if table is None
            else _cached(cache, table, own, unseen, end - begin)
            for cache in (k, v)
        )
        own_lse = None if lse is None else lse[None, :, first:last]
        _attend(q[None, first:last], keys, values, scoring.of(own), out[None, first:last], own_lse)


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
    key_ranges = itertools.pairwise(cu_seqlens_k.tolist())
    _attend_packed(q, k, v, cu_seqlens_q, key_ranges, block_table, scoring, out, softmax_lse)


@formula()
def paged_attention_prefill_infinilm(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    cum_seq_lens_q: Tensor,
    alibi_slopes: Tensor | None,
    scale: float,
    out: Tensor,
) -> None:
    k, v = k_cache.transpose(1, 2), v_cache.transpose(1, 2)
    scoring = Scoring(scale, causal=True, slopes=alibi_slopes)
    key_ranges = [(0, length) for length in seq_lens.tolist()]
    _attend_packed(q, k, v, cum_seq_lens_q, key_ranges, block_tables, scoring, out)


@formula()
def paged_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k_bias: Tensor | None,
    cos_sin_cache: Tensor | None,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
    mask: Tensor | None,
    kv_cache_dtype: str,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    out: Tensor,
    softmax_lse: Tensor | None,
) -> None:
    def read(cache: Tensor, scales: Tensor | None, own: slice, keys: tuple[int, int]) -> Tensor:
        if scales is None:
            return _cached(cache, block_table, own, *keys).flatten(3)
        codes = _cached(cache.view(torch.int8), block_table, own, *keys).flatten(3)
        codes = codes.view(torch_dtype(FLOAT8_CACHES.get(kv_cache_dtype, int8))).to(q.dtype)
        if scales.numel() == 1:
            return codes * scales.reshape(()).to(q.dtype)
        return codes * _cached(scales, block_table, own, *keys)[..., None].to(q.dtype)

    if key_cache.dim() == 5:
        key_cache, value_cache = key_cache.movedim(3, 1), value_cache.movedim(3, 1)
    if mask is not None and mask.element_size() == 2:
        bits = 1 << torch.arange(16, device=mask.device)
        mask = (mask.view(torch.int16)[..., None] & bits).flatten(1)
    q = q if k_scale is None else widened(q)
    scoring = Scoring(softmax_scale, causal, window_size, softcap, alibi_slopes, sinks)
    ranges = zip(itertools.pairwise(cu_seqlens_q.tolist()), seq_lens.tolist(), strict=True)
    for number, ((first, last), length) in enumerate(ranges):
        own = slice(number, number + 1)
        keys = scoring.count_unseen(last - first, length), length
        k, v = read(key_cache, k_scale, own, keys), read(value_cache, v_scale, own, keys)
        if k_bias is not None and cos_sin_cache is not None:
            cos, sin = cos_sin_cache[slice(*keys)].to(q.dtype).chunk(2, -1)
            k = k + rotated(k_bias.to(q.dtype).expand_as(k), cos, sin, False)
        own_scoring = scoring.of(own)._replace(
            drafts=None if mask is None else mask[first:last] != 0
        )
        lse = None if softmax_lse is None else softmax_lse[None, :, first:last]
        _attend(q[None, first:last], k, v, own_scoring, out[None, first:last], lse)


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
            return [max(value, 0) for value in source.tolist()]
        return [default if source is None else source] * len(q)

    def turned(tokens: Tensor, start: int, advance: bool) -> Tensor:
        if rotary_cos is None or rotary_sin is None:
            return tokens
        at = start + advance * torch.arange(tokens.shape[-3], device=q.device)
        width = 2 * rotary_cos.shape[1]
        front = rotated(tokens[..., :width], rotary_cos[at], rotary_sin[at], rotary_interleaved)
        return torch.cat([front.to(tokens.dtype), tokens[..., width:]], -1)

    page_size = k_cache.shape[1]
    capacity = page_size * (1 if block_table is None else block_table.shape[1])
    rows = list(range(len(q))) if cache_batch_idx is None else cache_batch_idx.tolist()
    begins, ends = per_sequence(cache_leftpad, 0), per_sequence(cache_seqlens, capacity)
    appended = 0 if k is None else k.shape[1]
    if k is not None and v is not None:
        for number, (row, end) in enumerate(zip(rows, ends, strict=True)):
            keys = torch.arange(end, end + appended, device=q.device)
            new = (
                (row, keys)
                if block_table is None
                else (block_table[row].long()[keys // page_size], keys % page_size)
            )
            # Values are written first, because `v_cache` may be part of `k_cache`.
            v_cache[new] = v[number].to(v_cache.dtype)
            k_cache[new] = turned(k[number], end, True).to(k_cache.dtype)

    scoring = Scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    run = slice(0, 0)
    for (begin, end), alike in itertools.groupby(zip(begins, ends, strict=True)):
        run = slice(run.stop, run.stop + len(list(alike)))
        own_rows = run if cache_batch_idx is None else rows[run]
        first = begin + scoring.count_unseen(q.shape[1], end + appended - begin)
        _attend(
            turned(q[run], end, causal or max(window_size) >= 0),
            _cached(k_cache, block_table, own_rows, first, end + appended),
            _cached(v_cache, block_table, own_rows, first, end + appended),
            scoring.of(run),
            out[run],
            None if softmax_lse is None else softmax_lse[run],
        )
