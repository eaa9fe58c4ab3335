"""The product of a few lines with a large `rhs` that is stored as `[k, n]`.

Each step along `k` adds a multiple of one stored row to sums that stay in L1, so `rhs` is read once
and in order. Bandwidth is the limit.
"""

from infini import jit
from infini.backends.cpu.gemm import tuning
from infini.backends.cpu.microkernels import tiles
from infini.jit import Array, Span, Value


def multiply(lhs: Array, rhs: Array, n: Value, sums: Array, banks: Array) -> None:
    """Sets `sums[i, j] = lhs[i, :] . rhs[:, j]` for `j` below `n`. `banks` is scratch memory of the
    same shape as `sums`, for the compensated addition."""
    (m, k), compute_dtype, step = lhs.shape, sums.dtype, tuning.AXPY_ROWS
    lanes = jit.lanes_of(compute_dtype)

    def add_rows(first: Value, count: int) -> None:
        for line in jit.loop(m):
            factors = [lhs[line, first + row].to(compute_dtype) for row in range(count)]
            for span in jit.spans(n, lanes):
                place = line, Span(span.start, lanes)
                total = sums[place]
                for row, factor in enumerate(factors):
                    rhs.prefetch(first + 2 * step + row, span.start, level=2)
                    values = rhs[first + row, span].to(compute_dtype)
                    total = jit.fma(values, factor.broadcast(lanes), total)
                sums[place] = total

    for line in jit.loop(m):
        tiles.clear_line(sums.at(line), n)
    for stretch in jit.stretches(0, k, tuning.LONGEST_CHAIN):
        for first in jit.loop(stretch.start, stretch.stop & -step, step):
            add_rows(first, step)
        for first in jit.loop(stretch.stop & -step, stretch.stop):
            add_rows(first, 1)
        with stretch.carrying():
            for line in jit.loop(m):
                stretch.carry_lines(sums.at(line), banks.at(line), n)
