"""Flash attention: a tiled online softmax that never stores the whole score matrix.

Each program handles a tile of rows of one sequence and KV head, and one split of the keys that
those rows see. Row `r` is query `r // GROUP` of head `r % GROUP`, so the query heads of a group
share each load of keys.
"""

# In Triton 3.0, a dtype equals no constant unless the constant comes first.
# ruff: noqa: SIM300

import triton
import triton.language as tl

from infini.backends.triton.attention.drafts import without_hidden
from infini.backends.triton.attention.heads import bias_terms, load_cached, load_heads
from infini.backends.triton.language import (
    dot,
    from_bits,
    kernel,
    load,
    narrow,
    store,
    tanh,
    this_task,
    two_sum,
    widen,
)

_LOG2_E = tl.constexpr(1.4426950408889634)
_LN_2 = tl.constexpr(0.6931471805599453)


# fmt: off
@kernel(
    "batch", "length", "tiles", "splits", "key_capacity", "default_key_end", "appended",
    "row_count", "page_count", "window_left", "window_right", "table_stride0", "positions",
    "lse_stride0", "lse_stride1", "lse_stride2", "mask_stride0", "mask_stride1", "mask_stride2",
    "scale", "softcap", "query_begin", "query_end", "key_begin", "key_end", "cache_rows", "table",
    "slopes", "sinks", "k_scale", "v_scale", "drafts", "drafts_stride0", "draft_words",
)
def attend(
    first_task, batch, length, kv_heads, tiles, splits, key_capacity, default_key_end, appended,
    row_count, page_count, window_left, window_right, positions,
    scale: tl.int64, softcap: tl.int64,
    q, q_stride0, q_stride1, q_stride2, q_stride3,
    k, k_stride0, k_stride1, k_stride2, k_stride3, piece_stride,
    v, v_stride0, v_stride1, v_stride2, v_stride3,
    out, out_stride0, out_stride1, out_stride2, out_stride3,
    lse, lse_stride0, lse_stride1, lse_stride2,
    mask, mask_stride0, mask_stride1, mask_stride2, mask_stride3,
    drafts, drafts_stride0, drafts_stride1, draft_words,
    slopes, slopes_stride0, slopes_stride1,
    sinks, sinks_stride0,
    k_scale, k_scales, k_scales_stride0, k_scales_stride1, k_scales_stride2,
    v_scale, v_scales, v_scales_stride0, v_scales_stride1, v_scales_stride2,
    bias, bias_stride0, bias_stride1,
    cos_sin, cos_sin_stride0, cos_sin_stride1,
    query_begin, query_begin_stride0,
    query_end, query_end_stride0,
    key_begin, key_begin_stride0,
    key_end, key_end_stride0,
    cache_rows, cache_rows_stride0,
    table, table_stride0, table_stride1,
    split_sums, split_norms,
    GROUP: tl.constexpr, PAGE: tl.constexpr, TOP_LEFT: tl.constexpr, FROM_ZERO: tl.constexpr,
    K_SIZE: tl.constexpr, K_BLOCK: tl.constexpr, K_REST: tl.constexpr,
    V_SIZE: tl.constexpr, V_BLOCK: tl.constexpr, PIECE: tl.constexpr, FORMAT: tl.constexpr,
    CAPPED: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    K_ALIGN: tl.constexpr, V_ALIGN: tl.constexpr, NATIVE: tl.constexpr,
    DECODES_ONCE: tl.constexpr, V_DTYPE: tl.constexpr, WORK: tl.constexpr, INDEX: tl.constexpr,
):
    DTYPE: tl.constexpr = q.dtype.element_ty
    task = this_task(first_task, INDEX)
    kv_head = task % kv_heads
    split = (task // kv_heads % splits).to(tl.int32)
    # The last tiles start first, because they take longest under a causal mask.
    tile = tiles - 1 - task // kv_heads // splits
    if query_begin is None:
        sequence = tile // (tiles // batch)
        first_row = tile % (tiles // batch) * ROWS
        first_query = 0
        queries = length
    else:
        sequence, first_row, first_query, queries = _locate_packed(
            tile, query_begin, query_begin_stride0, query_end, query_end_stride0, batch, length,
            GROUP, ROWS,
        )
    if (first_row < 0) | (first_row // GROUP >= queries):
        return

    row = first_row + tl.arange(0, ROWS)
    is_row = row // GROUP < queries
    query = first_query + row // GROUP
    head = kv_head * GROUP + row % GROUP
    q += sequence * q_stride0 + query * q_stride1 + head * q_stride2
    q_front = load_heads(q, is_row, q_stride3, 0, K_BLOCK, K_SIZE, INDEX)
    if K_REST > 0:
        q_rest = load_heads(q, is_row, q_stride3, K_BLOCK, K_REST, K_SIZE, INDEX)
    if bias is not None:
        bias += kv_head * bias_stride0
        b_front = bias_terms(
            q, is_row, q_stride3, bias, bias_stride1, 0, K_BLOCK, K_SIZE, WORK, INDEX
        )
        if K_REST > 0:
            b_rest = bias_terms(
                q, is_row, q_stride3, bias, bias_stride1, K_BLOCK, K_REST, K_SIZE, WORK, INDEX
            )
    if slopes is not None:
        slope = load(slopes + sequence * slopes_stride0 + head * slopes_stride1, is_row)
    if mask is not None:
        mask += sequence * mask_stride0 + query * mask_stride1 + head * mask_stride2
    if drafts is not None:
        drafts += query * drafts_stride0

    first_key, end_key = _key_range(
        sequence, key_begin, key_begin_stride0, key_end, key_end_stride0,
        default_key_end, appended, key_capacity, FROM_ZERO,
    )
    cache_row, has_row = find_cache_row(sequence, cache_rows, cache_rows_stride0, row_count)
    end_key = tl.where(has_row, end_key, first_key)
    # Tell Triton how the strides are aligned. By itself Triton only detects multiples of 16, and
    # 128-bit loads need less than that.
    if K_ALIGN > 1:
        k_stride0, k_stride1, k_stride2 = _multiples(k_stride0, k_stride1, k_stride2, K_ALIGN)
        piece_stride = piece_stride // K_ALIGN * K_ALIGN
    if V_ALIGN > 1:
        v_stride0, v_stride1, v_stride2 = _multiples(v_stride0, v_stride1, v_stride2, V_ALIGN)
    k += kv_head * k_stride2
    v += kv_head * v_stride2
    if table is None:
        k += cache_row * k_stride0
        v += cache_row * v_stride0
    else:
        table += cache_row * table_stride0

    # Keys and positions are counted from the start of the cache row.
    origin = first_key if TOP_LEFT else end_key - queries
    position = origin + (row // GROUP).to(tl.int32)[:, None]
    earliest = origin + (first_row // GROUP).to(tl.int32)
    latest = origin + tl.minimum((first_row + ROWS - 1) // GROUP, queries - 1).to(tl.int32)
    first_seen = tl.maximum(earliest - window_left, first_key)
    low, high, blocks, first_inner, inner_blocks = _split_blocks(
        first_seen // RUN * RUN, tl.minimum(latest + window_right + 1, end_key),
        latest - window_left, earliest + window_right + 1, split, splits, KEYS,
    )

    factor, cap = from_bits(scale, WORK), from_bits(softcap, WORK)
    if k_scale is not None:
        factor *= widen(tl.load(k_scale)).to(WORK)
    # Plain float32 scores are scaled by log2(e) for `exp2`, which saves a multiply per score.
    IS_PLAIN: tl.constexpr = (not CAPPED and slopes is None) and mask is None
    BASE_2: tl.constexpr = IS_PLAIN and WORK == tl.float32
    if BASE_2:
        factor *= _LOG2_E
    largest = tl.full((ROWS,), float("-inf"), WORK)
    total = tl.zeros((ROWS,), WORK)
    sums = tl.zeros((ROWS, V_BLOCK), WORK)
    # Compensated summation costs registers, and only float32 results show the rounding error of a
    # long sum.
    COMPENSATED: tl.constexpr = DTYPE == tl.float32
    if COMPENSATED:
        lost_total = tl.zeros_like(total)
        lost_sums = tl.zeros_like(sums)
    # The first pass handles the key blocks that every row sees in full. The second handles the
    # blocks on either side of those, which need masking.
    for AT_EDGE in tl.static_range(2):
        for step in range(blocks - inner_blocks if AT_EDGE else inner_blocks):
            if AT_EDGE:
                block = tl.where(step < first_inner, step, step + inner_blocks)
            else:
                block = first_inner + step
            # Where the values of `RUN` keys are adjacent, they are loaded together or not at all.
            key = low + block * KEYS + tl.arange(0, KEYS)
            run = low // RUN + block * (KEYS // RUN) + tl.arange(0, KEYS) // RUN
            is_key = run * RUN < high if AT_EDGE else tl.full((KEYS,), 1, tl.int1)
            if table is None:
                k_rows = k + key.to(INDEX) * k_stride1
                v_rows = v + key.to(INDEX) * v_stride1
                is_stored = is_key
            else:
                entry = table + (run // (PAGE // RUN)).to(INDEX) * table_stride1
                page = tl.load(entry, is_key, other=-1)
                is_stored = is_key & (page >= 0) & (page < page_count)
                slot = (run % (PAGE // RUN) * RUN + tl.arange(0, KEYS) % RUN).to(INDEX)
                k_rows = k + (page.to(INDEX) * k_stride0 + slot * k_stride1)
                v_rows = v + (page.to(INDEX) * v_stride0 + slot * v_stride1)

            keys = load_cached(
                k_rows, is_stored, k_stride3, piece_stride, 0, K_BLOCK, K_SIZE, PIECE, FORMAT,
                NATIVE, DECODES_ONCE, DTYPE, INDEX,
            )
            scores = _product(q_front, tl.trans(keys), tl.zeros((ROWS, KEYS), WORK))
            if K_REST > 0:
                rest = load_cached(
                    k_rows, is_stored, k_stride3, piece_stride, K_BLOCK, K_REST, K_SIZE, PIECE,
                    FORMAT, NATIVE, DECODES_ONCE, DTYPE, INDEX,
                )
                scores = _product(q_rest, tl.trans(rest), scores)
            if k_scales is not None:
                place = page.to(INDEX) * k_scales_stride0 + slot * k_scales_stride1
                factors = load(k_scales + place + kv_head * k_scales_stride2, is_stored)
                scores *= factors.to(WORK)[None, :]
            if bias is not None:
                angles = cos_sin + key.to(INDEX) * cos_sin_stride0
                has_angles = is_stored & (key < positions)
                front = load_heads(angles, has_angles, cos_sin_stride1, 0, K_BLOCK, K_SIZE, INDEX)
                scores = _product(b_front, tl.trans(widen(front).to(WORK)), scores)
                if K_REST > 0:
                    back = load_heads(
                        angles, has_angles, cos_sin_stride1, K_BLOCK, K_REST, K_SIZE, INDEX
                    )
                    scores = _product(b_rest, tl.trans(widen(back).to(WORK)), scores)
            scores *= factor
            if CAPPED:
                scores = cap * tanh(scores * (1 / cap))
            if slopes is not None:
                distance = tl.abs(key[None, :] - position).to(WORK)
                scores -= slope.to(WORK)[:, None] * distance
            if mask is not None:
                entries = mask[:, None] + key.to(INDEX)[None, :] * mask_stride3
                scores = _masked(scores, entries, is_row[:, None] & is_key[None, :])
            if drafts is not None:
                first_column = (low + block * KEYS - origin).to(tl.int32)
                scores = without_hidden(
                    scores, drafts, drafts_stride1, draft_words, is_row, first_column, INDEX
                )
            if AT_EDGE:
                last_seen = tl.minimum(position + window_right, high - 1)
                is_seen = (key[None, :] >= position - window_left) & (key[None, :] <= last_seen)
                scores = tl.where(is_seen, scores, float("-inf"))

            raised = tl.maximum(largest, tl.max(scores, 1))
            reference = _reference_point(raised)
            weights = _power(scores - reference[:, None], BASE_2)
            decay = _power(largest - reference, BASE_2)
            largest = raised
            if COMPENSATED:
                total, lost_total = two_sum(total * decay, lost_total * decay + tl.sum(weights, 1))
            else:
                total = total * decay + tl.sum(weights, 1)
            values = load_cached(
                v_rows, is_stored, v_stride3, 0, 0, V_BLOCK, V_SIZE, None, FORMAT, NATIVE,
                DECODES_ONCE, V_DTYPE, INDEX,
            )
            if AT_EDGE and RUN > 1:
                is_stored &= (key >= first_seen) & (key < high)
                values = tl.where(is_stored[:, None], values, tl.zeros_like(values))
            if v_scales is not None:
                place = page.to(INDEX) * v_scales_stride0 + slot * v_scales_stride1
                factors = load(v_scales + place + kv_head * v_scales_stride2, is_stored)
                if V_DTYPE == tl.float16:  # Scale the values, since scaled weights would underflow.
                    values = narrow(widen(values) * factors.to(WORK)[:, None], V_DTYPE)
                else:
                    weights *= factors.to(WORK)[None, :]
            if COMPENSATED:
                block_sums = _product(weights, values, lost_sums * decay[:, None])
                sums, lost_sums = two_sum(sums * decay[:, None], block_sums)
            else:
                sums = _product(narrow(weights, values.dtype), values, sums * decay[:, None])

    if BASE_2:
        largest *= _LN_2
    if v_scale is not None:
        sums *= tl.where(total == 0, 0.0, widen(tl.load(v_scale)).to(WORK))[:, None]
    if sinks is not None:  # A sink acts as a key with no value. Only the first split counts it.
        sink = load(sinks + head * sinks_stride0, is_row).to(WORK)
        sink = tl.where(split == 0, sink, float("-inf"))
        raised = tl.maximum(largest, sink)
        decay = tl.exp(largest - _reference_point(raised))
        total = total * decay + tl.exp(sink - _reference_point(raised))
        sums *= decay[:, None]
        largest = raised
    channel = tl.arange(0, V_BLOCK).to(INDEX)[None, :]
    is_element = is_row[:, None] & (channel < V_SIZE)
    if splits > 1:
        token = query if query_begin is not None else sequence * length + query
        part = (token * (kv_heads * GROUP) + head) * splits + split
        tl.store(split_sums + part[:, None] * V_SIZE + channel, sums, is_element)
        tl.store(split_norms + 2 * part, largest, is_row)
        tl.store(split_norms + 2 * part + 1, total, is_row)
    else:
        out_rows = out + (sequence * out_stride0 + query * out_stride1 + head * out_stride2)
        result = sums * _normaliser(total)[:, None]
        store(out_rows[:, None] + channel * out_stride3, result, is_element)
        if lse is not None:
            place = sequence * lse_stride0 + query * lse_stride1 + head * lse_stride2
            store(lse + place, _reference_point(largest) + tl.log(total), is_row)


@kernel(
    "batch", "length", "splits", "lse_stride0", "lse_stride1", "lse_stride2",
    "query_begin", "query_end",
)
def join_splits(
    first_task, batch, length, heads, splits, split_sums, split_norms,
    out, out_stride0, out_stride1, out_stride2, out_stride3,
    lse, lse_stride0, lse_stride1, lse_stride2,
    query_begin, query_begin_stride0,
    query_end, query_end_stride0,
    V_SIZE: tl.constexpr, CHANNELS: tl.constexpr, SPLITS: tl.constexpr, INDEX: tl.constexpr,
):
    """Merges the partial results of all splits.

    Each program handles `CHANNELS` channels of one head of one query.
    """
    task = this_task(first_task, INDEX)
    PIECES: tl.constexpr = (V_SIZE + CHANNELS - 1) // CHANNELS
    row = task // PIECES
    sequence, query, head = row // heads // length, row // heads % length, row % heads
    if query_begin is not None:
        first_query = _clamped(query_begin, 0, length)
        end_query = _clamped(query_end + (batch - 1).to(INDEX) * query_end_stride0, 0, length)
        if (query < first_query) | (query >= end_query):
            return

    is_split = tl.arange(0, SPLITS) < splits
    part = row * splits + tl.arange(0, SPLITS)
    channel = task % PIECES * CHANNELS + tl.arange(0, CHANNELS)
    is_element = is_split[:, None] & (channel < V_SIZE)[None, :]
    sums = load(split_sums + part[:, None] * V_SIZE + channel[None, :], is_element)
    largest = tl.load(split_norms + 2 * part, is_split, other=float("-inf"))
    reference = _reference_point(tl.max(largest, 0))
    decay = tl.exp(largest - reference)
    total = tl.sum(decay * load(split_norms + 2 * part + 1, is_split), 0)
    result = tl.sum(sums * decay[:, None], 0) * _normaliser(total)
    out += sequence * out_stride0 + query * out_stride1 + head * out_stride2
    store(out + channel * out_stride3, result, channel < V_SIZE)
    if lse is not None:
        place = sequence * lse_stride0 + query * lse_stride1 + head * lse_stride2
        store(lse + place, reference + tl.log(total), task % PIECES == 0)


@triton.jit
def _key_range(
    sequence, begins, begin_stride, ends, end_stride, default_end, appended, capacity,
    FROM_ZERO: tl.constexpr,
):
    """Returns where the sequence's keys begin and end, clamped to the capacity of a cache row."""
    if FROM_ZERO:
        before = tl.maximum(tl.load(begins + sequence * begin_stride), 0)
        count = tl.maximum(tl.load(ends + sequence * end_stride), before) - before
        end = tl.minimum(count, capacity).to(tl.int32)
        begin = tl.zeros_like(end)
    else:
        if ends is None:
            end = tl.minimum(default_end, capacity)
        else:
            end = _clamped(ends + sequence * end_stride, 0, capacity)
        if begins is None:
            begin = tl.zeros_like(end)
        else:
            begin = _clamped(begins + sequence * begin_stride, 0, end)
    return begin, tl.minimum(end + appended, capacity)


@triton.jit
def find_cache_row(sequence, cache_rows, stride, row_count):
    """Returns the sequence's row of the cache or block table, and whether that row exists."""
    row = sequence if cache_rows is None else tl.load(cache_rows + sequence * stride)
    return row.to(sequence.dtype), (row >= 0) & (row < row_count)


@triton.jit
def _clamped(pointer, low, high):
    return tl.minimum(tl.maximum(tl.load(pointer), low), high).to(tl.int32)


@triton.jit
def _locate_packed(
    tile, begins, begin_stride, ends, end_stride, batch, length,
    GROUP: tl.constexpr, ROWS: tl.constexpr,
):
    """Finds the packed sequence that a tile belongs to, by binary search.

    Returns the sequence, the tile's first row within the sequence, the sequence's first query, and
    its number of queries.

    The tiles of sequence `b` are numbered from `begins[b] * GROUP // ROWS + b`. Whatever the
    lengths are, that gives each sequence enough tiles, with at most one to spare.
    """
    sequence = tl.zeros_like(tile)
    beyond = sequence + batch
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        before = _clamped(begins + middle * begin_stride, 0, length).to(tile.dtype)
        has_begun = before * GROUP // ROWS + middle <= tile
        sequence = tl.where(has_begun, middle, sequence)
        beyond = tl.where(has_begun, beyond, middle)
    begin = _clamped(begins + sequence * begin_stride, 0, length)
    end = _clamped(ends + sequence * end_stride, begin, length)
    first_tile = begin.to(tile.dtype) * GROUP // ROWS + sequence
    return sequence, (tile - first_tile) * ROWS, begin, end - begin


@triton.jit
def _split_blocks(low, high, inner_low, inner_high, split, splits, KEYS: tl.constexpr):
    """Divides the keys from `low` to `high` among the splits, in blocks of `KEYS`.

    Returns the start and end of this split's keys, its number of blocks, the index of its first
    inner block, and its number of inner blocks. An inner block lies wholly between `inner_low` and
    `inner_high`.
    """
    high = tl.maximum(high, low)
    share = tl.cdiv(tl.cdiv(high - low, KEYS), splits) * KEYS
    low = tl.minimum(low + split * share, high)
    high = tl.minimum(low + share, high)
    first_inner = tl.cdiv(tl.maximum(inner_low, low) - low, KEYS)
    end_inner = (tl.maximum(tl.minimum(inner_high, high), low) - low) // KEYS
    return low, high, tl.cdiv(high - low, KEYS), first_inner, tl.maximum(end_inner - first_inner, 0)


# fmt: on


@triton.jit
def _multiples(x, y, z, OF: tl.constexpr):
    return x // OF * OF, y // OF * OF, z // OF * OF


@triton.jit
def _product(left, right, total):
    """Returns `total + left @ right`. A single row needs neither `tl.dot` nor its shared memory."""
    if left.shape[0] == 1:
        total += tl.sum(tl.trans(widen(left)) * widen(right), 0)[None, :]
    else:
        total = dot(left, right, total)
    return total


@triton.jit
def _masked(scores, entries, exists):
    entry = widen(tl.load(entries, exists, other=0))
    if entry.dtype.is_floating():
        scores += entry.to(scores.dtype)
    else:
        scores = tl.where(entry != 0, scores, float("-inf"))
    return scores


@triton.jit
def _power(x, BASE_2: tl.constexpr):
    return tl.exp2(x) if BASE_2 else tl.exp(x)


@triton.jit
def _reference_point(largest):
    """Returns the row maximum for softmax to subtract, or 0 if the row has seen no key.

    The maximum of such a row is -inf, and `-inf - -inf` is NaN.
    """
    return tl.where(largest == float("-inf"), 0.0, largest)


@triton.jit
def _normaliser(total):
    """Returns `1 / total`, or 0 for a row that saw no key, so that the row's output is zeros."""
    return tl.where(total == 0, 0.0, 1 / total)
