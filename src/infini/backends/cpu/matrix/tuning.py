"""The sizes and thresholds of the matrix core, and how a product is cut into tasks."""

import itertools
import math
from typing import NamedTuple

from infini import jit
from infini.backends.cpu.matrix.tiles import PAIRS, Tile, per_word
from infini.core.dtypes import DType
from infini.jit import Index, Value

DOT_ROWS = 4
"""How many lines of the large operand `dots` reads at once."""
SWEEP_ROWS = 4
"""How many steps of depth `sweeps` reads at once."""
PREFETCH_BYTES = 12288
"""How far `dots` asks ahead."""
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
_PACKED_ROWS = 192
_EXTRA_ROUNDS = 2
_BUSY_ENOUGH = 0.95


def most_lines(target: jit.Target) -> int:
    """With more than these few lines, the blocked algorithm is quicker."""
    return 12 if target.vector_bytes >= 64 else 6


def most_dot_lines(target: jit.Target, work: DType) -> int:
    """The same for `dots` alone, which has nothing to widen in pairs."""
    return 28 if work is PAIRS else most_lines(target)


def dot_lines(target: jit.Target) -> int:
    """How many of the few lines `dots` holds sums for at once."""
    return 4 if target.registers >= 32 else 2


def quantised_dot_groups(groups: int, threads: int) -> int:
    """How many of one job's groups of `DOT_ROWS` rows a task takes. Each task prepares the tokens
    anew, which costs about as much as one group."""
    tasks = max(jit.ceil_div(groups, 64 * threads), 2) * threads
    return max(jit.ceil_div(groups, tasks), 8)


def sweep_columns(target: jit.Target, work: DType, lines: int, columns: int, threads: int) -> int:
    """The columns of one task: as many as keep their sums in L1 and leave no thread idle."""
    fitting = max(target.level1_bytes // 2 // (lines * work.size), 128)
    tasks = jit.ceil_div(jit.ceil_div(columns, fitting), threads) * threads
    return max(_even(columns, tasks, 32), 128)


class Blocking(NamedTuple):
    """The register tile, and the most that one task holds in scratch memory."""

    tile: Tile
    depth: int
    rows: int
    columns: int


def blocking(target: jit.Target, work: DType) -> Blocking:
    lanes = target.lanes(work)
    tile = Tile(8, 3, lanes) if target.registers >= 32 else Tile(6, 2, lanes)
    depth = min(max(target.level1_bytes // 3 // (tile.rows * work.size), 64), 512) // 64 * 64
    level2 = min(target.level2_bytes, 2 << 20)
    panels = max(level2 * 3 // 8 // (depth * tile.width * work.size), 1)
    return Blocking(tile, depth * per_word(work), 384, min(panels, 384 // tile.width) * tile.width)


class Partition(NamedTuple):
    """Blocks of `rows` by `columns`, of which a matrix has `down` by `across`, in steps of
    `depth`."""

    rows: Index
    columns: Index
    depth: Index
    down: Index
    across: Index

    def tasks(self, batches: int) -> int:
        return batches * int(self.down) * int(self.across)

    def locate(self, task: Value) -> tuple[Value, Value, Value]:
        """In a kernel, a task's batch, first row and first column."""
        band = task // self.across
        return band // self.down, band % self.down * self.rows, task % self.across * self.columns


def packs_once(sizes: Blocking, rows: int, columns: int, packed_bytes: int) -> bool:
    """Whether all tasks share one packed copy, instead of each packing its own block."""
    return rows > min(sizes.rows, columns) and packed_bytes <= _MOST_SHARED_BYTES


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

    If the columns are packed already, blocks are whole panels, and short so that none ends late.
    """
    tile = sizes.tile
    most_rows, multiple = (_PACKED_ROWS, tile.width) if is_packed else (sizes.rows, tile.lanes)
    fewest_down = jit.ceil_div(rows, most_rows)
    best = (math.inf, 0, 0)
    for across in itertools.count(jit.ceil_div(columns, sizes.columns)):
        width = min(_even(columns, across, multiple), _even(columns, 1, tile.lanes))
        bands = batches * jit.ceil_div(columns, width)
        fewest_rounds = jit.ceil_div(bands * fewest_down, threads)
        for rounds in range(fewest_rounds, fewest_rounds + _EXTRA_ROUNDS + 1):
            height = _even(rows, rounds * threads // bands, tile.rows)
            cost = (height + _PACKING_LINES) * (width + _PACKING_LINES)
            best = min(best, (rounds * cost, height, width))
        if_even = batches * rows * columns * (1 + _PACKING_LINES / width) / threads
        if if_even >= _BUSY_ENOUGH * best[0] or width <= tile.width:
            break
    (_, height, width), depth = best, max(depth, 1)
    step = _even(depth, jit.ceil_div(depth, sizes.depth), DEPTH_MULTIPLE)
    return Partition(height, width, step, jit.ceil_div(rows, height), jit.ceil_div(columns, width))


def _even(total: int, parts: int, multiple: int) -> int:
    return jit.ceil_div(jit.ceil_div(total, parts), multiple) * multiple
