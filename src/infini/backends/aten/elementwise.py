"""Elementwise operators."""

import torch
import torch.nn.functional as F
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


@formula()
def relu(input: Tensor) -> Tensor:
    return torch.relu(input) if input.is_signed() else input


@formula()
def sigmoid(input: Tensor) -> Tensor:
    return torch.sigmoid(input)


@formula()
def gelu(input: Tensor, approximate: str) -> Tensor:
    return F.gelu(input, approximate=approximate)


@formula()
def silu(input: Tensor) -> Tensor:
    return F.silu(input)


@formula()
def silu_and_mul(input: Tensor) -> Tensor:
    gate, up = _halves(input)
    return F.silu(gate) * up


@formula()
def swiglu(input: Tensor, gate: Tensor) -> Tensor:
    return F.silu(gate) * input


@formula()
def gelu_and_mul(input: Tensor) -> Tensor:
    gate, up = _halves(input)
    return F.gelu(gate) * up


@formula()
def gelu_tanh_and_mul(input: Tensor) -> Tensor:
    gate, up = _halves(input)
    return F.gelu(gate, approximate="tanh") * up


def _halves(input: Tensor) -> tuple[Tensor, Tensor]:
    width = input.shape[-1] // 2
    return input[..., :width], input[..., width:]
