"""Matrix products."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from infini.backends.aten.formulas import formula


def in_one_dtype(out: Tensor, *tensors: Tensor | None) -> list[Tensor]:
    """Returns the tensors that are not `None`, widened if they or `out` differ in dtype."""
    present = [tensor for tensor in tensors if tensor is not None]
    kinds = {tensor.dtype for tensor in (out, *present)}
    compute_dtype = torch.float64 if torch.float64 in kinds else torch.float32
    return present if len(kinds) == 1 else [tensor.to(compute_dtype) for tensor in present]


def _operands(out: Tensor, *tensors: Tensor | None) -> list[Tensor]:
    return [_without_gaps(tensor) for tensor in in_one_dtype(out, *tensors)]


def _without_gaps(tensor: Tensor) -> Tensor:
    """Makes a bfloat16 CPU matrix contiguous, unless its transpose is contiguous already.

    With AMX, torch multiplies the memory after each row by 0, so a NaN there would reach the
    result.
    """
    is_exposed = type(tensor) is Tensor and tensor.is_cpu and tensor.dtype is torch.bfloat16
    if not is_exposed or tensor.ndim < 2 or tensor.mT.is_contiguous():
        return tensor
    return tensor.contiguous()


@formula()
def linear(input: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    return F.linear(*_operands(out, input, weight, bias))


@formula()
def matmul(input: Tensor, other: Tensor, out: Tensor) -> Tensor:
    return torch.matmul(*_operands(out, input, other))


@formula(2)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    alpha: float,
    beta: float,
    trans_a: int,
    trans_b: int,
    y: Tensor,
) -> Tensor:
    a, b, *addends = _operands(y, a.mT if trans_a else a, b.mT if trans_b else b, c)
    if c is None or beta == 0:
        if alpha == 1:
            return a @ b
        addends, beta = [a.new_zeros(())], 0
    if alpha == 0:
        # For bfloat16 on the CPU, torch would skip the work, including scaling by `beta`.
        a, alpha = a * 0, 1
    if not a.shape[-1]:
        # With an empty inner axis torch would ignore `alpha`, which matters if it is not finite.
        a, b = F.pad(a, (0, 1)), F.pad(b, (0, 0, 0, 1))
    # `baddbmm` rounds once, where a product followed by a sum would round twice.
    count = y.shape[:-2].numel()
    a, b, c = (
        matrix.expand(*y.shape[:-2], *sizes).reshape(count, *sizes)
        for matrix, sizes in ((a, a.shape[-2:]), (b, b.shape[-2:]), (addends[0], y.shape[-2:]))
    )
    return torch.baddbmm(c, a, b, beta=_scale(beta, a), alpha=_scale(alpha, a)).view(y.shape)


def _scale(value: float, operand: Tensor) -> float:
    """Returns `value`, or a signed infinity if it overflows the dtype that torch computes in.

    torch refuses a finite number that would round to infinity, but accepts infinity itself.
    """
    largest = torch.finfo(torch.promote_types(operand.dtype, torch.float32)).max
    return value * math.inf if abs(value) > largest else float(value)
