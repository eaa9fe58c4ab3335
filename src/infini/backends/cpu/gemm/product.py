"""Plans a product of two plain tensors, in any layout, with the algorithm that suits it."""

import math
from collections.abc import Callable

from infini import jit
from infini.backends.cpu import microkernels
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, FLOPS_PER_NANOSECOND, Program
from infini.backends.cpu.gemm import gemv_axpy, gemv_dot, large, tuning
from infini.backends.cpu.gemm.epilogue import Epilogue
from infini.backends.cpu.microkernels import Microkernel, tiles
from infini.core.dtypes import DType
from infini.core.tensor import Number, Tensor
from infini.jit import Array, Const, Value

_Algorithm = Callable[[Program, Tensor, Tensor, Epilogue[Tensor, Number], Microkernel, float], None]


def multiply(
    program: Program,
    lhs: Tensor,
    rhs: Tensor,
    epilogue: Epilogue[Tensor, Number],
    microkernel: Microkernel | None = None,
) -> None:
    """Plans the sums `lhs[..., i, :] . rhs[..., j, :]` and their epilogue. All tensors except
    `epilogue.out` are broadcast.

    The default microkernel is the quickest for float operands.
    """
    shape, k = epilogue.out.shape, lhs.shape[-1]
    *batch, m, n = shape
    if microkernel is None:
        microkernel = microkernels.select(program.target, lhs.dtype, rhs.dtype, epilogue.out.dtype)
    tensors = [
        lhs.broadcast_to((*batch, m, k)),
        rhs.broadcast_to((*batch, n, k)),
        *[matrix.broadcast_to(shape) for matrix in epilogue.matrices],
    ]
    lhs, rhs, *results = _fold_batches(layout.merge_axes(tensors, len(batch)))
    epilogue = epilogue.with_matrices(results)

    algorithm = _gemv_for(lhs, rhs, program.target, microkernel)
    if algorithm is None and (algorithm := _gemv_for(rhs, lhs, program.target, microkernel)):
        lhs, rhs, epilogue = rhs, lhs, epilogue.map(lambda matrix: matrix.transpose(-1, -2))
    cost = cost_of(epilogue.out.size * k, rhs, epilogue.out)
    (algorithm or large.plan)(program, lhs, rhs, epilogue, microkernel, cost)


def cost_of(terms: int, *moved: Tensor) -> float:
    """Estimates the product's time on one core, in nanoseconds."""
    moved_bytes = sum(tensor.size * tensor.dtype.size for tensor in moved)
    return 2 * terms / FLOPS_PER_NANOSECOND + moved_bytes / BYTES_PER_NANOSECOND


def _fold_batches(tensors: list[Tensor]) -> list[Tensor]:
    """Folds the last batch axis into the rows of `lhs` if its matrices share one `rhs` and the
    strides allow it, so that `rhs` is read once."""
    lhs, rhs, *results = tensors
    if rhs.strides[-3] or rhs.shape[-3] == 1:
        return tensors
    last = [t.view(t.shape[-3:], t.strides[-3:]) for t in (lhs, *results)]
    merged = layout.as_rows(*last)
    if merged[0].rank > 2:
        return tensors
    lhs, *results = (
        t.view((*t.shape[:-3], *rows.shape), (*t.strides[:-3], *rows.strides))
        for t, rows in zip((lhs, *results), merged, strict=True)
    )
    return layout.merge_axes([lhs, rhs.select(rhs.rank - 3, 0), *results], rhs.rank - 3)


def _gemv_for(
    lhs: Tensor, rhs: Tensor, target: jit.Target, microkernel: Microkernel
) -> _Algorithm | None:
    """Returns the algorithm for an `lhs` of a few lines, if one suits the layout of `rhs`."""
    most = tuning.largest_gemv_m(target)
    if lhs.shape[-2] > most:
        return None
    # `gemv_axpy` multiplies single elements, so it cannot take groups of them.
    if rhs.shape[-2] > most and rhs.strides[-2] == 1 and microkernel.group_dtype is None:
        return _plan_gemv_axpy
    return _plan_gemv_dot if large.has_unit_stride(rhs) else None


def _plan_gemv_dot(
    program: Program,
    lhs: Tensor,
    rhs: Tensor,
    epilogue: Epilogue[Tensor, Number],
    microkernel: Microkernel,
    cost: float,
) -> None:
    *batch, m, k = lhs.shape
    batches, step = math.prod(batch), gemv_dot.span_lanes(rhs.dtype, microkernel)
    padded_k = jit.ceil_div(k, step) * step // microkernel.per_word
    prepared = program.buffer(microkernel.word_dtype, (batches, m, padded_k))
    program.run(
        _prepare,
        batches,
        *(lhs, prepared),
        cost=lhs.size / BYTES_PER_NANOSECOND,
        rhs_dtype=rhs.dtype,
        microkernel=microkernel,
    )
    tasks, share = layout.batches(jit.ceil_div(rhs.shape[-2], tuning.DOT_ROWS), cost / batches)
    ahead = gemv_dot.rows_ahead(k * rhs.dtype.size) * rhs.strides[-2]
    if rhs.strides[-2] == k and m <= tuning.dot_mr(program.target):
        ahead = tuning.PREFETCH_BYTES // rhs.dtype.size
    groups = tiles.padded(min(share.size, share.count), microkernel.accumulator_dtype)
    sums = program.thread_buffer(microkernel.accumulator_dtype, (m, tuning.DOT_ROWS, groups))
    program.run(
        _gemv_dot,
        batches * tasks,
        *(prepared, rhs, epilogue, share, tasks, ahead, sums),
        cost=cost,
        flush_denormals=True,
        microkernel=microkernel,
    )


@jit.kernel
def _prepare(
    batch: Value,
    lhs: Array,
    prepared: Array,
    *,
    rhs_dtype: Const[DType],
    microkernel: Const[Microkernel],
) -> None:
    for line in jit.loop(prepared.shape[1]):
        source, out = lhs.row(batch, 2).at(line), prepared.at(batch, line)
        gemv_dot.prepare_line(source, out, lhs.shape[-1], rhs_dtype, microkernel)


@jit.kernel
def _gemv_dot(
    task: Value,
    lhs: Array,
    rhs: Array,
    epilogue: Epilogue[Array, Value],
    groups: layout.Batches[Value],
    tasks_per_batch: Value,
    ahead: Value,
    sums: Array,
    *,
    microkernel: Const[Microkernel],
) -> None:
    """The four rows of a group come from different quarters of `rhs`, because four sequential
    streams measured 10% more bandwidth than one."""
    batch, first = task // tasks_per_batch, task % tasks_per_batch * groups.size
    lhs, rhs, epilogue = lhs.at(batch), rhs.row(batch, 2), epilogue.of_batch(batch)
    spacing, count = groups.count, jit.minimum(groups.size, groups.count - first)
    m, n = lhs.shape[0], rhs.shape[0]
    for group in jit.loop(count):

        def keep(line: Value, totals: Value, group: Value = group) -> None:
            for row in range(tuning.DOT_ROWS):
                sums[line, row, group] = jit.lane(totals, row)

        rows = gemv_dot.Rows(rhs, first + group, spacing, ahead, m, microkernel)
        gemv_dot.multiply(rows, lhs, m, microkernel, keep)
    for line in jit.loop(m):
        for row in jit.loop(tuning.DOT_ROWS):
            column = first + row * spacing
            length = jit.maximum(jit.minimum(count, n - column), 0)
            epilogue.store_line(line, column, length, sums.at(line, row))


def _plan_gemv_axpy(
    program: Program,
    lhs: Tensor,
    rhs: Tensor,
    epilogue: Epilogue[Tensor, Number],
    microkernel: Microkernel,
    cost: float,
) -> None:
    *batch, m, n = epilogue.out.shape
    batches, compute_dtype = math.prod(batch), microkernel.accumulator_dtype
    threads = jit.ceil_div(program.threads, batches)
    columns = tuning.axpy_columns(program.target, compute_dtype, m, n, threads)
    sums, across = program.thread_buffer(compute_dtype, (2, m, columns)), jit.ceil_div(n, columns)
    arguments = (lhs, rhs.transpose(-1, -2), epilogue, sums, across)
    program.run(_gemv_axpy, batches * across, *arguments, cost=cost, flush_denormals=True)


@jit.kernel
def _gemv_axpy(
    task: Value,
    lhs: Array,
    rhs: Array,
    epilogue: Epilogue[Array, Value],
    sums: Array,
    across: Value,
) -> None:
    sums, banks = sums.at(0), sums.at(1)
    batch, column = task // across, task % across * sums.shape[1]
    columns = jit.minimum(sums.shape[1], rhs.shape[-1] - column)
    lhs, rhs = lhs.row(batch, 2), rhs.row(batch, 2).shifted(0, column)
    gemv_axpy.multiply(lhs, rhs, columns, sums, banks)
    epilogue = epilogue.of_batch(batch)
    for line in jit.loop(sums.shape[0]):
        epilogue.store_line(line, column, columns, sums.at(line))
