"""How attention is cut into programs."""

from typing import NamedTuple

from infini.contracts.attention_problem import Attention
from infini.core.errors import Declined
from infini.core.integers import ceil_div, power_of_two
from infini.core.platform_facts import KernelLimits

MAX_SPLITS = 64
_SMALLEST_DOT = 16
_MOST_DECODE_ROWS = 32
_MOST_SUMS = 128 * 128
"""The float32 results that one program keeps in registers."""


class Tiling(NamedTuple):
    rows: int
    keys: int
    k_block: int
    k_rest: int
    """Keys are two blocks of channels wide, so that a head size of 80 or 192 wastes nothing."""
    v_block: int
    warps: int
    stages: int


def choose_tiling(problem: Attention, limits: KernelLimits) -> Tiling:
    """For given heads there are two: one for a few rows in each sequence, and one for many."""
    _, length, heads, k_size = problem.q.shape
    rows_each = length * heads // problem.k.shape[2]
    if problem.query_begin is not None:
        rows_each //= problem.batch
    k_block, k_rest = _two_blocks(k_size)
    v_block = _block(problem.v.shape[3])
    item = problem.q.dtype.size
    # float32 has no matrix instruction that keeps all its bits, so its operands fill registers.
    rows, most_keys = (128, 64) if item == 2 else (32, 32)
    if problem.key_bias is not None:  # Its scores are a product in float32.
        rows, most_keys = 32, 32
    if rows_each <= _MOST_DECODE_ROWS:
        rows = _SMALLEST_DOT
    rows = min(rows, _MOST_SUMS // v_block)
    needs_registers = max(k_block, v_block) > 64 or problem.mask is not None
    warps = 8 if needs_registers and (rows == 128 or item > 2) else 4

    for keys, stages in ((64, 3), (64, 2), (32, 3), (32, 2), (16, 2)):
        key_bytes = (k_block + k_rest + v_block) * item
        if problem.mask is not None:
            key_bytes += rows * max(problem.mask.dtype.size, 4)
        held = rows * (k_block + k_rest) * item + (stages - 1) * keys * key_bytes
        if problem.key_bias is not None:
            held += (rows + (stages - 1) * keys) * (k_block + k_rest) * 4
        # Where warps share rows, the weights pass through shared memory too.
        if rows < max(16 * warps, v_block):
            held += rows * keys * item
        if keys <= most_keys and held <= limits.shared_memory:
            if problem.block_table is not None and rows > _SMALLEST_DOT:
                stages = 2 * stages - 1  # Triton spends half of them on looking up the pages.
            return Tiling(rows, keys, k_block, k_rest, v_block, warps, stages)
    raise Declined(f"{problem.q.dtype} heads of {k_size} do not fit in shared memory")


def count_splits(problem: Attention, tiling: Tiling, programs: int) -> int:
    """Among how many programs each tile's keys are shared, so that a large GPU has enough to do.

    Lengths are on the device, so this goes by the most that there is room for.
    """
    keys = problem.key_capacity
    if problem.query_begin is not None and problem.block_table is None:
        keys //= problem.batch
    keys = min(keys, problem.window_left + problem.window_right + tiling.rows)
    wanted, fewest_keys = (512, 128) if tiling.rows == _SMALLEST_DOT else (128, 1024)
    return max(min(wanted // programs, keys // fewest_keys, MAX_SPLITS), 1)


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
