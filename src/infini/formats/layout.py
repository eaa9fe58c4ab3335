"""How a packed weight lies in memory. Pickles hold these bytes, so a layout never changes.

A *panel* is `PANEL` output channels. Every field has an entry for each of them, side by side, so a
vector's lanes are channels and no kernel sums across lanes. Along the depth a panel is a run of
*blocks*, each of which is a header and then a *record* for every `RECORD` depths:

    header   scales, minimums or zero points
    record   codes, group scales, group minimums

Integer codes are unsigned, and are split into *planes* of 1, 2, 4 or 8 bits. A channel's 32-bit
word has a byte for each of four neighbouring depths, and the higher bits of those bytes serve the
following fours. Float codes go depth by depth, and bfloat16 in pairs of depths.

A weight is `(table[code] - offset) * scale * group scale - minimum * group minimum`, less the terms
that its layout lacks. A zero point `z` stands for the minimum `z * scale`.
"""

import dataclasses
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from infini.core.dtypes import DType, float16

PANEL = 16
RECORD = 32
QUAD = 4
"""The number of neighbouring depths in a channel's 32-bit word of integer codes, one per byte."""
WORD_BYTES = 4 * PANEL


class Minimum(Enum):
    NONE = 0
    BLOCK = 1
    """The minimum is the negative of a float16 in the header."""
    GROUP = 2
    """The minimum is a float16 in the header, times a byte for each group."""
    ZERO_POINT = 3
    """The header holds a zero point of one byte."""


class Plane(NamedTuple):
    """A bit plane, which holds `width` bits of each code, from bit `position` upwards. It begins
    `start` bytes into the record."""

    start: int
    width: int
    position: int

    def locate(self, quad: int) -> tuple[int, int]:
        """Returns the record offset of the word for this quad of depths, and its bit shift."""
        word, place = divmod(quad * self.width, 8)
        return self.start + word * WORD_BYTES, place

    @property
    def mask(self) -> int:
        return ((1 << self.width) - 1) * 0x01010101


@dataclasses.dataclass(frozen=True)
class Layout:
    bits: int
    block: int = RECORD
    scale: DType | None = float16
    """The dtype of a block's scale. A uint8 scale is the exponent of a power of two, plus 128."""
    offset: int = 0
    minimum: Minimum = Minimum.NONE
    table: tuple[int, ...] = ()
    floats: DType | None = None
    """The dtype of the codes, where they are not integers."""
    group: int = RECORD
    group_scale_bits: int = 0
    """The width of a group's scale: 8 for an int8, or 4 for the low half of a byte whose high half
    is the group minimum."""

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        low = 1 << self.bits.bit_length() - 1
        high = (Plane(low * WORD_BYTES, self.bits - low, low),) if self.bits > low else ()
        return (Plane(0, low, 0), *high)

    @cached_property
    def largest_code(self) -> int:
        """The largest code, after the look-up in `table` if there is one."""
        return max(self.table, default=(1 << self.bits) - 1)

    @cached_property
    def groups(self) -> int:
        """The number of groups in a record."""
        return RECORD // self.group

    @cached_property
    def records(self) -> int:
        """The number of records in a block."""
        return self.block // RECORD

    @cached_property
    def minimum_at(self) -> int:
        return PANEL * self.scale.size if self.scale else 0

    @cached_property
    def header_bytes(self) -> int:
        size = {Minimum.NONE: 0, Minimum.ZERO_POINT: 1}.get(self.minimum, 2)
        return self.minimum_at + PANEL * size

    @cached_property
    def group_scales_at(self) -> int:
        return self.bits * WORD_BYTES

    @cached_property
    def group_minimums_at(self) -> int:
        return self.group_scales_at + (self.group_scale_bits == 8) * self.groups * PANEL

    @cached_property
    def record_bytes(self) -> int:
        return self.group_minimums_at + (self.minimum is Minimum.GROUP) * self.groups * PANEL

    @cached_property
    def block_bytes(self) -> int:
        return self.header_bytes + self.records * self.record_bytes

    def fits(self, columns: int) -> bool:
        """Whether the layout can hold this many columns.

        Integer codes need whole blocks. Float codes are padded with zeros to a whole block.
        """
        return bool(self.floats) or columns % self.block == 0

    def data_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // PANEL), -(-columns // self.block) * self.block_bytes
