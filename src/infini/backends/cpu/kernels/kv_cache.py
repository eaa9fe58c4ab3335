"""Writing keys and values into a cache."""

from collections.abc import Sequence

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.mapping import as_bits, register_type
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.backends.cpu.kernels.movement import copy_row
from infini.contracts.kv_cache import FLOAT8_CACHES
from infini.core.integers import power_of_two_within
from infini.core.tensor import Tensor
from infini.jit import Array, Const, Span, Value, Variable

_SLOTS_PER_RUN = 8
_SQUARE = 8
"""So many tokens with consecutive slots are transposed in registers."""


@implements("reshape_and_cache_flash")
def reshape_and_cache_flash(
    program: Program,
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
) -> None:
    moves = tuple(_whole_tokens(*pair) for pair in ((key, key_cache), (value, value_cache)))
    tokens = slot_mapping.size
    cost = 2 * tokens * (key.size + value.size) // max(key.shape[0], 1) * key.dtype.size
    owners = power_of_two_within(min(tokens // _SLOTS_PER_RUN, 4 * program.threads))
    program.run(_scatter, owners, slot_mapping, moves, owners, cost=cost / BYTES_PER_NANOSECOND)


def _whole_tokens(source: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    """Treats a token's heads as one where they are adjacent on both sides."""
    heads, size = source.shape[1:]
    if all(t.strides[-2:] == (size, 1) for t in (source, cache)):
        source, cache = (
            t.view((*t.shape[:-2], 1, heads * size), t.strides) for t in (source, cache)
        )
    return as_bits(source), as_bits(cache)


@jit.kernel
def _scatter(
    task: Value, slots: Array, moves: Sequence[tuple[Array, Array]], owners: Value
) -> None:
    """A task owns slots, not tokens, so the last token wins a repeated slot on any thread count."""
    for token in jit.loop(slots.shape[0]):
        slot = jit.index(slots[token])
        with jit.when((slot >= 0) & (slot // _SLOTS_PER_RUN & owners - 1).equals(task)):
            for source, cache in moves:
                place = cache.at(slot // cache.shape[1], slot % cache.shape[1])
                for head in jit.loop(source.shape[1]):
                    copy_row(source.at(token, head), place.at(head), source.shape[2])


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
    if float8 := FLOAT8_CACHES.get(kv_cache_dtype):
        keys, values = (
            (source, cache.reinterpret(float8), scale.view((1,), (1,)))
            for source, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale))
        )
        moves: tuple[object, object] = (keys, values)
    else:
        moves = (
            (as_bits(key), as_bits(key_cache), None),
            (as_bits(value), as_bits(value_cache), None),
        )
    tokens, heads = slot_mapping.size, key.shape[1]
    # Tasks divide the heads, and the blocks only as far as that leaves threads idle.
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
    """One head's keys or values on their way into a cache."""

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
    """A task owns one head of some blocks, so the last token wins a repeated slot."""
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
    moves = ((as_bits(k), as_bits(k_cache)), (as_bits(v), as_bits(v_cache)))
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
