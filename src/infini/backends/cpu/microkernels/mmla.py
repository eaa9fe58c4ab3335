"""Microkernels for Arm's `smmla` and `bfmmla`, which multiply two lines by two lines, two words
deep.

One such instruction does the work of two dot instructions, with bit-identical results. So these
microkernels use the dot instruction for a few tokens, and differ only in their tiles. In a tile,
each register holds a 2 x 2 *square* of sums, and each operand holds the two words of one line
followed by those of the next.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from infini import jit
from infini.backends.cpu.microkernels import operands, tiles
from infini.backends.cpu.microkernels.base import UNROLL, Microkernel
from infini.backends.cpu.microkernels.bfloat16 import Bfloat16Dot, PackedBfloat16Dot
from infini.backends.cpu.microkernels.neon import PackedSignedByteDot, SignedByteDot
from infini.backends.cpu.microkernels.operands import Operands, Record, Token, Totals
from infini.backends.cpu.microkernels.packed import PackedMicrokernel
from infini.core.dtypes import uint16, uint32
from infini.formats.layout import Minimum
from infini.jit import Array, Index, Span, Value, Variable
from infini.jit.conversions import interleaved
from infini.jit.lanes import shuffle

_LANES = 4


def _zip_words(first: Value, second: Value, half: int) -> Value:
    """Given two steps of four lines, returns the operand for the lower or the upper two lines."""
    return shuffle(first, second, [2 * half + n for n in (0, 4, 1, 5)])


def _zip_halves(first: Value, second: Value, half: int) -> Value:
    """Converts two rows of sums to their left or right square, or two squares to one of the
    rows."""
    return shuffle(first, second, [2 * half + n for n in (0, 1, 4, 5)])


def _squares_of(rows: Totals) -> tiles.Accumulators:
    return [
        [
            Variable(_zip_halves(above.value, below.value, half))
            for above, below in zip(upper, lower, strict=True)
            for half in (0, 1)
        ]
        for upper, lower in zip(rows[::2], rows[1::2], strict=True)
    ]


def _store(squares: tiles.Accumulators, rows: Totals) -> None:
    for number, row in enumerate(rows):
        pair = squares[number // 2]
        for total, left, right in zip(row, pair[::2], pair[1::2], strict=True):
            total.value = _zip_halves(left.value, right.value, number % 2)


class _Matrix(Microkernel):
    """Uses the matrix instruction for whole rounds of `UNROLL` steps, and the dot for the rest."""

    words_at_once = 2

    def arrange(self, panels: Array, n: Value, steps: Index) -> None:
        for first in jit.loop(0, n, _LANES):
            panel, span = panels.at(first // self.nr), Span(first % self.nr, _LANES)
            for k in jit.loop(0, steps & -UNROLL, 2):
                words = panel[k, span], panel[k + 1, span]
                for half in (0, 1):
                    panel[k + half, span] = _zip_words(*words, half)

    def multiply_tile(
        self,
        sums: tiles.Accumulators,
        lines: Sequence[Array],
        panel: Array,
        steps: Index,
        each_round: Callable[[Value], None] | None,
    ) -> None:
        squares, whole = _squares_of(sums), steps & -UNROLL
        for start in jit.loop(0, whole, UNROLL):
            if each_round:
                each_round(start)
            words = [self.words_of(line, start, UNROLL) for line in lines]
            pairs = [  # The lower halves come last, so that they can overwrite `first`.
                {half: jit.pinned(_zip_halves(first, second, half)) for half in (1, 0)}
                for first, second in zip(words[::2], words[1::2], strict=True)
            ]
            for step in range(UNROLL):
                # Two neighbouring vectors come with one load.
                for first in range(0, len(sums[0]), 2):
                    vectors = range(first, min(first + 2, len(sums[0])))
                    columns = [panel[start + step, Span(n * _LANES, _LANES)] for n in vectors]
                    for pair, totals in zip(pairs, squares, strict=True):
                        for vector, column in zip(vectors, columns, strict=True):
                            total = totals[2 * vector + step % 2]
                            product = jit.dot_squares(pair[step // 2], column, total.value)
                            total.value = jit.pinned(product)
        _store(squares, sums)
        for k in jit.loop(whole, steps):
            self.step(sums, lines, panel, k)


class ByteMatrix(_Matrix, SignedByteDot):
    name, features = "i8_i8mm", ("i8mm",)


class Bfloat16Matrix(_Matrix, Bfloat16Dot):
    name, features = "bf16_neon", ("bf16",)

    def multiply_add(self, lhs: Value, rhs: Value, total: Value) -> Value:
        return jit.pinned(jit.dot_pairs(rhs, lhs, total))

    def interleave(self, lines: Sequence[Array], span: Span) -> Value:
        halves = jit.concatenate([line.view(uint16)[span] for line in lines])
        return interleaved(halves).view(uint32)


@dataclasses.dataclass
class _TokenPair:
    """The records of two tokens after `arrange`. Indexing gives their words in a square's
    layout."""

    words: Array
    steps: int

    def __getitem__(self, number: int) -> Value:
        if number < self.steps:
            return self.words[Span(2 * number, _LANES)]
        both = self.words[Span(2 * number, 2)]
        return shuffle(both, both, (0, 0, 1, 1))


class _ChannelPair(NamedTuple):
    """The lower or upper half of a vector of channels, as `Operands`."""

    source: Operands
    half: int

    def step(self, number: int) -> Value:
        return self.source.step(number + self.half)

    def scale(self, group: int) -> Value | None:
        return self._repeated(self.source.scale(group))

    def minimum(self, group: int) -> Value | None:
        return self._repeated(self.source.minimum(group))

    def _repeated(self, factors: Value | None) -> Value | None:
        return None if factors is None else _zip_halves(factors, factors, self.half)


class _Scales:
    """`Operands` that hide their minimums, because those have already been applied."""

    def __init__(self, source: Operands) -> None:
        self.step, self.scale = source.step, source.scale

    def minimum(self, group: int) -> None:
        return None


class _PackedMatrix(PackedMicrokernel):
    words_at_once = 2
    is_for_many_tokens = True

    def tile(self, target: jit.Target) -> tuple[int, int]:
        return 6, 2

    def unpack(self, record: Record, step: int) -> Value:
        first = step - step % 2
        return _zip_words(
            super().unpack(record, first), super().unpack(record, first + 1), step % 2
        )

    def arrange(self, tile: Array, count: Index) -> None:
        steps, size = self.steps, self.token_record_words
        for first in jit.loop(0, count, 2):
            both = tile.at(first).restrided((2 * size,), (1,))
            codes = [both[Span(start, steps)] for start in (0, size)]
            others = [both[start + n] for n in range(steps, size) for start in (0, size)]
            order = [k + n for k in range(0, steps, 2) for n in (0, 1, steps, steps + 1)]
            both[Span(0, 2 * steps)] = shuffle(codes[0], codes[1], order)
            for number, word in enumerate(others, 2 * steps):
                both[number] = word

    def multiply_add(self, weights: Value, token: Value, total: Value) -> Value:
        return jit.pinned(jit.dot_squares(token, weights, total))

    def add_group(
        self,
        weights: Sequence[Operands],
        group: int,
        tokens: Sequence[Token],
        sums_of: Callable[[int, int], Value],
        totals: Totals,
    ) -> None:
        """Applies all the minimums before the scales, since the registers cannot hold both at
        once."""
        if self.layout.minimum in (Minimum.BLOCK, Minimum.GROUP):
            minimums = [each.minimum(group) for each in weights]
            for token, row in zip(tokens, totals, strict=True):
                for minimum, total in zip(minimums, row, strict=True):
                    assert minimum is not None
                    value = jit.fma(minimum, token[self._sums_at + group], total.value)
                    total.value = jit.pinned(value)
            weights = [_Scales(each) for each in weights]
        super().add_group(weights, group, tokens, sums_of, totals)

    def multiply_tile(
        self,
        records: Iterable[tuple[Value, Sequence[Operands]]],
        tokens: Sequence[Array],
        sums: Array,
    ) -> None:
        cells = operands.cells_of(sums, len(tokens), self.tile(jit.target())[1])
        squares = _squares_of(cells)
        for number, weights in records:
            channels = [_ChannelPair(each, half) for each in weights for half in (0, 1)]
            pairs = [_TokenPair(token.at(number), self.steps) for token in tokens[::2]]
            self.accumulate(channels, pairs, squares)
        _store(squares, cells)


class PackedByteMatrix(_PackedMatrix, PackedSignedByteDot):
    name, features = ByteMatrix.name, ByteMatrix.features


class PackedBfloat16NeonDot(PackedBfloat16Dot):
    name, features = Bfloat16Matrix.name, Bfloat16Matrix.features


class PackedBfloat16Matrix(_PackedMatrix, PackedBfloat16NeonDot):
    name = "bf16_mmla"
