"""The run-time step that reads the sequences' lengths and splits them into units and items."""

from collections.abc import Iterator
from typing import Generic

from infini import jit
from infini.backends.cpu.drivers.generics import TensorT
from infini.backends.cpu.kernels.attention.decode_block import SLOTS, slots_for
from infini.backends.cpu.kernels.attention.places import Item
from infini.backends.cpu.kernels.attention.sequence import Sequence, Traced
from infini.backends.cpu.kernels.attention.softmax import BLOCK
from infini.jit import Array, Const, Index, Struct, Value, Variable

FEW_ROWS = 16
"""The approximate number of rows that stay together when a head's rows are split among units. Each
unit reads all of its head's keys, so rows are split only if threads would otherwise idle."""
_SLOTS_OF_SEVERAL_HEADS = 32
"""The most rows in a unit of several KV heads. Their queries, scores and sums about fill L1."""
_TASKS_FOR_AN_ITEM = 4
"""Units get fewer heads if there would otherwise be more than this many tasks per item."""


class Schedule(Struct, Generic[TensorT]):
    starts: TensorT
    """[B + 1]: running totals of the items."""
    places: TensorT
    """[B]: where a split sequence's sums start in `saved`, or -1."""
    heads: TensorT
    """[B]: the KV heads of a unit."""
    rows: TensorT
    """[B]: the rows of a unit, for each of its KV heads."""
    splits: TensorT
    """How many sequences are split, and then their numbers."""
    saved: TensorT
    """For each block, KV head and row: its sums of values, largest score and sum of weights."""


class Extent:
    """The units and the blocks of a sequence that has rows."""

    def __init__(self, sequence: Sequence, heads: Index = 1, unit_rows: Index = SLOTS) -> None:
        self.low, self.high = sequence.visible(0)[0], sequence.visible(sequence.rows - 1)[1]
        self.first_key, self.heads = self.low & -BLOCK, jit.index(heads)
        self.blocks = jit.maximum(jit.ceil_div(self.high - self.first_key, BLOCK), 1)
        self.rows, self.kv_heads = sequence.rows, jit.index(sequence.problem.k.shape[-2])
        self.across = jit.ceil_div(self.kv_heads, heads)
        self.unit_rows = jit.index(unit_rows)
        self.units = self.across * jit.ceil_div(sequence.rows, unit_rows)
        self.items = self.units * self.blocks

    @classmethod
    def of(cls, sequence: Sequence, schedule: Schedule[Array]) -> "Extent":
        return cls(sequence, schedule.heads[sequence.number], schedule.rows[sequence.number])

    def item(self, number: Value) -> tuple[Item, Value]:
        """Returns the item with this number, and the number of its block of keys."""
        unit, block = number // self.blocks, number % self.blocks
        kv_head, first = unit % self.across * self.heads, unit // self.across * self.unit_rows
        heads = jit.minimum(self.kv_heads - kv_head, self.heads)
        rows = jit.minimum(self.rows - first, self.unit_rows)
        origin = self.first_key + block * BLOCK
        low, high = jit.maximum(self.low - origin, 0), jit.minimum(self.high - origin, BLOCK)
        low, high = jit.select(low < high, low, 0), jit.select(low < high, high, 0)
        return Item(kv_head, heads, first, rows, origin, low, high), block

    def saved_at(self, block: Index, kv_head: Index, row: Index) -> Value:
        return (block * self.kv_heads + kv_head) * self.rows + row


@jit.kernel
def fill_schedule(
    task: Value,
    problem: Traced,
    schedule: Schedule[Array],
    most_rows: Value,
    tasks: Value,
    threads: Value,
    *,
    height: Const[int],
) -> None:
    starts, places, splits = schedule.starts, schedule.places, schedule.splits
    batch, (of_one_head, items, used) = starts.shape[0] - 1, (Variable(0) for _ in range(3))

    def served(number: Value) -> Iterator[Sequence]:
        sequence = Sequence(problem, number)
        with jit.when((sequence.rows > 0) & (sequence.rows <= most_rows)):
            yield sequence

    def shape_units(sequence: Sequence, most_heads: Value, pieces: Value) -> None:
        """Sets the size of the sequence's units, splitting each KV head's rows into about
        `pieces`."""
        pieces = jit.minimum(pieces, jit.ceil_div(sequence.rows, FEW_ROWS))
        rows = jit.ceil_div(sequence.rows, jit.maximum(pieces, jit.ceil_div(sequence.rows, SLOTS)))
        heads = jit.minimum(_SLOTS_OF_SEVERAL_HEADS // slots_for(rows, height), most_heads)
        widest = Extent(sequence, jit.maximum(heads, 1), rows)
        schedule.heads[sequence.number] = jit.ceil_div(widest.kv_heads, widest.across)
        schedule.rows[sequence.number] = rows

    for number in jit.loop(batch):
        for sequence in served(number):
            of_one_head.value += Extent(sequence).items
    most_heads = of_one_head.value * _TASKS_FOR_AN_ITEM // tasks
    for number in jit.loop(batch):
        for sequence in served(number):
            shape_units(sequence, most_heads, jit.ceil_div(threads, of_one_head.value))
            items.value += Extent.of(sequence, schedule).items
    longest = jit.maximum(items.value // tasks, 1)
    starts[0] = splits[0] = 0
    for number in jit.loop(batch):
        starts[number + 1], places[number] = starts[number], -1
        for sequence in served(number):
            extent = Extent.of(sequence, schedule)
            end = used.value + extent.saved_at(extent.blocks, 0, 0)
            # Saving the sums of many rows costs more than a slightly uneven load does.
            is_costly = (extent.rows > FEW_ROWS) & (items.value >= tasks)
            with jit.when(extent.blocks > jit.select(is_costly, 2 * longest, longest)):
                with jit.when(end <= schedule.saved.shape[0]):
                    places[number], used.value = used.value, end
                    splits[0] += 1
                    splits[splits[0]] = number
                with jit.otherwise():
                    # The sums do not fit, so make a unit for each thread that the work can occupy.
                    units = jit.ceil_div(extent.items * threads, items.value)
                    heads = jit.minimum(extent.kv_heads // units, most_heads)
                    shape_units(sequence, heads, jit.ceil_div(units, extent.kv_heads))
            starts[number + 1] += Extent.of(sequence, schedule).items
