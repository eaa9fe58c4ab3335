"""The decorator that all kernels use, and arithmetic that is correct in every version of Triton.

Kernels keep to Triton 3.0's language and avoid libdevice, for the sake of the vendors' forks. The
interpreter miscomputes bfloat16, so floats are read through `widen` and written through `narrow`.
"""

import functools
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from infini.core import settings

INTERPRETED = tl.constexpr(settings.triton_interprets())


def kernel(*varying: str) -> Callable[[Callable[..., None]], Any]:
    """Declares a kernel for `Program.launch`.

    Triton compiles a separate variant when an int argument is 1 or a multiple of 16. `varying`
    names the parameters for which Triton must not: token counts, lengths, seeds, and strides that
    depend on them.

    `varying` also names the tensors that are read one element at a time, such as ids and positions.
    Callers slice those at any offset. If such a tensor is not named and its address is not a
    multiple of 16, all the other tensors lose their vectorised loads.
    """

    def declare(function: Callable[..., None]) -> Any:
        return triton.jit(function, do_not_specialize=["first_task", *varying])

    return declare


@functools.cache
def also_varying(declared: Any, names: frozenset[str]) -> Any:
    """Returns the kernel `declared`, with `names` added to its varying parameters."""
    varying = {parameter.name for parameter in declared.params if parameter.do_not_specialize}
    if names <= varying:
        return declared
    return triton.jit(declared.fn, do_not_specialize=sorted(varying | names))


@triton.jit
def this_task(first_task, INDEX: tl.constexpr):
    """Returns this program's index among all the programs that `Program.launch` asked for."""
    return tl.program_id(0).to(INDEX) + first_task


@triton.jit
def widen(x):
    """Converts 16-bit floats to float32, in which kernels compute. Other types are unchanged."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif (x.dtype == tl.bfloat16) | (x.dtype == tl.float16):  # Triton 3.3 has no `or` of bools.
        x = x.to(tl.float32)
    return x


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """Converts a widened value to `dtype`, rounding to nearest even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    elif dtype == tl.bfloat16:
        x = x.to(tl.float32).to(dtype)
    else:
        x = x.to(dtype)
    return x


@triton.jit
def rounded(x, dtype: tl.constexpr):
    """Rounds a widened value to `dtype` and widens it again, as a store and a load would."""
    return widen(narrow(x, dtype))


@triton.jit
def load(pointers, mask):
    """Loads values and widens them. Lanes where `mask` is false are 0."""
    return widen(tl.load(pointers, mask, other=0.0))


@triton.jit
def store(pointers, x, mask):
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def from_bits(bits, dtype: tl.constexpr):
    """Decodes a number that `program.exactly` encoded as an integer for the same dtype."""
    if dtype == tl.float64:
        value = bits.to(tl.int64).to(tl.float64, bitcast=True)
    elif dtype == tl.float32:
        value = bits.to(tl.int32).to(tl.float32, bitcast=True)
    else:
        value = bits.to(dtype)
    return value


@triton.jit
def dot(left, right, total):
    """Returns `total + left @ right` for floats in their stored dtype, never using TF32."""
    if INTERPRETED or left.dtype == tl.float32:
        total = tl.dot(widen(left), widen(right), total, input_precision="ieee")
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def fma(x, y, z):
    """Returns `x * y + z` with a single rounding."""
    if INTERPRETED:
        result = (x.to(tl.float64) * y.to(tl.float64) + z.to(tl.float64)).to(z.dtype)
    else:
        result = tl.fma(x, y, z)
    return result


@triton.jit
def tanh(x):
    """Returns tanh(x). Near 0 the exponential form cancels, so a Taylor series is used there."""
    square = x * x
    series = ((62 / 2835 * square - 17 / 315) * square + 2 / 15) * square - 1 / 3
    NEAR: tl.constexpr = 0.001 if x.dtype == tl.float64 else 0.09
    return tl.where(square < NEAR, x + x * square * series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def two_sum(total, part):
    """Returns `total + part`, and the rounding error of that sum.

    A compensated sum adds the error to its next part.
    """
    both = total + part
    added = both - total
    lost = (total - (both - added)) + (part - added)
    return both, tl.where(lost == lost, lost, 0)


@triton.jit
def divide(x, y):
    """Returns `x / y` correctly rounded. Triton's own `/` on float32 may be off by two ulps."""
    if y.dtype == tl.float32:
        x, y = tl.broadcast(x, y)
        quotient = tl.math.div_rn(x, y)
    else:
        quotient = x / y
    return quotient
