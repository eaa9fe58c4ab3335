"""The table of weight formats. A row says how a file stores a block, and which layout holds it.

The unpacking functions read through the `Block` interface, so the packing kernel can trace them for
all of a panel's rows at once. Unpacking changes no bit of a code or a scale.
"""

import math
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any, NamedTuple, Protocol

from infini.core import dtypes
from infini.core.dtypes import DType
from infini.formats.layout import RECORD, Layout, Minimum

_LARGEST_BLOCK = 256
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class Block(Protocol):
    """One block's bytes, as a file has them."""

    def byte(self, offset: int) -> Any: ...
    def word(self, offset: int) -> Any: ...


class Quantizer(Enum):
    """How scales are chosen. Each follows llama-quantize without an importance matrix."""

    CAST = 0
    LARGEST_MAGNITUDE = 1
    """The largest magnitude becomes the largest positive code."""
    EXTREME_VALUE = 2
    """The value of the largest magnitude becomes the lowest code, whatever its sign."""
    SEARCH = 3
    """Each group tries several scales, and keeps the one with the least weighted error."""
    SEARCH_WITH_MINIMUM = 4


class Format(NamedTuple):
    name: str
    gguf_type: int | None
    layout: Layout
    block_bytes: int
    codes: Callable[[Block, int], Any] | None = None
    """Returns the four codes that start at a given depth, one in each byte of a word."""
    scale_at: int = 0
    minimum_at: int = 0
    groups: Callable[[Block, int], tuple[Any, Any]] | None = None
    """Returns the scale and the minimum of a given group."""
    quantizer: Quantizer | None = None

    @property
    def block(self) -> int:
        """The number of weights that a file stores in `block_bytes` bytes."""
        return self.layout.block if self.codes else 1


def _field(block: Block, start: int, run: int, width: int, index: int) -> Any:
    """Returns value `index` of an array of `width`-bit values that begins at byte `start`.

    The array is stored in runs of `run` bytes. A run's first `run` values are in the lowest bits of
    its bytes, the next `run` values in the bits above those, and so on.
    """
    offset, shift = _locate(start, run, width, index)
    return block.byte(offset) >> shift & (1 << width) - 1


def _quad(block: Block, start: int, run: int, width: int, index: int) -> Any:
    """Like `_field`, but returns four consecutive values, one in each byte of a word."""
    offset, shift = _locate(start, run, width, index)
    if run == 1:  # The product moves each of four bits to a byte of its own.
        return (block.byte(offset) >> shift & 15) * 0x00204081 & 0x01010101
    return block.word(offset) >> shift & ((1 << width) - 1) * 0x01010101


def _locate(start: int, run: int, width: int, index: int) -> tuple[int, int]:
    runs, place = divmod(index // run * width, 8)
    return start + runs * run + index % run, place


def _six_bit_groups(block: Block, group: int) -> tuple[Any, Any]:
    if group < 4:
        return block.byte(4 + group) & 63, block.byte(8 + group) & 63
    low = block.byte(8 + group)
    return low & 15 | block.byte(group) >> 6 << 4, low >> 4 | block.byte(4 + group) >> 6 << 4


def _through(table: tuple[int, ...], **fields: Any) -> Layout:
    return Layout(4, offset=-min(table), table=tuple(x - min(table) for x in table), **fields)


def _k_layout(bits: int, group: int, group_scale_bits: int = 8, **fields: Any) -> Layout:
    return Layout(bits, _LARGEST_BLOCK, group=group, group_scale_bits=group_scale_bits, **fields)


def _plain(name: str, gguf_type: int, dtype: DType) -> Format:
    layout = Layout(dtype.bits, scale=None, floats=dtype)
    return Format(name, gguf_type, layout, dtype.size, quantizer=Quantizer.CAST)


# fmt: off
_GGUF = (
    _plain("f32", 0, dtypes.float32),
    _plain("f16", 1, dtypes.float16),
    _plain("bf16", 30, dtypes.bfloat16),
    Format("q4_0", 2, Layout(4, offset=8), 18,
           lambda b, k: _quad(b, 2, 16, 4, k), quantizer=Quantizer.EXTREME_VALUE),
    Format("q4_1", 3, Layout(4, minimum=Minimum.BLOCK), 20,
           lambda b, k: _quad(b, 4, 16, 4, k), minimum_at=2),
    Format("q5_0", 6, Layout(5, offset=16), 22,
           lambda b, k: _quad(b, 6, 16, 4, k) | _quad(b, 2, 1, 1, k) << 4,
           quantizer=Quantizer.EXTREME_VALUE),
    Format("q5_1", 7, Layout(5, minimum=Minimum.BLOCK), 24,
           lambda b, k: _quad(b, 8, 16, 4, k) | _quad(b, 4, 1, 1, k) << 4, minimum_at=2),
    Format("q8_0", 8, Layout(8, offset=128), 34,
           lambda b, k: b.word(2 + k) ^ 0x80808080, quantizer=Quantizer.LARGEST_MAGNITUDE),
    Format("q2_k", 10, _k_layout(2, 16, group_scale_bits=4, minimum=Minimum.GROUP), 84,
           lambda b, k: _quad(b, 16, 32, 2, k), scale_at=80, minimum_at=82,
           groups=lambda b, g: (b.byte(g) & 15, b.byte(g) >> 4)),
    Format("q3_k", 11, _k_layout(3, 16, offset=4), 110,
           lambda b, k: _quad(b, 32, 32, 2, k) | _quad(b, 0, 32, 1, k) << 2, scale_at=108,
           groups=lambda b, g: ((_field(b, 96, 8, 4, g) | _field(b, 104, 4, 2, g) << 4) - 32, 0)),
    Format("q4_k", 12, _k_layout(4, 32, minimum=Minimum.GROUP), 144,
           lambda b, k: _quad(b, 16, 32, 4, k), minimum_at=2, groups=_six_bit_groups,
           quantizer=Quantizer.SEARCH_WITH_MINIMUM),
    Format("q5_k", 13, _k_layout(5, 32, minimum=Minimum.GROUP), 176,
           lambda b, k: _quad(b, 48, 32, 4, k) | _quad(b, 16, 32, 1, k) << 4, minimum_at=2,
           groups=_six_bit_groups),
    Format("q6_k", 14, _k_layout(6, 16, offset=32), 210,
           lambda b, k: _quad(b, 0, 64, 4, k) | _quad(b, 128, 32, 2, k) << 4, scale_at=208,
           groups=lambda b, g: (b.byte(192 + g), 0), quantizer=Quantizer.SEARCH),
    Format("iq4_nl", 20, _through(_NON_LINEAR), 18, lambda b, k: _quad(b, 2, 16, 4, k)),
    Format("iq4_xs", 23, _through(_NON_LINEAR, block=_LARGEST_BLOCK, group_scale_bits=8), 136,
           lambda b, k: _quad(b, 8, 16, 4, k),
           groups=lambda b, g: ((_field(b, 4, 1, 4, g) | _field(b, 2, 1, 2, g) << 4) - 32, 0)),
    Format("mxfp4", 39, _through(_FLOAT4, scale=dtypes.uint8), 17,
           lambda b, k: _quad(b, 1, 16, 4, k)),
)
# fmt: on


def _loose(name: str, layout: Layout) -> Format:
    """Returns a format for checkpoints that keep codes and scales in separate tensors.

    The loader builds each block from a byte for each code, then the scale, then a byte for the zero
    point.
    """
    scale = layout.scale
    assert scale is not None
    end = layout.block + scale.size
    return Format(name, None, layout, end + 1, lambda b, k: b.word(k), layout.block, end)


def _integer_name(bits: int, block: int, scale: DType, has_zero: bool) -> str:
    return f"{'u' * has_zero}int{bits}_g{block}_{scale}"


def _checkpoint_formats() -> Iterator[Format]:
    for block in (32, 64, 128, _LARGEST_BLOCK):
        yield _loose(f"fp8_g{block}", Layout(8, block, dtypes.float32, floats=dtypes.float8_e4m3fn))
        for bits in (2, 3, 4, 8):
            for scale in (*dtypes.HALVES, dtypes.float32):
                symmetric = Layout(bits, block, scale, offset=1 << bits - 1)
                yield _loose(_integer_name(bits, block, scale, False), symmetric)
                with_zero = Layout(bits, block, scale, minimum=Minimum.ZERO_POINT)
                yield _loose(_integer_name(bits, block, scale, True), with_zero)


FORMATS = {row.name: row for row in (*_GGUF, *_checkpoint_formats())}
BY_GGUF_TYPE = {row.gguf_type: row for row in _GGUF if row.gguf_type is not None}


def integer_format(bits: int, group: int, scale_dtype: DType, has_zero: bool) -> Format:
    """Returns the format for integer codes in which each `group` weights share a scale.

    The format's block size divides `group`.
    """
    block = math.gcd(group, _LARGEST_BLOCK)
    if block < RECORD:
        raise ValueError(f"a group needs a multiple of {RECORD} weights, got {group}")
    name = _integer_name(bits, block, scale_dtype, has_zero)
    if name not in FORMATS:
        raise ValueError(f"there is no format of {bits} bits with {scale_dtype} scales")
    return FORMATS[name]


def fp8_format(group: int) -> Format:
    """Returns the format for float8_e4m3fn codes with float32 scales. A group that is not a
    multiple of a record has to be the whole row."""
    return FORMATS[f"fp8_g{max(math.gcd(group, _LARGEST_BLOCK), RECORD)}"]
