"""The product of two large operands, one cache block at a time.

One operand is packed into transposed panels, which stay in L2. The other is read `mr` rows at a
time, widened if necessary, and its elements are broadcast across the lanes. The broadcast operand
is usually the weights, which are then read once and in place.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from infini import jit
from infini.backends.cpu.gemm import tuning
from infini.backends.cpu.microkernels import Microkernel, tiles
from infini.backends.cpu.microkernels.base import UNROLL
from infini.jit import Array, Index, Span, Stretch, Value

Prefetch = Callable[[Value], None]


class Broadcast(Protocol):
    """The operand whose elements are broadcast. Each of its lines gives one row of a block of sums,
    and lines are numbered from the block's start."""

    def lines(
        self,
        first: Value,
        limit: Value,
        start: Value,
        k: Value,
        scratch: Array,
        microkernel: Microkernel,
    ) -> list[Array]:
        """Returns `mr` lines for `microkernel.accumulate`, each with `k` elements from `start`.
        They are copied to `scratch` if necessary. Lines from `limit` on may hold anything."""

    def prefetcher(self, line: Value, start: Value, microkernel: Microkernel) -> Prefetch | None:
        """Returns a function that prefetches `mr` lines from `start` on. It must be called once
        every `UNROLL` steps."""


class Packed(Protocol):
    """The operand that is packed into panels. Each of its lines gives one column of a block."""

    def pack(
        self, n: Value, start: Value, k: Value, panels: Array, microkernel: Microkernel
    ) -> None:
        """Writes `panels[line // nr, word, line % nr]` for `n` lines and `k` elements from `start`.
        The remaining lanes of the vectors that are written may hold anything."""


def pack_by_transposing(
    line_at: Callable[[Value], Array], n: Value, k: Value, panels: Array, microkernel: Microkernel
) -> None:
    """Implements `Packed.pack` for an operand whose lines are read along `k`."""
    lanes, nr = microkernel.lanes, microkernel.nr
    step, tails = lanes * microkernel.per_word, jit.scratch(panels.dtype, lanes, lanes)
    whole = k & -step
    for first in jit.loop(0, n, lanes):
        panel = panels.at(first // nr).shifted(0, first % nr)
        lines = [line_at(jit.minimum(first + lane, n - 1)) for lane in range(lanes)]
        for start in jit.loop(0, whole, step):
            for line in lines:
                line.prefetch(start + tuning.TRANSPOSE_AHEAD // line.dtype.size, level=2)
            square = [microkernel.read_words(line, Span(start, step)) for line in lines]
            for number, vector in enumerate(jit.transpose(square)):
                panel[microkernel.words(start) + number, Span(0, lanes)] = vector
        with jit.when(whole < k):
            for lane in jit.loop(lanes):
                line = line_at(jit.minimum(first + lane, n - 1))
                tail = Span(whole, step, k - whole)
                tails[lane, Span(0, lanes)] = microkernel.read_words(line, tail)
            tiles.transpose_square(tails, panel.shifted(microkernel.words(whole)))


def widened_lines(
    widen: Callable[[Value, Array], None], first: Value, limit: Value, scratch: Array
) -> list[Array]:
    """Implements `Broadcast.lines` by calling `widen(line, out)` to copy each line to `scratch`."""
    for line in jit.loop(scratch.shape[0]):
        widen(jit.minimum(first + line, limit - 1), scratch.at(line))
    return tiles.lines_of(scratch, int(scratch.shape[0]))


def _subtract(totals: tiles.Accumulators, amounts: Array) -> None:
    lanes = jit.lanes_of(amounts.dtype)
    for line in totals:
        for number, total in enumerate(line):
            total.value -= amounts[Span(number * lanes, lanes)]


def save_tile(totals: tiles.Accumulators, sums: Array, add: Value) -> None:
    """Writes a tile to the origin of `sums`, or adds it to what is there."""
    lanes = jit.lanes_of(sums.dtype)
    cells = [(r, n * lanes, t) for r, row in enumerate(totals) for n, t in enumerate(row)]
    with jit.when(add):
        for row, column, total in cells:
            total.value += sums[row, Span(column, lanes)]
    for row, column, total in cells:
        sums[row, Span(column, lanes)] = total.value


class Block:
    """The block of sums that one task computes, with `rows` lines of the broadcast operand and
    `columns` lines of the packed one."""

    def __init__(self, microkernel: Microkernel, rows: Value, columns: Value) -> None:
        self.microkernel, self.rows, self.columns = microkernel, rows, columns
        self.sizes, dtype = (
            tuning.blocking(jit.target(), microkernel),
            microkernel.accumulator_dtype,
        )
        width = self.sizes.nc + microkernel.lanes  # A vector may be read from any column.
        self.sums = jit.scratch(dtype, self.sizes.mc, tiles.padded(width, dtype))

    def multiply(self, broadcast: Broadcast, packed: Packed | Array, k: Index, kc: Index) -> None:
        """Computes the sums. If `packed` is an array, it holds panels that are already packed and
        arranged for all of `k`."""
        for stretch in jit.stretches(0, k, kc * tuning.PASSES_IN_A_STRETCH):
            self._add_stretch(broadcast, packed, stretch, k, kc)
            with stretch.carrying():
                banks = jit.scratch(self.sums.dtype, self.sizes.mc, self.sizes.nc)
                for row in jit.loop(self.rows):
                    stretch.carry_lines(self.sums.at(row), banks.at(row), self.columns)

    def _add_stretch(
        self, broadcast: Broadcast, packed: Packed | Array, stretch: Stretch, k: Index, kc: Index
    ) -> None:
        microkernel, sizes, tile = self.microkernel, self.sizes, self.sizes.tile
        word_dtype, words = microkernel.word_dtype, sizes.kc // microkernel.per_word
        scratch = jit.scratch(word_dtype, tile.mr, tiles.padded(words, word_dtype))
        compensation = None
        if microkernel.needs_compensation:
            compensation = jit.scratch(microkernel.accumulator_dtype, sizes.nc)
        vectors = jit.ceil_div(self.columns, tile.lanes)
        # A `k` of 0 takes one empty step, which zeroes the sums.
        for start in jit.loop(stretch.start, jit.maximum(stretch.stop, 1), kc):
            count = jit.minimum(kc, stretch.stop - start)
            if isinstance(packed, Array):
                panels = packed.shifted(0, microkernel.words(start))
            else:
                panels = jit.scratch(word_dtype, sizes.nc // tile.nr, words, tile.nr)
                packed.pack(self.columns, start, count, panels, microkernel)
                microkernel.arrange(panels, self.columns, microkernel.words(count))
            if compensation:
                for first in jit.loop(0, self.columns, tile.lanes):
                    panel = panels.at(first // tile.nr).shifted(0, first % tile.nr)
                    amounts = microkernel.compensation(panel, microkernel.words(count))
                    compensation[Span(first, tile.lanes)] = amounts
            for row in jit.loop(0, self.rows, tile.mr):
                lines = broadcast.lines(row, self.rows, start, count, scratch, microkernel)
                # The last pass prefetches the block below, which this thread usually takes next.
                is_last_row, is_last_pass = row + tile.mr >= self.rows, start + kc >= k
                upcoming = (
                    jit.select(is_last_row & ~is_last_pass, 0, row + tile.mr),
                    jit.select(is_last_row, jit.select(is_last_pass, 0, start + kc), start),
                )
                prefetch = broadcast.prefetcher(*upcoming, microkernel)
                for first in jit.loop(0, vectors, tile.vectors):
                    sums = self.sums.shifted(row, first * tile.lanes)
                    used = jit.minimum(vectors - first, tile.vectors)
                    for width in tiles.each_case(used, range(1, tile.vectors + 1)):
                        totals = microkernel.zeros(tile.mr, width)
                        if compensation:
                            _subtract(totals, compensation.shifted(first * tile.lanes))
                        panel, steps = panels.at(first // tile.vectors), microkernel.words(count)
                        microkernel.multiply_tile(totals, lines, panel, steps, prefetch)
                        save_tile(totals, sums, start > 0)

    def each_row(self, finish: Callable[[Value, Array], None]) -> None:
        """Calls `finish(row, sums)` for each row of the block."""
        for row in jit.loop(self.rows):
            finish(row, self.sums.at(row))

    def each_column(self, finish: Callable[[Value, Array], None]) -> None:
        """Transposes the block, and calls `finish(column, sums)` for each of its columns."""
        lanes, dtype = self.microkernel.lanes, self.sums.dtype
        transposed = jit.scratch(dtype, lanes, tiles.padded(self.sizes.mc, dtype))
        for first in jit.loop(0, self.columns, lanes):
            for row in jit.loop(0, self.rows, lanes):
                tiles.transpose_square(self.sums.shifted(row, first), transposed.shifted(0, row))
            for line in jit.loop(jit.minimum(lanes, self.columns - first)):
                finish(first + line, transposed.at(line))


def prefetcher_of(upcoming: Array, bits: int, microkernel: Microkernel) -> Prefetch:
    """Implements `Broadcast.prefetcher` for contiguous lines with `bits` bits per element."""
    cycle, step_bits = 1 << (microkernel.mr - 1).bit_length(), bits * microkernel.per_word
    per_line = 64 // upcoming.dtype.size
    per_round = jit.ceil_div(cycle * UNROLL * step_bits, 512)

    def prefetch(step: Value) -> None:
        turn = step >> UNROLL.bit_length() - 1
        column = (step & -cycle * UNROLL) * step_bits >> upcoming.dtype.bits.bit_length() - 1
        for extra in range(per_round):
            upcoming.prefetch(turn & cycle - 1, column + extra * per_line, level=2)

    return prefetch


class Plain(NamedTuple):
    """A `Broadcast` or `Packed` operand that is an ordinary array of shape `[m, k]` or `[n, k]`."""

    array: Array
    has_whole_words: bool = False
    """Whether `k` is a multiple of `per_word`, so that reading in place stays within a line."""

    def lines(
        self,
        first: Value,
        limit: Value,
        start: Value,
        k: Value,
        scratch: Array,
        microkernel: Microkernel,
    ) -> list[Array]:
        array = self.array.shifted(0, start)
        if (
            array.has_unit_stride
            and self.has_whole_words
            and array.dtype is microkernel.element_dtype
        ):
            return [array.at(jit.minimum(first + row, limit - 1)) for row in range(microkernel.mr)]
        return widened_lines(
            lambda line, out: microkernel.widen_line(array.at(line), out, k), first, limit, scratch
        )

    def prefetcher(self, line: Value, start: Value, microkernel: Microkernel) -> Prefetch | None:
        if not self.array.has_unit_stride:
            return None
        return prefetcher_of(self.array.shifted(line, start), self.array.dtype.bits, microkernel)

    def pack(
        self, n: Value, start: Value, k: Value, panels: Array, microkernel: Microkernel
    ) -> None:
        across = self.array.transposed
        if self.array.has_unit_stride or not across.has_unit_stride:
            pack_by_transposing(self.array.shifted(0, start).at, n, k, panels, microkernel)
            return
        across, per_word, nr = across.shifted(start), microkernel.per_word, microkernel.nr
        for word in jit.loop(microkernel.words(k)):
            for span in jit.spans(n, microkernel.lanes):
                for row in range(per_word):
                    across.prefetch(word * per_word + row + tuning.PACK_AHEAD, span.start, level=2)
                place = Span(span.start % nr, span.lanes)
                values = microkernel.read_across(across, word * per_word, k, span)
                panels[span.start // nr, word, place] = values
