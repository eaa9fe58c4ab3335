"""The product of tokens and a weight whose records have a channel in each lane.

`gemv` serves a few tokens, and unpacks the weight in registers. `gemm` serves many, and unpacks
each cache block once, into L1. Both add the same terms in the same order.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Protocol

from infini import jit
from infini.backends.cpu.gemm import packed_tuning as tuning
from infini.backends.cpu.microkernels import tiles
from infini.backends.cpu.microkernels.packed import PackedMicrokernel, Record, Total
from infini.formats.layout import RECORD, Minimum
from infini.jit import Array, Index, Span, Value, Variable

_LAST_TOKENS = 2
"""The height of the tile for the tokens that fill no whole one. It divides every `mr`."""


class Weight(Protocol):
    def records(
        self, firsts: Sequence[Value], vectors: int, start: Index, stop: Index, streams: bool
    ) -> Iterator[tuple[Value, list[Record]]]:
        """Loops over the records from `start` to `stop`. Yields a record's number, and `vectors`
        vectors of channels from each of `firsts` on. If it `streams`, it prefetches what follows.

        What stands for the channels beyond the weight's last does not matter."""

    def prefetcher(
        self, first: Value, channels: int, start: Value, count: Value, calls: Value
    ) -> Callable[[], None]:
        """Returns what asks for `count` records, which need not exist, over so many calls."""


def prepare_token(microkernel: PackedMicrokernel, token: Array, records: Value, out: Array) -> None:
    """Writes a token's records. Beyond its end they hold zeros."""
    depth, size = token.shape[0], microkernel.token_record_words
    tail = jit.scratch(microkernel.compute_dtype, RECORD)
    for number in jit.loop(records):
        start = number * RECORD
        values = Variable(jit.constant(0, tail.dtype, RECORD))
        is_whole = start + RECORD <= depth
        if token.is_dense:
            with jit.when(is_whole):
                values.value = token[Span(start, RECORD)].to(tail.dtype)
        with jit.when(~is_whole | jit.constant(not token.is_dense, is_whole.dtype)):
            tail[Span(0, RECORD)] = 0.0
            for k in jit.loop(jit.minimum(depth - start, RECORD)):
                tail[k] = token[start + k].to(tail.dtype)
            values.value = tail[Span(0, RECORD)]
        microkernel.prepare(values.value, out.shifted(number * size))


class _Unpacking:
    """`Operands` that are unpacked as they are used."""

    def __init__(self, microkernel: PackedMicrokernel, record: Record) -> None:
        self._microkernel, self._record = microkernel, record
        self.scale, self.minimum = record.scale, record.minimum

    def step(self, number: int) -> Value:
        return self._microkernel.unpack(self._record, number)


class _Unpacked:
    """`Operands` in scratch memory: a vector for each step, scale and minimum."""

    def __init__(self, microkernel: PackedMicrokernel, vectors: Array) -> None:
        self._microkernel, self._layout, self._vectors = microkernel, microkernel.layout, vectors
        self._span = Span(0, jit.lanes_of(vectors.dtype))

    def fill(self, source: _Unpacking) -> None:
        for number in range(self._microkernel.steps):
            self._vectors[number, self._span] = source.step(number).view(self._vectors.dtype)
        groups = range(self._layout.groups)
        factors = [*map(source.scale, groups), *map(source.minimum, groups)]
        for number, factor in enumerate(factors, self._microkernel.steps):
            if factor is not None:
                self._vectors[number, self._span] = factor

    def step(self, number: int) -> Value:
        return self._vectors[number, self._span]

    def scale(self, group: int) -> Value | None:
        return self.step(self._microkernel.steps + group) if self._layout.scale else None

    def minimum(self, group: int) -> Value | None:
        if self._layout.minimum is Minimum.NONE:
            return None
        return self.step(self._microkernel.steps + self._layout.groups + group)


class _Cell:
    """A `Total` in memory."""

    def __init__(self, line: Array, span: Span) -> None:
        self._line, self._span = line, span

    @property
    def value(self) -> Value:
        return self._line[self._span]

    @value.setter
    def value(self, new: Value) -> None:
        self._line[self._span] = new


def gemv(
    microkernel: PackedMicrokernel,
    weight: Weight,
    firsts: Sequence[Value],
    tokens: Sequence[Array],
    count: Value,
    records: Value,
    sums: Array,
) -> None:
    """Sets `sums[token, n]` to the sums of as many channels as it holds, from `firsts[n]` on, for
    the first `count` tokens."""
    lanes, size = jit.lanes_of(sums.dtype), microkernel.token_record_words
    vectors, zero = int(sums.shape[2]) // lanes, jit.constant(0, sums.dtype, lanes)
    heights, spans = range(1, len(tokens) + 1), [Span(n * lanes, lanes) for n in range(vectors)]
    cells = [
        [_Cell(sums.at(row, n), span) for n in range(len(firsts)) for span in spans]
        for row in range(len(tokens))
    ]
    totals = [[Variable(zero) for _ in row] for row in cells]
    for number, found in weight.records(firsts, vectors, 0, records, streams=True):
        lines = [line.shifted(number * size) for line in tokens]
        for height in tiles.each_case(count, heights) if len(tokens) > 1 else heights:
            operands = [_Unpacking(microkernel, record) for record in found]
            microkernel.accumulate(operands, lines[:height], totals)
    _copy(totals, cells)


def _copy(sources: Sequence[Sequence[Total]], targets: Sequence[Sequence[Total]]) -> None:
    for source, target in zip(chain(*sources), chain(*targets), strict=True):
        target.value = source.value


def gemm(
    microkernel: PackedMicrokernel,
    weight: Weight,
    first: Value,
    channels: Value,
    token: Callable[[Value], Array],
    count: Value,
    records: Value,
) -> Array:
    """Returns the sums of `count` tokens, by `channels` channels from `first` on."""
    dtype, size = microkernel.compute_dtype, microkernel.token_record_words
    lanes, (mr, nr, step, mc, nc) = jit.lanes_of(dtype), tuning.blocking(jit.target(), microkernel)
    sums = jit.scratch(dtype, mc, tiles.padded(nc, dtype))
    unpacked = jit.scratch(dtype, step, nr // lanes, microkernel.unpacked_vectors, lanes)
    for row in jit.loop(count + count % _LAST_TOKENS):
        for column in jit.loop(0, jit.ceil_div(channels, nr) * nr, lanes):
            sums[row, Span(column, lanes)] = 0.0
    for start in jit.loop(0, records, step):
        stop = jit.minimum(start + step, records)
        for column in jit.loop(0, channels, nr):
            for number, found in weight.records([first + column], nr // lanes, start, stop, False):
                for vector, record in enumerate(found):
                    place = _Unpacked(microkernel, unpacked.at(number - start, vector))
                    place.fill(_Unpacking(microkernel, record))
            # What comes next is the next panel, the next depths, or else the next task's start.
            is_last, is_deepest = column + nr >= channels, stop.equals(records)
            upcoming = first + jit.select(is_last & ~is_deepest, 0, column + nr)
            begin = jit.select(is_last, jit.select(is_deepest, 0, stop), start)
            depths = jit.minimum(step, records - begin)
            prefetch = weight.prefetcher(upcoming, nr, begin, depths, jit.ceil_div(count, mr))
            whole = count - count % mr
            for height, low, high in ((mr, jit.index(0), whole), (_LAST_TOKENS, whole, count)):
                for row in jit.loop(low, high, height):
                    prefetch()
                    numbers = [jit.minimum(row + n, count - 1) for n in range(2 * height)]
                    lines = [token(number).shifted(start * size) for number in numbers]
                    cells = sums.shifted(row, column)
                    _tile(
                        microkernel, unpacked, stop - start, lines[:height], lines[height:], cells
                    )
    return sums


def _tile(
    microkernel: PackedMicrokernel,
    unpacked: Array,
    records: Value,
    lines: list[Array],
    ahead: list[Array],
    sums: Array,
) -> None:
    vectors, lanes = int(unpacked.shape[1]), int(unpacked.shape[3])
    cells = [
        [_Cell(sums.at(row), Span(vector * lanes, lanes)) for vector in range(vectors)]
        for row in range(len(lines))
    ]
    # The sums of a run take a register each, and the totals get one only if enough are left.
    in_registers = 2 * len(lines) * vectors + vectors + 2 <= jit.target().registers
    totals: Sequence[Sequence[Total]] = (
        [[Variable(cell.value) for cell in row] for row in cells] if in_registers else cells
    )
    for number in jit.loop(records):
        offset = number * microkernel.token_record_words
        for line in ahead if tuning.AHEAD else ():
            line.prefetch(offset)
        operands = [_Unpacked(microkernel, unpacked.at(number, n)) for n in range(vectors)]
        microkernel.accumulate(operands, [line.shifted(offset) for line in lines], totals)
    if in_registers:
        _copy(totals, cells)
