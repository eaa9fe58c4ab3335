"""`argmax` and `topk`. NaN ranks as the greatest value, and the first of equal values wins.

That order is total, so a row can be split among threads in any way, and merging the best elements
of the pieces gives the same result.
"""

import functools
import math
from typing import NamedTuple

from infini import jit
from infini.backends.cpu.drivers import layout, mapping
from infini.backends.cpu.drivers.planners import implements, require_dtype
from infini.backends.cpu.drivers.program import Program
from infini.contracts.pytorch import reduced_axes
from infini.core import dtypes
from infini.core.errors import Declined
from infini.core.tensor import Tensor
from infini.jit import Array, Const, Span, Value, Variable

_NUMBERS = (*dtypes.FLOATS, *dtypes.ATEN_INTEGERS)
_SCAN_COST, _HEAP_LEVEL_COST = 0.08, 6  # Nanoseconds, for an element and for a level of the heap.
_SHORTEST_PIECE = 2048
_LONGEST_LINE = 2**31 - 256  # Positions are int32.
_FEWEST_COLUMNS = 8
_UNROLL = 4


@implements("argmax")
def argmax(program: Program, input: Tensor, dim: int | None, out: Tensor) -> None:
    require_dtype(input, _NUMBERS)
    input, out = layout.for_reduction(input, reduced_axes(input, dim), out)
    if input.rank > out.rank + 1:  # One index cannot step through these axes.
        input, out = layout.for_reduction(mapping.staged(program, input), range(1, input.rank), out)
    _require_short(input)
    columns = out.shape[-1]
    if columns >= _FEWEST_COLUMNS and layout.is_across(input, -2):
        width, cost = 2 * program.target.vector_bytes // 4, input.size * 2 * _SCAN_COST
        tasks, batches = layout.batches(out.size // columns * jit.ceil_div(columns, width), cost)
        tensors = layout.merge_axes([input.transpose(-1, -2), out], out.rank - 1)
        program.run(_argmax_of_columns, tasks, *tensors, batches, cost=cost, width=width)
    else:
        _plan_rows(program, input, None, out.unsqueeze(-1), largest=True)


@implements("topk")
def topk(
    program: Program, input: Tensor, dim: int, largest: bool, values: Tensor, indices: Tensor
) -> None:
    require_dtype(input, _NUMBERS)
    tensors = [x.transpose(dim, -1) if x.rank else x.unsqueeze(0) for x in (input, values, indices)]
    input, values, indices = layout.as_rows(*tensors)
    _require_short(input)
    _plan_rows(program, input, values, indices, largest)


def _require_short(input: Tensor) -> None:
    if input.shape[-1] > _LONGEST_LINE:
        raise Declined(f"`input` has {input.shape[-1]} elements to choose from")


def _plan_rows(
    program: Program, input: Tensor, values: Tensor | None, indices: Tensor, largest: bool
) -> None:
    *others, width = input.shape
    rows, k = math.prod(others), indices.shape[-1]
    heap = None if k == 1 and largest else program.thread_buffer(dtypes.int64, (2, k + 1))

    def choose(
        input: Tensor, origins: Tensor | None, values: Tensor | None, indices: Tensor, pieces: int
    ) -> None:
        # In a random order, the n-th element enters the heap with a chance of k / n.
        entries = pieces * k * (2 + math.log(input.shape[-1] / (pieces * k)))
        cost = input.size * _SCAN_COST + rows * entries * k.bit_length() * _HEAP_LEVEL_COST
        tasks, batches = layout.batches(rows * pieces, cost)
        arguments = input, origins, values, indices, heap, k, pieces, batches
        program.run(_choose_in_rows, tasks, *arguments, cost=cost, largest=largest)

    # One thread merges a row's pieces, so their best may not outnumber the elements of a piece.
    most = min(width // _SHORTEST_PIECE, math.isqrt(width // k) // 4 if heap else width)
    pieces = min(most, jit.ceil_div(program.threads, rows)) if most > 1 else 1
    if pieces == 1:
        return choose(input, None, values, indices, 1)
    best, origins = (program.buffer(x.dtype, (*others, pieces * k)) for x in (input, indices))
    choose(input, None, best, origins, pieces)
    return choose(best, origins, values, indices, 1)


@jit.kernel
def _choose_in_rows(
    task: Value,
    input: Array,
    origins: Array | None,
    values: Array | None,
    indices: Array,
    heap: Array | None,
    k: Value,
    pieces: Value,
    batches: layout.Batches[Value],
    *,
    largest: Const[bool],
) -> None:
    """Writes the `k` best of each piece, side by side. `origins` has the indices of `input`."""

    def write(row: Value, place: Value, position: Value) -> None:
        indices.row(row)[place] = position if origins is None else origins.row(row)[position]
        if values is not None:
            values.row(row)[place] = input.row(row)[position]

    for number in batches.of(task):
        row, piece = number // pieces, number % pieces
        start, stop = (n * input.shape[-1] // pieces for n in (piece, piece + 1))
        line = input.row(row).shifted(start)
        if heap is None:
            write(row, piece, start + _first_greatest(line, stop - start))
        else:
            kept = _Heap(heap.at(0), heap.at(1))
            _keep_best(line, stop - start, k, kept, largest)
            for done in jit.loop(k):
                last = k - 1 - done
                write(row, piece * k + last, start + kept.positions[0])
                kept.sift_down(jit.index(0), kept.entry(last), last)


class _Leaders:
    """In each lane, the greatest value so far and the position that came with it."""

    def __init__(self, first: Value) -> None:
        self.values = Variable(first)
        self.positions = Variable(jit.constant(0, dtypes.int32, first.lanes))

    def meet(self, values: Value, positions: Value) -> None:
        """Updates the lanes in which `values` is greater. Positions must rise from call to call."""
        best = self.values.value
        wins = ~(values <= best) & best.equals(best)
        self.values.value = jit.select(wins, values, best)
        self.positions.value = jit.select(wins, positions, self.positions.value)


def _first_greatest(line: Array, count: Value) -> Value:
    """Returns the position of the first greatest element. Every lane starts with the line's first
    element, which also fills the lanes beyond the end."""
    first, lanes = line[0], jit.lanes_of(dtypes.float32)
    unroll = _UNROLL if line.has_unit_stride and first.dtype.size <= 4 else 1
    wide, narrow = (_Leaders(first.broadcast(lanes * n)) for n in (unroll, 1))
    for span in jit.spans(count, lanes, unroll):
        leaders = narrow if span.lanes == lanes else wide
        leaders.meet(jit.select(span.mask(), line[span], first), span.positions())

    best = Variable(_key(narrow.values.value))
    where = Variable(narrow.positions.value)
    with jit.when(count >= lanes * unroll):
        parts = (jit.split(x, lanes) for x in (_key(wide.values.value), wide.positions.value))
        for key, position in zip(*parts, strict=True):
            wins = (key > best.value) | (key.equals(best.value) & (position < where.value))
            best.value = jit.select(wins, key, best.value)
            where.value = jit.select(wins, position, where.value)
    is_greatest = best.value.equals(jit.reduce_max(best.value))
    return jit.index(jit.reduce_min(jit.select(is_greatest, where.value, _LONGEST_LINE)))


@jit.kernel
def _argmax_of_columns(
    task: Value, input: Array, out: Array, batches: layout.Batches[Value], *, width: Const[int]
) -> None:
    """Computes the argmax of each column of `input`, whose shape is `[..., length, columns]`."""
    length, columns = input.shape[-2:]
    blocks = jit.ceil_div(columns, width)
    for number in batches.of(task):
        matrix, first = input.row(number // blocks, 2), number % blocks * width
        for span in jit.spans(jit.minimum(width, columns - first), width):
            span = span.moved(first)
            leaders = _Leaders(matrix[0, span])
            for row in jit.loop(1, length):
                leaders.meet(matrix[row, span], row.to(dtypes.int32))
            out.row(number // blocks)[span] = leaders.positions.value


def _key(value: Value) -> Value:
    """Returns a signed integer in the value's order. The two zeros have one key, as do all NaNs."""
    signed = dtypes.SIGNED_OF_BITS[value.dtype.bits]
    sign = 1 << signed.bits - 1
    if not value.dtype.is_float:
        return value if value.dtype.is_signed else value.view(signed) ^ sign
    magnitude = abs(value).view(signed)
    return jit.select(value.is_nan(), sign - 1, jit.select(value < 0, -magnitude, magnitude))


_Entry = tuple[Value, Value]
"""A key and a position."""


def _is_worse(first: _Entry, second: _Entry) -> Value:
    return (first[0] < second[0]) | (first[0].equals(second[0]) & (first[1] > second[1]))


class _Heap(NamedTuple):
    """A binary heap with the worst entry at its root. The arrays have one spare place."""

    keys: Array
    positions: Array

    def entry(self, node: Value) -> _Entry:
        return self.keys[node], self.positions[node]

    def put(self, node: Value, entry: _Entry) -> None:
        self.keys[node], self.positions[node] = entry

    def sift_down(self, node: Value, entry: _Entry, size: Value) -> None:
        """Puts `entry` in the place of `node`, and moves it down until the order holds."""
        hole, child = Variable(node), Variable(2 * node + 1)
        for _ in jit.loop_while(lambda: child.value < size):
            left = child.value
            is_right = (left + 1 < size) & _is_worse(self.entry(left + 1), self.entry(left))
            worse = left + jit.index(is_right)
            child.value = size
            with jit.when(_is_worse(self.entry(worse), entry)):
                self.put(hole.value, self.entry(worse))
                hole.value, child.value = worse, 2 * worse + 1
        self.put(hole.value, entry)


def _keep_best(line: Array, count: Value, k: Value, heap: _Heap, largest: bool) -> None:
    """Fills the heap with the `k` best. Most vectors have nothing that beats its root."""

    def entry(position: Value) -> _Entry:
        key = jit.index(_key(line[position]))
        return key if largest else ~key, position

    for done in jit.loop(k):
        node = k - 1 - done
        heap.sift_down(node, entry(node), k)
    bar, rest = Variable(line[heap.positions[0]]), line.shifted(k)
    lanes = jit.lanes_of(dtypes.float32)
    for span in jit.spans(count - k, lanes, _UNROLL if line.has_unit_stride else 1):
        pending = Variable(_contenders(rest, span, bar.value, largest))
        for _ in jit.loop_while(functools.partial(_is_set, pending)):
            contender = entry(k + span.start + jit.trailing_zeros(pending.value))
            pending.value &= pending.value - 1
            with jit.when(contender[0] > heap.keys[0]):
                heap.sift_down(jit.index(0), contender, k)
                bar.value = line[heap.positions[0]]
                pending.value &= _contenders(rest, span, bar.value, largest)


def _contenders(line: Array, span: Span, bar: Value, largest: bool) -> Value:
    """Returns a bit for each element that beats `bar`, and for any that NaN leaves in doubt."""
    values = line[span]
    return jit.bits_of(~(values <= bar if largest else values >= bar) & span.mask())


def _is_set(bits: Variable) -> Value:
    return bits.value.differs(0)
