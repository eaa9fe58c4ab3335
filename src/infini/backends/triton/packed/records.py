"""Reads packed weights inside kernels. `formats/layout.py` defines the layouts and their terms.

A layout reaches a kernel as the constants that `describe` returns. `header` and `record` are byte
pointers into a panel, and `lane` is a channel's index within the panel.
"""

# In Triton 3.0, a dtype equals no constant unless the constant comes first, and a constant
# acts as its dtype only after it has been assigned to a variable.
# ruff: noqa: SIM300

from typing import Any

import triton
import triton.language as tl

from infini.backends.triton import mapping
from infini.backends.triton.language import widen
from infini.backends.triton.program import WORD, Program
from infini.core import dtypes
from infini.core.tensor import Tensor
from infini.formats import layout as formats
from infini.formats.layout import Layout

PANEL = tl.constexpr(formats.PANEL)
RECORD = tl.constexpr(formats.RECORD)
_WORD_BYTES = tl.constexpr(formats.WORD_BYTES)
WHOLE, WHOLE_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)
"""A magic float32 and its bits, which convert between int and float with one fast addition.

The floats within 2^22 of `WHOLE` are consecutive integers, and their bits are consecutive too.
"""


def describe(layout: Layout) -> dict[str, Any]:
    table = sum((value - layout.offset) % 256 << 8 * n for n, value in enumerate(layout.table))
    return {
        "BITS": layout.bits,
        "FLOATS": dtypes.int8 if layout.floats is dtypes.float8_e4m3fn else layout.floats,
        "TABLE": table,
        "OFFSET": 128 if layout.bits == 8 else layout.offset,
        "SCALE": layout.scale,
        "MINIMUM": layout.minimum.name,
        "GROUPS": layout.groups,
        "GROUP_SCALE_BITS": layout.group_scale_bits,
        "RECORDS": layout.records,
        "HEADER_BYTES": layout.header_bytes,
        "RECORD_BYTES": layout.record_bytes,
    }


def readable(program: Program, data: Tensor) -> Tensor:
    """Returns the weight's bytes, or a copy, with rows that can be read as aligned 32-bit words."""
    if data.strides[1] != 1 or data.strides[0] % WORD or program.realigns:
        return mapping.staged(program, data)
    program.read_by_words.append(data)
    return data


# fmt: off
@triton.jit
def locate(
    panel, number, RECORDS: tl.constexpr, HEADER_BYTES: tl.constexpr, RECORD_BYTES: tl.constexpr
):
    """Returns pointers to the header of a panel's record `number`, and to the record itself."""
    header = panel + number // RECORDS * (HEADER_BYTES + RECORDS * RECORD_BYTES)
    return header, header + (HEADER_BYTES + number % RECORDS * RECORD_BYTES)


@triton.jit
def _load(start, index, mask, dtype: tl.constexpr):
    element = dtype
    return tl.load(start.to(tl.pointer_type(element), bitcast=True) + index, mask, other=0)


@triton.jit
def _field(start, index, mask, dtype: tl.constexpr):
    """Loads element `index` of an array of `dtype` at `start`.

    The load reads a whole 32-bit word, because Triton does not prefetch narrower loads.
    """
    element = dtype
    BITS: tl.constexpr = element.primitive_bitwidth
    if BITS == 32:
        value = _load(start, index, mask, dtype)
    elif BITS == 16:
        word = _load(start, index // 2, mask, tl.int32)
        value = (word >> (index % 2 * 16)).to(tl.int16).to(element, bitcast=True)
    else:
        value = (_load(start, index // 4, mask, tl.int32) >> (index % 4 * 8)).to(dtype)
    return value


@triton.jit
def _lines(start, lane, mask, COUNT: tl.constexpr, dtype: tl.constexpr):
    """Loads `COUNT` lines from each pointer in `start`. A line has one value per channel.

    The result has one row per pointer, with the values of channel `lane`. If `lane` is `None`, the
    result has one row for every channel of every pointer.
    """
    start, mask = start[:, None], mask[:, None]
    if lane is None:
        runs = _load(start, tl.arange(0, COUNT * PANEL)[None, :], mask, dtype)
        lines = tl.permute(tl.reshape(runs, (start.shape[0], COUNT, PANEL)), (0, 2, 1))
        values = tl.reshape(lines, (start.shape[0] * PANEL, COUNT))
    else:
        values = _load(start, lane + tl.arange(0, COUNT)[None, :] * PANEL, mask, dtype)
    return values


@triton.jit
def _plane(start, lane, mask, quads, WIDTH: tl.constexpr):
    """Loads a bit plane, as one word per quad with `WIDTH` bits of a code in each byte."""
    words = _lines(start, lane, mask, WIDTH, tl.uint32)
    if WIDTH < 8:
        copies = tl.broadcast_to(words[:, :, None], (words.shape[0], WIDTH, 8 // WIDTH))
        words = tl.reshape(copies, (words.shape[0], 8)) >> (quads * WIDTH & 7)
        words &= ((1 << WIDTH) - 1) * 0x01010101
    return words


@triton.jit
def loaded_quads(any_words, any_size):
    """Returns 0 to 7, the indices of a record's quads, as the default of a fully masked load.

    Triton unpacks an operand in a matrix instruction's registers only if everything that goes into
    the operand is loaded or constant. With an `arange`, the codes would pass through shared memory
    again.
    """
    quads = tl.arange(0, 8)
    words = any_words.to(tl.pointer_type(tl.int32), bitcast=True)
    return tl.load(words + quads, any_size < -quads, other=quads).to(tl.uint32)


@triton.jit
def integer_words(
    record, lane, mask, quads, BITS: tl.constexpr, OFFSET: tl.constexpr, TABLE: tl.constexpr
):
    """Loads a record's integer codes, as a word of four codes for each of the 8 uint32 `quads`.

    The rows are those of `_lines`. Unless the codes index a table, they are signed and have had
    `OFFSET` subtracted.
    """
    LOW: tl.constexpr = 8 if BITS == 8 else 4 if BITS >= 4 else 2
    words = _plane(record, lane, mask, quads, LOW)
    if BITS > LOW:
        words |= _plane(record + LOW * _WORD_BYTES, lane, mask, quads, BITS - LOW) << LOW
    if TABLE == 0 and OFFSET != 0:  # With 128 added, no byte borrows from the next.
        words = (words + (128 - OFFSET) * 0x01010101) ^ tl.full((), 0x80808080, tl.uint32)
    return words


@triton.jit
def integer_codes(words, TABLE: tl.constexpr):
    """Unpacks the words of `integer_words` into int8 values, through the table if there is one."""
    halves = tl.interleave(words, words >> 16)
    codes = tl.interleave(halves, halves >> 8)
    if TABLE != 0:
        low, high = tl.full((), TABLE % 2**64, tl.uint64), tl.full((), TABLE >> 64, tl.uint64)
        codes = tl.where((codes & 8) == 0, low, high) >> ((codes & 7) * 8).to(tl.uint64)
    return codes.to(tl.int8)


@triton.jit
def float_codes(record, lane, mask, FLOATS: tl.constexpr):
    """Loads a record's float codes, in the rows of `_lines`.

    For float8, `FLOATS` is int8 and the result is float16.
    """
    if FLOATS == tl.bfloat16:
        pairs = _lines(record, lane, mask, RECORD // 2, tl.uint32)
        codes = tl.interleave(pairs, pairs >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        codes = _lines(record, lane, mask, RECORD, FLOATS)
        if FLOATS == tl.int8:  # A packed weight has no NaN code: 0x7F is 480.
            bits = (codes.to(tl.int16) << 7).to(tl.int16) & tl.full((), ~0x4000, tl.int16)
            codes = bits.to(tl.float16, bitcast=True) * tl.full((), 256, tl.float16)
    return codes


@triton.jit
def scale_of(
    header, record, lane, mask, group,
    BITS: tl.constexpr, SCALE: tl.constexpr, GROUP_SCALE_BITS: tl.constexpr,
):
    """Returns the scale of a channel's group as float32, which holds it exactly."""
    scale = widen(_field(header, lane, mask, SCALE))
    if SCALE == tl.uint8:
        exponent = scale.to(tl.int32)
        bits = tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
        scale = bits.to(tl.float32, bitcast=True)
    if GROUP_SCALE_BITS != 0:
        factor = _field(record + BITS * _WORD_BYTES, lane + group * PANEL, mask, tl.int8)
        factor = factor.to(tl.int32)
        scale = scale * as_float(factor & 15 if GROUP_SCALE_BITS == 4 else factor)
    return scale


@triton.jit
def zero_point_of(header, lane, mask, OFFSET: tl.constexpr, SCALE: tl.constexpr):
    """Returns a channel's zero point as int32, with `OFFSET` subtracted as it is from the codes."""
    scale = SCALE
    start = header + PANEL * scale.primitive_bitwidth // 8
    return _field(start, lane, mask, tl.uint8).to(tl.int32) - OFFSET


@triton.jit
def minimum_of(
    header, record, lane, mask, group,
    BITS: tl.constexpr, MINIMUM: tl.constexpr, GROUPS: tl.constexpr, GROUP_SCALE_BITS: tl.constexpr,
):
    """Returns the minimum to subtract, for a layout that has one per block or per group.

    In such a layout, the header's minimums follow its float16 scales.
    """
    minimum = widen(_field(header, lane + PANEL, mask, tl.float16))
    if MINIMUM == "BLOCK":
        minimum = -minimum
    else:
        start = record + (BITS * _WORD_BYTES + (GROUPS * PANEL if GROUP_SCALE_BITS == 8 else 0))
        factor = _field(start, lane + group * PANEL, mask, tl.uint8).to(tl.int32)
        minimum = minimum * as_float(factor >> 4 if GROUP_SCALE_BITS == 4 else factor)
    return minimum
# fmt: on


@triton.jit
def as_float(small):
    """Converts int32 values of magnitude up to 2^22 to float32."""
    return (small + WHOLE_BITS).to(tl.float32, bitcast=True) - WHOLE
