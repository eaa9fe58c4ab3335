"""Attention for many rows. It uses the GEMM microkernels, with its own size of register tile.

Each lane holds one row. So the softmax needs no reduction across lanes, and keys and values are
broadcast from their own layout. Only queries and results are transposed, once each.
"""

import math

from infini import jit
from infini.backends.cpu.drivers.program import FLOPS_PER_NANOSECOND, Program
from infini.backends.cpu.kernels.attention import softmax
from infini.backends.cpu.kernels.attention.cache import Cache, HeadSizes
from infini.backends.cpu.kernels.attention.sequence import (
    Sequence,
    Traced,
    find_sequence,
    microkernel_of,
    packed_for_kernel,
)
from infini.backends.cpu.kernels.attention.softmax import BLOCK, TOTAL_DTYPE, Merge
from infini.backends.cpu.microkernels import tiles
from infini.backends.cpu.microkernels.tiles import Tile
from infini.contracts.attention_problem import Attention
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.jit import Array, Const, Span, Value, Variable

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
    traced, starts, per_head = packed_for_kernel(problem), None, batch * jit.ceil_div(rows, height)
    if is_packed:
        starts = program.buffer(dtypes.int64, (batch + 1,))
        program.run(_count_tasks, 1, traced, starts, height, more_rows_than, cost=5 * batch)
        per_head = rows // height + min(batch, rows // (more_rows_than + 1))
    program.run(
        _prefill,
        kv_heads * per_head,
        *(traced, starts, height, per_head),
        cost=2 * all_rows * size * (problem.key_capacity + 32) / FLOPS_PER_NANOSECOND,
        flush_denormals=True,
        sizes=HeadSizes.of(problem),
    )


@jit.kernel
def _count_tasks(
    task: Value, problem: Traced, starts: Array, height: Value, more_rows_than: Value
) -> None:
    """Writes the running totals of each packed sequence's tasks for one KV head."""
    starts[0] = 0
    for number in jit.loop(problem.q.shape[0]):
        rows, tasks = Sequence(problem, number).rows, Variable(0)
        with jit.when(rows > more_rows_than):
            tasks.value = jit.ceil_div(rows, height)
        starts[number + 1] = starts[number] + tasks.value


def _find_rows(
    problem: Traced, starts: Array | None, place: Value, height: Value
) -> tuple[Sequence, Value]:
    """Returns the sequence and the first row of task number `place` among a KV head's tasks."""
    if starts is None:
        group = jit.index(problem.q.shape[-2] // problem.k.shape[-2])
        per_sequence = jit.ceil_div(problem.q.shape[-3] * group, height)
        return Sequence(problem, place // per_sequence), place % per_sequence * height
    with jit.when(place >= starts[starts.shape[0] - 1]):
        jit.stop()
    number = find_sequence(starts, place)
    return Sequence(problem, number), (place - starts[number]) * height


@jit.kernel
def _prefill(
    task: Value,
    problem: Traced,
    starts: Array | None,
    height: Value,
    per_head: Value,
    *,
    sizes: Const[HeadSizes],
) -> None:
    # Later rows see the most keys under a causal mask, so their tasks start first.
    sequence, first = _find_rows(problem, starts, per_head - 1 - task % per_head, height)
    count = jit.minimum(height, sequence.rows - first)
    rows = _Rows(sequence, task // per_head, first, count, sizes)
    rows.load_queries()
    low, high = sequence.visible(first)[0], sequence.visible(first + count - 1)[1]
    for block in jit.loop(low & -BLOCK, high, BLOCK):
        rows.load_block(block, jit.maximum(block, low), jit.minimum(block + BLOCK, high))
        for panel in jit.loop(jit.ceil_div(count, rows.tile.nr)):
            rows.attend(panel, block)
    rows.store_results()


class _Rows:
    """The state of one task: its rows, in panels as wide as a tile, and the current block of
    keys."""

    def __init__(
        self, sequence: Sequence, kv_head: Value, first: Value, count: Value, sizes: HeadSizes
    ) -> None:
        self.sequence, self.problem, self.kv_head = sequence, sequence.problem, kv_head
        self.first, self.count, self.sizes = first, count, sizes
        compute_dtype = self.compute_dtype = sequence.compute_dtype
        self.tile = _tile(jit.target(), compute_dtype)
        self.spans = self.tile.spans(self.tile.vectors)
        width = self.tile.nr
        panels, padded_value_size = _MOST_ROWS // width, tiles.padded(sizes.value, compute_dtype)
        self.microkernel = microkernel_of(self.problem)
        word_dtype, self.step = self.microkernel.word_dtype, self.microkernel.per_word
        padded_key_size = tiles.padded(jit.ceil_div(sizes.key, self.step), word_dtype)
        self.queries = jit.scratch(word_dtype, panels, padded_key_size, width)
        self.results = jit.scratch(TOTAL_DTYPE, panels, padded_value_size, width)
        self.row_sum = jit.scratch(TOTAL_DTYPE, panels, width)
        self.points, self.slopes = (jit.scratch(compute_dtype, panels, width) for _ in range(2))
        self.low, self.seen, self.positions = (
            jit.scratch(dtypes.int32, panels, width) for _ in range(3)
        )
        self.keys = jit.scratch(word_dtype, BLOCK, padded_key_size)
        self.values = jit.scratch(word_dtype, BLOCK // self.step, padded_value_size)
        self.scores, self.biases = (jit.scratch(compute_dtype, BLOCK, width) for _ in range(2))
        self.weights = self.scores.view(word_dtype)
        self.lines = jit.scratch(
            compute_dtype, self.tile.lanes, max(padded_key_size, padded_value_size, BLOCK)
        )

    def _row(self, number: Value) -> Value:
        """Returns a row's index. The task's last panel is padded with copies of its last row."""
        return self.first + jit.minimum(number, self.count - 1)

    def load_queries(self) -> None:
        sequence, (_, _, lanes), width = self.sequence, self.tile, self.tile.nr
        lines = self.lines.view(self.microkernel.word_dtype)
        for start in jit.loop(0, jit.ceil_div(self.count, width) * width, lanes):
            panel, column = start // width, start % width
            for line in jit.loop(lanes):
                row, place = self._row(start + line), (panel, column + line)
                query = sequence.line(self.problem.q, self.kv_head, row)
                self.microkernel.widen_line(query, lines.at(line), self.sizes.key)
                self.points[place], self.row_sum[place] = sequence.start(self.kv_head, row)
                low, high = sequence.visible(row)
                self.low[place], self.seen[place] = low, high - low
                if self.problem.alibi_slopes is not None:
                    self.positions[place] = sequence.position(row)
                    self.slopes[place] = sequence.slope(
                        self.problem.alibi_slopes, self.kv_head, row
                    )
            for word in jit.loop(0, self.microkernel.words(self.sizes.key), lanes):
                transposed = self.queries.at(panel).shifted(word, column)
                tiles.transpose_square(lines.shifted(0, word), transposed)
            for channel in jit.loop(jit.ceil_div(self.sizes.value, lanes) * lanes):
                self.results[panel, channel, Span(column, lanes)] = 0.0

    def load_block(self, block: Value, low: Value, high: Value) -> None:
        caches = [Cache(self.problem, self.sizes, are_keys) for are_keys in (True, False)]
        for key, page, slot in self.sequence.each_key(low, high):
            k, v = (x.line(x.place(page, slot, self.kv_head), self.kv_head, key) for x in caches)
            self.microkernel.widen_line(k, self.keys.at(key - block), self.sizes.key)
            self.microkernel.pack_row(v, self.sizes.value, self.values, key, block, low)

    def attend(self, panel: Value, block: Value) -> None:
        first = panel * self.tile.nr
        low = jit.maximum(self.sequence.visible(self._row(first))[0] - block, 0)
        high = jit.minimum(
            self.sequence.visible(self._row(first + self.tile.nr - 1))[1] - block, BLOCK
        )
        with jit.when(low < high):
            if self.problem.mask is not None:
                self._load_mask(self.problem.mask, first, block, high)
            low, high = low & -self.step, high + (self.step - 1) & -self.step
            self._multiply(panel, low, high)
            block_max = self._score(panel, block, low, high)
            block_sums = self._exponentiate(block_max, low, high)
            merges = []
            for span, largest, block_sum in zip(self.spans, block_max, block_sums, strict=True):
                merges.append(merge := Merge.of(self.points[panel, span], largest))
                self.points[panel, span] = merge.point
                self.row_sum[panel, span] = merge.added(self.row_sum[panel, span], block_sum)
            self._add_values(panel, merges, low, high)

    def _load_mask(self, mask: Array, first: Value, block: Value, high: Value) -> None:
        lanes = self.tile.lanes
        for column in jit.loop(0, self.tile.nr, lanes):
            for line in jit.loop(lanes):
                row = self._row(first + column + line)
                self.sequence.load_biases(mask, self.kv_head, row, block, high, self.lines.at(line))
            for key in jit.loop(0, high, lanes):
                tiles.transpose_square(self.lines.shifted(0, key), self.biases.shifted(key, column))

    def _multiply(self, panel: Value, low: Value, high: Value) -> None:
        tile, steps = self.tile, self.microkernel.words(self.sizes.key)
        for key in jit.loop(low & -tile.mr, high, tile.mr):
            sums = self.microkernel.zeros(tile.mr, tile.vectors)
            keys = tiles.lines_of(self.keys.shifted(key), tile.mr)
            self.microkernel.accumulate(sums, keys, self.queries.at(panel), steps)
            for offset, totals in enumerate(sums):
                for span, total in zip(self.spans, totals, strict=True):
                    self.scores[key + offset, span] = total.value

    def _score(self, panel: Value, block: Value, low: Value, high: Value) -> list[Value]:
        """Turns products into scores, and returns each row's largest."""
        nothing = jit.constant(-math.inf, self.compute_dtype, self.tile.lanes)
        block_max = [Variable(nothing) for _ in self.spans]
        windows = [
            (self.low[panel, span], self.seen[panel, span].view(dtypes.uint32))
            for span in self.spans
        ]
        for key in jit.loop(low, high):
            position = (block + key).to(dtypes.int32)
            for span, (first, seen), running in zip(self.spans, windows, block_max, strict=True):
                scores = self.sequence.scaled(self.scores[key, span])
                if self.problem.alibi_slopes is not None:
                    distance = abs(self.positions[panel, span] - position).to(self.compute_dtype)
                    scores = scores - self.slopes[panel, span] * distance
                if self.problem.mask is not None:
                    scores = scores + self.biases[key, span]
                is_seen = (position - first).view(dtypes.uint32) < seen
                self.scores[key, span] = scores = jit.select(is_seen, scores, -math.inf)
                running.value = jit.maximum(running.value, scores)
        if self.problem.draft_mask is not None:
            self._hide_drafts(self.problem.draft_mask, panel, block, (low, high), block_max)
        return [running.value for running in block_max]

    def _hide_drafts(
        self,
        mask: Array,
        panel: Value,
        block: Value,
        keys: tuple[Value, Value],
        block_max: list[Variable],
    ) -> None:
        drafts = self.sequence.drafts(mask, block, *keys)
        with jit.when(drafts[0] < drafts[1]):
            for column in jit.loop(self.tile.nr):
                row, scores = self._row(panel * self.tile.nr + column), self.scores.transposed
                self.sequence.hide_drafts(mask, row, block, drafts, scores.at(column))
            for span, running in zip(self.spans, block_max, strict=True):
                running.value = jit.constant(-math.inf, self.compute_dtype, self.tile.lanes)
                for key in jit.loop(*keys):
                    running.value = jit.maximum(running.value, self.scores[key, span])

    def _exponentiate(self, block_max: list[Value], low: Value, high: Value) -> list[Value]:
        """Turns `scores` into `weights`, and returns each row's sum of them."""
        microkernel, lanes = self.microkernel, self.tile.lanes
        points = [softmax.reference_point(value) for value in block_max]
        chains = jit.scratch(self.compute_dtype, lanes, self.tile.nr)
        for chain in jit.loop(lanes):
            for span in self.spans:
                chains[chain, span] = 0.0
        for word in jit.loop(microkernel.words(low), microkernel.words(high)):
            for span, point in zip(self.spans, points, strict=True):
                scores = [self.scores[word * self.step + n, span] for n in range(self.step)]
                weights = microkernel.as_word([self.sequence.weights(x, point) for x in scores])
                self.weights[word, span], chain = weights, word & lanes - 1
                chains[chain, span] = microkernel.add_word(weights, chains[chain, span])
        half = Variable(lanes // 2)
        for _ in jit.loop_while(lambda: half.value > 0):
            for chain in jit.loop(half.value):
                for span in self.spans:
                    chains[chain, span] += chains[chain + half.value, span]
            half.value >>= 1
        return [chains[0, span] for span in self.spans]

    def _add_values(self, panel: Value, merges: list[Merge], low: Value, high: Value) -> None:
        first, count = self.microkernel.words(low), self.microkernel.words(high - low)
        for channel in jit.loop(0, self.sizes.value, self.tile.mr):
            results = self.results.at(panel).shifted(channel)
            sums = self.microkernel.zeros(self.tile.mr, self.tile.vectors)
            values = tiles.lines_of(self.values.shifted(first, channel).transposed, len(sums))
            self.microkernel.accumulate(sums, values, self.weights.shifted(first), count)
            for offset, totals in enumerate(sums):
                for span, merge, total in zip(self.spans, merges, totals, strict=True):
                    results[offset, span] = merge.added(results[offset, span], total.value)

    def store_results(self) -> None:
        lanes, width = self.tile.lanes, self.tile.nr
        for start in jit.loop(0, self.count, lanes):
            panel, column = start // width, start % width
            rows = Span(column, lanes)
            factor = softmax.normaliser(self.row_sum[panel, rows], self.compute_dtype)
            for channel in jit.loop(0, self.sizes.value, lanes):
                totals = (self.results[panel, channel + n, rows] for n in range(lanes))
                square = jit.transpose([softmax.normalised(total, factor) for total in totals])
                for n, vector in enumerate(square):
                    self.lines[n, Span(channel, lanes)] = vector
            for line in jit.loop(jit.minimum(lanes, self.count - start)):
                row, place = self.first + start + line, (panel, column + line)
                out = self.sequence.line(self.problem.out, self.kv_head, row)
                for span in jit.spans(self.sizes.value, lanes):
                    out[span] = self.lines[line, Span(span.start, lanes)]
                self.sequence.store_lse(self.kv_head, row, self.points[place], self.row_sum[place])
