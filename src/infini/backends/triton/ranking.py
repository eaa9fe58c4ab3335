"""float32 values as int32 keys of the same order, which leave room below minus infinity."""

import triton
import triton.language as tl

MINUS_INFINITY = tl.constexpr(-0x7F800000)
INFINITY = tl.constexpr(0x7F800000)
ABSENT = tl.constexpr(-0x7FFFFFFF)
"""Less than the key of any value."""


@triton.jit
def key_of(x):
    """NaN counts as minus infinity, and the two zeros are equal."""
    bits = x.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    return tl.where(magnitude > INFINITY, MINUS_INFINITY, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def value_of(key):
    """`ABSENT` gives minus infinity."""
    magnitude = tl.minimum(tl.abs(key), INFINITY).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)
