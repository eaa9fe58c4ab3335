"""A few rows' attention to one block of keys, straight from the cache.

For the scores, lanes run across keys, which are transposed in registers. That gives each score the
chain of multiply-adds that it has in `prefill`. For the values, lanes run along the channels.
Each half prefetches what the next one reads.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from infini import jit
from infini.backends.cpu.kernels.attention import softmax
from infini.backends.cpu.kernels.attention.cache import Cache, HeadSizes
from infini.backends.cpu.kernels.attention.sequence import Sequence, microkernel_of
from infini.backends.cpu.kernels.attention.softmax import BLOCK
from infini.backends.cpu.microkernels import tiles
from infini.core import dtypes
from infini.core.integers import power_of_two
from infini.jit import Array, Index, Span, Value, Variable

MOST_ROWS = 16
_KEYS_AT_ONCE = 32


class Item(NamedTuple):
    kv_head: Value
    first: Value
    rows: Value
    """So many rows from `first` on."""
    origin: Value
    """The block's first key."""
    low: Value
    high: Value
    """Some row sees the keys between these, which count from `origin`."""


class _Located:
    """A cache, and the places of a block's keys in it for two items in turn."""

    def __init__(self, cache: Cache) -> None:
        self.cache, self.lanes = cache, jit.lanes_of(dtypes.int64)
        self.table = jit.scratch(dtypes.int64, 2, len(cache.arrays), BLOCK + self.lanes)

    def note(
        self, turn: Value, keys: tuple[Value, Value], first: list[Index], steps: list[Index]
    ) -> None:
        """Notes evenly spaced places for a range of keys, and overwrites a few after them."""
        for part, (offset, step) in enumerate(zip(first, steps, strict=True)):
            offsets = Variable(jit.iota(self.lanes, dtypes.int64) * step + offset)
            for key in jit.loop(*keys, self.lanes):
                self.table[turn & 1, part, Span(key, self.lanes)] = offsets.value
                offsets.value += step * self.lanes

    def copy(self, turn: Value, source: Value, key: Value) -> None:
        for part, offset in enumerate(self.place(turn, source)):
            self.table[turn & 1, part, key] = offset

    def place(self, turn: Value, key: Index) -> list[Index]:
        return [self.table[turn & 1, part, key] for part in range(len(self.cache.arrays))]


class Block:
    def __init__(self, sequence: Sequence, sizes: HeadSizes, height: int) -> None:
        """`height` rows share each load of a value."""
        self.sequence, self.problem, self.sizes = sequence, sequence.problem, sizes
        self.microkernel, self.height = microkernel_of(self.problem), height
        dtype, word_dtype = sequence.compute_dtype, self.microkernel.word_dtype
        self.lanes, self.step = jit.lanes_of(dtype), self.microkernel.per_word
        self.keys, self.values = (_Located(Cache(self.problem, sizes, x)) for x in (True, False))
        self.queries = jit.scratch(word_dtype, MOST_ROWS + height, tiles.padded(sizes.key, dtype))
        self.scores = jit.scratch(dtype, MOST_ROWS + height, BLOCK)
        self.weights = jit.scratch(word_dtype, MOST_ROWS + height, BLOCK // self.step)
        self.sums = jit.scratch(dtype, MOST_ROWS + height, tiles.padded(sizes.value + 2, dtype))
        """For each row: its sums of values, its largest score, and its sum of weights."""

    def _edges(self, item: Item) -> tuple[Value, Value]:
        """The item's keys, filled up to whole vectors of words."""
        unit = self.lanes * self.step
        return item.low & -unit, item.high + (unit - 1) & -unit

    def locate(self, item: Item, turn: Value) -> None:
        """The keys that only fill up a vector get the place of one that is seen."""
        origin, (begin, end) = item.origin, self._edges(item)
        for first, stop, page, slot in self.sequence.each_run(
            origin + item.low, origin + item.high
        ):
            for each in (self.keys, self.values):
                place, keys = (
                    each.cache.place(page, slot, item.kv_head),
                    (first - origin, stop - origin),
                )
                each.note(turn, keys, place, each.cache.slot_strides)
        for start, stop in ((begin, item.low), (item.high, end)):
            for key in jit.loop(start, stop):
                for each in (self.keys, self.values):
                    each.copy(turn, item.low, key)

    def reduce(self, item: Item, turn: Value) -> None:
        """Fills `sums`. The item has been located in this turn, and another in the next."""
        for row in jit.loop(item.rows):
            query = self.sequence.line(self.problem.q, item.kv_head, item.first + row)
            self.microkernel.widen_line(query, self.queries.at(row), self.sizes.key)
        self._multiply(item, turn)
        extras = jit.scratch(self.sums.dtype, MOST_ROWS, 2)
        for row in jit.loop(item.rows):
            extras[row, 0] = block_max = self._score(item, row)
            extras[row, 1] = self._exponentiate(item, row, block_max)
        for first in jit.loop(0, item.rows, self.height):
            self._add_values(item, turn, first)
        for row in jit.loop(item.rows):
            self.sums[row, Span(self.sizes.value, 2)] = extras[row, Span(0, 2)]

    def _line(self, which: _Located, item: Item, turn: Value, key: Value) -> Array:
        position = item.origin + jit.minimum(key, item.high - 1)
        return which.cache.line(which.place(turn, key), item.kv_head, position)

    def _multiply(self, item: Item, turn: Value) -> None:
        microkernel, lanes, cache = self.microkernel, self.lanes, self.keys.cache
        width = cache.square_channels or lanes * self.step
        quick = self.sizes.key // width * width if cache.square_channels else 0
        share = jit.ceil_div(lanes, jit.ceil_div(self.sizes.key, width))

        def add(first: Value, channel: Index, operands: Callable[[], Iterable[Value]]) -> None:
            for n in range(share):
                key = first + jit.minimum(jit.index(channel) // width * share + n, lanes - 1)
                self.values.cache.prefetch(self.values.place(turn, key), 0, self.sizes.value)
            keys, word = Span(first, lanes), microkernel.word_of(channel)
            for row in jit.loop(0, item.rows, self.height):
                queries = self.queries.shifted(row, word).pinned()
                totals = [self.scores[row + n, keys] for n in range(self.height)]
                for step, operand in enumerate(operands()):
                    for n, total in enumerate(totals):
                        query = queries[n, step].broadcast(lanes)
                        totals[n] = jit.pinned(microkernel.multiply_add(operand, query, total))
                for n, total in enumerate(totals):
                    self.scores[row + n, keys] = total

        begin, end = self._edges(item)
        scales = jit.scratch(self.scores.dtype, BLOCK)
        for first in jit.loop(begin, end, lanes):
            for row in jit.loop(item.rows):
                self.scores[row, Span(first, lanes)] = 0.0
        for key in jit.loop(begin, end) if cache.is_scaled and quick else ():
            scales[key] = cache.scale(self.keys.place(turn, key))
        # Neighbouring rounds add to the scores of different keys, and so overlap.
        for start in jit.loop(begin, end, _KEYS_AT_ONCE):
            stop = jit.minimum(start + _KEYS_AT_ONCE, end)
            for channel in jit.loop(0, quick, width) if quick else ():
                for first in jit.loop(start, stop, lanes):
                    places = [self.keys.place(turn, first + n) for n in range(lanes)]
                    words = cache.transposed_words(places, channel)
                    factors = scales[Span(first, lanes)] if cache.is_scaled else None
                    widened = functools.partial(cache.widened, words, factors)
                    add(first, channel, words.copy if self.step > 1 else widened)
            for rest in jit.spans(self.sizes.key - quick, lanes * self.step):
                span = rest.moved(quick)
                steps = lanes if span.length is None else int(microkernel.words(span.length))
                for first in jit.loop(start, stop, lanes):
                    lines = [self._line(self.keys, item, turn, first + n) for n in range(lanes)]
                    square = jit.transpose([microkernel.read_words(line, span) for line in lines])
                    add(first, span.start, square[:steps].copy)

    def _score(self, item: Item, number: Value) -> Value:
        """Turns one row's products into scores, and returns the largest."""
        sequence, problem, dtype = self.sequence, self.problem, self.scores.dtype
        row, kv_head = item.first + number, item.kv_head
        low, high = (edge.to(dtypes.int32) for edge in sequence.visible(row))
        biases = jit.scratch(dtype, BLOCK)
        if problem.mask is not None:
            sequence.load_biases(problem.mask, kv_head, row, item.origin, item.high, biases)
        running = Variable(jit.constant(-math.inf, dtype, self.lanes))
        for start in jit.loop(*self._edges(item), self.lanes):
            span = Span(start, self.lanes)
            keys, scores = span.moved(item.origin).positions(), self.scores[number, span]
            scores = sequence.scaled(scores)
            if problem.alibi_slopes is not None:
                distance = abs(sequence.position(row).to(dtypes.int32) - keys).to(dtype)
                scores = scores - sequence.slope(problem.alibi_slopes, kv_head, row) * distance
            if problem.mask is not None:
                scores = scores + biases[span]
            scores = jit.select((keys >= low) & (keys < high), scores, -math.inf)
            self.scores[number, span], running.value = scores, jit.maximum(running.value, scores)
        return jit.reduce_max(running.value)

    def _exponentiate(self, item: Item, row: Value, block_max: Value) -> Value:
        """Turns one row's scores into weights, and returns their sum."""
        microkernel, lanes, point = self.microkernel, self.lanes, softmax.reference_point(block_max)
        ((chains,),) = microkernel.zeros(1, 1)
        for start in jit.loop(*self._edges(item), lanes * self.step):
            scores = self.scores[row, Span(start, lanes * self.step, paired=self.step > 1)]
            weights = microkernel.as_word(jit.split(self.sequence.weights(scores, point), lanes))
            self.weights[row, Span(microkernel.words(start), lanes)] = weights
            chains.value = microkernel.add_word(weights, chains.value)
        return jit.reduce_sum(chains.value)

    def _add_values(self, item: Item, turn: Value, first: Value) -> None:
        microkernel, lanes, upcoming = self.microkernel, self.lanes, self.keys.cache
        # The rows' sums share half of the registers.
        vectors = min(jit.target().registers // 2 // power_of_two(self.height), 8)
        paired = self.values.cache.has_pairs and self.step == 1
        groups = jit.ceil_div(self.sizes.value, vectors * lanes)
        share = (
            jit.ceil_div(upcoming.size, groups * upcoming.line_channels) * upcoming.line_channels
        )
        for spans in _in_groups(_covering(self.sizes.value, lanes, paired), vectors * lanes):
            sums = [
                [Variable(jit.constant(0, self.sums.dtype, span.lanes)) for span in spans]
                for _ in range(self.height)
            ]
            ahead = spans[0].start // (vectors * lanes) * share
            for word in jit.loop(microkernel.word_of(item.low), microkernel.words(item.high)):
                keys = [word * self.step + n for n in range(self.step)]
                for key in keys:
                    upcoming.prefetch(self.keys.place(turn + 1, key), ahead, share)
                lines = [self._line(self.values, item, turn, key) for key in keys]
                values = [microkernel.interleave(lines, span) for span in spans]
                for row, totals in enumerate(sums):
                    weight = self.weights[first + row, word]
                    for total, value in zip(totals, values, strict=True):
                        factor = weight.broadcast(value.lanes)
                        total.value = microkernel.multiply_add(value, factor, total.value)
            for row, totals in enumerate(sums):
                for span, total in zip(spans, totals, strict=True):
                    self.sums[first + row, span._replace(length=None)] = total.value


def _covering(size: int, lanes: int, paired: bool) -> list[Span]:
    done = size & -2 * lanes if paired else 0
    spans = [Span(start, 2 * lanes, paired=True) for start in range(0, done, 2 * lanes)]
    rest = range(done, size, lanes)
    return spans + [Span(i, lanes, None if i + lanes <= size else size - i) for i in rest]


def _in_groups(spans: list[Span], channels: int) -> Iterator[list[Span]]:
    """Takes spans so many channels at a time, in a traced loop as far as they are alike."""
    alike = [span for span in spans if span[1:] == spans[0][1:] and span.length is None]
    count = max(channels // spans[0].lanes, 1)
    looped = len(alike) // count * count
    if looped:
        for start in jit.loop(0, looped * spans[0].lanes, count * spans[0].lanes):
            yield [span.moved(start) for span in spans[:count]]
    for index in range(looped, len(spans), count):
        yield spans[index : index + count]
