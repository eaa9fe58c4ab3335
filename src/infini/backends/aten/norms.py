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
