"""The product of a large operand with a few lines, as dot products. Bandwidth is the limit."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from infini import jit
from infini.backends.cpu.gemm import tiles, tuning
from infini.core.dtypes import DType, bfloat16
from infini.jit import Array, Index, Span, Value
from infini.jit.memory import CACHE_LINE


class Rows(Protocol):
    """`tuning.DOT_ROWS` lines of the large operand."""

    def add_products(self, sums: tiles.Accumulators, few: Array) -> None:
        """Adds to the lanes of `sums[line][row]` all terms of that line's product with that row."""


def multiply(rows: Rows, few: Array, count: Index, finish: Callable[[Value, Value], None]) -> None:
    """Calls `finish(line, sums)` for `count` prepared lines, with a lane for each of `rows`."""
    most, width = tuning.dot_lines(jit.target()), tuning.DOT_ROWS
    results = jit.scratch(tiles.sum_dtype(few.dtype), most * width)
    for first in jit.loop(0, count, most):
        used = jit.minimum(count - first, most)
        for height in tiles.each_case(used, range(1, most + 1)):
            sums = tiles.zeros(few.dtype, height, width)
            rows.add_products(sums, few.shifted(first))
            totals = jit.sum_each([total.value for line in sums for total in line])
            results[Span(0, totals.lanes)] = totals
        for line in jit.loop(used):
            finish(first + line, results[Span(line * width, width)])


def row_at(matrix: Array, number: Value) -> Array:
    """The last row stands in for those beyond it."""
    return matrix.at(jit.minimum(number, matrix.shape[0] - 1))


def rows_ahead(row_bytes: int) -> int:
    """How far to prefetch."""
    return jit.ceil_div(tuning.PREFETCH_BYTES, max(row_bytes, 1))


def span_lanes(target: jit.Target, large: DType, work: DType) -> int:
    """bfloat16 is read in pairs, which stay so or widen by a shift and a mask."""
    return target.lanes(work) * (2 if large is bfloat16 else 1)


def prepare_line(source: Array, line: Array, depth: Index, large: DType) -> None:
    """Widens one of the few lines into the order in which `Plain` reads, padded with zeros."""
    work = line.dtype
    for span in jit.spans(depth, span_lanes(jit.target(), large, work)):
        values = _read(source, span, large, work)
        line[Span(tiles.words(span.start, work), values.lanes)] = values


def _read(source: Array, span: Span, large: DType, work: DType) -> Value:
    is_split = large is bfloat16 and work is not tiles.PAIRS
    return tiles.read_words(source, span._replace(paired=is_split), work)


class Plain:
    """`Rows` of an array of `[lines, depth]`, `spacing` apart. It prefetches elements `ahead`."""

    def __init__(
        self, matrix: Array, first: Value, spacing: Value, ahead: Value, few: Array
    ) -> None:
        work, passes = few.dtype, jit.ceil_div(few.shape[0], tuning.dot_lines(jit.target()))
        self._rows = [row_at(matrix, first + n * spacing) for n in range(tuning.DOT_ROWS)]
        self._work, self._large = work, matrix.dtype
        self._step = step = span_lanes(jit.target(), matrix.dtype, work)
        self._line = max(CACHE_LINE // matrix.dtype.size, step)
        self._whole = jit.index(matrix.shape[1] & -step)
        self._rest = matrix.shape[1] - self._whole
        # Each pass over these rows prefetches its share of the upcoming ones, to keep memory busy.
        self._asked, self._asking = jit.Variable(ahead), jit.ceil_div(self._line, jit.index(passes))
        # A masked load of 16-bit values is long code, so the tails are read in this one place.
        self._tail = Span(0, step // tiles.per_word(work))
        self._tails = jit.scratch(work, len(self._rows), self._tail.lanes)
        with jit.when(self._rest > 0):
            for number in jit.loop(len(self._rows)):
                row = row_at(matrix, first + number * spacing)
                tail = Span(self._whole, step, self._rest)
                self._tails[number, self._tail] = _read(row, tail, matrix.dtype, work)

    def add_products(self, sums: tiles.Accumulators, few: Array) -> None:
        if tiles.has_excess(self._work):  # It is summed like one more row, of zeros.
            (excesses,) = tiles.zeros(self._work, 1, len(sums))
            wider = [[*totals, excess] for totals, excess in zip(sums, excesses, strict=True)]
            self._add_steps(wider, few, [jit.constant(0, self._work, self._step)])
            for totals, excess in zip(sums, excesses, strict=True):
                for total in totals:
                    total.value -= excess.value
        else:
            self._add_steps(sums, few, [])

    def _add_steps(self, sums: tiles.Accumulators, few: Array, more_rows: list[Value]) -> None:
        def add(start: Value, rows: Iterable[Value]) -> None:
            factors = [
                few[n, self._tail.moved(tiles.words(start, self._work))] for n in range(len(sums))
            ]
            _add_step(sums, factors, itertools.chain(rows, more_rows))

        def read(start: Value) -> Iterator[Value]:
            return (
                _read(row, Span(start, self._step), self._large, self._work) for row in self._rows
            )

        lines_end = self._whole & -self._line
        for start in jit.loop(0, lines_end, self._line):
            for row in self._rows:
                row.prefetch(self._asked.value, level=2)
            self._asked.value += self._asking
            for offset in range(0, self._line, self._step):
                add(start + offset, read(start + offset))
        if self._line > self._step:
            for start in jit.loop(lines_end, self._whole, self._step):
                add(start, read(start))
        with jit.when(self._rest > 0):
            add(self._whole, (self._tails[n, self._tail] for n in range(len(self._rows))))


def _add_step(sums: tiles.Accumulators, factors: Sequence[Value], rows: Iterable[Value]) -> None:
    """One row is read at a time, so that AVX2's registers suffice."""
    lanes = jit.lanes_of(factors[0].dtype)
    for row, values in enumerate(rows):
        for part, piece in enumerate(jit.split(values, lanes)):
            for totals, factor in zip(sums, factors, strict=True):
                total = totals[row]
                total.value = tiles.multiply_add(piece, jit.split(factor, lanes)[part], total.value)
