"""Top-k and top-p sampling, by bisecting on a threshold. Nothing is sorted."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from infini import jit
from infini.backends.cpu import layout
from infini.backends.cpu.planners import check_rule, implements
from infini.backends.cpu.program import Entropy, Program, Whole
from infini.contracts.sampling import HasNoNan
from infini.core import dtypes
from infini.core.tensor import Number, Tensor
from infini.jit import Array, Span, Value, Variable


class Buffers(NamedTuple):
    """One thread's candidates, in order of id."""

    logits: Array
    weights: Array
    ids: Array


def candidate_buffers(program: Program, logits: Tensor) -> Buffers:
    work, padded = dtypes.working_float(logits.dtype), (logits.shape[-1] + 64,)
    return Buffers._make(
        program.thread_buffer(dtype, padded) for dtype in (work, work, dtypes.int32)
    )


@implements("top_k_top_p_sampling_from_logits")
def top_k_top_p_sampling_from_logits(
    program: Program,
    logits: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    indices: Tensor | None,
    filter_apply_order: str,
    seed: Number | None,
    offset: Number | None,
    out: Tensor,
) -> None:
    stream = (Entropy() if seed is None else Whole(seed), 0 if offset is None else Whole(offset))
    program.run(
        _sample,
        out.size,
        *(logits, top_k, top_p, indices, *stream, out, candidate_buffers(program, logits)),
        cost=out.size * logits.shape[1],
        flush_denormals=True,
        joint=filter_apply_order == "joint",
    )


@jit.kernel
def _sample(
    row: Value,
    logits: Array,
    top_k: Array | None,
    top_p: Array | None,
    indices: Array | None,
    seed: Value,
    offset: Value,
    out: Array,
    buffers: Buffers,
    *,
    joint: bool,
) -> None:
    candidates = Candidates(logits.at(row if indices is None else indices[row]), buffers)
    work = candidates.work
    k = jit.index(0 if top_k is None else top_k[row])
    p = jit.constant(1, work) if top_p is None else top_p[row].to(work)
    with jit.when(k.equals(1) | ~(abs(candidates.largest) < math.inf)):
        out[row] = candidates.first_largest()
        jit.stop()
    whole_row = candidates.weigh() if joint else None
    with jit.when((k > 0) & (k < candidates.count.value)):
        candidates.keep_largest(k.to(work), weighted=False)
    total = Variable(candidates.weigh())
    wanted = p * (total.value if whole_row is None else whole_row)
    with jit.when((p > 0) & (p < 1) & (wanted < total.value)):
        candidates.keep_largest(wanted, weighted=True)
        total.value = candidates.weigh()
    out[row] = candidates.pick(_uniform(seed, offset + row).to(work) * total.value)


def _uniform(seed: Value, counter: Value) -> Value:
    """Number `counter` of the SplitMix64 stream that the mixed seed starts, in [0, 1)."""

    def mix(x: Value) -> Value:
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
        x = (x ^ x >> 27) * 0x94D049BB133111EB
        return x ^ x >> 31

    state = mix(seed.to(dtypes.uint64)) + (counter.to(dtypes.uint64) + 1) * 0x9E3779B97F4A7C15
    return (mix(state) >> 11).to(dtypes.float64) * 2.0**-53


class Candidates:
    """The tokens that may still be drawn. A vector of `-inf` follows, so no loop has a tail."""

    def __init__(self, row: Array, buffers: Buffers) -> None:
        self.logits, self.weights, self.ids = buffers
        self.work = self.logits.dtype
        self.lanes = jit.lanes_of(self.work)
        self.count = Variable(jit.index(row.shape[0]))
        largest = self._filled(-math.inf)
        for span in jit.spans(row.shape[0], self.lanes):
            values = jit.maximum(-math.inf, row.load(span, fill=-math.inf))  # NaN becomes -inf.
            self.logits[span], self.ids[span] = values, span.positions()
            largest.value = jit.maximum(largest.value, values)
        self.largest = jit.reduce_max(largest.value)
        self._pad()

    def _filled(self, number: float) -> Variable:
        return Variable(jit.constant(number, self.work, self.lanes))

    def _pad(self) -> None:
        beyond = Span(self.count.value, self.lanes)
        self.logits[beyond], self.weights[beyond] = -math.inf, 0.0

    def _spans(self) -> Iterator[Span]:
        return (Span(start, self.lanes) for start in jit.loop(0, self.count.value, self.lanes))

    def first_largest(self) -> Value:
        """Before any are dropped."""
        start = Variable(0)

        def matches() -> Value:
            return jit.bits_of(self.logits[Span(start.value, self.lanes)].equals(self.largest))

        for _ in jit.loop_while(lambda: matches().equals(0)):
            start.value += self.lanes
        return start.value + jit.trailing_zeros(matches())

    def weigh(self) -> Value:
        """Sets the weights to the softmax's numerators, and returns their sum."""
        total = self._filled(0)
        for span in self._spans():
            self.weights[span] = weight = jit.exp(
                self.logits[span] - self.largest, never_positive=True
            )
            total.value += weight
        return jit.reduce_sum(total.value)

    def keep_largest(self, wanted: Value, weighted: bool) -> None:
        """Keeps the fewest of the largest whose weight, or else number, reaches `wanted`."""
        smallest = self._filled(math.inf)
        for span in self._spans():
            values = self.logits[span]
            smallest.value = jit.minimum(
                smallest.value, jit.select(values > -math.inf, values, math.inf)
            )
        # The last one to keep has a logit from `low` to `high`; `above` is what lies beyond `high`.
        low, high = Variable(jit.reduce_min(smallest.value)), Variable(self.largest)
        above = Variable(jit.constant(0, self.work))
        for _ in jit.loop_while(lambda: low.value < high.value):
            middle = jit.maximum(low.value * 0.5 + high.value * 0.5, low.value)
            pivot = jit.select(middle < high.value, middle, low.value)
            amount, number, next_up, next_down = self._survey(pivot, weighted)
            with jit.when(amount >= wanted):
                low.value = next_up
                with jit.when(number.to(dtypes.int64) * 8 < self.count.value):
                    self._compact(next_up, lambda logit: None)
            with jit.otherwise():
                high.value, above.value = next_down, amount

        edge = low.value
        tie_weight = jit.exp(edge - self.largest, never_positive=True) if weighted else 1
        ties = Variable(jit.maximum(0.5, (wanted - above.value) / tie_weight))

        def is_needed(logit: Value) -> Value:
            needed = (logit > edge) | (ties.value > 0)
            ties.value -= logit.equals(edge).to(self.work)
            return needed

        self._compact(edge, is_needed)

    def _survey(self, pivot: Value, weighted: bool) -> tuple[Value, Value, Value, Value]:
        """The amount and the number above `pivot`, and the nearest logit on either side."""
        weight, number = self._filled(0), self._filled(0)
        next_up, next_down = self._filled(math.inf), self._filled(-math.inf)
        for span in self._spans():
            values = self.logits[span]
            is_above = values > pivot
            if weighted:
                weight.value += jit.select(is_above, self.weights[span], 0)
            number.value += is_above.to(self.work)
            next_up.value = jit.minimum(next_up.value, jit.select(is_above, values, math.inf))
            next_down.value = jit.maximum(next_down.value, jit.select(is_above, -math.inf, values))
        count = jit.reduce_sum(number.value)
        amount = jit.reduce_sum(weight.value) if weighted else count
        return amount, count, jit.reduce_min(next_up.value), jit.reduce_max(next_down.value)

    def _compact(self, lowest: Value, is_needed: Callable[[Value], Value | None]) -> None:
        kept = Variable(0)
        for span in self._spans():
            remaining = Variable(jit.bits_of(self.logits[span] >= lowest))
            for _ in jit.loop_while(lambda: remaining.value.differs(0)):  # noqa: B023
                place = span.start + jit.trailing_zeros(remaining.value)
                remaining.value &= remaining.value - 1
                needed = is_needed(self.logits[place])
                for array in (self.logits, self.weights, self.ids):
                    array[kept.value] = array[place]
                kept.value += 1 if needed is None else jit.index(needed)
        self.count.value = kept.value
        self._pad()

    def pick(self, point: Value) -> Value:
        """The id at which the running total of the weights passes `point`."""
        rest, start = Variable(point.to(dtypes.float64)), Variable(0)
        chosen_rest = Variable(rest.value)
        # Rounding may leave some of `point` over, so the last with any weight is the fallback.
        for span in self._spans():
            amount = jit.reduce_sum(self.weights[span]).to(dtypes.float64)
            reached = (rest.value >= 0) & (amount > 0)
            start.value = jit.select(reached, span.start, start.value)
            chosen_rest.value = jit.select(reached, rest.value, chosen_rest.value)
            rest.value -= amount
        chosen = Variable(start.value)
        for place in jit.loop(start.value, start.value + self.lanes):
            weight = self.weights[place].to(dtypes.float64)
            chosen.value = jit.select((chosen_rest.value >= 0) & (weight > 0), place, chosen.value)
            chosen_rest.value -= weight
        return self.ids[chosen.value]


@check_rule.register
def _check_no_nan(rule: HasNoNan, program: Program) -> None:
    tasks, rows = layout.batches(rule.tensor.shape[0], rule.tensor.size / 8)
    program.run(_has_no_nan, tasks, rule.tensor, rows, cost=rule.tensor.size / 8)


@jit.kernel
def _has_no_nan(task: Value, logits: Array, rows: layout.Batches) -> None:
    for row in rows.of(task):
        for span in jit.spans(logits.shape[1], jit.lanes_of(dtypes.float32)):
            with jit.when(jit.bits_of(logits[row, span].is_nan()).differs(0)):
                jit.fail()
