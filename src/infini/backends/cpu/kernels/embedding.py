"""Embedding lookup, and the renormalisation of rows that exceed `max_norm`."""

import math

from infini import jit
from infini.backends.cpu.drivers import layout, mapping
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.backends.cpu.kernels.movement import copy_row
from infini.core import dtypes
from infini.core.tensor import Number, Tensor
from infini.jit import Array, Const, Value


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
def _gather(
    task: Value, ids: Array, weight: Array, out: Array, rows: layout.Batches[Value]
) -> None:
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
    kind: Const[float | None],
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
    """Returns the row's p-norm for p = `order`. `kind` is the same order as a constant if it has a
    special formula (0, 1, 2 or an infinity), and otherwise `None`."""
    if kind in (math.inf, -math.inf):
        return _extreme_size(row, largest=kind == math.inf)
    # Elements are divided by the one whose power is largest, so that no power overflows.
    unit = jit.constant(1, dtypes.float64)
    if kind not in (0, 1):
        extreme = jit.select(order > 0, _extreme_size(row, True), _extreme_size(row, False))
        unit = jit.select((extreme > 0) & (extreme < math.inf), extreme, unit)
    total = jit.Sum(dtypes.float64, registers=1)
    for span in jit.summed_spans([total], row.shape[0]):
        size = abs(row[span].to(dtypes.float64)) / unit
        if kind is None:
            size = jit.select(span.mask(), jit.exp(order * jit.log(size)), 0)
        elif kind == 0:
            size = size.differs(0).to(dtypes.float64)
        total.add(size * size if kind == 2 else size)
    if kind is None:
        return unit * jit.exp(jit.log(total.total()) / order)
    return unit * jit.sqrt(total.total()) if kind == 2 else total.total()


def _extreme_size(row: Array, largest: bool) -> Value:
    start, keep = (0, jit.maximum) if largest else (math.inf, jit.minimum)
    lanes = jit.lanes_of(dtypes.float64)
    extreme = jit.Variable(jit.constant(start, dtypes.float64, lanes))
    for span in jit.spans(row.shape[0], lanes):
        size = abs(row.load(span, fill=start).to(dtypes.float64))
        extreme.value = jit.select(size.is_nan(), size, keep(extreme.value, size))
    has_nan = jit.bits_of(extreme.value.is_nan()).differs(0)
    return jit.select(
        has_nan, math.nan, (jit.reduce_max if largest else jit.reduce_min)(extreme.value)
    )
