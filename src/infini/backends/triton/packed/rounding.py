"""Prepares the input of a product: gates it, orders its columns, and rounds it to int8."""

from typing import NamedTuple

import triton
import triton.language as tl

from infini.backends.triton import elementwise
from infini.backends.triton.language import divide, kernel, load, store, this_task
from infini.backends.triton.packed.records import RECORD, WHOLE, WHOLE_BITS
from infini.backends.triton.program import Program
from infini.contracts.packed import LARGEST_ACTIVATION_CODE, SMALLEST_ROUNDED
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.integers import ceil_div
from infini.core.tensor import Tensor
from infini.formats.layout import Layout, Minimum

_LARGEST_CODE = tl.constexpr(float(LARGEST_ACTIVATION_CODE))
_SMALLEST_ROUNDED = tl.constexpr(SMALLEST_ROUNDED)
_ROWS, _RECORDS = 4, 8


class Input(NamedTuple):
    """The input rows of a product, in the form that the product kernel reads."""

    values: Tensor
    """Floats of shape `[rows, depth or more]`, or int8 codes of shape `[rows, records, RECORD]`."""
    scales: Tensor | None = None
    """The scale of each record's codes, with shape `[rows, records]`."""
    sums: Tensor | None = None
    """The sum of the codes in each group, with shape `[rows, records, groups]`."""


def prepared(
    program: Program,
    x: Tensor,
    layout: Layout | None,
    order: Tensor | None,
    dtype: DType,
    gating: str | None = None,
    reused: Input | None = None,
) -> Input:
    """Returns `x` prepared for a product with a weight of `layout`, which is `None` if unpacked.

    An integer layout gets int8 codes. Otherwise the result is floats: `x` itself if it needs no
    change, or else a buffer of `dtype`.

    If `gating` names an activation, each row of `x` holds the gates and then the values that they
    multiply. `reused` is the result of a similar call with at least as many rows, and is
    overwritten.
    """
    rounded_for = layout if layout and not layout.floats else None
    if rounded_for is None and order is None and gating is None:
        return Input(x)
    rows, depth = x.shape[0], x.shape[1] // (2 if gating else 1)
    count = ceil_div(depth, RECORD.value)
    result = reused or _allocated(program, rows, count, rounded_for, dtype)
    out = result.values if rounded_for else result.values.unflatten(1, (count, RECORD.value))
    program.launch(
        _prepare,
        ceil_div(rows, _ROWS) * ceil_div(count, _RECORDS),
        fuses=False,
        x=x,
        order=order,
        out=out,
        scales=result.scales,
        sums=result.sums,
        rows=rows,
        depth=depth,
        GATING=gating,
        GROUPS=rounded_for.groups if rounded_for else 1,
        ROWS=_ROWS,
        RECORDS=_RECORDS,
    )
    return result


def _allocated(
    program: Program, rows: int, count: int, rounded_for: Layout | None, dtype: DType
) -> Input:
    if rounded_for is None:
        return Input(program.buffer(dtype, (rows, count * RECORD.value)))
    # Each step of a product reads one record from many rows, so those are stored together. Rows are
    # padded because Triton would compile another variant for a stride not divisible by 16.
    rows = ceil_div(rows, 16) * 16
    codes = program.buffer(dtypes.int8, (count, rows, RECORD.value)).transpose(0, 1)
    scales = program.buffer(dtypes.float32, (count, rows)).transpose(0, 1)
    if rounded_for.minimum is Minimum.NONE:
        return Input(codes, scales)
    kind = dtypes.int32 if rounded_for.minimum is Minimum.ZERO_POINT else dtypes.float32
    sums = program.buffer(kind, (count, rounded_for.groups, rows)).permute(2, 0, 1)
    return Input(codes, scales, sums)


@triton.jit
def activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = elementwise.silu(x, False)
    elif ACTIVATION == "gelu":
        x = elementwise.gelu(x, "none")
    elif ACTIVATION == "gelu_tanh":
        x = elementwise.gelu(x, "tanh")
    elif ACTIVATION == "relu":
        x = elementwise.relu(x)
    return x


# fmt: off
@kernel("rows")
def _prepare(
    first_task, rows, depth,
    x, x_stride0, x_stride1,
    order, order_stride0,
    out, out_stride0, out_stride1,
    scales, scales_stride1,
    sums, sums_stride1, sums_stride2,
    GATING: tl.constexpr, GROUPS: tl.constexpr, ROWS: tl.constexpr, RECORDS: tl.constexpr,
    INDEX: tl.constexpr,
):
    task, across = this_task(first_task, INDEX), tl.cdiv(depth, RECORDS * RECORD)
    row = task // across * ROWS + tl.arange(0, ROWS)[:, None, None]
    record = task % across * RECORDS + tl.arange(0, RECORDS)[None, :, None]
    place = tl.arange(0, RECORD)[None, None, :]
    column, is_record = record * RECORD + place, (row < rows) & (record * RECORD < depth)
    is_read = column < depth
    if order is not None:
        source = tl.load(order + column * order_stride0, is_read, other=-1)
        column, is_read = source.to(INDEX), (source >= 0) & (source < depth)
    x += row * x_stride0 + column * x_stride1
    values = load(x, is_record & is_read).to(tl.float32)
    if GATING is not None:
        ups = x + depth * tl.full((), 1, INDEX) * x_stride1
        values = activated(values, GATING) * load(ups, is_record & is_read)

    if scales is not None:
        # As integers, NaN's bits exceed infinity's, so this maximum cannot drop a NaN.
        magnitudes = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        largest = tl.max(magnitudes, 2)[:, :, None].to(tl.float32, bitcast=True)
        top = tl.full((), _LARGEST_CODE, tl.float32)
        is_finite = largest < float("inf")
        scale = tl.where(is_finite, divide(largest, top), float("nan"))
        tl.store(scales + row + record * scales_stride1, scale, is_record)
        is_usual = is_finite & (largest >= _SMALLEST_ROUNDED)
        scaled = tl.where(is_usual, values * divide(top, largest), 0)
        values = (scaled + WHOLE).to(tl.int32, bitcast=True) - WHOLE_BITS  # Ties go to even.
        if sums is not None:
            for group in tl.static_range(GROUPS):
                total = tl.sum(tl.where(place // (RECORD // GROUPS) == group, values, 0), 2)
                places = sums + row + record * sums_stride1 + group * sums_stride2
                store(places, total[:, :, None], is_record)
    store(out + row * out_stride0 + record * out_stride1 + place, values, is_record)
# fmt: on
