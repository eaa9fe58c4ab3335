"""The core of sampling, which filters a row of logits without sorting it.

Each program handles one row. The program finds a floor below which no token can survive the
filters, and lists the candidates that reach the floor, in the order of their ids. Each filter then
finds its threshold by bisection among the candidates, which are usually few, and shortens the list.

A key is a logit as an ordered int32 (see `ranking.py`), and `top` is the row's largest key. A
weight is an unnormalised probability. With `PROBS` the row holds probabilities, which are used as
the weights directly.
"""

import triton
import triton.language as tl

from infini.backends.triton.language import load
from infini.backends.triton.ranking import ABSENT, INFINITY, MINUS_INFINITY, key_of, value_of
from infini.contracts.speculative import WEIGHTS

LEAST_WEIGHT, _MOST_WEIGHT = map(tl.constexpr, WEIGHTS)


@triton.jit
def weight_of(probs):
    return tl.where(probs >= LEAST_WEIGHT, tl.minimum(probs, _MOST_WEIGHT), 0.0)


@triton.jit
def _row_keys(
    row, stride, size, first, BLOCK: tl.constexpr, INDEX: tl.constexpr, PROBS: tl.constexpr
):
    token = first + tl.arange(0, BLOCK)
    x = load(row + token.to(INDEX) * stride, token < size)
    return token, tl.where(token < size, key_of(weight_of(x) if PROBS else x), ABSENT)


@triton.jit
def _listed_keys(keys, listed, first, LISTED: tl.constexpr):
    place = first + tl.arange(0, LISTED)
    return place, tl.load(keys + place, place < listed, other=ABSENT)


@triton.jit
def _weight(key, top, inv_temperature, PROBS: tl.constexpr = False):
    value = value_of(key)
    return tl.maximum(value, 0.0) if PROBS else tl.exp((value - value_of(top)) * inv_temperature)


@triton.jit
def key_of_weight(weight, top, inv_temperature):
    return key_of(value_of(top) + tl.log(weight) / inv_temperature)


@triton.jit
def survey(
    row, stride, size, BLOCK: tl.constexpr, INDEX: tl.constexpr, PROBS: tl.constexpr = False
):
    """Returns each lane's largest key, the row's largest key, and the first token with that key."""
    maxima = tl.full((BLOCK,), ABSENT, tl.int32)
    holders = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, size, BLOCK):
        token, key = _row_keys(row, stride, size, first, BLOCK, INDEX, PROBS)
        holders = tl.where(key > maxima, token, holders)
        maxima = tl.maximum(maxima, key)
    top = tl.max(maxima, 0)
    return maxima, top, tl.min(tl.where(maxima == top, holders, size), 0)


@triton.jit
def weigh_row(
    row,
    stride,
    size,
    top,
    inv_temperature,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
    PROBS: tl.constexpr = False,
):
    totals = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, size, BLOCK):
        _, key = _row_keys(row, stride, size, first, BLOCK, INDEX, PROBS)
        totals += _weight(key, top, inv_temperature, PROBS)
    return tl.sum(totals, 0)


@triton.jit
def _middle(low, high):
    """Returns the midpoint of `low` and `high`, rounded up, without overflowing."""
    return (low >> 1) + (high >> 1) + ((low | high) & 1)


@triton.jit
def find_floor(maxima, top, k, p, whole_row, size, inv_temperature):
    """Returns a lower bound on the keys of the `k` largest tokens.

    If `k` keeps every token, the bound is for the tokens that top-p keeps instead.
    """
    floor = tl.full((), MINUS_INFINITY + 1, tl.int32)
    if k < size:
        # If k lanes have a maximum that reaches a key, at least k tokens reach that key. The search
        # may stop once from k to 2k lanes do.
        high = top
        while floor < high:
            middle = _middle(floor, high)
            reached = tl.sum((maxima >= middle).to(tl.int32), 0)
            floor = tl.where(reached >= k, middle, floor)
            high = tl.where(reached > 2 * k, high, tl.where(reached >= k, middle, middle - 1))
    elif p < 1:
        # The tokens below this weight add up to at most half of the weight that top-p removes.
        least_weight = (1 - p) * whole_row / (2 * size)
        floor = tl.maximum(floor, key_of_weight(least_weight, top, inv_temperature))
    return floor


@triton.jit
def _append(keys, ids, listed, key, token, is_kept):
    """Appends the kept keys and their tokens to the list, and returns the list's new length."""
    count = tl.sum(is_kept.to(tl.int32), 0)
    if count > 0:
        place = listed + tl.cumsum(is_kept.to(tl.int32), 0) - 1
        tl.store(keys + place, key, is_kept)
        tl.store(ids + place, token, is_kept)
    return listed + count


@triton.jit
def list_row(
    row,
    stride,
    size,
    floor,
    keys,
    ids,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
    PROBS: tl.constexpr = False,
):
    listed = tl.zeros((), tl.int32)
    for first in range(0, size, BLOCK):
        token, key = _row_keys(row, stride, size, first, BLOCK, INDEX, PROBS)
        listed = _append(keys, ids, listed, key, token, key >= floor)
    tl.debug_barrier()
    return listed


@triton.jit
def weigh_list(
    keys, listed, top, inv_temperature, LISTED: tl.constexpr, PROBS: tl.constexpr = False
):
    totals = tl.zeros((LISTED,), tl.float32)
    for first in range(0, listed, LISTED):
        _, key = _listed_keys(keys, listed, first, LISTED)
        totals += _weight(key, top, inv_temperature, PROBS)
    return tl.sum(totals, 0)


@triton.jit
def keep_largest(
    keys,
    ids,
    listed,
    wanted,
    floor,
    top,
    inv_temperature,
    LISTED: tl.constexpr,
    PROBS: tl.constexpr = False,
):
    """Shortens the list to the fewest of its largest keys whose total weight reaches `wanted`.

    If `inv_temperature` is `None`, `wanted` is a count instead of a weight. Among equal keys, the
    earliest are kept. Returns the list's new length.
    """
    low, high = floor, top
    above = tl.zeros((), tl.float32)  # The total weight of the keys above `high`.
    while low < high:
        middle = _middle(low, high)
        totals = tl.zeros((LISTED,), tl.float32)
        next_up = tl.zeros((LISTED,), tl.int32) + high
        next_down = tl.zeros((LISTED,), tl.int32) + low
        for first in range(0, listed, LISTED):
            _, key = _listed_keys(keys, listed, first, LISTED)
            weight = 1.0 if inv_temperature is None else _weight(key, top, inv_temperature, PROBS)
            totals += tl.where(key >= middle, weight, 0.0)
            next_up = tl.where(key >= middle, tl.minimum(next_up, key), next_up)
            next_down = tl.where(key < middle, tl.maximum(next_down, key), next_down)
        total = tl.sum(totals, 0)
        # Each bound moves to a key that is in the list, which skips the bisection steps for bits in
        # which no two keys differ.
        if total >= wanted:
            low = tl.min(next_up, 0)
        else:
            high = tl.max(next_down, 0)
            above = total

    missing = wanted - above
    if inv_temperature is not None:
        missing /= _weight(low, top, inv_temperature, PROBS)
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
def place_of(point, keys, listed, top, inv_temperature, LISTED: tl.constexpr):
    """Returns the index in the list at which the running total of the weights passes `point`.

    If the total never does, the result is the last index with a positive weight.
    """
    found = tl.zeros((), tl.int32)
    first = tl.zeros((), tl.int32)
    while (first < listed) & (point >= 0):
        place, key = _listed_keys(keys, listed, first, LISTED)
        found, point = seek(point, found, _weight(key, top, inv_temperature), place, listed)
        first += LISTED
    return found


@triton.jit
def seek(point, found, weight, place, end):
    """Searches one block of weights, as a step of `place_of`.

    Returns the index found so far, and `point` minus the block's weight. The second result is -1
    once the running total has passed `point`.
    """
    running = tl.cumsum(weight, 0)
    passing = tl.min(tl.where((weight > 0) & (running > point), place, end), 0)
    found = tl.minimum(passing, tl.max(tl.where(weight > 0, place, found), 0))
    return found, tl.where(passing < end, -1.0, tl.maximum(point - tl.max(running, 0), 0.0))


@triton.jit
def last_smallest(keys, listed, LISTED: tl.constexpr):
    minima = tl.full((LISTED,), INFINITY, tl.int32)
    holders = tl.zeros((LISTED,), tl.int32)
    for first in range(0, listed, LISTED):
        place, key = _listed_keys(keys, listed, first, LISTED)
        is_smallest = (place < listed) & (key <= minima)
        holders = tl.where(is_smallest, place, holders)
        minima = tl.where(is_smallest, key, minima)
    return tl.max(tl.where(minima == tl.min(minima, 0), holders, 0), 0)
