"""Sums and means over any axes. The input is read once, along its densest axis.

A pass adds up one axis, in pieces whose size depends on the layout alone. While there is more than
one piece, their sums go to scratch memory for the next pass. So no chain of additions is long.
"""

import functools
import math
import operator
from typing import NamedTuple

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.mapping import all_bfloat16, identity, map_elements, register_type
from infini.backends.cpu.drivers.planners import implements, require_dtype
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.contracts.pytorch import reduced_axes
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.tensor import Shape, Tensor, constant
from infini.jit import Array, Const, Span, Value

_READ_BYTES_PER_NANOSECOND = 2 * BYTES_PER_NANOSECOND  # A sum writes almost nothing.
_ROW_PIECE = 2048
_COLUMN_PIECE = 64
# Reading this many rows at once keeps memory busy, and they share one load and store of the totals.
_ROWS_AT_ONCE = 8
_FEWEST_COLUMNS, _MOST_COLUMNS = 64, 4096
"""The limits on the columns in one task, whose totals should stay in L1."""


@implements("sum")
def sum_(program: Program, input: Tensor, dim: Shape | None, out: Tensor) -> None:
    require_dtype(input, dtypes.REALS)
    require_dtype(out, dtypes.FLOATS + dtypes.ATEN_INTEGERS * (not input.dtype.is_float))
    _plan(program, input, reduced_axes(input, dim), out, is_mean=False)


@implements("mean")
def mean(
    program: Program, input: Tensor, dim: Shape | None, dtype: DType | None, out: Tensor
) -> None:
    require_dtype(input, dtypes.REALS if dtype else dtypes.FLOATS)
    require_dtype(out, dtypes.FLOATS)
    _plan(program, input, reduced_axes(input, dim), out, is_mean=True)


class _Arithmetic(NamedTuple):
    total: DType
    rounding: DType | None = None
    """The dtype that each term is rounded to before it is added, if any."""
    is_bool: bool = False
    """Whether any byte but 0 counts as 1."""

    def term(self, value: Value) -> Value:
        value = jit.minimum(value, 1) if self.is_bool else value
        value = value.to(self.total)
        return jit.rounded(value, self.rounding) if self.rounding else value


def _plan(program: Program, input: Tensor, axes: list[int], out: Tensor, is_mean: bool) -> None:
    count = math.prod(input.shape[axis] for axis in axes)
    if not count:
        nothing = constant(math.nan if is_mean else 0)
        return map_elements(program, identity, out, nothing)
    # torch rounds the terms of a sum to 16 bits, but not those of a mean.
    is_rounded = out.dtype in dtypes.HALVES and input.dtype is not out.dtype and not is_mean
    total = register_type(out.dtype) if out.dtype.is_float else dtypes.int64
    arithmetic = _Arithmetic(total, out.dtype if is_rounded else None, input.dtype is dtypes.bool_)

    axes = sorted(axes, key=lambda axis: -abs(input.strides[axis]))
    input, out = layout.for_reduction(input, axes, out)
    while True:
        length = input.shape[-1]
        by_columns = layout.is_across(input, out.rank - 1)
        size = _COLUMN_PIECE if by_columns else _ROW_PIECE
        if length <= 2 * size:
            size = length
        pieces = jit.ceil_div(length, size)
        # The passes want the last kept axis and the summed one at the end.
        order = [*range(out.rank, input.rank - 1), *range(out.rank), input.rank - 1]
        input = input.permute(*order)
        if pieces == 1 and input.rank == out.rank + 1:
            divisor = float(count) if is_mean else None
            sums = out.unsqueeze(-1)
            return _add_up(program, input, sums, size, divisor, by_columns, arithmetic)
        *others, columns, _ = input.shape
        if by_columns:
            sums = program.buffer(total, (*others, pieces, columns)).transpose(-1, -2)
        else:
            sums = program.buffer(total, (*others, columns, pieces))
        _add_up(program, input, sums, size, None, by_columns, arithmetic)
        unsummed = [*range(sums.rank - 1 - out.rank), sums.rank - 1]
        (input, out), arithmetic = layout.for_reduction(sums, unsummed, out), _Arithmetic(total)


def _add_up(
    program: Program,
    input: Tensor,
    sums: Tensor,
    size: int,
    divisor: float | None,
    by_columns: bool,
    arithmetic: _Arithmetic,
) -> None:
    """Adds up the last axis in pieces of `size`, with a place on that axis of `sums` for each."""
    cost = input.size * max(input.dtype.size, 2) / _READ_BYTES_PER_NANOSECOND + sums.size / 4
    run = functools.partial(program.run, cost=cost, arithmetic=arithmetic)
    if not by_columns:
        tasks, batches = layout.batches(sums.size, cost)
        return run(_sum_rows, tasks, *layout.as_rows(input, sums), size, divisor, batches)
    columns = sums.shape[-2]
    lines = sums.size // columns
    wanted = jit.ceil_div(columns, jit.ceil_div(2 * program.threads, lines))
    width = min(jit.ceil_div(wanted, _FEWEST_COLUMNS) * _FEWEST_COLUMNS, _MOST_COLUMNS)
    tasks, batches = layout.batches(lines * jit.ceil_div(columns, width), cost)
    tensors = layout.merge_axes([x.transpose(-1, -2) for x in (input, sums)], input.rank - 2)
    return run(_sum_columns, tasks, *tensors, size, width, divisor, batches)


def _divided(total: Value, divisor: Value | None) -> Value:
    return total if divisor is None else total / divisor.to(total.dtype)


@jit.kernel
def _sum_rows(
    task: Value,
    input: Array,
    sums: Array,
    size: Value,
    divisor: Value | None,
    batches: layout.Batches[Value],
    *,
    arithmetic: Const[_Arithmetic],
) -> None:
    pieces, unroll = sums.shape[-1], 4 if input.has_unit_stride else 1
    for number in batches.of(task):
        row, piece = number // pieces, number % pieces
        terms, total = input.row(row).shifted(piece * size), jit.Sum(arithmetic.total)
        count = jit.minimum(size, input.shape[-1] - piece * size)
        for span in jit.spans(count, total.lanes, unroll, all_bfloat16(input)):
            total.add(arithmetic.term(terms[span]))
        sums.row(row)[piece] = _divided(total.total(), divisor)


@jit.kernel
def _sum_columns(
    task: Value,
    input: Array,
    sums: Array,
    size: Value,
    width: Value,
    divisor: Value | None,
    batches: layout.Batches[Value],
    *,
    arithmetic: Const[_Arithmetic],
) -> None:
    """Sums each piece of each column. `input` has the shape `[..., length, columns]`, and `sums`
    has `[..., pieces, columns]`."""
    (length, columns), pieces = input.shape[-2:], sums.shape[-2]
    blocks, lanes = jit.ceil_div(columns, width), jit.lanes_of(arithmetic.total)
    totals, paired = jit.scratch(arithmetic.total, _MOST_COLUMNS), all_bfloat16(input)
    for number in batches.of(task):
        line, first = number // blocks, number % blocks * width
        matrix, piece = line // pieces, line % pieces
        terms = input.row(matrix, 2).shifted(piece * size, first)
        rows, count = jit.minimum(size, length - piece * size), jit.minimum(width, columns - first)
        for column in jit.loop(0, count, lanes):
            totals[Span(column, lanes)] = jit.constant(0, arithmetic.total)
        grouped = rows & -_ROWS_AT_ONCE
        for start, stop, group in ((0, grouped, _ROWS_AT_ONCE), (grouped, rows, 1)):
            for row in jit.loop(start, stop, group):
                for span in jit.spans(count, lanes, 1 + paired, paired):
                    values = [arithmetic.term(terms[row + n, span]) for n in range(group)]
                    totals[Span(span.start, span.lanes)] += functools.reduce(operator.add, values)
        results = sums.row(matrix, 2).at(piece).shifted(first)
        for span in jit.spans(count, lanes, 1 + paired, paired):
            results[span] = _divided(totals[Span(span.start, span.lanes)], divisor)
