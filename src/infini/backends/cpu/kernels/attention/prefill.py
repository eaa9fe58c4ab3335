"""Attention for many rows, on the matrix core's microkernels, with a tile of its own.

Lanes run across rows. So the softmax needs no reduction across lanes, and keys and values are
broadcast from their own layout. Only queries and results are transposed, once each.
"""

import math

from infini import jit
from infini.backends.cpu.drivers.program import FLOPS_PER_NANOSECOND, Program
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
from infini.backends.cpu.microkernels.tiles import Tile
from infini.contracts.attention_problem import Attention
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.jit import Array, Cell, Const, Span, Stretch, Value, Variable

_KEYS = 96
"""Keys in a block. Blocks and stretches start at multiples of their size, so no result depends
on how rows are cut."""
_MOST_ROWS = 288


def _tile(target: jit.Target, compute_dtype: DType) -> Tile:
    lanes = target.lanes(compute_dtype)
    return Tile(8 if target.registers >= 32 else 4, 3 * lanes, lanes)


def plan(program: Program, problem: Attention, more_rows_than: int) -> None:
    batch, (length, heads, size) = problem.batch, problem.q.shape[-3:]
    kv_heads, is_packed = problem.k.shape[-2], problem.query_begin is not None
    rows = length * heads // kv_heads
    width = _tile(program.target, dtypes.working_float(problem.q.dtype)).nr
    all_rows = rows * kv_heads * (1 if is_packed else batch)
    height = min(max(all_rows // (4 * program.threads * width), 1), _MOST_ROWS // width) * width
    # A packed sequence has the tasks from `first row // height + its number` on.
    per_head = rows // height + batch if is_packed else batch * jit.ceil_div(rows, height)
    program.run(
        _prefill,
        kv_heads * per_head,
        *(packed_for_kernel(problem), height, per_head, more_rows_than),
        cost=2 * all_rows * size * (problem.key_capacity + 32) / FLOPS_PER_NANOSECOND,
        flush_denormals=True,
        key_size=size,
        value_size=problem.v.shape[-1],
    )


def _find_rows(problem: Traced, place: Value, height: Value) -> tuple[Sequence, Value]:
    """The sequence, and the first of its rows, for one of a KV head's tasks."""
    group, starts = jit.index(problem.q.shape[-2] // problem.k.shape[-2]), problem.query_begin
    if starts is None:
        per_sequence = jit.ceil_div(problem.q.shape[-3] * group, height)
        return Sequence(problem, place // per_sequence), place % per_sequence * height

    def first_task(number: Value) -> Value:
        return jit.index(starts[number]) * group // height + number

    low, high = Variable(0), Variable(problem.q.shape[0] - 1)
    for _ in jit.loop_while(lambda: low.value < high.value):
        middle = (low.value + high.value + 1) >> 1
        is_reached = first_task(middle) <= place
        low.value = jit.select(is_reached, middle, low.value)
        high.value = jit.select(is_reached, high.value, middle - 1)
    return Sequence(problem, low.value), (place - first_task(low.value)) * height


@jit.kernel
def _prefill(
    task: Value,
    problem: Traced,
    height: Value,
    per_head: Value,
    more_rows_than: Value,
    *,
    key_size: Const[int],
    value_size: Const[int],
) -> None:
    # Late rows see the most keys under a causal mask, so they go first.
    sequence, first = _find_rows(problem, per_head - 1 - task % per_head, height)
    with jit.when((first < 0) | (first >= sequence.rows) | (sequence.rows <= more_rows_than)):
        jit.stop()
    count = jit.minimum(height, sequence.rows - first)
    rows = _Rows(sequence, task // per_head, first, count, key_size, value_size)
    rows.load_queries()
    low, high = sequence.visible(first)[0], sequence.visible(first + count - 1)[1]
    panels, size = jit.ceil_div(count, rows.tile.nr), BLOCKS_IN_A_STRETCH * _KEYS
    for stretch in jit.stretches(low - low % size, high, size):
        for block in jit.loop(jit.maximum(stretch.start, low - low % _KEYS), stretch.stop, _KEYS):
            rows.load_block(block, jit.maximum(block, low), jit.minimum(block + _KEYS, high))
            for panel in jit.loop(panels):
                rows.attend(panel, block)
        with stretch.carrying():
            rows.carry(stretch, panels)
    rows.store_results()


class _Rows:
    """One task's rows, in panels of a tile's width, and the block of keys in hand."""

    def __init__(
        self,
        sequence: Sequence,
        kv_head: Value,
        first: Value,
        count: Value,
        key_size: int,
        value_size: int,
    ) -> None:
        self.sequence, self.problem, self.kv_head = sequence, sequence.problem, kv_head
        self.first, self.count, self.key_size, self.value_size = first, count, key_size, value_size
        compute_dtype = self.compute_dtype = sequence.compute_dtype
        self.tile = _tile(jit.target(), compute_dtype)
        self.spans = self.tile.spans(self.tile.vectors)
        width = self.tile.nr
        panels, padded_value_size = _MOST_ROWS // width, tiles.padded(value_size, compute_dtype)
        self.microkernel = sequence.microkernel
        word_dtype, self.step = self.microkernel.word_dtype, self.microkernel.per_word
        padded_key_size = tiles.padded(jit.ceil_div(key_size, self.step), word_dtype)
        self.queries = jit.scratch(word_dtype, panels, padded_key_size, width)
        self.results = jit.scratch(compute_dtype, panels, padded_value_size, width)
        self.row_max, self.row_sum, self.slopes = (
            jit.scratch(compute_dtype, panels, width) for _ in range(3)
        )
        self.low, self.seen, self.positions = (
            jit.scratch(dtypes.int32, panels, width) for _ in range(3)
        )
        self.keys = jit.scratch(word_dtype, _KEYS, padded_key_size)
        self.values = jit.scratch(word_dtype, _KEYS // self.step, padded_value_size)
        self.scores = jit.scratch(compute_dtype, _KEYS, width)
        self.weights = self.scores.view(word_dtype)
        self.lines = jit.scratch(
            compute_dtype, self.tile.lanes, max(padded_key_size, padded_value_size, _KEYS)
        )

    def _row(self, number: Value) -> Value:
        """The last panel is filled up with copies of the last row."""
        return self.first + jit.minimum(number, self.count - 1)

    def load_queries(self) -> None:
        sequence, (_, _, lanes), width = self.sequence, self.tile, self.tile.nr
        lines = self.lines.view(self.microkernel.word_dtype)
        for start in jit.loop(0, jit.ceil_div(self.count, width) * width, lanes):
            panel, column = start // width, start % width
            for line in jit.loop(lanes):
                row, place = self._row(start + line), (panel, column + line)
                query = sequence.line(self.problem.q, self.kv_head, row)
                self.microkernel.widen_line(query, lines.at(line), self.key_size)
                low, high = sequence.visible(row)
                self.low[place], self.seen[place] = low, high - low
                if self.problem.alibi_slopes is not None:
                    self.positions[place] = sequence.position(row)
                    self.slopes[place] = sequence.slope(
                        self.problem.alibi_slopes, self.kv_head, row
                    )
            for word in jit.loop(0, self.microkernel.words(self.key_size), lanes):
                transposed = self.queries.at(panel).shifted(word, column)
                tiles.transpose_square(lines.shifted(0, word), transposed)
            span = Span(column, lanes)
            self.row_max[panel, span], self.row_sum[panel, span] = -math.inf, 0.0
            for channel in jit.loop(self.results.shape[1]):
                self.results[panel, channel, span] = 0.0

    def load_block(self, block: Value, low: Value, high: Value) -> None:
        def widen(key: Value, page: Value, slot: Value) -> None:
            k, v = (x.row(page, 3).at(slot, self.kv_head) for x in (self.problem.k, self.problem.v))
            self.microkernel.widen_line(k, self.keys.at(key - block), self.key_size)
            self.microkernel.pack_row(v, self.value_size, self.values, key, block, low)

        self.sequence.each_key(low, high, widen)

    def attend(self, panel: Value, block: Value) -> None:
        first = panel * self.tile.nr
        low = jit.maximum(self.sequence.visible(self._row(first))[0] - block, 0)
        high = jit.minimum(
            self.sequence.visible(self._row(first + self.tile.nr - 1))[1] - block, _KEYS
        )
        with jit.when(low < high):
            if self.problem.mask is not None:
                self._load_mask(self.problem.mask, first, block, high)
            low, high = low & -self.step, high + (self.step - 1) & -self.step
            row_max = self._score(panel, block, low, high)
            rescales = self._exponentiate(panel, row_max, low, high)
            self._add_values(panel, rescales, low, high)

    def _load_mask(self, mask: Array, first: Value, block: Value, high: Value) -> None:
        """Leaves the mask's biases in `scores`."""
        lanes = self.tile.lanes
        for column in jit.loop(0, self.tile.nr, lanes):
            for line in jit.loop(lanes):
                row = self._row(first + column + line)
                self.sequence.load_biases(mask, self.kv_head, row, block, high, self.lines.at(line))
            for key in jit.loop(0, high, lanes):
                tiles.transpose_square(self.lines.shifted(0, key), self.scores.shifted(key, column))

    def _score(self, panel: Value, block: Value, low: Value, high: Value) -> list[Value]:
        """Fills `scores`, and returns each row's largest so far."""
        tile, problem = self.tile, self.problem
        # Hiding scores in place would become a masked store, which AMD's AVX2 does in microcode.
        products = jit.scratch(self.compute_dtype, _KEYS, tile.nr)
        for key in jit.loop(low & -tile.mr, high, tile.mr):
            sums = self.microkernel.zeros(tile.mr, tile.vectors)
            steps = self.microkernel.words(self.key_size)
            keys = tiles.lines_of(self.keys.shifted(key), tile.mr)
            self.microkernel.accumulate(sums, keys, self.queries.at(panel), steps)
            for offset, totals in enumerate(sums):
                for span, total in zip(self.spans, totals, strict=True):
                    products[key + offset, span] = total.value

        row_max = [Variable(self.row_max[panel, span]) for span in self.spans]
        windows = [
            (self.low[panel, span], self.seen[panel, span].view(dtypes.uint32))
            for span in self.spans
        ]
        for key in jit.loop(low, high):
            position = (block + key).to(dtypes.int32)
            for span, (first, seen), running in zip(self.spans, windows, row_max, strict=True):
                scores = self.sequence.capped(
                    products[key, span] * problem.scale.to(self.compute_dtype)
                )
                if problem.alibi_slopes is not None:
                    distance = abs(self.positions[panel, span] - position).to(self.compute_dtype)
                    scores = scores - self.slopes[panel, span] * distance
                if problem.mask is not None:
                    scores = scores + self.scores[key, span]
                scores = jit.select(
                    (position - first).view(dtypes.uint32) < seen, scores, -math.inf
                )
                self.scores[key, span] = scores
                running.value = jit.maximum(running.value, scores)
        return [running.value for running in row_max]

    def _exponentiate(
        self, panel: Value, row_max: list[Value], low: Value, high: Value
    ) -> list[Value]:
        """Turns `scores` into `weights`, and returns the factors by which earlier sums shrink."""
        fast_math = self.problem.out.dtype.size < 4
        points = [reference_point(value) for value in row_max]
        (totals,) = self.microkernel.zeros(1, self.tile.vectors)
        for key in jit.loop(low, high, self.step):
            for span, point, total in zip(self.spans, points, totals, strict=True):
                scores = [self.scores[key + n, span] for n in range(self.step)]
                word = self.microkernel.as_word(
                    [jit.exp(x - point, fast_math, True) for x in scores]
                )
                self.weights[self.microkernel.words(key), span] = word
                total.value = self.microkernel.add_word(word, total.value)
        rescales = []
        for span, new, total in zip(self.spans, row_max, totals, strict=True):
            rescales.append(shrinkage(self.row_max[panel, span], new))
            self.row_max[panel, span] = new
            self.row_sum[panel, span] = jit.fma(
                self.row_sum[panel, span], rescales[-1], total.value
            )
        return rescales

    def _add_values(self, panel: Value, rescales: list[Value], low: Value, high: Value) -> None:
        first, count = self.microkernel.words(low), self.microkernel.words(high - low)
        for channel in jit.loop(0, self.value_size, self.tile.mr):
            results = self.results.at(panel).shifted(channel)
            sums = self.microkernel.zeros(self.tile.mr, self.tile.vectors)
            values = tiles.lines_of(self.values.shifted(first, channel).transposed, len(sums))
            self.microkernel.accumulate(sums, values, self.weights.shifted(first), count)
            for offset, totals in enumerate(sums):
                for span, rescale, total in zip(self.spans, rescales, totals, strict=True):
                    results[offset, span] = jit.fma(results[offset, span], rescale, total.value)

    def carry(self, stretch: Stretch, panels: Value) -> None:
        """A row's bank has its results, then its sum, and then the maximum that they belong to."""
        size, (_, width, lanes) = self.value_size, self.tile
        banks = jit.scratch(self.compute_dtype, _MOST_ROWS // width, size + 2, width)
        for panel in jit.loop(panels):
            for column in jit.loop(0, width, lanes):
                span, bank = Span(column, lanes), banks.at(panel)
                rescale = shrinkage(bank[size + 1, span], self.row_max[panel, span])
                bank[size + 1, span] = self.row_max[panel, span]
                stretch.carry(
                    Cell(self.row_sum.at(panel), span), Cell(bank.at(size), span), rescale
                )
                for channel in jit.loop(size):
                    results = self.results.at(panel, channel)
                    stretch.carry(Cell(results, span), Cell(bank.at(channel), span), rescale)

    def store_results(self) -> None:
        lanes, width = self.tile.lanes, self.tile.nr
        for start in jit.loop(0, self.count, lanes):
            panel, column = start // width, start % width
            for channel in jit.loop(0, self.value_size, lanes):
                tiles.transpose_square(
                    self.results.at(panel).shifted(channel, column), self.lines.shifted(0, channel)
                )
            for line in jit.loop(jit.minimum(lanes, self.count - start)):
                row, row_sum = self.first + start + line, self.row_sum[panel, column + line]
                out = self.sequence.line(self.problem.out, self.kv_head, row)
                factor = normaliser(row_sum)
                for span in jit.spans(self.value_size, lanes):
                    out[span] = self.lines[line, Span(span.start, lanes)] * factor
                self.sequence.store_lse(
                    self.kv_head, row, self.row_max[panel, column + line], row_sum
                )
