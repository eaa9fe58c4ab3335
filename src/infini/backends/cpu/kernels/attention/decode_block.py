"""Computes the attention of a few rows to one block of keys, directly from the cache.

For the scores, each lane holds one key, so keys are transposed in registers. That gives each score
the same sequence of multiply-adds as in `prefill`. For the values, each lane holds one channel.
Both phases read a few keys at a time for several KV heads, because those are adjacent in a page and
memory is fastest in long runs.

With many rows, as in speculative decoding and latent attention, the arithmetic takes at least as
long as the reads. The transposed keys are then stored in a panel that all register tiles share. The
values are prefetched into L2 during the scores, and the next keys during the values, so that memory
is never idle.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator

from infini import jit
from infini.backends.cpu.kernels.attention import softmax
from infini.backends.cpu.kernels.attention.cache import HeadSizes
from infini.backends.cpu.kernels.attention.places import Item, Places
from infini.backends.cpu.kernels.attention.sequence import Sequence, microkernel_of
from infini.backends.cpu.kernels.attention.softmax import BLOCK
from infini.backends.cpu.microkernels import operands, tiles
from infini.core import dtypes
from infini.core.integers import power_of_two
from infini.jit import Index, Span, Value, Variable

SLOTS = 128
"""The most rows in an item, over all its KV heads and including the padding of `slots_for`."""


def _tall(height: int) -> int:
    """Returns how many rows share each load of a value when there are more than `height` rows."""
    return 4 if height < 3 else height


def slots_for(rows: Value, height: int) -> Value:
    """Returns the number of rows of a KV head, rounded up to whole tiles."""
    return jit.select(rows > height, jit.ceil_div(rows, _tall(height)) * _tall(height), height)


class Block:
    def __init__(self, sequence: Sequence, sizes: HeadSizes, height: int) -> None:
        """`height` is the number of rows in the smallest tile, whose rows share each load of a key
        or a value."""
        self.sequence, self.problem, self.sizes = sequence, sequence.problem, sizes
        self.microkernel, self.height = microkernel_of(self.problem), height
        dtype, word_dtype = sequence.compute_dtype, self.microkernel.word_dtype
        self.lanes, self.step = jit.lanes_of(dtype), self.microkernel.per_word
        self.places = Places(sequence, sizes, self.lanes * self.step)
        is_dot = self.step > 1
        self.score_heights = (6, 8) if is_dot else (4, 6)
        """The two possible heights of a tile that is two vectors of keys wide. Dot-product
        instructions have a longer latency to hide, so their tiles are taller."""
        self.short_rows = height if is_dot else max(height, 2)
        """This many rows or fewer are not worth padding to a taller tile."""
        are_slow = self.problem.k.dtype.size >= 4 or self.problem.key_bias is not None
        self.direct_rows = 16 if are_slow and height > 2 else self.short_rows
        """With at most this many rows, keys are multiplied in the registers that transposed them,
        without a panel. Wide or biased keys load more slowly, which hides the arithmetic of more
        rows."""
        self.words = jit.ceil_div(sizes.key, self.step)
        slots = SLOTS + max(self.score_heights)
        self.queries = jit.scratch(word_dtype, slots, tiles.padded(self.words, dtype))
        self.scores = jit.scratch(dtype, slots, tiles.padded(BLOCK + self.lanes, dtype))
        self.panel = jit.scratch(word_dtype, self.words, self.places.run)
        """One head's run of keys, transposed."""
        self.weights = self.scores.view(word_dtype)
        self.sums = jit.scratch(dtype, slots, tiles.padded(sizes.value + 2, dtype))
        """For each slot: its sums of values, its largest score, and its sum of weights."""

    def rows(self, item: Item) -> Iterator[tuple[Value, Value, Value]]:
        """Yields each row's slot, its KV head, and its number in the sequence."""
        for head in jit.loop(item.heads):
            for row in jit.loop(item.rows):
                yield self._slot(item, head) + row, item.kv_head + head, item.first + row

    def _slot(self, item: Item, head: Value) -> Value:
        return head * slots_for(item.rows, self.height)

    def load_queries(self, item: Item) -> None:
        for slot, kv_head, row in self.rows(item):
            query = self.sequence.line(self.problem.q, kv_head, row)
            self.microkernel.widen_line(query, self.queries.at(slot), self.sizes.key)

    def reduce(self, item: Item) -> None:
        """Computes `sums` for an item. `places.move_on` and `load_queries` must have been
        called."""
        size, lanes, dtype = self.sizes.value, self.lanes, self.sums.dtype
        for slot, _, _ in self.rows(item):
            for first in jit.loop(*self.places.edges(item), lanes):
                self.scores[slot, Span(first, lanes)] = 0.0
            tiles.clear_line(self.sums.at(slot), size)
        for keys, head in self._runs(item):
            self._multiply(item, keys, head)
        extras = jit.scratch(dtype, SLOTS, 2)
        for slot, kv_head, row in self.rows(item):
            extras[slot, 0] = self._score(item, slot, kv_head, row)
        for slot, _, _ in self.rows(item):
            extras[slot, 1] = self._exponentiate(item, slot, extras[slot, 0])
        spans = _covering(size, lanes, self.places.values.has_pairs)
        for keys, head in self._runs(item):
            first = self._slot(item, head)
            end, tall = first + item.rows, _tall(self.height)
            if tall > self.height:
                short = first + (item.rows + (tall - 1 - self.short_rows)) // tall * tall
                self._add_values(item, keys, head, (first, short), tall, spans)
                first = short
            self._add_values(item, keys, head, (first, end), self.height, spans)
        for slot, _, _ in self.rows(item):
            for start in jit.loop(0, sum(x.lanes for x in spans if x.paired), 2 * lanes):
                in_pairs = self.sums[slot, Span(start, 2 * lanes)]
                self.sums[slot, Span(start, 2 * lanes, paired=True)] = in_pairs
            for extra in range(2):
                self.sums[slot, size + extra] = extras[slot, extra]

    def _runs(self, item: Item) -> Iterator[tuple[tuple[Value, Value], Value]]:
        begin, end = self.places.edges(item)
        count = self.places.run
        for start in jit.loop(begin, end, count):
            for head in jit.loop(item.heads):
                yield (start, jit.minimum(start + count, end)), head

    def _multiply(self, item: Item, keys: tuple[Value, Value], head: Value) -> None:
        microkernel, lanes, places = self.microkernel, self.lanes, self.places
        cache, first_slot = places.keys, self._slot(item, head)
        width = cache.square_channels or lanes * self.step
        quick = self.sizes.key // width * width if cache.square_channels else 0
        share = jit.ceil_div(lanes, jit.ceil_div(self.sizes.key, width))

        def add(first: Value, channel: Index, vectors: Callable[[], Iterable[Value]]) -> None:
            for n in range(share):
                key = first + (jit.index(channel) // width * share + n & lanes - 1)
                places.prefetch(cache, item, key, head, Span(0, self.sizes.key))
            span, word = Span(first, lanes), microkernel.word_of(channel)
            with jit.when(item.rows > self.direct_rows):
                for step, operand in enumerate(vectors()):
                    self.panel[word + step, span.moved(-keys[0])] = operand
            with jit.otherwise():
                for slot in jit.loop(first_slot, first_slot + item.rows, self.height):
                    queries = self.queries.shifted(slot, word).pinned()
                    totals = [self.scores[slot + n, span] for n in range(self.height)]
                    for step, operand in enumerate(vectors()):
                        for n, total in enumerate(totals):
                            query = jit.as_factor(queries[n, step], lanes)
                            totals[n] = jit.pinned(microkernel.multiply_add(query, operand, total))
                    for n, total in enumerate(totals):
                        self.scores[slot + n, span] = total

        scales = jit.scratch(self.scores.dtype, BLOCK)
        for key in jit.loop(*keys) if cache.is_scaled and quick else ():
            scales[key] = cache.scale(places.of(cache, key, head))
        # Consecutive iterations add to the scores of different keys, so they can overlap.
        for channel in jit.loop(0, quick, width) if quick else ():
            for first in jit.loop(*keys, lanes):
                found = [places.of(cache, first + n, head) for n in range(lanes)]
                words = cache.transposed_words(found, channel)
                factors = scales[Span(first, lanes)] if cache.is_scaled else None
                widened = functools.partial(cache.widened, words, factors)
                add(first, channel, words.copy if self.step > 1 else widened)
        for rest in jit.spans(self.sizes.key - quick, lanes * self.step):
            span = rest.moved(quick)
            steps = lanes if span.length is None else int(microkernel.words(span.length))
            for first in jit.loop(*keys, lanes):
                square = jit.transpose(self._read_keys(item, first, head, span))
                add(first, span.start, square[:steps].copy)
        with jit.when(item.rows > self.direct_rows):
            self._multiply_panel(item, keys, head)

    def _read_keys(self, item: Item, first: Value, head: Value, span: Span) -> list[Value]:
        """Returns a vector of words for each of `lanes` keys."""

        def read(n: Index) -> Value:
            line = self.places.line(self.places.keys, item, first + n, head)
            return self.microkernel.read_words(line, span)

        if self.problem.key_bias is None or self.sizes.key // 2 % min(self.lanes, 8) == 0:
            return [read(n) for n in range(self.lanes)]
        # The halves of such a bias are read in small pieces, which are slow to compile unrolled.
        square, whole = jit.scratch(self.panel.dtype, self.lanes, self.lanes), Span(0, self.lanes)
        for key in jit.loop(self.lanes):
            square[key, whole] = read(key)
        return [square[n, whole] for n in range(self.lanes)]

    def _multiply_panel(self, item: Item, keys: tuple[Value, Value], head: Value) -> None:
        """Multiplies the queries by `panel`, with the tile height that needs less padding."""
        low, tall = self.score_heights
        with jit.when(jit.ceil_div(item.rows, low) * low < jit.ceil_div(item.rows, tall) * tall):
            self._multiply_tiles(item, keys, head, low)
        with jit.otherwise():
            self._multiply_tiles(item, keys, head, tall)

    def _multiply_tiles(
        self, item: Item, keys: tuple[Value, Value], head: Value, height: int
    ) -> None:
        """Computes the scores in tiles of `height` rows. The last tile may overwrite scores of the
        next head, which are computed later."""
        places, lanes, (begin, end) = self.places, self.lanes, keys
        count = jit.ceil_div(item.rows, height)
        share = jit.ceil_div(end - begin, count)
        for tile in jit.loop(count):
            for key in jit.loop(begin + tile * share, jit.minimum(begin + (tile + 1) * share, end)):
                places.prefetch_far(places.values, key, head, Span(0, self.sizes.value))
            slot = self._slot(item, head) + tile * height
            queries = tiles.lines_of(self.queries.shifted(slot).pinned(), height)
            for first in jit.loop(begin, end, 2 * lanes):
                sums, panel = (
                    self.microkernel.zeros(height, 2),
                    self.panel.shifted(0, first - begin),
                )
                for word in jit.loop(self.words):
                    self.microkernel.step(sums, queries, panel, word)
                operands.copy(sums, operands.cells_of(self.scores.shifted(slot, first), height, 2))

    def _score(self, item: Item, slot: Value, kv_head: Value, row: Value) -> Value:
        """Turns one row's products into scores, and returns the largest."""
        sequence, problem, dtype = self.sequence, self.problem, self.scores.dtype
        low, high = (edge.to(dtypes.int32) for edge in sequence.visible(row))
        biases = jit.scratch(dtype, BLOCK)
        if problem.mask is not None:
            sequence.load_biases(problem.mask, kv_head, row, item.origin, item.high, biases)
        running = Variable(jit.constant(-math.inf, dtype, self.lanes))
        for start in jit.loop(*self.places.edges(item), self.lanes):
            span = Span(start, self.lanes)
            keys = span.moved(item.origin).positions()
            scores = sequence.scaled(self.scores[slot, span])
            if problem.alibi_slopes is not None:
                distance = abs(sequence.position(row).to(dtypes.int32) - keys).to(dtype)
                scores = scores - sequence.slope(problem.alibi_slopes, kv_head, row) * distance
            if problem.mask is not None:
                scores = scores + biases[span]
            scores = jit.select((keys >= low) & (keys < high), scores, -math.inf)
            self.scores[slot, span], running.value = scores, jit.maximum(running.value, scores)
        if (mask := problem.draft_mask) is not None:
            drafts = sequence.drafts(mask, item.origin, item.low, item.high)
            with jit.when(drafts[0] < drafts[1]):
                sequence.hide_drafts(mask, row, item.origin, drafts, self.scores.at(slot))
                running.value = jit.constant(-math.inf, dtype, self.lanes)
                for start in jit.loop(*self.places.edges(item), self.lanes):
                    scores = self.scores[slot, Span(start, self.lanes)]
                    running.value = jit.maximum(running.value, scores)
        return jit.reduce_max(running.value)

    def _exponentiate(self, item: Item, slot: Value, block_max: Value) -> Value:
        """Turns one row's scores into weights, and returns their sum."""
        microkernel, lanes, point = self.microkernel, self.lanes, softmax.reference_point(block_max)
        ((chains,),) = microkernel.zeros(1, 1)
        for start in jit.loop(*self.places.edges(item), lanes * self.step):
            scores = self.scores[slot, Span(start, lanes * self.step, paired=self.step > 1)]
            weights = microkernel.as_word(jit.split(self.sequence.weights(scores, point), lanes))
            self.weights[slot, Span(microkernel.words(start), lanes)] = weights
            chains.value = microkernel.add_word(weights, chains.value)
        return jit.reduce_sum(chains.value)

    def _add_values(
        self,
        item: Item,
        keys: tuple[Value, Value],
        head: Value,
        slots: tuple[Value, Value],
        height: int,
        spans: list[Span],
    ) -> None:
        microkernel, places, cache = self.microkernel, self.places, self.places.values
        low, high = jit.maximum(keys[0], item.low), jit.minimum(keys[1], item.high)
        # The rows' sums share half of the registers.
        lanes, vectors = self.lanes, min(jit.target().registers // 2 // power_of_two(height), 8)
        for group in _in_groups(spans, vectors * lanes):
            channels = Span(group[0].start, sum(span.lanes for span in group))
            if height == _tall(self.height):
                self._prefetch_keys(item, keys, head, channels)
            for slot in jit.loop(*slots, height):
                first = self.sums.shifted(slot, channels.start)
                cells = operands.cells_of(first, height, channels.lanes // lanes)
                sums = operands.in_registers(cells)
                for word in jit.loop(microkernel.word_of(low), microkernel.words(high)):
                    lines = []
                    for key in (word * self.step + n for n in range(self.step)):
                        places.prefetch(cache, item, key, head, channels)
                        lines.append(places.line(cache, item, key, head))
                    loaded = [microkernel.interleave(lines, span) for span in group]
                    values = [vector for each in loaded for vector in jit.split(each, lanes)]
                    for n, totals in enumerate(sums):
                        weight = jit.as_factor(self.weights[slot + n, word], lanes)
                        for total, value in zip(totals, values, strict=True):
                            total.value = microkernel.multiply_add(weight, value, total.value)
                operands.copy(sums, cells)

    def _prefetch_keys(
        self, item: Item, keys: tuple[Value, Value], head: Value, channels: Span
    ) -> None:
        """Prefetches the same fraction of the next item's keys as `channels` is of the values."""
        sizes = self.sizes
        count = min(jit.ceil_div(channels.lanes * sizes.key, sizes.value), sizes.key)
        share = Span(channels.start * sizes.key // sizes.value, count)
        with jit.when(item.rows > self.direct_rows):
            for key in jit.loop(*keys):
                self.places.prefetch_far(self.places.keys, key, head, share)


def _covering(size: int, lanes: int, paired: bool) -> list[Span]:
    done = size & -2 * lanes if paired else 0
    spans = [Span(start, 2 * lanes, paired=True) for start in range(0, done, 2 * lanes)]
    rest = range(done, size, lanes)
    return spans + [Span(i, lanes, None if i + lanes <= size else size - i) for i in rest]


def _in_groups(spans: list[Span], channels: int) -> Iterator[list[Span]]:
    """Yields the spans in groups of up to `channels` channels. Whole groups of identical spans
    share one run-time loop, and the rest are unrolled."""
    alike = [span for span in spans if span[1:] == spans[0][1:] and span.length is None]
    count = max(channels // spans[0].lanes, 1)
    looped = len(alike) // count * count
    if looped:
        for start in jit.loop(0, looped * spans[0].lanes, count * spans[0].lanes):
            yield [span.moved(start) for span in spans[:count]]
    for index in range(looped, len(spans), count):
        yield spans[index : index + count]
