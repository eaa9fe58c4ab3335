"""The innermost loops of matrix products, one file for each instruction set.

To add one, subclass `Microkernel` and put the class in `_BEST_FIRST`.
"""

import functools

from infini import jit
from infini.backends.cpu.microkernels import avx512_bf16, avx512_vnni, fma, int16
from infini.backends.cpu.microkernels.base import Microkernel as Microkernel
from infini.core.dtypes import DType

_BEST_FIRST: tuple[type[Microkernel], ...] = (
    avx512_bf16.Bfloat16Dot,
    avx512_vnni.ByteDot,
    int16.WideningDot,
    fma.Float32,
    fma.Float64,
)


@functools.cache
def available(target: jit.Target) -> tuple[Microkernel, ...]:
    """Makes each microkernel once for a target, since kernels are cached by its identity."""
    return tuple(kind(target) for kind in _BEST_FIRST if target.has(*kind.features))


@functools.cache
def select(target: jit.Target, lhs: DType, rhs: DType, out: DType) -> Microkernel:
    """Returns the quickest microkernel for a product of these dtypes."""
    return next(each for each in available(target) if each.accepts(lhs, rhs, out))


def widening(target: jit.Target, compute_dtype: DType) -> Microkernel:
    """Returns the microkernel that converts any operand to float32 or float64, for FMAs."""
    return select(target, compute_dtype, compute_dtype, compute_dtype)
