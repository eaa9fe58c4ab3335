"""The core of sampling: filters a row of logits by bisecting on a threshold. Nothing is sorted."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Generic

from infini import jit
from infini.backends.cpu.drivers.generics import TensorT
from infini.backends.cpu.drivers.program import Program
from infini.core import dtypes
from infini.core.dtypes import float64
from infini.core.tensor import Tensor
from infini.jit import Array, Span, Struct, Value, Variable

# Each lane adds this many terms in float32 before the sum moves to float64, so that a long tail of
# small weights is not rounded away.
_TERMS_PER_SUM = 32
BLOCK = 128


class Buffers(Struct, Generic[TensorT]):
    """One thread's candidates, in order of id, and the largest logit of each block of its row."""

    logits: TensorT
    weights: TensorT
    ids: TensorT
    maxima: TensorT


def candidate_buffers(program: Program, logits: Tensor) -> Buffers[Tensor]:
    compute_dtype, size = dtypes.working_float(logits.dtype), logits.shape[-1]
    kinds = compute_dtype, compute_dtype, dtypes.int32
    lists = [program.thread_buffer(dtype, (size + 64,)) for dtype in kinds]
    lists.append(program.thread_buffer(compute_dtype, (jit.ceil_div(size, BLOCK),)))
    return Buffers(*lists)


def list_all(row: Array, buffers: Buffers[Array]) -> Value:
    """Makes every token a candidate, and returns their number. NaN becomes `-inf`."""
    for span in jit.spans(row.shape[0], jit.lanes_of(buffers.logits.dtype)):
        buffers.logits[span] = jit.maximum(-math.inf, row[span])
        buffers.ids[span] = span.positions()
    return jit.index(row.shape[0])


def list_largest(row: Array, buffers: Buffers[Array], k: Value, gap: Value | None = None) -> Value:
    """Lists the tokens whose logits are within `gap` of the largest, and returns their number. If
    `k > 0`, most tokens that are not among the `k` largest are left out.

    If the maxima of `k` blocks reach a threshold then at least `k` tokens do, so only about `k`
    blocks are read a second time.
    """
    find_maxima(row, buffers.maxima)
    blocks = Candidates(buffers, list_all(buffers.maxima, buffers))
    floor = Variable(blocks.row_max)
    with jit.when(blocks.has_softmax & k.differs(1)):
        floor.value = blocks.kth_largest(k)
        if gap is not None:
            nearest = (blocks.row_max.to(float64) - gap).to(blocks.compute_dtype)
            floor.value = jit.maximum(floor.value, nearest)
    return list_from(row, buffers, floor.value)


def list_from(row: Array, buffers: Buffers[Array], floor: Value) -> Value:
    """Lists the tokens that reach `floor`, after `find_maxima`, and returns their number."""
    count = Variable(0)
    with jit.when(floor > -math.inf):
        buffers.ids[0] = 0  # Another thread may change the row, so that no token reaches the floor.
        for block in blocks_reaching(buffers.maxima, floor):
            _list_block(row, block * BLOCK, floor, buffers, count)
    with jit.otherwise():
        count.value = list_all(row, buffers)
    return count.value


def blocks_reaching(maxima: Array, floor: Value) -> Iterator[Value]:
    lanes = jit.lanes_of(maxima.dtype)
    for start in jit.loop(0, maxima.shape[0], lanes):
        span = Span(start, lanes, maxima.shape[0] - start)
        yield from _places(span, maxima.load(span, fill=-math.inf) >= floor)


def find_maxima(row: Array, maxima: Array) -> None:
    lanes, whole_blocks = jit.lanes_of(maxima.dtype), row.shape[0] // BLOCK

    def find(block: jit.Index, spans: Iterable[Span]) -> None:
        largest = Variable(jit.constant(-math.inf, maxima.dtype, lanes))
        for span in spans:
            values = row.load(span.moved(block * BLOCK), fill=-math.inf)
            largest.value = jit.maximum(largest.value, values)
        maxima[block] = jit.reduce_max(largest.value)

    for block in jit.loop(whole_blocks):
        find(block, (Span(start, lanes) for start in range(0, BLOCK, lanes)))
    with jit.when(jit.index(whole_blocks) < maxima.shape[0]):
        find(whole_blocks, jit.spans(row.shape[0] % BLOCK, lanes))


def _list_block(
    row: Array, first: Value, floor: Value, buffers: Buffers[Array], count: Variable
) -> None:
    # One mask for 64 tokens leaves few branches to mispredict.
    for start in jit.loop(first, jit.minimum(first + BLOCK, row.shape[0]), 64):
        reached = Variable(0)
        for span in jit.spans(jit.minimum(row.shape[0] - start, 64), jit.lanes_of(floor.dtype)):
            values = row.load(span.moved(start), fill=-math.inf)
            reached.value |= jit.bits_of(values >= floor) << span.start
        for token in _set_bits(start, reached.value):
            buffers.logits[count.value] = jit.maximum(floor, row[token])
            buffers.ids[count.value] = token
            count.value += 1


def _places(span: Span, mask: Value) -> Iterator[Value]:
    return _set_bits(span.start, jit.bits_of(mask))


def _set_bits(first: jit.Index, bits: Value) -> Iterator[Value]:
    remaining = Variable(bits)
    for _ in jit.loop_while(lambda: remaining.value.differs(0)):
        yield first + jit.trailing_zeros(remaining.value)
        remaining.value &= remaining.value - 1


class Candidates:
    """The tokens that may still be drawn.

    The list is padded with a vector of `-inf`, so no loop needs a masked tail. Sums of weights are
    float64.
    """

    def __init__(
        self, buffers: Buffers[Array], count: Value, inv_temperature: Value | None = None
    ) -> None:
        """Takes the `count` tokens that `list_all` or `list_largest` has listed."""
        self.logits, self.weights, self.ids = buffers.logits, buffers.weights, buffers.ids
        self.compute_dtype = self.logits.dtype
        self._inv_temperature = (
            1 if inv_temperature is None else inv_temperature.to(self.compute_dtype)
        )
        self.lanes = jit.lanes_of(self.compute_dtype)
        self.count = Variable(count)
        self._pad()
        row_max = self._filled(-math.inf)
        for span in self._spans():
            row_max.value = jit.maximum(row_max.value, self.logits[span])
        self.row_max = jit.reduce_max(row_max.value)
        self.has_softmax = abs(self.row_max) < math.inf

    def _filled(self, number: float) -> Variable:
        return Variable(jit.constant(number, self.compute_dtype, self.lanes))

    def _pad(self) -> None:
        beyond = Span(self.count.value, self.lanes)
        self.logits[beyond], self.weights[beyond] = -math.inf, 0.0

    def _spans(self) -> Iterator[Span]:
        return (Span(start, self.lanes) for start in jit.loop(0, self.count.value, self.lanes))

    def _summing(self, total: Variable) -> Iterator[tuple[Span, Variable]]:
        """Yields each span with a vector to add to. The vectors' lanes are added to `total`."""
        run = _TERMS_PER_SUM * self.lanes
        for first in jit.loop(0, self.count.value, run):
            part = self._filled(0)
            for start in jit.loop(first, jit.minimum(first + run, self.count.value), self.lanes):
                yield Span(start, self.lanes), part
            total.value += jit.reduce_sum(part.value).to(float64)

    def _weight(self, logits: Value) -> Value:
        return jit.exp((logits - self.row_max) * self._inv_temperature, never_positive=True)

    def _middle(self, low: Value, high: Value) -> Value:
        return low * 0.5 + high * 0.5

    def last_smallest(self) -> Value:
        """Returns the id that a stable sort of the finite logits, largest first, would put last."""
        smallest, last = self._smallest(), Variable(0)
        for span in self._spans():
            for place in _places(span, self.logits[span].equals(smallest)):
                last.value = place
        return self.ids[last.value]

    def _smallest(self) -> Value:
        """Returns the smallest finite logit."""
        smallest = self._filled(math.inf)
        for span in self._spans():
            values = self.logits[span]
            finite = jit.select(values > -math.inf, values, math.inf)
            smallest.value = jit.minimum(smallest.value, finite)
        return jit.reduce_min(smallest.value)

    def first_largest(self) -> Value:
        """Returns the first id with the largest logit. No candidate may have been dropped yet."""
        start = Variable(0)

        def matches() -> Value:
            return jit.bits_of(self.logits[Span(start.value, self.lanes)].equals(self.row_max))

        for _ in jit.loop_while(lambda: matches().equals(0)):
            start.value += self.lanes
        return self.ids[start.value + jit.trailing_zeros(matches())]

    def weigh(self) -> Value:
        """Sets the weights to the softmax's numerators, and returns their sum."""
        total = Variable(jit.constant(0, float64))
        for span, part in self._summing(total):
            self.weights[span] = weight = self._weight(self.logits[span])
            part.value += weight
        return total.value

    def kth_largest(self, k: Value) -> Value:
        """Returns the `k`-th largest logit, or `-inf` unless `k` is from 1 to the number of finite
        logits. The search may drop smaller candidates."""
        kth = Variable(jit.constant(-math.inf, self.compute_dtype))
        finite = self._survey(kth.value, weighted=False)[0]
        with jit.when((k > 0) & (k.to(float64) <= finite)):
            kth.value, _ = self._edge(k.to(float64), weighted=False)
        return kth.value

    def _edge(self, wanted: Value, weighted: bool) -> tuple[Value, Value]:
        """Returns the smallest logit that `keep_largest` keeps, and the total weight (or the count,
        if not `weighted`) of the candidates above it."""
        # The result lies between `low` and `high`. `above` is the weight or count beyond `high`.
        low, high = Variable(self._smallest()), Variable(self.row_max)
        above = Variable(jit.constant(0, float64))
        for _ in jit.loop_while(lambda: low.value < high.value):
            middle = jit.maximum(self._middle(low.value, high.value), low.value)
            pivot = jit.select(middle < high.value, middle, low.value)
            amount, number, next_up, next_down = self._survey(pivot, weighted)
            with jit.when(amount >= wanted):
                low.value = next_up
                with jit.when(number.to(dtypes.int64) * 8 < self.count.value):
                    self._compact(next_up, lambda logit: None)
            with jit.otherwise():
                high.value, above.value = next_down, amount
        return low.value, above.value

    def keep_largest(self, wanted: Value, weighted: bool) -> None:
        """Keeps the fewest top candidates whose total weight reaches `wanted`. If `weighted` is
        false, `wanted` is a number of candidates instead."""
        edge, above = self._edge(wanted, weighted)
        tie_weight = self._weight(edge).to(float64) if weighted else 1
        ties = Variable(jit.maximum(0.5, (wanted - above) / tie_weight))

        def is_needed(logit: Value) -> Value:
            needed = (logit > edge) | (ties.value > 0)
            ties.value -= logit.equals(edge).to(float64)
            return needed

        self._compact(edge, is_needed)

    def _survey(self, pivot: Value, weighted: bool) -> tuple[Value, Value, Value, Value]:
        """Returns the total weight above `pivot` (the count, if not `weighted`), the count above
        it, the smallest logit above it, and the largest logit that is not above it."""
        weight, number = Variable(jit.constant(0, float64)), self._filled(0)
        next_up, next_down = self._filled(math.inf), self._filled(-math.inf)
        for span, part in self._summing(weight):
            values = self.logits[span]
            is_above = values > pivot
            if weighted:
                part.value += jit.select(is_above, self.weights[span], 0)
            number.value += is_above.to(self.compute_dtype)
            next_up.value = jit.minimum(next_up.value, jit.select(is_above, values, math.inf))
            next_down.value = jit.maximum(next_down.value, jit.select(is_above, -math.inf, values))
        count = jit.reduce_sum(number.value)
        amount = weight.value if weighted else count.to(float64)
        return amount, count, jit.reduce_min(next_up.value), jit.reduce_max(next_down.value)

    def _compact(self, lowest: Value, is_needed: Callable[[Value], Value | None]) -> None:
        kept = Variable(0)
        for span in self._spans():
            for place in _places(span, self.logits[span] >= lowest):
                needed = is_needed(self.logits[place])
                for array in (self.logits, self.weights, self.ids):
                    array[kept.value] = array[place]
                kept.value += 1 if needed is None else jit.index(needed)
        self.count.value = kept.value
        self._pad()

    def pick(self, point: Value) -> Value:
        """Returns the id at which the running total of the weights passes `point`."""
        return self.ids[place_of(point, self.weights, self.count.value)[0]]


def place_of(point: Value, weights: Array, count: jit.Index) -> tuple[Value, Value]:
    """Returns where the running total of `weights` passes `point`, and what is left of `point`
    before that place. Zeros fill the last vector."""
    lanes, rest, chosen = jit.lanes_of(weights.dtype), Variable(point), Variable(0)

    def seek(places: Iterator[Value], amount_at: Callable[[Value], Value]) -> None:
        # Rounding may keep the total below `point`. The last place with any weight is then chosen.
        left = Variable(rest.value)
        for place in places:
            amount = amount_at(place).to(float64)
            is_reached = (left.value >= 0) & (amount > 0)
            chosen.value = jit.select(is_reached, place, chosen.value)
            rest.value = jit.select(is_reached, left.value, rest.value)
            left.value -= amount

    seek(jit.loop(0, count, lanes), lambda start: jit.reduce_sum(weights[Span(start, lanes)]))
    seek(jit.loop(chosen.value, chosen.value + lanes), weights.load)
    return chosen.value, rest.value
