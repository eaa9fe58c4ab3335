"""Between stored dtypes and the ones that arithmetic uses. Narrowing rounds to nearest even."""

from infini.core import dtypes
from infini.core.dtypes import DType, bfloat16, bool_, float16, float32, float64, uint16, uint32
from infini.jit.lanes import concatenate, split
from infini.jit.trace import target
from infini.jit.values import Value, minimum, select

_STORED_AS = {float16: uint16, bfloat16: uint16, bool_: dtypes.uint8}


def stored_as(dtype: DType) -> DType:
    """The type in which the bits of `dtype` travel between memory and registers."""
    return _STORED_AS.get(dtype, dtype)


def widen(bits: Value, dtype: DType) -> Value:
    if dtype is bfloat16:
        return (bits.to(uint32) << 16).view(float32)
    if dtype is float16:
        return bits.view(float16).to(float32) if target().converts_float16 else _from_float16(bits)
    return bits


def narrow(value: Value, dtype: DType) -> Value:
    if dtype is bfloat16:
        return (_round_to_bfloat16(_to_float32(value)) >> 16).to(uint16)
    if dtype is float16:
        value = _to_float32(value)
        return value.to(float16).view(uint16) if target().converts_float16 else _to_float16(value)
    return value.to(dtype).to(stored_as(dtype))


def rounded(value: Value, dtype: DType) -> Value:
    """What storing `value` as `dtype` and loading it again would give."""
    if dtype is bfloat16:
        return (_round_to_bfloat16(_to_float32(value)) & 0xFFFF0000).view(float32).to(value.dtype)
    return widen(narrow(value, dtype), dtype).to(value.dtype)


def widen_pairs(pairs: Value) -> Value:
    """The even bfloat16 elements and then the odd ones, without moving any between lanes."""
    return concatenate([(pairs << 16).view(float32), (pairs & 0xFFFF0000).view(float32)])


def narrow_pairs(value: Value) -> Value:
    even, odd = (_round_to_bfloat16(half) for half in split(_to_float32(value), value.lanes // 2))
    return even >> 16 | odd & 0xFFFF0000


def _round_to_bfloat16(value: Value) -> Value:
    """The result is in the high 16 bits."""
    bits = value.view(uint32)
    return select(value.is_nan(), 0x7FC00000, bits + 0x7FFF + (bits >> 16 & 1))


def _to_float32(value: Value) -> Value:
    """Rounds to odd, so that rounding again to 16 bits gives what one rounding would."""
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


def _to_float16(value: Value) -> Value:
    magnitude = minimum(abs(value), 65536.0)
    bits = magnitude.view(uint32)
    normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    # Adding 0.5 leaves a subnormal's bits, rounded, at the low end of the sum.
    subnormal = (magnitude + 0.5).view(uint32) - (126 << 23)
    half = select(value.is_nan(), 0x7E00, select(magnitude < 2.0**-14, subnormal, normal))
    return (half | value.view(uint32) >> 16 & 0x8000).to(uint16)
