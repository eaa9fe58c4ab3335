"""The sizes and thresholds of the matrix core, and how a product is cut into tasks."""

import itertools
import math
from typing import NamedTuple

from infini import jit
from infini.backends.cpu.gemm.tiles import Tile, per_word
from infini.core.dtypes import DType
from infini.jit import Index, Value

DOT_ROWS = 4
"""How many lines of the large operand `gemv_dot` reads at once."""
SWEEP_ROWS = 4
"""How many steps of depth `gemv_axpy` reads at once."""
PREFETCH_BYTES = 3072
"""How far `gemv_dot` asks ahead for each of them."""
PACK_AHEAD = 16
"""How many steps of depth ahead `blocked` asks for an operand that is stored depth first."""
TRANSPOSE_AHEAD = 256
"""How many bytes ahead it asks along each line that it transposes."""
STORE_AHEAD = 8
"""How many rows ahead a result's lines are asked for."""
DEPTH_MULTIPLE = 32
"""Steps of depth start at multiples of this: whole vectors, and whole words of 4-bit weights."""
MOST_DIRECT_FILTERS = 8
"""With more filters in a group, a convolution repays packing its input for the tile."""
_PACKING_LINES = 4
"""Packing a line costs about as much as multiplying it by this many."""
_MOST_SHARED_BYTES = 32 << 20
_FEWEST_PACKED_ROWS = 96
_PACKED_ROUNDS = 16
_MOST_REREAD_BYTES = 8 << 20
_FEWEST_COLUMNS = 128
_EXTRA_ROUNDS = 2
_BUSY_ENOUGH = 0.95


def most_lines(target: jit.Target) -> int:
    """With more than these few lines, the blocked algorithm is quicker."""
    return 12 if target.vector_bytes >= 64 else 6


def dot_lines(target: jit.Target) -> int:
    """How many of the few lines `gemv_dot` holds sums for at once."""
    return 4 if target.registers >= 32 else 2


def quantised_dot_groups(groups: int, threads: int) -> int:
    """How many of one job's groups of `DOT_ROWS` rows a task takes. Each task prepares the tokens
    anew, which costs about as much as one group."""
    tasks = max(jit.ceil_div(groups, 64 * threads), 2) * threads
    return max(jit.ceil_div(groups, tasks), 8)


def sweep_columns(target: jit.Target, work: DType, lines: int, columns: int, threads: int) -> int:
    """The columns of one task: as many as keep their sums in L1 and leave no thread idle."""
    fitting = max(target.tuning.level1_bytes // 2 // (lines * work.size), 128)
    tasks = jit.ceil_div(jit.ceil_div(columns, fitting), threads) * threads
    return max(_even(columns, tasks, 32), 128)


class Blocking(NamedTuple):
    """The register tile, and the most that one task holds in scratch memory."""

    tile: Tile
    depth: int
    rows: int
    columns: int


def blocking(target: jit.Target, work: DType) -> Blocking:
    """Six rows leave L1 two ways for the panel, even if their stride is a power of two."""
    tile = Tile(6, 4 if target.registers >= 32 else 2, target.lanes(work))
    words = min(target.tuning.level2_bytes, 2 << 20) * 3 // 8 // work.size
    depth = min(max(words // _FEWEST_COLUMNS & -DEPTH_MULTIPLE, DEPTH_MULTIPLE), 768)
    columns = max(words // depth, _FEWEST_COLUMNS) // tile.width * tile.width
    return Blocking(tile, depth * per_word(work), 384, columns)


class Partition(NamedTuple):
    """Blocks of `rows` by `columns`, of which a matrix has `down` by `across`, in steps of
    `depth`."""

    rows: Index
    columns: Index
    depth: Index
    down: Index
    across: Index
    by_columns: Index = 0
    """Whether consecutive tasks share their columns, and not their rows."""

    def tasks(self, batches: int) -> int:
        return batches * int(self.down) * int(self.across)

    def locate(self, task: Value) -> tuple[Value, Value, Value]:
        """In a kernel, a task's batch, first row and first column."""
        batch, place = task // (self.down * self.across), task % (self.down * self.across)
        by_columns = jit.index(self.by_columns) > 0
        row = jit.select(by_columns, place % self.down, place // self.across)
        column = jit.select(by_columns, place // self.down, place % self.across)
        return batch, row * self.rows, column * self.columns


def packs_once(sizes: Blocking, rows: int, columns: int, packed_bytes: int) -> bool:
    """Whether all tasks share one packed copy, instead of each packing its own block."""
    return rows > min(sizes.rows, columns) and packed_bytes <= _MOST_SHARED_BYTES


def goes_by_columns(broadcast_bytes: int) -> int:
    """A thread then keeps to the lines that it packed, and each reads all of the other operand."""
    return int(broadcast_bytes <= _MOST_REREAD_BYTES)


def partition(
    sizes: Blocking,
    batches: int,
    rows: int,
    columns: int,
    depth: int,
    threads: int,
    is_packed: bool = False,
) -> Partition:
    """Blocks as large as fit, cut further while sharing them out evenly could repay the packing.

    If the columns are packed already, blocks are whole panels, and many so that none ends late.
    Beyond that they are tall, since each fetches its panels from L3, which on a Xeon is slow.
    """
    tile, most_rows, multiple = sizes.tile, sizes.rows, sizes.tile.lanes
    if is_packed:
        all_rows = batches * rows * jit.ceil_div(columns, sizes.columns)
        tall = max(all_rows // (_PACKED_ROUNDS * threads), _FEWEST_PACKED_ROWS)
        most_rows, multiple = min(tall - tall % tile.rows, most_rows), tile.width
    fewest_down = jit.ceil_div(rows, most_rows)
    best = (math.inf, 0, 0)
    for across in itertools.count(jit.ceil_div(columns, sizes.columns)):
        width = min(_even(columns, across, multiple), _even(columns, 1, tile.lanes))
        bands = batches * jit.ceil_div(columns, width)
        fewest_rounds = jit.ceil_div(bands * fewest_down, threads)
        for rounds in range(fewest_rounds, fewest_rounds + _EXTRA_ROUNDS + 1):
            height = _even(rows, rounds * threads // bands, tile.rows)
            # A thread that has had a full block later takes the short ones.
            heights = height + (rounds - 1) * rows / jit.ceil_div(rows, height)
            cost = (heights + rounds * _PACKING_LINES) * (width + _PACKING_LINES)
            best = min(best, (cost, height, width))
        if_even = batches * rows * columns * (1 + _PACKING_LINES / width) / threads
        if if_even >= _BUSY_ENOUGH * best[0] or width <= max(multiple, tile.width // 2):
            break
    (_, height, width), depth = best, max(depth, 1)
    step = _even(depth, jit.ceil_div(depth, sizes.depth), DEPTH_MULTIPLE)
    return Partition(height, width, step, jit.ceil_div(rows, height), jit.ceil_div(columns, width))


def _even(total: int, parts: int, multiple: int) -> int:
    return jit.ceil_div(jit.ceil_div(total, parts), multiple) * multiple
