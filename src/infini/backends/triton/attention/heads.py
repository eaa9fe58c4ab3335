"""Loading the heads of queries, and of caches that may be quantised or lie in pieces."""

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
    """`COUNT` channels of each head as stored, with zeros for what does not exist."""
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
    """Like `load_heads`. Codes of eight bits arrive as int8, and `DTYPE` holds each exactly."""
    if PIECE is None:
        values = load_heads(heads, is_head, stride, FIRST, COUNT, SIZE, INDEX)
    else:
        channel = FIRST + tl.arange(0, COUNT).to(INDEX)[None, :]
        places = heads[:, None] + (channel // PIECE * piece_stride + channel % PIECE * stride)
        values = tl.load(places, is_head[:, None] & (channel < SIZE), other=0.0)
    if FORMAT is not None:
        values = _decoded(values, FORMAT, NATIVE, DTYPE)
        if DECODES_ONCE:
            # Triton would have every warp decode the whole block, but it moves nothing past a sum.
            bits = tl.sum(values.to(tl.int16, bitcast=True)[:, :, None], 2)
            values = bits.to(tl.int16).to(DTYPE, bitcast=True)
    return values


@triton.jit
def _decoded(codes, FORMAT: tl.constexpr, NATIVE: tl.constexpr, DTYPE: tl.constexpr):
    """Unless the chip has a quick conversion, codes are moved into the bits of a float16."""
    if FORMAT == "float8_e5m2":
        values = _as_float16(codes.to(tl.int16) << 8)
    elif FORMAT == "float8_e4m3fn" and NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif FORMAT == "float8_e4m3fn":
        # float16's bias is 8 more. NaN reads as 480, which alone overflows when taken 140 times.
        small = _as_float16((codes.to(tl.int16) << 7) & -0x4080)
        overflow = (small * (140 * 256.0)).to(tl.float16)
        values = small * 256.0 + overflow * 0.0
    elif NATIVE and DTYPE == tl.bfloat16:
        values = codes.to(DTYPE)
    else:  # From 1024 on, the last place of a float16 is worth 1.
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
    """What a key's cosines and sines are multiplied by, for the score of its rotated bias."""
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
