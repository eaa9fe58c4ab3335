"""Elementwise operators."""

import torch
import torch.nn.functional as F
from torch import Tensor

from infini.backends.aten.formulas import formula, signed, widened


@formula(1)
def add(input: Tensor, other: Tensor, alpha: float | None) -> Tensor:
    if alpha is None:
        return (signed(input) + signed(other)).view(input.dtype)
    if input.is_complex():
        return input + alpha * other
    if input.is_floating_point():
        return torch.add(widened(input), widened(other), alpha=alpha)
    return (signed(input).long() + int(alpha) * signed(other).long()).to(input.dtype)


@formula()
def mul(input: Tensor, other: Tensor) -> Tensor:
    return (signed(input) * signed(other)).view(input.dtype)


@formula()
def silu(input: Tensor) -> Tensor:
    return F.silu(input)


@formula()
def silu_and_mul(input: Tensor) -> Tensor:
    width = input.shape[-1] // 2
    return F.silu(input[..., :width]) * input[..., width:]
