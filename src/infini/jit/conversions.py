"""Conversions between storage dtypes and compute dtypes. Narrowing rounds to nearest even."""

from typing import NamedTuple

from infini.core import dtypes
from infini.core.dtypes import DType, bfloat16, bool_, float16, float32, float64, uint16, uint32
from infini.jit.dots import pinned
from infini.jit.lanes import concatenate, shuffle, split
from infini.jit.trace import current, target
from infini.jit.values import Value, constant, emit, ir_type, minimum, select


class _Format(NamedTuple):
    mantissa_bits: int
    bias: int
    ceiling: float
    """Larger magnitudes are clamped to this value. For float16 it encodes as infinity."""
    nan: int


_FLOAT16 = _Format(10, 15, 65536.0, 0x7E00)
_FLOAT8 = {
    dtypes.float8_e4m3fn: _Format(3, 7, 448.0, 0x7F),
    dtypes.float8_e5m2: _Format(2, 15, 57344.0, 0x7E),
}
_NATIVE_LANES = 16
_STORED_AS = {float16: uint16, bfloat16: uint16, **dict.fromkeys((bool_, *_FLOAT8), dtypes.uint8)}


def stored_as(dtype: DType) -> DType:
    """Returns the dtype in which the raw bits of `dtype` are loaded and stored."""
    return _STORED_AS.get(dtype, dtype)


def widen(bits: Value, dtype: DType) -> Value:
    if dtype is bfloat16:
        return (bits.to(uint32) << 16).view(float32)
    if dtype is float16:
        return bits.view(float16).to(float32) if target().converts_float16 else _from_float16(bits)
    if dtype is dtypes.float8_e5m2:
        return widen(bits.to(uint16) << 8, float16)
    # The bits are decoded as a float16, whose exponent bias is 8 more. NaN is a special case.
    if dtype is dtypes.float8_e4m3fn:
        half = (bits.view(dtypes.int8).to(uint16) << 7) & 0xBF80
        return widen(select((half & 0x3F80).equals(0x3F80), _FLOAT16.nan, half), float16) * 256
    return bits


def narrow(value: Value, dtype: DType) -> Value:
    """Converts a value for storing. In float8, an infinity becomes the largest finite value."""
    if dtype is bfloat16:
        if _rounds_natively(value):
            return _native_bfloat16(_to_float32(value))
        return (_round_to_bfloat16(_to_float32(value)) >> 16).to(uint16)
    if dtype is float16:
        value = _to_float32(value)
        if target().converts_float16:
            return value.to(float16).view(uint16)
        return _encode(value, _FLOAT16, uint16)
    if dtype in _FLOAT8:
        return _encode(_to_float32(value), _FLOAT8[dtype], dtypes.uint8)
    return value.to(dtype).to(stored_as(dtype))


def rounded(value: Value, dtype: DType) -> Value:
    """Returns what storing `value` as `dtype` and loading it again would give."""
    if dtype is bfloat16:
        return (_round_to_bfloat16(_to_float32(value)) & 0xFFFF0000).view(float32).to(value.dtype)
    return widen(narrow(value, dtype), dtype).to(value.dtype)


def widen_pairs(pairs: Value) -> Value:
    """Widens uint32 words of two bfloat16 each to float32. The result has the even elements and
    then the odd ones, an order that needs no shuffle."""
    return concatenate([(pairs << 16).view(float32), (pairs & 0xFFFF0000).view(float32)])


def widen_words(words: Value, dtype: DType) -> list[Value]:
    """Unpacks uint32 words that hold `dtype` elements. Returns one vector with the first element of
    every word, one with the second, and so on."""
    count = words.dtype.size // dtype.size
    if dtype is bfloat16:
        return split(widen_pairs(words), words.lanes)
    if dtype is float16:
        halves = words.view(uint16)
        order = [*range(0, halves.lanes, 2), *range(1, halves.lanes, 2)]
        # LLVM would otherwise narrow the words twice, which takes twice the shuffles.
        halves = pinned(shuffle(halves, halves, order).view(uint32)).view(uint16)
        return [widen(half, dtype) for half in split(halves, words.lanes)]
    if count == 1:
        return [words.view(dtype)]
    signed = words.view(dtypes.int32)
    codes = [signed << 24 - 8 * n >> 24 for n in range(count)]
    return [widen(code.to(dtypes.uint8), dtype) for code in codes] if dtype.is_float else codes


def narrow_pairs(value: Value) -> Value:
    if _rounds_natively(value):
        return interleaved(_native_bfloat16(_to_float32(value))).view(uint32)
    even, odd = (_round_to_bfloat16(half) for half in split(_to_float32(value), value.lanes // 2))
    return even >> 16 | odd & 0xFFFF0000


def interleaved(vector: Value) -> Value:
    """Restores memory order to a vector that holds the even elements and then the odd ones."""
    half = vector.lanes // 2
    return shuffle(vector, vector, [i // 2 + i % 2 * half for i in range(vector.lanes)])


def _rounds_natively(value: Value) -> bool:
    """Whether a hardware instruction may be used to round to bfloat16. The x86 instruction always
    flushes subnormals to zero, so only kernels that flush them use it."""
    return target().has("bf16") or (
        target().has("avx512bf16") and current().flushes_denormals and value.lanes >= _NATIVE_LANES
    )


def _native_bfloat16(value: Value) -> Value:
    if target().has("bf16"):
        kind = ir_type(uint16, value.lanes).replace("i16", "bfloat")
        halves = current().assign(f"fptrunc {value.type} {value.ref} to {kind}")
        bits = f"bitcast {kind} {halves} to {ir_type(uint16, value.lanes)}"
        return emit(uint16, value.lanes, bits)
    pieces = []
    for piece in split(value, 2 * _NATIVE_LANES):
        registers = [register.typed for register in reversed(split(piece, _NATIVE_LANES))]
        name = "cvtne2ps2bf16" if len(registers) == 2 else "cvtneps2bf16"
        kind = f"<{piece.lanes} x bfloat>"
        halves = current().call(kind, f"x86.avx512bf16.{name}.512", *registers)
        pieces.append(
            emit(uint16, piece.lanes, f"bitcast {kind} {halves} to <{piece.lanes} x i16>")
        )
    return concatenate(pieces)


def _round_to_bfloat16(value: Value) -> Value:
    """Returns a uint32 whose high 16 bits are the nearest bfloat16."""
    bits = value.view(uint32)
    return select(value.is_nan(), 0x7FC00000, bits + 0x7FFF + (bits >> 16 & 1))


def _to_float32(value: Value) -> Value:
    """Converts to float32 with round-to-odd, so that a second rounding to 16 or 8 bits gives the
    same result as rounding once."""
    if value.dtype is float32 or (value.dtype.bits < 32):
        return value.to(float32)
    exact = value.to(float64)
    nearest = exact.to(float32)
    back = nearest.to(float64)
    toward_zero = nearest.view(uint32) - (abs(back) > abs(exact)).to(uint32)
    return (toward_zero | back.differs(exact).to(uint32)).view(float32)


def _from_float16(half: Value) -> Value:
    bits = half.to(uint32)
    shifted = (bits & 0x7FFF) << 13
    exponent = bits & 0x7C00
    normal = shifted + select(exponent.equals(0x7C00), 224 << 23, 112 << 23).to(uint32)
    subnormal = ((shifted + (113 << 23)).view(float32) - 2.0**-14).view(uint32)
    return (select(exponent.equals(0), subnormal, normal) | (bits & 0x8000) << 16).view(float32)


def _encode(value: Value, form: _Format, stored: DType) -> Value:
    dropped, smallest_normal = 23 - form.mantissa_bits, 2.0 ** (1 - form.bias)
    magnitude = minimum(abs(value), form.ceiling)
    bits = magnitude.view(uint32)
    rounding = (bits >> dropped & 1) + ((1 << (dropped - 1)) - 1)
    normal = (bits - ((127 - form.bias) << 23) + rounding) >> dropped
    # Adding `magic` rounds a subnormal result and leaves its encoding in the sum's low bits.
    magic = constant(smallest_normal * 2.0**dropped, float32)
    subnormal = (magnitude + magic).view(uint32) - magic.view(uint32)
    result = select(
        value.is_nan(), form.nan, select(magnitude < smallest_normal, subnormal, normal)
    )
    sign = value.view(uint32) >> 31
    return (result | sign << (stored.bits - 1)).to(stored)
