"""Speculative sampling."""

import torch
from torch import Tensor

from infini.backends.aten.formulas import formula, widened
from infini.backends.aten.sampling import fresh_seed, pick, uniform
from infini.contracts.speculative import ACCEPTING, DRAWING, WEIGHTS


def _weights(probs: Tensor) -> Tensor:
    values, (least, most) = widened(probs), WEIGHTS
    return torch.where(values >= least, values.clamp(max=most), 0)


def _column(setting: Tensor | float, rows: Tensor) -> Tensor:
    if isinstance(setting, Tensor):
        return setting.to(rows)[:, None]
    return rows.new_full((1, 1), min(max(setting, -1), rows.shape[1]))


def _renormalized(ranked: Tensor, ids: Tensor, is_kept: Tensor) -> Tensor:
    kept = torch.zeros_like(ranked).scatter(1, ids, ranked * is_kept)
    return kept / kept.sum(-1, keepdim=True).clamp(min=WEIGHTS[0])


@formula()
def top_k_renorm_probs(probs: Tensor, top_k: Tensor | int) -> Tensor:
    ranked, ids = _weights(probs).sort(descending=True, stable=True)
    ranks, k = torch.arange(probs.shape[1], device=probs.device), _column(top_k, ranked)
    return _renormalized(ranked, ids, (ranks < k) | (k <= 0))


@formula()
def top_p_renorm_probs(probs: Tensor, top_p: Tensor | float) -> Tensor:
    ranked, ids = _weights(probs).sort(descending=True, stable=True)
    ranks, p = torch.arange(probs.shape[1], device=probs.device), _column(top_p, ranked)
    is_needed = ranked.cumsum(-1).roll(1, -1) < p * ranked.sum(-1, keepdim=True)
    return _renormalized(ranked, ids, is_needed | ~(p < 1) | (ranks == 0))


def _streams(
    seed: Tensor | int | None, offset: Tensor | int | None, rows: int, places: int
) -> list[tuple[int, int]]:
    """Returns each row's seed and first offset."""
    if isinstance(seed, Tensor):
        offsets = offset.tolist() if isinstance(offset, Tensor) else [0] * rows
        return list(zip(seed.tolist(), offsets, strict=True))
    seed = fresh_seed() if seed is None else seed
    return [(seed, int(offset or 0) + row * places) for row in range(rows)]


@formula()
def chain_speculative_sampling(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None,
    maybe_output_emitted_draft_token_num: Tensor | None,
    seed: Tensor | int | None,
    offset: Tensor | int | None,
) -> tuple[Tensor, ...]:
    (rows, places, size), device = target_probs.shape, target_probs.device
    streams = _streams(seed, offset, rows, places)
    ids = torch.nn.functional.pad(draft_token_ids.long(), (0, 1), value=-1)
    is_draft = ((ids >= 0) & (ids < size)).cumprod(1).bool()
    drafted = ids.clamp(0, size - 1)[:, :-1, None]
    draft, target = (_weights(x.gather(2, drafted)[..., 0]) for x in (draft_probs, target_probs))
    numbers = [uniform(s, first + i + ACCEPTING) for s, first in streams for i in range(places - 1)]
    is_lucky = draft.new_tensor(numbers).view(draft.shape) * draft < target
    passes = is_draft[:, :-1] & (target > 0) & (is_lucky | (target >= draft))
    accepted, emitted = passes.sum(1), passes.cumprod(1).sum(1)

    row = torch.arange(rows, device=device)
    weights = _weights(target_probs[row, emitted])
    if places > 1:
        rejected = _weights(draft_probs[row, emitted.clamp(max=places - 2)])
        residual = (weights - rejected * is_draft[row, emitted, None]).clamp(min=0)
        weights = torch.where(residual.sum(1, keepdim=True) > 0, residual, weights)
    ends = zip(streams, emitted.tolist(), strict=True)
    drawn = pick(weights, [uniform(s, first + end + DRAWING) for (s, first), end in ends])
    tokens = ids.masked_fill(torch.arange(places, device=device) > emitted[:, None], -1)

    if maybe_output_accepted_token_num is not None:
        accepted = accepted + maybe_output_accepted_token_num
    tokens = tokens.scatter(1, emitted[:, None], drawn[:, None])
    if maybe_output_emitted_draft_token_num is not None:
        emitted = emitted + maybe_output_emitted_draft_token_num
    return accepted, emitted, tokens, accepted, emitted
