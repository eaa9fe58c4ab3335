"""Plans `quantized_embedding`. An id outside the weight's rows gives zeros."""

from typing import Any

import triton.language as tl

from infini.backends.triton import mapping, movement
from infini.backends.triton.language import kernel, store, this_task, widen
from infini.backends.triton.packed import records
from infini.backends.triton.packed.linear import as_matrix, matrix
from infini.backends.triton.packed.records import PANEL, RECORD
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program
from infini.core.dtypes import float32
from infini.core.integers import ceil_div
from infini.core.tensor import Tensor, constant
from infini.formats.packed import PackedWeight
from infini.formats.table import FORMATS


@implements("quantized_embedding")
def quantized_embedding(
    program: Program, input: Tensor, weight: tuple[Any, ...], out: Tensor
) -> None:
    data, order, format, count, depth = PackedWeight(*weight)
    result = out if order is None and as_matrix(out) else program.buffer(float32, out.shape)
    if order is not None:  # `order` may name a column twice or never, so the kernel adds to zeros.
        movement.fill(program, constant(0), result)
    tile = program.limits.tile // RECORD.value
    program.launch(
        _look_up,
        input.size * ceil_div(depth, tile * RECORD.value),
        fuses=False,
        count=count,
        depth=depth,
        ids=matrix(program, input.unsqueeze(-1)),
        data=records.readable(program, data),
        order=order,
        out=matrix(program, result),
        **records.describe(FORMATS[format].layout),
        TILE=tile,
    )
    if result is not out:
        mapping.copy(program, result, out)


# fmt: off
@kernel("count", "ids", "ids_stride0")
def _look_up(
    first_task, count, depth,
    ids, ids_stride0,
    data, data_stride0,
    order, order_stride0,
    out, out_stride0, out_stride1,
    BITS: tl.constexpr, FLOATS: tl.constexpr, TABLE: tl.constexpr, OFFSET: tl.constexpr,
    SCALE: tl.constexpr, MINIMUM: tl.constexpr, GROUPS: tl.constexpr,
    GROUP_SCALE_BITS: tl.constexpr, RECORDS: tl.constexpr, HEADER_BYTES: tl.constexpr,
    RECORD_BYTES: tl.constexpr, TILE: tl.constexpr, INDEX: tl.constexpr,
):
    """Dequantises the rows that `ids` name. Each program handles `TILE` records of one row."""
    task, across = this_task(first_task, INDEX), tl.cdiv(depth, TILE * RECORD)
    token, number = task // across, task % across * TILE + tl.arange(0, TILE)
    row = tl.load(ids + token * ids_stride0)
    is_readable = (row >= 0) & (row < count)
    is_stored = number * RECORD < tl.where(is_readable, depth, 0)
    panel, lane = data + row.to(INDEX) // PANEL * data_stride0, row.to(tl.int32) & (PANEL - 1)
    header, record = records.locate(panel, number, RECORDS, HEADER_BYTES, RECORD_BYTES)
    if FLOATS is None:
        quads = tl.arange(0, 8).to(tl.uint32)
        words = records.integer_words(record, lane, is_stored, quads, BITS, OFFSET, TABLE)
        values = records.as_float(records.integer_codes(words, TABLE).to(tl.int32))
    else:
        values = widen(records.float_codes(record, lane, is_stored, FLOATS))

    header, record, is_stored = header[:, None], record[:, None], is_stored[:, None]
    place = tl.arange(0, RECORD)[None, :]
    group = place // (RECORD // GROUPS) if GROUPS > 1 else 0
    if MINIMUM == "ZERO_POINT":
        values -= records.as_float(records.zero_point_of(header, lane, is_stored, OFFSET, SCALE))
    if SCALE is not None:
        values *= records.scale_of(
            header, record, lane, is_stored, group, BITS, SCALE, GROUP_SCALE_BITS
        )
    if MINIMUM == "BLOCK" or MINIMUM == "GROUP":
        values -= records.minimum_of(
            header, record, lane, is_stored, group, BITS, MINIMUM, GROUPS, GROUP_SCALE_BITS
        )
    values = tl.where(is_stored, values, 0.0)
    column = number[:, None] * RECORD + place
    out += token * out_stride0
    if order is None:
        store(out + column * out_stride1, values, column < depth)
    else:
        column = tl.load(order + column * order_stride0, column < depth, other=-1)
        is_column = (column >= 0) & (column < depth)
        tl.atomic_add(out + column.to(INDEX) * out_stride1, values, is_column, sem="relaxed")
# fmt: on
