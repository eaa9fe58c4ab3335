"""Loading the heads of queries, and of caches that may be quantised or lie in pieces."""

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
    FORMAT: tl.constexpr, DTYPE: tl.constexpr, INDEX: tl.constexpr,
):
    """Like `load_heads`. Codes of eight bits arrive as int8, and `DTYPE` holds each exactly."""
    if PIECE is None:
        values = load_heads(heads, is_head, stride, FIRST, COUNT, SIZE, INDEX)
    else:
        channel = FIRST + tl.arange(0, COUNT).to(INDEX)[None, :]
        places = heads[:, None] + (channel // PIECE * piece_stride + channel % PIECE * stride)
        values = tl.load(places, is_head[:, None] & (channel < SIZE), other=0.0)
    if FORMAT == "float8_e5m2":
        values = (values.to(tl.int32) << 8).to(tl.int16).to(tl.float16, bitcast=True)
    elif FORMAT == "float8_e4m3fn":  # As a float16, whose bias is 8 more, but for its one NaN.
        bits = (values.to(tl.int32) << 7) & 0xBF80
        bits = tl.where((bits & 0x3F80) == 0x3F80, 0x7E00, bits)
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    if FORMAT is not None:
        values = narrow(values.to(tl.float32), DTYPE)
    return values


@triton.jit
def bias_terms(
    q, is_row, q_stride, bias, bias_stride,
    FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr, INDEX: tl.constexpr,
):
    """What a key's cosines and sines are multiplied by, for the score of its rotated bias."""
    channel = FIRST + tl.arange(0, COUNT).to(INDEX)[None, :]
    low = channel % (SIZE // 2)
    high = low + SIZE // 2
    exists = is_row[:, None] & (channel < SIZE)
    q_low = load(q[:, None] + low * q_stride, exists).to(tl.float32)
    q_high = load(q[:, None] + high * q_stride, exists).to(tl.float32)
    b_low = load(bias + low * bias_stride, channel < SIZE).to(tl.float32)
    b_high = load(bias + high * bias_stride, channel < SIZE).to(tl.float32)
    return tl.where(
        channel < SIZE // 2, q_low * b_low + q_high * b_high, q_high * b_low - q_low * b_high
    )
# fmt: on
