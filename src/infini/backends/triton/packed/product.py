"""Computes `out = activation(x @ weight.T + bias) * gate + residual`, for one weight or experts.

The weight is the left operand, because matrix instructions can read that operand from the registers
where it is unpacked. Integer codes are multiplied by the int8 input exactly, one group at a time,
and each group's sum is then scaled in float32. The scaling costs two FMAs per 32 terms, and a third
if the format has a minimum.

`formats/layout.py` defines panels and records, and `tiling.py` defines slices.
"""

# In Triton 3.0, a dtype equals no constant unless the constant comes first.
# ruff: noqa: SIM300

from typing import Any, NamedTuple

import triton
import triton.language as tl

from infini.backends.triton.language import (
    fma,
    kernel,
    load,
    narrow,
    store,
    this_task,
    widen,
)
from infini.backends.triton.packed import records
from infini.backends.triton.packed.floats import float_dot
from infini.backends.triton.packed.records import PANEL, RECORD, WHOLE, WHOLE_BITS
from infini.backends.triton.packed.rounding import Input, activated
from infini.backends.triton.packed.tiling import choose_tiling
from infini.backends.triton.program import Program
from infini.core.dtypes import DType
from infini.core.integers import ceil_div
from infini.core.tensor import Tensor
from infini.formats.layout import Layout
from infini.formats.packed import PackedWeight
from infini.formats.table import FORMATS

_BAND = tl.constexpr(8)
"""How many tiles of tokens advance through the channels together, to share weights in the cache."""


class Weight(NamedTuple):
    data: Tensor
    """The packed bytes or, if `layout` is `None`, floats of shape `[experts, channels, depth]`."""
    layout: Layout | None
    order: Tensor | None
    depth: int

    @property
    def floats(self) -> DType | None:
        return self.layout.floats if self.layout else self.data.dtype

    @classmethod
    def of(cls, program: Program, given: Tensor | tuple[Any, ...]) -> "Weight":
        if isinstance(given, Tensor):
            return cls(given, None, None, given.shape[-1])
        data, order, format, _, columns = PackedWeight(*given)
        return cls(records.readable(program, data), FORMATS[format].layout, order, columns)


class Routes(NamedTuple):
    """Says which rows of `out` each expert computes. Row `r` reads input row `r // top_k`."""

    experts: int
    top_k: int
    owners: Tensor
    """The expert of each tile of `entries`, or of each row if `entries` is `None`."""
    entries: Tensor | None = None
    """The row indices sorted by expert, and padded to whole tiles. Padding holds the row count."""


def multiply(
    program: Program,
    tile: int,
    x: Input,
    weight: Weight,
    out: Tensor,
    routes: Routes | None = None,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
) -> None:
    """Plans the product in tiles of `tile` rows. `tile` must be a result of `token_tile`."""
    rows, channels = out.shape
    all_channels = channels * (routes.experts if routes else 1)
    form = weight.layout or weight.data.dtype
    tiling = choose_tiling(tile, all_channels, form, x.values.dtype, program.limits)
    row_tiles = routes.owners.size if routes else ceil_div(rows, tiling.tokens)
    most_skipped = PANEL.value - 1 if routes and weight.layout and channels % PANEL.value else 0
    channel_tiles = ceil_div(channels + most_skipped, tiling.channels)
    program.launch(
        _product,
        row_tiles * channel_tiles,
        warps=tiling.warps,
        stages=tiling.stages,
        rows=rows,
        row_tiles=row_tiles,
        channels=channels,
        channel_tiles=channel_tiles,
        depth=weight.depth,
        **(routes._asdict() if routes else dict.fromkeys(Routes._fields)),
        x=x.values,
        x_scales=x.scales,
        x_sums=x.sums,
        weight=weight.data,
        weight_stride2=None if weight.layout else weight.data.strides[2],
        bias=bias,
        gate=gate,
        residual=residual,
        out=out,
        ACTIVATION=activation,
        **records.describe(weight.layout or FORMATS["f32"].layout),
        TOKENS=tiling.tokens,
        CHANNELS=tiling.channels,
        SLICES=tiling.slices,
        HAS_TAIL=ceil_div(weight.depth, RECORD.value) % tiling.slices != 0,
        IS_RAGGED=weight.depth % RECORD.value != 0,
        STAGES=tiling.stages,
    )


# fmt: off
@kernel("rows", "row_tiles", "owners")
def _product(
    first_task, rows, row_tiles, channels, channel_tiles, depth, experts, top_k,
    owners, owners_stride0, entries,
    x, x_stride0, x_stride1,
    x_scales, x_scales_stride1,
    x_sums, x_sums_stride1, x_sums_stride2,
    weight, weight_stride0, weight_stride1, weight_stride2,
    bias, bias_stride0,
    gate, gate_stride0, gate_stride1,
    residual, residual_stride0, residual_stride1,
    out, out_stride0, out_stride1,
    ACTIVATION: tl.constexpr, BITS: tl.constexpr, FLOATS: tl.constexpr, TABLE: tl.constexpr,
    OFFSET: tl.constexpr, SCALE: tl.constexpr, MINIMUM: tl.constexpr, GROUPS: tl.constexpr,
    GROUP_SCALE_BITS: tl.constexpr, RECORDS: tl.constexpr, HEADER_BYTES: tl.constexpr,
    RECORD_BYTES: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr, SLICES: tl.constexpr,
    STAGES: tl.constexpr, HAS_TAIL: tl.constexpr, IS_RAGGED: tl.constexpr, INDEX: tl.constexpr,
):
    task, band_tiles = this_task(first_task, INDEX), _BAND * channel_tiles
    band_start, within = task // band_tiles * _BAND, task % band_tiles
    band_height = tl.minimum(row_tiles - band_start, _BAND)
    row_tile, channel_tile = band_start + within % band_height, within // band_height

    row, expert = row_tile * TOKENS + tl.arange(0, TOKENS), tl.zeros((), INDEX)
    if owners is not None:
        owner = tl.load(owners + row_tile * owners_stride0)
        if (owner < 0) | (owner >= experts):
            return
        expert = owner.to(INDEX)
        if entries is None:
            row = tl.where(tl.arange(0, TOKENS) == 0, row_tile, rows)
        else:
            row = tl.load(entries + row).to(INDEX)
    token, is_row = row if owners is None else row // top_k, row < rows

    # A packed weight has two axes, so no `weight_stride2`, and an expert may begin within a panel.
    skipped = expert * channels % PANEL if weight_stride2 is None else 0
    channel = channel_tile * CHANNELS - skipped + tl.arange(0, CHANNELS)

    # Each step handles one record from each slice. The operands are loaded as matrices, with the
    # slices' rows stacked, because Triton coalesces loads over a third axis badly.
    UNIT: tl.constexpr = PANEL if weight_stride2 is None else 1
    weight_slice, weight_row = _rows_of_slices(SLICES, CHANNELS // UNIT)
    weight_row += channel_tile * (CHANNELS // UNIT)
    is_weight_row = weight_row < tl.cdiv(skipped + channels, UNIT)
    x_slice, _ = _rows_of_slices(SLICES, TOKENS)
    x_row = tl.reshape(tl.broadcast_to(token[None, :], (SLICES, TOKENS)), (SLICES * TOKENS,))
    is_x_row = x_row < (rows if owners is None else rows // top_k)
    if weight_stride2 is None:
        weight += expert * channels // PANEL * weight_stride0
        weight_rows = weight + weight_row * weight_stride0
        # Scales and minimums are loaded per channel, to match the shape of the sums.
        lane = tl.arange(0, CHANNELS) % PANEL
        panel = channel_tile * (CHANNELS // PANEL) + tl.arange(0, CHANNELS) // PANEL
        panels, is_panel = weight + panel * weight_stride0, panel * PANEL < skipped + channels
    else:
        weight_rows = weight + expert * weight_stride0 + weight_row * weight_stride1
    if FLOATS is None:
        quads = records.loaded_quads(x_scales, depth)
    if SLICES == 1:
        slices, sums = 0, tl.zeros((CHANNELS, TOKENS), tl.float32)
    else:
        slices = tl.arange(0, SLICES)[:, None]
        sums = tl.zeros((SLICES, CHANNELS, TOKENS), tl.float32)

    count, inner = tl.cdiv(depth, RECORD), tl.arange(0, RECORD)[None, :]
    for step in tl.range(0, tl.cdiv(count, SLICES), num_stages=STAGES):
        first = tl.full((), SLICES, INDEX) * step
        weight_number, x_number, number = first + weight_slice, first + x_slice, first + slices
        has_weight = is_weight_row & (weight_number < count) if HAS_TAIL else is_weight_row
        has_x = is_x_row & (x_number < count) if HAS_TAIL else is_x_row
        if weight_stride2 is None:
            _header, codes_at = records.locate(
                weight_rows, weight_number, RECORDS, HEADER_BYTES, RECORD_BYTES
            )
            header, record = records.locate(panels, number, RECORDS, HEADER_BYTES, RECORD_BYTES)
            has_factor = is_panel & (number < count) if HAS_TAIL else is_panel

        if FLOATS is None:
            words = records.integer_words(codes_at, None, has_weight, quads, BITS, OFFSET, TABLE)
            places = (x + x_number * x_stride1 + x_row * RECORD)[:, None] + inner
            x_codes = _right_operand(tl.load(places, has_x[:, None], other=0), SLICES)
            has_token = is_row & (number < count) if HAS_TAIL else is_row
            x_scale = tl.load(x_scales + number * x_scales_stride1 + token, has_token, other=0)
            for group in tl.static_range(GROUPS):
                # A matrix instruction takes a whole record, so the other group's codes are zeroed.
                kept = words if GROUPS == 1 else words & (((quads >> 2) ^ group) - 1)
                codes = _left_operand(records.integer_codes(kept, TABLE), SLICES)
                # Starting from `WHOLE_BITS` lets the int32 sum be bitcast to a float.
                start = tl.full(sums.shape, WHOLE_BITS, tl.int32)
                if x_sums is not None:
                    places = x_sums + number * x_sums_stride1 + group * x_sums_stride2 + token
                    x_sum = _as_row(tl.load(places, has_token, other=0))
                if MINIMUM == "ZERO_POINT":
                    zero = records.zero_point_of(header, lane, has_factor, OFFSET, SCALE)
                    start -= _as_column(zero) * x_sum
                part = tl.dot(codes, x_codes, start, out_dtype=tl.int32)
                part = part.to(tl.float32, bitcast=True)
                scale = _as_column(records.scale_of(
                    header, record, lane, has_factor, group, BITS, SCALE, GROUP_SCALE_BITS
                ))
                if SCALE == tl.float16:  # A float16 scale times `WHOLE` is exact.
                    part = fma(part, scale, scale * -WHOLE)
                else:
                    part = (part - WHOLE) * scale
                if MINIMUM == "BLOCK" or MINIMUM == "GROUP":
                    minimum = records.minimum_of(
                        header, record, lane, has_factor, group,
                        BITS, MINIMUM, GROUPS, GROUP_SCALE_BITS,
                    )
                    part -= _as_column(minimum) * x_sum
                sums += part * _as_row(x_scale)
        else:
            if weight_stride2 is None:
                codes = records.float_codes(codes_at, None, has_weight, FLOATS)
            else:
                codes = _floats(
                    weight_rows, weight_stride2, has_weight, weight_number, depth, IS_RAGGED
                )
            values = _floats(x + x_row * x_stride0, x_stride1, has_x, x_number, depth, IS_RAGGED)
            if FLOATS == tl.int8 and values.dtype != tl.float16:
                # bfloat16 holds every float8 value exactly.
                codes = narrow(widen(codes), tl.bfloat16)
            codes, values = _left_operand(codes, SLICES), _right_operand(values, SLICES)
            if SCALE is None:
                sums = float_dot(codes, values, sums)
            else:
                scale = records.scale_of(header, record, lane, has_factor, 0, BITS, SCALE, 0)
                sums += float_dot(codes, values, tl.zeros_like(sums)) * _as_column(scale)
    if SLICES > 1:
        sums = tl.sum(sums, 0)

    row, channel = row[None, :], channel[:, None]
    is_channel = (channel >= 0) & (channel < channels)
    mask = is_channel & (row < rows)
    if bias is not None:
        sums += load(bias + channel * bias_stride0, is_channel).to(tl.float32)
    sums = activated(sums, ACTIVATION)
    if gate is not None:
        sums *= load(gate + row * gate_stride0 + channel * gate_stride1, mask).to(tl.float32)
    if residual is not None:
        places = residual + row * residual_stride0 + channel * residual_stride1
        sums += load(places, mask).to(tl.float32)
    store(out + row * out_stride0 + channel * out_stride1, sums, mask)
# fmt: on


@triton.jit
def _rows_of_slices(SLICES: tl.constexpr, ROWS: tl.constexpr):
    """Returns each row's slice and its index in that slice, for stacked slices of `ROWS` rows."""
    row = tl.arange(0, SLICES * ROWS)
    return (row // ROWS if SLICES > 1 else tl.zeros_like(row)), row % ROWS


@triton.jit
def _left_operand(x, SLICES: tl.constexpr):
    return x if SLICES == 1 else tl.reshape(x, (SLICES, x.shape[0] // SLICES, RECORD))


@triton.jit
def _right_operand(x, SLICES: tl.constexpr):
    return tl.permute(x, (1, 0)) if SLICES == 1 else tl.permute(_left_operand(x, SLICES), (0, 2, 1))


@triton.jit
def _as_row(x):
    return tl.expand_dims(x, -2)


@triton.jit
def _as_column(x):
    return tl.expand_dims(x, -1)


@triton.jit
def _floats(rows, stride, is_row, number, depth, IS_RAGGED: tl.constexpr):
    """Loads the `RECORD` floats that make up record `number` of each row."""
    inner = number[:, None] * RECORD + tl.arange(0, RECORD)[None, :]
    mask = is_row[:, None] & (inner < depth) if IS_RAGGED else is_row[:, None]
    values = tl.load(rows[:, None] + inner * stride, mask, other=0.0)
    return values.to(tl.float32) if values.dtype == tl.float64 else values
