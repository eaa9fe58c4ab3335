"""The product of tokens and a weight whose records have a channel in each lane.

`gemv` serves a few tokens, and unpacks the weight in registers. `gemm` serves many, and unpacks
each cache block once, into L1. Both add the same terms in the same order, and in the same
stretches.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from infini import jit
from infini.backends.cpu.gemm import packed_tuning as tuning
from infini.backends.cpu.microkernels import operands, tiles
from infini.backends.cpu.microkernels.operands import Operands, Record
from infini.backends.cpu.microkernels.packed import PackedMicrokernel
from infini.formats.layout import RECORD
from infini.jit import Array, Cell, Index, Span, Value, Variable

STRETCH = 128
"""The number of records in a stretch of a sum. It is a whole number of blocks in every layout.
Another value would change results."""


class Weight(Protocol):
    def records(
        self, firsts: Sequence[Value], vectors: int, start: Index, stop: Index, streams: bool
    ) -> Iterator[tuple[Value, list[Record]]]:
        """Loops over the records from `start` to `stop`. Yields a record's number, and `vectors`
        vectors of channels from each of `firsts` on. If `streams` is set, the data that follows is
        prefetched. Channels beyond the weight's last may hold anything."""

    def prefetcher(
        self, first: Value, channels: int, start: Value, count: Value, calls: Value
    ) -> Callable[[], None]:
        """Returns a function that prefetches `count` records over the course of `calls` calls. The
        records need not exist."""


def prepare_record(
    microkernel: PackedMicrokernel, token: Array, order: Array | None, number: Value, out: Array
) -> None:
    """Writes one record of a token, padded with zeros beyond the token's end."""
    start, k = number * RECORD, token.shape[0]
    gathered = jit.scratch(microkernel.compute_dtype, RECORD)
    values = Variable(jit.constant(0, gathered.dtype, RECORD))
    is_whole, is_plain = start + RECORD <= k, token.has_unit_stride and not order
    if is_plain:
        with jit.when(is_whole):
            values.value = token[Span(start, RECORD)].to(gathered.dtype)
    with jit.when(~is_whole | jit.constant(not is_plain, is_whole.dtype)):
        gathered[Span(0, RECORD)] = 0.0
        for offset in jit.loop(jit.minimum(k - start, RECORD)):
            place = jit.index(order[start + offset]) if order else start + offset
            gathered[offset] = token[place].to(gathered.dtype)
        values.value = gathered[Span(0, RECORD)]
    microkernel.prepare(values.value, out)


class Unpacking:
    """`Operands` that are unpacked as they are used."""

    def __init__(self, microkernel: PackedMicrokernel, record: Record) -> None:
        self._microkernel, self._record = microkernel, record
        self.scale, self.minimum = record.scale, record.minimum

    def step(self, number: int) -> Value:
        return self._microkernel.unpack(self._record, number)


class _Prefetching:
    """`Operands` that prefetch every few steps. Prefetching a whole record of floats at once would
    fill the queue of memory requests and stall the arithmetic."""

    def __init__(self, source: Operands, prefetch: Callable[[], None], period: int) -> None:
        self._source, self._prefetch, self._period = source, prefetch, period
        self.scale, self.minimum = source.scale, source.minimum

    def step(self, number: int) -> Value:
        if number % self._period == 0:
            self._prefetch()
        return self._source.step(number)


def gemv(
    microkernel: PackedMicrokernel,
    weight: Weight,
    firsts: Sequence[Value],
    tokens: Sequence[Array],
    count: Value,
    records: Value,
    sums: Array,
    fewest: int = 1,
) -> None:
    """Sets `sums[token, n]` to a token's products with the `sums.shape[2]` channels from
    `firsts[n]` on, for the first `count` tokens. `count` must be at least `fewest`."""
    lanes = jit.lanes_of(sums.dtype)
    vectors, zero = int(sums.shape[2]) // lanes, jit.constant(0, sums.dtype, lanes)
    heights = range(fewest, len(tokens) + 1)
    spans = [Span(n * lanes, lanes) for n in range(vectors)]
    cells = [
        [Cell(sums.at(row, n), span) for n in range(len(firsts)) for span in spans]
        for row in range(len(tokens))
    ]
    totals = [[Variable(zero) for _ in row] for row in cells]
    for start, stop, _, _ in jit.summing([x for row in totals for x in row], records, STRETCH):
        for number, found in weight.records(firsts, vectors, start, stop, streams=True):
            lines = [line.at(number) for line in tokens]
            for height in tiles.each_case(count, heights) if len(tokens) > 1 else heights:
                weights = [Unpacking(microkernel, record) for record in found]
                microkernel.accumulate(weights, lines[:height], totals)
    operands.copy(totals, cells)


def block_of_sums(microkernel: PackedMicrokernel, *leading: int, spare_tiles: int = 0) -> Array:
    """Returns scratch memory for the largest block of sums that `gemm` computes."""
    dtype, blocks = microkernel.compute_dtype, tuning.blocking(jit.target(), microkernel)
    width = tiles.padded(blocks.nc + spare_tiles * blocks.nr, dtype)
    return jit.scratch(dtype, *leading, blocks.mc, width)


def gemm(
    microkernel: PackedMicrokernel,
    weight: Weight,
    first: Value,
    channels: Value,
    tokens_of: Callable[[Value, int], list[Array]],
    count: Value,
    records: Value,
    sums: Array,
    following: Value,
    unpacks: bool = True,
) -> None:
    """Sets `sums` to the products of `count` tokens with `channels` channels from `first` on.

    `tokens_of(row, height)` returns the records of a tile's tokens, and may return any records for
    rows beyond `count`. The channels from `following` on are prefetched. If `unpacks` is set, each
    cache block is unpacked once, and otherwise every tile reads the weight in place.
    """
    mr, nr, *_ = tuning.blocking(jit.target(), microkernel)
    vectors, low = nr // jit.lanes_of(sums.dtype), tuning.low_tile(mr)
    # Leftover tokens use a shorter tile of `low` rows if they fit, and otherwise a whole tile.
    whole = jit.ceil_div(jit.maximum(count - low, 0), mr) * mr
    if unpacks and not microkernel.rounds_tokens:  # These tiles are slow to compile.
        low = 2

    def from_memory(block: Pass, unpacked: Array) -> Iterator[tuple[Value, Sequence[Operands]]]:
        for number in jit.loop(block.stop - block.start):
            block.prefetch()
            yield number, [microkernel.unpacked(unpacked.at(number, n)) for n in range(vectors)]

    def in_place(block: Pass) -> Iterator[tuple[Value, Sequence[Operands]]]:
        period = microkernel.steps // tuning.PREFETCHES_IN_A_RECORD
        for number, (leading, *others) in _read(microkernel, weight, first, block):
            yield number, [_Prefetching(leading, block.prefetch, period), *others]

    sizes, prefetches = (
        (first, channels, count, records),
        1 if unpacks else tuning.PREFETCHES_IN_A_RECORD,
    )
    for block in passes(microkernel, weight, *sizes, sums, following, prefetches):
        unpacked = unpack(microkernel, weight, first, block) if unpacks else None
        for height, start, stop in ((mr, jit.index(0), whole), (low, whole, count)):
            for row in jit.loop(start, stop, height):
                tokens = [token.shifted(block.start) for token in tokens_of(row, height)]
                weights = from_memory(block, unpacked) if unpacked else in_place(block)
                microkernel.multiply_tile(weights, tokens, sums.shifted(row, block.column))


class Pass(NamedTuple):
    """A cache block: a tile's channels from `column` on, by the records from `start` to `stop`."""

    column: Value
    start: Value
    stop: Value
    prefetch: Callable[[], None]
    """Prefetches a small part of the next block."""


def passes(
    microkernel: PackedMicrokernel,
    weight: Weight,
    first: Value,
    channels: Value,
    count: Value,
    records: Value,
    sums: Array,
    following: Value,
    prefetches: int = 1,
) -> Iterator[Pass]:
    """Clears the sums, and loops over the cache blocks that are to be added to them. Each tile of
    tokens must call `Pass.prefetch` `prefetches` times per record."""
    lanes, (mr, nr, most, _, _) = (
        jit.lanes_of(sums.dtype),
        tuning.blocking(jit.target(), microkernel),
    )
    down = jit.ceil_div(count, mr)
    for row in jit.loop(down * mr):
        for column in jit.loop(0, jit.ceil_div(channels, nr) * nr, lanes):
            sums[row, Span(column, lanes)] = 0.0
    # `k` is split into passes of nearly equal length. A block of the layout has at most 8 records,
    # so each pass starts at the start of a block.
    unit, longest = math.gcd(most, 8), jit.minimum(records, STRETCH)
    step = jit.ceil_div(longest, jit.maximum(jit.ceil_div(longest, most), 1) * unit) * unit
    for stretch in jit.stretches(0, records, STRETCH):
        for start in jit.loop(stretch.start, stretch.stop, step):
            stop = jit.minimum(start + step, stretch.stop)
            for column in jit.loop(0, channels, nr):
                # Prefetch the next panel, or else the next pass over `k`, or else `following`.
                is_last, is_deepest = column + nr >= channels, stop.equals(records)
                after = jit.select(is_deepest, following, first)
                upcoming = jit.select(is_last, after, first + column + nr)
                begin = jit.select(is_last, jit.select(is_deepest, 0, stop), start)
                size, calls = jit.minimum(step, records - begin), down * (stop - start) * prefetches
                yield Pass(column, start, stop, weight.prefetcher(upcoming, nr, begin, size, calls))
        carry(stretch, sums, count, channels)


def _read(
    microkernel: PackedMicrokernel, weight: Weight, first: Value, block: Pass
) -> Iterator[tuple[Value, list[Operands]]]:
    (_, vectors), (column, start, stop, _) = microkernel.tile(jit.target()), block
    for number, found in weight.records([first + column], vectors, start, stop, streams=False):
        yield number - start, [Unpacking(microkernel, record) for record in found]


def unpack(microkernel: PackedMicrokernel, weight: Weight, first: Value, block: Pass) -> Array:
    """Returns the block in scratch memory, as `[record, vector of channels, operand, lane]`."""
    dtype, blocks = microkernel.compute_dtype, tuning.blocking(jit.target(), microkernel)
    lanes = jit.lanes_of(dtype)
    out = jit.scratch(
        dtype, blocks.records, blocks.nr // lanes, microkernel.unpacked_vectors, lanes
    )
    for number, found in _read(microkernel, weight, first, block):
        for vector, each in enumerate(found):
            microkernel.unpacked(out.at(number, vector)).fill(each)
    return out


def carry(stretch: jit.Stretch, sums: Array, count: Value, channels: Value) -> None:
    """Carries the sums of `count` tokens at the end of a stretch, as `Stretch.carry` does."""
    with stretch.carrying():
        banks = jit.scratch(sums.dtype, *map(int, sums.shape))
        for row in jit.loop(count):
            stretch.carry_lines(sums.at(row), banks.at(row), channels)
