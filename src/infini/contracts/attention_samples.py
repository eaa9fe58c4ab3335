"""Sample calls of the FlashAttention operators."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from infini.core.dtypes import float32, int32
from infini.core.samples import Case, Draw, Workload, case

_SCORES = {"causal": True, "window_size": (-1, -1), "softcap": 0.0}
Heads = tuple[int, int, int]
"""Query heads, KV heads, and their size."""


def _keys(draw: Draw, rows: int, length: int, heads: Heads, page: int) -> tuple[Any, Any, Any]:
    """Keys, values, and with a page size a block table."""
    shape, table = (rows, length), None
    if page:
        pages = -(-length // page)
        shape, table = (
            (rows * pages + 1, page),
            draw.distinct(rows * pages + 1, rows, pages, dtype=int32),
        )
    return draw.normal(*shape, *heads[1:]), draw.normal(*shape, *heads[1:]), table


def _varlen(
    draw: Draw,
    queries: Sequence[int],
    keys: Sequence[int],
    heads: Heads,
    page: int = 0,
    **changes: Any,
) -> dict[str, Any]:
    k, v, table = _keys(draw, *((len(keys), max(keys)) if page else (1, sum(keys))), heads, page)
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


def varlen_cases(draw: Draw) -> Iterator[Case]:
    make = functools.partial(_varlen, draw)
    short = list(make([3, 40], [7, 33], (6, 2, 64)).items())
    yield case("short form", **dict(short[:5]), max_seqlen_q=40, max_seqlen_k=33)
    yield Case("causal", make([1, 150, 0, 70, 2, 9], [600, 150, 4, 290, 0, 5], (6, 2, 64)))
    yield Case("window", make([140, 1], [300, 300], (6, 2, 64), window_size=(37, 5), causal=False))
    yield Case("no queries", make([0], [3], (6, 2, 64)))
    everything = {
        "alibi_slopes": draw.uniform(3, 4, dtype=float32) / 4,
        "softmax_scale": 0.2,
        "softcap": 3.0,
        "return_attn_probs": True,
    }
    yield Case("paged, every option", make([50, 1, 4], [131, 77, 2], (4, 4, 46), 7, **everything))


def varlen_workloads(draw: Draw) -> Iterator[Workload]:
    for length, heads in ((512, (9, 3, 64)), (512, (32, 8, 128)), (2048, (32, 8, 128))):
        make = functools.partial(_varlen, draw, [length], [length], heads)
        flops = 2 * length * (length + 1) * heads[0] * heads[2]
        yield Workload(f"causal {length}, heads {heads[0]}/{heads[1]} x {heads[2]}", make, flops)


def _kvcache(
    draw: Draw, queries: int, lengths: Sequence[int], heads: Heads, page: int = 0, **changes: Any
) -> dict[str, Any]:
    k_cache, v_cache, table = _keys(draw, len(lengths), max(lengths) + 8, heads, page)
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


def kvcache_cases(draw: Draw) -> Iterator[Case]:
    make, heads = functools.partial(_kvcache, draw), (6, 2, 64)
    yield Case("short form", dict(list(make(2, [9, 9], heads).items())[:3]))
    yield Case("paged decode", make(1, [1100, 0, 1, 64, 257], heads, 16))
    yield Case("paged window", make(3, [700, 20], heads, 16, window_size=(300, -1)))
    yield Case("one KV head", make(1, [900], (21, 1, 24), return_softmax_lse=True))
    yield Case("prefill, int length", make(33, [60, 60], heads, cache_seqlens=51))
    yield Case("narrower values", make(1, [30], (2, 2, 72), v_cache=draw.normal(1, 38, 2, 40)))
    yield Case(
        "no sequences", {**make(1, [5], heads, cache_seqlens=5), "q": draw.normal(0, 1, 6, 64)}
    )
    for interleaved in (False, True):
        # Tables of -1, 0 and 1 keep the rotation exact, as it is rounded to the cache's dtype.
        cos = draw.random.integers(-1, 2, (64, 16))
        new_tokens = {
            "k": draw.normal(2, 3, 2, 46),
            "v": draw.normal(2, 3, 2, 46),
            "rotary_cos": draw.array(cos),
            "rotary_sin": draw.array((cos == 0) * draw.random.choice([-1, 1], cos.shape)),
            "rotary_interleaved": interleaved,
            "causal": interleaved,
            "cache_batch_idx": draw.array([1, 0], int32),
            "cache_leftpad": draw.array([2, 11], int32),
            "alibi_slopes": draw.uniform(4, dtype=float32),
            "softcap": 4.0,
        }
        arguments = make(3, [14, 40], (4, 2, 46), 5 * interleaved, **new_tokens)
        yield Case(f"append, {'paged and causal' if interleaved else 'dense'}", arguments)


def kvcache_workloads(draw: Draw) -> Iterator[Workload]:
    sizes = ((1, 512, (9, 3, 64)), (1, 4096, (32, 8, 128)), (16, 512, (32, 8, 128)))
    for batch, length, heads in sizes:
        yield Workload(
            f"{batch} x {length}, heads {heads[0]}/{heads[1]} x {heads[2]}",
            functools.partial(_kvcache, draw, 1, [length] * batch, heads, 16),
            flops=4 * batch * length * heads[0] * heads[2],
            moved_bytes=2 * batch * length * heads[1] * heads[2] * draw.dtype.size,
            cold=("k_cache", "v_cache"),
        )
