"""What all kernels share: their decorator, and arithmetic that every Triton gets right.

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

    Triton compiles anew for an int that is 1 or a multiple of 16. `varying` names the parameters
    for which it must not: token counts, lengths, seeds, and strides that depend on them.

    It also names the tensors that are read an element at a time, such as ids and positions. Callers
    slice those anywhere, and one that is not named costs all the others their wide loads when its
    address is no multiple of 16.
    """

    def declare(function: Callable[..., None]) -> Any:
        return triton.jit(function, do_not_specialize=["first_task", *varying])

    return declare


@functools.cache
def also_varying(declared: Any, names: frozenset[str]) -> Any:
    """The same kernel, with more parameters that vary."""
    varying = {parameter.name for parameter in declared.params if parameter.do_not_specialize}
    if names <= varying:
        return declared
    return triton.jit(declared.fn, do_not_specialize=sorted(varying | names))


@triton.jit
def this_task(first_task, INDEX: tl.constexpr):
    """The number of this program among all that `Program.launch` asked for."""
    return tl.program_id(0).to(INDEX) + first_task


@triton.jit
def widen(x):
    """Floats in the type that kernels compute in. Other types stay as they are."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif (x.dtype == tl.bfloat16) | (x.dtype == tl.float16):  # Triton 3.3 has no `or` of bools.
        x = x.to(tl.float32)
    return x


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """Converts a widened value, rounding to nearest even."""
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
    """A widened value as it would be after a store as `dtype` and a load."""
    return widen(narrow(x, dtype))


@triton.jit
def load(pointers, mask):
    """Widened, and 0 where masked."""
    return widen(tl.load(pointers, mask, other=0.0))


@triton.jit
def store(pointers, x, mask):
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def from_bits(bits, dtype: tl.constexpr):
    """The value that `program.exactly` passed, for the same dtype."""
    if dtype == tl.float64:
        value = bits.to(tl.int64).to(tl.float64, bitcast=True)
    elif dtype == tl.float32:
        value = bits.to(tl.int32).to(tl.float32, bitcast=True)
    else:
        value = bits.to(dtype)
    return value


@triton.jit
def dot(left, right, total):
    """`total + left @ right`, for floats as stored. float32 keeps all its bits."""
    if INTERPRETED or left.dtype == tl.float32:
        total = tl.dot(widen(left), widen(right), total, input_precision="ieee")
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def fma(x, y, z):
    """`x * y + z` with one rounding."""
    if INTERPRETED:
        result = (x.to(tl.float64) * y.to(tl.float64) + z.to(tl.float64)).to(z.dtype)
    else:
        result = tl.fma(x, y, z)
    return result


@triton.jit
def tanh(x):
    """Near 0, where the exponential form cancels, by its Taylor series."""
    square = x * x
    series = ((62 / 2835 * square - 17 / 315) * square + 2 / 15) * square - 1 / 3
    NEAR: tl.constexpr = 0.001 if x.dtype == tl.float64 else 0.09
    return tl.where(square < NEAR, x + x * square * series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def two_sum(total, part):
    """Their sum, and what its rounding lost. A long sum starts its next part from the latter."""
    both = total + part
    added = both - total
    lost = (total - (both - added)) + (part - added)
    return both, tl.where(lost == lost, lost, 0)


@triton.jit
def divide(x, y):
    """Correctly rounded, where `/` on float32 may be two steps off."""
    if y.dtype == tl.float32:
        x, y = tl.broadcast(x, y)
        quotient = tl.math.div_rn(x, y)
    else:
        quotient = x / y
    return quotient
