"""Chooses experts for tokens. These formulas sort, because `torch.topk` breaks ties arbitrarily."""

import math

import torch
from torch import Tensor

from infini.backends.aten.formulas import formula, widened


def _nan_lowest(keys: Tensor) -> Tensor:
    return keys.masked_fill(keys.isnan(), -math.inf)


def _largest(keys: Tensor, count: int) -> Tensor:
    """Returns the columns of the `count` largest keys in each row. NaN ranks last."""
    return keys.neg().argsort(stable=True)[:, :count]


def _rounded(scores: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds widened scores to `dtype`, except those that would be subnormal there."""
    if scores.dtype == dtype:
        return scores
    is_tiny = scores.abs() < torch.finfo(dtype).smallest_normal
    return torch.where(is_tiny, scores, widened(scores.to(dtype)))


def _route(
    scores: Tensor, bias: Tensor | None, is_padding: Tensor | None, renormalize: bool, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    scores = scores.nan_to_num(0.0)
    experts = _largest(scores if bias is None else _nan_lowest(scores + bias.to(scores.dtype)), k)
    weights = scores.gather(1, experts)
    if renormalize:
        total = weights.sum(-1, keepdim=True)
        weights = weights / torch.where(total > 0, total, 1)
    if is_padding is not None:
        experts = experts.masked_fill(is_padding.bool()[:, None], -1)
    return weights, experts, torch.arange(experts.numel(), device=scores.device).view(k, -1).T


@formula()
def topk_softmax(
    gating_output: Tensor,
    bias: Tensor | None,
    is_padding: Tensor | None,
    renormalize: bool,
    topk_weights: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    scores = widened(gating_output).softmax(-1)
    return _route(scores, bias, is_padding, renormalize, topk_weights.shape[1])


@formula()
def topk_sigmoid(
    gating_output: Tensor,
    e_score_correction_bias: Tensor | None,
    is_padding: Tensor | None,
    renormalize: bool,
    routed_scaling_factor: float,
    topk_weights: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    scores, k = widened(gating_output).sigmoid(), topk_weights.shape[1]
    weights, experts, sources = _route(scores, e_score_correction_bias, is_padding, renormalize, k)
    return weights * float(routed_scaling_factor), experts, sources


@formula()
def grouped_topk(
    scores: Tensor,
    bias: Tensor,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    scoring_func: int,
) -> tuple[Tensor, Tensor]:
    size, dtype = scores.shape[1] // num_expert_group, scores.dtype
    unbiased = _rounded(widened(scores).sigmoid(), dtype) if scoring_func else widened(scores)
    keys = _nan_lowest(_rounded(unbiased + bias.to(dtype), dtype))
    first, second = keys.reshape(-1, num_expert_group, size).topk(2).values.unbind(-1)
    group_keys = _nan_lowest(_rounded(first + second, dtype))
    groups = _largest(group_keys, topk_group).sort().values
    candidates = (groups[..., None] * size + torch.arange(size, device=scores.device)).flatten(1)

    is_left_out = ~scores.isfinite()
    ranked = _largest(keys.masked_fill(is_left_out, math.nan).gather(1, candidates), topk)
    experts = candidates.gather(1, ranked)
    values = unbiased.masked_fill(is_left_out, 0).gather(1, experts)
    if renormalize:
        total = values.sum(-1, keepdim=True)
        values = values / torch.where(total != 0, total, 1)
    has_groups = (group_keys > -math.inf).sum(-1, keepdim=True) >= topk_group
    return (
        torch.where(has_groups, values * float(routed_scaling_factor), 1 / topk),
        torch.where(has_groups, experts, torch.arange(topk, device=scores.device)),
    )
