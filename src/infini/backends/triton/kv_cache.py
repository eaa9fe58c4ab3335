"""Writes keys and values into a cache. A token whose slot is outside the cache is skipped."""

import triton
import triton.language as tl

from infini.backends.triton.language import divide, kernel, load, store, this_task, widen
from infini.backends.triton.mapping import as_bits
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program
from infini.contracts.kv_cache import FLOAT8_CACHES
from infini.contracts.packed import LARGEST_ACTIVATION_CODE, SMALLEST_ROUNDED
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.integers import ceil_div, power_of_two
from infini.core.tensor import Tensor

_FLOAT8_FORMATS = {dtypes.float8_e4m3fn: (3, 448.0), dtypes.float8_e5m2: (2, 57344.0)}
"""The number of fraction bits and the largest finite value of each float8 format."""
_LARGEST_CODE = tl.constexpr(float(LARGEST_ACTIVATION_CODE))
_SMALLEST_ROUNDED = tl.constexpr(SMALLEST_ROUNDED)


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


@implements("quantize_and_cache")
def quantize_and_cache(
    program: Program,
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    _, heads, key_size = key.shape
    size = max(key_size, value.shape[2], 1)
    channels = min(power_of_two(size), program.limits.max_row)
    rows = min(power_of_two(heads), max(program.limits.tile // 2 // channels, 1))
    program.launch(
        _quantize,
        slot_mapping.size * ceil_div(heads, rows),
        warps=max(rows * channels // 512, 1),
        fuses=False,
        slots=slot_mapping,
        key=key,
        value=value,
        key_cache=key_cache,
        value_cache=value_cache,
        k_scale=k_scale,
        v_scale=v_scale,
        blocks=key_cache.shape[0],
        block_size=key_cache.shape[1],
        HEADS=heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=value.shape[2],
        ROWS=rows,
        CHANNELS=channels,
    )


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
    """Plans the copy of `key` and `value` into their caches.

    The key cache is `[blocks, block_size, heads, D / x, x]`, and the value cache is
    `[blocks, block_size, heads, D]`. If the sources are `[tokens, heads, D]`, `places` holds each
    token's slot. If they are `[blocks, tokens, heads, D]`, `places` holds the position in each
    block at which the new tokens start.
    """
    appends = key.rank == 4
    if not appends:
        key, value = key.unsqueeze(1), value.unsqueeze(1)
    if not float8:
        key_scale = value_scale = None
        if key.dtype is key_cache.dtype:
            key, value = as_bits(key), as_bits(value)
    if float8 or not key.dtype.is_float:
        key_cache, value_cache = as_bits(key_cache), as_bits(value_cache)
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
        key_cache=key_cache,
        value_cache=value_cache,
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
@kernel("length", "blocks", "block_size", "places", "places_stride0", "key_scale", "value_scale")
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
        # These offsets use `element` because, from `channel`, Triton could not tell that each piece
        # is contiguous and aligned.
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
        wide = widen(x)
        scaled = divide(wide, widen(tl.load(scale)).to(wide.dtype))
        if x.dtype == tl.float64:
            code = _float8_bits(scaled, tl.int64, 52, 1023, FRACTION_BITS, LARGEST)
        else:
            code = _float8_bits(scaled, tl.int32, 23, 127, FRACTION_BITS, LARGEST)
        # A CPU's arithmetic keeps the sign of a NaN, and a GPU's does not.
        is_negative = tl.where(wide != wide, _has_sign(x), _has_sign(scaled))
        x = tl.where(is_negative, code - 0x80, code).to(tl.int8)
    store(cache, x, mask)


@triton.jit
def _has_sign(x):
    if x.dtype == tl.float64:
        bits = x.to(tl.int64, bitcast=True)
    elif x.dtype == tl.float32:
        bits = x.to(tl.int32, bitcast=True)
    else:
        bits = x.to(tl.int16, bitcast=True)
    return bits < 0


# fmt: off
@triton.jit
def _float8_bits(
    x, BITS: tl.constexpr, WIDE_FRACTION_BITS: tl.constexpr, WIDE_BIAS: tl.constexpr,
    FRACTION_BITS: tl.constexpr, LARGEST: tl.constexpr,
):
    """Returns the float8 code of `abs(x)`, rounded to nearest even and saturated.

    The conversion is done in software because most chips lack one or both formats, and NVIDIA's
    instruction produces different NaNs from the CPU kernels.
    """
    NAN: tl.constexpr = 0x7F if FRACTION_BITS == 3 else 0x7E
    BIAS: tl.constexpr = (1 << (6 - FRACTION_BITS)) - 1
    DROPPED: tl.constexpr = WIDE_FRACTION_BITS - FRACTION_BITS
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(BITS, bitcast=True)
    normal = (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED
    normal -= (WIDE_BIAS - BIAS) << FRACTION_BITS
    # Floats near `anchor` are spaced by the smallest float8 subnormal, so adding `anchor` rounds to
    # a subnormal code.
    anchor = tl.full((), 2.0 ** (DROPPED + 1 - BIAS), x.dtype)
    subnormal = (size + anchor).to(BITS, bitcast=True) - anchor.to(BITS, bitcast=True)
    return tl.where(x != x, NAN, tl.where(size < 2.0 ** (1 - BIAS), subnormal, normal))
# fmt: on


# fmt: off
@kernel("blocks", "block_size", "slots", "slots_stride0")
def _quantize(
    first_task, blocks, block_size, slots, slots_stride0,
    key, key_stride0, key_stride1, key_stride2,
    value, value_stride0, value_stride1, value_stride2,
    key_cache, key_cache_stride0, key_cache_stride1, key_cache_stride2, key_cache_stride3,
    value_cache, value_cache_stride0, value_cache_stride1, value_cache_stride2, value_cache_stride3,
    k_scale, k_scale_stride0, k_scale_stride1, k_scale_stride2,
    v_scale, v_scale_stride0, v_scale_stride1, v_scale_stride2,
    HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, INDEX: tl.constexpr,
):
    """Quantises keys and values into int8 caches. A program handles `ROWS` heads of one token."""
    TILES: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    task = this_task(first_task, INDEX)
    token = task // TILES
    slot = tl.load(slots + token * slots_stride0).to(tl.int64)
    if (slot < 0) | (slot >= blocks.to(tl.int64) * block_size):
        return
    block, place = slot.to(INDEX) // block_size, slot.to(INDEX) % block_size
    head = task % TILES * ROWS + tl.arange(0, ROWS)
    key_cache += block * key_cache_stride0 + place * key_cache_stride1
    _round_heads(
        key + token * key_stride0 + head * key_stride1, key_stride2,
        key_cache + head * key_cache_stride2, key_cache_stride3,
        k_scale + block * k_scale_stride0 + place * k_scale_stride1 + head * k_scale_stride2,
        head < HEADS, KEY_SIZE, CHANNELS, INDEX,
    )
    value_cache += block * value_cache_stride0 + place * value_cache_stride1
    _round_heads(
        value + token * value_stride0 + head * value_stride1, value_stride2,
        value_cache + head * value_cache_stride2, value_cache_stride3,
        v_scale + block * v_scale_stride0 + place * v_scale_stride1 + head * v_scale_stride2,
        head < HEADS, VALUE_SIZE, CHANNELS, INDEX,
    )


@triton.jit
def _round_heads(
    heads, stride, codes, code_stride, scales, is_head,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr, INDEX: tl.constexpr,
):
    """Quantises heads to int8, and stores their codes and scales.

    The steps are the CPU kernel's, so that ties round the same way. A head of up to `CHANNELS`
    channels is read only once.
    """
    channel = tl.arange(0, CHANNELS).to(INDEX)[None, :]
    heads, codes, exists = heads[:, None], codes[:, None], is_head[:, None]
    front = load(heads + channel * stride, exists & (channel < SIZE)).to(tl.float32)
    bits = _magnitude_bits(front)
    if SIZE > CHANNELS:
        for start in range(CHANNELS, SIZE, CHANNELS):
            x = load(heads + (start + channel) * stride, exists & (start + channel < SIZE))
            bits = tl.maximum(bits, _magnitude_bits(x.to(tl.float32)))
    largest = tl.max(bits, 1).to(tl.float32, bitcast=True)
    top = tl.full(largest.shape, _LARGEST_CODE, tl.float32)
    tl.store(scales, divide(largest, top) + largest * 0.0, is_head)

    is_usual = ((largest >= _SMALLEST_ROUNDED) & (largest < float("inf")))[:, None]
    factor = divide(top, largest)[:, None]
    codes += channel * code_stride
    tl.store(codes, _int8(front * factor, is_usual), exists & (channel < SIZE))
    if SIZE > CHANNELS:
        for start in range(CHANNELS, SIZE, CHANNELS):
            is_element = exists & (start + channel < SIZE)
            x = load(heads + (start + channel) * stride, is_element).to(tl.float32)
            codes += tl.full((), CHANNELS, INDEX) * code_stride
            tl.store(codes, _int8(x * factor, is_usual), is_element)
# fmt: on


@triton.jit
def _magnitude_bits(x):
    """Returns the bits of `abs(x)` as int32.

    As integers, NaN's bits exceed infinity's, so a maximum of these cannot drop a NaN.
    """
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _int8(x, is_usual):
    """Rounds `x` to the nearest int8, with ties to even, or gives 0 where `is_usual` is false.

    Adding 1.5 * 2^23 does the rounding, because float32 values of that size are spaced by 1.
    """
    return tl.where(is_usual, (x + 12582912.0).to(tl.int32, bitcast=True), 0).to(tl.int8)
