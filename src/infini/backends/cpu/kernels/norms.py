"""Norms over the last axis. Memory is read once: later passes find the row in the cache."""

import math
from collections.abc import Sequence

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.mapping import all_bfloat16, rounds_quickly
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.core import dtypes
from infini.core.tensor import Number, Overlap, Tensor
from infini.jit import Array, Value

# The most passes that `_moments` makes over a row. The third is needed when the values differ by
# only a few units in the last place.
_MOST_PASSES = 3


@implements("rms_norm", in_place=["input"])
def rms_norm(
    program: Program, input: Tensor, weight: Tensor | None, eps: Number, out: Tensor
) -> None:
    _run_on_rows(program, _rms_norm, (input, out), weight, eps)


@implements("fused_add_rms_norm")
def fused_add_rms_norm(
    program: Program, input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: Number
) -> None:
    _run_on_rows(program, _rms_norm, (input, input, residual, residual), weight, epsilon)


@implements("add_rms_norm", in_place=["input", "residual"])
def add_rms_norm(
    program: Program,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: Number,
    out: Tensor,
    residual_out: Tensor,
) -> None:
    _run_on_rows(program, _rms_norm, (input, out, residual, residual_out), weight, eps)


@implements("layer_norm", in_place=["input"])
def layer_norm(
    program: Program,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Number,
    out: Tensor,
) -> None:
    _run_on_rows(program, _layer_norm, (input, out), weight, bias, eps)


def _run_on_rows(
    program: Program, kernel: jit.Kernel, tensors: Sequence[Tensor], *others: object
) -> None:
    """Adds a step that runs `kernel` on each row. `tensors` starts with the input and the
    output."""
    input, out = tensors[:2]
    cost = len(tensors) * out.size * max(out.dtype.size, 4) / BYTES_PER_NANOSECOND
    tasks, rows = layout.batches(out.size // out.shape[-1], cost)
    is_in_place = out is input or input.argument.overlap > Overlap.NONE
    streaming = 0 if is_in_place else layout.should_stream(out)
    arguments = tuple(layout.as_rows(*tensors)), *others, rows, streaming
    program.run(kernel, tasks, *arguments, cost=cost, flush_denormals=rounds_quickly(out))


@jit.kernel
def _rms_norm(
    task: Value,
    tensors: Sequence[Array],
    weight: Array | None,
    eps: Value,
    rows: layout.Batches[Value],
    streaming: Value,
) -> None:
    # `residuals` is empty, or holds the residual and the output for `input + residual`.
    input, out, *residuals = tensors
    compute_dtype = dtypes.working_float(input.dtype)
    lanes, width = jit.lanes_of(compute_dtype), input.shape[-1]
    has_unit_stride = all(array.has_unit_stride for array in tensors)
    for row in rows.of(task):
        source = input.row(row)
        residual_rows = [residual.row(row) for residual in residuals]
        squares = jit.Sum(compute_dtype)
        for span in jit.summed_spans(
            [squares], width, 4 if has_unit_stride else 1, all_bfloat16(input, *residuals)
        ):
            x = source[span]
            if residuals:
                residual_rows[1][span] = x + residual_rows[0][span]
                x = residual_rows[1][span]
            squares.add_product(x, x)
        scale = 1 / jit.sqrt(
            squares.total() / jit.index(width).to(compute_dtype) + eps.to(compute_dtype)
        )

        source, results = residual_rows[1] if residuals else source, out.row(row)
        for span in jit.spans(
            width, lanes, 2 if has_unit_stride else 1, all_bfloat16(source, weight, out)
        ):
            y = source[span] * scale
            results.store(
                span, y if weight is None else y * weight[span].to(compute_dtype), streaming > 0
            )


@jit.kernel
def _layer_norm(
    task: Value,
    tensors: Sequence[Array],
    weight: Array | None,
    bias: Array | None,
    eps: Value,
    rows: layout.Batches[Value],
    streaming: Value,
) -> None:
    input, out = tensors
    compute_dtype = dtypes.working_float(input.dtype)
    unroll, paired = (
        2 if input.has_unit_stride and out.has_unit_stride else 1,
        all_bfloat16(*tensors, weight, bias),
    )
    for row in rows.of(task):
        source, results = input.row(row), out.row(row)
        centre, mean, variance = _moments(source)
        scale = 1 / jit.sqrt(variance + eps.to(compute_dtype))
        for span in jit.spans(source.shape[0], jit.lanes_of(compute_dtype), unroll, paired):
            y = (source[span] - centre - mean) * scale
            gain = 1 if weight is None else weight[span].to(compute_dtype)
            y = y * gain if bias is None else jit.fma(y, gain, bias[span].to(compute_dtype))
            results.store(span, y, streaming > 0)


def _moments(row: Array) -> tuple[Value, Value, Value]:
    """Returns a centre, and the mean and variance of the row's differences from that centre.

    `E[x^2] - E[x]^2` takes one pass, and is accurate if the mean is small compared with the
    standard deviation. Otherwise the centre moves to the mean and the pass is repeated.
    """
    compute_dtype, width = dtypes.working_float(row.dtype), row.shape[0]
    centre, mean, variance = (jit.Variable(jit.constant(0, compute_dtype)) for _ in range(3))
    passes_left = jit.Variable(_MOST_PASSES)
    for _ in jit.loop_while(lambda: passes_left.value > 0):
        centre.value += mean.value
        distances, squares = jit.Sum(compute_dtype), jit.Sum(compute_dtype)
        for span in jit.summed_spans(
            [distances, squares], width, 4 if row.has_unit_stride else 1, all_bfloat16(row)
        ):
            distance = jit.select(span.mask(), row[span] - centre.value, 0)
            distances.add(distance)
            squares.add_product(distance, distance)
        count = jit.index(width).to(compute_dtype)
        mean.value = distances.total() / count
        variance.value = jit.maximum(squares.total() / count - mean.value * mean.value, 0)
        is_accurate = (mean.value * mean.value <= 4 * variance.value) & (variance.value < math.inf)
        passes_left.value = jit.select(is_accurate, 0, passes_left.value - 1)
    return centre.value, mean.value, variance.value
