"""The product of floats of any two types, by matrix instructions."""

import triton
import triton.language as tl

from infini.backends.triton.language import dot, narrow, widen


@triton.jit
def float_dot(left, right, total):
    """Returns `total + left @ right` to the precision of float32.

    Matrix instructions need both operands in the same 16-bit type. Other operands are split into
    bfloat16 terms, two for float16 and three for float32. Products of terms that fall below
    float32's last bit are left out.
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
        # An infinite operand makes the small products meaningless. The product of the first terms
        # carries the infinity.
        small = tl.where(tl.abs(small) < float("inf"), small, 0)
        # Matrix instructions truncate their sums, and that error would build up over the depth, so
        # the total is added outside the instruction.
        total += dot(left0, right0, small)
    return total


@triton.jit
def _terms(x):
    first = x if x.dtype == tl.bfloat16 else narrow(widen(x), tl.bfloat16)
    rest = widen(x) - widen(first)
    second = narrow(rest, tl.bfloat16)
    return first, second, narrow(rest - widen(second), tl.bfloat16)
