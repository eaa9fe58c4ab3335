"""Tracks the cache addresses of the keys and values that `decode` reads next."""

from typing import NamedTuple

from infini import jit
from infini.backends.cpu.kernels.attention.cache import Cache, HeadSizes
from infini.backends.cpu.kernels.attention.sequence import Sequence
from infini.backends.cpu.kernels.attention.softmax import BLOCK
from infini.core.dtypes import int64, uint8
from infini.jit import Array, Index, Span, Value, Variable
from infini.jit.memory import CACHE_LINE

_RUN = 32
_MEMORY = Array("null", uint8, (1,), (1,))
"""A byte array at address 0, so that an offset into it is an absolute address."""


class Item(NamedTuple):
    """One piece of decoding work: a block of keys, for `rows` rows from `first` on and `heads` KV
    heads from `kv_head` on."""

    kv_head: Value
    heads: Value
    first: Value
    rows: Value
    origin: Value
    """The block's first key."""
    low: Value
    high: Value
    """The keys from `low` to `high`, counted from `origin`, are visible to at least one row."""


class Places:
    """The offsets in the cache of the keys and values of the current item and of the next one, for
    the first KV head of each."""

    def __init__(self, sequence: Sequence, sizes: HeadSizes, unit: int) -> None:
        """Keys are read `unit` at a time. Keys that only pad a unit reuse a visible key's
        offsets."""
        self._sequence, self._unit, self._lanes = sequence, unit, jit.lanes_of(int64)
        self.run = max(_RUN, unit)
        """How many keys are read for one head before moving on to the next head."""
        self.keys, self.values = (Cache(sequence.problem, sizes, x) for x in (True, False))
        self._tables = {
            cache: jit.scratch(int64, 2, len(cache.arrays), BLOCK + self.run)
            for cache in (self.keys, self.values)
        }
        self._turn = Variable(0)
        self._stream = jit.scratch(int64, 2 * BLOCK + self.run)
        """The addresses of the item's keys, of its values, and of the next item's first keys."""

    def edges(self, item: Item) -> tuple[Value, Value]:
        """Returns the start and the stop of the item's keys, rounded outwards to whole units."""
        return item.low & -self._unit, item.high + (self._unit - 1) & -self._unit

    def move_on(self, item: Item, upcoming: Item) -> None:
        """Advances to `item`, which must be the `upcoming` of the previous call, if there was
        one."""
        self._turn.value ^= 1
        turn, lanes = self._turn.value, self._lanes
        self._locate(upcoming, turn ^ 1)
        (begin, end), start = self.edges(item), self.edges(upcoming)[0]
        for number, (cache, its_turn, keys) in enumerate(
            (
                (self.keys, turn, (begin, end)),
                (self.values, turn, (begin, end)),
                (self.keys, turn ^ 1, (start, start + self.run)),
            )
        ):
            data, stream = cache.arrays[0], self._stream.shifted(number * (end - begin) - keys[0])
            for key in jit.loop(*keys, lanes):
                offsets = self._tables[cache][its_turn, 0, Span(key, lanes)] - data.offset
                stream[Span(key, lanes)] = offsets * data.dtype.size + data.address()

    def _locate(self, item: Item, turn: Value) -> None:
        origin, lanes, (begin, end) = item.origin, self._lanes, self.edges(item)
        for first, stop, page, slot in self._sequence.each_run(
            origin + item.low, origin + item.high
        ):
            for cache, table in self._tables.items():
                place = cache.place(page, slot, item.kv_head)
                for part, (offset, step) in enumerate(zip(place, cache.strides(1), strict=True)):
                    offsets = Variable(jit.iota(lanes, int64) * step + offset)
                    for key in jit.loop(first - origin, stop - origin, lanes):
                        table[turn, part, Span(key, lanes)] = offsets.value
                        offsets.value += step * lanes
                for scales in cache.arrays[1:]:
                    _prefetch_scales(
                        scales.at(page).shifted(slot, item.kv_head), stop - first, item
                    )
        for start, stop in ((begin, item.low), (item.high, end)):
            for key in jit.loop(start, stop):
                for cache, table in self._tables.items():
                    for part in range(len(cache.arrays)):
                        table[turn, part, key] = table[turn, part, item.low]

    def of(self, cache: Cache, key: Index, head: Value) -> list[Index]:
        """Returns a key's offsets in the cache's arrays. `head` counts from the item's first."""
        table = self._tables[cache].at(self._turn.value)
        return [table[part, key] + head * step for part, step in enumerate(cache.strides(2))]

    def line(self, cache: Cache, item: Item, key: Value, head: Value) -> Array:
        position = item.origin + jit.minimum(key, item.high - 1)
        return cache.line(self.of(cache, key, head), item.kv_head + head, position)

    def prefetch(self, cache: Cache, item: Item, key: Value, head: Value, channels: Span) -> None:
        """Prefetches these channels of the same key for the next head or, after the last head, of
        the corresponding key in the next run."""
        (begin, end), is_last = self.edges(item), head.equals(item.heads - 1)
        number = key - begin + (end - begin if cache is self.values else 0)
        number += jit.select(is_last, jit.index(self.run), 0)
        size, head = cache.arrays[0].dtype.size, jit.select(is_last, 0, head + 1)
        start = self._stream[number] + (head * cache.strides(2)[0] + channels.start) * size
        for offset in range(0, channels.lanes * size, CACHE_LINE) if cache.is_dense else ():
            _MEMORY.prefetch(start + offset)

    def prefetch_far(self, cache: Cache, key: Value, head: Value, channels: Span) -> None:
        """Prefetches into L2 these channels of the item's values, or of the next item's keys."""
        data, table = cache.arrays[0], self._tables[cache]
        offset = table[self._turn.value ^ int(cache is self.keys), 0, key] - data.offset
        start = (
            data.address()
            + (offset + head * cache.strides(2)[0] + channels.start) * data.dtype.size
        )
        size = channels.lanes * data.dtype.size if cache.is_dense else 0
        for distance in range(0, size, CACHE_LINE):
            _MEMORY.prefetch(start + distance, level=2)


def _prefetch_scales(scales: Array, count: Value, item: Item) -> None:
    """Prefetches the scales along a diagonal of `[slot, head]`, which touches every cache line
    whichever axis is contiguous."""
    per_line = CACHE_LINE // scales.dtype.size
    for key in jit.loop(0, count, per_line):
        for head in jit.loop(item.heads):
            scales.prefetch(key + head * per_line // item.heads, head, level=2)
