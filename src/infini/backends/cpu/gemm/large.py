"""Plans the blocked algorithm for two plain tensors, with the copies that it needs."""

import math

from infini import jit
from infini.backends.cpu import mapping
from infini.backends.cpu.gemm import blocked, tiles, tuning
from infini.backends.cpu.gemm.epilogue import Epilogue
from infini.backends.cpu.program import BYTES_PER_NANOSECOND, Program
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.tensor import Tensor
from infini.jit import Array, Span, Value

_TURNED_LINES = 64


def is_dense(tensor: Tensor) -> bool:
    return tensor.strides[-1] == 1 or tensor.shape[-1] <= 1


def plan(
    program: Program, left: Tensor, right: Tensor, output: Epilogue, work: DType, cost: float
) -> None:
    # The broadcast operand is read along its depth. Tokens are packed, as weights are the larger.
    broadcast_right = is_dense(right) or (not is_dense(left) and right.size < left.size)
    broadcast, packed = (right, left) if broadcast_right else (left, right)
    if not is_dense(broadcast):
        broadcast = _with_dense_lines(program, broadcast)
    *batch, rows, depth = broadcast.shape
    batches, sizes = math.prod(batch), tuning.blocking(program.target, work)
    columns, words = packed.shape[-2], jit.ceil_div(depth, tiles.per_word(work))
    is_packed = tuning.packs_once(sizes, rows, columns, batches * columns * words * work.size)
    cut = tuning.partition(sizes, batches, rows, columns, depth, program.threads, is_packed)
    if is_packed:
        packed = _packed(program, packed, work, sizes)
        cut = cut._replace(by_columns=tuning.goes_by_columns(rows * depth * broadcast.dtype.size))
    program.run(
        _blocked,
        cut.tasks(batches),
        *(broadcast, packed, output, cut, columns, is_packed),
        cost=cost,
        flush_denormals=True,
        work=work,
        transposed=broadcast_right,
        in_pairs=work is tiles.PAIRS and depth % 2 == 0,
    )


@jit.kernel
def _blocked(
    task: Value,
    broadcast: Array,
    packed: Array,
    output: Epilogue,
    cut: tuning.Partition,
    all_columns: Value,
    is_packed: bool,
    *,
    work: DType,
    transposed: bool,
    in_pairs: bool,
) -> None:
    batch, row, column = cut.locate(task)
    broadcast, output = broadcast.row(batch, 2), output.of_batch(batch)
    rows = jit.minimum(cut.rows, broadcast.shape[0] - row)
    columns = jit.minimum(cut.columns, all_columns - column)
    block = blocked.Block(work, rows, columns)
    panels: Array | blocked.Plain
    if is_packed:
        panels = _with_known_width(packed.at(batch)).shifted(column // block.sizes.tile.width)
    else:
        panels = blocked.Plain(packed.row(batch, 2).shifted(column))
    lines = blocked.Plain(broadcast.shifted(row), in_pairs)
    block.multiply(lines, panels, broadcast.shape[1], cut.depth)
    if transposed:
        block.each_column(lambda line, sums: output.store_line(column + line, row, rows, sums))
    else:
        block.each_row(lambda line, sums: output.store_line(row + line, column, columns, sums))


def _packed(program: Program, lines: Tensor, work: DType, sizes: tuning.Blocking) -> Tensor:
    """As `[batch, panel, word, line]`."""
    (*batch, count, depth), tile = lines.shape, sizes.tile
    room = jit.ceil_div(depth, tile.lanes * tiles.per_word(work)) * tile.lanes
    shape = math.prod(batch), jit.ceil_div(count, tile.width), room, tile.width
    panels = program.buffer(work, shape)
    # A task reads long runs: a panel's lines, or else some steps of depth of every line.
    part = (tile.width, sizes.depth) if is_dense(lines) else (count, tuning.DEPTH_MULTIPLE)
    parts = jit.ceil_div(count, part[0]), jit.ceil_div(depth, part[1])
    cost = 2 * panels.size * work.size / BYTES_PER_NANOSECOND
    program.run(_pack, shape[0] * math.prod(parts), lines, panels, part, parts, cost=cost)
    return panels


@jit.kernel
def _pack(
    task: Value, lines: Array, panels: Array, part: tuple[Value, Value], parts: tuple[Value, Value]
) -> None:
    batch, work = task // (parts[0] * parts[1]), panels.dtype
    first, start = task // parts[1] % parts[0] * part[0], task % parts[1] * part[1]
    lines, tile = lines.row(batch, 2), tuning.blocking(jit.target(), work).tile
    count, depth = (
        jit.minimum(part[n], lines.shape[n] - at) for n, at in enumerate((first, start))
    )
    place = _with_known_width(panels.at(batch)).shifted(
        first // tile.width, tiles.words(start, work)
    )
    blocked.Plain(lines.shifted(first)).pack(count, start, depth, place, tile)


def _with_known_width(panels: Array) -> Array:
    width = tuning.blocking(jit.target(), panels.dtype).tile.width
    return panels.restrided((*panels.shape[:2], width), (panels.strides[0], width, 1))


def _with_dense_lines(program: Program, tensor: Tensor) -> Tensor:
    """A copy of each distinct matrix."""
    source = tensor.unbroadcast(tensor.rank - 2)
    *distinct, lines, depth = source.shape
    if source.strides[-2] != 1:
        return mapping.staged(program, source).broadcast_to(tensor.shape)
    lanes = program.target.lanes(dtypes.working_float(source.dtype))
    room = (jit.ceil_div(lines, lanes) * lanes, tiles.padded(depth, source.dtype))
    copy = program.buffer(source.dtype, (*distinct, *room))
    bands, cost = jit.ceil_div(lines, _TURNED_LINES), source.size * 8 / BYTES_PER_NANOSECOND
    arguments = source.transpose(-1, -2), copy, bands
    program.run(_turn, math.prod(distinct) * bands, *arguments, cost=cost)
    return copy.view(source.shape, copy.strides).broadcast_to(tensor.shape)


@jit.kernel
def _turn(task: Value, source: Array, copy: Array, bands: Value) -> None:
    source, copy = source.row(task // bands, 2), copy.row(task // bands, 2)
    (depth, lines), first = source.shape, task % bands * _TURNED_LINES
    work = dtypes.working_float(source.dtype)
    lanes, count = jit.lanes_of(work), jit.minimum(lines - first, _TURNED_LINES)
    band = jit.scratch(work, lanes, _TURNED_LINES)
    for start in jit.loop(0, depth, lanes):
        for k in jit.loop(jit.minimum(lanes, depth - start)):
            tiles.widen_line(source.at(start + k).shifted(first), band.at(k), count)
        for line in jit.loop(0, count, lanes):
            square = jit.transpose([band[k, Span(line, lanes)] for k in range(lanes)])
            for number, vector in enumerate(square):
                copy[first + line + number, Span(start, lanes)] = vector
