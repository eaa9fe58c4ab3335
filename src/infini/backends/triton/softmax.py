"""Softmax. A row that fits in one tile is read once, and a longer row twice."""

import triton
import triton.language as tl

from infini.backends.triton import mapping, rows
from infini.backends.triton.language import (
    from_bits,
    kernel,
    load,
    rounded,
    store,
    this_task,
    two_sum,
)
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program, exactly
from infini.backends.triton.rows import Tile, locate
from infini.core import dtypes
from infini.core.integers import power_of_two
from infini.core.tensor import Number, Tensor, constant

_LINES_SIDE_BY_SIDE = 64
"""The fewest rows in a tile when the softmax axis is strided, so that the loads coalesce."""
_ONE = constant(1.0)


@implements("softmax", in_place=["input"])
def softmax(program: Program, input: Tensor, dim: int, out: Tensor) -> None:
    if not input.rank:
        input, out = input.unsqueeze(0), out.unsqueeze(0)
    axis = dim % input.rank
    others = [other for other in range(input.rank) if other != axis]
    lines = [tensor.permute(*others, axis) for tensor in (input, out)]
    input, out = mapping.in_memory_order(lines, len(others))
    _plan(program, input, out, _ONE)


@implements("scaled_softmax", in_place=["input"])
def scaled_softmax(program: Program, input: Tensor, out: Tensor, scale: Number) -> None:
    _plan(program, input, out, scale)


@implements("causal_softmax", in_place=["input"])
def causal_softmax(program: Program, input: Tensor, out: Tensor) -> None:
    # The width is a token count, so a tile that depended on it would cause recompiles.
    _launch(program, Tile(2, program.limits.tile // 2), input, out, _ONE, causal=True)


def _plan(program: Program, input: Tensor, out: Tensor, scale: Number) -> None:
    width, tile = input.shape[-1], rows.holding(input.shape[-1], program.limits)
    if abs(input.strides[-1]) > 1 and 1 in input.strides[:-1]:
        columns = min(power_of_two(width), 2 * program.limits.tile // _LINES_SIDE_BY_SIDE)
        tile = Tile(max(program.limits.tile // columns, _LINES_SIDE_BY_SIDE), columns)
    _launch(program, tile, input, out, scale, causal=False)


def _launch(
    program: Program, tile: Tile, input: Tensor, out: Tensor, scale: Number, causal: bool
) -> None:
    rows.launch(
        program,
        _softmax,
        tile,
        {"x": input, "out": out},
        keep_rows=causal,
        scale=exactly(scale, out.dtype),
        WORK=dtypes.working_float(out.dtype),
        CAUSAL=causal,
        FITS=not causal and input.shape[-1] <= tile.columns,
    )


# fmt: off
@kernel("size1", "size2", "scale")
def _softmax(
    first_task, size1, size2, width, scale: tl.int64,
    x, x_stride0, x_stride1, x_stride2, x_stride3,
    out, out_stride0, out_stride1, out_stride2, out_stride3,
    CAUSAL: tl.constexpr, FITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    WORK: tl.constexpr, INDEX: tl.constexpr,
):
    i, j, row = locate(this_task(first_task, INDEX), size1, size2, ROWS)
    x += i * x_stride0 + j * x_stride1 + row * x_stride2
    out += i * out_stride0 + j * out_stride1 + row * out_stride2
    columns, is_row = tl.arange(0, COLUMNS)[None, :].to(INDEX), row < size2
    factor = from_bits(scale, WORK)
    seen = row + (width - size2 + 1) if CAUSAL else width

    if FITS:
        mask = is_row & (columns < width)
        scores = _scores(x + columns * x_stride3, mask, columns < seen, factor, out)
        weights = tl.exp(scores - tl.max(scores, 1)[:, None])
        store(out + columns * out_stride3, weights * (1 / tl.sum(weights, 1))[:, None], mask)
    else:
        # No row of the tile sees a column beyond `end`. Rounding up keeps the loads vectorised.
        end = tl.minimum((tl.max(seen) + 15) // 16 * 16, width) if CAUSAL else width
        peak = tl.full((ROWS, 1), float("-inf"), WORK)
        total = tl.zeros((ROWS, 1), WORK)
        lost = tl.zeros((ROWS, 1), WORK)
        for start in range(0, end, COLUMNS):
            column = start + columns
            mask = is_row & (column < end)
            scores = _scores(x + column * x_stride3, mask, column < seen, factor, out)
            new_peak = tl.maximum(peak, tl.max(scores, 1)[:, None])
            shift = tl.where(new_peak == float("-inf"), 0, new_peak)
            rescale = tl.exp(peak - shift)
            part = lost * rescale + tl.sum(tl.exp(scores - shift), 1)[:, None]
            total, lost = two_sum(total * rescale, part)
            peak = new_peak
        share = 1 / total
        for start in range(0, width, COLUMNS):
            column = start + columns
            mask = is_row & (column < end)
            scores = _scores(x + column * x_stride3, mask, column < seen, factor, out)
            weights = tl.where(column < seen, tl.exp(scores - peak) * share, 0)
            store(out + column * out_stride3, weights, is_row & (column < width))
# fmt: on


@triton.jit
def _scores(pointers, mask, is_seen, factor, out):
    x = load(pointers, mask)
    if pointers.dtype.element_ty != out.dtype.element_ty:
        x = rounded(x, out.dtype.element_ty)
    return tl.where(is_seen, x * factor, float("-inf"))
