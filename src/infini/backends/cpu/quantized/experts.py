"""Tokens by the quantised weights of the experts that they are routed to.

How many routes a job has is known only at run time, so both algorithms are offered every job, and
each leaves those that suit the other.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from infini import jit
from infini.backends.cpu import layout, mapping, microkernels
from infini.backends.cpu.gemm import blocked, gemv_dot, tuning
from infini.backends.cpu.gemm.epilogue import Epilogue
from infini.backends.cpu.gemm.product import cost_of
from infini.backends.cpu.microkernels import Microkernel
from infini.backends.cpu.planners import implements
from infini.backends.cpu.program import Program
from infini.backends.cpu.quantized import routing, weights
from infini.contracts.quantised import Routing
from infini.core.dtypes import DType
from infini.core.tensor import Tensor
from infini.jit import Array, Value


class _Call(NamedTuple):
    """It holds tensors when planned, and arrays when traced."""

    input: Any
    bytes: Any
    scales: Any
    zeros: Any
    route_weights: Any
    out: Any
    schedule: routing.Schedule

    def weights_of(self, expert: Value, bits: int) -> weights.Weights:
        zeros = self.zeros and self.zeros.at(expert)
        return weights.Weights(self.bytes.at(expert), self.scales.at(expert), zeros, bits)

    def token_of(self, route: Value) -> Array:
        token: Array = self.input.at(route // self.out.shape[1])
        return token

    def epilogue_of(self, route: Value) -> tuple[Epilogue, Value]:
        """Returns the epilogue of the route's token, and the route's row in it."""
        token, choice = route // self.out.shape[1], route % self.out.shape[1]
        factor = self.route_weights and self.route_weights[token, choice]
        return Epilogue(self.out.at(token), alpha=factor), choice


@implements("moe_wna16_gemm")
def moe_wna16_gemm(
    program: Program,
    input: Tensor,
    b_qweight: Tensor,
    b_scales: Tensor,
    b_qzeros: Tensor | None,
    topk_weights: Tensor | None,
    bit: int,
    output: Tensor,
    rules: Sequence[Routing],
) -> None:
    (tokens, k), few = input.shape, tuning.most_lines(program.target)
    microkernel = microkernels.select(program.target, input.dtype, input.dtype, output.dtype)
    sizes = tuning.blocking(program.target, microkernel)
    schedule = routing.schedule(program, rules[0], sizes.nc if tokens > few else few)
    if b_qweight.strides[-1] != 1:
        b_qweight = mapping.staged(program, b_qweight)
    call = _Call(input, b_qweight, b_scales, b_qzeros, topk_weights, output, schedule)

    routes, clearing = rules[0].routes, rules[0].routes * 2
    tasks, share = layout.batches(routes, clearing)
    program.run(_clear_unreached, tasks, output, schedule.is_reached, share, cost=clearing)
    # Only an estimate, as the routing is not known yet.
    busy_jobs = max(min(routes, b_qweight.shape[0]), jit.ceil_div(routes, sizes.nc))
    cost = cost_of(output.size * k, output) + busy_jobs * cost_of(0, b_qweight.select(0, 0))
    _plan_gemv_dot(program, call, microkernel.accumulator_dtype, bit, busy_jobs, cost)
    if tokens > few:
        cut = tuning.partition(sizes, busy_jobs, output.shape[2], 1, k, program.threads)
        unit = math.gcd(k // b_scales.shape[2], tuning.DEPTH_MULTIPLE)
        program.run(
            _blocked,
            cut.tasks(schedule.jobs.shape[0]),
            *(call, cut),
            cost=cost,
            flush_denormals=True,
            microkernel=microkernel,
            bits=bit,
            unit=unit,
        )


@jit.kernel
def _clear_unreached(task: Value, out: Array, is_reached: Array, routes: layout.Batches) -> None:
    for route in routes.of(task):
        with jit.when(is_reached[route].equals(0)):
            for span in jit.spans(out.shape[2], jit.lanes_of(out.dtype)):
                out.row(route)[span] = 0.0


def _plan_gemv_dot(
    program: Program, call: _Call, compute_dtype: DType, bits: int, busy_jobs: int, cost: float
) -> None:
    (_, n, groups), words = call.scales.shape, call.bytes.shape[2] // 4
    lanes, few = program.target.lanes(compute_dtype), tuning.most_lines(program.target)
    padded_k = jit.ceil_div(words, lanes) * weights.chunk_size(lanes, bits)
    tokens = program.thread_buffer(compute_dtype, (few, padded_k))
    parameters = weights.Groups.plan(program, compute_dtype, groups, words)
    count = jit.ceil_div(n, tuning.DOT_ROWS)
    size = tuning.quantized_dot_groups(count, jit.ceil_div(program.threads, busy_jobs))
    tasks, ahead = jit.ceil_div(count, size), tuning.DOT_ROWS * gemv_dot.rows_ahead(8 * words)
    program.run(
        _gemv_dot,
        call.schedule.jobs.shape[0] * tasks,
        *(call, tokens, parameters, layout.Batches(count, size), tasks, ahead),
        cost=cost,
        flush_denormals=True,
        bits=bits,
        shared_words=math.gcd(words // groups, lanes),
    )


@jit.kernel
def _gemv_dot(
    task: Value,
    call: _Call,
    tokens: Array,
    parameters: weights.Groups,
    groups: layout.Batches,
    tasks_per_job: Value,
    ahead: Value,
    *,
    bits: int,
    shared_words: int,
) -> None:
    expert, routes, count = call.schedule.job(task // tasks_per_job)
    with jit.when(count.equals(0) | (count > tuning.most_lines(jit.target()))):
        jit.stop()
    microkernel = microkernels.widening(jit.target(), tokens.dtype)
    for line in jit.loop(count):
        weights.prepare_token(call.token_of(routes[line]), tokens.at(line), bits, microkernel)
    matrix = call.weights_of(expert, bits)
    parameters.locate_words(matrix, shared_words)
    for group in groups.of(task % tasks_per_job):
        first = group * tuning.DOT_ROWS

        def finish(line: Value, sums: Value, first: Value = first) -> None:
            epilogue, row = call.epilogue_of(routes[line])
            epilogue.store_lanes(row, first, call.out.shape[2], sums)

        rows = weights.Rows(matrix, first, ahead, parameters, shared_words)
        gemv_dot.multiply(rows, tokens, count, microkernel, finish)


class _Tokens(NamedTuple):
    """The tokens of a job's routes, as a `blocked.Packed`."""

    call: _Call
    routes: Array

    def pack(
        self, n: Value, start: Value, k: Value, panels: Array, microkernel: Microkernel
    ) -> None:
        def line_at(line: Value) -> Array:
            return self.call.token_of(self.routes[line]).shifted(start)

        blocked.pack_by_transposing(line_at, n, k, panels, microkernel)


@jit.kernel
def _blocked(
    task: Value,
    call: _Call,
    cut: tuning.Partition,
    *,
    microkernel: Microkernel,
    bits: int,
    unit: int,
) -> None:
    job, first, _ = cut.locate(task)
    expert, routes, count = call.schedule.job(job)
    with jit.when(count <= tuning.most_lines(jit.target())):
        jit.stop()
    rows = jit.minimum(cut.mc, call.out.shape[2] - first)
    block = blocked.Block(microkernel, rows, count)
    lines = weights.Lines(call.weights_of(expert, bits), first, unit)
    block.multiply(lines, _Tokens(call, routes), call.input.shape[1], cut.kc)

    def finish(line: Value, sums: Array) -> None:
        epilogue, row = call.epilogue_of(routes[line])
        epilogue.store_line(row, first, rows, sums)

    block.each_column(finish)
