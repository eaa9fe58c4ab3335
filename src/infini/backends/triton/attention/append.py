"""Writes new keys and values into a cache, and rotates the keys and the queries."""

import triton
import triton.language as tl

from infini.backends.triton.attention.flash import find_cache_row
from infini.backends.triton.language import kernel, load, store, this_task


# fmt: off
@kernel(
    "tokens", "appended", "length", "key_capacity", "default_key_end", "row_count", "page_count",
    "positions", "advance", "table_stride0", "key_end", "cache_rows", "table",
)
def append_tokens(
    first_task, tokens, appended, length, key_capacity, default_key_end, row_count, page_count,
    positions, advance, heads, kv_heads,
    q, q_stride0, q_stride1, q_stride2, q_stride3, rotated_q,
    k, k_stride0, k_stride1, k_stride2, k_stride3,
    v, v_stride0, v_stride1, v_stride2, v_stride3,
    k_cache, k_cache_stride0, k_cache_stride1, k_cache_stride2, k_cache_stride3,
    v_cache, v_cache_stride0, v_cache_stride1, v_cache_stride2, v_cache_stride3,
    cos, cos_stride0, cos_stride1,
    sin, sin_stride0, sin_stride1,
    key_end, key_end_stride0,
    cache_rows, cache_rows_stride0,
    table, table_stride0, table_stride1,
    PAGE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    K_SIZE: tl.constexpr, V_SIZE: tl.constexpr, HEADS: tl.constexpr, CHANNELS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Appends new keys and values to the cache, and applies any rotary embedding.

    Each program handles the query, key and value at one token index of one sequence.
    """
    task = this_task(first_task, INDEX)
    sequence, token = task // tokens, task % tokens
    given = default_key_end if key_end is None else tl.load(key_end + sequence * key_end_stride0)
    has_end = (given >= 0) & (given <= key_capacity)
    end = tl.where(has_end, given, 0).to(INDEX)
    page, has_row = find_cache_row(sequence, cache_rows, cache_rows_stride0, row_count)
    slot = end + token
    is_stored = has_end & has_row & (token < appended) & (slot < key_capacity)
    if table is not None:
        entry = tl.load(table + page * table_stride0 + slot // PAGE * table_stride1, is_stored)
        is_stored = is_stored & (entry >= 0) & (entry < page_count)
        page, slot = entry.to(INDEX), slot % PAGE

    if is_stored:
        _move_heads(
            k + sequence * k_stride0 + token * k_stride1, k_stride2, k_stride3,
            k_cache + page * k_cache_stride0 + slot * k_cache_stride1,
            k_cache_stride2, k_cache_stride3, kv_heads,
            cos, cos_stride0, cos_stride1, sin, sin_stride0, sin_stride1, end + token, positions,
            PAIRS, INTERLEAVED, K_SIZE, HEADS, CHANNELS, INDEX,
        )
        _move_heads(
            v + sequence * v_stride0 + token * v_stride1, v_stride2, v_stride3,
            v_cache + page * v_cache_stride0 + slot * v_cache_stride1,
            v_cache_stride2, v_cache_stride3, kv_heads,
            None, 0, 0, None, 0, 0, 0, 0,
            0, False, V_SIZE, HEADS, CHANNELS, INDEX,
        )
    if PAIRS > 0:  # noqa: SIM102 - The first condition is compiled in.
        if token < length:
            _move_heads(
                q + sequence * q_stride0 + token * q_stride1, q_stride2, q_stride3,
                rotated_q + (sequence * length + token) * heads * K_SIZE, K_SIZE, 1, heads,
                cos, cos_stride0, cos_stride1, sin, sin_stride0, sin_stride1,
                end + advance * token, positions,
                PAIRS, INTERLEAVED, K_SIZE, HEADS, CHANNELS, INDEX,
            )


@triton.jit
def _move_heads(
    source, source_stride0, source_stride1, out, out_stride0, out_stride1, heads,
    cos, cos_stride0, cos_stride1, sin, sin_stride0, sin_stride1, position, positions,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, SIZE: tl.constexpr,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr, INDEX: tl.constexpr,
):
    """Copies one token's heads, and rotates them if `cos` and `sin` have a row for `position`."""
    channel = tl.arange(0, CHANNELS).to(INDEX)[None, :]
    if PAIRS > 0:
        if INTERLEAVED:
            pair, is_first, partner = channel // 2, channel % 2 == 0, channel ^ 1
        else:
            is_first = channel < PAIRS
            pair = tl.where(is_first, channel, channel - PAIRS)
            partner = tl.where(is_first, channel + PAIRS, pair)
        turns = channel < tl.where(position < positions, 2 * PAIRS, 0)
        cosine = load(cos + position * cos_stride0 + pair * cos_stride1, turns).to(tl.float32)
        sine = load(sin + position * sin_stride0 + pair * sin_stride1, turns).to(tl.float32)
        sine = tl.where(is_first, -sine, sine)
    for first in range(0, heads, HEADS):
        head = first + tl.arange(0, HEADS).to(INDEX)[:, None]
        exists = (head < heads) & (channel < SIZE)
        x = load(source + head * source_stride0 + channel * source_stride1, exists)
        if PAIRS > 0:
            y = load(source + head * source_stride0 + partner * source_stride1, exists & turns)
            x = tl.where(turns, x * cosine + y * sine, x)
        store(out + head * out_stride0 + channel * out_stride1, x, exists)
# fmt: on
