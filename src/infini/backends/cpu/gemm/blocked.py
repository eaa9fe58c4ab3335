"""The product of two large operands, one cache block at a time.

One operand is transposed into panels, which stay in L2. The other is broadcast a tile's rows at a
time, widened first if need be, so weights are read once, in their own layout, with no repacking.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from infini import jit
from infini.backends.cpu.gemm import tiles, tuning
from infini.backends.cpu.gemm.tiles import Tile
from infini.core.dtypes import DType
from infini.jit import Array, Index, Span, Value

Prefetch = Callable[[Value], None]


class Broadcast(Protocol):
    """The operand whose lines are the rows of a block, numbered from the block's start."""

    def lines(
        self, first: Value, limit: Value, start: Value, count: Value, room: Array
    ) -> list[Array]:
        """A tile's lines for `tiles.accumulate`, with `count` elements from `start`, in `room` if
        need be. What stands for the lines from `limit` on does not matter."""

    def prefetcher(self, line: Value, start: Value, lines: int, work: DType) -> Prefetch | None:
        """What prefetches these lines from `start` on, if called every `tiles.UNROLL` steps."""


class Packed(Protocol):
    """The operand whose lines are the columns of a block."""

    def pack(self, count: Value, start: Value, depth: Value, panels: Array, tile: Tile) -> None:
        """Writes `panels[line // width, word, line % width]` for `count` lines and `depth` elements
        from `start`. What else lands in whole vectors of `panels` does not matter."""


def pack_by_transposing(
    line_at: Callable[[Value], Array], count: Value, depth: Value, panels: Array, tile: Tile
) -> None:
    """`Packed.pack` for lines that are read along their depth."""
    work, lanes = panels.dtype, tile.lanes
    step, tails = lanes * tiles.per_word(work), jit.scratch(work, lanes, lanes)
    whole = depth & -step
    for first in jit.loop(0, count, lanes):
        panel = panels.at(first // tile.width).shifted(0, first % tile.width)
        lines = [line_at(jit.minimum(first + n, count - 1)) for n in range(lanes)]
        for k in jit.loop(0, whole, step):
            for line in lines:
                line.prefetch(k + tuning.TRANSPOSE_AHEAD // line.dtype.size, level=2)
            square = [tiles.read_words(line, Span(k, step), work) for line in lines]
            for number, vector in enumerate(jit.transpose(square)):
                panel[tiles.words(k, work) + number, Span(0, lanes)] = vector
        with jit.when(whole < depth):
            for n in jit.loop(lanes):
                line = line_at(jit.minimum(first + n, count - 1))
                tails[n, Span(0, lanes)] = tiles.read_words(
                    line, Span(whole, step, depth - whole), work
                )
            tiles.transpose_square(tails, panel.shifted(tiles.words(whole, work)))


def widened_lines(
    widen: Callable[[Value, Array], None], first: Value, limit: Value, room: Array
) -> list[Array]:
    """`Broadcast.lines` in terms of `widen(line, out)`."""
    for line in jit.loop(room.shape[0]):
        widen(jit.minimum(first + line, limit - 1), room.at(line))
    return tiles.lines_of(room, int(room.shape[0]))


def _subtract(totals: tiles.Accumulators, amounts: Array) -> None:
    lanes = jit.lanes_of(amounts.dtype)
    for line in totals:
        for number, total in enumerate(line):
            total.value -= amounts[Span(number * lanes, lanes)]


class Block:
    """The sums of one task: `rows` broadcast lines by `columns` packed ones."""

    def __init__(self, work: DType, rows: Value, columns: Value) -> None:
        self.work, self.rows, self.columns = work, rows, columns
        self.sizes = tuning.blocking(jit.target(), work)
        room = self.sizes.columns + self.sizes.tile.lanes  # A vector may be read from any column.
        self.sums = jit.scratch(tiles.sum_dtype(work), self.sizes.rows, tiles.padded(room, work))

    def multiply(
        self, broadcast: Broadcast, packed: Packed | Array, depth: Index, step: Index
    ) -> None:
        """`packed` may be the panels of the whole depth."""
        tile, work = self.sizes.tile, self.work
        words = self.sizes.depth // tiles.per_word(work)
        room = jit.scratch(work, tile.rows, tiles.padded(words, work))
        excesses = jit.scratch(work, self.sizes.columns) if tiles.has_excess(work) else None
        vectors = jit.ceil_div(self.columns, tile.lanes)
        # A depth of 0 takes one empty step, which zeroes the sums.
        for start in jit.loop(0, jit.maximum(depth, 1), step):
            count = jit.minimum(step, depth - start)
            if isinstance(packed, Array):
                panels = packed.shifted(0, tiles.words(start, work))
            else:
                panels = jit.scratch(work, self.sizes.columns // tile.width, words, tile.width)
                packed.pack(self.columns, start, count, panels, tile)
            if excesses:
                for first in jit.loop(0, self.columns, tile.lanes):
                    panel = panels.at(first // tile.width).shifted(0, first % tile.width)
                    excesses[Span(first, tile.lanes)] = tiles.excess(panel, count)
            for row in jit.loop(0, self.rows, tile.rows):
                lines = broadcast.lines(row, self.rows, start, count, room)
                wraps = row + tile.rows >= self.rows
                upcoming = (
                    jit.select(wraps, 0, row + tile.rows),
                    jit.select(wraps, start + step, start),
                )
                prefetch = broadcast.prefetcher(*upcoming, tile.rows, work)
                for first in jit.loop(0, vectors, tile.vectors):
                    sums = self.sums.shifted(row, first * tile.lanes)
                    used = jit.minimum(vectors - first, tile.vectors)
                    for width in tiles.each_case(used, range(1, tile.vectors + 1)):
                        totals = tiles.zeros(work, tile.rows, width)
                        if excesses:
                            _subtract(totals, excesses.shifted(first * tile.lanes))
                        panel = panels.at(first // tile.vectors)
                        tiles.accumulate(totals, lines, panel, tiles.words(count, work), prefetch)
                        self._save(totals, sums, start > 0)

    def _save(self, totals: tiles.Accumulators, sums: Array, add: Value) -> None:
        spans = self.sizes.tile.spans(len(totals[0]))
        cells = [(r, s, t) for r, row in enumerate(totals) for s, t in zip(spans, row, strict=True)]
        with jit.when(add):
            for row, span, total in cells:
                total.value += sums[row, span]
        for row, span, total in cells:
            sums[row, span] = total.value

    def each_row(self, finish: Callable[[Value, Array], None]) -> None:
        """Calls `finish(row, sums)`, with the sums along the columns."""
        for row in jit.loop(self.rows):
            finish(row, self.sums.at(row))

    def each_column(self, finish: Callable[[Value, Array], None]) -> None:
        """Calls `finish(column, sums)`, with the sums along the rows."""
        lanes = self.sizes.tile.lanes
        turned = jit.scratch(self.sums.dtype, lanes, tiles.padded(self.sizes.rows, self.work))
        for first in jit.loop(0, self.columns, lanes):
            for row in jit.loop(0, self.rows, lanes):
                tiles.transpose_square(self.sums.shifted(row, first), turned.shifted(0, row))
            for line in jit.loop(jit.minimum(lanes, self.columns - first)):
                finish(first + line, turned.at(line))


def prefetcher_of(upcoming: Array, lines: int, bits: int) -> Prefetch:
    """`Broadcast.prefetcher` for dense lines that store `bits` for each step of depth."""
    cycle = 1 << (lines - 1).bit_length()
    per_line = 64 // upcoming.dtype.size
    per_round = jit.ceil_div(cycle * tiles.UNROLL * bits, 512)

    def prefetch(k: Value) -> None:
        turn = k >> tiles.UNROLL.bit_length() - 1
        column = (k & -cycle * tiles.UNROLL) * bits >> upcoming.dtype.bits.bit_length() - 1
        for extra in range(per_round):
            upcoming.prefetch(turn & cycle - 1, column + extra * per_line, level=2)

    return prefetch


class Plain(NamedTuple):
    """Either operand, as an array of `[lines, depth]`."""

    array: Array
    has_even_depth: bool = False

    def lines(
        self, first: Value, limit: Value, start: Value, count: Value, room: Array
    ) -> list[Array]:
        array, work = self.array.shifted(0, start), room.dtype
        if array.is_dense and (self.has_even_depth if work is tiles.PAIRS else array.dtype is work):
            return [array.at(jit.minimum(first + n, limit - 1)) for n in range(room.shape[0])]
        return widened_lines(
            lambda line, out: tiles.widen_line(array.at(line), out, count), first, limit, room
        )

    def prefetcher(self, line: Value, start: Value, lines: int, work: DType) -> Prefetch | None:
        if not self.array.is_dense:
            return None
        bits = self.array.dtype.bits * tiles.per_word(work)
        return prefetcher_of(self.array.shifted(line, start), lines, bits)

    def pack(self, count: Value, start: Value, depth: Value, panels: Array, tile: Tile) -> None:
        across = self.array.transposed
        if self.array.is_dense or not across.is_dense:
            pack_by_transposing(self.array.shifted(0, start).at, count, depth, panels, tile)
            return
        across, work, step = across.shifted(start), panels.dtype, tiles.per_word(panels.dtype)
        for k in jit.loop(tiles.words(depth, work)):
            for span in jit.spans(count, tile.lanes):
                for row in range(step):
                    across.prefetch(k * step + row + tuning.PACK_AHEAD, span.start, level=2)
                place = Span(span.start % tile.width, tile.lanes)
                values = tiles.read_across(across, k * step, depth, span, work)
                panels[span.start // tile.width, k, place] = values
