"""Summing the experts' results for each token."""

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.mapping import all_bfloat16
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.backends.cpu.kernels.moe_layout import expert_of
from infini.core import dtypes
from infini.core.tensor import Tensor
from infini.jit import Array, Value, Variable

_SUMMED_COLUMNS = 2048
_STRETCH = 32
"""The most terms that are added in sequence. More could miss the float32 tolerance of 1e-6."""


@implements("moe_sum")
def moe_sum(
    program: Program,
    input: Tensor,
    topk_ids: Tensor | None,
    expert_map: Tensor | None,
    output: Tensor,
) -> None:
    tokens, k, width = input.shape
    chunks = jit.ceil_div(width, _SUMMED_COLUMNS)
    cost = (input.size + output.size) * input.dtype.size / BYTES_PER_NANOSECOND
    tasks, pieces = layout.batches(tokens * chunks, cost)
    routes = topk_ids and (topk_ids, expert_map, program.thread_buffer(dtypes.int64, (k,)))
    streaming = layout.should_stream(output)
    program.run(_sum, tasks, input, routes, output, pieces, chunks, streaming, cost=cost)


@jit.kernel
def _sum(
    task: Value,
    input: Array,
    routes: tuple[Array, Array | None, Array] | None,
    out: Array,
    pieces: layout.Batches[Value],
    chunks: Value,
    streaming: Value,
) -> None:
    compute_dtype = dtypes.working_float(input.dtype)
    unroll = 4 if input.has_unit_stride and out.has_unit_stride else 1
    for piece in pieces.of(task):
        token, first = piece // chunks, piece % chunks * _SUMMED_COLUMNS
        terms, results = input.at(token).shifted(0, first), out.at(token).shifted(first)
        count = input.shape[1] if routes is None else _list_terms(token, *routes)
        width = jit.minimum(out.shape[1] - first, _SUMMED_COLUMNS)
        for span in jit.spans(width, jit.lanes_of(compute_dtype), unroll, all_bfloat16(input, out)):
            total = Variable(jit.constant(0, compute_dtype, span.lanes))
            for stretch in jit.summing([total], count, _STRETCH):
                for number in jit.loop(stretch.start, stretch.stop):
                    total.value += terms[number if routes is None else routes[2][number], span]
            results.store(span, total.value, streaming > 0)


def _list_terms(token: Value, ids: Array, expert_map: Array | None, choices: Array) -> Value:
    """Lists the token's choices that are not skipped, and returns their number."""
    count = Variable(0)
    for choice in jit.loop(ids.shape[1]):
        choices[count.value] = choice
        count.value += jit.index(expert_of(ids.load_once(token, choice), expert_map) >= 0)
    return count.value
