"""Softmax: plain, scaled and causal."""

import math

import torch
from torch import Tensor

from infini.backends.aten.formulas import formula, widened


@formula()
def softmax(input: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    return torch.softmax(input, dim, dtype)


@formula()
def scaled_softmax(input: Tensor, scale: float) -> Tensor:
    return torch.softmax(widened(input) * scale, -1).to(input.dtype)


@formula()
def causal_softmax(input: Tensor) -> Tensor:
    queries, keys = input.shape[-2:]
    hidden = input.new_ones((queries, keys), dtype=torch.bool).triu(keys - queries + 1)
    # The second `masked_fill` keeps the hidden entries at 0 in a row whose softmax is NaN.
    return torch.softmax(input.masked_fill(hidden, -math.inf), -1).masked_fill(hidden, 0)
