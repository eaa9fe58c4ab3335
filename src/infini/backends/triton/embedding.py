"""Embedding lookup, with an optional limit on row norms. An id outside the table gives zeros."""

import math

import triton
import triton.language as tl

from infini.backends.triton import mapping, rows
from infini.backends.triton.language import from_bits, kernel, load, store, this_task, two_sum
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program, exactly
from infini.backends.triton.rows import Tile, locate_across
from infini.core import dtypes
from infini.core.integers import ceil_div, power_of_two
from infini.core.tensor import Number, Tensor, constant


@implements("embedding")
def embedding(
    program: Program,
    input: Tensor,
    weight: Tensor,
    max_norm: Number | None,
    norm_type: Number,
    out: Tensor,
) -> None:
    if max_norm is not None:
        _limit_norms(program, input, weight, max_norm, norm_type.pinned())
    columns = min(power_of_two(out.shape[-1]), program.limits.tile)
    rows.launch(
        program,
        _gather,
        Tile(program.limits.tile // columns, columns),
        {"out": mapping.as_bits(out), "ids": input.unsqueeze(-1)},
        across=ceil_div(out.shape[-1], columns),
        table=mapping.as_bits(weight),
        count=weight.shape[0],
    )


# fmt: off
@kernel("size1", "size2", "count", "ids", "ids_stride0", "ids_stride1", "ids_stride2")
def _gather(
    first_task, size1, size2, width, count,
    out, out_stride0, out_stride1, out_stride2, out_stride3,
    ids, ids_stride0, ids_stride1, ids_stride2,
    table, table_stride0, table_stride1,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr,
):
    i, j, row, column = locate_across(first_task, size1, size2, width, ROWS, COLUMNS, INDEX)
    ids += i * ids_stride0 + j * ids_stride1 + row * ids_stride2
    token = tl.load(ids, row < size2, other=0).to(tl.int64)
    mask = (row < size2) & (column < width)
    table += token.to(INDEX) * table_stride0 + column * table_stride1
    out += i * out_stride0 + j * out_stride1 + row * out_stride2 + column * out_stride3
    tl.store(out, tl.load(table, mask & (token >= 0) & (token < count), other=0), mask)
# fmt: on


def _limit_norms(
    program: Program, input: Tensor, table: Tensor, max_norm: Number, order: float
) -> None:
    """Rescales, in place, each looked-up row whose norm exceeds `max_norm`.

    An id may repeat, but its row must be scaled only once. So every position that holds the id
    writes itself to `owners`, and the position whose write survives scales the row.
    """
    count, width = table.shape
    ids = mapping.staged(program, input, dtypes.int64)
    owners = program.buffer(dtypes.int64, (count,))
    program.launch(_claim, ids.size, warps=1, ids=ids, owners=owners, count=count)
    program.launch(
        _scale_row,
        ids.size,
        ids=ids,
        owners=owners,
        count=count,
        table=table,
        width=width,
        max_norm=exactly(max_norm, table.dtype),
        order=exactly(constant(order), table.dtype),
        KIND={0: "count", 1: "sum", math.inf: "extreme", -math.inf: "extreme"}.get(order, "power"),
        LARGEST=order > 0,
        COLUMNS=min(power_of_two(width), program.limits.tile),
        WORK=dtypes.working_float(table.dtype),
    )


@kernel("count")
def _claim(first_task, ids, owners, count, INDEX: tl.constexpr):
    place = this_task(first_task, INDEX)
    token = tl.load(ids + place)
    tl.store(owners + token, place.to(tl.int64), (token >= 0) & (token < count))


# fmt: off
@kernel("count", "max_norm", "order")
def _scale_row(
    first_task, ids, owners, count, width, max_norm: tl.int64, order: tl.int64,
    table, table_stride0, table_stride1,
    KIND: tl.constexpr, LARGEST: tl.constexpr, COLUMNS: tl.constexpr, WORK: tl.constexpr,
    INDEX: tl.constexpr,
):
    place = this_task(first_task, INDEX)
    token = tl.load(ids + place)
    if tl.load(owners + token, (token >= 0) & (token < count), other=-1) == place:
        table += token * table_stride0
        columns, limit = tl.arange(0, COLUMNS).to(INDEX), from_bits(max_norm, WORK)
        norm = _norm(table, table_stride1, width, columns, from_bits(order, WORK), KIND, LARGEST)
        if norm > limit:
            factor = limit / (norm + tl.full((), 1e-7, WORK))
            for start in range(0, width, COLUMNS):
                pointers, mask = table + (start + columns) * table_stride1, start + columns < width
                store(pointers, load(pointers, mask) * factor, mask)
# fmt: on


@triton.jit
def _norm(row, stride, width, columns, order, KIND: tl.constexpr, LARGEST: tl.constexpr):
    if KIND == "extreme":
        norm = _extreme_size(row, stride, width, columns, order, LARGEST)
    else:
        if KIND == "power":
            # Powers are taken relative to the element with the largest power, so none overflows.
            unit = _extreme_size(row, stride, width, columns, order, LARGEST)
            unit = tl.where((unit > 0) & (unit < float("inf")), unit, 1)
        partial = tl.zeros(columns.shape, order.dtype)
        lost = tl.zeros_like(partial)
        for start in range(0, width, columns.shape[0]):
            mask = start + columns < width
            size = tl.abs(load(row + (start + columns) * stride, mask))
            if KIND == "count":
                size = (size != 0).to(order.dtype)
            elif KIND == "power":
                power = tl.where(size == unit, 1, tl.exp(order * (tl.log(size) - tl.log(unit))))
                size = tl.where(mask, power, 0)
            partial, lost = two_sum(partial, size + lost)
        norm = tl.sum(partial, 0)
        if KIND == "power":
            norm = unit * tl.exp(tl.log(norm) / order)
    return norm


@triton.jit
def _extreme_size(row, stride, width, columns, order, LARGEST: tl.constexpr):
    partial = tl.full(columns.shape, 0 if LARGEST else float("inf"), order.dtype)
    nans = tl.zeros(columns.shape, order.dtype)
    for start in range(0, width, columns.shape[0]):
        mask = start + columns < width
        size = tl.abs(load(row + (start + columns) * stride, mask))
        is_better = size > partial if LARGEST else mask & (size < partial)
        partial = tl.where(is_better, size, partial)
        nans += tl.where(size != size, size, 0)
    return (tl.max(partial, 0) if LARGEST else tl.min(partial, 0)) + tl.sum(nans, 0)
