"""The product of a large operand with a few lines, as dot products. Bandwidth is the limit."""

from collections.abc import Callable, Sequence

from infini import jit
from infini.backends.cpu.matrix import tiles
from infini.core.dtypes import DType, bfloat16
from infini.jit import Array, Index, Span, Value

ROWS = 4
"""How many lines of the large operand are read at once."""


def most_lines(target: jit.Target) -> int:
    """With more than these few lines, the blocked algorithm is quicker."""
    return 12 if target.vector_bytes >= 64 else 6


def span_lanes(target: jit.Target, large: DType, work: DType) -> int:
    """bfloat16 is read in pairs, which widen by a shift and a mask."""
    return target.lanes(work) * (2 if large is bfloat16 else 1)


def prepare_line(source: Array, line: Array, depth: Index, large: DType) -> None:
    """Widens one of the few lines into the order in which `multiply` reads, padded with zeros."""
    lanes = span_lanes(jit.target(), large, line.dtype)
    for span in jit.spans(depth, lanes):
        values = source[span._replace(paired=large is bfloat16)]
        line[Span(span.start, lanes)] = values.to(line.dtype)


def multiply(
    rows: Sequence[Array],
    few: Array,
    count: Value,
    depth: Index,
    upcoming: Sequence[Array],
    finish: Callable[[Value, Value], None],
) -> None:
    """Calls `finish(line, sums)` for `count` prepared lines, with a lane for each of `rows`."""
    work, large = few.dtype, rows[0].dtype
    lanes, step = jit.lanes_of(work), span_lanes(jit.target(), large, work)
    most = 4 if jit.target().registers >= 32 else 2
    whole = depth & -step
    ends = jit.scratch(work, len(rows), step)
    with jit.when(jit.index(whole) < depth):
        for number, row in enumerate(rows):
            ends[number, Span(0, step)] = row[
                Span(whole, step, depth - whole, large is bfloat16)
            ].to(work)
    results = jit.scratch(work, most * len(rows))

    def add_products(
        sums: tiles.Accumulators, lines: Array, start: Index, values: list[Value]
    ) -> None:
        pieces = [jit.split(value, lanes) for value in values]
        for part in range(step // lanes):
            for line, totals in enumerate(sums):
                factor = lines[line, Span(start + part * lanes, lanes)]
                for total, piece in zip(totals, pieces, strict=True):
                    total.value = jit.fma(piece[part], factor, total.value)

    for first in jit.loop(0, count, most):
        used, lines = jit.minimum(count - first, most), few.shifted(first)
        for height in tiles.each_case(used, range(1, most + 1)):
            sums = tiles.zeros(work, height, len(rows))
            for start in jit.loop(0, whole, step):
                for row in upcoming:
                    row.prefetch(start, level=2)
                span = Span(start, step, paired=large is bfloat16)
                add_products(sums, lines, start, [row[span].to(work) for row in rows])
            with jit.when(jit.index(whole) < depth):
                add_products(sums, lines, whole, [ends[n, Span(0, step)] for n in range(len(rows))])
            totals = jit.sum_each([total.value for line in sums for total in line])
            results[Span(0, totals.lanes)] = totals
        for line in jit.loop(used):
            finish(first + line, results[Span(line * len(rows), len(rows))])
