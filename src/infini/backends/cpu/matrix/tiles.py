"""The register tile, and the scratch layouts that feed it.

A tile holds `rows` x `vectors` accumulators. Each step broadcasts one element of each of `rows`
widened lines against `vectors` vectors of a panel, whose lanes are the other operand's lines.

Sums are float32, float64, or int32 for int8 operands. Those are read as int16, two neighbours to an
element, and widen to an int32 that holds two int16: x86 multiplies and adds such pairs at once.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from infini import jit
from infini.core.dtypes import DType, int8, int16, int32
from infini.jit import Array, Index, Span, Value, Variable
from infini.jit.lanes import shuffle

UNROLL = 4
Accumulators = list[list[Variable]]


class Tile(NamedTuple):
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def spans(self, vectors: int) -> list[Span]:
        return [Span(vector * self.lanes, self.lanes) for vector in range(vectors)]


def each_case(number: Value, cases: range) -> Iterator[int]:
    """Traces the loop's body once for each value that `number` may have, and runs the right one."""
    for case in cases:
        with jit.when(number.equals(case)):
            yield case


def zeros(dtype: DType, rows: int, vectors: int) -> Accumulators:
    zero = jit.constant(0, dtype, jit.lanes_of(dtype))
    return [[Variable(zero) for _ in range(vectors)] for _ in range(rows)]


def widened(values: Value, work: DType) -> Value:
    return values.view(int8).to(int16).view(int32) if work is int32 else values.to(work)


def multiply_add(left: Value, right: Value, total: Value) -> Value:
    if total.dtype.is_float:
        return jit.fma(left, right, total)
    products = left.view(int16).to(int32) * right.view(int16).to(int32)
    even, odd = (shuffle(products, products, range(n, products.lanes, 2)) for n in (0, 1))
    return total + (even + odd)


def accumulate(
    sums: Accumulators,
    lines: Array,
    panel: Array,
    depth: Index,
    each_round: Callable[[Value], None] | None = None,
) -> None:
    """`sums[row][vector] += lines[row, k] * panel[k, vector]` for all k below `depth`.

    `each_round` is given k once in every `UNROLL` steps, to spread prefetches over the work.
    """
    lanes = jit.lanes_of(panel.dtype)

    def step(k: Index) -> None:
        vectors = [panel[k, Span(number * lanes, lanes)] for number in range(len(sums[0]))]
        for row, totals in enumerate(sums):
            factor = lines[row, k].spread(lanes)
            for total, vector in zip(totals, vectors, strict=True):
                total.value = multiply_add(factor, vector, total.value)

    whole = depth & -UNROLL
    for start in jit.loop(0, whole, UNROLL):
        if each_round:
            each_round(start)
        for offset in range(UNROLL):
            step(start + offset)
    if not isinstance(depth, int) or depth % UNROLL:
        for k in jit.loop(whole, depth):
            step(k)


def widen_line(source: Array, line: Array, count: Index, scale: Value | None = None) -> None:
    """Converts `count` elements into scratch memory, with zeros up to the next whole vector."""
    for span in jit.spans(count, jit.lanes_of(line.dtype)):
        values = widened(source[span], line.dtype)
        line[Span(span.start, span.lanes)] = values if scale is None else values * scale


def clear_line(line: Array, count: Index) -> None:
    lanes = jit.lanes_of(line.dtype)
    for start in jit.loop(0, count, lanes):
        line[Span(start, lanes)] = 0.0


def transpose_square(source: Array, out: Array) -> None:
    """Transposes the square of one vector's size at the origin of two scratch arrays."""
    span = Span(0, jit.lanes_of(source.dtype))
    for row, vector in enumerate(jit.transpose([source[row, span] for row in range(span.lanes)])):
        out[row, span] = vector


def padded(count: int, dtype: DType) -> int:
    """A row length of an odd number of cache lines, so that rows spread over the cache's sets."""
    per_line = 64 // dtype.size
    return (jit.ceil_div(count, per_line) | 1) * per_line
