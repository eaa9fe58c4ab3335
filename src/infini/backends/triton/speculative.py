"""Speculative sampling. A program handles a row of probabilities, or one sequence's drafts."""

import triton
import triton.language as tl

from infini.backends.triton.candidates import (
    LEAST_WEIGHT,
    find_floor,
    keep_largest,
    list_row,
    seek,
    survey,
    weigh_list,
    weigh_row,
    weight_of,
)
from infini.backends.triton.language import kernel, load, store, this_task
from infini.backends.triton.launch import Computed
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program, exactly
from infini.backends.triton.ranking import key_of, value_of
from infini.backends.triton.sampling import (
    FRESH_SEED,
    programs_for,
    row_arguments,
    shared,
    uniform,
    whole,
)
from infini.contracts.sampling import Filter
from infini.contracts.speculative import ACCEPTING, DRAWING
from infini.core import dtypes
from infini.core.errors import Declined
from infini.core.integers import power_of_two
from infini.core.tensor import Number, Tensor

_ACCEPTING, _DRAWING = map(tl.constexpr, (ACCEPTING, DRAWING))


@implements("top_k_renorm_probs", in_place=["probs"])
def top_k_renorm_probs(program: Program, probs: Tensor, top_k: Filter, out: Tensor) -> None:
    _plan_renorm(program, probs, top_k, out, weighted=False)


@implements("top_p_renorm_probs", in_place=["probs"])
def top_p_renorm_probs(program: Program, probs: Tensor, top_p: Filter, out: Tensor) -> None:
    _plan_renorm(program, probs, top_p, out, weighted=True)


def _plan_renorm(
    program: Program, probs: Tensor, limit: Filter, out: Tensor, weighted: bool
) -> None:
    count, size = probs.shape
    programs = programs_for(count, size)
    program.launch(
        _renormalize,
        programs,
        **row_arguments(program, probs, programs, "probs"),
        programs=programs,
        count=count,
        limits=program.on_device(limit) if isinstance(limit, Tensor) else None,
        shared_limit=Computed(shared(limit), lambda x: float(min(max(x, 0), size))),
        out=out,
        WEIGHTED=weighted,
    )


@implements("chain_speculative_sampling")
def chain_speculative_sampling(
    program: Program,
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None,
    maybe_output_emitted_draft_token_num: Tensor | None,
    seed: Tensor | Number | None,
    offset: Tensor | Number | None,
    out: Tensor,
    accepted_token_num: Tensor | None,
    emitted_draft_token_num: Tensor | None,
) -> None:
    if dtypes.float64 in (draft_probs.dtype, target_probs.dtype):
        raise Declined("the kernel has no float64")
    rows, places, size = target_probs.shape
    block = min(max(power_of_two(size), 256), program.limits.max_row // 2)
    program.launch(
        _verify,
        rows,
        warps=max(block // 512, 4),
        drafts=places - 1,
        size=size,
        seed=exactly(seed, dtypes.int64) if isinstance(seed, Number) else FRESH_SEED,
        offset=exactly(shared(offset), dtypes.int64),
        seeds=seed if isinstance(seed, Tensor) else None,
        offsets=offset if isinstance(offset, Tensor) else None,
        draft_probs=draft_probs,
        target_probs=target_probs,
        ids=draft_token_ids,
        out=out,
        accepted_sum=maybe_output_accepted_token_num,
        emitted_sum=maybe_output_emitted_draft_token_num,
        accepted_num=accepted_token_num,
        emitted_num=emitted_draft_token_num,
        BLOCK=block,
    )


# fmt: off
@kernel("programs", "count", "limits")
def _renormalize(
    first_task, programs, count, size, keys, ids, limits, limits_stride0, shared_limit,
    probs, probs_stride0, probs_stride1, out, out_stride0, out_stride1,
    WEIGHTED: tl.constexpr, BLOCK: tl.constexpr, LISTED: tl.constexpr, INDEX: tl.constexpr,
):
    """Keeps the largest probabilities of each row, zeroes the others, and renormalises.

    A limit is a fraction of the total weight (top-p) if `WEIGHTED`, and otherwise a token count.
    """
    task = this_task(first_task, INDEX)
    keys += task * size
    ids += task * size
    number = task
    while number < count:
        row, results = probs + number * probs_stride0, out + number * out_stride0
        limit = shared_limit
        if limits is not None:
            limit = load(limits + number * limits_stride0, True).to(tl.float32)
        if (limit < 1) if WEIGHTED else (limit > 0) & (limit < size):
            listed = _list_kept(
                row, probs_stride1, size, limit, keys, ids, WEIGHTED, BLOCK, LISTED, INDEX
            )
            scale = 1 / tl.maximum(weigh_list(keys, listed, 0, 1.0, LISTED, True), LEAST_WEIGHT)
            for first in range(0, size, BLOCK):
                token = first + tl.arange(0, BLOCK).to(INDEX)
                store(results + token * out_stride1, tl.zeros((BLOCK,), tl.float32), token < size)
            tl.debug_barrier()
            for start in range(0, listed, LISTED):
                place = start + tl.arange(0, LISTED)
                kept = tl.load(ids + place, place < listed, other=0).to(INDEX)
                weight = value_of(tl.load(keys + place, place < listed, other=0))
                store(results + kept * out_stride1, weight * scale, place < listed)
            tl.debug_barrier()
        else:
            total = weigh_row(row, probs_stride1, size, 0, 1.0, BLOCK, INDEX, True)
            scale = 1 / tl.maximum(total, LEAST_WEIGHT)
            for first in range(0, size, BLOCK):
                token = first + tl.arange(0, BLOCK).to(INDEX)
                weights = weight_of(load(row + token * probs_stride1, token < size))
                store(results + token * out_stride1, weights * scale, token < size)
        number += programs


@triton.jit
def _list_kept(
    row, stride, size, limit, keys, ids,
    WEIGHTED: tl.constexpr, BLOCK: tl.constexpr, LISTED: tl.constexpr, INDEX: tl.constexpr,
):
    maxima, top, _ = survey(row, stride, size, BLOCK, INDEX, True)
    if WEIGHTED:
        total = weigh_row(row, stride, size, top, 1.0, BLOCK, INDEX, True)
        wanted = tl.maximum(limit, 0.0) * total
        # The tokens below this floor add up to at most half of the weight that top-p removes.
        floor = key_of((total - wanted) / (2 * size))
    else:
        wanted = limit
        floor = find_floor(maxima, top, limit, 1.0, 0.0, size, 1.0)
    floor = tl.maximum(floor, key_of(tl.full((), LEAST_WEIGHT, tl.float32)))
    listed = list_row(row, stride, size, floor, keys, ids, BLOCK, INDEX, True)
    if listed > 1:
        # A `wanted` of 0 would need no token at all, while `LEAST_WEIGHT` keeps just the largest.
        wanted = tl.maximum(wanted, LEAST_WEIGHT)
        listed = keep_largest(
            keys, ids, listed, wanted, floor, top, 1.0 if WEIGHTED else None, LISTED, True
        )
    return listed


@kernel(
    "drafts", "seed", "offset", "seeds", "offsets", "ids", "ids_stride0", "out", "out_stride0",
    "accepted_sum", "emitted_sum", "accepted_num", "emitted_num",
)
def _verify(
    first_task, drafts, size, seed: tl.int64, offset: tl.int64,
    seeds, seeds_stride0, offsets, offsets_stride0,
    draft_probs, draft_probs_stride0, draft_probs_stride1, draft_probs_stride2,
    target_probs, target_probs_stride0, target_probs_stride1, target_probs_stride2,
    ids, ids_stride0, ids_stride1, out, out_stride0, out_stride1,
    accepted_sum, accepted_sum_stride0, emitted_sum, emitted_sum_stride0,
    accepted_num, accepted_num_stride0, emitted_num, emitted_num_stride0,
    BLOCK: tl.constexpr, INDEX: tl.constexpr,
):
    row = this_task(first_task, INDEX)
    draft_probs += row * draft_probs_stride0
    target_probs += row * target_probs_stride0
    ids += row * ids_stride0
    out += row * out_stride0
    if seeds is None:
        stream, first = seed, offset.to(tl.int64) + row.to(tl.int64) * (drafts + 1)
    else:
        stream, first = whole(seeds, seeds_stride0, row), whole(offsets, offsets_stride0, row)

    place, accepted, emitted = tl.zeros((), INDEX), tl.zeros((), INDEX), tl.zeros((), INDEX)
    present = tl.zeros((), INDEX)
    while place < drafts:
        token = tl.load(ids + place * ids_stride1).to(tl.int64)
        is_draft = (present == place) & (token >= 0) & (token < size)
        draft = draft_probs + place * draft_probs_stride1 + token * draft_probs_stride2
        target = target_probs + place * target_probs_stride1 + token * target_probs_stride2
        q, p = weight_of(load(draft, is_draft)), weight_of(load(target, is_draft))
        # `p >= q` is tested separately, because in float32 the random number may round to 1.
        passes = (p > 0) & ((p >= q) | (uniform(stream, first + place + _ACCEPTING) * q < p))
        is_emitted = passes & (emitted == place)
        tl.store(out + place * out_stride1, token.to(out.dtype.element_ty), is_emitted)
        tl.store(out + (place + 1) * out_stride1, -1, ~is_emitted)
        present += is_draft.to(INDEX)
        accepted += passes.to(INDEX)
        emitted += is_emitted.to(INDEX)
        place += 1

    drawn = _draw(
        draft_probs + emitted * draft_probs_stride1, draft_probs_stride2,
        target_probs + emitted * target_probs_stride1, target_probs_stride2,
        size, tl.where(emitted < present, size, 0),
        uniform(stream, first + emitted + _DRAWING), BLOCK, INDEX,
    )
    tl.store(out + emitted * out_stride1, drawn.to(out.dtype.element_ty))
    _count(accepted, row, accepted_sum, accepted_sum_stride0, accepted_num, accepted_num_stride0)
    _count(emitted, row, emitted_sum, emitted_sum_stride0, emitted_num, emitted_num_stride0)


@triton.jit
def _draw(
    draft, draft_stride, target, target_stride, size, draft_size, share,
    BLOCK: tl.constexpr, INDEX: tl.constexpr,
):
    """Samples a token from `max(target - draft, 0)`, or from `target` if that is all zeros.

    `share` is a uniform random number. `draft_size` is 0 if no draft token was rejected.
    """
    residuals, targets = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, size, BLOCK):
        token = start + tl.arange(0, BLOCK).to(INDEX)
        p = weight_of(load(target + token * target_stride, token < size))
        q = weight_of(load(draft + token * draft_stride, token < draft_size))
        residuals += tl.maximum(p - q, 0.0)
        targets += p
    residual = tl.sum(residuals, 0)
    draft_size = tl.where(residual > 0, draft_size, 0)
    point = share * tl.where(residual > 0, residual, tl.sum(targets, 0))

    found, first = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    while (first < size) & (point >= 0):
        place = first + tl.arange(0, BLOCK)
        p = weight_of(load(target + place.to(INDEX) * target_stride, place < size))
        q = weight_of(load(draft + place.to(INDEX) * draft_stride, place < draft_size))
        found, point = seek(point, found, tl.maximum(p - q, 0.0), place, size)
        first += BLOCK
    return found
# fmt: on


@triton.jit
def _count(count, row, total, total_stride, out, out_stride):
    result = count + whole(total, total_stride, row)
    tl.debug_barrier()  # Every thread must read the total before one thread overwrites it.
    if total is not None:
        tl.store(total + row * total_stride, result.to(total.dtype.element_ty))
    if out is not None:
        tl.store(out + row * out_stride, result.to(out.dtype.element_ty))
