"""The sizes and thresholds of the product on packed weights. None of them changes a result."""

from typing import NamedTuple

from infini import jit
from infini.backends.cpu.microkernels.packed import PackedMicrokernel
from infini.formats.layout import PANEL, RECORD

MOST_GEMV_TOKENS = 4
_MOST_TALL_GEMV_TOKENS = 8
"""For a microkernel that hides the unpacking. A step that checks drafts has about so many."""
PREPARING_NANOSECONDS = 12
"""The cost of one record of a token."""
PREPARED_RECORDS = 64
"""The most that a task prepares, so that threads share a long token or a single tile."""
_MOST_TOKENS, MOST_CHANNELS = 256, 128
"""Of a task. It unpacks the weight once for all its tokens."""
PREFETCH_BYTES = 1024, 4096
"""How far ahead L1 and L2 are asked for a panel that streams."""
PREFETCHES_IN_A_RECORD = 4
"""For a tile that reads floats where they lie."""
AMX_RECORDS = 32
"""The depth of a pass over bfloat16, whose tokens should stay in L2."""
_FEWEST_FLOAT_RECORDS = 16
_TASKS_FOR_A_THREAD = 8
_FEWEST_JOB_TOKENS = 96
_MOST_STREAMED_TOKENS = 64
"""With AMX, most of the unpacking fits between the float instructions."""
_FEW_TOKENS = 32
"""With no more than these, what a task does once is a large part of its time."""
_STREAMS = {64: (4, 2), 32: (3, 1), 16: (1, 1)}
"""By a vector's bytes: the panels that are read at once, for one token and for more. With 32 bytes
a third stream spills some totals, and yet measured up to 7% more bandwidth."""


def gemv_streams(target: jit.Target, tokens: int, panels: int, threads: int) -> int:
    """Returns how many panels a `gemv` kernel reads at once."""
    streams = _STREAMS[target.vector_bytes][tokens > 1]
    return streams if panels >= streams * threads else 1


def gemv_counts(microkernel: PackedMicrokernel, tokens: int) -> range:
    """Returns the numbers of tokens that share a `gemv` kernel with this one, or none if it is
    for `gemm`."""
    if tokens <= MOST_GEMV_TOKENS:
        return range(1, 2) if tokens == 1 else range(2, MOST_GEMV_TOKENS + 1)
    is_tall = microkernel.hides_unpacking and tokens <= _MOST_TALL_GEMV_TOKENS
    return range(MOST_GEMV_TOKENS + 1, _MOST_TALL_GEMV_TOKENS + 1) if is_tall else range(0)


class Blocking(NamedTuple):
    """The register tile, the records that are unpacked at once, and the most that a task sums."""

    mr: int
    nr: int
    records: int
    mc: int
    nc: int


def blocking(target: jit.Target, microkernel: PackedMicrokernel) -> Blocking:
    """The unpacked records take most of L1. They are whole blocks of the layout."""
    mr, vectors = microkernel.tile(target)
    unit, lanes = microkernel.layout.records, target.lanes(microkernel.compute_dtype)
    block_bytes = unit * vectors * microkernel.unpacked_vectors * target.vector_bytes
    records = max(target.tuning.level1_bytes * 5 // 8 // block_bytes, 1) * unit
    if not microkernel.rounds_tokens:  # L1 holds few floats, and their FMAs leave time to use L2.
        records = max(records, _FEWEST_FLOAT_RECORDS)
    return Blocking(mr, vectors * lanes, records, _MOST_TOKENS // mr * mr, MOST_CHANNELS)


def low_tile(mr: int) -> int:
    """Returns the height of the tile for a few tokens that are left over."""
    return (mr + 2) // 4 * 2


def unpacks(microkernel: PackedMicrokernel, tokens: int) -> bool:
    """Whether `gemm` unpacks each cache block into memory, once for all its tiles."""
    bits = microkernel.layout.bits
    if bits >= 16:  # Floats need one instruction to be widened or arranged, or none.
        is_ready = bits * microkernel.kr >= 32 and microkernel.words_at_once == 1
        return not is_ready and tokens > _FEW_TOKENS
    if microkernel.hides_unpacking:
        return tokens > _FEW_TOKENS
    return not microkernel.needs_tiles or tokens > _MOST_STREAMED_TOKENS


def task_size(blocks: Blocking, tokens: int, channels: int, threads: int) -> tuple[int, int]:
    """Returns even blocks of tokens, and as many channels as leave each thread several tasks."""
    unit = max(blocks.nr, PANEL)
    down = max(jit.ceil_div(tokens, blocks.mc), jit.ceil_div(threads * unit, max(channels, 1)))
    mc = jit.ceil_div(tokens, down * blocks.mr) * blocks.mr
    share = _TASKS_FOR_A_THREAD if tokens > _FEW_TOKENS else _TASKS_FOR_A_THREAD // 2
    units = channels * down // (share * threads * unit)
    return mc, min(max(units, 1) * unit, blocks.nc)


def job_size(target: jit.Target, microkernel: PackedMicrokernel, records: int) -> int:
    """Returns the most tokens that a job of a grouped product has. They should fit into L2."""
    blocks, size = blocking(target, microkernel), 4 * records * microkernel.token_record_words
    return min(max(target.tuning.level2_bytes // (2 * size), _FEWEST_JOB_TOKENS), blocks.mc)


def job_width(channels: int, threads: int, jobs: int) -> int:
    """Returns the channels of a task of a grouped product: whole records, and then whole blocks."""
    width = channels // jit.ceil_div(2 * _TASKS_FOR_A_THREAD * threads, jobs)
    if width >= MOST_CHANNELS:
        return width // MOST_CHANNELS * MOST_CHANNELS
    return 2 * RECORD if width >= 2 * RECORD else RECORD
