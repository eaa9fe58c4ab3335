"""Plans `quantized_linear`."""

import math
from typing import Any

from infini.backends.triton import mapping
from infini.backends.triton.packed.product import Weight, multiply
from infini.backends.triton.packed.rounding import prepared
from infini.backends.triton.packed.tiling import token_tile
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program
from infini.core.axes import mergeable_runs
from infini.core.tensor import Tensor


@implements("quantized_linear", in_place=("gate", "residual"))
def quantized_linear(
    program: Program,
    input: Tensor,
    weight: tuple[Any, ...],
    bias: Tensor | None,
    activation: str | None,
    gate: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
) -> None:
    packed, x = Weight.of(program, weight), matrix(program, input)
    dense = None if as_matrix(out) else program.buffer(out.dtype, out.shape)
    multiply(
        program,
        token_tile(x.shape[0]),
        prepared(program, x, packed.layout, packed.order, x.dtype),
        packed,
        matrix(program, dense or out),
        bias=bias,
        activation=activation,
        gate=gate and matrix(program, gate),
        residual=residual and matrix(program, residual),
    )
    if dense:
        mapping.copy(program, dense, out)


def matrix(program: Program, tensor: Tensor) -> Tensor:
    """Returns the tensor as a matrix, copying it first if its leading axes cannot be merged."""
    return as_matrix(tensor) or matrix(program, mapping.staged(program, tensor))


def as_matrix(tensor: Tensor) -> Tensor | None:
    """Returns a view with the leading axes merged into one, or `None` if the strides prevent it."""
    rows, width = math.prod(tensor.shape[:-1]), tensor.shape[-1]
    sizes, axes = mergeable_runs([tensor], tensor.rank - 1)
    if len(sizes) > 1 and width:
        return None
    stride = tensor.strides[axes[0]] if rows > 1 else width
    return tensor.view((rows, width), (stride, tensor.strides[-1]))
