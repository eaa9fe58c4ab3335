"""The innermost loops of matrix products, one file for each instruction set.

A `Microkernel` multiplies plain tensors, and a `PackedMicrokernel` a packed weight. To add one,
write a subclass and put it in its list here.
"""

import functools

from infini import jit
from infini.backends.cpu.microkernels import amx, avx2, bfloat16, fma, int16, mmla, neon, vnni
from infini.backends.cpu.microkernels.base import Microkernel as Microkernel
from infini.backends.cpu.microkernels.packed import PackedMicrokernel as PackedMicrokernel
from infini.core.dtypes import DType, float32
from infini.formats.layout import Layout

_BEST_FIRST: tuple[type[Microkernel], ...] = (
    bfloat16.Bfloat16Dot,
    mmla.Bfloat16Matrix,
    vnni.ByteDot,
    vnni.ByteDot256,
    mmla.ByteMatrix,
    neon.SignedByteDot,
    int16.WideningDot,
    fma.Float32,
    fma.Float64,
)
_PACKED_BEST_FIRST: tuple[type[PackedMicrokernel], ...] = (
    amx.ByteTiles,
    amx.Bfloat16Tiles,
    vnni.PackedByteDot,
    vnni.PackedByteDot256,
    avx2.PackedBytePairs,
    mmla.PackedByteMatrix,
    neon.PackedSignedByteDot,
    neon.PackedSignedBytePairs,
    int16.PackedWideningDot,
    bfloat16.PackedBfloat16Dot,
    mmla.PackedBfloat16Matrix,
    mmla.PackedBfloat16NeonDot,
    fma.PackedFma,
)


@functools.cache
def available(target: jit.Target) -> tuple[Microkernel, ...]:
    """Returns the target's microkernels, best first. Each is created only once, because compiled
    kernels are cached by the microkernel's identity."""
    return tuple(kind(target) for kind in _BEST_FIRST if target.has(*kind.features))


@functools.cache
def select(target: jit.Target, lhs: DType, rhs: DType, out: DType) -> Microkernel:
    """Returns the quickest microkernel for a product of these dtypes."""
    return next(each for each in available(target) if each.accepts(lhs, rhs, out))


def widening(target: jit.Target, compute_dtype: DType) -> Microkernel:
    """Returns the microkernel that converts any operand to float32 or float64, for FMAs."""
    return select(target, compute_dtype, compute_dtype, compute_dtype)


@functools.cache
def select_packed(
    target: jit.Target,
    layout: Layout,
    tokens: DType,
    rounds_tokens: bool,
    compute_dtype: DType = float32,
    in_tiles: bool = False,
) -> PackedMicrokernel:
    """Returns the fastest microkernel for this layout. Integer codes can be multiplied by either
    rounded or unrounded tokens, and `rounds_tokens` chooses which."""
    kinds = [kind for kind in _PACKED_BEST_FIRST if kind.rounds_tokens == rounds_tokens]
    kinds = [kind for kind in kinds if in_tiles or not kind.is_for_many_tokens]
    usable = [kind(layout, compute_dtype) for kind in kinds if target.has(*kind.features)]
    return next(each for each in usable if each.suits(tokens))
