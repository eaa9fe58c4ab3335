"""Choosing tokens from logits."""

import math
import os

import torch
from torch import Tensor

from infini.backends.aten.formulas import formula, widened

_MASK = 2**64 - 1


def _uniform(seed: int, counter: int) -> float:
    """The same SplitMix64 stream as the native kernels use."""

    def mix(x: int) -> int:
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
        return x ^ x >> 31

    return (mix(mix(seed & _MASK) + (counter + 1) * 0x9E3779B97F4A7C15 & _MASK) >> 11) * 2.0**-53


@formula()
def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    indices: Tensor | None,
    filter_apply_order: str,
    seed: int | None,
    offset: int | None,
) -> Tensor:
    rows = widened(logits if indices is None else logits[indices.long()])
    ranked, ids = rows.masked_fill(rows.isnan(), -math.inf).sort(descending=True, stable=True)
    weights = (ranked - ranked[:, :1]).exp()
    whole_row = weights.sum(-1, keepdim=True)
    if top_k is not None:
        k = top_k.to(rows.device, torch.int64)[:, None]
        weights = weights * ((torch.arange(rows.shape[1], device=rows.device) < k) | (k <= 0))
    if top_p is not None:
        p = top_p.to(rows.device, rows.dtype)[:, None]
        total = whole_row if filter_apply_order == "joint" else weights.sum(-1, keepdim=True)
        weights = weights * ((weights.cumsum(-1) - weights < p * total) | ~((p > 0) & (p < 1)))
    running = torch.zeros_like(weights).scatter_(1, ids, weights).cumsum(-1)
    seed = int.from_bytes(os.urandom(8), "little") if seed is None else seed
    draws = [_uniform(seed, (offset or 0) + row) for row in range(len(rows))]
    points = rows.new_tensor(draws)[:, None] * running[:, -1:]
    chosen = ((running > points) | (running == running[:, -1:])).int().argmax(-1)
    return torch.where(ranked[:, 0].isfinite(), chosen, ids[:, 0])
