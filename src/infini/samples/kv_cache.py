"""Sample calls of the operators that write to a KV cache."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from infini.core import dtypes
from infini.samples import shapes
from infini.samples.generators import Array, FuzzGenerator, InputGenerator
from infini.samples.registry import Case, Workload, cases_of, variation_of, workloads_of

# Each entry is the tokens, heads, head size, blocks and block size of one case.
_SIZES = ((1, 3, 64, 2, 16), (0, 2, 8, 2, 4), (150, 8, 128, 12, 16), (9, 1, 46, 5, 3))
_TIMED_HEADS, _TIMED_SIZE = 8, 128


def _slots(draw: InputGenerator, tokens: int, blocks: int, block_size: int) -> Array:
    """Returns a slot mapping. Up to 16 tokens get scattered slots, as if from different sequences.
    More tokens fill one block after another, as a prompt does."""
    if tokens <= 16:
        return draw.distinct(blocks * block_size, tokens)
    slots = draw.distinct(blocks, blocks, 1) * block_size + np.arange(block_size)
    return draw.array(slots.ravel()[:tokens], dtypes.int64)


def _flash(draw: InputGenerator, *sizes: int, kind: str = "auto") -> dict[str, Any]:
    tokens, heads, size, blocks, block_size = sizes
    dtype = draw.dtype if kind == "auto" else dtypes.uint8
    return {
        "key": draw.normal(tokens, heads, size),
        "value": draw.normal(tokens, heads, size),
        "slot_mapping": _slots(draw, tokens, blocks, block_size),
        "k_scale": draw.array([0.03], dtypes.float32),
        "v_scale": draw.array([1.7], dtypes.float32),
        "kv_cache_dtype": kind,
        "key_cache": draw.normal(blocks, block_size, heads, size, dtype=dtype),
        "value_cache": draw.normal(blocks, block_size, heads, size, dtype=dtype),
    }


def _quantized(draw: InputGenerator, *sizes: int) -> dict[str, Any]:
    arguments = _flash(draw, *sizes)
    del arguments["kv_cache_dtype"]
    for cache, scale in (("key_cache", "k_scale"), ("value_cache", "v_scale")):
        shape = arguments[cache].shape
        arguments[cache] = draw.normal(*shape, dtype=dtypes.int8)
        arguments[scale] = draw.uniform(*shape[:3], dtype=dtypes.float32)
    return arguments


def _split(draw: InputGenerator, *sizes: int, kind: str = "auto") -> dict[str, Any]:
    _, heads, size, blocks, block_size = sizes
    dtype = draw.dtype if kind == "auto" else dtypes.uint8
    width = 23 if size == 46 else min(16 // dtype.size, size)
    return {
        **_flash(draw, *sizes),
        "kv_cache_dtype": kind,
        "key_cache": draw.normal(blocks, heads, size // width, block_size, width, dtype=dtype),
        "value_cache": draw.normal(blocks, heads, size, block_size, dtype=dtype),
    }


def _head_major(draw: InputGenerator, *sizes: int) -> dict[str, Any]:
    flash = _flash(draw, *sizes)
    return {
        "k": flash["key"],
        "v": flash["value"],
        "slot_mapping": flash["slot_mapping"],
        "k_cache": flash["key_cache"].swapaxes(1, 2).copy(),
        "v_cache": flash["value_cache"].swapaxes(1, 2).copy(),
    }


def _from_float32(draw: InputGenerator, arguments: dict[str, Any]) -> dict[str, Any]:
    """Replaces the new keys and values by float32 ones, which a 16-bit cache has to round."""
    names = [x for x in ("key", "value", "k", "v") if x in arguments and draw.dtype.size == 2]
    return arguments | {x: draw.normal(*arguments[x].shape, dtype=dtypes.float32) for x in names}


def _slot_cases(make: Callable[..., dict[str, Any]], draw: InputGenerator) -> Iterator[Case]:
    for sizes in _SIZES:
        yield Case(str(sizes), make(draw, *sizes))
    for label, slots in (("some skipped", [-1, 0, -7, 5]), ("all skipped", [-1, -1])):
        mapping = draw.array(slots, dtypes.int64)
        yield Case(label, {**make(draw, 5, 2, 16, 2, 4), "slot_mapping": mapping})
    if "kv_cache_dtype" in (arguments := make(draw, 5, 2, 16, 2, 4)):
        yield Case("no scales", {**arguments, "k_scale": None, "v_scale": None})
    if draw.dtype.size == 2:
        yield Case("float32", _from_float32(draw, make(draw, 27, 2, 46, 3, 16)), exact_dtypes=True)


cases_of("paged_caching_infinilm")(functools.partial(_slot_cases, _head_major))


def _float8_cases(make: Callable[..., dict[str, Any]], draw: InputGenerator) -> Iterator[Case]:
    yield from _slot_cases(make, draw)
    for kind in ("fp8", "fp8_e4m3", "fp8_e5m2"):
        yield Case(kind, make(draw, 27, 2, 32, 3, 16, kind=kind), exact_dtypes=True)


cases_of("reshape_and_cache")(functools.partial(_float8_cases, _split))
cases_of("reshape_and_cache_flash")(functools.partial(_float8_cases, _flash))


@cases_of("quantize_and_cache")
def _quantized_cases(draw: InputGenerator) -> Iterator[Case]:
    return (each._replace(exact_dtypes=True) for each in _slot_cases(_quantized, draw))


def _slot_variation(
    make: Callable[..., dict[str, Any]], draw: FuzzGenerator, size: int = 0
) -> Case:
    heads, block_size, blocks, drawn_size = draw.sizes(4, least=1, room=4 / (size or 4))
    size = size or drawn_size
    tokens = draw.between(0, blocks * block_size)
    arguments = make(draw, tokens, heads, size, blocks, block_size)
    if draw.option(False, False, True):
        arguments = _from_float32(draw, arguments)
    slots = arguments["slot_mapping"][: draw.pick(tokens, tokens, draw.between(0, tokens))]
    slots[draw.random.random(len(slots)) < draw.pick(0, 0, 0.3)] = draw.pick(-1, -7)
    slots = draw.array(slots, draw.option(dtypes.int64, dtypes.int32))
    return Case("", {**arguments, "slot_mapping": slots}, exact_dtypes=True)


variation_of("quantize_and_cache")(functools.partial(_slot_variation, _quantized))
variation_of("paged_caching_infinilm")(functools.partial(_slot_variation, _head_major))


@variation_of("reshape_and_cache_flash")
def _flash_variation(draw: FuzzGenerator) -> Case:
    kind = draw.option("auto", "auto", "auto", "fp8", "fp8_e5m2")
    return _slot_variation(functools.partial(_flash, kind=kind), draw)


@variation_of("reshape_and_cache")
def _split_variation(draw: FuzzGenerator) -> Case:
    make = functools.partial(_split, kind=draw.option("auto", "auto", "fp8", "fp8_e5m2"))
    return _slot_variation(make, draw, draw.option(1, 46, 16 * draw.between(1, 9)))


def _timed(
    draw: InputGenerator,
    make: Callable[[int], dict[str, Any]],
    bytes_per_element: int,
    suffix: str = "",
) -> Iterator[Workload]:
    width = _TIMED_HEADS * _TIMED_SIZE
    for rows in shapes.timed_rows(draw):
        label, moved = f"{rows} x {width}{suffix}", 2 * rows * width * bytes_per_element
        yield Workload(label, functools.partial(make, rows), moved_bytes=moved)


def _timed_slots(
    make: Callable[..., dict[str, Any]], draw: InputGenerator
) -> Callable[[int], dict[str, Any]]:
    return lambda rows: make(draw, rows, _TIMED_HEADS, _TIMED_SIZE, 256, 16)


@workloads_of("quantize_and_cache")
def _quantized_workloads(draw: InputGenerator) -> Iterator[Workload]:
    return _timed(draw, _timed_slots(_quantized, draw), draw.dtype.size + 1)


@workloads_of("reshape_and_cache_flash")
def _flash_workloads(draw: InputGenerator) -> Iterator[Workload]:
    return _timed(draw, _timed_slots(_flash, draw), 2 * draw.dtype.size)


@workloads_of("reshape_and_cache")
def _split_workloads(draw: InputGenerator) -> Iterator[Workload]:
    yield from _timed(draw, _timed_slots(_split, draw), 2 * draw.dtype.size)
    quantised = _timed_slots(functools.partial(_split, kind="fp8"), draw)
    yield from _timed(draw, quantised, draw.dtype.size + 1, ", fp8")


def _append(
    draw: InputGenerator, past: list[int], heads: int, tokens: int, size: int, capacity: int
) -> dict[str, Any]:
    return {
        "k": draw.normal(len(past), heads, tokens, size),
        "v": draw.normal(len(past), heads, tokens, size),
        "past_kv_lengths": draw.array(past, dtypes.int64),
        "k_cache": draw.normal(len(past), heads, capacity, size),
        "v_cache": draw.normal(len(past), heads, capacity, size),
    }


@cases_of("kv_caching_infinilm")
def _append_cases(draw: InputGenerator) -> Iterator[Case]:
    yield Case("decode", _append(draw, [0, 8, 3], 2, 1, 46, 9))
    yield Case("no tokens", _append(draw, [4], 2, 0, 8, 4))
    yield Case("no sequences", _append(draw, [], 2, 1, 8, 4))
    if draw.dtype.size == 2:
        arguments = _from_float32(draw, _append(draw, [0, 5], 2, 3, 46, 9))
        yield Case("float32", arguments, exact_dtypes=True)
    past = draw.array([10, 0], dtypes.int32)
    yield Case("prompts", {**_append(draw, [0, 0], 2, 150, 128, 160), "past_kv_lengths": past})


@variation_of("kv_caching_infinilm")
def _append_variation(draw: FuzzGenerator) -> Case:
    batch, heads, capacity, size = draw.sizes(4)
    tokens = draw.between(0, capacity)
    past = [draw.between(0, capacity - tokens) for _ in range(batch)]
    arguments = _append(draw, past, heads, tokens, size, capacity)
    if draw.option(False, False, True):
        arguments = _from_float32(draw, arguments)
    return Case("", arguments, exact_dtypes=True)


@workloads_of("kv_caching_infinilm")
def _append_workloads(draw: InputGenerator) -> Iterator[Workload]:
    return _timed(
        draw,
        lambda rows: _append(draw, [77], _TIMED_HEADS, rows, _TIMED_SIZE, max(4096, 2 * rows)),
        2 * draw.dtype.size,
    )
