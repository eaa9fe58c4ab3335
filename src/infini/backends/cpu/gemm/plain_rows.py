"""A plain float weight as a `packed.Weight`: its records are transposed as they are read."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from infini import jit
from infini.backends.cpu.gemm.records import as_pair
from infini.backends.cpu.microkernels.operands import Record
from infini.core.dtypes import bfloat16, float32, uint16, uint32
from infini.core.tensor import Tensor
from infini.formats.layout import RECORD
from infini.jit import Array, Index, Span, Value
from infini.jit.memory import CACHE_LINE

_STREAMS = 4


def has_whole_records(weight: Tensor) -> bool:
    return weight.strides[-1] == 1 and weight.shape[-1] % RECORD == 0


class PlainRows(NamedTuple):
    rows: Array
    """The weight as `[channel, k]`. Its tensor must satisfy `has_whole_records`."""

    def records(
        self, firsts: Sequence[Value], vectors: int, start: Index, stop: Index, streams: bool
    ) -> Iterator[tuple[Value, list[Record]]]:
        lanes, last = jit.lanes_of(float32), self.rows.shape[0] - 1
        groups = [
            [self.rows.at(jit.minimum(first + vector * lanes + n, last)) for n in range(lanes)]
            for first in firsts
            for vector in range(vectors)
        ]
        per_line, width = CACHE_LINE // self.rows.dtype.size, vectors * lanes
        part = max(width // _STREAMS, 1)
        for number in jit.loop(start, stop):
            found = [_Transposed(lines, number * RECORD) for lines in groups]
            for first in firsts if streams else ():
                # Prefetch as much of the next rows as this record reads, in a few sequential
                # streams.
                rows = self.rows.shifted(first + width, number * RECORD * part)
                for offset in range(0, RECORD * part, per_line):
                    for row in range(0, width, part):
                        rows.prefetch(row, offset, level=2)
            # Load here, because `gemv` uses a record in several branches.
            for record in found if streams else ():
                record.load()
            yield number, list(found)

    def prefetcher(
        self, first: Value, channels: int, start: Value, count: Value, calls: Value
    ) -> Callable[[], None]:
        rows = self.rows.shifted(first, start * RECORD)
        per_line = CACHE_LINE // rows.dtype.size
        lines = jit.ceil_div(count * RECORD, per_line)
        share = jit.ceil_div(channels * lines, jit.maximum(calls, 1))
        row, line = jit.Variable(jit.index(0)), jit.Variable(jit.index(0))

        def prefetch() -> None:
            with jit.when(row.value < channels):
                for _ in jit.loop(share):
                    rows.prefetch(row.value, line.value * per_line, level=2)
                    is_last = line.value + 1 >= lines
                    row.value = jit.select(is_last, row.value + 1, row.value)
                    line.value = jit.select(is_last, 0, line.value + 1)

        return prefetch


class _Transposed:
    """A `Record` of as many rows as a vector has lanes. A word is a float32 or two bfloat16."""

    def __init__(self, lines: list[Array], start: Value) -> None:
        self._lines, self._start = lines, start
        self._is_paired = lines[0].dtype is bfloat16
        self._squares: dict[int, Sequence[Value]] = {}

    def load(self) -> None:
        for number in range(RECORD // (1 + self._is_paired)):
            self._word(number)

    def _word(self, number: int) -> Value:
        lanes = len(self._lines)
        square, place = divmod(number, lanes)
        if square not in self._squares:
            size = lanes * (1 + self._is_paired)
            span = Span(self._start + square * size, size)
            self._squares[square] = jit.transpose([self._words(x, span) for x in self._lines])
        return self._squares[square][place]

    def _words(self, line: Array, span: Span) -> Value:
        return line.view(uint16)[span].view(float32) if self._is_paired else line[span].to(float32)

    def quad(self, number: int) -> Value:
        raise NotImplementedError("floats have no codes")

    def code(self, k: int) -> Value:
        if not self._is_paired:
            return self._word(k)
        pair = self.pair(k // 2)
        return (pair & 0xFFFF0000 if k % 2 else pair << 16).view(float32)

    def pair(self, number: int) -> Value:
        if self._is_paired:
            return self._word(number).view(uint32)
        return as_pair(self.code(2 * number), self.code(2 * number + 1))

    def scale(self, group: int) -> None:
        return None

    def minimum(self, group: int) -> None:
        return None
