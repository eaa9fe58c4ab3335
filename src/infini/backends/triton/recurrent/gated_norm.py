"""The gated RMS norm. A group that fits in one tile is read only once."""

import triton
import triton.language as tl

from infini.backends.triton import rows
from infini.backends.triton.elementwise import sigmoid, silu
from infini.backends.triton.language import from_bits, kernel, load, store, this_task
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program, exactly
from infini.backends.triton.rows import locate
from infini.core import dtypes
from infini.core.tensor import Number, Tensor


@implements("rms_norm_gated", in_place=["x", "z"])
def rms_norm_gated(
    program: Program,
    x: Tensor,
    weight: Tensor | None,
    z: Tensor,
    eps: Number,
    group_size: int | None,
    norm_before_gate: bool,
    activation: str,
    out: Tensor,
) -> None:
    size = group_size or x.shape[-1]
    tensors = {"x": x, "z": z, "out": out, "weight": weight and weight.broadcast_to(x.shape)}
    if size < x.shape[-1]:
        sizes = x.shape[-1] // size, size
        tensors = {name: each and each.unflatten(-1, sizes) for name, each in tensors.items()}
    tile = rows.holding(size, program.limits)
    rows.launch(
        program,
        _normalize_gated,
        tile,
        tensors,
        fuses=False,
        eps=exactly(eps, x.dtype),
        GATES_FIRST=not norm_before_gate,
        SIGMOID=activation == "sigmoid",
        FITS=size <= tile.columns,
        WORK=dtypes.working_float(x.dtype),
    )


# fmt: off
@kernel("size1", "size2", "eps")
def _normalize_gated(
    first_task, size1, size2, width, eps: tl.int64,
    x, x_stride0, x_stride1, x_stride2, x_stride3,
    z, z_stride0, z_stride1, z_stride2, z_stride3,
    out, out_stride0, out_stride1, out_stride2, out_stride3,
    weight, weight_stride0, weight_stride1, weight_stride2, weight_stride3,
    GATES_FIRST: tl.constexpr, SIGMOID: tl.constexpr, FITS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WORK: tl.constexpr, INDEX: tl.constexpr,
):
    i, j, row = locate(this_task(first_task, INDEX), size1, size2, ROWS)
    x += i * x_stride0 + j * x_stride1 + row * x_stride2
    z += i * z_stride0 + j * z_stride1 + row * z_stride2
    out += i * out_stride0 + j * out_stride1 + row * out_stride2
    if weight is not None:
        weight += i * weight_stride0 + j * weight_stride1 + row * weight_stride2
    columns, is_row = tl.arange(0, COLUMNS)[None, :].to(INDEX), row < size2

    held, squares = tl.zeros((ROWS, COLUMNS), WORK), tl.zeros((ROWS, COLUMNS), WORK)
    for start in range(0, COLUMNS if FITS else width, COLUMNS):
        column = start + columns
        mask = is_row & (column < width)
        held = load(x + column * x_stride3, mask)
        if GATES_FIRST:
            held *= _gate(z + column * z_stride3, mask, SIGMOID)
        squares += held * held
    scale = 1 / tl.sqrt(tl.sum(squares, 1)[:, None] / width + from_bits(eps, WORK))

    for start in range(0, COLUMNS if FITS else width, COLUMNS):
        column = start + columns
        mask = is_row & (column < width)
        y = (held if FITS else load(x + column * x_stride3, mask)) * scale
        if weight is not None:
            y *= load(weight + column * weight_stride3, mask).to(WORK)
        if not (FITS & GATES_FIRST):
            y *= _gate(z + column * z_stride3, mask, SIGMOID)
        store(out + column * out_stride3, y, mask)
# fmt: on


@triton.jit
def _gate(pointers, mask, SIGMOID: tl.constexpr):
    z = load(pointers, mask)
    return sigmoid(z, True) if SIGMOID else silu(z, True)
