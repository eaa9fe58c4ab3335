"""The sizes and thresholds of the product on packed weights. None of them changes a result."""

from typing import NamedTuple

from infini import jit
from infini.backends.cpu.microkernels.packed import PackedMicrokernel
from infini.formats.layout import PANEL, RECORD

MOST_GEMV_TOKENS = 4
_MOST_TALL_GEMV_TOKENS = 8
"""The GEMV's token limit for a microkernel with `hides_unpacking`. A step of speculative decoding
verifies about this many tokens."""
PREPARING_NANOSECONDS = 12
"""The time to prepare one record of a token."""
PREPARED_RECORDS = 64
"""The most records that a task prepares, so that threads can share a long token or a single
tile."""
_MOST_TOKENS, MOST_CHANNELS = 256, 128
"""The most tokens and channels in one task. A task unpacks the weight once for all its tokens."""
PREFETCH_BYTES = 1024, 4096
"""How far ahead a streamed panel is prefetched into L1 and into L2."""
PREFETCHES_IN_A_RECORD = 4
"""The number of prefetches per record, for a tile that reads float weights in place."""
AMX_RECORDS = 32
"""The records in one AMX pass over bfloat16 weights, chosen so that the tokens stay in L2."""
_FEWEST_FLOAT_RECORDS = 16
_TASKS_FOR_A_THREAD = 8
_FEWEST_JOB_TOKENS = 96
_MOST_STREAMED_TOKENS = 64
"""Up to this many tokens, AMX unpacks weights as it streams them, because most of the unpacking
fits between the float instructions."""
_FEW_TOKENS = 32
"""With at most this many tokens, a task's fixed costs are a large part of its time."""
_STREAMS = {64: (4, 2), 32: (3, 1), 16: (1, 1)}
"""Maps a vector's size in bytes to the number of panels that are read at once, for one token and
for several. With 32-byte vectors a third stream spills some accumulators, but still measured up to
7% more bandwidth."""


def gemv_streams(target: jit.Target, tokens: int, panels: int, threads: int) -> int:
    """Returns how many panels a `gemv` kernel reads at once."""
    streams = _STREAMS[target.vector_bytes][tokens > 1]
    return streams if panels >= streams * threads else 1


def gemv_counts(microkernel: PackedMicrokernel, tokens: int) -> range:
    """Returns the range of token counts that share a compiled `gemv` kernel with `tokens`. The
    range is empty if `gemm` should be used."""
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
    """Chooses the tile and cache blocks. The unpacked records fill most of L1, and are whole blocks
    of the layout."""
    mr, vectors = microkernel.tile(target)
    unit, lanes = microkernel.layout.records, target.lanes(microkernel.compute_dtype)
    block_bytes = unit * vectors * microkernel.unpacked_vectors * target.vector_bytes
    records = max(target.tuning.level1_bytes * 5 // 8 // block_bytes, 1) * unit
    # Few float records fit in L1, and their FMAs are slow enough to hide reads from L2.
    if not microkernel.rounds_tokens:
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
    """Returns the tokens and channels per task. Tokens are split evenly, and channels finely enough
    to give each thread several tasks."""
    unit = max(blocks.nr, PANEL)
    down = max(jit.ceil_div(tokens, blocks.mc), jit.ceil_div(threads * unit, max(channels, 1)))
    mc = jit.ceil_div(tokens, down * blocks.mr) * blocks.mr
    share = _TASKS_FOR_A_THREAD if tokens > _FEW_TOKENS else _TASKS_FOR_A_THREAD // 2
    units = channels * down // (share * threads * unit)
    return mc, min(max(units, 1) * unit, blocks.nc)


def job_size(target: jit.Target, microkernel: PackedMicrokernel, records: int) -> int:
    """Returns the most tokens in a job of a grouped product, chosen so that they fit in L2."""
    blocks, size = blocking(target, microkernel), 4 * records * microkernel.token_record_words
    return min(max(target.tuning.level2_bytes // (2 * size), _FEWEST_JOB_TOKENS), blocks.mc)


def job_width(channels: int, threads: int, jobs: int) -> int:
    """Returns the channels per task of a grouped product: one or two times `RECORD`, or a multiple
    of `MOST_CHANNELS`."""
    width = channels // jit.ceil_div(2 * _TASKS_FOR_A_THREAD * threads, jobs)
    if width >= MOST_CHANNELS:
        return width // MOST_CHANNELS * MOST_CHANNELS
    return 2 * RECORD if width >= 2 * RECORD else RECORD
