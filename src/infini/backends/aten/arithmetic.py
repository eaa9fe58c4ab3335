"""Arithmetic on two tensors."""

import torch
from torch import Tensor

from infini.backends.aten.formulas import formula, signed, viewed_as, widened


@formula(1)
def add(input: Tensor, other: Tensor, alpha: float | None) -> Tensor:
    if alpha is None:
        return viewed_as(signed(input) + signed(other), input.dtype)
    if input.is_complex():
        return input + alpha * other
    if input.is_floating_point():
        return torch.add(widened(input), widened(other), alpha=alpha)
    return (signed(input).long() + int(alpha) * signed(other).long()).to(input.dtype)


@formula()
def mul(input: Tensor, other: Tensor) -> Tensor:
    return viewed_as(signed(input) * signed(other), input.dtype)
