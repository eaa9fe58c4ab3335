"""Copying, converting and gathering."""

import torch
import torch.nn.functional as F
from torch import Tensor

from infini.backends.aten.formulas import formula, widened


@formula()
def copy(src: Tensor, out: Tensor) -> None:
    out.copy_(src)


@formula()
def cast(input: Tensor, out: Tensor) -> None:
    out.copy_(input.reshape(out.shape))


@formula()
def embedding(input: Tensor, weight: Tensor, max_norm: float | None, norm_type: float) -> Tensor:
    ids = input.long()
    if max_norm is not None:
        used = torch.unique(ids)
        rows = widened(weight[used])
        norms = torch.linalg.vector_norm(rows, norm_type, dim=1, keepdim=True)
        scaled = torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
        weight[used] = scaled.to(weight.dtype)
    return F.embedding(ids, weight)
