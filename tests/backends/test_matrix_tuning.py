"""Block sizes and the cutting of products into tasks, as arithmetic, for machines of any size."""

import collections
import heapq
import itertools

import pytest

from infini.backends.cpu import microkernels
from infini.backends.cpu.gemm import packed_tuning, tuning
from infini.core.dtypes import float32
from infini.formats.table import FORMATS
from infini.jit.targets import TARGETS, Tuning

CACHES = [(8 << 10, 64 << 10), (32 << 10, 512 << 10), (48 << 10, 2 << 20), (128 << 10, 16 << 20)]
MACHINES = [
    target._replace(tuning=Tuning(level1, level2))
    for target in TARGETS.values()
    for level1, level2 in CACHES
]
CORES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def pieces(total, size, count):
    return [min(size, total - number * size) for number in range(count)]


def busy_share(costs, cores):
    """Of the time until the last task ends. As in the runtime, each thread starts on its own
    contiguous share of the tasks, and then takes what is left of the next threads' shares."""
    edges = [len(costs) * thread // cores for thread in range(cores + 1)]
    shares = [collections.deque(costs[a:b]) for a, b in itertools.pairwise(edges)]
    free = [(0, thread) for thread in range(cores)]
    for _ in costs:
        time, thread = free[0]
        share = shares[thread] or next(filter(None, shares[thread:] + shares[:thread]))
        heapq.heapreplace(free, (time + share.popleft(), thread))
    return sum(costs) / (cores * max(free)[0])


def float32_blocking(target):
    return tuning.blocking(target, microkernels.widening(target, float32))


def test_blocks_fit_the_registers_and_the_caches():
    for target in MACHINES:
        for microkernel in microkernels.available(target):
            tile, mc, nc, kc = tuning.blocking(target, microkernel)
            panel_bytes = nc * microkernel.words(kc) * microkernel.word_dtype.size
            assert tile.mr * tile.vectors + tile.vectors + 1 <= target.registers
            assert 0 < panel_bytes <= target.tuning.level2_bytes // 2
            assert kc % tuning.DEPTH_MULTIPLE == nc % tile.nr == 0
            assert mc % tile.mr == mc % tile.lanes == tuning.DEPTH_MULTIPLE % tile.lanes == 0


@each_target
def test_blocks_cover_the_product_and_fit_their_scratch_memory(target):
    sizes = float32_blocking(target)
    for rows, columns, depth in itertools.product(
        (1, 13, sizes.mc + 1, 3420), (1, 77, sizes.nc + 1), (0, sizes.kc + 1, 14336)
    ):
        cuts = [tuning.partition(sizes, 1, rows, columns, depth, cores) for cores in (1, *CORES)]
        assert len({cut.kc for cut in cuts}) == 1, "the order of a sum depends on the cores"
        for cut in cuts:
            assert 0 < cut.kc <= sizes.kc
            assert cut.kc % tuning.DEPTH_MULTIPLE == 0
            assert cut.mc <= sizes.mc
            assert cut.nc <= sizes.nc
            assert (cut.down - 1) * cut.mc < rows <= cut.down * cut.mc
            assert (cut.across - 1) * cut.nc < columns <= cut.across * cut.nc


@each_target
@pytest.mark.parametrize(
    ("batches", "rows", "columns"),
    [
        (1, 4096, 16),
        (1, 4096, 77),
        (1, 4096, 512),
        (1, 14336, 128),
        (1, 3420, 300),
        (1, 576, 512),
        (8, 64, 3136),
        (3, 512, 512),
        (32, 128, 512),
    ],
)
def test_blocks_keep_2_to_64_cores_busy(target, batches, rows, columns):
    sizes = float32_blocking(target)
    for cores in CORES:
        cut = tuning.partition(sizes, batches, rows, columns, 4096, cores)
        edges = pieces(rows, cut.mc, cut.down), pieces(columns, cut.nc, cut.across)
        costs = [height * width for height, width in itertools.product(*edges)] * batches
        assert len(costs) == cut.tasks(batches)
        assert busy_share(costs, cores) >= 0.85, (cores, cut)


@each_target
def test_a_product_too_small_for_the_cores_is_cut_nearly_as_well_as_evenly_possible(target):
    """Here a cut that keeps every core busy loses more by packing than it gains."""
    sizes, rows, columns = float32_blocking(target), 64, 3136

    def time(height, width, cores):
        edges = (
            pieces(rows, height, -(-rows // height)),
            pieces(columns, width, -(-columns // width)),
        )
        costs = [(a + 4) * (b + 4) for a, b in itertools.product(*edges)]
        return sum(costs) / busy_share(costs, cores)

    heights = [-(-rows // (parts * sizes.tile.mr)) * sizes.tile.mr for parts in range(1, 7)]
    widths = range(sizes.tile.nr, sizes.nc + 1, sizes.tile.lanes)
    for cores in (2, 24, 48, 64):
        cut = tuning.partition(sizes, 1, rows, columns, 576, cores)
        best = min(time(*block, cores) for block in itertools.product(heights, widths))
        assert time(cut.mc, cut.nc, cores) <= 1.1 * best, (cores, cut)


@each_target
def test_few_lines_keep_2_to_64_cores_busy(target):
    for cores, width in itertools.product(CORES, (8192, 14336)):
        size = tuning.axpy_columns(target, float32, 4, width, cores)
        assert 4 * size * float32.size <= target.tuning.level1_bytes
        assert busy_share(pieces(width, size, -(-width // size)), cores) >= 0.8, cores
        microkernel = microkernels.select_packed(target, FORMATS["q4_0"].layout, float32, True)
        _, size = packed_tuning.task_size(
            packed_tuning.blocking(target, microkernel), 1, width, cores
        )
        assert busy_share(pieces(width, size, -(-width // size)), cores) >= 0.8, cores
