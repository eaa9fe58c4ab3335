"""Reads and writes the records of a packed weight. `formats/layout.py` describes them."""

from infini import jit
from infini.backends.cpu.gemm import packed_tuning as tuning
from infini.core import dtypes
from infini.core.dtypes import DType, bfloat16, float16, float32, int8, int16, uint8, uint16, uint32
from infini.formats.layout import PANEL, QUAD, Layout, Minimum
from infini.jit import Array, Index, Span, Value, conversions
from infini.jit.memory import CACHE_LINE

_FLOAT8_FACTOR = 256.0
"""A float8_e4m3fn that is moved into the bits of a float16 becomes this much smaller."""

Factors = tuple[Value | None, Value | None]


def as_pair(low: Value, high: Value) -> Value:
    """Packs two float32 codes as `Record.pair` does. They may have at most 8 significant bits."""
    return low.view(uint32) >> 16 | high.view(uint32)


class Header:
    """Accesses the header of one block, for `lanes` channels from `channel` on."""

    def __init__(self, layout: Layout, block: Array, channel: Index, lanes: int) -> None:
        self.layout, self.block, self.channel, self.lanes = layout, block, channel, lanes

    def span(self, start: Index, dtype: DType) -> Span:
        return Span(start + self.channel * dtype.size, self.lanes * dtype.size)

    def load(self, start: Index, dtype: DType) -> Value:
        bits = self.block[self.span(start, dtype)].view(conversions.stored_as(dtype))
        return conversions.widen(bits, dtype)

    def store(self, start: Index, bits: Value) -> None:
        self.block[self.span(start, bits.dtype)] = bits.view(uint8)

    def prefetch(self, record: Index) -> None:
        """Prefetches one record's worth of the data ahead of this record, for a streaming loop."""
        layout = self.layout
        for offset in range(0, layout.block_bytes // layout.records, CACHE_LINE):
            for level, distance in enumerate(tuning.PREFETCH_BYTES, 1):
                self.block.prefetch(record * layout.record_bytes + offset + distance, level=level)

    def factors(self) -> Factors:
        """Returns the block's scale, and its minimum or zero point."""
        layout = self.layout
        if layout.scale is None:
            return None, None
        scale = self.load(0, layout.scale)
        if layout.scale is uint8:
            power = scale.to(uint32)
            subnormal = jit.constant(1 << 21, uint32) << (power & 1)
            scale = jit.select(power < 2, subnormal, power - 1 << 23).view(float32)
        if layout.floats:
            scale *= _FLOAT8_FACTOR
        if layout.minimum is Minimum.NONE:
            return scale, None
        if layout.minimum is Minimum.ZERO_POINT:
            return scale, _as_float(self.load(layout.minimum_at, uint8))
        minimum = self.load(layout.minimum_at, float16)
        return scale, -minimum if layout.minimum is Minimum.BLOCK else minimum


def _as_float(integers: Value) -> Value:
    return integers.to(dtypes.int32).to(float32)


class PackedRecord:
    """A `Record` in a block. If `factors` is not given, they are read from the header on demand."""

    def __init__(self, header: Header, number: Index, factors: Factors | None = None) -> None:
        self._header, self._layout, self._factors = header, header.layout, factors
        self._start = header.layout.header_bytes + number * header.layout.record_bytes

    def _load(self, offset: int, dtype: DType) -> Value:
        return self._header.load(self._start + offset, dtype)

    def quad(self, number: int) -> Value:
        low, *high = self._layout.planes
        offset, shift = low.locate(number)
        codes = self._load(offset, uint32)
        if shift + low.width == 8:  # Arm shifts bytes, and then needs no mask.
            codes = (codes.view(uint8) >> shift).view(uint32)
        else:
            codes = codes >> shift & low.mask
        for plane in high:
            offset, shift = plane.locate(number)
            codes |= (self._load(offset, uint32) >> shift & plane.mask) << plane.position
        if self._layout.table:
            return jit.look_up(self._layout.table, codes.view(uint8)).view(uint32)
        return codes

    def code(self, k: int) -> Value:
        dtype = self._layout.floats
        if dtype is None:
            return _as_float(self.quad(k // QUAD) >> k % QUAD * 8 & 255)
        if dtype is bfloat16:
            pair = self.pair(k // 2)
            return (pair & 0xFFFF0000 if k % 2 else pair << 16).view(float32)
        if dtype.size == 1:
            extended = self._load(k * PANEL, int8).to(int16).view(uint16)
            return conversions.widen(extended << 7 & 0xBFFF, float16)
        return self._load(k * PANEL * dtype.size, dtype)

    def codes(self, group: int) -> Value:
        """Returns the codes of a group along the lanes, for a header of one channel."""
        depths = range(group * self._layout.group, (group + 1) * self._layout.group)
        if self._layout.floats:
            return jit.concatenate([self.code(k) for k in depths])
        quads = [self.quad(k // QUAD) for k in depths[::QUAD]]
        return _as_float(jit.concatenate(quads).view(uint8))

    def pair(self, number: int) -> Value:
        if self._layout.floats is bfloat16:
            return self._load(number * PANEL * 4, uint32)
        return as_pair(self.code(2 * number), self.code(2 * number + 1))

    def scale(self, group: int) -> Value | None:
        bits, (scale, _) = self._layout.group_scale_bits, self._factors or self._header.factors()
        if not bits or scale is None:
            return scale
        byte = self._load(self._layout.group_scales_at + group * PANEL, int8)
        return scale * _as_float(byte if bits == 8 else byte & 15)

    def minimum(self, group: int) -> Value | None:
        layout, (_, minimum) = self._layout, self._factors or self._header.factors()
        if layout.minimum is not Minimum.GROUP or minimum is None:
            return minimum
        byte = self._load(layout.group_minimums_at + group * PANEL, uint8)
        return minimum * _as_float(byte >> 4 if layout.group_scale_bits == 4 else byte)


class RecordWriter:
    def __init__(self, header: Header, number: Index) -> None:
        self._header, self._layout = header, header.layout
        self._start = header.layout.header_bytes + number * header.layout.record_bytes

    def store_quads(self, quads: list[Value]) -> None:
        """Stores all of the record's codes, which are given four to a word."""
        if self._layout.floats:
            for k in range(QUAD * len(quads)):
                byte = (quads[k // QUAD] >> k % QUAD * 8).to(uint8)
                self._header.store(self._start + k * PANEL, byte)
            return
        words: dict[int, Value] = {}
        for plane in self._layout.planes:
            for number, codes in enumerate(quads):
                offset, shift = plane.locate(number)
                bits = (codes >> plane.position & plane.mask) << shift
                words[offset] = words[offset] | bits if shift else bits
        for offset, word in words.items():
            self._header.store(self._start + offset, word)

    def store_floats(self, pair: Index, low: Value, high: Value) -> None:
        """Stores two consecutive elements along `k`, rounded to the layout's float dtype."""
        dtype = self._layout.floats
        assert dtype is not None
        start = self._start + pair * (2 * PANEL * dtype.size)
        if dtype is bfloat16:
            self._header.store(start, conversions.narrow_pairs(jit.concatenate([low, high])))
        else:
            self._header.store(start, conversions.narrow(low, dtype))
            self._header.store(start + PANEL * dtype.size, conversions.narrow(high, dtype))

    def store_group(self, group: int, scale: Value, minimum: Value) -> None:
        layout, start = self._layout, self._start + group * PANEL
        if layout.group_scale_bits == 4:
            scale |= minimum << 4
        elif layout.minimum is Minimum.GROUP:
            self._header.store(start + layout.group_minimums_at, minimum.to(uint8))
        self._header.store(start + layout.group_scales_at, scale.to(uint8))
