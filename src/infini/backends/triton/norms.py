"""RMS norm and layer norm over the last axis. A row that fits in one tile is read only once."""

import triton
import triton.language as tl

from infini.backends.triton import rows
from infini.backends.triton.language import (
    from_bits,
    kernel,
    load,
    rounded,
    store,
    this_task,
)
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program, exactly
from infini.backends.triton.rows import locate
from infini.core import dtypes
from infini.core.tensor import Number, Tensor


@implements("rms_norm", in_place=["input"])
def rms_norm(
    program: Program, input: Tensor, weight: Tensor | None, eps: Number, out: Tensor
) -> None:
    _plan(program, input, weight, eps, out)


@implements("fused_add_rms_norm")
def fused_add_rms_norm(
    program: Program, input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: Number
) -> None:
    _plan(program, input, weight, epsilon, input, residual, residual)


@implements("add_rms_norm", in_place=["input", "residual"])
def add_rms_norm(
    program: Program,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: Number,
    out: Tensor,
    residual_out: Tensor,
) -> None:
    _plan(program, input, weight, eps, out, residual, residual_out)


@implements("layer_norm", in_place=["input"])
def layer_norm(
    program: Program,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Number,
    out: Tensor,
) -> None:
    _plan(program, input, weight, eps, out, bias=bias, centred=True)


def _plan(
    program: Program,
    input: Tensor,
    weight: Tensor | None,
    eps: Number,
    out: Tensor,
    residual: Tensor | None = None,
    total: Tensor | None = None,
    bias: Tensor | None = None,
    centred: bool = False,
) -> None:
    tile = rows.holding(input.shape[-1], program.limits)
    rows.launch(
        program,
        _normalise,
        tile,
        {"x": input, "out": out, "residual": residual, "total": total},
        weight=weight,
        bias=bias,
        eps=exactly(eps, input.dtype),
        WORK=dtypes.working_float(input.dtype),
        CENTRED=centred,
        FITS=input.shape[-1] <= tile.columns,
    )


# fmt: off
@kernel("size1", "size2", "eps")
def _normalise(
    first_task, size1, size2, width, eps: tl.int64,
    x, x_stride0, x_stride1, x_stride2, x_stride3,
    out, out_stride0, out_stride1, out_stride2, out_stride3,
    residual, residual_stride0, residual_stride1, residual_stride2, residual_stride3,
    total, total_stride0, total_stride1, total_stride2, total_stride3,
    weight, weight_stride0, bias, bias_stride0,
    CENTRED: tl.constexpr, FITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    WORK: tl.constexpr, INDEX: tl.constexpr,
):
    i, j, row = locate(this_task(first_task, INDEX), size1, size2, ROWS)
    x += i * x_stride0 + j * x_stride1 + row * x_stride2
    out += i * out_stride0 + j * out_stride1 + row * out_stride2
    if residual is not None:
        residual += i * residual_stride0 + j * residual_stride1 + row * residual_stride2
        total += i * total_stride0 + j * total_stride1 + row * total_stride2
    columns, is_row = tl.arange(0, COLUMNS)[None, :].to(INDEX), row < size2
    if FITS:
        held = _read(x, x_stride3, residual, residual_stride3, columns, is_row & (columns < width))

    # `centre` is a first estimate of the row's mean, and `mean` is the rounding error left after
    # subtracting it. Subtracting both keeps the precision when the row's mean is large.
    centre = tl.zeros((ROWS, 1), WORK)
    mean = tl.zeros((ROWS, 1), WORK)
    if FITS:
        distances = held
        if CENTRED:
            centre = tl.sum(held, 1)[:, None] / width
            distances = tl.where(columns < width, held - centre, 0)
            mean = tl.sum(distances, 1)[:, None] / width
        squares = distances * distances
    else:
        if CENTRED:
            sums = tl.zeros((ROWS, COLUMNS), WORK)
            for start in range(0, width, COLUMNS):
                mask = is_row & (start + columns < width)
                sums += _read(x, x_stride3, residual, residual_stride3, start + columns, mask)
            centre = tl.sum(sums, 1)[:, None] / width
        sums = tl.zeros((ROWS, COLUMNS), WORK)
        squares = tl.zeros((ROWS, COLUMNS), WORK)
        for start in range(0, width, COLUMNS):
            mask = is_row & (start + columns < width)
            distances = _read(x, x_stride3, residual, residual_stride3, start + columns, mask)
            if CENTRED:
                distances = tl.where(mask, distances - centre, 0)
                sums += distances
            squares += distances * distances
        if CENTRED:
            mean = tl.sum(sums, 1)[:, None] / width
    variance = tl.sum(squares, 1)[:, None] / width - mean * mean
    scale = 1 / tl.sqrt(tl.where(variance < 0, 0, variance) + from_bits(eps, WORK))

    for start in range(0, COLUMNS if FITS else width, COLUMNS):
        column = start + columns
        mask = is_row & (column < width)
        y = held if FITS else _read(x, x_stride3, residual, residual_stride3, column, mask)
        if residual is not None:
            store(total + column * total_stride3, y, mask)
        if CENTRED:
            y = y - centre - mean
        y *= scale
        if weight is not None:
            y *= load(weight + column * weight_stride0, column < width).to(WORK)
        if bias is not None:
            y += load(bias + column * bias_stride0, column < width).to(WORK)
        store(out + column * out_stride3, y, mask)
# fmt: on


@triton.jit
def _read(x, x_stride, residual, residual_stride, column, mask):
    """Loads `x`, plus the residual if there is one.

    The sum is rounded to the residual's dtype, so that the norm sees the value that is stored.
    """
    values = load(x + column * x_stride, mask)
    if residual is not None:
        values += load(residual + column * residual_stride, mask)
        values = rounded(values, residual.dtype.element_ty)
    return values
