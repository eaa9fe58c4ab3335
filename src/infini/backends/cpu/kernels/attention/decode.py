"""Attention for a few rows, where reading the cache is the limit.

Lanes run along a head's channels, straight from the cache. Long ones are split by keys, so that
every thread has work, and a second step merges the splits. Their number depends on sizes alone.
"""

import dataclasses
import math
from collections.abc import Iterator

from infini import jit
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.backends.cpu.kernels.attention.sequence import (
    BLOCKS_IN_A_STRETCH,
    Sequence,
    Traced,
    normaliser,
    packed_for_kernel,
    reference_point,
    shrinkage,
)
from infini.backends.cpu.microkernels import tiles
from infini.contracts.attention_problem import Attention
from infini.core import dtypes
from infini.core.integers import power_of_two
from infini.jit import Array, Cell, Const, Index, Span, Stretch, Value, Variable

ROWS_PER_TASK = 16
_KEYS = 64
_KEYS_IN_A_SPLIT = 256
_TASKS_WANTED = 256
_FEWEST_TASKS = 4
"""To have this many, splits may be as short as one block of keys."""


def plan(program: Program, problem: Attention, most_rows: int) -> None:
    """Serves the sequences with at most `most_rows` rows for each KV head."""
    (heads, size), (kv_heads, value_size) = problem.q.shape[-2:], problem.v.shape[-2:]
    units = problem.batch * kv_heads * jit.ceil_div(most_rows, ROWS_PER_TASK)
    num_splits = max(
        min(problem.key_capacity // _KEYS_IN_A_SPLIT, _TASKS_WANTED // units),
        min(problem.key_capacity // _KEYS, _FEWEST_TASKS // units),
        1,
    )
    compute_dtype = dtypes.working_float(problem.q.dtype)
    # Each row of a split: its weighted values, then its largest score and its total weight.
    partial = (
        program.buffer(compute_dtype, (units, num_splits, ROWS_PER_TASK, value_size + 2))
        if num_splits > 1
        else None
    )
    group, moved = heads // kv_heads, units * problem.key_capacity * (size + value_size)
    arguments = (packed_for_kernel(problem), partial, most_rows)
    program.run(
        _decode,
        units * num_splits,
        *arguments,
        cost=units * 300 + moved * max(problem.k.dtype.size, group) / BYTES_PER_NANOSECOND,
        flush_denormals=True,
        key_size=size,
        value_size=value_size,
        height=group if group <= 4 else 3 if group % 4 and not group % 3 else 4,
    )
    if partial is not None:
        cost = partial.size * group / ROWS_PER_TASK / 8
        program.run(_merge, units, *arguments, cost=cost, flush_denormals=True)


class _Unit:
    """Up to `ROWS_PER_TASK` rows of one sequence and KV head, and how their keys are split."""

    def __init__(
        self, problem: Traced, unit: Value, partial: Array | None, most_rows: Value
    ) -> None:
        chunks, kv_heads = jit.ceil_div(most_rows, ROWS_PER_TASK), problem.k.shape[-2]
        sequence = self.sequence = Sequence(problem, unit // (chunks * kv_heads))
        self.kv_head = unit // chunks % kv_heads
        self.first = unit % chunks * ROWS_PER_TASK
        self.count = jit.minimum(ROWS_PER_TASK, sequence.rows - self.first)
        with jit.when((self.count <= 0) | (sequence.rows > most_rows)):
            jit.stop()
        self.low, self.high = (
            sequence.visible(self.first)[0],
            sequence.visible(self.row(self.count))[1],
        )
        keys = jit.maximum(self.high - self.low, 1)
        wanted = jit.index(1)
        if partial is not None:
            fewest = jit.maximum(_FEWEST_TASKS // jit.index(partial.shape[0]), 1)
            wanted = jit.minimum(jit.maximum(keys // _KEYS_IN_A_SPLIT, fewest), partial.shape[1])
        self.split_keys = jit.ceil_div(keys, wanted * _KEYS) * _KEYS
        self.num_splits = jit.ceil_div(keys, self.split_keys)

    def row(self, number: Index) -> Value:
        """The last group is filled up with copies of the last row."""
        return self.first + jit.minimum(number, self.count - 1)

    def out(self, number: Index) -> Array:
        return self.sequence.line(self.sequence.problem.out, self.kv_head, self.row(number))


def _head_spans(size: int, cache: Array) -> list[Span]:
    """Covers a head, with paired spans as far as they are quicker."""
    lanes = jit.lanes_of(dtypes.working_float(cache.dtype))
    paired = size & -2 * lanes if cache.dtype is dtypes.bfloat16 and cache.has_unit_stride else 0
    spans = [Span(start, 2 * lanes, paired=True) for start in range(0, paired, 2 * lanes)]
    return spans + _covering(paired, size, lanes)


def _covering(start: int, end: int, lanes: int) -> list[Span]:
    return [Span(i, lanes, None if i + lanes <= end else end - i) for i in range(start, end, lanes)]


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


def _plain(span: Span) -> Span:
    """The span in scratch memory, which keeps a paired span's order and has room for all lanes."""
    return Span(span.start, span.lanes)


@jit.kernel
def _decode(
    task: Value,
    problem: Traced,
    partial: Array | None,
    most_rows: Value,
    *,
    key_size: Const[int],
    value_size: Const[int],
    height: Const[int],
) -> None:
    # Splits come outermost, so that neighbouring tasks read the other heads of the same tokens.
    number, split = (
        (task % partial.shape[0], task // partial.shape[0]) if partial else (task, jit.index(0))
    )
    unit = _Unit(problem, number, partial, most_rows)
    with jit.when(split >= unit.num_splits):
        jit.stop()
    rows = _Rows(unit, key_size, value_size, height)
    low = unit.low + split * unit.split_keys
    high = jit.minimum(low + unit.split_keys, unit.high)
    for stretch in jit.stretches(low, high, BLOCKS_IN_A_STRETCH * _KEYS):
        for block in jit.loop(stretch.start, stretch.stop, _KEYS):
            count = jit.minimum(_KEYS, high - block)
            rows.locate_keys(block, high)
            for first in jit.loop(0, unit.count, height):
                rows.score(first, count)
                for row in jit.loop(height):
                    rows.exponentiate(first + row, block, count)
                rows.add_values(first, count)
        with stretch.carrying():
            rows.carry(stretch)

    for row in jit.loop(unit.count):
        row_max, row_sum = rows.row_max[row], rows.row_sum[row]
        with jit.when(unit.num_splits.equals(1)):
            out, factor = unit.out(row), normaliser(row_sum)
            for span in rows.value_spans:
                out[span] = rows.results[row, _plain(span)] * factor
            unit.sequence.store_lse(unit.kv_head, unit.row(row), row_max, row_sum)
        if partial is not None:
            with jit.otherwise():
                saved = partial.at(number, split, row)
                for span in rows.value_spans:
                    saved[span] = rows.results[row, _plain(span)]
                saved[value_size], saved[value_size + 1] = row_max, row_sum


class _Rows:
    def __init__(self, unit: _Unit, key_size: int, value_size: int, height: int) -> None:
        self.unit, self.height = unit, height
        sequence = self.sequence = unit.sequence
        problem = self.problem = sequence.problem
        compute_dtype = self.compute_dtype = sequence.compute_dtype
        self.lanes, self.key_size, self.value_size = (
            jit.lanes_of(compute_dtype),
            key_size,
            value_size,
        )
        self.key_spans, self.value_spans = (
            _head_spans(key_size, problem.k),
            _head_spans(value_size, problem.v),
        )
        padded_rows = ROWS_PER_TASK + height
        microkernel = self.microkernel = sequence.microkernel
        if microkernel.per_word > 1:
            self.key_spans = _covering(0, key_size, microkernel.per_word * self.lanes)
        self.queries = jit.scratch(
            microkernel.word_dtype, padded_rows, tiles.padded(key_size, compute_dtype)
        )
        self.results = jit.scratch(
            compute_dtype, padded_rows, tiles.padded(value_size, compute_dtype)
        )
        # Hiding scores in place would become a masked store, as in `prefill`.
        self.products, self.scores = (
            jit.scratch(compute_dtype, padded_rows, _KEYS) for _ in range(2)
        )
        self.row_max, self.row_sum, self.rescales = (
            jit.scratch(compute_dtype, padded_rows) for _ in range(3)
        )
        self.offsets = jit.scratch(dtypes.int64, 2, 2 * _KEYS)
        for row in jit.loop(jit.ceil_div(unit.count, height) * height):
            query = sequence.line(problem.q, unit.kv_head, unit.row(row))
            for span in self.key_spans:
                words = microkernel.read_words(query, span)
                self.queries[row, self._place(span)] = words
            tiles.clear_line(self.results.at(row), value_size)
            self.row_max[row], self.row_sum[row] = -math.inf, 0.0

    def _place(self, span: Span) -> Span:
        return Span(self.microkernel.words(span.start), span.lanes // self.microkernel.per_word)

    def locate_keys(self, block: Value, high: Value) -> None:
        """Notes where this block's keys and values are, and the next block's for prefetching."""

        def note(key: Value, page: Value, slot: Value) -> None:
            for which, cache in enumerate((self.problem.k, self.problem.v)):
                line = cache.row(page, 3).at(slot, self.unit.kv_head)
                self.offsets[which, key - block] = line.offset

        known = jit.minimum(2 * _KEYS, high - block)
        self.sequence.each_key(block, block + known, note)
        for key in jit.loop(known, 2 * _KEYS):
            self.offsets[0, key] = self.offsets[0, known - 1]
            self.offsets[1, key] = self.offsets[1, known - 1]

    def _line(self, which: int, key: Index) -> Array:
        cache = (self.problem.k, self.problem.v)[which]
        return dataclasses.replace(
            cache.at(*[0] * (len(cache.shape) - 1)), offset=self.offsets[which, key]
        )

    def _sums_per_row(self) -> int:
        """The rows' sums share half of the registers."""
        return min(jit.target().registers // 2 // power_of_two(self.height), 8)

    def score(self, first: Value, count: Value) -> None:
        microkernel, keys = self.microkernel, self._sums_per_row()
        for start in jit.loop(0, count, keys):
            lines = [self._line(0, start + n) for n in range(keys)]
            for n in range(keys):
                upcoming = self._line(1, start + n)
                for channel in range(0, min(self.value_size, 256), 64 // upcoming.dtype.size):
                    upcoming.prefetch(channel, level=2)
            sums = microkernel.zeros(self.height, keys)
            for (span,) in _in_groups(self.key_spans, 1):
                words = [microkernel.read_words(line, span) for line in lines]
                pieces = [jit.split(vector, self.lanes) for vector in words]
                for row, totals in enumerate(sums):
                    for part, query in enumerate(
                        jit.split(self.queries[first + row, self._place(span)], self.lanes)
                    ):
                        for total, piece in zip(totals, pieces, strict=True):
                            total.value = microkernel.multiply_add(query, piece[part], total.value)
            scores = jit.split(
                jit.sum_each([total.value for totals in sums for total in totals]), keys
            )
            for row in range(self.height):
                self.products[first + row, Span(start, keys)] = scores[row]

    def exponentiate(self, number: Value, block: Value, count: Value) -> None:
        """Turns one row's scores into weights."""
        sequence, kv_head, row = self.sequence, self.unit.kv_head, self.unit.row(number)
        low, high = sequence.visible(row)
        low, high = low.to(dtypes.int32), jit.minimum(high, block + count).to(dtypes.int32)
        biases = None
        if self.problem.mask is not None:
            biases = jit.scratch(self.compute_dtype, _KEYS)
            sequence.load_biases(self.problem.mask, kv_head, row, block, count, biases)
        running = Variable(self.row_max[number].broadcast(self.lanes))
        for start in jit.loop(0, count, self.lanes):
            span = Span(start, self.lanes)
            keys = span.moved(block).positions()
            scores = sequence.capped(
                self.products[number, span] * self.problem.scale.to(self.compute_dtype)
            )
            if self.problem.alibi_slopes is not None:
                distance = abs(keys - sequence.position(row).to(dtypes.int32)).to(
                    self.compute_dtype
                )
                scores = scores - sequence.slope(self.problem.alibi_slopes, kv_head, row) * distance
            if biases is not None:
                scores += biases[span]
            self.scores[number, span] = scores = jit.select(
                (keys >= low) & (keys < high), scores, -math.inf
            )
            running.value = jit.maximum(running.value, scores)
        row_max = jit.reduce_max(running.value)
        point, total = reference_point(row_max), jit.Sum(self.compute_dtype, 1)
        for start in jit.loop(0, count, self.lanes):
            span = Span(start, self.lanes)
            weights = jit.exp(
                self.scores[number, span] - point, self.problem.out.dtype.size < 4, True
            )
            self.scores[number, span] = weights
            total.add(weights)
        self.rescales[number] = rescale = shrinkage(self.row_max[number], row_max)
        self.row_max[number], self.row_sum[number] = (
            row_max,
            jit.fma(self.row_sum[number], rescale, total.total()),
        )

    def add_values(self, first: Value, count: Value) -> None:
        vectors = self._sums_per_row()
        for spans in _in_groups(self.value_spans, vectors * self.lanes):
            sums = [
                [Variable(jit.constant(0, self.compute_dtype, span.lanes)) for span in spans]
                for _ in range(self.height)
            ]
            for key in jit.loop(count):
                line, upcoming = self._line(1, key), self._line(0, key + _KEYS)
                for channel in range(
                    0, sum(span.lanes for span in spans), 64 // upcoming.dtype.size
                ):
                    upcoming.prefetch(spans[0].start + channel, level=2)
                values = [line[span] for span in spans]
                for row, totals in enumerate(sums):
                    weight = self.scores[first + row, key]
                    for total, value in zip(totals, values, strict=True):
                        total.value = jit.fma(weight, value, total.value)
            for row, totals in enumerate(sums):
                results, rescale = self.results.at(first + row), self.rescales[first + row]
                for span, total in zip(map(_plain, spans), totals, strict=True):
                    results[span] = jit.fma(results[span], rescale, total.value)

    def carry(self, stretch: Stretch) -> None:
        banks = jit.scratch(self.compute_dtype, ROWS_PER_TASK, int(self.results.shape[1]))
        maxima, sums = (jit.scratch(self.compute_dtype, ROWS_PER_TASK) for _ in range(2))
        for row in jit.loop(self.unit.count):
            rescale = shrinkage(maxima[row], self.row_max[row])
            maxima[row] = self.row_max[row]
            stretch.carry(Cell(self.row_sum, row), Cell(sums, row), rescale)
            stretch.carry_lines(self.results.at(row), banks.at(row), self.value_size, rescale)


@jit.kernel
def _merge(number: Value, problem: Traced, partial: Array, most_rows: Value) -> None:
    unit = _Unit(problem, number, partial, most_rows)
    with jit.when(unit.num_splits.equals(1)):
        jit.stop()
    compute_dtype, size, splits = partial.dtype, problem.v.shape[-1], partial.at(number)
    lanes = jit.lanes_of(compute_dtype)
    for row in jit.loop(unit.count):
        row_max, row_sum = (
            Variable(jit.constant(-math.inf, compute_dtype)),
            Variable(jit.constant(0, compute_dtype)),
        )
        for split in jit.loop(unit.num_splits):
            row_max.value = jit.maximum(row_max.value, splits[split, row, size])
        for split in jit.loop(unit.num_splits):
            # The split's largest score gives way to the factor that its sums need.
            factor = jit.exp(splits[split, row, size] - reference_point(row_max.value))
            splits[split, row, size] = factor
            row_sum.value = jit.fma(factor, splits[split, row, size + 1], row_sum.value)
        out, scale = unit.out(row), normaliser(row_sum.value)
        for span in jit.spans(size, lanes):
            result = Variable(jit.constant(0, compute_dtype, lanes))
            for split in jit.loop(unit.num_splits):
                result.value = jit.fma(
                    splits[split, row, size], splits[split, row, span], result.value
                )
            out[span] = result.value * scale
        unit.sequence.store_lse(unit.kv_head, unit.row(row), row_max.value, row_sum.value)
