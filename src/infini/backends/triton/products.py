"""Matrix products and convolutions, by the vendor's libraries through torch."""

import functools
import math
from collections.abc import Callable

import torch

from infini.backends.triton import mapping, movement
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program
from infini.core import dtypes
from infini.core.errors import Declined
from infini.core.tensor import Number, Shape, Tensor, constant, dense_strides


def _compute(
    program: Program, function: Callable[..., object], out: Tensor, *others: object
) -> None:
    """Plans `function(out, *others)`, with all tensors converted to one dtype and `out` dense."""
    kinds = {x.dtype for x in (out, *others) if isinstance(x, Tensor)}
    if not out.dtype.is_float:
        raise Declined(f"the tensors are {out.dtype}")
    dtype = out.dtype if len(kinds) == 1 else dtypes.working_float(*kinds)
    converted = [
        mapping.staged(program, x, dtype) if isinstance(x, Tensor) and x.dtype is not dtype else x
        for x in others
    ]
    is_direct = out.dtype is dtype and out.strides == dense_strides(out.shape)
    result = out if is_direct else program.buffer(dtype, out.shape)
    program.through_torch(function, result, *converted)
    if not is_direct:
        movement.copy(program, result, out)


@implements("linear")
def linear(
    program: Program, input: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    _compute(program, _affine, out, input, weight.transpose(0, 1), bias)


def _affine(
    out: torch.Tensor, input: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None
) -> None:
    if input.dim() != 2:
        out = out.view(-1, out.shape[-1])
        input = input.reshape(len(out), input.shape[-1])
    if bias is None:
        torch.mm(input, matrix, out=out)
    else:
        torch.addmm(bias, input, matrix, out=out)


@implements("matmul")
def matmul(program: Program, input: Tensor, other: Tensor, out: Tensor) -> None:
    if other.rank == 1:
        other, out = other.unsqueeze(-1), out.unsqueeze(-1)
    if input.rank == 1:
        input, out = input.unsqueeze(0), out.unsqueeze(-2)
    _compute(program, lambda y, a, b: torch.matmul(a, b, out=y), out, input, other)


@implements("gemm")
def gemm(
    program: Program,
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    alpha: Number,
    beta: Number,
    trans_a: int,
    trans_b: int,
    y: Tensor,
) -> None:
    a, b = a.transpose(-1, -2) if trans_a else a, b.transpose(-1, -2) if trans_b else b
    _compute(program, _scaled_product, y, a, b, c, alpha, beta if c else 0)


def _scaled_product(
    y: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor | None,
    alpha: float,
    beta: float,
) -> None:
    if alpha == 0:
        # For bfloat16 on the CPU, torch would skip the work, including scaling by `beta`.
        a, alpha = a * 0, 1
    addend, factors = y if c is None else c, {"alpha": float(alpha), "beta": float(beta)}
    if y.dim() == 2:
        torch.addmm(addend, a, b, **factors, out=y)
        return
    stacks = [
        x.expand(*y.shape[:-2], -1, -1).flatten(0, -3) for x in (addend.expand_as(y), a, b, y)
    ]
    torch.baddbmm(stacks[0], stacks[1], stacks[2], **factors, out=stacks[3])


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
    if not input.size or not weight.size:  # torch refuses an empty input or weight.
        if bias is None:
            movement.fill(program, constant(0), out)
        else:
            mapping.copy(program, bias.unflatten(0, (bias.size, *[1] * (out.rank - 2))), out)
        return
    axes = zip(out.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    needed = [(n - 1) * step + (taps - 1) * gap + 1 - 2 * pad for n, taps, step, pad, gap in axes]
    shape = (*input.shape[:2], *map(max, needed, input.shape[2:]))
    if math.prod(shape) > input.size:
        # torch pads both ends of an axis equally, but this output needs more padding at the end.
        extended = program.buffer(input.dtype, shape)
        movement.fill(program, constant(0), extended)
        mapping.copy(program, input, extended.view(input.shape, extended.strides))
        input = extended
    geometry = [[int(size) for size in sizes] for sizes in (stride, padding, dilation)]
    _compute(program, functools.partial(_convolve, geometry, groups), out, input, weight, bias)


def _convolve(
    geometry: list[list[int]],
    groups: int,
    out: torch.Tensor,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
) -> None:
    cudnn, (stride, padding, dilation) = torch.backends.cudnn, geometry
    # The last flag is `allow_tf32`.
    flags = cudnn.benchmark, cudnn.deterministic, cudnn.enabled, False
    plain = False, [0] * len(stride), groups
    out.copy_(torch._convolution(input, weight, bias, stride, padding, dilation, *plain, *flags))
