"""The operators that copy, cast, fill and concatenate tensors."""

from infini import jit
from infini.backends.cpu.drivers import mapping
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import Program
from infini.core import dtypes
from infini.core.errors import Declined
from infini.core.tensor import Number, Tensor, constant, dense_strides
from infini.jit import Array


@implements("copy", in_place=["src"])
def copy(program: Program, src: Tensor, out: Tensor) -> None:
    mapping.copy(program, src, out)


@implements("cast", in_place=["input"])
def cast(program: Program, input: Tensor, out: Tensor) -> None:
    _require_convertible(input, out)
    if input.shape != out.shape:
        if input.strides != dense_strides(input.shape):
            input = mapping.staged(program, input)
        input = input.view(out.shape, dense_strides(out.shape))
    mapping.copy(program, input, out)


def _require_convertible(source: Tensor | Number, out: Tensor) -> None:
    if isinstance(source, Tensor) and source.dtype is out.dtype:
        return
    for operand in (source, out):
        if isinstance(operand, Tensor) and operand.dtype not in dtypes.REALS:
            raise Declined(f"`{operand.name}` is {operand.dtype}")


@implements("fill")
def fill(program: Program, value: Tensor | Number, out: Tensor) -> None:
    _require_convertible(value, out)
    if isinstance(value, Tensor):
        return mapping.copy(program, value, out)
    if out.dtype is dtypes.bool_:
        value = constant(int(value.pinned() != 0))
    elif not out.dtype.is_float and not value.is_within(-(2**62), 2**62):
        value = constant(int(value.pinned()))  # The launcher converts only floats that fit int64.
    return mapping.map_elements(program, mapping.identity, out, value)


@implements("cat")
def cat(program: Program, tensors: tuple[Tensor, ...], dim: int, out: Tensor) -> None:
    start = 0
    for tensor in tensors:
        mapping.copy(program, tensor, out.narrow(dim, start, tensor.shape[dim]))
        start += tensor.shape[dim]


def copy_row(source: Array, out: Array, width: jit.Index) -> None:
    """Copies `width` elements between two one-dimensional arrays. It is called inside a kernel."""
    lanes = min(jit.lanes_of(mapping.register_type(array.dtype)) for array in (source, out))
    for span in jit.spans(width, lanes):
        out[span] = source[span]
