"""Summing the experts' results for each token."""

import triton.language as tl

from infini.backends.triton.language import kernel, load, store, this_task, two_sum, widen
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program
from infini.core.integers import ceil_div, power_of_two
from infini.core.tensor import Tensor


@implements("moe_sum")
def moe_sum(
    program: Program,
    input: Tensor,
    topk_ids: Tensor | None,
    expert_map: Tensor | None,
    output: Tensor,
) -> None:
    experts = expert_map.size if expert_map else None
    sum_terms(program, input, topk_ids, experts, expert_map, output)


def sum_terms(
    program: Program,
    input: Tensor,
    topk_ids: Tensor | None,
    experts: int | None,
    expert_map: Tensor | None,
    output: Tensor,
) -> None:
    """Plans `moe_sum`, and also skips the terms whose ids are `experts` or more."""
    tokens, terms, width = input.shape
    tile = min(power_of_two(width), program.limits.tile // 2)
    program.launch(
        _sum_terms,
        tokens * ceil_div(width, tile),
        input=input,
        ids=topk_ids,
        expert_map=expert_map,
        experts=experts,
        out=output,
        width=width,
        terms=terms,
        UNROLLED=min(max(terms, 1), 8),
        TILE=tile,
    )


# fmt: off
@kernel("ids", "expert_map")
def _sum_terms(
    first_task, terms, width, experts,
    input, input_stride0, input_stride1, input_stride2,
    ids, ids_stride0, ids_stride1,
    expert_map, expert_map_stride0,
    out, out_stride0, out_stride1,
    UNROLLED: tl.constexpr, TILE: tl.constexpr, INDEX: tl.constexpr,
):
    task, tiles = this_task(first_task, INDEX), tl.cdiv(width, TILE)
    token = task // tiles
    column = task % tiles * TILE + tl.arange(0, TILE)
    input += token * input_stride0 + column * input_stride2
    total = widen(tl.zeros((TILE,), input.dtype.element_ty))
    part = tl.zeros_like(total)
    for first in range(0, terms, UNROLLED):
        for step in tl.static_range(UNROLLED):  # Unrolling keeps several loads in flight at once.
            term = tl.full((), step, INDEX) + first
            is_kept = term < terms
            if ids is not None:
                expert = tl.load(ids + token * ids_stride0 + term * ids_stride1, is_kept)
                is_kept = is_kept & (expert >= 0)
                if experts is not None:
                    is_kept = is_kept & (expert < experts)
                if expert_map is not None:
                    mapped = tl.load(expert_map + expert.to(INDEX) * expert_map_stride0, is_kept)
                    is_kept = is_kept & (mapped >= 0)
            part += load(input + term * input_stride1, column < tl.where(is_kept, width, 0))
        total, part = two_sum(total, part)
    store(out + token * out_stride0 + column * out_stride1, total, column < width)
# fmt: on
