"""Sorting routes by expert, and summing the experts' results. Nothing waits for the device."""

import torch
from torch import Tensor

from infini.backends.aten.formulas import formula, widened
from infini.contracts.moe_layout import MAX_SWAPPED_ROUTES, SCALE_BLOCK


def _within(ids: Tensor, limit: int) -> Tensor:
    """Replaces every id that is not from 0 to `limit - 1` with `limit`."""
    ids = ids.long()
    return torch.where((ids >= 0) & (ids < limit), ids, limit)


def _mapped(ids: Tensor, expert_map: Tensor) -> Tensor:
    """Maps the ids, and gives -1 for an id outside the map."""
    return torch.cat([expert_map, expert_map.new_full((1,), -1)])[_within(ids, len(expert_map))]


def _offsets(counts: Tensor, multiple: int = 1) -> Tensor:
    """Returns the prefix sums of the counts, from 0, with each count rounded up to `multiple`."""
    return torch.cat([counts.new_zeros(1), (counts + -counts % multiple).cumsum(0)])


def _sort(ids: Tensor, num_experts: int, multiple: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the routes by expert, with each expert's range padded to `multiple`.

    Returns each expert's count, the offsets of the ranges, and each route's sorted position.
    Dropped routes all get the position at which the last range ends.
    """
    experts, routes = _within(ids.flatten(), num_experts).sort(stable=True)
    counts = experts.new_zeros(num_experts + 1).scatter_add_(0, experts, torch.ones_like(experts))
    counts = counts[:num_experts]
    offsets = _offsets(counts, multiple)
    padding = offsets - _offsets(counts)
    places = (torch.arange(len(routes), device=ids.device) + padding[experts]).minimum(offsets[-1])
    return counts, offsets, torch.empty_like(routes).scatter_(0, routes, places)


def _placed(values: Tensor, places: Tensor, end: Tensor, length: int, filler: int) -> Tensor:
    """Returns a tensor of `filler`, with each value at its place if that is before `end`."""
    places = places.masked_fill(places == end, length)
    return values.new_full((length + 1,), filler).scatter_(0, places, values)[:length]


@formula()
def moe_align_block_size(
    topk_ids: Tensor,
    expert_map: Tensor | None,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    ids = topk_ids if expert_map is None else _mapped(topk_ids, expert_map)
    _, offsets, places = _sort(ids, num_experts, block_size)
    routes, end = torch.arange(len(places), device=ids.device), offsets[-1:]
    starts = torch.arange(len(experts_ids), device=ids.device) * block_size
    owners = torch.searchsorted(offsets[1:], starts, right=True).masked_fill(starts >= end, -1)
    return _placed(routes, places, end, len(sorted_token_ids), len(routes)), owners, end


@formula()
def get_cutlass_moe_mm_data(
    topk_ids: Tensor,
    num_experts: int,
    n: int,
    k: int,
    is_gated: bool,
    blockscale_offsets: Tensor | None,
) -> tuple[Tensor | None, ...]:
    counts, offsets, places = _sort(topk_ids, num_experts, 1)
    is_swapped = len(places) <= MAX_SWAPPED_ROUTES and blockscale_offsets is None

    def problem_sizes(width: int, depth: int) -> Tensor:
        widths, depths = torch.full_like(counts, width), torch.full_like(counts, depth)
        return torch.stack([widths, counts, depths] if is_swapped else [counts, widths, depths], 1)

    tokens = torch.arange(len(places), device=places.device) // max(topk_ids.shape[1], 1)
    return (
        offsets,
        problem_sizes(2 * n if is_gated else n, k),
        problem_sizes(k, n),
        _placed(tokens, places, offsets[-1:], len(places), 0),
        places,
        None if blockscale_offsets is None else _offsets(counts, SCALE_BLOCK),
    )


@formula()
def moe_sum(input: Tensor, topk_ids: Tensor | None, expert_map: Tensor | None) -> Tensor:
    if topk_ids is not None:
        experts = topk_ids if expert_map is None else _mapped(topk_ids, expert_map)
        input = input.masked_fill(experts[..., None] < 0, 0)
    return widened(input).sum(1)
