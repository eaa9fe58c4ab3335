"""Writing keys and values into a cache. A token whose place is outside the cache is skipped."""

import triton
import triton.language as tl

from infini.backends.triton.language import divide, kernel, this_task, widen
from infini.backends.triton.mapping import as_bits
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program
from infini.contracts.kv_cache import FLOAT8_CACHES
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.integers import ceil_div, power_of_two
from infini.core.tensor import Tensor

_FLOAT8_FORMATS = {dtypes.float8_e4m3fn: (3, 448.0), dtypes.float8_e5m2: (2, 57344.0)}
"""The bits of the fraction, and the largest finite value."""


@implements("reshape_and_cache_flash")
def reshape_and_cache_flash(
    program: Program,
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    kv_cache_dtype: str,
    key_cache: Tensor,
    value_cache: Tensor,
) -> None:
    caches, float8 = (key_cache.unsqueeze(3), value_cache), FLOAT8_CACHES.get(kv_cache_dtype)
    _plan(program, slot_mapping, key, value, *caches, float8, k_scale, v_scale)


@implements("reshape_and_cache")
def reshape_and_cache(
    program: Program,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    kv_cache_dtype: str,
) -> None:
    caches = key_cache.permute(0, 3, 1, 2, 4), value_cache.permute(0, 3, 1, 2)
    float8 = FLOAT8_CACHES.get(kv_cache_dtype)
    _plan(program, slot_mapping, key, value, *caches, float8, k_scale, v_scale)


@implements("kv_caching_infinilm")
def kv_caching_infinilm(
    program: Program,
    k: Tensor,
    v: Tensor,
    past_kv_lengths: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
) -> None:
    k, v, k_cache, v_cache = (tensor.transpose(1, 2) for tensor in (k, v, k_cache, v_cache))
    _plan(program, past_kv_lengths, k, v, k_cache.unsqueeze(3), v_cache)


def _plan(
    program: Program,
    places: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    float8: DType | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> None:
    """The caches are `[blocks, block_size, heads, D / x, x]` and `[blocks, block_size, heads, D]`.

    With sources of `[tokens, heads, D]`, `places` are slots. With `[blocks, tokens, heads, D]`
    they say where in each block its tokens start.
    """
    appends = key.rank == 4
    if not appends:
        key, value = key.unsqueeze(1), value.unsqueeze(1)
    if not float8:
        key, value, key_scale, value_scale = as_bits(key), as_bits(value), None, None
    _, length, heads, key_size = key.shape
    elements = heads * max(key_size, value.shape[3])
    tile = min(power_of_two(elements), program.limits.tile // 2)
    fraction_bits, largest = _FLOAT8_FORMATS[float8] if float8 else (0, 0)
    program.launch(
        _scatter,
        places.size * length * ceil_div(elements, tile),
        warps=max(tile // 256, 1),
        places=places,
        length=length,
        key=key,
        value=value,
        key_cache=as_bits(key_cache),
        value_cache=as_bits(value_cache),
        key_scale=key_scale,
        value_scale=value_scale,
        blocks=value_cache.shape[0],
        block_size=value_cache.shape[1],
        APPENDS=appends,
        HEADS=heads,
        KEY_SIZE=key_size,
        KEY_PIECE=key_cache.shape[4],
        VALUE_SIZE=value.shape[3],
        FRACTION_BITS=fraction_bits,
        LARGEST=largest,
        TILE=tile,
        TILES=ceil_div(elements, tile),
    )


# fmt: off
@kernel("length", "blocks", "block_size", "places_stride0")
def _scatter(
    first_task, length, blocks, block_size, places, places_stride0,
    key, key_stride0, key_stride1, key_stride2, key_stride3, key_scale,
    value, value_stride0, value_stride1, value_stride2, value_stride3, value_scale,
    key_cache, key_cache_stride0, key_cache_stride1, key_cache_stride2, key_cache_stride3,
    key_cache_stride4,
    value_cache, value_cache_stride0, value_cache_stride1, value_cache_stride2, value_cache_stride3,
    APPENDS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, KEY_PIECE: tl.constexpr,
    VALUE_SIZE: tl.constexpr, FRACTION_BITS: tl.constexpr, LARGEST: tl.constexpr,
    TILE: tl.constexpr, TILES: tl.constexpr, INDEX: tl.constexpr,
):
    task = this_task(first_task, INDEX)
    i, j = task // TILES // length, task // TILES % length
    start = tl.load(places + i * places_stride0).to(tl.int64)
    if APPENDS:
        is_inside = (start >= 0) & (start < block_size - j)
        block, place = i, start.to(INDEX) + j
    else:
        is_inside = (start >= 0) & (start < blocks.to(tl.int64) * block_size)
        block, place = start.to(INDEX) // block_size, start.to(INDEX) % block_size
    if not is_inside:
        return
    element = task % TILES * TILE + tl.arange(0, TILE)
    if KEY_SIZE > 0:
        head, channel = element // KEY_SIZE, element % KEY_SIZE
        key += i * key_stride0 + j * key_stride1 + head * key_stride2 + channel * key_stride3
        key_cache += block * key_cache_stride0 + place * key_cache_stride1
        key_cache += head * key_cache_stride2
        # From `channel`, Triton would not see that the pieces are aligned runs.
        key_cache += element // KEY_PIECE % (KEY_SIZE // KEY_PIECE) * key_cache_stride3
        key_cache += element % KEY_PIECE * key_cache_stride4
        _move(key, key_cache, head < HEADS, key_scale, FRACTION_BITS, LARGEST)
    if VALUE_SIZE > 0:
        head, channel = element // VALUE_SIZE, element % VALUE_SIZE
        value += i * value_stride0 + j * value_stride1
        value += head * value_stride2 + channel * value_stride3
        value_cache += block * value_cache_stride0 + place * value_cache_stride1
        value_cache += head * value_cache_stride2 + channel * value_cache_stride3
        _move(value, value_cache, head < HEADS, value_scale, FRACTION_BITS, LARGEST)
# fmt: on


@triton.jit
def _move(source, cache, mask, scale, FRACTION_BITS: tl.constexpr, LARGEST: tl.constexpr):
    x = tl.load(source, mask)
    if scale is not None:
        x = widen(x)
        x = divide(x, widen(tl.load(scale)).to(x.dtype))
        if x.dtype == tl.float64:
            x = _float8_bits(x, tl.int64, 52, 1023, FRACTION_BITS, LARGEST)
        else:
            x = _float8_bits(x, tl.int32, 23, 127, FRACTION_BITS, LARGEST)
    tl.store(cache, x, mask)


# fmt: off
@triton.jit
def _float8_bits(
    x, BITS: tl.constexpr, WIDE_FRACTION_BITS: tl.constexpr, WIDE_BIAS: tl.constexpr,
    FRACTION_BITS: tl.constexpr, LARGEST: tl.constexpr,
):
    """Rounds to nearest even and saturates. Most chips lack one of the formats, or both."""
    BIAS: tl.constexpr = (1 << (6 - FRACTION_BITS)) - 1
    DROPPED: tl.constexpr = WIDE_FRACTION_BITS - FRACTION_BITS
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(BITS, bitcast=True)
    normal = (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED
    normal -= (WIDE_BIAS - BIAS) << FRACTION_BITS
    # Beside this number, the last place of a float is worth the least float8.
    anchor = tl.full((), 2.0 ** (DROPPED + 1 - BIAS), x.dtype)
    subnormal = (size + anchor).to(BITS, bitcast=True) - anchor.to(BITS, bitcast=True)
    code = tl.where(x != x, 0x7F, tl.where(size < 2.0 ** (1 - BIAS), subnormal, normal))
    return tl.where(x.to(BITS, bitcast=True) < 0, code - 0x80, code).to(tl.int8)
# fmt: on
