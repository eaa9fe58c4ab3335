"""Sample calls of the attention operators."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from infini.core.dtypes import DType, bool_, float32, int32, int64, uint8, uint32
from infini.samples.attention_inputs import (
    LARGE,
    PREFILLS,
    Heads,
    decode_workloads,
    describe,
    free_pages,
    in_float32,
    keys_and_values,
    prefill_workload,
    varied_heads,
    varied_lengths,
    varied_page,
    varied_scores,
    varied_slopes,
)
from infini.samples.generators import FuzzGenerator, InputGenerator
from infini.samples.registry import Case, Workload, case, cases_of, variation_of, workloads_of

_SCORES = {"causal": True, "window_size": (-1, -1), "softcap": 0.0}


def _varlen(
    draw: InputGenerator,
    queries: Sequence[int],
    keys: Sequence[int],
    heads: Heads,
    page: int = 0,
    **changes: Any,
) -> dict[str, Any]:
    k, v, table = keys_and_values(
        draw, *((len(keys), max(keys)) if page else (1, sum(keys))), heads, page
    )
    free_pages(table, page, queries, keys, changes.get("window_size", (-1, -1)))
    return {
        "q": draw.normal(sum(queries), heads[0], heads[2]),
        "k": k if page else k[0],
        "v": v if page else v[0],
        "cu_seqlens_q": draw.array(np.cumsum([0, *queries]), int32),
        "cu_seqlens_k": draw.array(np.cumsum([0, *keys]), int32),
        "block_table": table,
        "max_seqlen_q": max(queries),
        "max_seqlen_k": max(keys),
        "dropout_p": 0.0,
        "deterministic": False,
        "return_attn_probs": False,
        **_SCORES,
        **changes,
    }


@cases_of("flash_attn_varlen_func")
def _varlen_cases(draw: InputGenerator) -> Iterator[Case]:
    make = functools.partial(_varlen, draw)
    short = list(make([3, 40], [7, 33], (6, 2, 64)).items())
    yield case("short form", **dict(short[:5]), max_seqlen_q=40, max_seqlen_k=33)
    yield Case("causal", make([1, 150, 0, 70, 2, 9], [600, 150, 4, 290, 0, 5], (6, 2, 64)))
    yield Case("window", make([140, 1], [300, 300], (6, 2, 64), window_size=(37, 5), causal=False))
    yield Case("causal, square", make([100, 65], [100, 65], (6, 2, 64)))
    yield Case("no queries", make([0], [3], (6, 2, 64)))
    everything = {
        "alibi_slopes": draw.uniform(3, 4, dtype=float32) / 4,
        "softmax_scale": 0.2,
        "softcap": 3.0,
        "return_attn_probs": True,
    }
    yield Case("paged, every option", make([50, 1, 4], [131, 77, 2], (4, 4, 46), 7, **everything))


@variation_of("flash_attn_varlen_func")
def _varlen_variation(draw: FuzzGenerator) -> Case:
    heads = varied_heads(draw)
    queries, keys = varied_lengths(draw, heads)
    page, scores = draw.option(0, varied_page(draw)), varied_scores(draw, keys, heads)
    arguments = _varlen(draw, queries, keys, heads, page, **scores)
    arguments["v"] = draw.normal(*arguments["v"].shape[:-1], draw.option(heads[2], heads[2], 10))
    arguments = in_float32(arguments, draw.option("", "", "q"))
    return case("", **{**arguments, "return_attn_probs": draw.option(False, True)})


@workloads_of("flash_attn_varlen_func")
def _varlen_workloads(draw: InputGenerator) -> Iterator[Workload]:
    for lengths, heads in (*PREFILLS, ([77, 300, 1, 646], LARGE)):
        yield prefill_workload(functools.partial(_varlen, draw), lengths, heads)


def _kvcache(
    draw: InputGenerator,
    queries: int,
    lengths: Sequence[int],
    heads: Heads,
    page: int = 0,
    **changes: Any,
) -> dict[str, Any]:
    k_cache, v_cache, table = keys_and_values(draw, len(lengths), max(lengths) + 8, heads, page)
    return {
        "q": draw.normal(len(lengths), queries, heads[0], heads[2]),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "cache_seqlens": draw.array(lengths, int32),
        "block_table": table,
        "rotary_interleaved": False,
        "num_splits": 0,
        "return_softmax_lse": False,
        **_SCORES,
        **changes,
    }


def _quarter_turns(draw: InputGenerator, positions: int, pairs: int) -> dict[str, Any]:
    """Returns rotary tables that rotate by multiples of 90 degrees. With only -1, 0 and 1 in the
    tables, the rotation stays exact when it is rounded to the cache's dtype."""
    cos = draw.random.integers(-1, 2, (positions, pairs))
    sin = (cos == 0) * draw.random.choice([-1, 1], cos.shape)
    return {"rotary_cos": draw.array(cos), "rotary_sin": draw.array(sin)}


@cases_of("flash_attn_with_kvcache")
def _kvcache_cases(draw: InputGenerator) -> Iterator[Case]:
    make, heads = functools.partial(_kvcache, draw), (6, 2, 64)
    yield Case("short form", dict(list(make(2, [9, 9], heads).items())[:3]))
    yield Case("paged decode", make(1, [1100, 0, 1, 64, 257], heads, 16))
    windowed = make(3, [700, 20], heads, 16, window_size=(300, -1))
    free_pages(windowed["block_table"], 16, [3, 3], [700, 20], (300, -1))
    yield Case("paged window", windowed)
    yield Case("one KV head", make(1, [900], (21, 1, 24), return_softmax_lse=True))
    yield Case("prefill, int length", make(33, [60, 60], heads, cache_seqlens=51))
    yield Case("narrower values", make(1, [30], (2, 2, 72), v_cache=draw.normal(1, 38, 2, 40)))
    yield Case(
        "no sequences", {**make(1, [5], heads, cache_seqlens=5), "q": draw.normal(0, 1, 6, 64)}
    )
    for interleaved in (False, True):
        new_tokens = {
            "k": draw.normal(2, 3, 2, 46),
            "v": draw.normal(2, 3, 2, 46),
            **_quarter_turns(draw, 64, 16),
            "rotary_interleaved": interleaved,
            "causal": interleaved,
            "cache_batch_idx": draw.array([1, 0], int32),
            "cache_leftpad": draw.array([2, 11], int32),
            "alibi_slopes": draw.uniform(4, dtype=float32),
            "softcap": 4.0,
        }
        arguments = make(3, [14, 40], (4, 2, 46), 5 * interleaved, **new_tokens)
        yield Case(f"append, {'paged and causal' if interleaved else 'dense'}", arguments)


@variation_of("flash_attn_with_kvcache")
def _kvcache_variation(draw: FuzzGenerator) -> Case:
    heads = varied_heads(draw)
    (queries, *_), keys = varied_lengths(draw, heads)
    batch, appended = len(keys), draw.between(0, 8)
    changes = {
        **varied_scores(draw, keys, heads),
        "return_softmax_lse": draw.option(False, True),
        "cache_batch_idx": draw.option(None, draw.distinct(batch, batch, dtype=int32)),
    }
    padding = draw.array([draw.between(0, length) for length in keys], int32)
    changes |= draw.option({}, {}, {"cache_leftpad": padding}, {"cache_seqlens": keys[0]})
    new = {name: draw.normal(batch, appended, *heads[1:]) for name in "kv"}
    turns = _quarter_turns(draw, max(keys) + queries + 8, heads[2] // draw.option(2, 4))
    changes |= draw.option(
        {}, new, {**new, **turns, "rotary_interleaved": draw.option(False, True)}
    )
    page = draw.option(0, varied_page(draw))
    queries = draw.pick(1, queries)
    arguments = _kvcache(draw, queries, keys, heads, page, **changes)
    shortest = [min(keys)] * batch  # Any sequence may use any row.
    free_pages(arguments["block_table"], page, [queries] * batch, shortest, changes["window_size"])
    return Case("", in_float32(arguments, *draw.option("", "", "", "q", "kv", "qkv")))


@workloads_of("flash_attn_with_kvcache")
def _kvcache_workloads(draw: InputGenerator) -> Iterator[Workload]:
    make = functools.partial(_kvcache, draw, 1, page=16)
    return decode_workloads(make, draw, ("k_cache", "v_cache"))


def _paged(
    draw: InputGenerator, lengths: Sequence[int], heads: Heads, page: int = 16, index: DType = int32
) -> dict[str, Any]:
    k_cache, v_cache, table = keys_and_values(draw, len(lengths), max(lengths), heads, page)
    return {
        "q": draw.normal(len(lengths), heads[0], heads[2]),
        "k_cache": k_cache.swapaxes(1, 2).copy(),
        "v_cache": v_cache.swapaxes(1, 2).copy(),
        "block_tables": draw.array(table, index),
        "seq_lens": draw.array(lengths, index),
        "scale": heads[2] ** -0.5,
    }


@cases_of("paged_attention_infinilm")
def _paged_cases(draw: InputGenerator) -> Iterator[Case]:
    yield Case("int32", _paged(draw, [600, 1, 0, 77], (6, 2, 64)))
    slopes = draw.uniform(4, dtype=float32) / 4
    yield Case("ALiBi", {**_paged(draw, [70, 9], (4, 4, 46), 5, uint32), "alibi_slopes": slopes})
    arguments = _paged(draw, [3], (6, 2, 64))
    yield Case("no sequences", {**arguments, **{n: arguments[n][:0] for n in ("q", "seq_lens")}})


@variation_of("paged_attention_infinilm")
def _paged_variation(draw: FuzzGenerator) -> Case:
    heads, index = varied_heads(draw), draw.option(int32, int64, uint32)
    arguments = _paged(draw, varied_lengths(draw, heads)[1], heads, varied_page(draw), index)
    return case("", **arguments, alibi_slopes=varied_slopes(draw, heads[0]))


def _paged_prefill(
    draw: InputGenerator,
    queries: Sequence[int],
    keys: Sequence[int],
    heads: Heads,
    page: int = 16,
    index: DType = int32,
) -> dict[str, Any]:
    return {
        **_paged(draw, keys, heads, page, index),
        "q": draw.normal(sum(queries), heads[0], heads[2]),
        "cum_seq_lens_q": draw.array(np.cumsum([0, *queries]), index),
    }


@cases_of("paged_attention_prefill_infinilm")
def _paged_prefill_cases(draw: InputGenerator) -> Iterator[Case]:
    make = functools.partial(_paged_prefill, draw)
    yield Case("int32", make([70, 1, 0, 30], [70, 300, 5, 130], (6, 2, 64)))
    yield Case("no queries", make([0], [5], (6, 2, 64)))
    slopes = draw.uniform(4, dtype=float32) / 4
    yield Case("ALiBi", {**make([20, 2], [33, 9], (4, 4, 46), 5, int64), "alibi_slopes": slopes})


@variation_of("paged_attention_prefill_infinilm")
def _paged_prefill_variation(draw: FuzzGenerator) -> Case:
    heads, index = varied_heads(draw), draw.option(int32, int64, uint32)
    arguments = _paged_prefill(draw, *varied_lengths(draw, heads), heads, varied_page(draw), index)
    arguments = in_float32(arguments, draw.option("", "", "q"))
    return case("", **arguments, alibi_slopes=varied_slopes(draw, heads[0]))


@workloads_of("paged_attention_prefill_infinilm")
def _paged_prefill_workloads(draw: InputGenerator) -> Iterator[Workload]:
    for lengths in ([512], [2048]):
        yield prefill_workload(functools.partial(_paged_prefill, draw), lengths, LARGE)


def _dot_product(
    draw: InputGenerator, queries: Sequence[int], keys: Sequence[int], heads: Heads, **changes: Any
) -> dict[str, Any]:
    """Returns arguments of `scaled_dot_product_attention`, for sequences of equal length."""
    return {
        "query": draw.normal(len(keys), heads[0], queries[0], heads[2]),
        "key": draw.normal(len(keys), heads[1], keys[0], heads[2]),
        "value": draw.normal(len(keys), heads[1], keys[0], heads[2]),
        **({"enable_gqa": True} if heads[0] != heads[1] else {}),
        **changes,
    }


@cases_of("scaled_dot_product_attention")
def _dot_product_cases(draw: InputGenerator) -> Iterator[Case]:
    make, heads = functools.partial(_dot_product, draw), (6, 2, 64)
    yield Case("short form", {**make([5], [70], (2, 2, 64)), "out": draw.output(1, 2, 5, 64)})
    yield Case("causal", make([110] * 2, [130] * 2, heads, is_causal=True))
    yield Case("causal, few keys", make([40], [9], heads, is_causal=True, scale=0.2))
    yield Case("decode", make([1], [600], heads))
    yield Case("no queries", make([0], [4], heads))
    yield Case("no keys", make([2], [0], heads))
    keep = draw.array(draw.random.random((2, 1, 30, 101)) < 0.7, bool_)
    keep[:, :, 3] = False
    yield Case("bool mask", make([30] * 2, [101] * 2, heads, attn_mask=keep))
    yield Case("padding mask", make([1], [300], heads, attn_mask=draw.indices(2, 300, dtype=uint8)))
    yield case(
        "broadcast, causal, float mask",
        query=draw.normal(2, 1, 3, 21, 46),
        key=draw.normal(4, 1, 35, 46),
        value=draw.normal(2, 1, 3, 35, 10),
        attn_mask=draw.normal(4, 1, 21, 35),
        is_causal=True,
    )
    yield case(
        "matrices", query=draw.normal(3, 64), key=draw.normal(9, 64), value=draw.normal(9, 64)
    )


@variation_of("scaled_dot_product_attention")
def _dot_product_variation(draw: FuzzGenerator) -> Case:
    heads = varied_heads(draw)
    queries, keys = varied_lengths(draw, heads)
    arguments = _dot_product(draw, queries, keys, heads, is_causal=draw.pick(False, True))
    batches = draw.pick(1, len(keys))
    arguments["key"] = arguments["key"][:batches]
    arguments["value"] = draw.normal(
        batches, heads[1], keys[0], draw.option(heads[2], heads[2], 10)
    )
    shape = [draw.pick(1, size) for size in (len(keys), heads[0], queries[0])] + keys[:1]
    shape = shape[draw.between(0, 3) :]
    mask = draw.option(None, None, draw.normal(*shape), draw.normal(*shape, dtype=bool_))
    return case("", **arguments, attn_mask=mask, scale=draw.pick(None, None, 0.1, -0.1, 0.0))


@workloads_of("scaled_dot_product_attention")
def _dot_product_workloads(draw: InputGenerator) -> Iterator[Workload]:
    for lengths, heads in PREFILLS:
        yield prefill_workload(
            functools.partial(_dot_product, draw, is_causal=True), lengths, heads
        )
    for batch, length, heads in ((8, 77, (12, 12, 64)), (1, 1500, (20, 20, 64))):
        yield Workload(
            f"encoder {batch} x {length}, {describe(heads)}",
            functools.partial(_dot_product, draw, [length], [length] * batch, heads),
            flops=4 * batch * length**2 * heads[0] * heads[2],
        )
    yield from decode_workloads(functools.partial(_dot_product, draw, [1]), draw, ("key", "value"))
