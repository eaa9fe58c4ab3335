"""Plans a product of two plain tensors, in any layout, with the algorithm that suits it."""

import math
from collections.abc import Callable

from infini import jit
from infini.backends.cpu import layout, mapping
from infini.backends.cpu.matrix import blocked, dots, sweeps, tiles, tuning
from infini.backends.cpu.matrix.output import Output
from infini.backends.cpu.program import BYTES_PER_NANOSECOND, FLOPS_PER_NANOSECOND, Program
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.tensor import Tensor
from infini.jit import Array, Span, Value

_Algorithm = Callable[[Program, Tensor, Tensor, Output, DType, float], None]
_TURNED_LINES = 64


def multiply(
    program: Program, left: Tensor, right: Tensor, output: Output, work: DType | None = None
) -> None:
    """Gives `output` the sums `left[..., i, :] . right[..., j, :]`. All but its `out` broadcast.

    Scratch memory holds `work`, which by default suits the operands. See `tiles`.
    """
    shape, depth = output.out.shape, left.shape[-1]
    *batch, height, width = shape
    work = work or tiles.work_for(program.target, left.dtype, right.dtype, output.out.dtype)
    tensors = [
        left.broadcast_to((*batch, height, depth)),
        right.broadcast_to((*batch, width, depth)),
        *[matrix.broadcast_to(shape) for matrix in output.matrices],
    ]
    left, right, *results = _fold_batches(layout.merge_axes(tensors, len(batch)))
    output = output.with_matrices(results)

    most = tuning.most_lines(program.target)
    algorithm = _for_few_lines(left, right, most, work)
    if algorithm is None and (algorithm := _for_few_lines(right, left, most, work)):
        left, right, output = right, left, output.map(lambda matrix: matrix.transpose(-1, -2))
    cost = cost_of(output.out.size * depth, right, output.out)
    (algorithm or _plan_blocked)(program, left, right, output, work, cost)


def cost_of(terms: int, *moved: Tensor) -> float:
    """For `Program.run`."""
    moved_bytes = sum(tensor.size * tensor.dtype.size for tensor in moved)
    return 2 * terms / FLOPS_PER_NANOSECOND + moved_bytes / BYTES_PER_NANOSECOND


def _fold_batches(tensors: list[Tensor]) -> list[Tensor]:
    """Makes one matrix of all that share `right`, where strides allow, so that it is read once."""
    left, right, *results = tensors
    if right.strides[-3] or right.shape[-3] == 1:
        return tensors
    last = [t.view(t.shape[-3:], t.strides[-3:]) for t in (left, *results)]
    merged = layout.as_rows(*last)
    if merged[0].rank > 2:
        return tensors
    left, *results = (
        t.view((*t.shape[:-3], *rows.shape), (*t.strides[:-3], *rows.strides))
        for t, rows in zip((left, *results), merged, strict=True)
    )
    return layout.merge_axes([left, right.select(right.rank - 3, 0), *results], right.rank - 3)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.strides[-1] == 1 or tensor.shape[-1] <= 1


def _for_few_lines(few: Tensor, large: Tensor, most: int, work: DType) -> _Algorithm | None:
    if few.shape[-2] > most:
        return None
    if large.strides[-2] == 1 and large.shape[-2] > most and work is not dtypes.int32:
        return _plan_sweeps
    return _plan_dots if _is_dense(large) else None


def _plan_dots(
    program: Program, left: Tensor, right: Tensor, output: Output, work: DType, cost: float
) -> None:
    *batch, count, depth = left.shape
    batches, step = math.prod(batch), dots.span_lanes(program.target, right.dtype, work)
    room = jit.ceil_div(depth, step) * step // tiles.per_word(work)
    few = program.buffer(work, (batches, count, room))
    preparing = left.size / BYTES_PER_NANOSECOND
    program.run(_prepare, batches, left, few, cost=preparing, large=right.dtype)
    tasks, share = layout.batches(jit.ceil_div(right.shape[-2], tuning.DOT_ROWS), cost / batches)
    ahead = dots.prefetch_distance(depth * right.dtype.size)
    arguments = (few, right, output, share, tasks, ahead)
    program.run(_dots, batches * tasks, *arguments, cost=cost, flush_denormals=True)


@jit.kernel
def _prepare(batch: Value, left: Array, few: Array, *, large: DType) -> None:
    for line in jit.loop(few.shape[1]):
        dots.prepare_line(left.row(batch, 2).at(line), few.at(batch, line), left.shape[-1], large)


@jit.kernel
def _dots(
    task: Value,
    few: Array,
    right: Array,
    output: Output,
    groups: layout.Batches,
    tasks_per_batch: Value,
    ahead: Value,
) -> None:
    batch = task // tasks_per_batch
    few, right, output = few.at(batch), right.row(batch, 2), output.of_batch(batch)
    for group in groups.of(task % tasks_per_batch):
        first = group * tuning.DOT_ROWS

        def finish(line: Value, sums: Value, first: Value = first) -> None:
            output.store_lanes(line, first, right.shape[0], sums)

        dots.multiply(dots.Plain(right, first, ahead, few.dtype), few, few.shape[0], finish)


def _plan_sweeps(
    program: Program, left: Tensor, right: Tensor, output: Output, work: DType, cost: float
) -> None:
    *batch, lines, width = output.out.shape
    batches, work = math.prod(batch), tiles.sum_dtype(work)
    threads = jit.ceil_div(program.threads, batches)
    sums = program.thread_buffer(
        work, (lines, tuning.sweep_columns(program.target, work, lines, width, threads))
    )
    across = jit.ceil_div(width, sums.shape[1])
    arguments = (left, right.transpose(-1, -2), output, sums, across)
    program.run(_sweeps, batches * across, *arguments, cost=cost, flush_denormals=True)


@jit.kernel
def _sweeps(
    task: Value, few: Array, large: Array, output: Output, sums: Array, across: Value
) -> None:
    batch, column = task // across, task % across * sums.shape[1]
    columns = jit.minimum(sums.shape[1], large.shape[-1] - column)
    sweeps.multiply(few.row(batch, 2), large.row(batch, 2).shifted(0, column), columns, sums)
    output = output.of_batch(batch)
    for line in jit.loop(sums.shape[0]):
        output.store_line(line, column, columns, sums.at(line))


def _plan_blocked(
    program: Program, left: Tensor, right: Tensor, output: Output, work: DType, cost: float
) -> None:
    # The broadcast operand is read along its depth. Tokens are packed, as weights are the larger.
    broadcast_right = _is_dense(right) or (not _is_dense(left) and right.size < left.size)
    broadcast, packed = (right, left) if broadcast_right else (left, right)
    if not _is_dense(broadcast):
        broadcast = _with_dense_lines(program, broadcast)
    *batch, rows, depth = broadcast.shape
    batches, sizes = math.prod(batch), tuning.blocking(program.target, work)
    cut = tuning.partition(sizes, batches, rows, packed.shape[-2], depth, program.threads)
    program.run(
        _blocked,
        cut.tasks(batches),
        *(broadcast, packed, output, cut),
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
    output: Output,
    cut: tuning.Partition,
    *,
    work: DType,
    transposed: bool,
    in_pairs: bool,
) -> None:
    batch, row, column = cut.locate(task)
    broadcast, packed = broadcast.row(batch, 2), packed.row(batch, 2)
    output = output.of_batch(batch)
    rows = jit.minimum(cut.rows, broadcast.shape[0] - row)
    columns = jit.minimum(cut.columns, packed.shape[0] - column)
    block = blocked.Block(work, rows, columns)
    operands = (
        blocked.Plain(broadcast.shifted(row), in_pairs),
        blocked.Plain(packed.shifted(column)),
    )
    block.multiply(*operands, broadcast.shape[1], cut.depth)
    if transposed:
        block.each_column(lambda line, sums: output.store_line(column + line, row, rows, sums))
    else:
        block.each_row(lambda line, sums: output.store_line(row + line, column, columns, sums))


def _with_dense_lines(program: Program, tensor: Tensor) -> Tensor:
    """A copy of each distinct matrix."""
    *batch, lines, depth = tensor.shape
    distinct = [size if step else 1 for size, step in zip(batch, tensor.strides, strict=False)]
    source = tensor.view((*distinct, lines, depth), tensor.strides)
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
