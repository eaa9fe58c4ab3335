"""Reshapes a convolution to three spatial axes and explicit groups, and chooses its kernel."""

from infini.backends.cpu import microkernels
from infini.backends.cpu.drivers import layout, mapping
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import Program
from infini.backends.cpu.gemm.product import cost_of
from infini.backends.cpu.kernels.convolution import direct, im2col, indirect
from infini.backends.cpu.kernels.convolution.geometry import Axis, Problem
from infini.core import dtypes
from infini.core.tensor import Shape, Tensor, constant

_UNIT_AXIS = Axis(inputs=1, outputs=1, taps=1, stride=1, padding=0, dilation=1)


@implements("convolution")
def convolution(
    program: Program,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    groups: int,
    out: Tensor,
) -> None:
    if not input.size:
        mapping.map_elements(program, mapping.identity, out.transpose(1, -1), bias or constant(0.0))
        return
    columns = input.shape[2:], out.shape[2:], weight.shape[2:], stride, padding, dilation
    axes = [Axis(*map(int, row)) for row in zip(*columns, strict=True)]
    while input.rank < 5:
        input, out, axes = input.unsqueeze(2), out.unsqueeze(2), [_UNIT_AXIS, *axes]

    def grouped(tensor: Tensor, axis: int) -> Tensor:
        return tensor.unflatten(axis, (groups, tensor.shape[axis] // groups))

    problem = Problem(
        grouped(input, 1),
        grouped(_as_lines(program, weight), 0),
        bias and grouped(bias.unsqueeze(1), 0),
        grouped(out, 1),
        tuple(axes),
    )
    compute_dtype = dtypes.working_float(input.dtype, weight.dtype, out.dtype)
    cost = cost_of(out.size * problem.weight.shape[-1], input, weight, out)
    if window := direct.window_for(problem, program.target, compute_dtype):
        direct.plan(program, problem, window, compute_dtype, cost)
        return
    microkernel = microkernels.select(program.target, input.dtype, weight.dtype, out.dtype)
    if boxes := indirect.boxes_for(problem, program.target, microkernel):
        indirect.plan(program, problem, boxes, microkernel, cost)
    else:
        im2col.plan(program, problem, microkernel, cost)


def _as_lines(program: Program, weight: Tensor) -> Tensor:
    """Returns the weight as a matrix with one contiguous row per filter, copying it if
    necessary."""
    (merged,) = layout.merge_axes([weight.permute(*range(1, weight.rank), 0)], weight.rank - 1)
    if merged.rank > 2 or (merged.strides[0] != 1 and merged.shape[0] > 1):
        return _as_lines(program, mapping.staged(program, weight))
    return merged.transpose(0, 1)
