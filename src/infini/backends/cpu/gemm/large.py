"""Plans the blocked product of two plain tensors, including any copies that it needs."""

import math

from infini import jit
from infini.backends.cpu import microkernels
from infini.backends.cpu.drivers import mapping
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.backends.cpu.gemm import blocked, tuning
from infini.backends.cpu.gemm.epilogue import Epilogue
from infini.backends.cpu.microkernels import Microkernel, tiles
from infini.core import dtypes
from infini.core.tensor import Number, Tensor
from infini.jit import Array, Const, Span, Value

_TRANSPOSED_LINES = 64


def has_unit_stride(tensor: Tensor) -> bool:
    return tensor.strides[-1] == 1 or tensor.shape[-1] <= 1


def _broadcasts_rhs(lhs: Tensor, rhs: Tensor) -> bool:
    """Whether to broadcast `rhs` and pack `lhs`, instead of the reverse. The broadcast operand is
    read in place along `k`."""
    if has_unit_stride(lhs) and has_unit_stride(rhs):
        return not tuning.packs_weights(lhs.shape[-2], rhs.shape[-2])
    return has_unit_stride(rhs) or (not has_unit_stride(lhs) and rhs.size < lhs.size)


def plan(
    program: Program,
    lhs: Tensor,
    rhs: Tensor,
    epilogue: Epilogue[Tensor, Number],
    microkernel: Microkernel,
    cost: float,
) -> None:
    broadcasts_rhs = _broadcasts_rhs(lhs, rhs)
    broadcast, packed = (rhs, lhs) if broadcasts_rhs else (lhs, rhs)
    if not has_unit_stride(broadcast):
        broadcast = _with_dense_lines(program, broadcast)
    *batch, m, k = broadcast.shape
    batches, sizes = math.prod(batch), tuning.blocking(program.target, microkernel)
    sizes = tuning.for_output(sizes, microkernel, epilogue.out.dtype)
    n, words = packed.shape[-2], jit.ceil_div(k, microkernel.per_word)
    is_packed = tuning.packs_once(sizes, m, n, batches * n * words * microkernel.word_dtype.size)
    cut = tuning.partition(sizes, batches, m, n, k, program.threads, is_packed)
    if is_packed:
        packed = _packed(program, packed, microkernel, sizes.kc)
        cut.by_columns = tuning.goes_by_columns(m * k * broadcast.dtype.size)
    program.run(
        _blocked,
        cut.tasks(batches),
        *(broadcast, packed, epilogue, cut, n),
        cost=cost,
        flush_denormals=True,
        microkernel=microkernel,
        is_packed=is_packed,
        transposed=broadcasts_rhs,
        has_whole_words=k % microkernel.per_word == 0,
    )


@jit.kernel
def _blocked(
    task: Value,
    broadcast: Array,
    packed: Array,
    epilogue: Epilogue[Array, Value],
    cut: tuning.Partition[Value],
    n: Value,
    *,
    microkernel: Const[Microkernel],
    is_packed: Const[bool],
    transposed: Const[bool],
    has_whole_words: Const[bool],
) -> None:
    batch, row, column = cut.locate(task)
    broadcast, epilogue = broadcast.row(batch, 2), epilogue.of_batch(batch)
    rows = jit.minimum(cut.mc, broadcast.shape[0] - row)
    columns = jit.minimum(cut.nc, n - column)
    block, nr = blocked.Block(microkernel, rows, columns), microkernel.nr
    panels: Array | blocked.Plain
    if is_packed:
        panels = _with_known_width(packed.at(batch), nr).shifted(column // nr)
    else:
        panels = blocked.Plain(packed.row(batch, 2).shifted(column))
    lines = blocked.Plain(broadcast.shifted(row), has_whole_words)
    block.multiply(lines, panels, broadcast.shape[1], cut.kc)
    if transposed:
        block.each_column(lambda line, sums: epilogue.store_line(column + line, row, rows, sums))
    else:
        block.each_row(lambda line, sums: epilogue.store_line(row + line, column, columns, sums))


def _packed(program: Program, operand: Tensor, microkernel: Microkernel, kc: int) -> Tensor:
    """Packs the operand once, for all tasks, into panels of shape `[batch, n / nr, k, nr]`."""
    (*batch, n, k), lanes, nr = operand.shape, microkernel.lanes, microkernel.nr
    padded_k = jit.ceil_div(k, lanes * microkernel.per_word) * lanes
    shape = math.prod(batch), jit.ceil_div(n, nr), padded_k, nr
    panels = program.buffer(microkernel.word_dtype, shape)
    # Each task reads long contiguous runs: the lines of one panel if `k` has unit stride, and
    # otherwise a few steps along `k` of every line.
    chunk = (nr, kc) if has_unit_stride(operand) else (n, tuning.DEPTH_MULTIPLE)
    chunks = jit.ceil_div(n, chunk[0]), jit.ceil_div(k, chunk[1])
    tasks = shape[0] * math.prod(chunks)
    cost = 2 * panels.size * panels.dtype.size / BYTES_PER_NANOSECOND
    program.run(_pack, tasks, operand, panels, chunk, chunks, cost=cost, microkernel=microkernel)
    return panels


@jit.kernel
def _pack(
    task: Value,
    operand: Array,
    panels: Array,
    chunk: tuple[Value, Value],
    chunks: tuple[Value, Value],
    *,
    microkernel: Const[Microkernel],
) -> None:
    batch, nr = task // (chunks[0] * chunks[1]), microkernel.nr
    first, start = task // chunks[1] % chunks[0] * chunk[0], task % chunks[1] * chunk[1]
    operand = operand.row(batch, 2)
    n, k = (jit.minimum(chunk[i], operand.shape[i] - at) for i, at in enumerate((first, start)))
    place = _with_known_width(panels.at(batch), nr).shifted(first // nr, microkernel.words(start))
    blocked.Plain(operand.shifted(first)).pack(n, start, k, place, microkernel)
    microkernel.arrange(place, n, microkernel.words(k))


def _with_known_width(panels: Array, nr: int) -> Array:
    return panels.restrided((*panels.shape[:2], nr), (panels.strides[0], nr, 1))


def _with_dense_lines(program: Program, tensor: Tensor) -> Tensor:
    """Returns a row-major copy, which holds each distinct matrix once."""
    source = tensor.unbroadcast(tensor.rank - 2)
    *distinct, m, k = source.shape
    if source.strides[-2] != 1:
        return mapping.staged(program, source).broadcast_to(tensor.shape)
    lanes = program.target.lanes(dtypes.working_float(source.dtype))
    padded_m, padded_k = jit.ceil_div(m, lanes) * lanes, tiles.padded(k, source.dtype)
    copy = program.buffer(source.dtype, (*distinct, padded_m, padded_k))
    bands, cost = jit.ceil_div(m, _TRANSPOSED_LINES), source.size * 8 / BYTES_PER_NANOSECOND
    arguments = source.transpose(-1, -2), copy, bands
    program.run(_transpose, math.prod(distinct) * bands, *arguments, cost=cost)
    return copy.view(source.shape, copy.strides).broadcast_to(tensor.shape)


@jit.kernel
def _transpose(task: Value, source: Array, copy: Array, bands: Value) -> None:
    source, copy = source.row(task // bands, 2), copy.row(task // bands, 2)
    (k, m), first = source.shape, task % bands * _TRANSPOSED_LINES
    widening = microkernels.widening(jit.target(), dtypes.working_float(source.dtype))
    lanes, count = widening.lanes, jit.minimum(m - first, _TRANSPOSED_LINES)
    band = jit.scratch(widening.word_dtype, lanes, _TRANSPOSED_LINES)
    for start in jit.loop(0, k, lanes):
        for row in jit.loop(jit.minimum(lanes, k - start)):
            widening.widen_line(source.at(start + row).shifted(first), band.at(row), count)
        for line in jit.loop(0, count, lanes):
            square = jit.transpose([band[row, Span(line, lanes)] for row in range(lanes)])
            for number, vector in enumerate(square):
                copy[first + line + number, Span(start, lanes)] = vector
