"""The sizes and thresholds of the product on packed weights. None of them changes a result."""

from typing import NamedTuple

from infini import jit
from infini.backends.cpu.microkernels.packed import PackedMicrokernel
from infini.formats.layout import PANEL

MOST_GEMV_TOKENS = 4
PREFETCH_BYTES = 2048
"""How far `gemv` asks ahead in each panel."""
PREFETCH_LEVEL = 2
PREPARING_NANOSECONDS = 8
"""The cost of one record of a token."""
L1, MC, NC, MR, STREAMS, AHEAD = 20000, 128, 64, 0, 2, 1
_TASKS_FOR_A_THREAD = 8


def gemv_shape(target: jit.Target, tokens: int, panels: int, threads: int) -> tuple[int, int]:
    """Returns the most tokens that a kernel serves, and how many panels it reads at once."""
    is_wide = target.vector_bytes >= 64
    streams = (4 if is_wide else STREAMS) if tokens == 1 else 2 if is_wide else 1
    return 1 if tokens == 1 else MOST_GEMV_TOKENS, streams if panels >= streams * threads else 1


class Blocking(NamedTuple):
    """The register tile, the records that are unpacked at once, and the most that a task sums."""

    mr: int
    nr: int
    records: int
    mc: int
    nc: int


def blocking(target: jit.Target, microkernel: PackedMicrokernel) -> Blocking:
    """The unpacked records take most of L1. They are whole blocks of every layout."""
    mr, vectors = microkernel.tile(target)
    mr = MR or mr
    record_bytes = vectors * microkernel.unpacked_vectors * target.vector_bytes
    records = max(L1 // record_bytes & -8, 8)
    return Blocking(
        mr, vectors * target.lanes(microkernel.compute_dtype), records, MC // mr * mr, NC
    )


def task_size(blocks: Blocking, tokens: int, channels: int, threads: int) -> tuple[int, int]:
    """Returns even blocks of tokens, and as many channels as leave each thread several tasks."""
    down = jit.ceil_div(tokens, blocks.mc)
    mc, unit = jit.ceil_div(tokens, down * blocks.mr) * blocks.mr, max(blocks.nr, PANEL)
    units = channels * down // (_TASKS_FOR_A_THREAD * threads * unit)
    return mc, min(max(units, 1) * unit, blocks.nc)
