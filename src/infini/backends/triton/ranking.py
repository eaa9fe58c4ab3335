"""Maps float32 values to int32 keys that sort the same way, with spare keys below -inf."""

import triton
import triton.language as tl

MINUS_INFINITY = tl.constexpr(-0x7F800000)
INFINITY = tl.constexpr(0x7F800000)
ABSENT = tl.constexpr(-0x7FFFFFFF)
"""The key of a missing element, which is less than the key of any value."""


@triton.jit
def key_of(x):
    """Returns the key of `x`. NaN gets the key of -inf, and 0.0 and -0.0 get the same key."""
    bits = x.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    return tl.where(magnitude > INFINITY, MINUS_INFINITY, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def value_of(key):
    """Returns the float32 value of a key. `ABSENT` gives -inf."""
    magnitude = tl.minimum(tl.abs(key), INFINITY).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)
