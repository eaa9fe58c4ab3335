"""Arithmetic on two tensors, or on a tensor and a number."""

from collections.abc import Callable

import torch
from torch import Tensor

from infini.backends.aten.formulas import formula, signed, viewed_as, widened


@formula(1)
def add(input: Tensor, other: Tensor | float, alpha: float | None) -> Tensor:
    if not isinstance(other, Tensor):
        return _with_number(torch.add, input, other)
    if alpha is None:
        return viewed_as(signed(input) + signed(other), input.dtype)
    if input.is_complex():
        return input + alpha * other
    if input.is_floating_point():
        return torch.add(widened(input), widened(other), alpha=alpha)
    return (signed(input).long() + int(alpha) * signed(other).long()).to(input.dtype)


@formula()
def mul(input: Tensor, other: Tensor | float) -> Tensor:
    if not isinstance(other, Tensor):
        return _with_number(torch.mul, input, other)
    return viewed_as(signed(input) * signed(other), input.dtype)


def _with_number(function: Callable[..., Tensor], input: Tensor, number: float) -> Tensor:
    if input.is_complex():
        return function(input, float(number))
    if input.is_floating_point():
        return function(widened(input), float(number)).to(input.dtype)
    return viewed_as(function(signed(input), int(number)), input.dtype)


@formula()
def where(condition: Tensor, input: Tensor | float, other: Tensor | float) -> Tensor:
    dtype = next(x.dtype for x in (input, other) if isinstance(x, Tensor))

    def as_tensor(choice: Tensor | float) -> Tensor:
        if not isinstance(choice, Tensor):
            number = float(choice) if dtype.is_floating_point or dtype.is_complex else int(choice)
            choice = torch.tensor(number, dtype=dtype, device="cpu")
        return signed(choice)

    return viewed_as(torch.where(condition.bool(), as_tensor(input), as_tensor(other)), dtype)
