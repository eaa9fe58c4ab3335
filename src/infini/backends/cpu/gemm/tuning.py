"""The sizes and thresholds of the matrix core, and how a product is cut into tasks."""

import functools
import itertools
import math
from typing import Generic, NamedTuple

from infini import jit
from infini.backends.cpu.drivers.generics import IntT
from infini.backends.cpu.microkernels import Microkernel
from infini.backends.cpu.microkernels.tiles import Tile
from infini.core.dtypes import DType, float32
from infini.jit import Struct, Value

DOT_ROWS = 4
"""How many rows `gemv_dot` reads from `rhs` at once."""
AXPY_ROWS = 4
"""How many steps along `k` `gemv_axpy` reads at once."""
PREFETCH_BYTES = 3072
"""How far `gemv_dot` prefetches ahead of each row. Longer distances, prefetching into L1 and
non-temporal prefetches measured no quicker."""
PACK_AHEAD = 16
"""How many steps along `k` ahead `blocked` prefetches an operand that is stored as `[k, n]`."""
TRANSPOSE_AHEAD = 256
"""How many bytes ahead `blocked` prefetches along each line that it transposes."""
STORE_AHEAD = 8
"""How many rows ahead the epilogue prefetches the output, the gate and the residual."""
DEPTH_MULTIPLE = 32
"""Blocks along `k` start at multiples of this, so that they hold whole vectors."""
LONGEST_CHAIN = 384
"""The most equal terms whose sequential float32 sum stays within the tolerance of 1e-5."""
PASSES_IN_A_STRETCH = 32
"""How many steps of `kc` the blocked algorithm adds in one chain."""
MOST_DIRECT_FILTERS = 8
"""The most filters per group for a direct convolution. With more, packing the input for a GEMM is
worth its cost."""
_PACKING_LINES = 4
"""Packing a line costs about as much as multiplying it by this many other lines."""
_MOST_SHARED_BYTES = 32 << 20
_MOST_ROWS = 384
_FEWEST_PACKED_ROWS = 96
_FEWEST_ROWS_OF_ONE_BAND = 48
"""The minimum block height when all blocks have the same columns. It is lower because the panels
then stay in L2 from one task to the next."""
_FEWEST_PACKED_CHANNELS, _TOKENS_TO_PACK_WEIGHTS = 256, 768
_PACKED_ROUNDS = 16
_MOST_REREAD_BYTES = 8 << 20
_FEWEST_COLUMNS = 128
_EXTRA_ROUNDS = 2
_BUSY_ENOUGH = 0.95


def largest_gemv_m(target: jit.Target) -> int:
    """Returns the largest `m` for a GEMV. Beyond it the blocked algorithm is quicker."""
    return 12 if target.vector_bytes >= 64 else 6


def dot_mr(target: jit.Target) -> int:
    """Returns how many lines of `lhs` have their sums in registers at once in `gemv_dot`."""
    return 4 if target.registers >= 32 else 2


def axpy_columns(target: jit.Target, compute_dtype: DType, m: int, n: int, threads: int) -> int:
    """Returns the columns per task, so that a task's sums fit in L1 and no thread is idle."""
    fitting = max(target.tuning.level1_bytes // 2 // (m * compute_dtype.size), 128)
    tasks = jit.ceil_div(jit.ceil_div(n, fitting), threads) * threads
    return max(_even(n, tasks, 32), 128)


class Blocking(NamedTuple):
    """The register tile, and the most of `m`, `n` and `k` that a task holds in scratch."""

    tile: Tile
    mc: int
    nc: int
    kc: int


@functools.cache
def blocking(target: jit.Target, microkernel: Microkernel) -> Blocking:
    """Chooses the cache blocks, so that the packed panels stay in L2."""
    words = min(target.tuning.level2_bytes, 2 << 20) * 3 // 8 // microkernel.word_dtype.size
    steps = min(max(words // _FEWEST_COLUMNS & -DEPTH_MULTIPLE, DEPTH_MULTIPLE), 768)
    nc = max(words // steps, _FEWEST_COLUMNS) // microkernel.nr * microkernel.nr
    # Sums are stored in tiles of `mr` rows, and transposed in squares of `lanes` rows.
    unit = math.lcm(microkernel.mr, microkernel.lanes)
    return Blocking(microkernel.tile, _MOST_ROWS // unit * unit, nc, steps * microkernel.per_word)


def for_output(sizes: Blocking, microkernel: Microkernel, out: DType) -> Blocking:
    """Shortens `kc` if the output is precise enough to show the error of a longer chain."""
    if out is float32 and microkernel.accumulator_dtype is float32:
        return Blocking(sizes.tile, sizes.mc, sizes.nc, min(sizes.kc, LONGEST_CHAIN))
    return sizes


class Partition(Struct, Generic[IntT]):
    """A split of the output into `down` by `across` blocks of `mc` rows and `nc` columns. Each
    block is summed in steps of `kc` along `k`."""

    mc: IntT
    nc: IntT
    kc: IntT
    down: IntT
    across: IntT
    by_columns: IntT
    """Nonzero if consecutive tasks share a block of columns, and 0 if they share a block of
    rows."""

    def tasks(self, batches: int) -> IntT:
        return batches * self.down * self.across

    def locate(self, task: Value) -> tuple[Value, Value, Value]:
        """Returns a task's batch, first row and first column. It is called inside a kernel."""
        batch, place = task // (self.down * self.across), task % (self.down * self.across)
        by_columns = jit.index(self.by_columns) > 0
        row = jit.select(by_columns, place % self.down, place // self.across)
        column = jit.select(by_columns, place // self.down, place % self.across)
        return batch, row * self.mc, column * self.nc


def packs_weights(tokens: int, channels: int) -> bool:
    """Whether to pack the weights of a linear layer instead of its tokens. That avoids transposing
    the sums, but no arithmetic overlaps the reading of the weights, so it pays only for many
    tokens."""
    return _FEWEST_PACKED_CHANNELS <= channels <= tokens and tokens >= _TOKENS_TO_PACK_WEIGHTS


def packs_once(sizes: Blocking, m: int, n: int, packed_bytes: int) -> bool:
    """Whether all tasks share one packed copy, instead of each packing its own block."""
    return m > min(sizes.mc, n) and packed_bytes <= _MOST_SHARED_BYTES


def goes_by_columns(broadcast_bytes: int) -> int:
    """Whether to order tasks by column block. A thread then reuses its own panels but reads all of
    the other operand, so that operand must be small."""
    return int(broadcast_bytes <= _MOST_REREAD_BYTES)


def partition(
    sizes: Blocking, batches: int, m: int, n: int, k: int, threads: int, is_packed: bool = False
) -> Partition[int]:
    """Splits a product into tasks. Blocks start as large as `sizes` allows, and are made smaller
    while a better load balance could outweigh the extra packing.

    If the columns are already packed, blocks are whole panels wide, and numerous enough that no
    thread finishes late. Within that limit they are tall, because each block fetches its panels
    from L3, which is slow on a Xeon.
    """
    tile, most_rows, multiple = sizes.tile, sizes.mc, sizes.tile.lanes
    if is_packed:
        all_rows = batches * m * jit.ceil_div(n, sizes.nc)
        fewest = _FEWEST_PACKED_ROWS if n > sizes.nc else _FEWEST_ROWS_OF_ONE_BAND
        tall = max(all_rows // (_PACKED_ROUNDS * threads), fewest)
        most_rows, multiple = min(tall - tall % tile.mr, most_rows), tile.nr
    fewest_down = jit.ceil_div(m, most_rows)
    best = (math.inf, 0, 0)
    for across in itertools.count(jit.ceil_div(n, sizes.nc)):
        width = min(_even(n, across, multiple), _even(n, 1, tile.lanes))
        bands = batches * jit.ceil_div(n, width)
        fewest_rounds = jit.ceil_div(bands * fewest_down, threads)
        for rounds in range(fewest_rounds, fewest_rounds + _EXTRA_ROUNDS + 1):
            height = _even(m, rounds * threads // bands, tile.mr)
            # Estimate the busiest thread's rows: one full block, then blocks of average height.
            heights = height + (rounds - 1) * m / jit.ceil_div(m, height)
            cost = (heights + rounds * _PACKING_LINES) * (width + _PACKING_LINES)
            best = min(best, (cost, height, width))
        if_even = batches * m * n * (1 + _PACKING_LINES / width) / threads
        if if_even >= _BUSY_ENOUGH * best[0] or width <= max(multiple, tile.nr // 2):
            break
    (_, height, width), k = best, max(k, 1)
    kc = _even(k, jit.ceil_div(k, sizes.kc), DEPTH_MULTIPLE)
    return Partition(height, width, kc, jit.ceil_div(m, height), jit.ceil_div(n, width), 0)


def _even(total: int, parts: int, multiple: int) -> int:
    return jit.ceil_div(jit.ceil_div(total, parts), multiple) * multiple
