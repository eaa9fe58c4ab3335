"""`packed.gemm` in matrix registers, for the data of a packed weight.

Both loops read the weight from memory as they multiply, and prefetch a little at each step. Tokens
are `[tile, record, token, word]`, and the rows of a register past the last token may hold anything.
"""

import functools
import itertools
from collections.abc import Callable

from infini import jit
from infini.backends.cpu.gemm import packed_tuning as tuning
from infini.backends.cpu.gemm.packed import STRETCH, Unpacking, carry
from infini.backends.cpu.gemm.records import Header, PackedRecord
from infini.backends.cpu.microkernels import PackedMicrokernel, operands, tiles
from infini.core.dtypes import float32, int32
from infini.formats.layout import PANEL, Layout
from infini.jit import Array, Index, Span, Value, Variable, amx
from infini.jit.amx import ROW_BYTES, ROWS
from infini.jit.memory import CACHE_LINE

_SUMS, _TOKENS, _WEIGHTS = 0, 4, 6
"""The first of the registers of each kind."""
_TURNS = 5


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
    """The integer products of a tile of tokens, record after record and panel after panel.

    A record is unpacked, left alone, multiplied, stored and scaled, in a turn each. Loading a
    matrix register from what the last turn wrote measured half as slow again.
    """

    def __init__(
        self, microkernel: PackedMicrokernel, data: Array, panel: Value, tile: Array
    ) -> None:
        self._microkernel, self._data, self._tile = microkernel, data, tile
        self._records, self._groups = jit.index(tile.shape[0]), microkernel.layout.groups
        size = self._groups * ROWS + microkernel.unpacked_vectors
        self._slots = jit.scratch(float32, _TURNS * size, PANEL)
        self._starts = [Variable(slot * size * PANEL) for slot in range(_TURNS)]
        self._number, self._depth = (
            Variable(panel * self._records),
            Variable(jit.maximum(self._records - 2, 0)),
        )
        for _ in jit.loop(jit.select(self._records > 0, _TURNS - 1, 0)):
            self.advance(lambda *_: None)

    def advance(self, use: Callable[[operands.Operands, int, Array], None]) -> None:
        """Calls `use` with the oldest record, each of its groups, and that group's products."""
        starts, groups = [start.value for start in self._starts], self._groups
        slots = [self._slots.shifted(0, start) for start in starts]
        products = [
            [_matrix(x.shifted(g * ROWS), ROWS, PANEL, PANEL).view(int32) for g in range(groups)]
            for x in slots
        ]
        newest, _, multiplied, _, oldest = (slot.shifted(groups * ROWS) for slot in slots)
        for group in range(groups):
            parities = tiles.each_case(self._number.value & 1, range(2)) if groups == 1 else [group]
            for parity in parities:
                self._multiply(multiplied, group, parity)
                amx.store(_SUMS + 1 - parity, products[2 if group else 3][group - 1])
            if not group:
                self._unpack(newest.pinned())
            use(self._microkernel.unpacked(oldest), group, products[-1][group].pinned())
        for slot, start in enumerate(self._starts):
            start.value = starts[slot - 1]
        depth = self._depth.value + 1
        self._depth.value = jit.select(depth.equals(self._records), 0, depth)
        self._number.value += 1

    def _unpack(self, out: Array) -> None:
        layout, data = self._microkernel.layout, self._data
        number = jit.minimum(self._number.value, data.shape[0] * self._records - 1)
        block = data.at(0).shifted(number // layout.records * layout.block_bytes)
        header, within = Header(layout, block.pinned(), 0, PANEL), number % layout.records
        header.prefetch(within)
        record = PackedRecord(header, within, header.factors())
        self._microkernel.unpacked(out).fill(Unpacking(self._microkernel, record))

    def _multiply(self, unpacked: Array, group: int, parity: int) -> None:
        microkernel, sums = self._microkernel, _SUMS + parity
        steps, words = microkernel.steps // self._groups, microkernel.token_record_words
        rows = self._tile.shifted(self._depth.value, 0, group * steps)
        amx.clear(sums)
        amx.load(_TOKENS + parity, _matrix(rows, ROWS, steps, words))
        amx.load(_WEIGHTS + parity, _matrix(unpacked.shifted(group * steps), steps, PANEL, PANEL))
        is_signed = bool(microkernel.layout.offset)
        amx.multiply_bytes(sums, _TOKENS + parity, _WEIGHTS + parity, is_signed)


def multiply_codes(
    microkernel: PackedMicrokernel,
    data: Array,
    first: Value,
    channels: Value,
    tokens: Array,
    count: Value,
    sums: Array,
) -> None:
    """Scales change with each group, so every product goes through memory to the vector units.

    Their three instructions for each token set the pace, as only one of them starts in a cycle
    while AMX is in use. Unpacking fits between them, so each tile of tokens does it anew.
    """
    records, words = jit.index(tokens.shape[1]), microkernel.token_record_words

    def add(
        totals: operands.Totals,
        record: Array,
        weights: operands.Operands,
        group: int,
        products: Array,
    ) -> None:
        lines = [record.shifted(row * words) for row in range(len(totals))]
        microkernel.add_group(
            [weights], group, lines, lambda row, _: products[row, Span(0, PANEL)], totals
        )

    def sum_panel(pipeline: _Pipeline, tile: Array, height: int, out: Array) -> None:
        cells = operands.cells_of(out, height, 1)
        operands.copy(tiles.zeros(float32, height, 1), cells)
        for stretch in jit.stretches(0, records, STRETCH):
            totals = operands.in_registers(cells)
            for number in jit.loop(stretch.start, stretch.stop):
                pipeline.advance(functools.partial(add, totals, tile.at(number, 0).pinned()))
            operands.copy(totals, cells)
            carry(stretch, out, jit.index(height), jit.index(PANEL))

    with amx.configured(_shapes(count, microkernel.layout.group)):
        for row in jit.loop(0, count, ROWS):
            tile = tokens.at(row // ROWS).restrided(
                (records, ROWS, words), (ROWS * words, words, 1)
            )
            pipeline = _Pipeline(microkernel, data, first // PANEL, tile)
            for halves in tiles.each_case(jit.index(count - row > ROWS // 2) + 1, range(1, 3)):
                for column in jit.loop(0, channels, PANEL):
                    out = _matrix(sums.shifted(row, column), ROWS, PANEL, sums.strides[0])
                    sum_panel(pipeline, tile, halves * ROWS // 2, out)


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
    """Two tiles of tokens by two panels. The sums stay in their registers for a pass over `k`."""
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
        """Weights that are visited once are asked for shortly before, and others a pass before."""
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
