"""One sequence of a traced `Attention`: its queries, its keys, and which keys a query sees."""

import math
from collections.abc import Iterator

from infini import jit
from infini.backends.cpu import microkernels
from infini.backends.cpu.drivers.program import Int64Arg
from infini.contracts.attention_problem import Attention
from infini.core import dtypes
from infini.core.tensor import Number, Tensor
from infini.jit import Array, Index, Value

Traced = Attention[Array, Value, Value]


def packed_for_kernel(problem: Attention) -> Attention[Tensor, Number | Int64Arg, int]:
    packed: Attention[Tensor, Number | Int64Arg, int] = problem
    end = problem.key_end
    return packed._replace(key_end=Int64Arg(end)) if isinstance(end, Number) else packed


def microkernel_of(problem: Traced) -> microkernels.Microkernel:
    if problem.key_scales or problem.split_keys:
        return microkernels.widening(jit.target(), dtypes.working_float(problem.q.dtype))
    return microkernels.select(jit.target(), problem.q.dtype, problem.k.dtype, problem.out.dtype)


def find_sequence(starts: Array, place: Value) -> Value:
    """Returns the last sequence whose entry in the running totals `starts` is at most `place`."""
    low, high = jit.Variable(0), jit.Variable(starts.shape[0] - 2)
    for _ in jit.loop_while(lambda: low.value < high.value):
        middle = (low.value + high.value + 1) >> 1
        is_reached = starts[middle] <= place
        low.value = jit.select(is_reached, middle, low.value)
        high.value = jit.select(is_reached, high.value, middle - 1)
    return low.value


class Sequence:
    def __init__(self, problem: Traced, number: Value) -> None:
        def read(source: Array | Value | None, default: Index) -> Value:
            value = source[number] if isinstance(source, Array) else source
            return jit.index(default if value is None else value)

        self.problem, self.number = problem, number
        self.compute_dtype = dtypes.working_float(problem.q.dtype)
        self.group = jit.index(problem.q.shape[-2] // problem.k.shape[-2])
        self.query_begin = read(problem.query_begin, 0)
        self.query_end = read(problem.query_end, problem.q.shape[-3])
        self.rows = (self.query_end - self.query_begin) * self.group
        self.cache_row = read(problem.cache_rows, number)
        self.key_begin = read(problem.key_begin, 0)
        self.key_end = read(problem.key_end, problem.key_capacity)
        """The end of the keys that were already in the cache, where appended keys begin."""
        if problem.negative_is_empty:
            self.key_end = jit.maximum(self.key_end, 0)
        self.key_count = self.key_end + problem.appended - self.key_begin
        self.first_key = jit.index(0) if problem.keys_start_at_zero else self.key_begin

    def locate_row(self, kv_head: Value, row: Index) -> tuple[Value, Value]:
        """Returns the indices of the row's query and of its query head."""
        row = jit.index(row)
        return self.query_begin + row // self.group, kv_head * self.group + row % self.group

    def line(self, array: Array, kv_head: Value, row: Index) -> Array:
        """Returns the row's part of `q`, `out` or `mask`."""
        return array.row(self.number, 3).at(*self.locate_row(kv_head, row))

    def position(self, row: Index) -> Value:
        query = jit.index(row) // self.group
        return (
            query
            if self.problem.top_left
            else query + self.key_count - (self.query_end - self.query_begin)
        )

    def visible(self, row: Index) -> tuple[Value, Value]:
        """Returns `(low, high)` such that the row sees the keys in `range(low, high)`. `high` is
        never less than `low`."""
        position = self.position(row)
        low = jit.minimum(jit.maximum(position - self.problem.window_left, 0), self.key_count)
        high = jit.minimum(position + self.problem.window_right + 1, self.key_count)
        return low, jit.maximum(high, low)

    def slope(self, slopes: Array, kv_head: Value, row: Index) -> Value:
        return slopes[self.number, self.locate_row(kv_head, row)[1]].to(self.compute_dtype)

    def start(self, kv_head: Value, row: Index) -> tuple[Value, float]:
        """Returns the row's softmax reference point and sum of weights before any key. An attention
        sink counts as a key with no value."""
        if self.problem.sinks is None:
            return jit.constant(-math.inf, self.compute_dtype), 0.0
        return self.problem.sinks[self.locate_row(kv_head, row)[1]].to(self.compute_dtype), 1.0

    def page(self, table: Array, entry: Value) -> Value:
        """Returns a page number from the block table, and fails the call if the page is outside the
        cache. The check is repeated here because another thread may change the table."""
        page = jit.index(table.load_once(self.cache_row, entry))
        with jit.when((page < 0) | (page >= self.problem.k.shape[0])):
            jit.fail()
        return page

    def each_run(self, low: Index, high: Index) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Loops over the runs of keys that are neighbours in the cache. Yields a run's first key,
        its end, a page and a slot, where that key is at `k.row(page, 3)[slot]`."""
        table = self.problem.block_table
        if table is None:
            yield jit.index(low), jit.index(high), self.cache_row, self.first_key + low
            return
        page_size = self.problem.k.shape[1]
        entry, done = jit.Variable((self.first_key + low) // page_size), jit.Variable(low)
        for _ in jit.loop_while(lambda: done.value < high):
            page, origin = self.page(table, entry.value), entry.value * page_size - self.first_key
            end = jit.minimum(origin + page_size, high)
            yield done.value, end, page, done.value - origin
            entry.value, done.value = entry.value + 1, end

    def each_key(self, low: Index, high: Index) -> Iterator[tuple[Value, Value, Value]]:
        """Yields a key, its page and its slot."""
        for first, end, page, slot in self.each_run(low, high):
            for key in jit.loop(first, end):
                yield key, page, slot + (key - first)

    def scaled(self, products: Value) -> Value:
        scores = products * self.problem.scale.to(self.compute_dtype)
        if self.problem.softcap is None:
            return scores
        cap = self.problem.softcap.to(self.compute_dtype)
        return cap * jit.tanh(scores * (1 / cap))

    def load_biases(
        self, mask: Array, kv_head: Value, row: Index, first: Value, count: Value, biases: Array
    ) -> None:
        """Fills a line of scratch memory with what `mask` adds to the scores of `count` keys."""
        mask = self.line(mask, kv_head, row).shifted(first)
        for span in jit.spans(count, jit.lanes_of(self.compute_dtype)):
            bias = mask[span]
            if not mask.dtype.is_float:
                bias = jit.select(bias.differs(0), jit.constant(0, self.compute_dtype), -math.inf)
            biases[jit.Span(span.start, span.lanes)] = bias

    def drafts(self, mask: Array, origin: Value, low: Index, high: Index) -> tuple[Value, Value]:
        """Returns the start and stop of the keys from `low` to `high` that `draft_mask` covers. All
        four bounds count from `origin`."""
        first = self.position(0) - origin
        columns = mask.shape[-1] * (16 if mask.dtype is dtypes.uint16 else 1)
        return jit.maximum(first, low), jit.minimum(first + columns, high)

    def hide_drafts(
        self, mask: Array, row: Index, origin: Value, keys: tuple[Value, Value], scores: Array
    ) -> None:
        """Applies `draft_mask` to a row's scores, for the keys that `drafts` gave."""
        words = mask.at(self.number, self.query_begin + jit.index(row) // self.group)
        distance = origin - self.position(0)
        for key in jit.loop(*keys):
            column = key + distance
            if mask.dtype is dtypes.uint16:
                entry = jit.index(words[column >> 4]) >> (column & 15) & 1
            else:
                entry = words[column]
            scores[key] = jit.select(entry.differs(0), scores[key], -math.inf)

    def weights(self, scores: Value, point: Value) -> Value:
        return jit.exp(scores - point, self.problem.out.dtype.size < 4, never_positive=True)

    def store_lse(self, kv_head: Value, row: Index, point: Value, row_sum: Value) -> None:
        if self.problem.lse is not None:
            lse = self.problem.lse.row(self.number, 2)
            logarithm = jit.log(row_sum.to(self.compute_dtype))
            lse[self.locate_row(kv_head, row)] = point + logarithm
