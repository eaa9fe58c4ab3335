"""Sample calls of `paged_attention`."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from infini.contracts.kv_cache import FLOAT8_CACHES
from infini.core.dtypes import bool_, float16, float32, int8, int32, uint8, uint16
from infini.samples import attention_inputs as inputs
from infini.samples.attention_inputs import Heads
from infini.samples.generators import FuzzGenerator, InputGenerator
from infini.samples.registry import Case, Workload, cases_of, variation_of, workloads_of

_CACHES = {"key_cache": "k_scale", "value_cache": "v_scale"}
_LATENT_KEY, _LATENT_VALUE = 576, 512


def _call(
    draw: InputGenerator,
    queries: Sequence[int],
    keys: Sequence[int],
    heads: Heads,
    page: int = 16,
    kind: str = "auto",
    **changes: Any,
) -> dict[str, Any]:
    k, v, table = inputs.keys_and_values(draw, len(keys), max(keys), heads, page)
    inputs.free_pages(table, page, queries, keys, changes.get("window_size", (-1, -1)))
    arguments = {
        "q": draw.normal(sum(queries), heads[0], heads[2]),
        "key_cache": k,
        "value_cache": v,
        "cu_seqlens_q": draw.array(np.cumsum([0, *queries]), int32),
        "seq_lens": draw.array(keys, int32),
        "block_table": table,
        "kv_cache_dtype": kind,
    }
    for cache, scale in _CACHES.items():
        if kind == "int8":
            arguments[cache] = draw.normal(*k.shape, dtype=int8)
            arguments[scale] = (1 + draw.uniform(*k.shape[:3], dtype=float32)) / 128
        elif kind != "auto":
            codes = draw.array(arguments[cache].astype(np.float32) * 4, FLOAT8_CACHES[kind])
            arguments[cache], arguments[scale] = codes.view(np.uint8), draw.array([0.3], float32)
    return {**arguments, **changes}


def _key_bias(draw: InputGenerator, positions: int, heads: Heads) -> dict[str, Any]:
    angles = np.outer(np.arange(positions), draw.random.random(heads[2] // 2))
    return {
        "k_bias": draw.normal(*heads[1:], dtype=float32),
        "cos_sin_cache": draw.array(np.hstack([np.cos(angles), np.sin(angles)]), float32),
    }


def _split(arguments: dict[str, Any], width: int) -> dict[str, Any]:
    """Rearranges the caches into the layout that `reshape_and_cache` writes."""
    keys, values = arguments["key_cache"], arguments["value_cache"]
    keys = keys.reshape(*keys.shape[:3], keys.shape[3] // width, width)
    caches = [np.moveaxis(cache, 1, 3).copy() for cache in (keys, values)]
    return arguments | dict(zip(_CACHES, caches, strict=True))


@cases_of("paged_attention")
def _cases(draw: InputGenerator) -> Iterator[Case]:
    make, heads = functools.partial(_call, draw), (6, 2, 64)
    yield Case("floats", make([1, 40, 0, 2], [600, 150, 4, 0], heads))
    yield Case("no queries", make([0], [3], heads))
    sinks = draw.array([3.0, -1.0, -np.inf, 0.5], float32)
    windowed = make([30, 1], [131, 290], (4, 4, 46), 7, "int8", window_size=(140, 0), sinks=sinks)
    yield Case("int8, bias and sinks", windowed | _key_bias(draw, 290, (4, 4, 46)))
    yield Case("split fp8", _split(make([1, 2], [200, 21], heads, kind="fp8"), 16))
    if draw.dtype is not float16:
        drafts = make([5, 1, 20], [131, 9, 140], heads, return_softmax_lse=True)
        mask = (
            draw.normal(26, 7, dtype=bool_)
            if draw.dtype is not float32
            else draw.normal(26, 2, dtype=uint16)
        )
        yield Case("drafts", {**inputs.in_float32(drafts, "q"), "mask": mask})


@variation_of("paged_attention")
def _variation(draw: FuzzGenerator) -> Case:
    heads, kind = inputs.varied_heads(draw), draw.option("auto", "int8", "int8", *FLOAT8_CACHES)
    queries, keys = inputs.varied_lengths(draw, heads)
    scores = inputs.varied_scores(draw, keys, heads)
    sinks = draw.option(None, draw.normal(heads[0], dtype=float32))
    arguments = _call(draw, queries, keys, heads, inputs.varied_page(draw), kind, **scores)
    if draw.option(False, True) and kind != "auto" and heads[2] % 2 == 0:
        arguments |= _key_bias(draw, max(keys), heads)
    if width := draw.option(0, 0, 8, 23):
        arguments = _split(arguments, 1 if heads[2] % width else width)
    if dtype := draw.option(None, None, None, bool_, uint8, uint16):
        columns = draw.between(0, max(queries) // (16 if dtype is uint16 else 1) + 2)
        arguments["mask"] = draw.normal(sum(queries), columns, dtype=dtype)
    arguments |= draw.option({}, {"return_softmax_lse": True})
    return Case("", {**inputs.in_float32(arguments, draw.option("", "", "q")), "sinks": sinks})


@workloads_of("paged_attention")
def _workloads(draw: InputGenerator) -> Iterator[Workload]:
    def decode(lengths: Sequence[int], heads: Heads) -> dict[str, Any]:
        return _call(draw, [1] * len(lengths), lengths, heads, kind="int8")

    for each in inputs.decode_workloads(decode, draw, (*_CACHES, *_CACHES.values()), int8.size):
        yield each._replace(label=f"int8 {each.label}")
    prefill = inputs.prefill_workload(
        functools.partial(_call, draw, kind="int8"), [512], inputs.LARGE
    )
    yield prefill._replace(label=f"int8 {prefill.label}")
    for heads in (inputs.UNGROUPED, inputs.LARGE):
        for queries in (1, 4, 9):
            yield Workload(
                f"{queries} new over 4096, {inputs.describe(heads)}",
                functools.partial(_drafts, draw, queries, 4096, heads),
                flops=4 * queries * 4096 * heads[0] * heads[2],
                moved_bytes=2 * 4096 * heads[1] * heads[2] * draw.dtype.size,
                cold=tuple(_CACHES),
            )
    for batch, length, count in ((1, 8192, 16), (8, 1024, 16), (1, 8192, 128)):
        yield Workload(
            f"latent decode {batch} x {length}, heads {count}/1 x {_LATENT_KEY}",
            functools.partial(_latent, draw, [length] * batch, count),
            flops=2 * batch * length * count * (_LATENT_KEY + _LATENT_VALUE),
            moved_bytes=batch * length * _LATENT_KEY * draw.dtype.size,
            cold=("key_cache",),
            views=_latent_values,
        )


def _drafts(draw: InputGenerator, queries: int, keys: int, heads: Heads) -> dict[str, Any]:
    """Each head's tokens lie together in a page, as in the engine's cache."""
    arguments = _call(draw, [queries], [keys], heads)
    return arguments | {x: arguments[x].swapaxes(1, 2).copy().swapaxes(1, 2) for x in _CACHES}


def _latent(draw: InputGenerator, lengths: Sequence[int], heads: int) -> dict[str, Any]:
    arguments = _call(draw, [1] * len(lengths), lengths, (heads, 1, _LATENT_KEY))
    return arguments | _latent_values(arguments)


def _latent_values(arguments: dict[str, Any]) -> dict[str, Any]:
    return {"value_cache": arguments["key_cache"][..., :_LATENT_VALUE]}
