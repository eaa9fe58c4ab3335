"""An expert's 4-bit or 8-bit weights, read in their own row-major layout as a `packed.Weight`.

A cache line of each row is transposed at a time, which puts a channel in each lane.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from infini import jit
from infini.backends.cpu.gemm.records import as_pair
from infini.backends.cpu.microkernels.operands import Record
from infini.core.dtypes import int32, uint8, uint32
from infini.formats.layout import RECORD, Layout
from infini.jit import Array, Index, Span, Value, Variable
from infini.jit.memory import CACHE_LINE

_LINE_WORDS = CACHE_LINE // 4


class _Record(NamedTuple):
    bits: int
    words: Array
    """The transposed codes, as `[word, channel]`."""
    factors: list[Array]
    """For each group, its scales and its zero points as `[2, channel]`."""
    span: Span
    ahead: Array | None
    """The part of the next rows that this record prefetches, one piece per word. Prefetching it all
    at once would stall the arithmetic."""

    def quad(self, number: int) -> Value:
        raise NotImplementedError("these weights meet unrounded tokens only")

    def code(self, k: int) -> Value:
        word, field = divmod(k, 32 // self.bits)
        if self.ahead and not field:
            self.ahead.prefetch(4 * self.span.lanes * word, level=2)
        return jit.field_as_float(self.words[word, self.span], self.bits, field)

    def pair(self, number: int) -> Value:
        return as_pair(self.code(2 * number), self.code(2 * number + 1))

    def scale(self, group: int) -> Value:
        return self.factors[group][0, self.span]

    def minimum(self, group: int) -> Value:
        return self.factors[group][1, self.span]


class Expert(NamedTuple):
    bytes: Array
    scales: Array
    zeros: Array | None
    layout: Layout
    factors: Array
    """Scratch memory of shape `[group, 2, channel]`, padded by one vector's worth of groups. It
    covers the most channels that a task can have, and is filled when their first record is read."""

    def records(
        self, firsts: Sequence[Value], vectors: int, start: Index, stop: Index, streams: bool
    ) -> Iterator[tuple[Value, list[Record]]]:
        (first,), layout, lanes = firsts, self.layout, jit.lanes_of(self.factors.dtype)
        width, bits, groups = vectors * lanes, layout.bits, self.scales.shape[1]
        size = jit.index(self.bytes.shape[1] * (8 // bits) // groups)
        origin = jit.index(start * RECORD)
        group, done = Variable(origin // size), Variable(origin % size)
        own = self.factors.shifted(0, 0, first % self.factors.shape[2])
        with jit.when(origin.equals(0)):
            self._transpose_factors(first, width, own)
        words, per_line = jit.scratch(uint32, _LINE_WORDS, width), _LINE_WORDS // bits
        for line in jit.loop(start, stop, per_line):
            self._transpose_codes(first, line * (4 * bits), words)
            for number in jit.loop(line, jit.minimum(line + per_line, stop)):
                factors = []
                for _ in range(layout.groups):
                    factors.append(own.at(jit.minimum(group.value, groups - 1)))
                    has_ended = (done.value + layout.group).equals(size)
                    done.value = jit.select(has_ended, 0, done.value + layout.group)
                    group.value += jit.index(has_ended)
                here, found = words.shifted((number - line) * bits), list[Record]()
                for n in range(0, width, lanes):
                    ahead = self.bytes.at(first + width).shifted((number * width + n) * 4 * bits)
                    span = Span(n, lanes)
                    found.append(_Record(bits, here, factors, span, ahead if streams else None))
                yield number, found

    def _row(self, number: Value) -> Value:
        """Limits a row's number to the last row."""
        return jit.minimum(number, self.bytes.shape[0] - 1)

    def _transpose_codes(self, first: Value, offset: Value, words: Array) -> None:
        width, lanes = int(words.shape[1]), jit.lanes_of(self.factors.dtype)
        rest, ends = self.bytes.shape[1] - offset, jit.scratch(uint8, lanes, CACHE_LINE)

        def transpose(rows: list[Array], channel: Value) -> None:
            for word in range(0, _LINE_WORDS, lanes):
                square = [row[Span(4 * word, 4 * lanes)].view(uint32) for row in rows]
                for number, vector in enumerate(jit.transpose(square)):
                    words[word + number, Span(channel, lanes)] = vector

        for channel in jit.loop(0, width, lanes):
            row = first + channel
            with jit.when((rest >= CACHE_LINE) & (row + lanes <= self.bytes.shape[0])):
                corner = self.bytes.shifted(row, offset).pinned()
                transpose([corner.at(n) for n in range(lanes)], channel)
            # Tokens are 0 beyond the end of a row, so the codes there may be anything.
            with jit.otherwise():
                for n in jit.loop(lanes):
                    source = self.bytes.at(self._row(row + n)).shifted(offset)
                    for byte in jit.loop(0, jit.minimum(rest, CACHE_LINE), 4):
                        ends[n, Span(byte, 4)] = source[Span(byte, 4)]
                transpose([ends.at(n) for n in range(lanes)], channel)

    def _transpose_factors(self, first: Value, width: int, out: Array) -> None:
        dtype, bits = self.factors.dtype, self.layout.bits
        lanes, per_byte = jit.lanes_of(dtype), 8 // bits
        lines = jit.scratch(dtype, 2, lanes, lanes)
        for channel in jit.loop(0, width, lanes):
            for start in jit.loop(0, self.scales.shape[1], lanes):
                for number in jit.loop(lanes):
                    row = self._row(first + channel + number)
                    for span in jit.spans(jit.minimum(self.scales.shape[1] - start, lanes), lanes):
                        scales = self.scales[row, span.moved(start)].to(dtype)
                        zeros = jit.constant(1 << bits - 1, int32, lanes)
                        if self.zeros is not None:
                            zeros = self.zeros[row >> per_byte - 1, span.moved(start)].to(int32)
                            zeros = zeros >> ((row & per_byte - 1) * bits).to(int32) & 2**bits - 1
                        lines[0, number, Span(0, lanes)] = scales
                        lines[1, number, Span(0, lanes)] = zeros.to(dtype)
                for kind in jit.loop(2):
                    square = jit.transpose([lines[kind, n, Span(0, lanes)] for n in range(lanes)])
                    for n, vector in enumerate(square):
                        out[start + n, kind, Span(channel, lanes)] = vector

    def prefetcher(
        self, first: Value, channels: int, start: Value, count: Value, calls: Value
    ) -> Callable[[], None]:
        size, done = 4 * self.layout.bits, Variable(first)
        share = jit.ceil_div(jit.index(channels), calls)

        def prefetch() -> None:
            for row in jit.loop(done.value, jit.minimum(done.value + share, first + channels)):
                for offset in jit.loop(start * size, (start + count) * size, CACHE_LINE):
                    self.bytes.prefetch(row, offset, level=2)
            done.value += share

        return prefetch
