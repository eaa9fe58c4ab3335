"""`fused_moe` in four steps: a sort of the routes by expert, the gate and up projections with the
activation, the down projection, and a weighted sum over each token's experts.

Decoding reads each chosen expert once, and is bound by bandwidth.
"""

from collections.abc import Callable
from typing import Any

from infini import jit
from infini.backends.cpu.drivers import layout, mapping
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.backends.cpu.gemm import grouped, panels
from infini.backends.cpu.gemm.packed_tuning import MOST_CHANNELS
from infini.backends.cpu.kernels.linear_epilogue import ACTIVATIONS
from infini.backends.cpu.kernels.packed import with_dense_data
from infini.backends.cpu.microkernels import PackedMicrokernel
from infini.contracts.fused_moe import sizes_of
from infini.core.dtypes import DType, bfloat16, float32
from infini.core.tensor import Tensor, constant
from infini.formats.layout import RECORD
from infini.formats.packed import PackedWeight
from infini.jit import Array, Const, Span, Value

_MOST_SCRATCH_BYTES = 48 << 20
"""The limit on the intermediate results of all routes. Larger batches are processed in chunks,
because the runtime would map a much larger buffer again in every call."""
_ROWS_AHEAD = 8


@implements("fused_moe", in_place=("hidden_states",))
def fused_moe(
    program: Program,
    hidden_states: Tensor,
    w1: Tensor | tuple[Any, ...],
    w2: Tensor | tuple[Any, ...],
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str,
    out: Tensor,
) -> None:
    (experts, hidden, intermediate), (tokens, top_k) = sizes_of(w1, w2), topk_ids.shape
    if not experts * intermediate * top_k:
        mapping.map_elements(program, mapping.identity, out, constant(0))
        return
    weights = [w if isinstance(w, Tensor) else with_dense_data(program, w) for w in (w1, w2)]
    most = max(_MOST_SCRATCH_BYTES // (top_k * float32.size * (hidden + intermediate)), 1)
    chunk = jit.ceil_div(tokens, jit.ceil_div(tokens, most))
    for start in range(0, tokens, chunk):
        tensors = hidden_states, topk_weights, topk_ids, out
        input, factors, ids, results = (
            x.narrow(0, start, min(chunk, tokens - start)) for x in tensors
        )
        with program.reusing_buffers():
            sums, places = _experts(program, input, weights, experts, ids, activation)
            cost = sums.size * float32.size / BYTES_PER_NANOSECOND
            tasks, pieces = layout.batches(sums.shape[0] * ids.shape[0], cost)
            program.run(_sum, tasks, sums, places, factors, ids, results, pieces, cost=cost)


def _order_of(weight: grouped.Experts) -> Any:
    return weight.order if isinstance(weight, PackedWeight) else None


def _experts(
    program: Program,
    input: Tensor,
    weights: list[grouped.Experts],
    experts: int,
    ids: Tensor,
    activation: str,
) -> tuple[Tensor, Tensor]:
    """Returns the routes' sums and each route's place in them. The sums have the shape
    `[block of channels, place, channel]`, so that each task writes contiguous memory."""
    w1, w2 = weights
    dtype = bfloat16 if input.dtype is grouped.layout_of(w2).floats is bfloat16 else float32
    up = grouped.shape_of(program, w1, experts, 2, input.dtype, ids)
    down = grouped.shape_of(program, w2, experts, 1, dtype, ids)
    job_size = min(x.method.job_size(program.target, x.records) for x in (up, down))
    schedule = grouped.schedule(program, ids, experts, job_size)
    tokens = panels.packed_tokens(program, up.method.few, input, up.records, order=_order_of(w1))

    # If `w2` reorders its columns, a record has inputs from many tasks and needs a separate step.
    reader = None if _order_of(w2) else down.method.few
    sizes = (down.records, 1, reader.token_record_words) if reader else (down.records * RECORD,)
    gated = program.buffer(float32, (ids.size, *sizes))
    program.run(
        _gate_and_up,
        *grouped.product(program, up, schedule.jobs, job_size, tokens, schedule.tokens),
        gated,
        cost=up.cost,
        flush_denormals=True,
        method=up.method,
        activation=ACTIVATIONS[activation],
        dtype=dtype,
        reader=reader,
    )
    if not reader:
        gated = gated.narrow(1, 0, up.channels)
        gated = panels.packed_tokens(
            program, down.method.few, gated, down.records, 1, _order_of(w2)
        )

    sums = program.buffer(
        float32, (jit.ceil_div(down.channels, MOST_CHANNELS), ids.size, MOST_CHANNELS)
    )
    tasks, product = grouped.product(program, down, schedule.jobs, job_size, gated)
    program.run(
        _down, tasks, product, sums, cost=down.cost, flush_denormals=True, method=down.method
    )
    return sums, schedule.places


@jit.kernel
def _gate_and_up(
    task: Value,
    product: grouped.Product[Array, Value],
    out: Array,
    *,
    method: Const[grouped.Method],
    activation: Const[Callable[[Value], Value]],
    dtype: Const[DType],
    reader: Const[PackedMicrokernel | None],
) -> None:
    """Writes the gated activations as token records for `reader`, or as plain rows without one."""
    for place, count, first, channels, (gate, up) in product.blocks(task, method):
        for line in jit.loop(count):
            row = out.at(place + line)
            for start in jit.loop(0, channels, RECORD):
                span = Span(start, RECORD)
                values = jit.rounded(activation(gate[line, span]) * up[line, span], dtype)
                values = jit.select(Span(start, RECORD, channels - start).mask(), values, 0)
                if reader:
                    reader.prepare(values, row.at((first + start) // RECORD, 0))
                else:
                    row[span.moved(first)] = values
        if reader and reader.layout.records > 1:  # Float codes are padded to a whole block.
            with jit.when((first + channels).equals(product.channels)):
                for line in jit.loop(count):
                    for number in jit.loop(jit.ceil_div(product.channels, RECORD), out.shape[1]):
                        zeros = jit.constant(0, float32, RECORD)
                        reader.prepare(zeros, out.at(place + line, number, 0))


@jit.kernel
def _down(
    task: Value,
    product: grouped.Product[Array, Value],
    out: Array,
    *,
    method: Const[grouped.Method],
) -> None:
    lanes = jit.lanes_of(float32)
    for place, count, first, channels, (sums,) in product.blocks(task, method):
        rows = out.at(first // MOST_CHANNELS).shifted(place, first % MOST_CHANNELS)
        for line in jit.loop(count):
            for start in jit.loop(0, channels, lanes):
                rows.prefetch(line + _ROWS_AHEAD, start, level=2)
                rows[line, Span(start, lanes)] = sums[line, Span(start, lanes)]


@jit.kernel
def _sum(
    task: Value,
    sums: Array,
    places: Array,
    factors: Array,
    ids: Array,
    out: Array,
    pieces: layout.Batches[Value],
) -> None:
    lanes, (tokens, top_k) = jit.lanes_of(float32), ids.shape
    spans = [Span(start, lanes) for start in range(0, MOST_CHANNELS, lanes)]
    line = jit.scratch(float32, MOST_CHANNELS)
    for piece in pieces.of(task):
        block, token = piece // tokens, piece % tokens
        totals = [jit.Variable(jit.constant(0, float32, lanes)) for _ in spans]
        for choice in jit.loop(top_k):
            upcoming = sums.at(block, places[jit.minimum(token + 2, tokens - 1), choice])
            upcoming.prefetch_span(Span(0, MOST_CHANNELS))
            with jit.when(ids[token, choice] >= 0):
                row, factor = sums.at(block, places[token, choice]), factors[token, choice]
                for total, span in zip(totals, spans, strict=True):
                    total.value = jit.fma(row[span], factor.to(float32), total.value)
        for total, span in zip(totals, spans, strict=True):
            line[span] = total.value
        first = block * MOST_CHANNELS
        for span in jit.spans(jit.minimum(out.shape[1] - first, MOST_CHANNELS), lanes):
            out[token, span.moved(first)] = line[Span(span.start, lanes)]
