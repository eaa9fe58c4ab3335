"""Multiplies tokens by the quantised weights of the experts that they are routed to.

The number of routes in a job is known only at run time. So the GEMV and GEMM kernels both visit
every job, and each skips the jobs that suit the other.
"""

import functools
import math
from collections.abc import Sequence
from typing import Generic

from infini import jit
from infini.backends.cpu import microkernels
from infini.backends.cpu.drivers import layout, mapping
from infini.backends.cpu.drivers.generics import IntT, TensorT
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import Program
from infini.backends.cpu.gemm import packed, packed_tuning
from infini.backends.cpu.gemm.epilogue import Epilogue
from infini.backends.cpu.gemm.panels import packed_tokens, tile_of
from infini.backends.cpu.gemm.product import cost_of
from infini.backends.cpu.kernels.quantized import routing
from infini.backends.cpu.kernels.quantized.weights import Expert
from infini.backends.cpu.microkernels import PackedMicrokernel
from infini.contracts.quantized import Routing
from infini.core.dtypes import int64, working_float
from infini.core.tensor import Tensor
from infini.formats.layout import RECORD, Layout, Minimum
from infini.jit import Array, Const, Struct, Value


class _Call(Struct, Generic[TensorT, IntT]):
    tokens: TensorT
    records: IntT
    bytes: TensorT
    scales: TensorT
    zeros: TensorT | None
    factors: TensorT
    route_weights: TensorT | None
    out: TensorT
    schedule: routing.Schedule[TensorT]

    def expert(
        self: "_Call[Array, Value]", number: Value, microkernel: PackedMicrokernel
    ) -> Expert:
        codes, scales = self.bytes.at(number), self.scales.at(number)
        zeros = self.zeros and self.zeros.at(number)
        return Expert(codes, scales, zeros, microkernel.layout, self.factors)

    def store(
        self: "_Call[Array, Value]", route: Value, first: Value, count: jit.Index, sums: Array
    ) -> None:
        token, choice = route // self.out.shape[1], route % self.out.shape[1]
        factor = self.route_weights[token, choice] if self.route_weights else None
        count = jit.minimum(count, self.out.shape[2] - first)
        Epilogue(self.out.at(token), alpha=factor).store_line(choice, first, count, sums)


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
    (count, k), (experts, n, groups) = input.shape, b_scales.shape
    dtype, gemv_tokens = working_float(input.dtype), packed_tuning.MOST_GEMV_TOKENS
    form = Layout(bit, scale=dtype, minimum=Minimum.ZERO_POINT, group=math.gcd(k // groups, RECORD))
    microkernel = microkernels.select_packed(program.target, form, input.dtype, False, dtype)
    blocks = packed_tuning.blocking(program.target, microkernel)
    schedule = routing.schedule(
        program, rules[0], blocks.mc if count > gemv_tokens else gemv_tokens
    )
    if b_qweight.strides[-1] != 1:
        b_qweight = mapping.staged(program, b_qweight)
    records = jit.ceil_div(k, RECORD)
    tokens = packed_tokens(program, microkernel, input, records)
    factors = program.thread_buffer(dtype, (groups + program.target.lanes(dtype), 2, blocks.nc))
    tensors = b_qweight, b_scales, b_qzeros, factors, topk_weights, output
    call = _Call(tokens, records, *tensors, schedule)

    routes, clearing = rules[0].routes, rules[0].routes * 2
    tasks, share = layout.batches(routes, clearing)
    program.run(_clear_unreached, tasks, output, schedule.is_reached, share, cost=clearing)
    # The number of busy jobs is an estimate, since the routing is known only at run time.
    busy_jobs = max(min(routes, experts), jit.ceil_div(routes, blocks.mc))
    cost = cost_of(output.size * k, output) + busy_jobs * cost_of(0, b_qweight.select(0, 0))
    run = functools.partial(program.run, cost=cost, flush_denormals=True, microkernel=microkernel)
    if count == 1:  # Each vector is one chain of FMAs, and four hide their latency.
        blocks = blocks._replace(nr=4 * program.target.lanes(dtype))
    _, nc = packed_tuning.task_size(blocks, 1, n, jit.ceil_div(program.threads, busy_jobs))
    across = jit.ceil_div(n, nc)
    tasks = schedule.jobs.shape[0] * across
    run(_gemv, tasks, call, nc, across, height=1 if count == 1 else gemv_tokens, nr=blocks.nr)
    if count > gemv_tokens:
        run(_gemm, tasks, call, nc, across)


@jit.kernel
def _clear_unreached(
    task: Value, out: Array, is_reached: Array, routes: layout.Batches[Value]
) -> None:
    for route in routes.of(task):
        with jit.when(is_reached[route].equals(0)):
            for span in jit.spans(out.shape[2], jit.lanes_of(out.dtype)):
                out.row(route)[span] = 0.0


@jit.kernel
def _gemv(
    task: Value,
    call: _Call[Array, Value],
    nc: Value,
    across: Value,
    *,
    microkernel: Const[PackedMicrokernel],
    height: Const[int],
    nr: Const[int],
) -> None:
    expert, routes, count = call.schedule.job(task // across)
    with jit.when(count.equals(0) | (count > packed_tuning.MOST_GEMV_TOKENS)):
        jit.stop()
    start = task % across * nc
    weight, sums = call.expert(expert, microkernel), jit.scratch(call.tokens.dtype, height, 1, nr)
    rows = [routes[jit.minimum(n, count - 1)] // call.out.shape[1] for n in range(height)]
    lines = [tile_of(call.tokens, microkernel, 1, row)[0] for row in rows]
    for first in jit.loop(start, jit.minimum(start + nc, call.out.shape[2]), nr):
        packed.gemv(microkernel, weight, [first], lines, count, call.records, sums)
        for line in jit.loop(count):  # With one token, all of a job's routes have the same sums.
            call.store(routes[line], first, nr, sums.at(jit.minimum(line, height - 1), 0))


@jit.kernel
def _gemm(
    task: Value,
    call: _Call[Array, Value],
    nc: Value,
    across: Value,
    *,
    microkernel: Const[PackedMicrokernel],
) -> None:
    expert, routes, count = call.schedule.job(task // across)
    with jit.when(count <= packed_tuning.MOST_GEMV_TOKENS):
        jit.stop()
    weight, first = call.expert(expert, microkernel), task % across * nc
    channels = jit.minimum(nc, call.out.shape[2] - first)
    rows = jit.scratch(int64, packed_tuning.blocking(jit.target(), microkernel).mc)
    for line in jit.loop(count):
        rows[line] = routes[line] // call.out.shape[1]

    def tokens_of(line: Value, height: int) -> list[Array]:
        chosen = [rows[jit.minimum(line + n, count - 1)] for n in range(height)]
        return [tile_of(call.tokens, microkernel, 1, row)[0] for row in chosen]

    sums, records, following = packed.block_of_sums(microkernel), call.records, first + channels
    packed.gemm(microkernel, weight, first, channels, tokens_of, count, records, sums, following)
    for line in jit.loop(count):
        call.store(routes[line], first, channels, sums.at(line))
