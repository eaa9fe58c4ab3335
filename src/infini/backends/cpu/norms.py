"""RMS norms. Memory is read once: the second pass finds the row in the cache."""

from infini import jit
from infini.backends.cpu import layout
from infini.backends.cpu.mapping import all_bfloat16
from infini.backends.cpu.planners import implements
from infini.backends.cpu.program import BYTES_PER_NANOSECOND, Program
from infini.core import dtypes
from infini.core.tensor import Number, Tensor
from infini.jit import Array, Value


@implements("rms_norm", in_place=["input"])
def rms_norm(program: Program, input: Tensor, weight: Tensor, eps: Number, out: Tensor) -> None:
    _plan_rms_norm(program, weight, eps, input, out)


@implements("fused_add_rms_norm")
def fused_add_rms_norm(
    program: Program, input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: Number
) -> None:
    _plan_rms_norm(program, weight, epsilon, input, input, residual, residual)


def _plan_rms_norm(program: Program, weight: Tensor | None, eps: Number, *tensors: Tensor) -> None:
    """`tensors` are the input and the output, and optionally the residual and its output."""
    input, out, *residuals = layout.as_rows(*tensors)
    cost = len(tensors) * out.size * max(out.dtype.size, 4) / BYTES_PER_NANOSECOND
    tasks, rows = layout.batches(out.size // out.shape[-1], cost)
    streaming = 0 if residuals else layout.should_stream(out)
    program.run(
        _rms_norm, tasks, input, out, tuple(residuals), weight, eps, rows, streaming, cost=cost
    )


@jit.kernel
def _rms_norm(
    task: Value,
    input: Array,
    out: Array,
    residuals: tuple[Array, ...],
    weight: Array | None,
    eps: Value,
    rows: layout.Batches,
    streaming: Value,
) -> None:
    work = dtypes.working_float(input.dtype)
    lanes, width = jit.lanes_of(work), input.shape[-1]
    is_dense = all(array.is_dense for array in (input, out, *residuals))
    for row in rows.of(task):
        source = input.row(row)
        residual_rows = [residual.row(row) for residual in residuals]
        squares = jit.Sum(work)
        for span in jit.spans(width, lanes, 4 if is_dense else 1, all_bfloat16(input, *residuals)):
            x = source[span]
            if residuals:
                residual_rows[1][span] = x + residual_rows[0][span]
                x = residual_rows[1][span]
            squares.add_product(x, x)
        scale = 1 / jit.sqrt(squares.total() / jit.index(width).to(work) + eps.to(work))

        source, results = residual_rows[1] if residuals else source, out.row(row)
        for span in jit.spans(
            width, lanes, 2 if is_dense else 1, all_bfloat16(source, weight, out)
        ):
            y = source[span] * scale
            results.store(span, y if weight is None else y * weight[span].to(work), streaming > 0)
