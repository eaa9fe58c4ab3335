"""Copying, converting, filling and joining."""

import functools

import numpy as np
import triton.language as tl

from infini.backends.triton import layout, mapping, rows
from infini.backends.triton.language import kernel, narrow, this_task, widen
from infini.backends.triton.launch import Computed
from infini.backends.triton.layout import offsets
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program
from infini.backends.triton.rows import Tile, locate_across
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.errors import Declined
from infini.core.integers import as_int64, ceil_div
from infini.core.tensor import Number, Tensor, dense_strides

_SQUARE = Tile(64, 64)
_SHORTEST_TRANSPOSED = 16


@implements("copy", in_place=["src"])
def copy(program: Program, src: Tensor, out: Tensor) -> None:
    """Plans a copy, which is usually `mapping.copy`.

    If the tensors are contiguous along different axes, the copy uses square tiles instead, so that
    both its loads and its stores coalesce.
    """
    src = src.broadcast_to(out.shape)
    read, written = _dense_axis(src), _dense_axis(out)
    if read is None or written is None or read == written:
        return mapping.copy(program, src, out)
    if src.dtype is out.dtype:
        src, out = mapping.as_bits(src), mapping.as_bits(out)
    order = [*[axis for axis in range(out.rank) if axis not in (read, written)], read, written]
    tensors = {"x": src.permute(*order), "out": out.permute(*order)}
    across = ceil_div(out.shape[written], _SQUARE.columns)
    return rows.launch(program, _transpose, _SQUARE, tensors, across=across, keep_rows=True)


def _dense_axis(tensor: Tensor) -> int | None:
    long = [axis for axis, size in enumerate(tensor.shape) if size >= _SHORTEST_TRANSPOSED]
    return next((axis for axis in long if tensor.strides[axis] == 1), None)


# fmt: off
@kernel("size1")
def _transpose(
    first_task, size1, size2, width,
    x, x_stride0, x_stride1, x_stride2, x_stride3,
    out, out_stride0, out_stride1, out_stride2, out_stride3,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr,
):
    i, j, row, column = locate_across(first_task, size1, size2, width, ROWS, COLUMNS, INDEX)
    mask = (row < size2) & (column < width)
    x += i * x_stride0 + j * x_stride1 + row * x_stride2 + column * x_stride3
    out += i * out_stride0 + j * out_stride1 + row * out_stride2 + column * out_stride3
    tl.store(out, narrow(widen(tl.load(x, mask)), out.dtype.element_ty), mask)
# fmt: on


@implements("cast", in_place=["input"])
def cast(program: Program, input: Tensor, out: Tensor) -> None:
    if input.dtype is not out.dtype:
        _require_real(input, out)
    if input.shape != out.shape:
        dense = input if input.strides == dense_strides(input.shape) else None
        input = (dense or mapping.staged(program, input)).view(out.shape, dense_strides(out.shape))
    copy(program, input, out)


def _require_real(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype not in dtypes.REALS:
            raise Declined(f"`{tensor.name}` is {tensor.dtype}")


@implements("cat")
def cat(program: Program, tensors: tuple[Tensor, ...], dim: int, out: Tensor) -> None:
    end = 0
    for member in tensors:
        end += member.shape[dim]
        copy(program, member, out.narrow(dim, end - member.shape[dim], member.shape[dim]))


@implements("fill")
def fill(program: Program, value: Tensor | Number, out: Tensor) -> None:
    _require_real(out)
    if isinstance(value, Tensor):
        _require_real(value)
        mapping.copy(program, program.on_device(value), out)
        return
    bits = Computed(value, functools.partial(_bits_of, out.dtype))
    for (piece,) in layout.pieces(mapping.in_memory_order([out], out.rank), out.rank, kept=3):
        program.launch(
            _fill,
            ceil_div(piece.size, program.limits.tile),
            out=layout.padded(mapping.as_bits(piece), 3),
            bits=bits,
            count=piece.size,
            **layout.inner_sizes(piece),
            TILE=program.limits.tile,
        )


def _bits_of(dtype: DType, value: float) -> int:
    if dtype is dtypes.bool_:
        return int(value != 0)
    if not dtype.is_float:
        return as_int64(int(value))
    with np.errstate(over="ignore"):
        return int(np.array(float(value)).astype(dtype.numpy).view(f"i{dtype.size}"))


# fmt: off
@kernel("count", "size1", "bits")
def _fill(
    first_task, bits: tl.int64, count, size1, size2, out, out_stride0, out_stride1, out_stride2,
    TILE: tl.constexpr, INDEX: tl.constexpr,
):
    start = this_task(first_task, INDEX) * TILE
    index = start + tl.arange(0, TILE)
    out += offsets(index, size1, size2, out_stride0, out_stride1, out_stride2, INDEX)
    if start + TILE <= count:
        tl.store(out, bits.to(out.dtype.element_ty))
    else:
        tl.store(out, bits.to(out.dtype.element_ty), index < count)
# fmt: on
