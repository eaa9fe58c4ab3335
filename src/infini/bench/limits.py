"""Microbenchmarks that only read, copy or multiply, to measure the hardware's peak rates."""

import functools
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import infini
from infini import jit, ops
from infini.backends.cpu import microkernels
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, FLOPS_PER_NANOSECOND, Program
from infini.backends.cpu.drivers.standalone import standalone
from infini.backends.cpu.microkernels import Microkernel, PackedMicrokernel
from infini.bench import timing
from infini.bench.timing import Call
from infini.core import dtypes
from infini.core.allocation import aligned_empty
from infini.core.dtypes import DType
from infini.core.tensor import Tensor
from infini.dispatch import preference
from infini.formats.layout import Layout
from infini.jit import Array, Const, Span, Value, amx

Operand = DType | Layout
"""What is multiplied: plain tensors of a dtype, or a packed weight."""

_STREAMS, _STREAM_WORDS = 4, 4096
"""A task reads `_STREAMS` sequential streams at once, to keep more cache lines in flight."""
_FMA_STEPS, _FMA_TASKS_PER_THREAD = 50_000, 16
_TILE_STEPS, _SUM_TILES = 10_000, 6


class Limits(NamedTuple):
    read_bytes_per_second: float
    copy_bytes_per_second: float
    """The copy bandwidth, counting both the bytes read and the bytes written."""
    flops_per_second: float
    dot_flops_per_second: dict[str, float]
    """The peak rate for each dtype that has dot-product instructions on this processor."""

    def __str__(self) -> str:
        peaks = {"FMA": self.flops_per_second} | {
            f"{name} dot": rate for name, rate in self.dot_flops_per_second.items()
        }
        read, copy = self.read_bytes_per_second / 1e9, self.copy_bytes_per_second / 1e9
        flops = ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in peaks.items())
        return f"read {read:.1f} GB/s, copy {copy:.1f} GB/s, {flops} GFLOPS"

    def doubts(self) -> list[str]:
        """Returns a warning for each figure that is implausible for an otherwise idle processor."""
        threads, lanes = infini.get_num_threads(), jit.current_target().lanes(dtypes.float32)
        # This is in billions of vector FMAs per second. Cores have 1 to 4 pipes at 1 to 6 GHz.
        per_thread = self.flops_per_second / (2e9 * lanes * threads)
        plausible = {
            "the FMA peak is outside what 1 to 4 pipes at 1 to 6 GHz give": 0.5 <= per_thread <= 24,
            "reads are too fast to come from memory": self.read_bytes_per_second < 150e9 * threads,
            "copying and reading differ by more than 3 times": (
                1 / 3 < self.copy_bytes_per_second / self.read_bytes_per_second < 3
            ),
        }
        return [doubt for doubt, is_fine in plausible.items() if not is_fine]


@functools.cache
def beyond_cache_bytes() -> int:
    """Returns a working-set size that is too large for the caches, so reads come from memory."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    largest = max((int(size.read_text().strip("K\n")) << 10 for size in sizes), default=0)
    return min(max(4 * largest, 256 << 20), 2 << 30)


@preference.suspended()
def measure(rounds: int) -> Limits:
    size = 2 * beyond_cache_bytes()
    operands = [
        dtypes.float32,
        *(d for d in (dtypes.bfloat16, dtypes.int8) if _microkernel(d).kr > 1),
    ]
    rivals = {
        "read": reads(size),
        "copy": copies(size),
        **{d.name: multiplies(d) for d in operands},
    }
    seconds = timing.race(rivals, rounds)
    peaks = {d.name: flops_of_multiplies(d) / seconds[d.name] for d in operands}
    return Limits(size / seconds["read"], size / seconds["copy"], peaks.pop("float32"), peaks)


def _filled(size: int) -> NDArray[Any]:
    """Returns `size` bytes of uint32 ones, aligned to a cache line as torch's tensors are."""
    words = aligned_empty((size // 4,), np.uint32)
    words.fill(1)
    return words


def reads(size: int, rotation: int = 1) -> list[Call]:
    return [functools.partial(_read, _filled(size), _filled(4096)) for _ in range(rotation)]


def copies(size: int, rotation: int = 1) -> list[Call]:
    """Returns `rotation` calls, each of which copies `size / 2` bytes and so moves `size`."""
    pairs = [(_filled(size // 2), _filled(size // 2)) for _ in range(rotation)]
    return [functools.partial(ops.copy, source, False, out) for source, out in pairs]


def _microkernel(operand: Operand) -> Microkernel | PackedMicrokernel:
    """Returns the processor's dot instruction for such operands, or else the float32 FMA.

    It is AMX's only for packed bfloat16, as vector instructions set the pace of quantised tiles.
    """
    target = jit.current_target()
    if isinstance(operand, Layout):
        tokens = operand.floats if operand.floats is dtypes.bfloat16 else dtypes.float32
        in_tiles = not target.has("amx-int8")
        return microkernels.select_packed(
            target, operand, tokens, not operand.floats, in_tiles=in_tiles
        )
    quickest = microkernels.select(target, operand, operand, operand)
    return quickest if quickest.features else microkernels.widening(target, dtypes.float32)


def multiplies(operand: Operand) -> list[Call]:
    microkernel = _microkernel(operand)
    values = np.zeros((_fma_tasks(), 1024), np.float32)
    multiply = _multiply_tiles if _is_in_tiles(microkernel) else _multiplier(microkernel)
    return [functools.partial(multiply, values)]


def flops_of_multiplies(operand: Operand) -> int:
    target, microkernel = jit.current_target(), _microkernel(operand)
    products = microkernel.kr * microkernel.words_at_once * target.lanes(dtypes.float32)
    if _is_in_tiles(microkernel):
        return 2 * products * amx.ROWS**2 * _SUM_TILES * _TILE_STEPS * _fma_tasks()
    return 2 * products * _chains(target) * _FMA_STEPS * _fma_tasks()


def _is_in_tiles(microkernel: Microkernel | PackedMicrokernel) -> bool:
    return isinstance(microkernel, PackedMicrokernel) and microkernel.needs_tiles


def _fma_tasks() -> int:
    return _FMA_TASKS_PER_THREAD * infini.get_num_threads()


def _chains(target: jit.Target) -> int:
    return target.registers * 3 // 4


@standalone
def _read(program: Program, words: Tensor, sink: Tensor) -> None:
    cost = words.size * 4 / BYTES_PER_NANOSECOND
    tasks, blocks = layout.batches(jit.ceil_div(words.size, _STREAMS * _STREAM_WORDS), cost)
    program.run(_read_kernel, tasks, words, sink, blocks, cost=cost)


@jit.kernel
def _read_kernel(task: Value, words: Array, sink: Array, blocks: layout.Batches[Value]) -> None:
    lanes, line = jit.lanes_of(words.dtype), 16
    seen = jit.Variable(jit.constant(0, words.dtype, line))
    for block in blocks.of(task):
        first = block * (_STREAMS * _STREAM_WORDS)
        length = jit.minimum((words.shape[0] - first) // _STREAMS & -line, _STREAM_WORDS)
        for start in jit.loop(first, first + length, line):
            places = [start + stream * length for stream in range(_STREAMS)]
            for place in places:
                words.prefetch(place + _STREAMS * _STREAM_WORDS, level=2)
            seen.value |= functools.reduce(operator.or_, (words[Span(p, line)] for p in places))
    # The condition is never true, but LLVM cannot know that, and so keeps the loads.
    with jit.when(jit.reduce_max(seen.value) > 1):
        sink[Span(0, lanes)] = 0


@functools.cache
def _multiplier(microkernel: Microkernel | PackedMicrokernel) -> Callable[..., object]:
    def plan(program: Program, values: Tensor) -> None:
        cost = flops_of_multiplies(dtypes.float32) / FLOPS_PER_NANOSECOND
        program.run(_fma_kernel, values.shape[0], values, cost=cost, microkernel=microkernel)

    return standalone(plan)


@jit.kernel
def _fma_kernel(
    task: Value, values: Array, *, microkernel: Const[Microkernel | PackedMicrokernel]
) -> None:
    if isinstance(microkernel, Microkernel):
        sums, values = (
            values.view(microkernel.accumulator_dtype),
            values.view(microkernel.word_dtype),
        )
    else:
        sums = values.view(dtypes.int32) if microkernel.rounds_tokens else values
    lanes = jit.lanes_of(values.dtype)
    *spans, last = (Span(number * lanes, lanes) for number in range(_chains(jit.target()) + 1))
    factor = values[task, last]
    totals = [jit.Variable(sums[task, span]) for span in spans]
    multiply_add = jit.dot_squares if microkernel.words_at_once > 1 else microkernel.multiply_add
    for _ in jit.loop(_FMA_STEPS):
        for total in totals:
            # Floats multiply the running sum, because LLVM would hoist a product of two loop
            # invariants on targets where the multiply is not fused with the add.
            left = total.value if values.dtype.is_float else factor
            total.value = multiply_add(left, factor, total.value)
    for span, total in zip(spans, totals, strict=True):
        sums[task, span] = total.value


@standalone
def _multiply_tiles(program: Program, values: Tensor) -> None:
    cost = flops_of_multiplies(dtypes.float32) / FLOPS_PER_NANOSECOND
    program.run(_tile_kernel, values.shape[0], values, cost=cost)


@jit.kernel
def _tile_kernel(task: Value, values: Array) -> None:
    words, left, right = amx.ROW_BYTES // values.dtype.size, _SUM_TILES, _SUM_TILES + 1
    matrix = values.at(task).restrided((amx.ROWS, words), (words, 1))
    with amx.configured([(amx.ROWS, amx.ROW_BYTES)] * (right + 1)):
        for register in range(right + 1):
            amx.load(register, matrix)
        for _ in jit.loop(_TILE_STEPS):
            for register in range(_SUM_TILES):
                amx.multiply_pairs(register, left, right)
        amx.store(0, matrix)
