"""Softmax and log-softmax along any axis. Memory is read once, and later passes use the cache.

A long row is split into pieces whose size depends only on the row's width. Each piece's weights,
`exp(x - max)`, use that piece's own maximum. So the result is bit-identical whether one thread
computes a row or many share it.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.mapping import all_bfloat16
from infini.backends.cpu.drivers.planners import implements, require_dtype
from infini.backends.cpu.drivers.program import Program
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.tensor import Number, Tensor
from infini.jit import Array, Const, Span, Value, Variable

_EFFORT = 0.5  # This is the cost of one element, in nanoseconds.
_WIDEST = 64  # Scratch rows are padded to this many lanes, the size of the widest span.
_SHORTEST_PIECE = 4096  # The weights of a piece of this size stay in L1.
_MOST_PIECES = 256
# A buffer keeps at most this many weights. Beyond that, weights are computed twice.
_MOST_KEPT = 1 << 20
# With fewer columns, gathering along the softmax axis wastes less time than idle lanes do.
_FEWEST_COLUMNS = 8
_LONGEST_COLUMN = 1 << 14
_BLOCK_WEIGHTS = 1 << 14
_STRETCH = 64  # A much longer sequential float32 sum would lose its small terms.


@implements("softmax", in_place=["input"])
def softmax(program: Program, input: Tensor, dim: int, out: Tensor) -> None:
    if not input.rank:
        input, out = input.unsqueeze(0), out.unsqueeze(0)
    _plan(program, Operands(input, out), dim % input.rank)


@implements("log_softmax", in_place=["input"])
def log_softmax(program: Program, input: Tensor, dim: int, out: Tensor) -> None:
    require_dtype(input, dtypes.REALS)
    require_dtype(out, dtypes.FLOATS)
    if not input.rank:
        input, out = input.unsqueeze(0), out.unsqueeze(0)
    _plan(program, Operands(input, out, is_log=True), dim % input.rank)


@implements("scaled_softmax", in_place=["input"])
def scaled_softmax(program: Program, input: Tensor, scale: Number, out: Tensor) -> None:
    _plan(program, Operands(input, out, scale), input.rank - 1)


@implements("causal_softmax", in_place=["input"])
def causal_softmax(program: Program, input: Tensor, out: Tensor) -> None:
    _plan_rows(program, Operands(input, out), queries=input.shape[-2])


class Operands(NamedTuple):
    input: Tensor
    out: Tensor
    scale: Number | None = None
    is_log: bool = False


def _plan(program: Program, operands: Operands, axis: int) -> None:
    """Plans a softmax, vectorised along the axis on which the output has the smallest stride."""
    input, out, scale, is_log = operands
    others = sorted(set(range(input.rank)) - {axis}, key=lambda n: -abs(out.strides[n]))
    input, out = layout.as_rows(input.permute(*others, axis), out.permute(*others, axis))
    columns, length = input.shape[-2:]
    is_closer = abs(out.strides[-2]) < abs(out.strides[-1])
    is_across = is_closer and columns >= min(length, _FEWEST_COLUMNS)
    # The row and column kernels round differently, so the choice must not depend on the batch size.
    if is_log:
        is_across = axis < len(others)
    if is_across and length <= _LONGEST_COLUMN:
        input, out = layout.merge_axes([x.transpose(-1, -2) for x in (input, out)], input.rank - 2)
        _plan_columns(program, Operands(input, out, scale, is_log))
    else:
        _plan_rows(program, Operands(input, out, scale, is_log), queries=None)


def _padded(count: int) -> int:
    return jit.ceil_div(count, _WIDEST) * _WIDEST


def _plan_rows(program: Program, operands: Operands, queries: int | None) -> None:
    input, out = layout.as_rows(operands.input, operands.out)
    compute_dtype, width = dtypes.working_float(out.dtype), out.shape[-1]
    rows, cost = out.size // width, out.size * _EFFORT
    size = _padded(min(width, max(_SHORTEST_PIECE, jit.ceil_div(width, _MOST_PIECES))))
    pieces = jit.ceil_div(width, size)
    common = (input, out, operands.scale, operands.is_log, queries, size, pieces)
    run = functools.partial(program.run, flush_denormals=True)

    def one_for_all(count: int) -> Tensor:
        """Returns a buffer with a stride of 0, so all pieces of a thread share one row."""
        return program.thread_buffer(compute_dtype, (1, size)).broadcast_to((count, size))

    if pieces == 1 or (rows >= 4 * program.threads and width <= _MOST_KEPT):
        tasks, batches = layout.batches(rows, cost)
        if operands.is_log:
            weights = one_for_all(pieces)
        else:
            weights = program.thread_buffer(compute_dtype, (pieces, size))
        summary = program.thread_buffer(compute_dtype, (2, _MOST_PIECES))
        run(_whole_rows, tasks, common, weights, summary, batches, cost=cost)
        return
    is_kept = out.size <= _MOST_KEPT and not operands.is_log
    if is_kept:
        weights = program.buffer(compute_dtype, (rows * pieces, size))
    else:
        weights = one_for_all(rows * pieces)
    summaries = program.buffer(compute_dtype, (rows, 2, pieces))
    run(_weigh_pieces, rows * pieces, common, weights, summaries, cost=cost)
    run(_write_pieces, rows * pieces, common, weights, summaries, cost=cost, is_kept=is_kept)


class _Line:
    """Moves a run of elements from the input to scratch memory, and from there to the output."""

    def __init__(self, input: Array, out: Array, scale: Value | None, count: Value) -> None:
        self.input, self.out, self.scale, self.count = input, out, scale, count
        self.compute_dtype = dtypes.working_float(out.dtype)
        self.lanes = jit.lanes_of(self.compute_dtype)

    def spans(self) -> Iterator[tuple[Span, Span]]:
        """Yields each span of the tensors, with the matching span of scratch memory. The scratch
        span is never masked or paired, so it keeps the lanes in the order in which they were
        loaded."""
        unroll = 2 if self.input.has_unit_stride and self.out.has_unit_stride else 1
        for span in jit.spans(self.count, self.lanes, unroll, all_bfloat16(self.input, self.out)):
            yield span, Span(span.start, span.lanes)

    def read(self, span: Span) -> Value:
        values = self.input[span]
        if self.input.dtype is not self.out.dtype:
            values = jit.rounded(values.to(self.compute_dtype), self.out.dtype)
        if self.scale is not None:
            values *= self.scale.to(self.compute_dtype)
        return values if span.length is None else jit.select(span.mask(), values, -math.inf)

    def weight(self, value: Value, row_max: Value) -> Value:
        return jit.exp(value - row_max, self.out.dtype.size < 4, never_positive=True)


def _lowest(dtype: DType, lanes: int) -> Value:
    """Returns the initial value of a running maximum. It is finite, so that a piece with only
    `-inf` gets weights of 0 and not NaN."""
    return jit.constant(float(np.finfo(dtype.numpy).min), dtype, lanes)


class _Row:
    """One row of a softmax. `summary[0]` holds the maximum of each piece, and `summary[1]` the sum
    of each piece's weights."""

    def __init__(self, common: "_Common", number: Value, summary: Array) -> None:
        input, out, self._scale, self.is_log, queries, self._size, self.pieces = common
        self._input, self._out, self._summary = input.row(number), out.row(number), summary
        self._upcoming = input.row(number + 1)
        self._width = self._visible = input.shape[-1]
        self._is_causal = queries is not None
        if queries is not None:
            self._visible = self._width - (queries - 1 - number % queries)

    def _line(self, piece: Value) -> _Line:
        start = piece * self._size
        count = jit.maximum(jit.minimum(self._size, self._visible - start), 0)
        return _Line(self._input.shifted(start), self._out.shifted(start), self._scale, count)

    def weigh(self, piece: Value, weights: Array) -> tuple[Value, Value]:
        line = self._line(piece)
        running = Variable(_lowest(line.compute_dtype, line.lanes))
        for span, place in line.spans():
            weights[place] = values = line.read(span)
            greatest = functools.reduce(jit.maximum, jit.split(values, line.lanes))
            running.value = jit.maximum(running.value, greatest)
        row_max, row_sum = jit.reduce_max(running.value), jit.Sum(line.compute_dtype)
        for place in jit.summed_spans([row_sum], line.count + (line.lanes - 1) & -line.lanes, 4):
            weights[place] = values = line.weight(weights[place], row_max)
            row_sum.add(values)
            # Memory would be idle in this loop, so prefetch the output and the next row's input.
            line.out.prefetch_span(place)
            self._upcoming.shifted(piece * self._size).prefetch_span(place)
        return row_max, row_sum.total()

    def summarise(self, piece: Value, weights: Array) -> None:
        self._summary[0, piece], self._summary[1, piece] = self.weigh(piece, weights)

    def normaliser(self) -> tuple[Value, Value]:
        """Returns the maximum of the whole row, and the sum of `exp(x - maximum)` over the row."""
        row_max, row_sum = Variable(self._summary[0, 0]), Variable(self._summary[1, 0])
        with jit.when(self.pieces > 1):
            for span in self._summary_spans():
                maxima = self._summary.load((0, span), fill=-math.inf)
                row_max.value = jit.maximum(row_max.value, jit.reduce_max(maxima))
            row_sum.value = 0
            for span in self._summary_spans():
                shares = self._share(span, row_max.value)
                row_sum.value += jit.reduce_sum(self._summary[1, span] * shares)
        return row_max.value, row_sum.value

    def _summary_spans(self) -> Iterator[Span]:
        lanes = jit.lanes_of(self._summary.dtype)
        return (Span(n, lanes, self.pieces - n) for n in jit.loop(0, self.pieces, lanes))

    def _share(self, pieces: Span | Value, row_max: Value) -> Value:
        maxima = self._summary.load((0, pieces), fill=-math.inf)
        return jit.exp(maxima - row_max, never_positive=True)

    def write(self, piece: Value, weights: Array, row_max: Value, row_sum: Value) -> None:
        line = self._line(piece)
        if self.is_log:
            log_sum = jit.log(row_sum)
            for span, _ in line.spans():
                line.out[span] = line.read(span) - row_max - log_sum
            return
        factor = Variable(1 / row_sum)
        with jit.when(self.pieces > 1):
            factor.value *= self._share(piece, row_max)
        for span, place in line.spans():
            line.out[span] = weights[place] * factor.value
        if self._is_causal:
            hidden = jit.minimum(self._size, self._width - piece * self._size) - line.count
            for span in jit.spans(hidden, line.lanes):
                line.out[span.moved(line.count)] = 0.0


_Common = tuple[Array, Array, Value | None, Const[bool], Value | None, Value, Value]
"""The fields of `Operands`, the causal mask's rows, and the pieces' size and number."""


@jit.kernel
def _whole_rows(
    task: Value, common: _Common, weights: Array, summary: Array, rows: layout.Batches[Value]
) -> None:
    for number in rows.of(task):
        row = _Row(common, number, summary)
        for piece in jit.loop(row.pieces):
            row.summarise(piece, weights.at(piece))
        normaliser = row.normaliser()
        for piece in jit.loop(row.pieces):
            row.write(piece, weights.at(piece), *normaliser)


def _locate(task: Value, common: _Common, summaries: Array) -> tuple[_Row, Value]:
    number, piece = task // common[-1], task % common[-1]
    return _Row(common, number, summaries.at(number)), piece


@jit.kernel
def _weigh_pieces(task: Value, common: _Common, weights: Array, summaries: Array) -> None:
    row, piece = _locate(task, common, summaries)
    row.summarise(piece, weights.at(task))


@jit.kernel
def _write_pieces(
    task: Value, common: _Common, weights: Array, summaries: Array, *, is_kept: Const[bool]
) -> None:
    row, piece = _locate(task, common, summaries)
    if not (is_kept or row.is_log):
        row.weigh(piece, weights.at(task))
    row.write(piece, weights.at(task), *row.normaliser())


def _plan_columns(program: Program, operands: Operands) -> None:
    """Plans a softmax down the columns of tensors of shape `[..., length, columns]`. Each task
    takes blocks of whole columns."""
    out = operands.out
    compute_dtype, (length, columns) = dtypes.working_float(out.dtype), out.shape[-2:]
    size = _padded(max(1, min(columns, _BLOCK_WEIGHTS // length)))
    blocks, cost = jit.ceil_div(columns, size), out.size * _EFFORT
    tasks, batches = layout.batches(out.size // (length * columns) * blocks, cost)
    # The extra row holds the factors. Padding each row by a cache line spreads a column over the
    # cache's sets.
    weights = program.thread_buffer(compute_dtype, (length + 1, size + 16))
    arguments = (*operands, size, blocks, weights, batches)
    program.run(_columns, tasks, *arguments, cost=cost, flush_denormals=True)


@jit.kernel
def _columns(
    task: Value,
    input: Array,
    out: Array,
    scale: Value | None,
    is_log: Const[bool],
    size: Value,
    blocks: Value,
    weights: Array,
    batches: layout.Batches[Value],
) -> None:
    length, columns = out.shape[-2:]
    factors = weights.at(length)
    for number in batches.of(task):
        start = number % blocks * size
        count = jit.minimum(size, columns - start)
        inputs, outs = (x.row(number // blocks, 2).shifted(0, start) for x in (input, out))
        first = _Line(inputs.at(0), outs.at(0), scale, count)
        lanes = 2 * first.lanes
        for row in jit.loop(length):
            line = _Line(inputs.at(row), outs.at(row), scale, count)
            for span, place in line.spans():
                weights[row, place] = line.read(span)

        for column in jit.loop(0, count, lanes):
            place = Span(column, lanes)
            running = Variable(_lowest(first.compute_dtype, lanes))
            for row in jit.loop(length):
                running.value = jit.maximum(running.value, weights[row, place])
            row_max, row_sum = running.value, Variable(jit.constant(0, first.compute_dtype, lanes))
            for stretch in jit.summing([row_sum], length, _STRETCH):
                for row in jit.loop(stretch.start, stretch.stop):
                    given = weights[row, place]
                    values = first.weight(given, row_max)
                    weights[row, place] = given - row_max if is_log else values
                    row_sum.value += values
            factors[place] = jit.log(row_sum.value) if is_log else 1 / row_sum.value

        for row in jit.loop(length):
            line = _Line(inputs.at(row), outs.at(row), scale, count)
            for span, place in line.spans():
                kept, factor = weights[row, place], factors[place]
                line.out[span] = kept - factor if is_log else kept * factor
