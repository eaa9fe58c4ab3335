"""Sorts routes by expert. A route is one token's choice of one expert.

The sort takes two launches: one counts each expert's routes, and one writes them to their sorted
positions. In both, each program owns a few experts and scans all routes for theirs. So no atomics
are needed, and each expert's routes stay in order.
"""

from typing import Any

import triton
import triton.language as tl

from infini.backends.triton.language import kernel, this_task
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program
from infini.contracts.moe_layout import MAX_SWAPPED_ROUTES, SCALE_BLOCK
from infini.core import dtypes
from infini.core.errors import Declined
from infini.core.integers import ceil_div, power_of_two
from infini.core.tensor import Tensor

_SORTING_PROGRAMS = 64
"""The most programs that sort. Each reads every route, so further experts share programs."""
_MOST_EXPERTS = 4096


@implements("moe_align_block_size")
def moe_align_block_size(
    program: Program,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
) -> None:
    sorters, counted = _count(program, topk_ids, expert_map, num_experts)
    longest = max(sorted_token_ids.size, experts_ids.size)
    program.launch(
        _align,
        sorters + ceil_div(longest, counted["ROUTES"] * counted["OWNED"]),
        **counted,
        expert_map=expert_map,
        block_size=block_size,
        entries=sorted_token_ids,
        entry_count=sorted_token_ids.size,
        owners=experts_ids,
        owner_count=experts_ids.size,
        length=num_tokens_post_pad,
        EXPERTS=power_of_two(num_experts),
    )


@implements("get_cutlass_moe_mm_data")
def get_cutlass_moe_mm_data(
    program: Program,
    topk_ids: Tensor,
    num_experts: int,
    n: int,
    k: int,
    is_gated: bool,
    expert_offsets: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    input_permutation: Tensor,
    output_permutation: Tensor,
    blockscale_offsets: Tensor | None,
) -> None:
    sorters, counted = _count(program, topk_ids, None, num_experts)
    program.launch(
        _describe_products,
        sorters + ceil_div(topk_ids.size, counted["ROUTES"] * counted["OWNED"]),
        **counted,
        choices=topk_ids.shape[1],
        n=n,
        first_n=2 * n if is_gated else n,
        k=k,
        count_column=int(topk_ids.size <= MAX_SWAPPED_ROUTES and blockscale_offsets is None),
        offsets=expert_offsets,
        scale_offsets=blockscale_offsets,
        sizes1=problem_sizes1,
        sizes2=problem_sizes2,
        tokens=input_permutation,
        places=output_permutation,
        SCALE_BLOCK=SCALE_BLOCK,
        EXPERTS=power_of_two(num_experts),
    )


def _count(
    program: Program, ids: Tensor, expert_map: Tensor | None, experts: int
) -> tuple[int, dict[str, Any]]:
    """Plans the launch that counts each expert's routes.

    Returns the number of sorting programs, and the arguments that the second launch shares.
    """
    if experts > _MOST_EXPERTS:
        raise Declined(f"there are more than {_MOST_EXPERTS} experts")
    if ids.shape[0] == 1 or ids.strides[0] == ids.shape[1] * ids.strides[1]:
        ids = ids.view((ids.size, 1), (ids.strides[1], 0))
    owned = power_of_two(ceil_div(experts, _SORTING_PROGRAMS))
    arguments: dict[str, Any] = {
        "warps": 8,
        "ids": ids,
        "routes": ids.size,
        "experts": experts,
        "counts": program.buffer(dtypes.int32, (experts,)),
        "COLUMNS": max(ids.shape[1], 1),
        "OWNED": owned,
        "ROUTES": 2 * program.limits.tile // owned,
    }
    program.launch(_count_routes, ceil_div(experts, owned), expert_map=expert_map, **arguments)
    return ceil_div(experts, owned), arguments


# fmt: off
@triton.jit
def _experts_of(
    route, routes, experts, ids, stride0, stride1, expert_map, map_stride, COLUMNS: tl.constexpr
):
    """Returns each route's expert, or -1 for a route that is dropped or does not exist."""
    expert = tl.load(ids + route // COLUMNS * stride0 + route % COLUMNS * stride1, route < routes)
    is_kept = (route < routes) & (expert >= 0) & (expert < experts)
    if expert_map is not None:
        expert = tl.load(expert_map + expert.to(route.dtype) * map_stride, is_kept)
        is_kept = is_kept & (expert >= 0) & (expert < experts)
    return tl.where(is_kept, expert, -1).to(tl.int32)


@triton.jit
def _starts(counts, experts, owned, multiple, EXPERTS: tl.constexpr, OWNED: tl.constexpr):
    """Lays out the experts' ranges end to end, with each count rounded up to `multiple`.

    Returns the starts of the `owned` experts' ranges, their unrounded counts, and the end of the
    last expert's range.
    """
    expert = tl.arange(0, EXPERTS)
    rooms = _rounded_up(tl.load(counts + expert, expert < experts, other=0), multiple)
    before = tl.sum(tl.where(expert < tl.min(owned, 0), rooms, 0), 0)
    count = tl.load(counts + owned, owned < experts, other=0)
    room = _rounded_up(count, multiple)
    if OWNED > 1:
        before += tl.cumsum(room, 0) - room
    return before + tl.zeros_like(count), count, tl.sum(rooms, 0)


@triton.jit
def _rounded_up(count, multiple):
    return count + (multiple - count % multiple) % multiple


@triton.jit
def _place_routes(expert, owned, cursors):
    """Assigns sorted positions to a block of routes.

    Returns, for each owned expert, a mask of its routes, their positions, and its advanced cursor.
    """
    is_own = expert[None, :] == owned[:, None]
    place = cursors[:, None] + tl.cumsum(is_own.to(tl.int32), 1) - 1
    return is_own, place, cursors + tl.sum(is_own.to(tl.int32), 1)


@kernel("routes")
def _count_routes(
    first_task, routes, experts, counts,
    ids, ids_stride0, ids_stride1,
    expert_map, expert_map_stride0,
    COLUMNS: tl.constexpr, OWNED: tl.constexpr, ROUTES: tl.constexpr, INDEX: tl.constexpr,
):
    owned = this_task(first_task, tl.int32) * OWNED + tl.arange(0, OWNED)
    found = tl.zeros((OWNED, ROUTES), tl.int32)
    for first in range(0, routes, ROUTES):
        expert = _experts_of(
            first + tl.arange(0, ROUTES).to(INDEX), routes, experts,
            ids, ids_stride0, ids_stride1, expert_map, expert_map_stride0, COLUMNS,
        )
        found += (expert[None, :] == owned[:, None]).to(tl.int32)
    tl.store(counts + owned, tl.sum(found, 1), owned < experts)


@kernel("routes", "entry_count", "owner_count")
def _align(
    first_task, routes, entry_count, owner_count, experts, block_size, counts, length,
    ids, ids_stride0, ids_stride1,
    expert_map, expert_map_stride0,
    entries, entries_stride0,
    owners, owners_stride0,
    COLUMNS: tl.constexpr, OWNED: tl.constexpr, ROUTES: tl.constexpr, EXPERTS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Writes the sorted, padded routes and the expert of each block.

    The programs after those that own experts fill the unused ends of both lists.
    """
    task = this_task(first_task, tl.int32)
    owned = task * OWNED + tl.arange(0, OWNED)
    start, count, end = _starts(counts, experts, owned, block_size, EXPERTS, OWNED)
    if task == 0:
        tl.store(length, end)
    spare = task.to(INDEX) - tl.cdiv(experts, OWNED)
    if spare >= 0:
        unused = spare * (OWNED * ROUTES) + tl.arange(0, OWNED * ROUTES)
        is_unused_entry = (unused >= end) & (unused < entry_count)
        tl.store(entries + unused * entries_stride0, routes, is_unused_entry)
        is_unused_block = (unused >= end // block_size) & (unused < owner_count)
        tl.store(owners + unused * owners_stride0, -1, is_unused_block)
    elif tl.max(count, 0) > 0:
        lane = tl.arange(0, ROUTES).to(INDEX)
        cursors = start
        for first in range(0, routes, ROUTES):
            expert = _experts_of(
                first + lane, routes, experts,
                ids, ids_stride0, ids_stride1, expert_map, expert_map_stride0, COLUMNS,
            )
            is_own, place, cursors = _place_routes(expert, owned, cursors)
            tl.store(entries + place.to(INDEX) * entries_stride0, (first + lane)[None, :], is_own)

        room = _rounded_up(count, block_size)
        for first in range(0, tl.max(room - count, 0), ROUTES):
            padding = (first + lane)[None, :]
            places = entries + ((start + count)[:, None] + padding) * entries_stride0
            tl.store(places, routes, padding < (room - count)[:, None])
        for first in range(0, tl.max(room, 0) // block_size, ROUTES):
            block = (first + lane)[None, :]
            blocks = owners + ((start // block_size)[:, None] + block) * owners_stride0
            tl.store(blocks, owned[:, None], block < (room // block_size)[:, None])


@kernel("routes", "count_column")
def _describe_products(
    first_task, routes, count_column, choices, experts, n, first_n, k, counts,
    ids, ids_stride0, ids_stride1,
    offsets, offsets_stride0,
    scale_offsets, scale_offsets_stride0,
    sizes1, sizes1_stride0, sizes1_stride1,
    sizes2, sizes2_stride0, sizes2_stride1,
    tokens, tokens_stride0,
    places, places_stride0,
    SCALE_BLOCK: tl.constexpr, COLUMNS: tl.constexpr, OWNED: tl.constexpr, ROUTES: tl.constexpr,
    EXPERTS: tl.constexpr, INDEX: tl.constexpr,
):
    """Writes the offsets, problem sizes and permutations of the experts' matrix products.

    The programs after those that own experts fill in the entries of the dropped routes.
    """
    task = this_task(first_task, tl.int32)
    owned = task * OWNED + tl.arange(0, OWNED)
    start, count, end = _starts(counts, experts, owned, 1, EXPERTS, OWNED)
    spare = task.to(INDEX) - tl.cdiv(experts, OWNED)
    if spare >= 0:
        route = spare * (OWNED * ROUTES) + tl.arange(0, OWNED * ROUTES)
        fate = _experts_of(route, routes, experts, ids, ids_stride0, ids_stride1, None, 0, COLUMNS)
        tl.store(places + route * places_stride0, end, (route < routes) & (fate < 0))
        tl.store(tokens + route * tokens_stride0, 0, (route < routes) & (route >= end))
        return

    row, is_owned = owned.to(INDEX), owned < experts
    _store_totals(offsets, offsets_stride0, row, is_owned, start + count)
    if scale_offsets is not None:
        scale_start, _, _ = _starts(counts, experts, owned, SCALE_BLOCK, EXPERTS, OWNED)
        scale_end = scale_start + _rounded_up(count, SCALE_BLOCK)
        _store_totals(scale_offsets, scale_offsets_stride0, row, is_owned, scale_end)
    column = count_column.to(INDEX)
    _store_sizes(sizes1 + row * sizes1_stride0, sizes1_stride1, is_owned, column, count, first_n, k)
    _store_sizes(sizes2 + row * sizes2_stride0, sizes2_stride1, is_owned, column, count, k, n)
    cursors = start
    for first in range(0, tl.where(tl.max(count, 0) > 0, routes, 0), ROUTES):
        some = first + tl.arange(0, ROUTES).to(INDEX)
        expert = _experts_of(some, routes, experts, ids, ids_stride0, ids_stride1, None, 0, COLUMNS)
        is_own, place, cursors = _place_routes(expert, owned, cursors)
        each = tl.broadcast_to(some[None, :], (OWNED, ROUTES))
        tl.store(places + each * places_stride0, place, is_own)
        tl.store(tokens + place.to(INDEX) * tokens_stride0, (some // choices)[None, :], is_own)
# fmt: on


@triton.jit
def _store_totals(totals, stride, row, is_row, ends):
    tl.store(totals + row * stride, 0, row == 0)
    tl.store(totals + (row + 1) * stride, ends, is_row)


@triton.jit
def _store_sizes(rows, stride, is_row, count_column, count, width, depth):
    tl.store(rows + count_column * stride, count, is_row)
    tl.store(rows + (1 - count_column) * stride, width, is_row)
    tl.store(rows + stride + stride, depth, is_row)
