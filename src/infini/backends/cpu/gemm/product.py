"""Plans a product of two plain tensors, in any layout, with the algorithm that suits it."""

import math
from collections.abc import Callable

from infini import jit
from infini.backends.cpu import layout
from infini.backends.cpu.gemm import gemv_axpy, gemv_dot, large, tiles, tuning
from infini.backends.cpu.gemm.epilogue import Epilogue
from infini.backends.cpu.program import BYTES_PER_NANOSECOND, FLOPS_PER_NANOSECOND, Program
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.tensor import Tensor
from infini.jit import Array, Value

_Algorithm = Callable[[Program, Tensor, Tensor, Epilogue, DType, float], None]


def multiply(
    program: Program, left: Tensor, right: Tensor, output: Epilogue, work: DType | None = None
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

    algorithm = _for_few_lines(left, right, program.target, work)
    if algorithm is None and (algorithm := _for_few_lines(right, left, program.target, work)):
        left, right, output = right, left, output.map(lambda matrix: matrix.transpose(-1, -2))
    cost = cost_of(output.out.size * depth, right, output.out)
    (algorithm or large.plan)(program, left, right, output, work, cost)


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


def _for_few_lines(few: Tensor, many: Tensor, target: jit.Target, work: DType) -> _Algorithm | None:
    most = tuning.most_lines(target)
    if few.shape[-2] > most:
        return None
    if many.shape[-2] > most and many.strides[-2] == 1 and work is not dtypes.int32:
        return _plan_sweeps
    return _plan_dots if large.is_dense(many) else None


def _plan_dots(
    program: Program, left: Tensor, right: Tensor, output: Epilogue, work: DType, cost: float
) -> None:
    *batch, count, depth = left.shape
    batches, step = math.prod(batch), gemv_dot.span_lanes(program.target, right.dtype, work)
    room = jit.ceil_div(depth, step) * step // tiles.per_word(work)
    few = program.buffer(work, (batches, count, room))
    preparing = left.size / BYTES_PER_NANOSECOND
    program.run(_prepare, batches, left, few, cost=preparing, large=right.dtype)
    tasks, share = layout.batches(jit.ceil_div(right.shape[-2], tuning.DOT_ROWS), cost / batches)
    ahead = gemv_dot.rows_ahead(depth * right.dtype.size) * right.strides[-2]
    if right.strides[-2] == depth and count <= tuning.dot_lines(program.target):
        ahead = tuning.PREFETCH_BYTES // right.dtype.size
    room = tiles.padded(min(int(share.size), int(share.count)), work)
    sums = program.thread_buffer(tiles.sum_dtype(work), (count, tuning.DOT_ROWS, room))
    arguments = (few, right, output, share, tasks, ahead, sums)
    program.run(_dots, batches * tasks, *arguments, cost=cost, flush_denormals=True)


@jit.kernel
def _prepare(batch: Value, left: Array, few: Array, *, large: DType) -> None:
    for line in jit.loop(few.shape[1]):
        gemv_dot.prepare_line(
            left.row(batch, 2).at(line), few.at(batch, line), left.shape[-1], large
        )


@jit.kernel
def _dots(
    task: Value,
    few: Array,
    right: Array,
    output: Epilogue,
    groups: layout.Batches,
    tasks_per_batch: Value,
    ahead: Value,
    sums: Array,
) -> None:
    """A group has a row from each quarter of `right`. Memory is a tenth quicker in four long runs
    than in one."""
    batch, first = task // tasks_per_batch, task % tasks_per_batch * groups.size
    few, right, output = few.at(batch), right.row(batch, 2), output.of_batch(batch)
    spacing, count = jit.index(groups.count), jit.minimum(groups.size, groups.count - first)
    for group in jit.loop(count):

        def keep(line: Value, totals: Value, group: Value = group) -> None:
            for row in range(tuning.DOT_ROWS):
                sums[line, row, group] = jit.lane(totals, row)

        gemv_dot.multiply(
            gemv_dot.Plain(right, first + group, spacing, ahead, few), few, few.shape[0], keep
        )
    for line in jit.loop(few.shape[0]):
        for row in jit.loop(tuning.DOT_ROWS):
            column = first + row * spacing
            length = jit.maximum(jit.minimum(count, right.shape[0] - column), 0)
            output.store_line(line, column, length, sums.at(line, row))


def _plan_sweeps(
    program: Program, left: Tensor, right: Tensor, output: Epilogue, work: DType, cost: float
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
    task: Value, few: Array, large: Array, output: Epilogue, sums: Array, across: Value
) -> None:
    batch, column = task // across, task % across * sums.shape[1]
    columns = jit.minimum(sums.shape[1], large.shape[-1] - column)
    gemv_axpy.multiply(few.row(batch, 2), large.row(batch, 2).shifted(0, column), columns, sums)
    output = output.of_batch(batch)
    for line in jit.loop(sums.shape[0]):
        output.store_line(line, column, columns, sums.at(line))
