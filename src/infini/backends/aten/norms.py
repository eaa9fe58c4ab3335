"""Normalisation."""

import torch.nn.functional as F
from torch import Tensor

from infini.backends.aten.formulas import formula, widened


@formula()
def rms_norm(input: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if weight is not None and weight.dtype != input.dtype:
        input = widened(input)
        weight = weight.to(input.dtype)
    return F.rms_norm(input, input.shape[-1:], weight, eps)


@formula()
def fused_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> tuple[Tensor, None]:
    residual += input
    return rms_norm(residual, weight, epsilon), None


@formula()
def add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total = input + residual
    return rms_norm(total, weight, eps), total


@formula()
def layer_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if any(x is not None and x.dtype != input.dtype for x in (weight, bias)):
        input = widened(input)
        weight, bias = (x if x is None else x.to(input.dtype) for x in (weight, bias))
    return F.layer_norm(input, input.shape[-1:], weight, bias, eps)
