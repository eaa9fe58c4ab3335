"""Chooses attention's tile sizes, and how its work is divided among programs."""

from collections.abc import Iterator
from typing import NamedTuple

from infini.backends.triton.attention.chip import Chip
from infini.contracts.attention_problem import Attention
from infini.core import dtypes
from infini.core.errors import Declined
from infini.core.integers import ceil_div, power_of_two

MAX_SPLITS = 64
_SMALLEST_DOT = 16
_WARPGROUP_ROWS = 64
_MOST_DECODE_ROWS = 32
_SINGLE_ROW_ELEMENTS = 2048
"""The most elements in a block of keys or values when a program has only one row."""

# Each entry is (largest head size, rows, keys, warps). The first two tables follow the tiles of
# FlashAttention and of Triton's tutorial, as long as the inner loop then spills no registers.
_WARPGROUP_TILES = ((64, 128, 64, 4), (128, 128, 128, 8), (256, 128, 64, 8), (512, 32, 32, 8))
_WARP_TILES = ((64, 128, 64, 4), (128, 128, 64, 8), (256, 64, 32, 8), (512, 32, 32, 8))
_WAVEFRONT_TILES = ((128, 128, 64, 4), (256, 64, 32, 4), (512, 32, 16, 4))
# No matrix instruction keeps float32's full precision, so float32 operands take up registers.
_FLOAT32_TILES = ((64, 32, 32, 4), (128, 32, 32, 8), (256, 32, 16, 8))
_DECODE_TILES = ((128, 16, 64, 4), (256, 16, 32, 4), (512, 16, 32, 8))
_SMALLEST_TILE = (16, 16, 8)


class Tiling(NamedTuple):
    rows: int
    keys: int
    k_block: int
    k_rest: int
    """The width of a key's second block of channels, or 0 if one block is enough.

    With two blocks, a head size of 80 or 192 needs no padding.
    """
    v_block: int
    warps: int
    ahead: int
    """How many blocks of keys and values are fetched ahead."""


def choose_tiling(problem: Attention, chip: Chip) -> Tiling:
    """Returns the largest tiling that fits in shared memory.

    A given head shape has two tilings: one for a few rows per sequence (decode), and one for many.
    """
    largest = _largest_tiling(problem, chip)
    if problem.q.dtype is dtypes.float64:
        reason = "the tiled kernel has no float64"
    else:
        for tiling in _shrinking(largest):
            # Decode hides memory latency best with two programs per multiprocessor.
            programs = 2 if tiling.rows == _SMALLEST_DOT and tiling.ahead > 1 else 1
            if programs * shared_bytes(problem, tiling, chip) <= chip.shared_memory:
                return tiling
        reason = f"{problem.q.dtype} heads of {problem.q.shape[3]} do not fit in shared memory"
    if problem.block_table is None:
        raise Declined(reason)
    # One row at a time is slow, but PyTorch would wait for the device and gather the pages.
    keys = min(_SINGLE_ROW_ELEMENTS // max(largest.k_block, largest.v_block), _SMALLEST_DOT)
    return largest._replace(rows=1, keys=keys, warps=4, ahead=0)


def _largest_tiling(problem: Attention, chip: Chip) -> Tiling:
    """Returns the largest tiling that fits in registers, whatever shared memory it needs."""
    _, length, heads, k_size = problem.q.shape
    rows_each = length * heads // problem.k.shape[2]
    if problem.query_begin is not None:
        rows_each //= problem.batch
    is_decode = rows_each <= _MOST_DECODE_ROWS
    k_block, k_rest = _two_blocks(k_size)
    v_block = _block(problem.v.shape[3])

    tiles: tuple[tuple[int, int, int, int], ...]
    # The scores of a key bias are a float32 product, so a bias needs the float32 tiles too.
    if problem.q.dtype.size > 2 or problem.key_bias:
        tiles = _FLOAT32_TILES
    elif is_decode:
        tiles = _DECODE_TILES
    elif chip.has_warpgroups:
        tiles = _WARPGROUP_TILES
    else:
        tiles = _WARP_TILES if chip.warp_size == 32 else _WAVEFRONT_TILES
    width = max(k_block, v_block)
    rows, keys, warps = next((tile[1:] for tile in tiles if width <= tile[0]), _SMALLEST_TILE)
    if is_decode:
        rows = _SMALLEST_DOT
    elif rows >= _WARPGROUP_ROWS:
        # Twice as many wavefronts would each have half the registers, and so gain nothing.
        most_warps = 8 if chip.warp_size == 32 else 4
        # Quantised or split keys pass through registers, so their blocks must be smaller.
        if problem.key_scales or problem.split_keys:
            keys, warps = 64 if chip.has_warpgroups and width <= 128 else 32, most_warps
        elif problem.mask or problem.alibi_slopes or problem.softcap is not None:
            keys, warps = min(keys, 64), most_warps
    # Chips with 64-thread wavefronts prefetch into registers, which have room for one block.
    return Tiling(rows, keys, k_block, k_rest, v_block, warps, 2 if chip.warp_size == 32 else 1)


def _shrinking(largest: Tiling) -> Iterator[Tiling]:
    """Yields `largest`, and then ever smaller tilings.

    The rows are the last to shrink, because fewer rows mean more passes over the keys.
    """
    for rows in _halvings(largest.rows):
        warps = largest.warps if rows == largest.rows or largest.v_block > 128 else 4
        for keys in _halvings(largest.keys):
            for ahead in range(largest.ahead, 0, -1):
                yield largest._replace(rows=rows, keys=keys, warps=warps, ahead=ahead)
    yield largest._replace(rows=_SMALLEST_DOT, keys=_SMALLEST_DOT, ahead=0)


def _halvings(size: int) -> list[int]:
    return [size >> step for step in range((size // _SMALLEST_DOT).bit_length())]


def shared_bytes(problem: Attention, tiling: Tiling, chip: Chip) -> int:
    """Estimates the shared memory that Triton allots to the kernel."""
    rows, keys, item = tiling.rows, tiling.keys, problem.q.dtype.size
    k_width, v_width = tiling.k_block + tiling.k_rest, tiling.v_block
    queries = rows * k_width * item
    buffers = tiling.ahead
    if uses_warpgroups(problem, tiling, chip) and not problem.key_scales:
        buffers += 1  # The matrix instruction reads one buffer while the others are filled.
    key_bytes = (k_width + v_width) * problem.k.dtype.size
    if problem.block_table:
        key_bytes += 16 if problem.key_scales else 8
    if problem.mask:
        key_bytes += rows * max(problem.mask.dtype.size, 4)
    if problem.key_bias:
        queries += rows * k_width * 4
        key_bytes += k_width * 4
    blocks = buffers * keys * key_bytes
    # A block that is converted or rearranged after its load, or is not prefetched, goes through
    # shared memory on its way to the product.
    if problem.k.dtype is not problem.q.dtype or problem.split_keys or not buffers:
        blocks += keys * max(k_width, v_width) * (4 if problem.key_bias else item)
    # When warps share rows, the softmax weights pass through shared memory too.
    shares_rows = rows < 16 * tiling.warps or item > 2
    if shares_rows or (rows < v_width and not uses_warpgroups(problem, tiling, chip)):
        blocks += rows * keys * item
    if chip.warp_size != 32:  # Chips with wavefronts have enough registers to hold the queries.
        return max(queries, blocks)
    # After the loop, the output sums pass through shared memory as they are stored.
    return max(queries + blocks, rows * v_width * 4)


def uses_warpgroups(problem: Attention, tiling: Tiling, chip: Chip) -> bool:
    return chip.has_warpgroups and problem.q.dtype.size == 2 and tiling.rows >= _WARPGROUP_ROWS


def count_stages(problem: Attention, tiling: Tiling) -> int:
    """Returns Triton's `num_stages` for prefetching `tiling.ahead` blocks.

    With a block table, Triton spends half of the pipeline's stages on looking up the pages.
    """
    return 1 + tiling.ahead * (2 if problem.block_table else 1)


def count_splits(problem: Attention, tiling: Tiling, programs: int, chip: Chip) -> int:
    """Returns how many programs should share each tile's keys to keep the chip busy.

    The real lengths are on the device, so the estimate uses the capacity of the cache.
    """
    keys = problem.key_capacity
    if problem.query_begin is not None and problem.block_table is None:
        keys //= problem.batch
    keys = min(keys, problem.window_left + problem.window_right + tiling.rows)
    each, fewest_keys = (4, 128) if tiling.rows <= _SMALLEST_DOT else (1, 1024)
    return max(min(each * chip.processors // programs, keys // fewest_keys, MAX_SPLITS), 1)


def count_tiles(problem: Attention, tiling: Tiling) -> int:
    _, length, heads, _ = problem.q.shape
    rows = length * heads // problem.k.shape[2]
    if problem.query_begin is None:
        return problem.batch * ceil_div(rows, tiling.rows)
    return problem.batch + rows // tiling.rows


def _block(size: int) -> int:
    return max(power_of_two(size), _SMALLEST_DOT)


def _two_blocks(size: int) -> tuple[int, int]:
    half = _block(size) // 2
    rest = _block(size - half)
    return (half, rest) if rest < half else (2 * half, 0)
