"""Attention for a few rows, where reading the cache is the limit: sharing out the work.

A unit is some rows and KV heads of one sequence, and an item is a unit's block of keys.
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
from infini.backends.cpu.kernels.attention.decode_block import MOST_ROWS, SLOTS, Block
from infini.backends.cpu.kernels.attention.places import Item
from infini.backends.cpu.kernels.attention.sequence import (
    Sequence,
    Traced,
    find_sequence,
    packed_for_kernel,
)
from infini.backends.cpu.kernels.attention.softmax import BLOCK, TOTAL_DTYPE, Merge
from infini.backends.cpu.kernels.movement import copy_row
from infini.backends.cpu.microkernels import tiles
from infini.contracts.attention_problem import Attention
from infini.core import dtypes
from infini.jit import Array, Const, Index, Span, Struct, Value, Variable

_TASKS_FOR_A_THREAD = 8
_BLOCKS_AHEAD = 4
_TASKS_FOR_AN_ITEM = 4
"""Units get fewer heads if the items would otherwise be fewer than this share of the tasks."""
_MOST_SAVED_BYTES = 32 << 20
"""The runtime keeps so much scratch memory between calls. A sequence beyond it is not split."""


class _Schedule(Struct, Generic[TensorT]):
    starts: TensorT
    """[B + 1]: running totals of the items."""
    places: TensorT
    """[B]: where a split sequence's sums start in `saved`, or -1."""
    heads: TensorT
    """[B]: the KV heads of a unit."""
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
    saved = min(units * min(most_rows, MOST_ROWS), tasks * SLOTS) * blocks
    saved = min(saved, _MOST_SAVED_BYTES // (width * dtype.size)) if blocks > 1 else 0
    starts, places, widths, splits = (program.buffer(dtypes.int64, (batch + 1,)) for _ in range(4))
    schedule = _Schedule(starts, places, widths, splits, program.buffer(dtype, (saved, width)))
    height = group if group <= 4 else 3 if group % 4 and not group % 3 else 4
    moved = units * problem.key_capacity * (sizes.key + sizes.value)
    cost = units * 300 + moved * max(problem.k.dtype.size, group) / BYTES_PER_NANOSECOND
    program.run(_schedule, 1, traced, schedule, most_rows, tasks, height, cost=10 * batch)
    program.run(
        _decode,
        tasks,
        *(traced, schedule, tasks),
        cost=cost,
        flush_denormals=True,
        sizes=sizes,
        height=height,
    )
    if saved:
        owners, cost = min(heads, tasks), sequences * heads * blocks * sizes.value / 8
        arguments = traced, schedule, owners
        program.run(_merge, owners, *arguments, cost=cost, flush_denormals=True, size=sizes.value)


class _Extent:
    """The units and the blocks of a sequence that has rows."""

    def __init__(self, sequence: Sequence, heads: Index) -> None:
        self.low, self.high = sequence.visible(0)[0], sequence.visible(sequence.rows - 1)[1]
        self.first_key, self.heads = self.low & -BLOCK, jit.index(heads)
        self.blocks = jit.maximum(jit.ceil_div(self.high - self.first_key, BLOCK), 1)
        self.rows, self.kv_heads = sequence.rows, jit.index(sequence.problem.k.shape[-2])
        self.across = jit.ceil_div(self.kv_heads, heads)
        self.units = self.across * jit.ceil_div(sequence.rows, MOST_ROWS)
        self.items = self.units * self.blocks

    def item(self, number: Value) -> tuple[Item, Value]:
        """Also returns the number of its block."""
        unit, block = number // self.blocks, number % self.blocks
        kv_head, first = unit % self.across * self.heads, unit // self.across * MOST_ROWS
        heads = jit.minimum(self.kv_heads - kv_head, self.heads)
        rows, origin = jit.minimum(self.rows - first, MOST_ROWS), self.first_key + block * BLOCK
        low, high = jit.maximum(self.low - origin, 0), jit.minimum(self.high - origin, BLOCK)
        low, high = jit.select(low < high, low, 0), jit.select(low < high, high, 0)
        return Item(kv_head, heads, first, rows, origin, low, high), block

    def saved_at(self, block: Index, kv_head: Index, row: Index) -> Value:
        return (block * self.kv_heads + kv_head) * self.rows + row


@jit.kernel
def _schedule(
    task: Value,
    problem: Traced,
    schedule: _Schedule[Array],
    most_rows: Value,
    tasks: Value,
    height: Value,
) -> None:
    starts, places, splits = schedule.starts, schedule.places, schedule.splits
    batch, of_one_head, used = starts.shape[0] - 1, Variable(0), Variable(0)

    def served(number: Value) -> Iterator[Sequence]:
        sequence = Sequence(problem, number)
        with jit.when((sequence.rows > 0) & (sequence.rows <= most_rows)):
            yield sequence

    for number in jit.loop(batch):
        for sequence in served(number):
            of_one_head.value += _Extent(sequence, 1).items
    most_heads = jit.maximum(of_one_head.value * _TASKS_FOR_AN_ITEM // tasks, 1)
    starts[0] = splits[0] = 0
    for number in jit.loop(batch):
        starts[number + 1], places[number] = starts[number], -1
        for sequence in served(number):
            slots = jit.ceil_div(jit.minimum(sequence.rows, MOST_ROWS), height) * height
            widest = _Extent(sequence, jit.minimum(SLOTS // slots, most_heads))
            schedule.heads[number] = jit.ceil_div(widest.kv_heads, widest.across)
            starts[number + 1] += widest.items
    longest = jit.maximum(starts[batch] // tasks, 1)
    for number in jit.loop(batch):
        with jit.when(starts[number + 1] - starts[number] > longest):
            extent = _Extent(Sequence(problem, number), 1)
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
    extent = _Extent(sequence, schedule.heads[sequence.number])
    place = schedule.places[sequence.number]
    is_split = place >= 0
    # A unit that is not split belongs to the task in which it starts.
    whole = jit.select(is_split, 1, extent.blocks)
    low, high = (jit.ceil_div(edge, whole) * whole for edge in (low, high))
    block, totals = Block(sequence, sizes, height), _Totals(sequence, sizes.value, SLOTS)
    # The first round only locates the first item.
    for number in jit.loop(low - 1, jit.select(low < high, high, low - 1)):
        item, rank = extent.item(jit.maximum(number, low))
        block.places.move_on(item, extent.item(jit.minimum(number + 1, extent.items - 1))[0])
        with jit.when(number >= low):
            block.reduce(item)
            for slot, kv_head, row in block.rows(item):
                sums = block.sums.at(slot)
                with jit.when(is_split):
                    saved = schedule.saved.at(place + extent.saved_at(rank, kv_head, row))
                    copy_row(sums, saved, sizes.value + 2)
                with jit.otherwise():
                    with jit.when(rank.equals(0)):
                        totals.start(slot, kv_head, row)
                    totals.add(slot, sums)
                    with jit.when(rank.equals(extent.blocks - 1)):
                        totals.store(slot, kv_head, row)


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
        extent, totals = _Extent(sequence, 1), _Totals(sequence, size, 1)
        saved = schedule.saved.shifted(schedule.places[sequence.number])
        for number in jit.loop(task, extent.kv_heads * extent.rows, owners):
            kv_head, row = number // extent.rows, number % extent.rows
            totals.start(0, kv_head, row)
            for block in jit.loop(extent.blocks):
                upcoming = saved.at(extent.saved_at(block + _BLOCKS_AHEAD, kv_head, row))
                upcoming.prefetch_span(Span(0, size + 2))
                totals.add(0, saved.at(extent.saved_at(block, kv_head, row)))
            totals.store(0, kv_head, row)
