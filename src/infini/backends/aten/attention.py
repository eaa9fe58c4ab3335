"""Attention through torch's `scaled_dot_product_attention`."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from infini.backends.aten.formulas import formula

_FEWEST_FUSED_KEYS = 64


def torch_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Calls torch's `scaled_dot_product_attention`, avoiding its CPU bugs (seen in torch 2.13).

    With no keys, one NaN in any query makes every result NaN.

    The fused kernel gives zeros for a NaN query when the keys do not fill a SIMD vector, and NaN
    under a causal mask when the scale is not positive. That kernel accepts only 4-D tensors, so
    adding a fifth axis avoids it.
    """
    is_faulty = key.shape[-2] < _FEWEST_FUSED_KEYS or (scale is not None and scale <= 0)
    unfused = is_faulty and query.is_cpu and query.dim() == 4 >= max(key.dim(), value.dim())
    result = functional.scaled_dot_product_attention(
        *(query[None] if unfused else query, key, value, mask, dropout_p, is_causal),
        scale=scale,
        enable_gqa=enable_gqa,
    )
    if not key.shape[-2]:
        result = result.nan_to_num(0.0)
    return result[0] if unfused else result


@formula(1)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    mask = None if attn_mask is None else attn_mask[(None,) * (2 - attn_mask.dim())]
    if mask is not None and not mask.is_floating_point():
        mask = mask.bool()
    elif mask is not None and mask.dtype != query.dtype:
        mask = mask.to(torch.promote_types(query.dtype, torch.float32))
    if mask is not None and is_causal:
        lengths = query.shape[-2], key.shape[-2]
        seen = torch.ones(lengths, dtype=torch.bool, device=query.device).tril()
        mask = mask.where(seen, -math.inf) if mask.is_floating_point() else mask & seen
        is_causal = False
    return torch_attention(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa)
