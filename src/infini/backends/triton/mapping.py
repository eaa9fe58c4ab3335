"""The driver of elementwise work. It owns strides, broadcasting, tiles and tails."""

from typing import Any

import triton
import triton.language as tl

from infini.backends.triton import layout
from infini.backends.triton.language import as_constant, from_bits, kernel, narrow, this_task, widen
from infini.backends.triton.layout import offsets
from infini.backends.triton.program import Program, exactly
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.integers import ceil_div
from infini.core.tensor import Number, Options, Tensor


def map_elements(
    program: Program, formula: Any, out: Tensor, *operands: object, config: Options | None = None
) -> None:
    """Sets `out = formula(*operands)`, for up to three operands, of which the tensors come first.

    Tensors broadcast to `out` and reach the formula widened, and a `Number` has the last one's
    type. One other operand may end the list, and is compiled in. A last parameter named `fast_math`
    is told whether `out` has 16 bits. `config` is as for `add`.
    """
    inputs = [x.broadcast_to(out.shape) for x in operands if isinstance(x, Tensor)]
    extra = [*operands[len(inputs) :], *[out.dtype.size < 4] * ("fast_math" in formula.arg_names)]
    numbers = [exactly(x, inputs[-1].dtype) for x in extra if isinstance(x, Number)]
    options = extra[len(numbers) :]
    if len(inputs) + len(extra) > 3 or len(options) > 1:
        raise TypeError(f"{formula.__name__} needs at most three operands, and one option")
    chosen = config.items if config else {}
    tile = chosen.get("constexprs", {}).get("BLOCK_SIZE", program.limits.tile)
    tensors = in_memory_order([out, *inputs], out.rank)
    for piece in layout.pieces(tensors, out.rank, kept=3) if out.size else ():
        result, x, y, z, *_ = [*[layout.padded(t, 3) for t in piece], None, None]
        program.launch(
            _map_elements,
            ceil_div(piece[0].size, tile),
            warps=chosen.get("num_warps", 4),
            stages=chosen.get("num_stages", 0),
            out=result,
            x=x,
            y=y,
            z=z,
            number=numbers[0] if numbers else 0,
            second_number=numbers[1] if numbers[1:] else 0,
            NUMBERS=len(numbers),
            count=piece[0].size,
            **layout.inner_sizes(piece[0]),
            FORMULA=as_constant(formula),
            HAS_OPTION=bool(options),
            OPTION=options[0] if options else None,
            TILE=tile,
        )


def in_memory_order(tensors: list[Tensor], count: int) -> list[Tensor]:
    """Orders the `count` leading axes from the first tensor's long strides to its short."""
    first = tensors[0]
    places = [axis for axis, size in enumerate(first.shape[:count]) if size > 1]
    moved = iter(sorted(places, key=lambda axis: -abs(first.strides[axis])))
    order = [next(moved) if axis in places else axis for axis in range(first.rank)]
    return [tensor.permute(*order) for tensor in tensors]


# fmt: off
@kernel("count", "size1", "number", "second_number")
def _map_elements(
    first_task, number: tl.int64, second_number: tl.int64, count, size1, size2,
    out, out_stride0, out_stride1, out_stride2,
    x, x_stride0, x_stride1, x_stride2,
    y, y_stride0, y_stride1, y_stride2,
    z, z_stride0, z_stride1, z_stride2,
    FORMULA: tl.constexpr, NUMBERS: tl.constexpr, HAS_OPTION: tl.constexpr, OPTION: tl.constexpr,
    TILE: tl.constexpr, INDEX: tl.constexpr,
):
    start = this_task(first_task, INDEX) * TILE
    index = start + tl.arange(0, TILE)
    out += offsets(index, size1, size2, out_stride0, out_stride1, out_stride2, INDEX)
    x += offsets(index, size1, size2, x_stride0, x_stride1, x_stride2, INDEX)
    if y is not None:
        y += offsets(index, size1, size2, y_stride0, y_stride1, y_stride2, INDEX)
    if z is not None:
        z += offsets(index, size1, size2, z_stride0, z_stride1, z_stride2, INDEX)
    # A mask that may end anywhere rules out wide loads, so only the last tile has one.
    if start + TILE <= count:
        _map_tile(out, x, y, z, number, second_number, None, FORMULA, NUMBERS, HAS_OPTION, OPTION)
    else:
        mask = index < count
        _map_tile(out, x, y, z, number, second_number, mask, FORMULA, NUMBERS, HAS_OPTION, OPTION)


@triton.jit
def _map_tile(
    out, x, y, z, number, second_number, mask,
    FORMULA: tl.constexpr, NUMBERS: tl.constexpr, HAS_OPTION: tl.constexpr, OPTION: tl.constexpr,
):
    first = widen(tl.load(x, mask))
    if y is not None:
        second = widen(tl.load(y, mask))
        if z is not None:
            result = FORMULA(first, second, widen(tl.load(z, mask)))
        elif NUMBERS == 1:
            result = FORMULA(first, second, from_bits(number, second.dtype))
        elif HAS_OPTION:
            result = FORMULA(first, second, OPTION)
        else:
            result = FORMULA(first, second)
    elif NUMBERS > 0:
        second = from_bits(number, first.dtype)
        if NUMBERS == 2:
            result = FORMULA(first, second, from_bits(second_number, first.dtype))
        elif HAS_OPTION:
            result = FORMULA(first, second, OPTION)
        else:
            result = FORMULA(first, second)
    elif HAS_OPTION:
        result = FORMULA(first, OPTION)
    else:
        result = FORMULA(first)
    tl.store(out, narrow(result, out.dtype.element_ty), mask)
# fmt: on


@triton.jit
def _identity(x):
    return x


def as_bits(tensor: Tensor) -> Tensor:
    return tensor.reinterpret(dtypes.SIGNED_OF_BITS.get(tensor.dtype.bits, tensor.dtype))


def copy(program: Program, source: Tensor, out: Tensor) -> None:
    """Bit for bit if the dtypes are the same, else converting."""
    if source.dtype is out.dtype:
        source, out = as_bits(source), as_bits(out)
    map_elements(program, _identity, out, source)


def staged(program: Program, tensor: Tensor, dtype: DType | None = None) -> Tensor:
    """A dense copy in scratch memory, made when the steps so far have run."""
    buffer = program.buffer(dtype or tensor.dtype, tensor.shape)
    copy(program, tensor, buffer)
    return buffer
