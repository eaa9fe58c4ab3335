"""The product of a few lines with a large operand that is stored depth first.

Each step of depth adds a multiple of one stored row to sums that stay in L1, so the large operand
is read once and in order. Bandwidth is the limit.
"""

from infini import jit
from infini.backends.cpu.gemm import tiles, tuning
from infini.jit import Array, Span, Value


def multiply(few: Array, large: Array, columns: Value, sums: Array) -> None:
    """`sums[line, j] = few[line, :] . large[:, j]`, for `j` below `columns`."""
    (lines, depth), work, step = few.shape, sums.dtype, tuning.SWEEP_ROWS
    lanes = jit.lanes_of(work)

    def sweep(first: Value, count: int) -> None:
        for line in jit.loop(lines):
            factors = [tiles.widened(few[line, first + n], work) for n in range(count)]
            for span in jit.spans(columns, lanes):
                place = line, Span(span.start, lanes)
                total = sums[place]
                for n, factor in enumerate(factors):
                    large.prefetch(first + 2 * step + n, span.start, level=2)
                    values = tiles.widened(large[first + n, span], work)
                    total = tiles.multiply_add(values, factor.spread(lanes), total)
                sums[place] = total

    for line in jit.loop(lines):
        tiles.clear_line(sums.at(line), columns)
    for first in jit.loop(0, depth & -step, step):
        sweep(first, step)
    for first in jit.loop(depth & -step, depth):
        sweep(first, 1)
