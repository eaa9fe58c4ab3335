"""Copying, converting and gathering."""

import math

from infini import jit
from infini.backends.cpu import layout, mapping
from infini.backends.cpu.planners import implements
from infini.backends.cpu.program import BYTES_PER_NANOSECOND, Program
from infini.core import dtypes
from infini.core.tensor import Number, Tensor, dense_strides
from infini.jit import Array, Value


@implements("copy", in_place=["src"])
def copy(program: Program, src: Tensor, out: Tensor) -> None:
    mapping.copy(program, src, out)


@implements("cast", in_place=["input"])
def cast(program: Program, input: Tensor, out: Tensor) -> None:
    if input.shape != out.shape:
        if input.strides != dense_strides(input.shape):
            input = mapping.staged(program, input)
        input = input.view(out.shape, dense_strides(out.shape))
    mapping.copy(program, input, out)


def copy_row(source: Array, out: Array, width: jit.Index) -> None:
    """In a kernel, copies between two arrays of one axis."""
    lanes = min(jit.lanes_of(mapping.register_type(array.dtype)) for array in (source, out))
    for span in jit.spans(width, lanes):
        out[span] = source[span]


@implements("embedding")
def embedding(
    program: Program,
    input: Tensor,
    weight: Tensor,
    max_norm: Number | None,
    norm_type: Number,
    out: Tensor,
) -> None:
    ids, out = layout.as_rows(input.unsqueeze(-1), out)
    if max_norm is not None:
        seen = program.thread_buffer(dtypes.uint8, weight.shape[:1])
        order = norm_type.pinned()
        program.run(
            _renormalise,
            1,
            *(ids, ids.size, weight, seen, max_norm, float(order)),
            cost=out.size,
            kind=order if order in (0, 1, 2, math.inf, -math.inf) else None,
        )
    cost = 2 * out.size * out.dtype.size / BYTES_PER_NANOSECOND
    tasks, rows = layout.batches(ids.size, cost)
    program.run(_gather, tasks, ids, mapping.as_bits(weight), mapping.as_bits(out), rows, cost=cost)


@jit.kernel
def _gather(task: Value, ids: Array, weight: Array, out: Array, rows: layout.Batches) -> None:
    for row in rows.of(task):
        copy_row(weight.at(ids.row(row)[0]), out.row(row), out.shape[-1])


@jit.kernel
def _renormalise(
    task: Value,
    ids: Array,
    count: Value,
    weight: Array,
    seen: Array,
    max_norm: Value,
    order: Value,
    *,
    kind: float | None,
) -> None:
    for number in jit.loop(count):
        seen[ids.row(number)[0]] = 0
    for number in jit.loop(count):
        token = ids.row(number)[0]
        with jit.when(seen[token].equals(0)):
            seen[token] = 1
            row = weight.at(token)
            norm = _norm(row, order, kind)
            with jit.when(norm > max_norm):
                for span in jit.spans(row.shape[0], jit.lanes_of(dtypes.float64)):
                    row[span] = row[span].to(dtypes.float64) * (max_norm / (norm + 1e-7))


def _norm(row: Array, order: Value, kind: float | None) -> Value:
    """`kind` is the order, where it has a formula of its own."""
    lanes, start = jit.lanes_of(dtypes.float64), math.inf if kind == -math.inf else 0
    total = jit.Variable(jit.constant(start, dtypes.float64, lanes))
    for span in jit.spans(row.shape[0], lanes):
        size = abs(row[span].to(dtypes.float64))
        if kind in (math.inf, -math.inf):
            new = (jit.maximum if kind == math.inf else jit.minimum)(total.value, size)
        elif kind == 0:
            new = total.value + size.differs(0).to(dtypes.float64)
        else:
            power = (
                jit.exp(order * jit.log(size))
                if kind is None
                else size * (size if kind == 2 else 1)
            )
            new = total.value + power
        total.value = jit.select(span.mask(), new, total.value)
    if kind in (math.inf, -math.inf):
        return (jit.reduce_max if kind == math.inf else jit.reduce_min)(total.value)
    summed = jit.reduce_sum(total.value)
    return (
        jit.exp(jit.log(summed) / order)
        if kind is None
        else jit.sqrt(summed)
        if kind == 2
        else summed
    )
