"""Writing keys and values into a cache."""

from collections.abc import Iterator, Sequence
from typing import Any

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.mapping import as_bits, register_type
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.backends.cpu.kernels.movement import copy_row
from infini.backends.cpu.microkernels.rounding import Rounding, magnitude_bits
from infini.contracts.kv_cache import FLOAT8_CACHES
from infini.core.dtypes import float32, int32
from infini.core.integers import power_of_two_within
from infini.core.tensor import Tensor
from infini.jit import Array, Const, Span, Value, Variable

_SLOTS_PER_RUN = 8
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_SQUARE = 8
"""This many tokens with consecutive slots are transposed together in registers."""


def cost_of(key: Tensor, value: Tensor) -> float:
    """Estimates the time of a write in nanoseconds, including the reads of the cold cache lines."""
    return 4 * (key.size + value.size) * key.dtype.size / BYTES_PER_NANOSECOND


def count_owners(program: Program, tokens: int, heads: int) -> int:
    """Returns how many tasks share the slots of a head."""
    return power_of_two_within(min(tokens, jit.ceil_div(4 * program.threads, max(heads, 1))))


def owns(task: Value, owners: Value, slot: Value) -> Value:
    """Whether this task writes `slot`. Tasks own slots and not tokens, so the last token wins a
    repeated slot with any number of threads.

    The hash spreads sequences that stand at the same place in their pages.
    """
    return ((slot // _SLOTS_PER_RUN * _GOLDEN_RATIO >> 32 ^ task) & owners - 1).equals(0)


def _per_tensor(source: Tensor, cache: Tensor, scale: Tensor, kind: str) -> tuple[Any, ...]:
    if float8 := FLOAT8_CACHES.get(kind):
        return source, cache.reinterpret(float8), scale.view((1,), (1,))
    return *_unscaled(source, cache), None


def _unscaled(source: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views both tensors as raw bits if their dtypes match, so dtypes of one size share a
    kernel."""
    return (as_bits(source), as_bits(cache)) if source.dtype is cache.dtype else (source, cache)


@implements("reshape_and_cache_flash")
def reshape_and_cache_flash(
    program: Program,
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    kv_cache_dtype: str,
    key_cache: Tensor,
    value_cache: Tensor,
) -> None:
    moves = tuple(
        _per_tensor(*_whole_tokens(source, cache), scale, kv_cache_dtype)
        for source, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale))
    )
    owners = count_owners(program, slot_mapping.size, 1)
    program.run(_scatter, owners, slot_mapping, moves, owners, cost=cost_of(key, value))


def _whole_tokens(source: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    """Merges a token's heads into one row if they are contiguous in both the source and the
    cache."""
    heads, size = source.shape[1:]
    if all(t.strides[-2:] == (size, 1) for t in (source, cache)):
        source, cache = (
            t.view((*t.shape[:-2], 1, heads * size), t.strides) for t in (source, cache)
        )
    return source, cache


def _owned_tokens(task: Value, owners: Value, slots: Array) -> Iterator[tuple[Value, Value]]:
    for token in jit.loop(slots.shape[0]):
        slot = jit.index(slots[token])
        with jit.when((slot >= 0) & owns(task, owners, slot)):
            yield token, slot


@jit.kernel
def _scatter(
    task: Value, slots: Array, moves: Sequence[tuple[Array, Array, Array | None]], owners: Value
) -> None:
    for token, slot in _owned_tokens(task, owners, slots):
        for source, cache, scale in moves:
            place = cache.at(slot // cache.shape[1], slot % cache.shape[1])
            for head in jit.loop(source.shape[1]):
                move = _Move(head, source, cache, scale)
                for span in jit.spans(source.shape[2], jit.lanes_of(move.compute_dtype)):
                    place[head, span] = move.read(token, span)


@implements("quantize_and_cache")
def quantize_and_cache(
    program: Program,
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    moves = (key, key_cache, k_scale), (value, value_cache, v_scale)
    owners = count_owners(program, slot_mapping.size, 1)
    program.run(_quantize, owners, slot_mapping, moves, owners, cost=2 * cost_of(key, value))


@jit.kernel
def _quantize(
    task: Value, slots: Array, moves: Sequence[tuple[Array, Array, Array]], owners: Value
) -> None:
    lanes = jit.lanes_of(float32)
    for token, slot in _owned_tokens(task, owners, slots):
        for source, cache, scales in moves:
            page, place = slot // cache.shape[1], slot % cache.shape[1]
            for head in jit.loop(source.shape[1]):
                line, bits = source.at(token, head), Variable(jit.constant(0, int32, lanes))
                for span in jit.spans(line.shape[0], lanes):
                    bits.value = jit.maximum(bits.value, magnitude_bits(line[span].to(float32)))
                rounding = Rounding.of(bits.value)
                scales[page, place, head] = rounding.scale
                for span in jit.spans(line.shape[0], lanes):
                    cache[page, place, head, span] = rounding.codes(line[span].to(float32))


@implements("reshape_and_cache")
def reshape_and_cache(
    program: Program,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    kv_cache_dtype: str,
) -> None:
    moves = [
        _per_tensor(*tensors, kv_cache_dtype)
        for tensors in ((key, key_cache, k_scale), (value, value_cache, v_scale))
    ]
    tokens, heads = slot_mapping.size, key.shape[1]
    # Tasks are split by head, and also by block only if threads would otherwise be idle.
    wanted = min(
        jit.ceil_div(4 * program.threads, heads), jit.ceil_div(tokens, value_cache.shape[3])
    )
    owners = power_of_two_within(wanted)
    program.run(
        _scatter_split,
        heads * owners if tokens else 0,
        *(slot_mapping, *moves, owners),
        cost=tokens * heads * (key.shape[2] + value.shape[2]) / 2,
        width=key_cache.shape[4],
    )


class _Move:
    """Reads one head's keys or values for a write to the cache, and applies the scale if any."""

    def __init__(self, head: Value, source: Array, cache: Array, scale: Array | None) -> None:
        self.head, self.source, self.cache = head, source, cache
        self.compute_dtype = register_type(source.dtype)
        self.scale = None if scale is None else scale[0].to(self.compute_dtype)

    def read(self, token: Value, span: Span) -> Value:
        values = self.source[token, self.head, span]
        return values if self.scale is None else values / self.scale


@jit.kernel
def _scatter_split(
    task: Value,
    slots: Array,
    key_arrays: tuple[Array, Array, Array | None],
    value_arrays: tuple[Array, Array, Array | None],
    owners: Value,
    *,
    width: Const[int],
) -> None:
    """Writes keys and values. A task owns one head of a set of blocks, so the last token wins a
    repeated slot."""
    keys, values = (_Move(task // owners, *arrays) for arrays in (key_arrays, value_arrays))
    tokens, block_size, following = slots.shape[0], values.cache.shape[3], Variable(0)
    for _ in jit.loop_while(lambda: following.value < tokens):
        token = following.value
        slot = jit.index(slots[token])
        block, place = slot // block_size, slot % block_size
        following.value = token + 1
        with jit.when((slot >= 0) & ((block ^ task) & owners - 1).equals(0)):
            ahead = jit.index(slots[Span(token, _SQUARE, tokens - token)]) - slot
            is_run = jit.bits_of(ahead.differs(jit.iota(_SQUARE, slot.dtype))).equals(0)
            with jit.when(is_run & (place + _SQUARE <= block_size) & (token + _SQUARE <= tokens)):
                following.value = token + _SQUARE
                _write_value_run(values, token, block, place)
            with jit.otherwise():
                column = values.cache.at(block, values.head).transposed.at(place)
                for span in jit.spans(column.shape[0], _SQUARE):
                    column[span] = values.read(token, span)
            for step in jit.loop(following.value - token):
                _write_key(keys, token + step, block, place + step, width)


def _write_key(keys: _Move, token: Value, block: Value, place: Value, width: int) -> None:
    pieces = keys.cache.at(block, keys.head)
    lanes = min(jit.lanes_of(keys.compute_dtype), power_of_two_within(width))
    for piece in jit.loop(pieces.shape[0]):
        for span in jit.spans(width, lanes):
            pieces[piece, place, span] = keys.read(token, span.moved(piece * width))


def _write_value_run(values: _Move, token: Value, block: Value, place: Value) -> None:
    channels = values.cache.at(block, values.head)
    size = channels.shape[0]
    for start in jit.loop(0, size & -_SQUARE, _SQUARE):
        square = [values.read(token + step, Span(start, _SQUARE)) for step in range(_SQUARE)]
        for step, channel in enumerate(jit.transpose(square)):
            channels[start + step, Span(place, _SQUARE)] = channel
    for rest in jit.loop(size & -_SQUARE, size):
        for later in jit.loop(_SQUARE):
            channels[rest, place + later] = values.read(token + later, Span(rest, 1))


@implements("kv_caching_infinilm")
def kv_caching_infinilm(
    program: Program,
    k: Tensor,
    v: Tensor,
    past_kv_lengths: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
) -> None:
    heads = k.shape[0] * k.shape[1]
    cost = 2 * (k.size + v.size) * k.dtype.size / BYTES_PER_NANOSECOND
    tasks_per_head, tokens = layout.batches(k.shape[2], cost / heads)
    moves = _unscaled(k, k_cache), _unscaled(v, v_cache)
    program.run(
        _append, heads * tasks_per_head, past_kv_lengths, moves, tokens, tasks_per_head, cost=cost
    )


@jit.kernel
def _append(
    task: Value,
    lengths: Array,
    moves: Sequence[tuple[Array, Array]],
    tokens: layout.Batches[Value],
    tasks_per_head: Value,
) -> None:
    head = task // tasks_per_head
    length = jit.index(lengths[head // moves[0][0].shape[1]])
    for source, cache in moves:
        new, places = source.row(head, 2), cache.row(head, 2).shifted(length)
        for token in tokens.of(task % tasks_per_head):
            copy_row(new.at(token), places.at(token), new.shape[1])
