"""Merging the results of attention over two sets of keys."""

import math

import torch
from torch import Tensor

from infini.backends.aten.formulas import formula, widened


@formula()
def merge_attn_states(
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    prefill_tokens_with_context: int | None,
) -> tuple[Tensor, Tensor]:
    prefix, suffix = widened(prefix_output), widened(suffix_output)
    no_prefix, no_suffix = prefix_lse.isinf(), suffix_lse.isinf()
    if prefill_tokens_with_context is not None:
        tokens = torch.arange(len(prefix), device=prefix.device)
        no_prefix = no_prefix | (tokens >= prefill_tokens_with_context)
    # Two empty parts get finite scores, so that their gradients are zeros and not NaN.
    no_keys = no_prefix & no_suffix
    scores = torch.stack([prefix_lse, suffix_lse]).to(prefix.dtype)
    scores = scores.masked_fill(torch.stack([no_prefix, no_suffix]), -math.inf)
    scores = scores.masked_fill(no_keys, 0)
    weights = scores.softmax(0).mT[..., None]
    prefix = prefix.masked_fill(no_prefix.T[..., None], 0)
    suffix = suffix.masked_fill(no_suffix.T[..., None], 0)
    lse = scores.logsumexp(0).masked_fill(no_keys, -math.inf)
    return prefix * weights[0] + suffix * weights[1], lse
