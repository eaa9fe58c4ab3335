"""The product of a few lines with a large `rhs`, as dot products. Bandwidth is the limit."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from infini import jit
from infini.backends.cpu.gemm import tuning
from infini.backends.cpu.microkernels import Microkernel, tiles
from infini.core.dtypes import DType, bfloat16
from infini.jit import Array, Index, Span, Stretch, Value
from infini.jit.memory import CACHE_LINE


def multiply(
    rows: "Rows",
    lhs: Array,
    m: Index,
    microkernel: Microkernel,
    finish: Callable[[Value, Value], None],
) -> None:
    """Calls `finish(line, sums)` for `m` prepared lines, with a lane for each of `rows`."""
    most, width = tuning.dot_mr(jit.target()), tuning.DOT_ROWS
    results, banks = (jit.scratch(microkernel.accumulator_dtype, most * width) for _ in range(2))
    for first in jit.loop(0, m, most):
        used = jit.minimum(m - first, most)
        for height in tiles.each_case(used, range(1, most + 1)):
            for stretch in rows.stretches():
                sums = microkernel.zeros(height, width)
                rows.add_products(sums, lhs.shifted(first), stretch)
                totals = jit.sum_each([total.value for line in sums for total in line])
                span = Span(0, totals.lanes)
                results[span] = totals + jit.select(stretch.is_first, 0, results[span])
                with stretch.carrying():
                    stretch.carry(jit.Cell(results, span), jit.Cell(banks, span))
        for line in jit.loop(used):
            finish(first + line, results[Span(line * width, width)])


def row_at(matrix: Array, number: Value) -> Array:
    """Returns that row of the matrix, or the last row if the number is beyond it."""
    return matrix.at(jit.minimum(number, matrix.shape[0] - 1))


def rows_ahead(row_bytes: int) -> int:
    """Returns how many weight rows ahead to prefetch, to stay `PREFETCH_BYTES` ahead of the
    loads."""
    return jit.ceil_div(tuning.PREFETCH_BYTES, max(row_bytes, 1))


def span_lanes(rhs_dtype: DType, microkernel: Microkernel) -> int:
    """Returns how many elements one load reads."""
    return microkernel.lanes * (2 if _is_split(rhs_dtype, microkernel) else microkernel.per_word)


def _is_split(rhs_dtype: DType, microkernel: Microkernel) -> bool:
    """Whether to load paired spans, which widen bfloat16 by a shift and a mask."""
    return rhs_dtype is bfloat16 and microkernel.per_word == 1


def prepare_line(
    source: Array, line: Array, k: Index, rhs_dtype: DType, microkernel: Microkernel
) -> None:
    """Packs a line of `lhs` in the order in which `Rows` reads `rhs`, padded with zeros."""
    for span in jit.spans(k, span_lanes(rhs_dtype, microkernel)):
        values = _read(source, span, rhs_dtype, microkernel)
        line[Span(microkernel.words(span.start), values.lanes)] = values


def _read(source: Array, span: Span, rhs_dtype: DType, microkernel: Microkernel) -> Value:
    return microkernel.read_words(source, span._replace(paired=_is_split(rhs_dtype, microkernel)))


class Rows:
    """Reads `tuning.DOT_ROWS` lines of `rhs` that are `spacing` lines apart, and prefetches `ahead`
    elements ahead of each."""

    def __init__(
        self,
        rhs: Array,
        first: Value,
        spacing: Value,
        ahead: Value,
        m: Index,
        microkernel: Microkernel,
    ) -> None:
        passes = jit.ceil_div(m, tuning.dot_mr(jit.target()))
        self._rows = [row_at(rhs, first + n * spacing) for n in range(tuning.DOT_ROWS)]
        self._microkernel = microkernel
        self._step = step = span_lanes(rhs.dtype, microkernel)
        self._line = max(CACHE_LINE // rhs.dtype.size, step)
        self._whole = jit.index(rhs.shape[1] & -step)
        self._rest = rhs.shape[1] - self._whole
        # Each pass over these rows prefetches a share of the next rows, so memory never idles.
        self._asked, self._asking = jit.Variable(ahead), jit.ceil_div(self._line, jit.index(passes))
        # A masked load of 16-bit values takes many instructions, so the rows' tails are loaded only
        # here, into scratch memory.
        self._tail = Span(0, step // microkernel.per_word)
        self._tails = jit.scratch(microkernel.word_dtype, len(self._rows), self._tail.lanes)
        with jit.when(self._rest > 0):
            for number in jit.loop(len(self._rows)):
                row = row_at(rhs, first + number * spacing)
                tail = Span(self._whole, step, self._rest)
                self._tails[number, self._tail] = _read(row, tail, rhs.dtype, microkernel)

    def stretches(self) -> Iterator[Stretch]:
        microkernel = self._microkernel
        size = tuning.LONGEST_CHAIN * microkernel.lanes * microkernel.per_word
        return jit.stretches(0, self._whole, size)

    def add_products(self, sums: tiles.Accumulators, lhs: Array, stretch: Stretch) -> None:
        """Adds one stretch of each line's product with each row to the lanes of `sums[line][row]`.
        The last stretch also adds the tail."""
        if not self._microkernel.needs_compensation:
            self._add_steps(sums, lhs, stretch, [])
            return
        # The compensation is summed like one more row, of zeros.
        (compensations,) = self._microkernel.zeros(1, len(sums))
        wider = [[*totals, extra] for totals, extra in zip(sums, compensations, strict=True)]
        self._add_steps(wider, lhs, stretch, [jit.constant(0, lhs.dtype, self._tail.lanes)])
        for totals, compensation in zip(sums, compensations, strict=True):
            for total in totals:
                total.value -= compensation.value

    def _add_steps(
        self, sums: tiles.Accumulators, lhs: Array, stretch: Stretch, more_rows: list[Value]
    ) -> None:
        microkernel = self._microkernel

        def add(start: Value, rows: Iterable[Value]) -> None:
            factors = [lhs[n, self._tail.moved(microkernel.words(start))] for n in range(len(sums))]
            _add_step(sums, factors, itertools.chain(rows, more_rows), microkernel)

        def read(start: Value) -> Iterator[Value]:
            span = Span(start, self._step)
            return (_read(row, span, row.dtype, microkernel) for row in self._rows)

        lines_end = stretch.stop & -self._line
        for start in jit.loop(stretch.start, lines_end, self._line):
            for row in self._rows:
                row.prefetch(self._asked.value, level=2)
            self._asked.value += self._asking
            for offset in range(0, self._line, self._step):
                add(start + offset, read(start + offset))
        if self._line > self._step:
            for start in jit.loop(lines_end, stretch.stop, self._step):
                add(start, read(start))
        with jit.when(stretch.is_last & (self._rest > 0)):
            add(self._whole, (self._tails[n, self._tail] for n in range(len(self._rows))))


def _add_step(
    sums: tiles.Accumulators,
    factors: Sequence[Value],
    rows: Iterable[Value],
    microkernel: Microkernel,
) -> None:
    """Adds one step's products to `sums`. Rows are loaded one at a time to fit AVX2's registers."""
    lanes = microkernel.lanes
    for row, values in enumerate(rows):
        for part, piece in enumerate(jit.split(values, lanes)):
            for totals, factor in zip(sums, factors, strict=True):
                total, words = totals[row], jit.split(factor, lanes)[part]
                total.value = microkernel.multiply_add(piece, words, total.value)
