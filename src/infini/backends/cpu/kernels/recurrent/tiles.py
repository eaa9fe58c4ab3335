"""Tiles of a head's state: moving them in and out of the pool, and advancing them by a token.

A tile is `[K, columns]`. A lane is a column of values, so nothing is summed across lanes, and a
column's bits do not depend on the tile that holds it.
"""

from collections.abc import Callable, Iterator

from infini import jit
from infini.core.dtypes import DType
from infini.jit import Array, Span, Value
from infini.jit.memory import CACHE_LINE

_CHAINS = 2
"""Even and odd rows have sums of their own, which hides the latency of an FMA."""


def tile_width(target: jit.Target, dtype: DType) -> int:
    """With 128 rows a tile takes at most 16 KiB, so it stays in L1 from token to token."""
    is_narrow = target.vector_bytes == 16 and target.registers == 32
    return target.lanes(dtype) * (4 if is_narrow else 2)


class Lookahead:
    """Prefetches the next task's state at an even pace, so that memory is busy in every pass."""

    def __init__(self, block: Array, is_wanted: Value) -> None:
        self._block = block.restrided((1,), (1,))
        self._pace = jit.index(is_wanted)
        self._position = jit.Variable(0)

    def fetch(self, elements: int) -> None:
        position = self._position.value
        for offset in range(0, elements, CACHE_LINE // self._block.dtype.size):
            self._block.prefetch(position + offset, level=2)
        self._position.value = position + self._pace * elements


def _rows(count: jit.Index, fetch: Callable[[], None]) -> Iterator[tuple[Value, int]]:
    """Yields each row, with the chain that sums it. Calls `fetch` once for all chains."""
    whole = jit.index(count) & -_CHAINS
    for first in jit.loop(0, whole, _CHAINS):
        fetch()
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

    def add(self, row: Value, chain: int, vector: Value) -> None:
        total = self._chains[chain]
        total.value = jit.fma(vector, jit.as_factor(self._factors[row], vector.lanes), total.value)

    def total(self) -> Value:
        even, odd = self._chains
        return even.value + odd.value


def _no_fetch() -> None:
    pass


def recall(tile: Array, width: int, key: Array, fetch: Callable[[], None] = _no_fetch) -> Value:
    """Returns `key @ tile`."""
    dot = _Dot(key, width)
    for row, chain in _rows(tile.shape[0], fetch):
        dot.add(row, chain, tile[row, Span(0, width)])
    return dot.total()


def advance(
    tile: Array,
    decay: Value,
    key: Array,
    update: Value,
    probes: list[Array],
    fetch: Callable[[], None] = _no_fetch,
) -> list[Value]:
    """Sets `tile = decay * tile + outer(key, update)`. Returns `probe @ tile` for each probe."""
    width = update.lanes
    dots, span = [_Dot(probe, width) for probe in probes], Span(0, width)
    for row, chain in _rows(tile.shape[0], fetch):
        tile[row, span] = new = jit.fma(
            update, jit.as_factor(key[row], width), tile[row, span] * decay
        )
        for dot in dots:
            dot.add(row, chain, new)
    return [dot.total() for dot in dots]


def clear(tile: Array, width: int) -> None:
    for row in jit.loop(tile.shape[0]):
        tile[row, Span(0, width)] = jit.constant(0, tile.dtype)


def copy(
    source: Array, destination: Array, width: int, count: Value, fetch: Callable[[int], None]
) -> None:
    """Copies the first `count` columns, or `width` if that is less, between the pool and a tile.

    `fetch` is told how many elements each step moves.
    """
    lanes, rows = jit.lanes_of(source.dtype), source.shape[0]
    done = jit.Variable(0)
    with jit.when(count >= width):
        if source.has_unit_stride and destination.has_unit_stride:
            for row in jit.loop(rows):
                fetch(width)
                destination[row, Span(0, width)] = source[row, Span(0, width)]
            done.value = jit.index(rows)
        elif lanes >= 4 and any(x.transposed.has_unit_stride for x in (source, destination)):
            done.value = whole = jit.index(rows) & -lanes
            for column in jit.loop(0, width, lanes):
                for row in jit.loop(0, whole, lanes):
                    fetch(lanes * lanes)
                    _copy_square(source.shifted(row, column), destination.shifted(row, column))
    for row in jit.loop(done.value, rows):
        for column in jit.loop(0, jit.minimum(count, width), lanes):
            span = Span(column, lanes, count - column)
            destination[row, span] = source[row, span]


def _copy_square(source: Array, destination: Array) -> None:
    """One of the two has its columns dense, and the other its rows."""
    lanes = jit.lanes_of(source.dtype)
    source, destination = (x if x.has_unit_stride else x.transposed for x in (source, destination))
    square = [source[line, Span(0, lanes)] for line in range(lanes)]
    for line, vector in enumerate(jit.transpose(square)):
        destination[line, Span(0, lanes)] = vector
