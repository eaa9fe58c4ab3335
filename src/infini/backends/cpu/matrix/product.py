"""Plans a product of two plain tensors, in any layout, with the algorithm that suits it."""

import math
from typing import Any, NamedTuple

from infini import jit
from infini.backends.cpu import layout, mapping
from infini.backends.cpu.matrix import blocked, dots
from infini.backends.cpu.program import BYTES_PER_NANOSECOND, FLOPS_PER_NANOSECOND, Program
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.tensor import Number, Tensor
from infini.jit import Array, Index, Span, Value

_PREFETCH_BYTES = 4096


class Output(NamedTuple):
    """`out = alpha * sums + beta * addend`. Tensors when planned, and arrays when traced."""

    out: Any
    addend: Any = None
    alpha: Any = None
    beta: Any = None

    def of_batch(self, batch: Value) -> "Output":
        return self._replace(
            out=self.out.row(batch, 2), addend=self.addend and self.addend.row(batch, 2)
        )

    def store(self, row: Index, span: Span, sums: Value) -> None:
        work = sums.dtype
        if self.alpha is not None:
            sums = sums * self.alpha.to(work)
        if self.addend is not None:
            addend = self.addend[row, span].to(work)
            sums = sums + addend if self.beta is None else jit.fma(addend, self.beta.to(work), sums)
        self.out[row, span] = sums


def multiply(
    program: Program,
    left: Tensor,
    right: Tensor,
    out: Tensor,
    addend: Tensor | None = None,
    alpha: Number | None = None,
    beta: Number | None = None,
) -> None:
    """`out[..., i, j] = alpha * left[..., i, :] . right[..., j, :] + beta * addend[..., i, j]`.

    All but `out` broadcast.
    """
    *batch, height, width = out.shape
    depth, work = left.shape[-1], dtypes.working_float(left.dtype, right.dtype, out.dtype)
    tensors = [
        left.broadcast_to((*batch, height, depth)),
        right.broadcast_to((*batch, width, depth)),
    ]
    tensors += [tensor.broadcast_to(out.shape) for tensor in (out, addend) if tensor]
    left, right, *results = layout.merge_axes(tensors, len(batch))

    few = dots.most_lines(program.target)
    if (height > few or not _is_dense(right)) and width <= few and _is_dense(left):
        left, right, results = right, left, [tensor.transpose(-1, -2) for tensor in results]
    output = Output(*results)._replace(alpha=alpha, beta=beta)
    flops = 2 * out.size * depth
    cost = flops / FLOPS_PER_NANOSECOND + right.size * right.dtype.size / BYTES_PER_NANOSECOND
    use_dots = left.shape[-2] <= few and _is_dense(right)
    (_plan_dots if use_dots else _plan_blocked)(program, left, right, output, work, cost)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.strides[-1] == 1 or tensor.shape[-1] <= 1


def _plan_dots(
    program: Program, left: Tensor, right: Tensor, output: Output, work: DType, cost: float
) -> None:
    *batch, count, depth = left.shape
    batches, step = math.prod(batch), dots.span_lanes(program.target, right.dtype, work)
    few = program.buffer(work, (batches, count, jit.ceil_div(depth, step) * step))
    preparing = left.size / BYTES_PER_NANOSECOND
    program.run(_prepare, batches, left, few, cost=preparing, large=right.dtype)
    groups = jit.ceil_div(right.shape[-2], dots.ROWS)
    tasks, share = layout.batches(groups, cost / batches)
    ahead = dots.ROWS * jit.ceil_div(_PREFETCH_BYTES, dots.ROWS * max(depth, 1) * right.dtype.size)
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
    count, depth = right.shape
    for group in groups.of(task % tasks_per_batch):
        first = group * dots.ROWS
        rows = [right.at(jit.minimum(first + n, count - 1)) for n in range(dots.ROWS)]
        upcoming = [row.restrided(right.shape, right.strides).at(ahead) for row in rows]

        def finish(line: Value, sums: Value, first: Value = first) -> None:
            with jit.when(first + dots.ROWS <= count):
                output.store(line, Span(first, dots.ROWS), sums)
            with jit.otherwise():
                for column in jit.loop(first, count):
                    output.store(line, Span(column, 1), jit.lane(sums, column - first))

        dots.multiply(rows, few, jit.index(few.shape[0]), depth, upcoming, finish)


def _plan_blocked(
    program: Program, left: Tensor, right: Tensor, output: Output, work: DType, cost: float
) -> None:
    # The broadcast operand is read along its depth. Tokens are packed, as weights are the larger.
    broadcast_right = _is_dense(right)
    broadcast, packed = (right, left) if broadcast_right else (left, right)
    if not _is_dense(broadcast):
        broadcast = mapping.staged(program, broadcast)
    *batch, rows, depth = broadcast.shape
    batches, columns = math.prod(batch), packed.shape[-2]
    sizes = blocked.blocking(program.target, work)
    cut = blocked.partition(sizes, rows, columns, depth, jit.ceil_div(program.threads, batches))
    down, across = jit.ceil_div(rows, int(cut.rows)), jit.ceil_div(columns, int(cut.columns))
    program.run(
        _blocked,
        batches * down * across,
        *(broadcast, packed, output, cut, down, across),
        cost=cost,
        flush_denormals=True,
        work=work,
        transposed=broadcast_right,
    )


@jit.kernel
def _blocked(
    task: Value,
    broadcast: Array,
    packed: Array,
    output: Output,
    cut: blocked.Partition,
    down: Value,
    across: Value,
    *,
    work: DType,
    transposed: bool,
) -> None:
    batch = task // (down * across)
    broadcast, packed, output = (
        broadcast.row(batch, 2),
        packed.row(batch, 2),
        output.of_batch(batch),
    )
    row, column = task // across % down * cut.rows, task % across * cut.columns
    rows = jit.minimum(cut.rows, broadcast.shape[0] - row)
    columns = jit.minimum(cut.columns, packed.shape[0] - column)
    block = blocked.Block(work, rows, columns)
    operands = blocked.Plain(broadcast.shifted(row)), blocked.Plain(packed.shifted(column))
    block.multiply(*operands, broadcast.shape[1], cut.depth)
    top, left, count = (column, row, rows) if transposed else (row, column, columns)

    def finish(line: Value, sums: Array) -> None:
        for span in jit.spans(count, jit.lanes_of(work)):
            output.store(top + line, span.moved(left), sums[Span(span.start, span.lanes)])

    (block.each_column if transposed else block.each_row)(finish)
