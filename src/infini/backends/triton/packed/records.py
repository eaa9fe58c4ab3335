"""Reads the layouts of `formats/layout.py`, which reach a kernel as the constants of `describe`.

`header` and `record` point at bytes of a panel, and `lane` is a channel's place in it.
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
"""The floats within 2^22 of this one are the whole numbers, and their bits count along with them.
That converts between the two in one quick addition."""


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
    """The bytes of a weight, in rows that can be read by words."""
    if data.strides[1] != 1 or data.strides[0] % WORD or program.realigns:
        return mapping.staged(program, data)
    program.read_by_words.append(data)
    return data


# fmt: off
@triton.jit
def locate(
    panel, number, RECORDS: tl.constexpr, HEADER_BYTES: tl.constexpr, RECORD_BYTES: tl.constexpr
):
    """The header that serves a panel's record of this number, and the record."""
    header = panel + number // RECORDS * (HEADER_BYTES + RECORDS * RECORD_BYTES)
    return header, header + (HEADER_BYTES + number % RECORDS * RECORD_BYTES)


@triton.jit
def _load(start, index, mask, dtype: tl.constexpr):
    element = dtype
    return tl.load(start.to(tl.pointer_type(element), bitcast=True) + index, mask, other=0)


@triton.jit
def _field(start, index, mask, dtype: tl.constexpr):
    """It reads whole words, since Triton does not fetch narrower loads ahead of their use."""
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
    """Reads so many lines, each of which has a value for every channel, from a vector of starts.

    The result has a row for each start. With no `lane`, it has one for each channel of each.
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
    """A word for each quad, with these bits of its codes."""
    words = _lines(start, lane, mask, WIDTH, tl.uint32)
    if WIDTH < 8:
        copies = tl.broadcast_to(words[:, :, None], (words.shape[0], WIDTH, 8 // WIDTH))
        words = tl.reshape(copies, (words.shape[0], 8)) >> (quads * WIDTH & 7)
        words &= ((1 << WIDTH) - 1) * 0x01010101
    return words


@triton.jit
def loaded_quads(any_words, any_size):
    """The numbers of a record's quads, as what a load gives where its mask is false.

    Triton unpacks an operand in the registers of a matrix instruction only if all that goes into
    it is loaded or constant. With an `arange`, the codes would pass through shared memory again.
    """
    quads = tl.arange(0, 8)
    words = any_words.to(tl.pointer_type(tl.int32), bitcast=True)
    return tl.load(words + quads, any_size < -quads, other=quads).to(tl.uint32)


@triton.jit
def integer_words(
    record, lane, mask, quads, BITS: tl.constexpr, OFFSET: tl.constexpr, TABLE: tl.constexpr
):
    """Rows as from `_lines`, with a word of four codes for each of the 8 `quads`, which are uint32.
    Unless they index a table, the codes have lost `OFFSET`, and are signed."""
    LOW: tl.constexpr = 8 if BITS == 8 else 4 if BITS >= 4 else 2
    words = _plane(record, lane, mask, quads, LOW)
    if BITS > LOW:
        words |= _plane(record + LOW * _WORD_BYTES, lane, mask, quads, BITS - LOW) << LOW
    if TABLE == 0 and OFFSET != 0:  # With 128 added, no byte borrows from the next.
        words = (words + (128 - OFFSET) * 0x01010101) ^ tl.full((), 0x80808080, tl.uint32)
    return words


@triton.jit
def integer_codes(words, TABLE: tl.constexpr):
    """The int8 values for which the bytes of `integer_words` stand."""
    halves = tl.interleave(words, words >> 16)
    codes = tl.interleave(halves, halves >> 8)
    if TABLE != 0:
        low, high = tl.full((), TABLE % 2**64, tl.uint64), tl.full((), TABLE >> 64, tl.uint64)
        codes = tl.where((codes & 8) == 0, low, high) >> ((codes & 7) * 8).to(tl.uint64)
    return codes.to(tl.int8)


@triton.jit
def float_codes(record, lane, mask, FLOATS: tl.constexpr):
    """Rows as from `_lines`. float8, whose `FLOATS` is int8, comes as float16."""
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
    """float32 holds it exactly."""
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
    """Less `OFFSET` as the codes are, and as int32."""
    scale = SCALE
    start = header + PANEL * scale.primitive_bitwidth // 8
    return _field(start, lane, mask, tl.uint8).to(tl.int32) - OFFSET


@triton.jit
def minimum_of(
    header, record, lane, mask, group,
    BITS: tl.constexpr, MINIMUM: tl.constexpr, GROUPS: tl.constexpr, GROUP_SCALE_BITS: tl.constexpr,
):
    """For the `MINIMUM` of a block or a group, which goes with a float16 scale."""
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
    """For int32 values within 2^22."""
    return (small + WHOLE_BITS).to(tl.float32, bitcast=True) - WHOLE
