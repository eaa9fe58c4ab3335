"""Loads the heads of queries and of KV caches, which may be quantised or stored in pieces."""

# In Triton 3.0, a dtype equals no constant unless the constant comes first.
# ruff: noqa: SIM300

import triton
import triton.language as tl

from infini.backends.triton.language import load, narrow


# fmt: off
@triton.jit
def load_heads(
    heads, is_head, stride,
    FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr, INDEX: tl.constexpr,
):
    """Loads `COUNT` channels of each head, starting at `FIRST`, in their stored dtype.

    Masked heads and channels beyond `SIZE` read as zeros.
    """
    channel = FIRST + tl.arange(0, COUNT).to(INDEX)[None, :]
    exists = is_head[:, None]
    if FIRST + COUNT > SIZE:
        exists = exists & (channel < SIZE)
    return tl.load(heads[:, None] + channel * stride, exists, other=0.0)


@triton.jit
def load_cached(
    heads, is_head, stride, piece_stride,
    FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr, PIECE: tl.constexpr,
    FORMAT: tl.constexpr, NATIVE: tl.constexpr, DECODES_ONCE: tl.constexpr,
    DTYPE: tl.constexpr, INDEX: tl.constexpr,
):
    """Loads heads of a cache as `load_heads` does, and decodes them if they are quantised.

    8-bit codes are loaded as int8 and converted to `DTYPE`, which holds each of them exactly.
    """
    if PIECE is None:
        values = load_heads(heads, is_head, stride, FIRST, COUNT, SIZE, INDEX)
    else:
        channel = FIRST + tl.arange(0, COUNT).to(INDEX)[None, :]
        places = heads[:, None] + (channel // PIECE * piece_stride + channel % PIECE * stride)
        values = tl.load(places, is_head[:, None] & (channel < SIZE), other=0.0)
    if FORMAT is not None:
        values = _decoded(values, FORMAT, NATIVE, DTYPE)
        if DECODES_ONCE:
            # Triton would have every warp decode the whole block. This sum over one element
            # prevents that, because Triton moves no computation past a reduction.
            bits = tl.sum(values.to(tl.int16, bitcast=True)[:, :, None], 2)
            values = bits.to(tl.int16).to(DTYPE, bitcast=True)
    return values


@triton.jit
def _decoded(codes, FORMAT: tl.constexpr, NATIVE: tl.constexpr, DTYPE: tl.constexpr):
    """Converts 8-bit codes to `DTYPE`.

    Unless the chip has a fast conversion, each code is placed into the bits of a float16.
    """
    if FORMAT == "float8_e5m2":
        values = _as_float16(codes.to(tl.int16) << 8)
    elif FORMAT == "float8_e4m3fn" and NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif FORMAT == "float8_e4m3fn":
        # float16's exponent bias is larger by 8, hence the factor of 256. The NaN code reads as
        # 480, the only value that overflows when multiplied by 140, and `inf * 0` restores the NaN.
        small = _as_float16((codes.to(tl.int16) << 7) & -0x4080)
        overflow = (small * (140 * 256.0)).to(tl.float16)
        values = small * 256.0 + overflow * 0.0
    elif NATIVE and DTYPE == tl.bfloat16:
        values = codes.to(DTYPE)
    else:  # From 1024 to 2048, consecutive float16 values differ by 1.
        values = _as_float16(codes.to(tl.uint8, bitcast=True).to(tl.int16) ^ 0x6480) - 1152.0
    if DTYPE != values.dtype:
        values = narrow(values.to(tl.float32), DTYPE)
    return values


@triton.jit
def _as_float16(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def bias_terms(
    q, is_row, q_stride, bias, bias_stride,
    FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr, WORK: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Returns the coefficients that give the score of each query with the rotated key bias.

    That score is the dot product of these coefficients with the key's cosines and sines.
    """
    channel = FIRST + tl.arange(0, COUNT).to(INDEX)[None, :]
    low = channel % (SIZE // 2)
    high = low + SIZE // 2
    exists = is_row[:, None] & (channel < SIZE)
    q_low = load(q[:, None] + low * q_stride, exists).to(WORK)
    q_high = load(q[:, None] + high * q_stride, exists).to(WORK)
    b_low = load(bias + low * bias_stride, channel < SIZE).to(WORK)
    b_high = load(bias + high * bias_stride, channel < SIZE).to(WORK)
    return tl.where(
        channel < SIZE // 2, q_low * b_low + q_high * b_high, q_high * b_low - q_low * b_high
    )
# fmt: on
