"""Attention for a few rows, where reading the cache is the limit: sharing out the work.

A unit is up to `MOST_ROWS` rows of one sequence and KV head, and an item is a unit's block of keys.
A first step counts the items, as lengths live in tensors, and each task takes an equal run of them.
A task adds up the blocks of a short unit itself. Those of a long one go to several tasks, which
save each block's sums for a last step to add.
"""

from collections.abc import Iterator
from typing import Generic

from infini import jit
from infini.backends.cpu.drivers.generics import TensorT
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.backends.cpu.kernels.attention import softmax
from infini.backends.cpu.kernels.attention.cache import HeadSizes
from infini.backends.cpu.kernels.attention.decode_block import MOST_ROWS, Block, Item
from infini.backends.cpu.kernels.attention.sequence import (
    Sequence,
    Traced,
    find_sequence,
    packed_for_kernel,
)
from infini.backends.cpu.kernels.attention.softmax import BLOCK, TOTAL_DTYPE, Merge
from infini.backends.cpu.microkernels import tiles
from infini.contracts.attention_problem import Attention
from infini.core import dtypes
from infini.jit import Array, Const, Index, Span, Struct, Value, Variable

_TASKS_FOR_A_THREAD = 8
_BLOCKS_AHEAD = 4
_MOST_SAVED_BYTES = 32 << 20
"""The runtime keeps so much scratch memory between calls. A sequence beyond it is not split."""


class _Schedule(Struct, Generic[TensorT]):
    starts: TensorT
    """[B + 1]: running totals of the items."""
    places: TensorT
    """[B]: where a split sequence's sums start in `saved`, or -1."""
    splits: TensorT
    """How many sequences are split, and then their numbers."""
    saved: TensorT
    """For each block, KV head and row: its sums of values, largest score and sum of weights."""


def plan(program: Program, problem: Attention, most_rows: int) -> None:
    """Serves the sequences with at most `most_rows` rows for each KV head."""
    (length, heads, _), kv_heads, batch = problem.q.shape[-3:], problem.k.shape[-2], problem.batch
    sizes, group, traced = HeadSizes.of(problem), heads // kv_heads, packed_for_kernel(problem)
    sequences = batch if problem.query_begin is None else min(batch, length)
    units = sequences * kv_heads * jit.ceil_div(most_rows, MOST_ROWS)
    blocks = max(jit.ceil_div(problem.key_capacity, BLOCK), 1)
    tasks = min(units * blocks, _TASKS_FOR_A_THREAD * program.threads)
    dtype, width = dtypes.working_float(problem.q.dtype), jit.ceil_div(sizes.value + 2, 16) * 16
    saved = min(units, 2 * tasks) * blocks * min(most_rows, MOST_ROWS)
    saved = min(saved, _MOST_SAVED_BYTES // (width * dtype.size)) if blocks > 1 else 0
    starts, places, splits = (program.buffer(dtypes.int64, (batch + 1,)) for _ in range(3))
    schedule = _Schedule(starts, places, splits, program.buffer(dtype, (saved, width)))
    moved = units * problem.key_capacity * (sizes.key + sizes.value)
    cost = units * 300 + moved * max(problem.k.dtype.size, group) / BYTES_PER_NANOSECOND
    program.run(_schedule, 1, traced, schedule, most_rows, tasks, cost=10 * batch)
    program.run(
        _decode,
        tasks,
        *(traced, schedule, tasks),
        cost=cost,
        flush_denormals=True,
        sizes=sizes,
        height=group if group <= 4 else 3 if group % 4 and not group % 3 else 4,
    )
    if saved:
        owners, cost = min(heads, tasks), sequences * heads * blocks * sizes.value / 8
        arguments = traced, schedule, owners
        program.run(_merge, owners, *arguments, cost=cost, flush_denormals=True, size=sizes.value)


class _Extent:
    """The units and the blocks of a sequence that has rows."""

    def __init__(self, sequence: Sequence) -> None:
        self.low, self.high = sequence.visible(0)[0], sequence.visible(sequence.rows - 1)[1]
        self.first_key = self.low & -BLOCK
        self.blocks = jit.maximum(jit.ceil_div(self.high - self.first_key, BLOCK), 1)
        self.rows, self.kv_heads = sequence.rows, jit.index(sequence.problem.k.shape[-2])
        self.units = self.kv_heads * jit.ceil_div(sequence.rows, MOST_ROWS)

    def item(self, number: Value, is_split: Value) -> tuple[Item, Value]:
        """Also returns the number of its block. A split sequence goes block by block, since a
        token's heads are often neighbours in memory."""
        inner = jit.select(is_split, self.units, self.blocks)
        slow, quick = number // inner, number % inner
        unit, block = jit.select(is_split, quick, slow), jit.select(is_split, slow, quick)
        first, origin = unit // self.kv_heads * MOST_ROWS, self.first_key + block * BLOCK
        low, high = jit.maximum(self.low - origin, 0), jit.minimum(self.high - origin, BLOCK)
        rows = jit.minimum(self.rows - first, MOST_ROWS)
        has_keys = low < high
        low, high = jit.select(has_keys, low, 0), jit.select(has_keys, high, 0)
        return Item(unit % self.kv_heads, first, rows, origin, low, high), block

    def saved_at(self, block: Index, kv_head: Index, row: Index) -> Value:
        return (block * self.kv_heads + kv_head) * self.rows + row


@jit.kernel
def _schedule(
    task: Value, problem: Traced, schedule: _Schedule[Array], most_rows: Value, tasks: Value
) -> None:
    starts, places, splits = schedule.starts, schedule.places, schedule.splits
    batch, used = starts.shape[0] - 1, Variable(0)
    starts[0] = splits[0] = 0
    for number in jit.loop(batch):
        sequence, items = Sequence(problem, number), Variable(0)
        with jit.when((sequence.rows > 0) & (sequence.rows <= most_rows)):
            extent = _Extent(sequence)
            items.value = extent.units * extent.blocks
        starts[number + 1], places[number] = starts[number] + items.value, -1
    longest = jit.maximum(starts[batch] // (2 * tasks), 1)
    for number in jit.loop(batch):
        with jit.when(starts[number + 1] - starts[number] > longest):
            extent = _Extent(Sequence(problem, number))
            end = used.value + extent.saved_at(extent.blocks, 0, 0)
            with jit.when((extent.blocks > longest) & (end <= schedule.saved.shape[0])):
                places[number], used.value = used.value, end
                splits[0] += 1
                splits[splits[0]] = number


@jit.kernel
def _decode(
    task: Value,
    problem: Traced,
    schedule: _Schedule[Array],
    tasks: Value,
    *,
    sizes: Const[HeadSizes],
    height: Const[int],
) -> None:
    starts = schedule.starts
    batch = starts.shape[0] - 1
    begin, end = (starts[batch] * (task + n) // tasks for n in range(2))
    number = Variable(find_sequence(starts, begin))
    for _ in jit.loop_while(lambda: (begin < end) & (starts[number.value] < end)):
        first, count = starts[number.value], starts[number.value + 1] - starts[number.value]
        with jit.when(count > 0):
            low, high = jit.maximum(begin - first, 0), jit.minimum(end - first, count)
            _run_items(Sequence(problem, number.value), schedule, low, high, sizes, height)
        number.value += 1


def _run_items(
    sequence: Sequence,
    schedule: _Schedule[Array],
    low: Value,
    high: Value,
    sizes: HeadSizes,
    height: int,
) -> None:
    extent, place = _Extent(sequence), schedule.places[sequence.number]
    is_split, last = place >= 0, extent.units * extent.blocks - 1
    # A unit that is not split belongs to the task in which it starts.
    whole = jit.select(is_split, 1, extent.blocks)
    low, high = (jit.ceil_div(edge, whole) * whole for edge in (low, high))
    block, totals = Block(sequence, sizes, height), _Totals(sequence, sizes.value, MOST_ROWS)
    # Each round locates the next item, whose keys the present one prefetches.
    for number in jit.loop(low - 1, jit.select(low < high, high, low - 1)):
        block.locate(extent.item(jit.minimum(number + 1, last), is_split)[0], number + 1)
        with jit.when(number >= low):
            item, rank = extent.item(number, is_split)
            block.reduce(item, number)
            for row in jit.loop(item.rows):
                sums = block.sums.at(row)
                with jit.when(is_split):
                    at = place + extent.saved_at(rank, item.kv_head, item.first + row)
                    for span in totals.spans():
                        schedule.saved[at, span] = sums[span]
                    for extra in range(sizes.value, sizes.value + 2):
                        schedule.saved[at, extra] = sums[extra]
                with jit.otherwise():
                    with jit.when(rank.equals(0)):
                        totals.start(row, item.kv_head, item.first + row)
                    totals.add(row, sums)
                    with jit.when(rank.equals(extent.blocks - 1)):
                        totals.store(row, item.kv_head, item.first + row)


class _Totals:
    """The sums of some rows over the blocks so far."""

    def __init__(self, sequence: Sequence, size: int, rows: int) -> None:
        self.sequence, self.size, dtype = sequence, size, sequence.compute_dtype
        self.lanes, self.points = jit.lanes_of(dtype), jit.scratch(dtype, rows)
        self.results = jit.scratch(TOTAL_DTYPE, rows, tiles.padded(size, dtype))
        self.row_sum = jit.scratch(TOTAL_DTYPE, rows)

    def spans(self) -> Iterator[Span]:
        return (Span(start, self.lanes) for start in jit.loop(0, self.size, self.lanes))

    def start(self, place: Index, kv_head: Value, row: Value) -> None:
        self.points[place], self.row_sum[place] = self.sequence.start(kv_head, row)
        for span in self.spans():
            self.results[place, span] = 0.0

    def add(self, place: Index, sums: Array) -> None:
        merge = Merge.of(self.points[place], sums[self.size])
        self.points[place] = merge.point
        self.row_sum[place] = merge.added(self.row_sum[place], sums[self.size + 1])
        for span in self.spans():
            self.results[place, span] = merge.added(self.results[place, span], sums[span])

    def store(self, place: Index, kv_head: Value, row: Value) -> None:
        sequence, row_sum = self.sequence, self.row_sum[place]
        out = sequence.line(sequence.problem.out, kv_head, row)
        factor = softmax.normaliser(row_sum, sequence.compute_dtype)
        for span in jit.spans(self.size, self.lanes):
            out[span] = softmax.normalised(
                self.results[place, Span(span.start, span.lanes)], factor
            )
        sequence.store_lse(kv_head, row, self.points[place], row_sum)


@jit.kernel
def _merge(
    task: Value, problem: Traced, schedule: _Schedule[Array], owners: Value, *, size: Const[int]
) -> None:
    for split in jit.loop(schedule.splits[0]):
        sequence = Sequence(problem, schedule.splits[split + 1])
        extent, totals = _Extent(sequence), _Totals(sequence, size, 1)
        saved = schedule.saved.shifted(schedule.places[sequence.number])
        for number in jit.loop(task, extent.kv_heads * extent.rows, owners):
            kv_head, row = number // extent.rows, number % extent.rows
            totals.start(0, kv_head, row)
            for block in jit.loop(extent.blocks):
                upcoming = saved.at(extent.saved_at(block + _BLOCKS_AHEAD, kv_head, row))
                upcoming.prefetch_span(Span(0, size + 2))
                totals.add(0, saved.at(extent.saved_at(block, kv_head, row)))
            totals.store(0, kv_head, row)
