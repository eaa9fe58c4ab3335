"""`packed.gemm` in matrix registers, for the data of a packed weight.

Tokens are `[tile, record, token, word]`, and the rows of a register past the last token may hold
anything. The data has no gaps between its panels.
"""

import functools
import itertools
from collections.abc import Callable, Iterator

from infini import jit
from infini.backends.cpu.gemm import packed_tuning as tuning
from infini.backends.cpu.gemm.packed import STRETCH, Pass, Unpacking, Weight, carry, passes, unpack
from infini.backends.cpu.gemm.records import Header, PackedRecord
from infini.backends.cpu.microkernels import PackedMicrokernel, operands, tiles
from infini.core.dtypes import float32, int32
from infini.formats.layout import PANEL, Layout
from infini.jit import Array, Index, Span, Value, Variable, amx
from infini.jit.amx import ROW_BYTES, ROWS
from infini.jit.memory import CACHE_LINE

_SUMS, _TOKENS, _WEIGHTS = 0, 4, 6
"""The number of the first tile register of each kind."""


def _shapes(count: Value, token_bytes: int) -> list[tuple[Index, int]]:
    rows = jit.minimum(count, ROWS)
    return [
        *[(rows, ROW_BYTES)] * 4,
        *[(rows, token_bytes)] * 2,
        *[(token_bytes // 4, ROW_BYTES)] * 2,
    ]


def _matrix(array: Array, rows: int, width: int, stride: Index) -> Array:
    return array.restrided((rows, width), (stride, 1))


class _Pipeline:
    """A software pipeline for integer products. A record is multiplied in one iteration (a "turn"),
    stored in a later one, and scaled after that.

    Scales change with each group, so every product goes through memory to the vector units. Their
    three instructions per token limit the speed, since only one of them can issue per cycle while
    AMX is in use. A subclass defines the order of the records.
    """

    def __init__(self, microkernel: PackedMicrokernel, turns: int, spare_vectors: int = 0) -> None:
        self.microkernel, self._groups = microkernel, microkernel.layout.groups
        size = self._groups * ROWS + spare_vectors
        self._slots = jit.scratch(float32, turns * size, PANEL)
        self._starts = [Variable(slot * size * PANEL) for slot in range(turns)]
        self.turn = Variable(0)

    def feed(self, spare: list[Array], number: Index) -> tuple[Array, Array, Array]:
        """Returns the tokens and the weights to multiply in this turn, and the weights of record
        `number`, which is scaled. `spare` has the vectors of each turn, from the latest on."""
        raise NotImplementedError

    def fill(self, start: Index, stop: Value) -> None:
        """Runs the turns that fill the pipeline, up to the one that scales record `start`."""
        for _ in jit.loop(jit.select(stop > start, len(self._starts) - 1, 0)):
            self._advance(start, [], [])

    def add(self, tile: Array, start: Value, stop: Value, height: int, sums: Array) -> None:
        """Adds to `sums` the products of the pipeline's next records, which must be the records
        from `start` to `stop` of `tile`."""
        cells = operands.cells_of(sums, height, 1)
        totals = operands.in_registers(cells)
        for number in jit.loop(start, stop):
            first = tile.at(number).pinned()
            self._advance(number, tiles.lines_of(first, height), totals)
        operands.copy(totals, cells)

    def _advance(self, number: Index, lines: list[Array], totals: operands.Totals) -> None:
        microkernel, groups, starts = (
            self.microkernel,
            self._groups,
            [x.value for x in self._starts],
        )
        slots = [self._slots.shifted(0, start) for start in starts]
        tokens, weights, scaled = self.feed([x.shifted(groups * ROWS) for x in slots], number)

        def products(slot: int, group: int) -> Array:
            return _matrix(slots[slot].shifted(group * ROWS), ROWS, PANEL, PANEL).view(int32)

        for group in range(groups):
            # Two sets of registers take turns, so that no store waits for its product.
            for parity in (
                tiles.each_case(self.turn.value & 1, range(2)) if groups == 1 else [group]
            ):
                self._multiply(tokens, weights, group, parity)
                amx.store(_SUMS + 1 - parity, products(-3 if group else -2, (group - 1) % groups))
            sums_of = functools.partial(_vector, products(-1, group).pinned())
            microkernel.add_group([microkernel.unpacked(scaled)], group, lines, sums_of, totals)
        for slot, start in enumerate(self._starts):
            start.value = starts[slot - 1]
        self.turn.value += 1

    def _multiply(self, tokens: Array, weights: Array, group: int, parity: int) -> None:
        microkernel, steps = self.microkernel, self.microkernel.steps // self._groups
        rows = _matrix(tokens.shifted(0, group * steps), ROWS, steps, tokens.strides[0])
        amx.clear(_SUMS + parity)
        amx.load(_TOKENS + parity, rows)
        amx.load(_WEIGHTS + parity, _matrix(weights.shifted(group * steps), steps, PANEL, PANEL))
        is_signed = bool(microkernel.layout.offset)
        amx.multiply_bytes(_SUMS + parity, _TOKENS + parity, _WEIGHTS + parity, is_signed)


def _vector(products: Array, row: int, vector: int) -> Value:
    return products[row, Span(vector, PANEL)]


class _AlongPanels(_Pipeline):
    """Multiplies one tile of tokens by successive panels, and unpacks the panels as it goes.

    A record is unpacked two turns before its use, because loading a tile register from data that
    the previous turn wrote measured 50% slower.
    """

    def __init__(
        self, microkernel: PackedMicrokernel, data: Array, panel: Value, tile: Array
    ) -> None:
        super().__init__(microkernel, 5, microkernel.unpacked_vectors)
        self._data, self._tile, self._records = data, tile, jit.index(tile.shape[0])
        self.turn.value, self._depth = (
            panel * self._records,
            Variable(jit.maximum(self._records - 2, 0)),
        )
        self.fill(0, self._records)

    def feed(self, spare: list[Array], number: Index) -> tuple[Array, Array, Array]:
        microkernel, layout, depth = self.microkernel, self.microkernel.layout, self._depth.value
        place = jit.minimum(self.turn.value, self._data.shape[0] * self._records - 1)
        block = self._data.at(0).shifted(place // layout.records * layout.block_bytes)
        header, within = Header(layout, block.pinned(), 0, PANEL), place % layout.records
        header.prefetch(within)
        record = PackedRecord(header, within, header.factors())
        microkernel.unpacked(spare[0].pinned()).fill(Unpacking(microkernel, record))
        self._depth.value = jit.select((depth + 1).equals(self._records), 0, depth + 1)
        return self._tile.at(depth), spare[-3], spare[-1]


class _AlongTiles(_Pipeline):
    """Multiplies the unpacked records of one pass by successive tiles of tokens."""

    def __init__(
        self,
        microkernel: PackedMicrokernel,
        block: Pass,
        unpacked: Array,
        tokens: Array,
        count: Value,
    ) -> None:
        super().__init__(microkernel, 3)
        self._block, self._unpacked, self._tokens = block, unpacked.shifted(-block.start), tokens
        self._tile, self._last, self._depth = (
            Variable(0),
            (count - 1) // ROWS,
            Variable(block.start),
        )
        self.fill(block.start, block.stop)

    def feed(self, spare: list[Array], number: Index) -> tuple[Array, Array, Array]:
        tile, depth = self._tile.value, self._depth.value
        self._block.prefetch()
        self._depth.value = depth + 1
        with jit.when((depth + 1).equals(self._block.stop)):
            self._tile.value, self._depth.value = (
                jit.minimum(tile + 1, self._last),
                self._block.start,
            )
        return (
            self._tokens.at(tile, depth),
            self._unpacked.at(depth, 0),
            self._unpacked.at(number, 0),
        )


def _heights(tokens: Value) -> Iterator[int]:
    """Yields the rows of a whole tile, or of half a tile if the tokens fit, which is faster."""
    for halves in tiles.each_case(jit.index(tokens > ROWS // 2) + 1, range(1, 3)):
        yield halves * ROWS // 2


def _in_records(microkernel: PackedMicrokernel, tokens: Array) -> Array:
    """Returns a view of `tokens` whose strides within a tile are compile-time constants."""
    words = microkernel.token_record_words
    return tokens.restrided(
        (*tokens.shape[:2], ROWS, words), (tokens.strides[0], ROWS * words, words, 1)
    )


def stream_codes(
    microkernel: PackedMicrokernel,
    data: Array,
    first: Value,
    channels: Value,
    tokens: Array,
    count: Value,
    sums: Array,
) -> None:
    """Multiplies a few tiles of tokens by integer codes. Loads, unpacking and arithmetic
    overlap."""
    records = jit.index(tokens.shape[1])
    with amx.configured(_shapes(count, microkernel.layout.group)):
        for row in jit.loop(0, count, ROWS):
            tile = _in_records(microkernel, tokens).at(row // ROWS)
            pipeline = _AlongPanels(microkernel, data, first // PANEL, tile)
            for height in _heights(count - row):
                for column in jit.loop(0, channels, PANEL):
                    out = _matrix(sums.shifted(row, column), ROWS, PANEL, sums.strides[0])
                    operands.copy(
                        tiles.zeros(float32, height, 1), operands.cells_of(out, height, 1)
                    )
                    for stretch in jit.stretches(0, records, STRETCH):
                        pipeline.add(tile, stretch.start, stretch.stop, height, out)
                        carry(stretch, out, jit.index(height), jit.index(PANEL))


def multiply_codes(
    microkernel: PackedMicrokernel,
    weight: Weight,
    first: Value,
    channels: Value,
    tokens: Array,
    count: Value,
    sums: Array,
    following: Value,
) -> None:
    """Multiplies many tokens by integer codes. Each cache block is unpacked once for all tokens."""
    tokens, records = _in_records(microkernel, tokens), jit.index(tokens.shape[1])
    with amx.configured(_shapes(count, microkernel.layout.group)):
        for block in passes(microkernel, weight, first, channels, count, records, sums, following):
            unpacked = unpack(microkernel, weight, first, block)
            pipeline = _AlongTiles(microkernel, block, unpacked, tokens, count)
            for row in jit.loop(0, count, ROWS):
                for height in _heights(count - row):
                    out = sums.shifted(row, block.column)
                    pipeline.add(tokens.at(row // ROWS), block.start, block.stop, height, out)


def multiply_floats(
    layout: Layout,
    data: Array,
    first: Value,
    channels: Value,
    tokens: Array,
    count: Value,
    sums: Array,
    following: Value,
) -> None:
    """Multiplies by a bfloat16 weight, two tiles of tokens by two panels at a time. The sums stay
    in tile registers for a whole pass over `k`."""
    records, size = jit.index(tokens.shape[1]), layout.record_bytes
    visits = jit.ceil_div(count, 2 * ROWS)
    step = jit.select(visits > 1, tuning.AMX_RECORDS, STRETCH)
    share = jit.ceil_div(jit.index(size // CACHE_LINE), visits) * CACHE_LINE

    def multiply(
        height: int,
        row: Value,
        column: Value,
        start: Value,
        stop: Value,
        prefetch: Callable[[], None],
    ) -> None:
        cells = {
            _SUMS + 2 * m + n: _matrix(
                sums.shifted(row + m * ROWS, column + n * PANEL), ROWS, PANEL, sums.strides[0]
            )
            for m, n in itertools.product(range(height), range(2))
        }
        with jit.when(start.equals(0)):
            for register in cells:
                amx.clear(register)
        with jit.otherwise():
            for register, matrix in cells.items():
                amx.load(register, matrix)
        panel = (first + column) // PANEL
        panels = [data.at(jit.minimum(panel + n, data.shape[0] - 1)) for n in range(2)]
        for number in jit.loop(start, stop):
            for m, n in itertools.product(range(height), range(2)):
                if not n:
                    rows = _matrix(tokens.at(row // ROWS + m, number), ROWS, PANEL, PANEL)
                    amx.load(_TOKENS + m, rows)
                if not m:
                    record = panels[n].shifted(number * size)
                    amx.load(_WEIGHTS + n, _matrix(record, ROWS, ROW_BYTES, ROW_BYTES))
                amx.multiply_pairs(_SUMS + 2 * m + n, _TOKENS + m, _WEIGHTS + n)
            prefetch()
        for register, matrix in cells.items():
            amx.store(register, matrix)

    def prefetcher(column: Value, start: Value, stop: Value) -> Callable[[], None]:
        """Returns a function that prefetches weights: a short distance ahead if they are read once,
        and otherwise one pass ahead."""
        is_last, is_deepest = column + 2 * PANEL >= channels, stop.equals(records)
        upcoming = jit.select(
            is_last, jit.select(is_deepest, following, first), first + column + 2 * PANEL
        )
        begin = jit.select(is_last, jit.select(is_deepest, 0, stop), start) * size
        end = stop * size
        ahead = Variable(
            jit.select(visits > 1, end, jit.minimum(start * size + tuning.PREFETCH_BYTES[-1], end))
        )

        def prefetch() -> None:
            is_past = ahead.value >= end
            panel = jit.select(is_past, upcoming, first + column) // PANEL
            place = data.shifted(panel, jit.select(is_past, ahead.value - end + begin, ahead.value))
            for offset in jit.loop(0, share, CACHE_LINE):
                for n in range(2):
                    place.prefetch(n, offset, level=2)
            ahead.value += share

        return prefetch

    with amx.configured(_shapes(count, ROW_BYTES)):
        for stretch in jit.stretches(0, records, STRETCH):
            for start in jit.loop(stretch.start, jit.maximum(stretch.stop, 1), step):
                stop = jit.minimum(start + step, stretch.stop)
                for column in jit.loop(0, channels, 2 * PANEL):
                    prefetch = prefetcher(column, start, stop)
                    for row in jit.loop(0, count, 2 * ROWS):
                        for height in tiles.each_case(
                            jit.index(count - row > ROWS) + 1, range(1, 3)
                        ):
                            multiply(height, row, column, start, stop, prefetch)
            carry(stretch, sums, count, channels)
