"""Choosing tokens from logits."""

import math
import os

import torch
from torch import Tensor

from infini.backends.aten.formulas import formula, widened
from infini.contracts.sampling import SMALLEST_P, TEMPERATURES

_MASK = 2**64 - 1


def uniform(seed: int, counter: int) -> float:
    """Returns number `counter` of the SplitMix64 stream for `seed`, as a float from 0 to 1.

    The native kernels use the same stream.
    """

    def mix(x: int) -> int:
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
        return x ^ x >> 31

    return (mix(mix(seed & _MASK) + (counter + 1) * 0x9E3779B97F4A7C15 & _MASK) >> 11) * 2.0**-53


def _ranked(logits: Tensor) -> tuple[Tensor, Tensor]:
    ranked, ids = logits.masked_fill(logits.isnan(), -math.inf).sort(descending=True, stable=True)
    return ranked, ids


def _share(top_p: Tensor | float, rows: Tensor) -> Tensor | float:
    """Returns `top_p` as a factor for each row. A `top_p` that filters nothing becomes infinite."""
    if not isinstance(top_p, Tensor):
        return max(top_p, SMALLEST_P) if 0 < top_p < 1 else math.inf
    p = torch.where((top_p > 0) & (top_p < 1), widened(top_p).clamp(min=SMALLEST_P), math.inf)
    return p.to(rows.device, rows.dtype)[:, None]


@formula()
def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Tensor | int | None,
    top_p: Tensor | float | None,
    indices: Tensor | None,
    filter_apply_order: str,
    seed: int | None,
    offset: int | None,
) -> Tensor:
    rows = widened(logits if indices is None else logits[indices.long()])
    ranked, ids = _ranked(rows)
    weights = (ranked - ranked[:, :1]).exp()
    whole_row = weights.sum(-1, keepdim=True)
    if isinstance(top_k, Tensor):
        k = top_k.to(rows.device, torch.int64)[:, None]
        weights = weights * ((torch.arange(rows.shape[1], device=rows.device) < k) | (k <= 0))
    elif top_k is not None and 0 < top_k < rows.shape[1]:
        weights = weights * (torch.arange(rows.shape[1], device=rows.device) < top_k)
    if top_p is not None:
        total = whole_row if filter_apply_order == "joint" else weights.sum(-1, keepdim=True)
        weights = weights * (weights.cumsum(-1) - weights < _share(top_p, rows) * total)
    seed = fresh_seed() if seed is None else seed
    draws = [uniform(seed, (offset or 0) + row) for row in range(len(rows))]
    return torch.where(ranked[:, 0].isfinite(), _pick_ranked(weights, ids, draws), ids[:, 0])


def fresh_seed() -> int:
    return int.from_bytes(os.urandom(8), "little")


def _pick_ranked(weights: Tensor, ids: Tensor, draws: list[float]) -> Tensor:
    return pick(torch.zeros_like(weights).scatter_(1, ids, weights), draws)


def pick(weights: Tensor, draws: list[float]) -> Tensor:
    """Returns the index at which each row's running total passes its draw times the row's sum."""
    # A device's parallel scan can round upwards at a token that has no weight.
    running = weights.cumsum(-1).masked_fill(weights == 0, 0)
    last = running.amax(-1, keepdim=True)
    points = weights.new_tensor(draws)[:, None] * last
    return ((running > points) | (running == last)).int().argmax(-1)


@formula()
def sample_tokens(
    logits: Tensor,
    temperature: Tensor | None,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    repetition_penalty: Tensor | None,
    presence_penalty: Tensor | None,
    frequency_penalty: Tensor | None,
    seed: Tensor | None,
    offset: Tensor | None,
    token_ids: Tensor | None,
    cu_seqlens: Tensor | None,
    prompt_lens: Tensor | None,
) -> Tensor:
    rows = widened(logits)
    count, size = rows.shape

    def column(setting: Tensor | None, neutral: float) -> Tensor:
        return rows.new_full((count, 1), neutral) if setting is None else setting[:, None].to(rows)

    if token_ids is not None and cu_seqlens is not None:
        anywhere, in_output = _occurrences(rows, token_ids, cu_seqlens, prompt_lens)
        repetition = torch.where(anywhere > 0, column(repetition_penalty, 1), 1)
        rows = torch.where(rows > 0, rows / repetition, rows * repetition)
        loss = in_output * column(frequency_penalty, 0) + column(presence_penalty, 0)
        rows = rows - loss * (in_output > 0)

    ranked, ids = _ranked(rows)
    heat, k, p = column(temperature, 1), column(top_k, 0), column(top_p, 1)
    weights = ((ranked - ranked[:, :1]) / heat).exp()
    ranks = torch.arange(size, device=rows.device)
    weights = weights * ((weights >= column(min_p, 0)) & ((ranks < k) | (k <= 0)))
    is_needed = weights.cumsum(-1) - weights < p * weights.sum(-1, keepdim=True)
    weights = weights * (is_needed | (p >= 1) | (ranks == 0))

    seeds = [fresh_seed() for _ in range(count)] if seed is None else seed.tolist()
    draws = list(map(uniform, seeds, [0] * count if offset is None else offset.tolist()))
    is_drawn = ranked[:, 0].isfinite() & (heat[:, 0] >= TEMPERATURES[0])
    return torch.where(is_drawn, _pick_ranked(weights, ids, draws), ids[:, 0])


def _occurrences(
    rows: Tensor, token_ids: Tensor, cu_seqlens: Tensor, prompt_lens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns how often each token is in each row's history, and how often in its output."""
    counts, edges = rows.new_zeros((2, *rows.shape)), cu_seqlens.tolist()
    prompts = [0] * len(rows) if prompt_lens is None else prompt_lens.tolist()
    for row, prompt in enumerate(prompts):
        history = token_ids[edges[row] : edges[row + 1]].long().clamp(0, rows.shape[1] - 1)
        for total, tokens in zip(counts[:, row], (history, history[prompt:]), strict=True):
            total.index_add_(0, tokens, rows.new_ones(len(tokens)))
    return counts[0], counts[1]


@formula()
def random_sample_infinilm(
    logits: Tensor, random_val: float, topp: float, topk: int, temperature: float
) -> Tensor:
    ranked, ids = _ranked(widened(logits))
    if topk == 1 or 0 in (random_val, topp, temperature):
        return ids[0]
    coldest, hottest = TEMPERATURES
    weights = ((ranked - ranked[0]) / min(max(temperature, coldest), hottest)).exp()
    running = weights.cumsum(0)
    point = random_val * torch.minimum(running[min(topk, len(ids)) - 1], topp * running[-1])
    # If the largest logit is not finite, every comparison is false, which selects the argmax.
    return ids.gather(0, ((running[:-1] < point) & (weights[1:] > 0)).sum())
