"""Samples tokens from logits. Each program handles one row at a time."""

import os
from typing import Any

import triton
import triton.language as tl

from infini.backends.triton.candidates import (
    find_floor,
    keep_largest,
    key_of_weight,
    last_smallest,
    list_row,
    place_of,
    survey,
    weigh_list,
    weigh_row,
)
from infini.backends.triton.language import kernel, load, this_task, widen
from infini.backends.triton.launch import Computed
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program, exactly
from infini.backends.triton.ranking import INFINITY
from infini.contracts.sampling import SMALLEST_P, TEMPERATURES, Filter
from infini.core import dtypes
from infini.core.errors import Declined
from infini.core.integers import power_of_two
from infini.core.tensor import Number, Tensor, constant

_MOST_CANDIDATES = 1 << 24
"""The most candidates in scratch memory at once. Beyond that, programs take several rows each."""
_LISTED = 1024
"""The most listed candidates that a program loads at a time."""
FRESH_SEED = Computed(constant(0), lambda _: int.from_bytes(os.urandom(8), "little", signed=True))
_COLDEST, _HOTTEST, _SMALLEST_P = map(tl.constexpr, (*TEMPERATURES, SMALLEST_P))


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
    programs = programs_for(out.size, size)
    program.launch(
        _sample,
        programs,
        **row_arguments(program, logits, programs),
        programs=programs,
        count=out.size,
        row_count=logits.shape[0],
        seed=FRESH_SEED if seed is None else exactly(seed, dtypes.int64),
        offset=exactly(offset or constant(0), dtypes.int64),
        top_k=program.on_device(top_k) if isinstance(top_k, Tensor) else None,
        top_p=program.on_device(top_p) if isinstance(top_p, Tensor) else None,
        shared_k=Computed(shared(top_k), lambda k: int(k) if 0 < k < size else size),
        shared_p=Computed(shared(top_p), lambda p: max(p, SMALLEST_P) if 0 < p < 1 else 1.0),
        indices=indices,
        out=out,
        JOINT=filter_apply_order == "joint",
    )


@implements("sample_tokens")
def sample_tokens(program: Program, **given: Any) -> None:
    del given["check_nan"]
    logits, token_ids = given.pop("logits"), given["token_ids"]
    count, size = logits.shape
    programs = programs_for(count, size)
    program.launch(
        _sample_each,
        programs,
        **row_arguments(program, logits, programs),
        **given,
        programs=programs,
        count=count,
        history_size=token_ids.size if token_ids else 0,
        fresh_seed=FRESH_SEED,
        penalized=token_ids and program.buffer(dtypes.float32, (programs, size)),
    )


def shared(given: Filter) -> Number:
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
        **row_arguments(program, logits.unsqueeze(0), 1),
        point=random_val,
        p=Computed(topp, lambda p: float(min(p, 1))),
        k=Computed(topk, lambda k: int(min(k, size))),
        inv_temperature=Computed(
            temperature, lambda t: 1 / min(max(t, coldest), hottest) if t else 0.0
        ),
        out=out,
    )


def programs_for(rows: int, size: int) -> int:
    return min(rows, _MOST_CANDIDATES // size)


def row_arguments(
    program: Program, rows: Tensor, programs: int, name: str = "logits"
) -> dict[str, Any]:
    if rows.dtype is dtypes.float64:
        raise Declined("the kernel has no float64")
    size = rows.shape[1]
    # Listing a block's candidates passes one address per token through shared memory, which limits
    # the block size.
    widest = min(program.limits.max_row, power_of_two(program.limits.shared_memory // 16))
    block = min(max(power_of_two(size), 256), widest)
    return {
        "warps": max(block // 512, 4),
        name: rows,
        "size": size,
        "keys": program.buffer(dtypes.int32, (programs, size)),
        "ids": program.buffer(dtypes.int32, (programs, size)),
        "BLOCK": block,
        "LISTED": min(block, _LISTED),
    }


# fmt: off
@kernel(
    "programs", "count", "row_count", "seed", "offset", "shared_k",
    "top_k", "top_p", "indices", "out",
)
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

        chance = uniform(seed, offset.to(tl.int64) + number)
        token = _draw(
            row, logits_stride1, size, k, p, tl.zeros((), tl.float32), 1.0, chance, keys, ids,
            JOINT, BLOCK, LISTED, INDEX,
        )
        token = tl.where(has_row, token, 0)
        tl.store(out + number * out_stride0, token.to(out.dtype.element_ty))
        number += programs


@kernel(
    "programs", "count", "fresh_seed", "history_size", "temperature", "top_k", "top_p", "min_p",
    "repetition_penalty", "presence_penalty", "frequency_penalty", "seed", "offset", "token_ids",
    "cu_seqlens", "prompt_lens", "out",
)
def _sample_each(
    first_task, programs, count, size, history_size, fresh_seed: tl.int64, keys, ids, penalized,
    logits, logits_stride0, logits_stride1,
    temperature, temperature_stride0, top_k, top_k_stride0,
    top_p, top_p_stride0, min_p, min_p_stride0,
    repetition_penalty, repetition_penalty_stride0,
    presence_penalty, presence_penalty_stride0,
    frequency_penalty, frequency_penalty_stride0,
    seed, seed_stride0, offset, offset_stride0,
    token_ids, token_ids_stride0, cu_seqlens, cu_seqlens_stride0, prompt_lens, prompt_lens_stride0,
    out, out_stride0,
    BLOCK: tl.constexpr, LISTED: tl.constexpr, INDEX: tl.constexpr,
):
    task = this_task(first_task, INDEX)
    keys += task * size
    ids += task * size
    number = task
    while number < count:
        heat = _real(temperature, temperature_stride0, number, 1.0)
        p = _real(top_p, top_p_stride0, number, 1.0)
        k = whole(top_k, top_k_stride0, number)
        k = tl.where((k > 0) & (k < size), k, size).to(tl.int32)
        k = tl.where((heat >= _COLDEST) & (p >= _SMALLEST_P), k, 1)
        share = tl.minimum(_real(min_p, min_p_stride0, number, 0.0), 1.0)
        inv_temperature = 1 / tl.minimum(heat, _HOTTEST)
        stream = fresh_seed + number if seed is None else whole(seed, seed_stride0, number)
        chance = uniform(stream, whole(offset, offset_stride0, number))

        source = logits + number * logits_stride0
        if token_ids is not None:
            begin = _cut(whole(cu_seqlens, cu_seqlens_stride0, number), history_size)
            end = _cut(whole(cu_seqlens, cu_seqlens_stride0, number + 1), history_size)
            _penalize(
                source, logits_stride1, size, penalized + task * size, ids,
                token_ids + begin * token_ids_stride0, token_ids_stride0, (end - begin).to(INDEX),
                whole(prompt_lens, prompt_lens_stride0, number),
                _real(repetition_penalty, repetition_penalty_stride0, number, 1.0),
                _real(presence_penalty, presence_penalty_stride0, number, 0.0),
                _real(frequency_penalty, frequency_penalty_stride0, number, 0.0),
                LISTED, INDEX,
            )
        token = _draw(
            source if token_ids is None else penalized + task * size,
            logits_stride1 if token_ids is None else 1,
            size, k, p, share, inv_temperature, chance, keys, ids, False, BLOCK, LISTED, INDEX,
        )
        tl.store(out + number * out_stride0, token.to(out.dtype.element_ty))
        number += programs


@triton.jit
def _penalize(
    row, stride, size, penalized, counts, history, step, length, prompt_length,
    repetition, presence, frequency, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):
    """Writes the row to `penalized`, with the penalties applied to the tokens in `history`.

    Only those tokens' entries of `counts` are initialised and read. Lanes that hold the same token
    store the same value, since they all compute it from the original row.
    """
    tl.debug_barrier()
    for first in range(0, size, BLOCK):
        column = first + tl.arange(0, BLOCK)
        x = load(row + column.to(INDEX) * stride, column < size)
        tl.store(penalized + column, x, column < size)
    for stage in tl.static_range(3):
        for start in range(0, length, BLOCK):
            place = start + tl.arange(0, BLOCK).to(INDEX)
            token = tl.load(history + place * step, place < length, other=0).to(tl.int64)
            is_seen = (place < length) & (token >= 0) & (token < size)
            if stage == 0:
                tl.store(counts + token, 0, is_seen)
            elif stage == 1:
                tl.atomic_add(counts + token, 1, is_seen & (place >= prompt_length))
            else:
                times = tl.load(counts + token, is_seen, other=0, volatile=True)
                old = load(row + token * stride, is_seen)
                new = tl.where(old > 0, old / repetition, old * repetition)
                new -= tl.where(times > 0, times * frequency + presence, 0.0)
                tl.store(penalized + token, new, is_seen)
        tl.debug_barrier()


@triton.jit
def _draw(
    row, stride, size, k, p, min_p, inv_temperature, chance, keys, ids,
    JOINT: tl.constexpr, BLOCK: tl.constexpr, LISTED: tl.constexpr, INDEX: tl.constexpr,
):
    maxima, top, token = survey(row, stride, size, BLOCK, INDEX)
    if (k > 1) & (tl.abs(top) < INFINITY):
        # After `min_p`, `p` is a fraction of the remaining weight, not of the whole row's weight.
        row_p = tl.where(min_p > 0, 1.0, p)
        whole_row = 0.0
        if (row_p < 1) & ((k == size) | JOINT):
            whole_row = weigh_row(row, stride, size, top, inv_temperature, BLOCK, INDEX)
        floor = find_floor(maxima, top, k, row_p, whole_row, size, inv_temperature)
        floor = tl.minimum(tl.maximum(floor, key_of_weight(min_p, top, inv_temperature)), top)
        listed = list_row(row, stride, size, floor, keys, ids, BLOCK, INDEX)
        if k < listed:
            listed = keep_largest(keys, ids, listed, k, floor, top, None, LISTED)
        total = weigh_list(keys, listed, top, inv_temperature, LISTED)
        wanted = p * tl.where(whole_row > 0, whole_row, total)
        if (p < 1) & (wanted < total):
            listed = keep_largest(keys, ids, listed, wanted, floor, top, inv_temperature, LISTED)
            total = weigh_list(keys, listed, top, inv_temperature, LISTED)
        place = place_of(chance * total, keys, listed, top, inv_temperature, LISTED)
        token = tl.load(ids + place)
        tl.debug_barrier()
    return token


@kernel("k", "out")
def _sample_by_rank(
    first_task, size, point, p, k, inv_temperature, keys, ids, logits, logits_stride1, out,
    BLOCK: tl.constexpr, LISTED: tl.constexpr, INDEX: tl.constexpr,
):
    maxima, top, token = survey(logits, logits_stride1, size, BLOCK, INDEX)
    if (k > 1) & (point > 0) & (p > 0) & (inv_temperature > 0) & (tl.abs(top) < INFINITY):
        kept = weigh_row(logits, logits_stride1, size, top, inv_temperature, BLOCK, INDEX)
        floor = find_floor(maxima, top, k, point * p, kept, size, inv_temperature)
        listed = list_row(logits, logits_stride1, size, floor, keys, ids, BLOCK, INDEX)
        kept *= p
        if k < size:
            listed = keep_largest(keys, ids, listed, k, floor, top, None, LISTED)
            kept = tl.minimum(kept, weigh_list(keys, listed, top, inv_temperature, LISTED))
        # In descending order, the token at which the running total reaches the point is the
        # smallest one in the shortest prefix that reaches it.
        listed = keep_largest(keys, ids, listed, point * kept, floor, top, inv_temperature, LISTED)
        token = tl.load(ids + last_smallest(keys, listed, LISTED))
    tl.store(out, token.to(out.dtype.element_ty))
# fmt: on


@triton.jit
def _real(values, stride, row, NEUTRAL: tl.constexpr):
    if values is None:
        value = tl.full((), NEUTRAL, tl.float32)
    else:
        value = widen(tl.load(values + row * stride)).to(tl.float32)
    return value


@triton.jit
def whole(values, stride, row):
    return tl.zeros((), tl.int64) if values is None else tl.load(values + row * stride).to(tl.int64)


@triton.jit
def _cut(place, size):
    return tl.minimum(tl.maximum(place, 0), size)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    x = (x ^ (x >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return x ^ (x >> 31)


@triton.jit
def uniform(seed, counter):
    """Returns number `counter` of a SplitMix64 stream, as a float from 0 to 1.

    The stream's initial state is the hash of `seed`.
    """
    steps = (counter + 1).to(tl.uint64, bitcast=True) * tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    state = _mix(seed.to(tl.int64).to(tl.uint64, bitcast=True)) + steps
    return (_mix(state) >> 11).to(tl.float32) * 2.0**-53
