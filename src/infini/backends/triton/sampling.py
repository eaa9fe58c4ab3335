"""Drawing tokens from logits, without a sort.

A program takes a row. It finds a floor below which no token can survive the filters, and lists the
candidates above it, in the order of their ids. Each filter then bisects for its threshold among
these, usually few, and shortens the list.
"""

import os
from typing import Any

import triton
import triton.language as tl

from infini.backends.triton.language import kernel, load, this_task
from infini.backends.triton.launch import Computed
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program, exactly
from infini.backends.triton.ranking import ABSENT, INFINITY, MINUS_INFINITY, key_of, value_of
from infini.contracts.sampling import SMALLEST_P, TEMPERATURES, Filter
from infini.core import dtypes
from infini.core.errors import Declined
from infini.core.integers import power_of_two
from infini.core.tensor import Number, Tensor, constant

_MOST_CANDIDATES = 1 << 24
"""In scratch memory at a time. Beyond that, programs take several rows each."""
_LISTED = 1024
"""The candidates that a program takes at a time."""


@implements("top_k_top_p_sampling_from_logits")
def top_k_top_p_sampling_from_logits(
    program: Program,
    logits: Tensor,
    top_k: Filter,
    top_p: Filter,
    indices: Tensor | None,
    filter_apply_order: str,
    seed: Number | None,
    offset: Number | None,
    out: Tensor,
) -> None:
    size = logits.shape[1]
    programs = min(out.size, _MOST_CANDIDATES // size)
    fresh = Computed(constant(0), lambda _: int.from_bytes(os.urandom(8), "little", signed=True))
    program.launch(
        _sample,
        programs,
        **_row_arguments(program, logits, programs),
        programs=programs,
        count=out.size,
        row_count=logits.shape[0],
        seed=fresh if seed is None else exactly(seed, dtypes.int64),
        offset=exactly(offset or constant(0), dtypes.int64),
        top_k=program.on_device(top_k) if isinstance(top_k, Tensor) else None,
        top_p=program.on_device(top_p) if isinstance(top_p, Tensor) else None,
        shared_k=Computed(_shared(top_k), lambda k: int(k) if 0 < k < size else size),
        shared_p=Computed(_shared(top_p), lambda p: max(p, SMALLEST_P) if 0 < p < 1 else 1.0),
        indices=indices,
        out=out,
        JOINT=filter_apply_order == "joint",
    )


def _shared(given: Filter) -> Number:
    """Returns the filter for all rows, which is 0 if there is none."""
    return given if isinstance(given, Number) else constant(0)


@implements("random_sample_infinilm")
def random_sample_infinilm(
    program: Program,
    logits: Tensor,
    random_val: Number,
    topp: Number,
    topk: Number,
    temperature: Number,
    out: Tensor,
) -> None:
    size, (coldest, hottest) = logits.size, TEMPERATURES
    program.launch(
        _sample_by_rank,
        1,
        **_row_arguments(program, logits.unsqueeze(0), 1),
        point=random_val,
        p=Computed(topp, lambda p: float(min(p, 1))),
        k=Computed(topk, lambda k: int(min(k, size))),
        inv_temperature=Computed(
            temperature, lambda t: 1 / min(max(t, coldest), hottest) if t else 0.0
        ),
        out=out,
    )


def _row_arguments(program: Program, logits: Tensor, programs: int) -> dict[str, Any]:
    if logits.dtype is dtypes.float64:
        raise Declined("the kernel has no float64")
    size = logits.shape[1]
    # Listing a block passes an address for each token through shared memory.
    widest = min(program.limits.max_row, power_of_two(program.limits.shared_memory // 16))
    block = min(max(power_of_two(size), 256), widest)
    return {
        "warps": max(block // 512, 4),
        "logits": logits,
        "size": size,
        "keys": program.buffer(dtypes.int32, (programs, size)),
        "ids": program.buffer(dtypes.int32, (programs, size)),
        "BLOCK": block,
        "LISTED": min(block, _LISTED),
    }


# fmt: off
@kernel("programs", "count", "row_count", "seed", "offset", "shared_k")
def _sample(
    first_task, programs, count, row_count, size, seed: tl.int64, offset: tl.int64, keys, ids,
    logits, logits_stride0, logits_stride1,
    top_k, top_k_stride0, shared_k,
    top_p, top_p_stride0, shared_p,
    indices, indices_stride0,
    out, out_stride0,
    JOINT: tl.constexpr, BLOCK: tl.constexpr, LISTED: tl.constexpr, INDEX: tl.constexpr,
):
    task = this_task(first_task, INDEX)
    keys += task * size
    ids += task * size
    number = task
    while number < count:
        source = number if indices is None else tl.load(indices + number * indices_stride0)
        has_row = (source >= 0) & (source < row_count)
        row = logits + tl.where(has_row, source, 0).to(INDEX) * logits_stride0
        k = shared_k
        if top_k is not None:
            given = tl.load(top_k + number * top_k_stride0)
            k = tl.where((given > 0) & (given < size), given, size).to(tl.int32)
        p = shared_p
        if top_p is not None:
            share = load(top_p + number * top_p_stride0, True)
            p = tl.where((share > 0) & (share < 1), share, 1.0).to(tl.float32)

        maxima, top, token = _survey(row, logits_stride1, size, BLOCK, INDEX)
        if (k > 1) & (tl.abs(top) < INFINITY):
            whole_row = 0.0
            if (p < 1) & ((k == size) | JOINT):
                whole_row = _weigh_row(row, logits_stride1, size, top, 1.0, BLOCK, INDEX)
            floor = _floor(maxima, top, k, p, whole_row, size, 1.0)
            listed = _list_row(row, logits_stride1, size, floor, keys, ids, BLOCK, INDEX)
            if k < listed:
                listed = _keep_largest(keys, ids, listed, k, floor, top, None, LISTED)
            total = _weigh_list(keys, listed, top, 1.0, LISTED)
            wanted = p * tl.where(whole_row > 0, whole_row, total)
            if (p < 1) & (wanted < total):
                listed = _keep_largest(keys, ids, listed, wanted, floor, top, 1.0, LISTED)
                total = _weigh_list(keys, listed, top, 1.0, LISTED)
            point = _uniform(seed, offset.to(tl.int64) + number) * total
            token = tl.load(ids + _place_of(point, keys, listed, top, LISTED))
            tl.debug_barrier()
        token = tl.where(has_row, token, 0)
        tl.store(out + number * out_stride0, token.to(out.dtype.element_ty))
        number += programs


@kernel("k")
def _sample_by_rank(
    first_task, size, point, p, k, inv_temperature, keys, ids, logits, logits_stride1, out,
    BLOCK: tl.constexpr, LISTED: tl.constexpr, INDEX: tl.constexpr,
):
    maxima, top, token = _survey(logits, logits_stride1, size, BLOCK, INDEX)
    if (k > 1) & (point > 0) & (p > 0) & (inv_temperature > 0) & (tl.abs(top) < INFINITY):
        kept = _weigh_row(logits, logits_stride1, size, top, inv_temperature, BLOCK, INDEX)
        floor = _floor(maxima, top, k, point * p, kept, size, inv_temperature)
        listed = _list_row(logits, logits_stride1, size, floor, keys, ids, BLOCK, INDEX)
        kept *= p
        if k < size:
            listed = _keep_largest(keys, ids, listed, k, floor, top, None, LISTED)
            kept = tl.minimum(kept, _weigh_list(keys, listed, top, inv_temperature, LISTED))
        # The entry at which the running total reaches a point is the last of the fewest that do.
        listed = _keep_largest(keys, ids, listed, point * kept, floor, top, inv_temperature, LISTED)
        token = tl.load(ids + _last_smallest(keys, listed, LISTED))
    tl.store(out, token.to(out.dtype.element_ty))
# fmt: on


@triton.jit
def _row_keys(row, stride, size, first, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    token = first + tl.arange(0, BLOCK)
    x = load(row + token.to(INDEX) * stride, token < size)
    return token, tl.where(token < size, key_of(x), ABSENT)


@triton.jit
def _listed_keys(keys, listed, first, LISTED: tl.constexpr):
    place = first + tl.arange(0, LISTED)
    return place, tl.load(keys + place, place < listed, other=ABSENT)


@triton.jit
def _weight(key, top, inv_temperature):
    return tl.exp((value_of(key) - value_of(top)) * inv_temperature)


@triton.jit
def _survey(row, stride, size, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    """The largest key in each lane, the largest of all, and the first token that has it."""
    maxima = tl.full((BLOCK,), ABSENT, tl.int32)
    holders = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, size, BLOCK):
        token, key = _row_keys(row, stride, size, first, BLOCK, INDEX)
        holders = tl.where(key > maxima, token, holders)
        maxima = tl.maximum(maxima, key)
    top = tl.max(maxima, 0)
    return maxima, top, tl.min(tl.where(maxima == top, holders, size), 0)


@triton.jit
def _weigh_row(row, stride, size, top, inv_temperature, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    totals = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, size, BLOCK):
        _, key = _row_keys(row, stride, size, first, BLOCK, INDEX)
        totals += _weight(key, top, inv_temperature)
    return tl.sum(totals, 0)


@triton.jit
def _middle(low, high):
    """Rounded up, and without overflow."""
    return (low >> 1) + (high >> 1) + ((low | high) & 1)


@triton.jit
def _floor(maxima, top, k, p, whole_row, size, inv_temperature):
    """A key that the `k` largest reach, or if that is all, those that make up the share `p`."""
    floor = tl.full((), MINUS_INFINITY + 1, tl.int32)
    if k < size:
        # If k lanes reach a key, k tokens do. It is enough to get within a factor of two in count.
        high = top
        while floor < high:
            middle = _middle(floor, high)
            reached = tl.sum((maxima >= middle).to(tl.int32), 0)
            floor = tl.where(reached >= k, middle, floor)
            high = tl.where(reached > 2 * k, high, tl.where(reached >= k, middle, middle - 1))
    elif p < 1:
        # All the tokens that weigh less than this make up half of what is cut off, at most.
        least_weight = (1 - p) * whole_row / (2 * size)
        floor = tl.maximum(floor, key_of(value_of(top) + tl.log(least_weight) / inv_temperature))
    return floor


@triton.jit
def _append(keys, ids, listed, key, token, is_kept):
    """Returns the new length of the list."""
    count = tl.sum(is_kept.to(tl.int32), 0)
    if count > 0:
        place = listed + tl.cumsum(is_kept.to(tl.int32), 0) - 1
        tl.store(keys + place, key, is_kept)
        tl.store(ids + place, token, is_kept)
    return listed + count


@triton.jit
def _list_row(row, stride, size, floor, keys, ids, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    listed = tl.zeros((), tl.int32)
    for first in range(0, size, BLOCK):
        token, key = _row_keys(row, stride, size, first, BLOCK, INDEX)
        listed = _append(keys, ids, listed, key, token, key >= floor)
    tl.debug_barrier()
    return listed


@triton.jit
def _weigh_list(keys, listed, top, inv_temperature, LISTED: tl.constexpr):
    totals = tl.zeros((LISTED,), tl.float32)
    for first in range(0, listed, LISTED):
        _, key = _listed_keys(keys, listed, first, LISTED)
        totals += _weight(key, top, inv_temperature)
    return tl.sum(totals, 0)


@triton.jit
def _keep_largest(keys, ids, listed, wanted, floor, top, inv_temperature, LISTED: tl.constexpr):
    """Keeps the fewest of the largest whose weight reaches `wanted`, or without an
    `inv_temperature`, whose count does. Among equals these are the first. Returns their number."""
    low, high = floor, top
    above = tl.zeros((), tl.float32)  # The weight of the keys beyond `high`.
    while low < high:
        middle = _middle(low, high)
        totals = tl.zeros((LISTED,), tl.float32)
        next_up = tl.zeros((LISTED,), tl.int32) + high
        next_down = tl.zeros((LISTED,), tl.int32) + low
        for first in range(0, listed, LISTED):
            _, key = _listed_keys(keys, listed, first, LISTED)
            weight = 1.0 if inv_temperature is None else _weight(key, top, inv_temperature)
            totals += tl.where(key >= middle, weight, 0.0)
            next_up = tl.where(key >= middle, tl.minimum(next_up, key), next_up)
            next_down = tl.where(key < middle, tl.maximum(next_down, key), next_down)
        total = tl.sum(totals, 0)
        # Moving to a key that occurs passes over the bits in which no two keys differ.
        if total >= wanted:
            low = tl.min(next_up, 0)
        else:
            high = tl.max(next_down, 0)
            above = total

    missing = wanted - above
    if inv_temperature is not None:
        missing /= _weight(low, top, inv_temperature)
    kept = tl.zeros((), tl.int32)
    ties = tl.zeros((), tl.int32)
    for first in range(0, listed, LISTED):
        place, key = _listed_keys(keys, listed, first, LISTED)
        token = tl.load(ids + place, place < listed)
        is_tie = (key == low).to(tl.int32)
        earlier = ties + tl.cumsum(is_tie, 0) - is_tie
        ties += tl.sum(is_tie, 0)
        is_kept = (key > low) | ((key == low) & ((earlier == 0) | (earlier < missing)))
        tl.debug_barrier()
        kept = _append(keys, ids, kept, key, token, is_kept)
    tl.debug_barrier()
    return kept


@triton.jit
def _place_of(point, keys, listed, top, LISTED: tl.constexpr):
    """Where the running total of the weights passes `point`, or else the last that has weight."""
    found = tl.zeros((), tl.int32)
    first = tl.zeros((), tl.int32)
    while (first < listed) & (point >= 0):
        place, key = _listed_keys(keys, listed, first, LISTED)
        weight = _weight(key, top, 1.0)
        running = tl.cumsum(weight, 0)
        passing = tl.min(tl.where((weight > 0) & (running > point), place, listed), 0)
        found = tl.minimum(passing, tl.max(tl.where(weight > 0, place, found), 0))
        point = tl.where(passing < listed, -1.0, tl.maximum(point - tl.max(running, 0), 0.0))
        first += LISTED
    return found


@triton.jit
def _last_smallest(keys, listed, LISTED: tl.constexpr):
    minima = tl.full((LISTED,), INFINITY, tl.int32)
    holders = tl.zeros((LISTED,), tl.int32)
    for first in range(0, listed, LISTED):
        place, key = _listed_keys(keys, listed, first, LISTED)
        is_smallest = (place < listed) & (key <= minima)
        holders = tl.where(is_smallest, place, holders)
        minima = tl.where(is_smallest, key, minima)
    return tl.max(tl.where(minima == tl.min(minima, 0), holders, 0), 0)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    x = (x ^ (x >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return x ^ (x >> 31)


@triton.jit
def _uniform(seed, counter):
    """Number `counter` of the SplitMix64 stream that the mixed seed starts, from 0 to 1."""
    steps = (counter + 1).to(tl.uint64, bitcast=True) * tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    state = _mix(seed.to(tl.int64).to(tl.uint64, bitcast=True)) + steps
    return (_mix(state) >> 11).to(tl.float32) * 2.0**-53
