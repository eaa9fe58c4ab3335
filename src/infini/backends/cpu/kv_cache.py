"""Writing keys and values into a cache."""

from collections.abc import Sequence

from infini import jit
from infini.backends.cpu.mapping import as_bits
from infini.backends.cpu.movement import copy_row
from infini.backends.cpu.planners import implements
from infini.backends.cpu.program import BYTES_PER_NANOSECOND, Program
from infini.core.tensor import Tensor
from infini.jit import Array, Value

_SLOTS_PER_RUN = 8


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
    owners = 1 << (min(tokens // _SLOTS_PER_RUN, 4 * program.threads) or 1).bit_length() - 1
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
