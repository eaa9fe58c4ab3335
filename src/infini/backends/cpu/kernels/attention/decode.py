"""Schedules attention for sequences with few rows, where reading the cache limits the speed.

A "unit" is a set of rows and KV heads of one sequence, and an "item" is one block of a unit's keys.
A first step counts the items, since the lengths are in tensors, and each task then takes an equal
range of items. One task sums all the blocks of a short unit. A long unit is split among several
tasks, which save each block's sums for a final step to merge.
"""

from collections.abc import Iterator

from infini import jit
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.backends.cpu.kernels.attention import softmax
from infini.backends.cpu.kernels.attention.cache import HeadSizes
from infini.backends.cpu.kernels.attention.decode_block import SLOTS, Block
from infini.backends.cpu.kernels.attention.decode_schedule import (
    FEW_ROWS,
    Extent,
    Schedule,
    fill_schedule,
)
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
from infini.jit import Array, Const, Index, Span, Value, Variable

_MOST_QUERIES = 9
"""With more queries than this, `prefill` is faster, unless there are at most `FEW_ROWS` rows."""
_TASKS_FOR_A_THREAD = 8
_BLOCKS_AHEAD = 4
_MOST_SAVED_BYTES = 32 << 20
"""The limit on the saved sums, which is how much scratch memory the runtime keeps between calls. A
sequence whose sums do not fit is not split."""


def most_rows_for(group: int) -> int:
    """Returns the most rows per KV head for which a sequence uses `decode` instead of `prefill`."""
    return max(FEW_ROWS, group, min(_MOST_QUERIES * group, SLOTS))


def plan(program: Program, problem: Attention, most_rows: int) -> None:
    """Plans attention for the sequences that have at most `most_rows` rows per KV head."""
    (length, heads, _), kv_heads, batch = problem.q.shape[-3:], problem.k.shape[-2], problem.batch
    sizes, group, traced = HeadSizes.of(problem), heads // kv_heads, packed_for_kernel(problem)
    sequences = batch if problem.query_begin is None else min(batch, length)
    units = sequences * kv_heads * jit.ceil_div(most_rows, FEW_ROWS)
    blocks = max(jit.ceil_div(problem.key_capacity, BLOCK), 1)
    tasks = min(units * blocks, _TASKS_FOR_A_THREAD * program.threads)
    dtype, width = dtypes.working_float(problem.q.dtype), jit.ceil_div(sizes.value + 2, 16) * 16
    tokens = length if problem.query_begin else batch * length
    rows = min(sequences * kv_heads * most_rows, tokens * heads)
    saved = min(rows, tasks * SLOTS) * blocks
    saved = min(saved, _MOST_SAVED_BYTES // (width * dtype.size)) if blocks > 1 else 0
    tables = [program.buffer(dtypes.int64, (batch + 1,)) for _ in range(5)]
    starts, places, unit_heads, unit_rows, splits = tables
    sums = program.buffer(dtype, (saved, width))
    schedule = Schedule(starts, places, unit_heads, unit_rows, splits, sums)
    height = group if group <= 4 else 3 if group % 4 and not group % 3 else 4
    moved = units * problem.key_capacity * (sizes.key + sizes.value)
    cost = units * 300 + moved * max(problem.k.dtype.size, group) / BYTES_PER_NANOSECOND
    limits = most_rows, tasks, program.threads
    program.run(fill_schedule, 1, traced, schedule, *limits, cost=10 * batch, height=height)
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
        owners, cost = min(heads, tasks), rows * blocks * sizes.value / 8
        arguments = traced, schedule, owners
        program.run(_merge, owners, *arguments, cost=cost, flush_denormals=True, size=sizes.value)


@jit.kernel
def _decode(
    task: Value,
    problem: Traced,
    schedule: Schedule[Array],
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
    schedule: Schedule[Array],
    low: Value,
    high: Value,
    sizes: HeadSizes,
    height: int,
) -> None:
    extent = Extent.of(sequence, schedule)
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
            with jit.when(number.equals(low) | rank.equals(0)):
                block.load_queries(item)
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
    task: Value, problem: Traced, schedule: Schedule[Array], owners: Value, *, size: Const[int]
) -> None:
    for split in jit.loop(schedule.splits[0]):
        sequence = Sequence(problem, schedule.splits[split + 1])
        extent, totals = Extent(sequence), _Totals(sequence, size, 1)
        saved = schedule.saved.shifted(schedule.places[sequence.number])
        for number in jit.loop(task, extent.kv_heads * extent.rows, owners):
            kv_head, row = number // extent.rows, number % extent.rows
            totals.start(0, kv_head, row)
            for block in jit.loop(extent.blocks):
                upcoming = saved.at(extent.saved_at(block + _BLOCKS_AHEAD, kv_head, row))
                upcoming.prefetch_span(Span(0, size + 2))
                totals.add(0, saved.at(extent.saved_at(block, kv_head, row)))
            totals.store(0, kv_head, row)
