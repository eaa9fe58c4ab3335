"""Sample calls of `paged_attention`."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from infini.contracts.kv_cache import FLOAT8_CACHES
from infini.core.dtypes import float32, int8, int32
from infini.samples import attention_inputs as inputs
from infini.samples.attention_inputs import Heads
from infini.samples.generators import FuzzGenerator, InputGenerator
from infini.samples.registry import Case, Workload, cases_of, variation_of, workloads_of

_CACHES = {"key_cache": "k_scale", "value_cache": "v_scale"}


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
    """With the caches as `reshape_and_cache` has them."""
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
    return Case("", {**arguments, "sinks": sinks})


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
