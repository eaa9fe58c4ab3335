"""Attention over packed sequences and KV caches, against plain NumPy.

Dtypes, head sizes and the presence of an option are compiled in, so the tables below fix those,
and everything that a kernel learns at run time is drawn at random.
"""

import numpy as np
import pytest

from infini.core.dtypes import bfloat16, float16, float32, float64, int32, int64, uint32
from infini.samples.generators import InputGenerator
from tests.support.attention import attend, flash_biases, rotate
from tests.support.by_name import (
    assert_same_on_any_thread_count,
    assert_within_tolerance,
    run_guarded,
)
from tests.support.operators import compiled_for, target_with_lanes

VARLEN, KVCACHE = "flash_attn_varlen_func", "flash_attn_with_kvcache"
PAGED, PAGED_PREFILL = "paged_attention_infinilm", "paged_attention_prefill_infinilm"
ROUNDS = 8
QUERY_COUNTS = (0, 1, 1, 2, 3, 5, 16, 17, 25, 49, 97)
KEY_COUNTS = (0, 1, 2, 7, 63, 64, 65, 95, 96, 97, 193, 513, 790)


def pick(draw, choices):
    return choices[draw.random.integers(len(choices))]


def random_scoring(draw, options, batch, heads):
    sizes = (-1, -1, -1, 0, 1, 40, 100, 2**40)
    slopes = draw.uniform(*pick(draw, [(heads,), (batch, heads)]), dtype=float32) / 8
    return {
        "softmax_scale": pick(draw, [None, None, 0.1, -0.05, 0.0]),
        "causal": pick(draw, [True, False]),
        "window_size": (pick(draw, sizes), pick(draw, sizes)),
        "softcap": pick(draw, [0.5, 30.0]) if "softcap" in options else 0.0,
        "alibi_slopes": slopes if "alibi" in options else None,
    }


def expected_of(number, q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes):
    slopes = alibi_slopes if np.ndim(alibi_slopes) < 2 else alibi_slopes[number]
    biases = flash_biases(len(q), len(k), causal, window_size, slopes)
    return attend(q, k, v, softmax_scale, biases, softcap)


class Cache:
    """Holds NaN wherever no token has been put, and a wild id for each page that is not used."""

    def __init__(self, draw, rows, capacity, kv_heads, sizes, page=0, index=int32):
        self.page, self.table, shape = page, None, (rows, capacity)
        if page:
            pages = -(-capacity // page)
            self._pages = draw.distinct(rows * pages + 1, rows, pages)
            self.table = np.full((rows, pages), 2**31 - 1, index.numpy)
            shape = (rows * pages + 1, page)
        self.k, self.v = (draw.output(*shape, kv_heads, size) for size in sizes)

    def reserve(self, row, begin, count):
        keys = np.arange(begin, begin + count)
        if not self.page:
            return row, keys
        pages = self.table[row, keys // self.page] = self._pages[row, keys // self.page]
        return pages, keys % self.page

    def put(self, row, begin, k, v):
        places = self.reserve(row, begin, len(k))
        self.k[places], self.v[places] = k, v


def random_varlen(draw, group, sizes, options, queries=None, keys=None):
    """The arguments, and what the outputs should hold."""
    batch, kv_heads = len(queries) if queries else pick(draw, [1, 2, 4]), pick(draw, [1, 2])
    queries = queries or [pick(draw, QUERY_COUNTS) for _ in range(batch)]
    keys = keys or [pick(draw, [count, pick(draw, KEY_COUNTS)]) for count in queries]
    heads, index = group * kv_heads, int64 if "int64" in options else int32
    qs = [draw.normal(count, heads, sizes[0]) for count in queries]
    ks, vs = ([draw.normal(count, kv_heads, size) for count in keys] for size in sizes)
    k, v, table = np.concatenate(ks), np.concatenate(vs), None
    if "paged" in options:
        cache = Cache(draw, batch, max(keys) + 3, kv_heads, sizes, pick(draw, [1, 5, 16, 256]))
        for row in range(batch):
            cache.put(row, 0, ks[row], vs[row])
        k, v, table = cache.k, cache.v, cache.table
    scoring = random_scoring(draw, options, batch, heads)
    results = [expected_of(b, qs[b], ks[b], vs[b], **scoring) for b in range(batch)]
    expected = {"out": np.concatenate([out for out, _ in results])}
    arguments = {
        "q": np.concatenate(qs),
        "k": k,
        "v": v,
        "cu_seqlens_q": draw.array(np.cumsum([0, *queries]), index),
        "cu_seqlens_k": draw.array(np.cumsum([0, *keys]), index),
        "block_table": table,
        "max_seqlen_q": max(queries),
        "max_seqlen_k": max(keys),
        "dropout_p": 0.0,
        "deterministic": False,
        "return_attn_probs": "lse" in options,
        "out": draw.output(*expected["out"].shape),
        **scoring,
    }
    if "lse" in options:
        expected["softmax_lse"] = np.concatenate([lse for _, lse in results], 1)
        arguments["softmax_lse"] = draw.output(heads, sum(queries), dtype=float32)
        arguments["s_dmask"] = draw.output(0)
    return arguments, expected


def random_kvcache(draw, group, sizes, options, queries=None, ends=None):
    batch, kv_heads = len(ends) if ends else pick(draw, [1, 2, 3]), pick(draw, [1, 2])
    heads, queries = group * kv_heads, queries or pick(draw, [1, 1, 1, 2, 3, 20])
    if ends is None:
        ends = [pick(draw, KEY_COUNTS) for _ in range(batch)]
        ends = ends[:1] * batch if "int" in options or pick(draw, [True, False]) else ends
    begins = [pick(draw, [0, min(1, end), end // 2, end]) * ("leftpad" in options) for end in ends]
    rows = draw.distinct(batch + 1, batch) if "rows" in options else range(batch)
    new = pick(draw, [queries, queries, 0, 4]) if "append" in options else 0
    page = pick(draw, [1, 5, 16, 256]) if "paged" in options else 0
    cache = Cache(draw, batch + 1, max(*ends, 512) + new, kv_heads, sizes, page)
    scoring = random_scoring(draw, options, batch, heads)
    q = draw.normal(batch, queries, heads, sizes[0])
    new_k, new_v = (draw.normal(batch, new, kv_heads, size) for size in sizes)
    angles = draw.random.random((max(ends) + max(new, queries), 8 * ("rotary" in options))) * 7
    cos, sin, adjacent = (
        draw.array(np.cos(angles)),
        draw.array(np.sin(angles)),
        "adjacent" in options,
    )

    def turned(tokens, start, step):
        at = start + step * np.arange(len(tokens))
        each = [rotate(x, cos[p], sin[p], adjacent) for x, p in zip(tokens, at, strict=True)]
        return np.reshape(each, tokens.shape)

    results, appended = [], []
    for b, (row, begin, end) in enumerate(zip(rows, begins, ends, strict=True)):
        k, v = (draw.normal(end - begin, kv_heads, size) for size in sizes)
        cache.put(row, begin, k, v)
        appended.append((cache.reserve(row, end, new), turned(new_k[b], end, 1), new_v[b]))
        k, v = np.concatenate([k, appended[-1][1]]), np.concatenate([v, new_v[b]])
        step = scoring["causal"] or scoring["window_size"] != (-1, -1)
        results.append(expected_of(b, turned(q[b], end, step), k, v, **scoring))
    expected = {
        "out": np.stack([out for out, _ in results]),
        "k_cache": cache.k.astype(np.float64),
        "v_cache": cache.v.astype(np.float64),
    }
    for places, k, v in appended:
        expected["k_cache"][places], expected["v_cache"][places] = k, v
    arguments = {
        "q": q,
        "k_cache": cache.k,
        "v_cache": cache.v,
        **({"k": new_k, "v": new_v} if "append" in options else {}),
        **({"rotary_cos": cos, "rotary_sin": sin} if "rotary" in options else {}),
        "cache_seqlens": ends[0] if "int" in options else draw.array(ends, int32),
        "cache_batch_idx": draw.array(rows, int32) if "rows" in options else None,
        "cache_leftpad": draw.array(begins, int32) if "leftpad" in options else None,
        "block_table": cache.table,
        "rotary_interleaved": adjacent,
        "num_splits": pick(draw, [0, 3]),
        "return_softmax_lse": "lse" in options,
        "out": draw.output(*expected["out"].shape),
        **scoring,
    }
    if "lse" in options:
        expected["softmax_lse"] = np.stack([lse for _, lse in results])
        arguments["softmax_lse"] = draw.output(batch, heads, queries, dtype=float32)
    return arguments, expected


def check(name, dtype, arguments, expected, layout="dense", slots=(0, 8)):
    for slot in slots:
        actual = run_guarded(name, arguments, slot, layout)
        for output, values in expected.items():
            assert_within_tolerance(name, actual[output], values, dtype)


@pytest.mark.parametrize(
    ("dtype", "group", "sizes", "options", "layout"),
    [
        (bfloat16, 3, (64, 64), "", "dense"),
        (float32, 1, (46, 46), "paged softcap alibi lse", "padded"),
        (float16, 4, (24, 7), "paged int64", "stepped"),
        (float64, 18, (5, 9), "alibi", "reversed"),
    ],
    ids=str,
)
def test_random_packed_sequences(dtype, group, sizes, options, layout):
    draw = InputGenerator(dtype, options)
    for _ in range(ROUNDS):
        check(VARLEN, dtype, *random_varlen(draw, group, sizes, options), layout)


@pytest.mark.parametrize("options", ["", "softcap alibi lse"])
def test_the_pytorch_slot_may_take_the_queries_a_few_at_a_time(options, monkeypatch):
    monkeypatch.setattr("infini.backends.aten.flash_attention._MOST_SCORES", 600)
    draw = InputGenerator(float32, options)
    for _ in range(2 * ROUNDS):
        sample = random_varlen(draw, 2, (5, 9), options, [30, 17, 25], [30, 50, 7])
        check(VARLEN, float32, *sample, slots=[8])


@pytest.mark.parametrize(
    ("dtype", "group", "sizes", "options", "layout"),
    [
        (bfloat16, 4, (72, 72), "paged append", "dense"),
        (float32, 2, (20, 20), "append rotary rows lse", "padded"),
        (float32, 5, (17, 3), "paged append rotary adjacent rows leftpad softcap alibi", "dense"),
        (float16, 1, (256, 256), "int leftpad", "dense"),
    ],
    ids=str,
)
def test_random_caches(dtype, group, sizes, options, layout):
    draw = InputGenerator(dtype, options)
    for _ in range(ROUNDS):
        check(KVCACHE, dtype, *random_kvcache(draw, group, sizes, options), layout)


@pytest.mark.parametrize(("lanes", "registers"), [(4, 32), (16, 32)])
def test_other_vector_widths_stay_inside_their_arrays(lanes, registers):
    draw = InputGenerator(bfloat16, "widths")
    with compiled_for(target_with_lanes(lanes, checked=True)._replace(registers=registers)):
        sample = random_varlen(draw, 3, (46, 33), "paged", [1, 70, 5], [600, 97, 3])
        check(VARLEN, bfloat16, *sample, slots=[0])


def test_a_very_wide_window_still_gives_each_query_its_own_rotation():
    options = "append rotary rows lse"
    arguments, _ = random_kvcache(InputGenerator(float32, "wide"), 2, (20, 20), options, 3, [9])
    wide, narrow = (
        run_guarded(KVCACHE, {**arguments, "causal": False, "window_size": (left, -1)}, 0)["out"]
        for left in (2**40, 100)
    )
    np.testing.assert_array_equal(wide, narrow)


def random_head_major(draw, name, group, size, index, has_slopes):
    batch, kv_heads = pick(draw, [1, 2, 4]), pick(draw, [1, 2])
    queries = [1 if name == PAGED else pick(draw, QUERY_COUNTS) for _ in range(batch)]
    lengths = [count + pick(draw, KEY_COUNTS) for count in queries]
    cache = Cache(draw, batch, 900, kv_heads, (size, size), pick(draw, [1, 7, 16]), index)
    slopes, scale = draw.uniform(group * kv_heads, dtype=float32) / 8, pick(draw, [0.05, 0.125])
    qs, results = [draw.normal(count, group * kv_heads, size) for count in queries], []
    for row, (q, length) in enumerate(zip(qs, lengths, strict=True)):
        k, v = draw.normal(2, length, kv_heads, size)
        cache.put(row, 0, k, v)
        ahead = np.arange(length) - (length - len(q) + np.arange(len(q)))[:, None]
        biases = np.where(ahead <= 0, has_slopes * slopes[:, None, None] * ahead, -np.inf)
        results.append(attend(q, k, v, scale, biases)[0])
    expected = np.concatenate(results)
    totals = {"cum_seq_lens_q": draw.array(np.cumsum([0, *queries]), index)}
    arguments = {
        "q": np.concatenate(qs),
        "k_cache": cache.k.swapaxes(1, 2),
        "v_cache": cache.v.swapaxes(1, 2),
        "block_tables": cache.table,
        "seq_lens": draw.array(lengths, index),
        **({} if name == PAGED else totals),
        "alibi_slopes": slopes if has_slopes else None,
        "scale": scale,
        "out": draw.output(*expected.shape),
    }
    return arguments, {"out": expected}


@pytest.mark.parametrize(
    ("name", "dtype", "group", "size", "index", "has_slopes"),
    [
        (PAGED, float16, 4, 128, int64, False),
        (PAGED, bfloat16, 1, 64, uint32, True),
        (PAGED_PREFILL, bfloat16, 2, 64, int32, False),
        (PAGED_PREFILL, float16, 3, 64, uint32, True),
    ],
    ids=str,
)
def test_random_head_major_caches(name, dtype, group, size, index, has_slopes):
    draw = InputGenerator(dtype, name)
    for _ in range(ROUNDS // 2):
        check(name, dtype, *random_head_major(draw, name, group, size, index, has_slopes))


def test_packed_results_do_not_depend_on_the_thread_count():
    draw = InputGenerator(float32, "threads")
    options = "paged softcap alibi lse"
    arguments, _ = random_varlen(draw, 1, (46, 46), options, [300, 1, 130], [300, 1500, 700])
    for causal, window in ((True, (-1, -1)), (False, (150, 20))):
        scoring = {"causal": causal, "window_size": window, "softmax_scale": None}
        assert_same_on_any_thread_count(VARLEN, {**arguments, **scoring})


@pytest.mark.parametrize("queries", [1, 150])
def test_cached_results_do_not_depend_on_the_thread_count(queries):
    options = "append rotary rows lse"
    arguments, _ = random_kvcache(
        InputGenerator(float32, "threads"), 2, (20, 20), options, queries, [1900]
    )
    scoring = {"window_size": (-1, -1), "softmax_scale": None}
    assert_same_on_any_thread_count(KVCACHE, {**arguments, **scoring})
