"""Copying, converting, filling, joining and gathering."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from infini.backends.aten.formulas import formula, widened

_AS_GOOD_AS_INFINITE = 1e30
"""A norm of this order or more is taken as the maximum norm, as float32 cannot hold an order that
is much larger."""


@formula()
def copy(src: Tensor, out: Tensor) -> None:
    out.copy_(src)


@formula()
def cast(input: Tensor, out: Tensor) -> None:
    out.copy_(input.reshape(out.shape))


@formula()
def fill(value: Tensor | float, out: Tensor) -> None:
    if isinstance(value, Tensor):
        out.fill_(value.to(out.dtype))
    elif out.is_floating_point():  # torch refuses a number that rounds to infinity.
        out.fill_(torch.tensor(float(value), dtype=torch.float64, device="cpu").to(out.dtype))
    else:
        out.fill_(value if out.dtype == torch.bool or out.is_complex() else int(value))


@formula()
def cat(tensors: list[Tensor], dim: int, out: Tensor) -> Tensor | None:
    if torch.is_grad_enabled():  # Autograd refuses `out=`.
        return torch.cat(tensors, dim)
    torch.cat(tensors, dim, out=out)
    return None


@formula()
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool | None,
) -> Tensor:
    ids = input.long()
    if max_norm is not None and weight.shape[1]:
        used = torch.unique(ids)
        rows = widened(weight.detach()[used])
        norms = _norms(rows, norm_type)
        scaled = torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
        weight.detach()[used] = scaled.to(weight.dtype)
    return F.embedding(ids, weight, padding_idx, scale_grad_by_freq=bool(scale_grad_by_freq))


def _norms(rows: Tensor, order: float) -> Tensor:
    """Returns the norm of each row, as a column.

    Powers are taken relative to the element with the largest power, so that none overflows.
    """
    sizes = rows.abs()
    if order == 0:
        return (sizes != 0).sum(1, keepdim=True, dtype=rows.dtype)
    extreme = sizes.amax(1, keepdim=True) if order > 0 else sizes.amin(1, keepdim=True)
    if abs(order) > _AS_GOOD_AS_INFINITE:
        return extreme
    unit = extreme.where((extreme > 0) & (extreme < math.inf), 1)
    return unit * (sizes / unit).pow(order).sum(1, keepdim=True).pow(1 / order)
