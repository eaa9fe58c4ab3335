"""Tiles of a head's state: moving them in and out of the pool, and advancing them by a token.

A tile is `[K, columns]`. A lane is a column of values, so nothing is summed across lanes, and a
column's bits do not depend on the tile that holds it.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

from infini import jit
from infini.core.dtypes import DType, uint8
from infini.jit import Array, Span, Value
from infini.jit.memory import CACHE_LINE

_WHOLE = 1024  # `Lookahead` counts fractions in fixed point, with this denominator.
_CHAINS = 2
"""Even and odd rows have sums of their own, which hides the latency of an FMA."""


def tile_width(target: jit.Target, dtype: DType) -> int:
    """Returns the number of columns in a tile. With 128 rows a tile takes at most 16 KiB, so it
    stays in L1 from token to token."""
    is_narrow = target.vector_bytes == 16 and target.registers == 32
    return target.lanes(dtype) * (4 if is_narrow else 2)


class Lookahead:
    """Prefetches the next task's state, a little in each pass over this one's.

    Prefetches that come faster than memory answers stall the core, and then nothing overlaps.
    """

    def __init__(self, block: Array, is_wanted: Value, passes: jit.Index, fewest: int) -> None:
        """`passes` is the number of passes over the state that will call `fetch`, and `fewest` is a
        compile-time lower bound on it."""
        self._bytes, self._element_size = block.restrided((1,), (1,)).view(uint8), block.dtype.size
        self._share = jit.select(is_wanted, jit.ceil_div(jit.index(_WHOLE), passes), 0)
        self._fewest, self._may_be_long = fewest, isinstance(passes, Value)
        self._position = jit.Variable(0)

    def fetch(self, elements: int) -> None:
        size = elements * self._element_size
        count = jit.ceil_div(size, self._fewest * CACHE_LINE)
        step = jit.ceil_div(self._share * (size // count), _WHOLE)
        # A prompt skips the prefetches. A lone token is quicker without the branch.
        with jit.when(self._share > 0) if self._may_be_long else contextlib.nullcontext():
            for _ in range(count):
                self._bytes.prefetch(self._position.value, level=2)
                self._position.value += step


def _rows(count: jit.Index, width: int, ahead: Lookahead | None) -> Iterator[tuple[Value, int]]:
    """Yields each row, with the chain that sums it."""
    whole = jit.index(count) & -_CHAINS
    for first in jit.loop(0, whole, _CHAINS):
        if ahead:
            ahead.fetch(_CHAINS * width)
        for chain in range(_CHAINS):
            yield first + chain, chain
    with jit.when(whole < count):
        yield whole, 0


class _Dot:
    """The sum of a tile's rows, each times a factor."""

    def __init__(self, factors: Array, width: int) -> None:
        self._factors = factors
        zero = jit.constant(0, factors.dtype, width)
        self._chains = [jit.Variable(zero) for _ in range(_CHAINS)]

    def add(self, row: jit.Index, chain: int, vector: Value) -> None:
        total = self._chains[chain]
        total.value = jit.fma(vector, jit.as_factor(self._factors[row], vector.lanes), total.value)

    def add_square(self, rows: Span, columns: list[Value]) -> None:
        for number, vector in enumerate(jit.transpose(columns)):
            self.add(rows.start + number, number % _CHAINS, vector)

    def total(self) -> Value:
        even, odd = self._chains
        return even.value + odd.value


def in_place_width(state: Array) -> int:
    """Returns the width of a tile that `recall` and `advance` can process in place, or else 0.

    If the state's columns are contiguous, and not its rows, the number of rows must be a multiple
    of the vector length.
    """
    lanes = jit.lanes_of(state.dtype)
    if state.has_unit_stride:
        return 4 * lanes
    return lanes if state.transposed.has_unit_stride else 0


def _square(lines: Array) -> list[jit.Cell]:
    """Returns a square of cells: the first vector of each of the first `lanes` lines.

    Checked mode checks only the first and last lines, which halves the compile time.
    """
    span = Span(0, jit.lanes_of(lines.dtype))
    for line in (0, span.lanes - 1):
        lines.at(line).check(span)
    within = dataclasses.replace(lines, bounds=None)
    return [jit.Cell(within.at(line), span) for line in range(span.lanes)]


def _squares(tile: Array, ahead: Lookahead | None) -> Iterator[tuple[Span, list[jit.Cell]]]:
    """For a tile whose columns are dense, yields a span of rows, and each column's part of it."""
    lanes = jit.lanes_of(tile.dtype)
    for first in jit.loop(0, tile.shape[0], lanes):
        if ahead:
            ahead.fetch(lanes * lanes)
        yield Span(first, lanes), _square(tile.shifted(first).transposed)


def recall(tile: Array, width: int, key: Array, ahead: Lookahead | None) -> Value:
    """Returns `key @ tile`."""
    dot = _Dot(key, width)
    if tile.has_unit_stride:
        for row, chain in _rows(tile.shape[0], width, ahead):
            dot.add(row, chain, tile[row, Span(0, width)])
    else:
        for rows, columns in _squares(tile, ahead):
            dot.add_square(rows, [column.value for column in columns])
    return dot.total()


def advance(
    tile: Array, decay: Value, key: Array, update: Value, probes: list[Array], ahead: Lookahead
) -> list[Value]:
    """Sets `tile = decay * tile + outer(key, update)`. Returns `probe @ tile` for each probe."""
    width = update.lanes
    dots, span = [_Dot(probe, width) for probe in probes], Span(0, width)
    if tile.has_unit_stride:
        for row, chain in _rows(tile.shape[0], width, ahead):
            factor = jit.as_factor(key[row], width)
            tile[row, span] = new = jit.fma(update, factor, tile[row, span] * decay)
            for dot in dots:
                dot.add(row, chain, new)
    else:
        updates = jit.scratch(tile.dtype, width)
        updates[span] = update
        # Loads broadcast at no cost. Without `pinned`, LLVM would use shuffles instead.
        updates = updates.pinned()
        for rows, columns in _squares(tile, ahead):
            keys = key[rows]
            for n in range(width, 2 * width):  # Prefetch the next tile from L2, where it is by now.
                tile.prefetch(rows.start, n)
            square = [jit.fma(updates[n], keys, old.value * decay) for n, old in enumerate(columns)]
            for column, vector in zip(columns, square, strict=True):
                column.value = vector
            for dot in dots:
                dot.add_square(rows, square)
    return [dot.total() for dot in dots]


def clear(tile: Array, width: int) -> None:
    for row in jit.loop(tile.shape[0]):
        tile[row, Span(0, width)] = jit.constant(0, tile.dtype)


def copy(source: Array, destination: Array, width: int, count: Value, ahead: Lookahead) -> None:
    """Copies the first `count` columns, or `width` if that is less, between the pool and a tile."""
    lanes, rows = jit.lanes_of(source.dtype), source.shape[0]
    done = jit.Variable(0)
    with jit.when(count >= width):
        if source.has_unit_stride and destination.has_unit_stride:
            for row, _ in _rows(rows, width, ahead):
                destination[row, Span(0, width)] = source[row, Span(0, width)]
            done.value = jit.index(rows)
        elif any(x.transposed.has_unit_stride for x in (source, destination)):
            done.value = whole = jit.index(rows) & -lanes
            for column in jit.loop(0, width, lanes):
                for row in jit.loop(0, whole, lanes):
                    ahead.fetch(lanes * lanes)
                    _copy_square(source.shifted(row, column), destination.shifted(row, column))
    for row in jit.loop(done.value, rows):
        for column in jit.loop(0, jit.minimum(count, width), lanes):
            span = Span(column, lanes, count - column)
            destination[row, span] = source[row, span]


def _copy_square(source: Array, destination: Array) -> None:
    """Copies a square between an array with contiguous columns and one with contiguous rows."""
    old, new = (_square(x if x.has_unit_stride else x.transposed) for x in (source, destination))
    for line, vector in zip(new, jit.transpose([line.value for line in old]), strict=True):
        line.value = vector
