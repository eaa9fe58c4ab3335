"""The register tile, and helpers for scratch memory that serve every microkernel."""

from collections.abc import Iterator
from typing import NamedTuple

from infini import jit
from infini.core.dtypes import DType
from infini.jit import Array, Index, Span, Value, Variable

Accumulators = list[list[Variable]]


class Tile(NamedTuple):
    """`mr` by `nr` sums in registers. Each step broadcasts one word of each of `mr` lines against
    a row of a panel, whose `nr` lanes are the other operand's lines."""

    mr: int
    nr: int
    lanes: int

    @property
    def vectors(self) -> int:
        return self.nr // self.lanes

    def spans(self, vectors: int) -> list[Span]:
        return [Span(vector * self.lanes, self.lanes) for vector in range(vectors)]


def each_case(number: Value, cases: range) -> Iterator[int]:
    """Dispatches on a run-time `number`, like a switch. The loop's body is traced once for each of
    `cases`, and only the matching one runs."""
    for case in cases:
        with jit.when(number.equals(case)):
            yield case


def zeros(dtype: DType, rows: int, vectors: int) -> Accumulators:
    zero = jit.constant(0, dtype, jit.lanes_of(dtype))
    return [[Variable(zero) for _ in range(vectors)] for _ in range(rows)]


def lines_of(matrix: Array, count: int) -> list[Array]:
    return [matrix.at(row) for row in range(count)]


def clear_line(line: Array, count: Index) -> None:
    lanes = jit.lanes_of(line.dtype)
    for start in jit.loop(0, count, lanes):
        line[Span(start, lanes)] = 0.0


def transpose_square(source: Array, out: Array) -> None:
    """Transposes the `lanes` by `lanes` square at the origin of `source` into the origin of
    `out`."""
    span = Span(0, jit.lanes_of(source.dtype))
    for row, vector in enumerate(jit.transpose([source[row, span] for row in range(span.lanes)])):
        out[row, span] = vector


def padded(count: int, dtype: DType) -> int:
    """Rounds a row length up to an odd number of cache lines, so rows spread over the cache
    sets."""
    per_line = 64 // dtype.size
    return (jit.ceil_div(count, per_line) | 1) * per_line
