"""The product of floats of any two types, by matrix instructions."""

import triton
import triton.language as tl

from infini.backends.triton.language import dot, narrow, widen


@triton.jit
def float_dot(left, right, total):
    """`total + left @ right` to the precision of float32.

    The instructions take one 16-bit type. Other operands are split into bfloat16 terms, of which
    float16 needs two and float32 three, and the products below float32's last bit are left out.
    """
    if (left.dtype == right.dtype) & (left.dtype != tl.float32):
        total = dot(left, right, total)
    else:
        left0, left1, left2 = _terms(left)
        right0, right1, right2 = _terms(right)
        small = tl.zeros_like(total)
        if left.dtype == tl.float32:
            small = dot(left2, right0, small)
        if right.dtype == tl.float32:
            small = dot(left0, right2, small)
        if (left.dtype != tl.bfloat16) & (right.dtype != tl.bfloat16):
            small = dot(left1, right1, small)
        if left.dtype != tl.bfloat16:
            small = dot(left1, right0, small)
        if right.dtype != tl.bfloat16:
            small = dot(left0, right1, small)
        # An infinity makes these meaningless, and the first terms carry it.
        small = tl.where(tl.abs(small) < float("inf"), small, 0)
        # Matrix instructions truncate their sums, which would add up over the depth.
        total += dot(left0, right0, small)
    return total


@triton.jit
def _terms(x):
    first = x if x.dtype == tl.bfloat16 else narrow(widen(x), tl.bfloat16)
    rest = widen(x) - widen(first)
    second = narrow(rest, tl.bfloat16)
    return first, second, narrow(rest - widen(second), tl.bfloat16)
