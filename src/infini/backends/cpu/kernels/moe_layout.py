"""Sorts routes by expert. A route is one token's choice of one expert.

This is a counting sort in three steps. First, each task counts the routes of its tokens. Next, one
task turns the counts into each task's first output position for each expert. Last, the tasks write
their routes. The sort is stable, so the result does not depend on how the tokens are split.
"""

from collections.abc import Iterator
from typing import Generic

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.generics import IntT, TensorT
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.contracts.moe_layout import MAX_SWAPPED_ROUTES, SCALE_BLOCK
from infini.core import dtypes
from infini.core.tensor import Tensor
from infini.jit import Array, Struct, Value, Variable

_ROUTES_PER_TASK = 4096
"""The fewest routes per task. With fewer, threads would mostly write to the same cache lines."""
_COUNTS_PER_CACHE_LINE = 16


class Sort(Struct, Generic[TensorT, IntT]):
    tokens: layout.Batches[IntT]
    experts: TensorT
    """The expert of each route, as `[T, k]`. A dropped route has the value `expert_count`."""
    cursors: TensorT
    """For each task and expert, first the number of routes, and later the next output position."""
    expert_count: IntT

    def routes(self: "Sort[Array, Value]", task: Value) -> Iterator[tuple[Value, Value]]:
        """Loops over the `(token, choice)` pairs of a task."""
        k = self.experts.shape[1]
        return ((token, choice) for token in self.tokens.of(task) for choice in jit.loop(k))

    def advance(self: "Sort[Array, Value]", task: Value, expert: Value) -> Value:
        cursor = self.cursors[task, expert]
        self.cursors[task, expert] = cursor + 1
        return jit.index(cursor)

    def allot(self: "Sort[Array, Value]", expert: Value, start: Value) -> Value:
        """Reserves the positions from `start` on for the expert's routes, and returns their
        number."""
        place = Variable(start)
        for task in jit.loop(self.cursors.shape[0]):
            count = jit.index(self.cursors[task, expert])
            self.cursors[task, expert] = place.value
            place.value += count
        return place.value - start


def _count_routes(
    program: Program, topk_ids: Tensor, expert_map: Tensor | None, num_experts: int
) -> tuple[int, Sort[Tensor, int]]:
    """Adds the sort's first step. Returns the last step's number of tasks, and the sort."""
    tokens = topk_ids.shape[0] if topk_ids.size else 0
    tasks = max(1, min(topk_ids.size // max(_ROUTES_PER_TASK, num_experts), program.threads))
    width = jit.ceil_div(num_experts + 1, _COUNTS_PER_CACHE_LINE) * _COUNTS_PER_CACHE_LINE
    experts, cursors = [program.buffer(dtypes.int32, x) for x in (topk_ids.shape, (tasks, width))]
    sort = Sort(layout.Batches(tokens, jit.ceil_div(tokens, tasks)), experts, cursors, num_experts)
    program.run(_count, tasks, sort, topk_ids, expert_map, cost=topk_ids.size)
    return tasks, sort


def _fill(out: Array, start: jit.Index, value: jit.Index) -> None:
    """Fills `out` with `value`, from `start` to the end."""
    for span in jit.spans(out.shape[0] - start, jit.lanes_of(out.dtype)):
        out[span.moved(start)] = jit.index(value).to(out.dtype)


def _is_within(id: Value, limit: jit.Index) -> Value:
    return id.view(dtypes.uint64) < jit.index(limit).view(dtypes.uint64)


def expert_of(id: Value, expert_map: Array | None) -> Value:
    """Returns the expert that the map gives for an id, or -1 if the id is outside the map."""
    if expert_map is None:
        return jit.index(id)
    expert = Variable(-1)
    with jit.when(_is_within(jit.index(id), expert_map.shape[0])):
        expert.value = jit.index(expert_map.load_once(id))
    return expert.value


@jit.kernel
def _count(task: Value, sort: Sort[Array, Value], ids: Array, expert_map: Array | None) -> None:
    _fill(sort.cursors.at(task), 0, 0)
    for route in sort.routes(task):
        expert = expert_of(ids.load_once(*route), expert_map)
        expert = jit.select(_is_within(expert, sort.expert_count), expert, sort.expert_count)
        sort.experts[route] = expert
        sort.advance(task, expert)


@implements("moe_align_block_size")
def moe_align_block_size(
    program: Program,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
) -> None:
    tasks, sort = _count_routes(program, topk_ids, expert_map, num_experts)
    outputs = (sorted_token_ids, experts_ids, num_tokens_post_pad)
    cost = tasks * num_experts + 4 * sorted_token_ids.size / BYTES_PER_NANOSECOND
    program.run(_allot_blocks, 1, sort, block_size, *outputs, cost=cost)
    program.run(_list_routes, tasks, sort, sorted_token_ids, cost=topk_ids.size)


@jit.kernel
def _allot_blocks(
    task: Value,
    sort: Sort[Array, Value],
    block_size: Value,
    routes: Array,
    owners: Array,
    used: Array,
) -> None:
    blocks = Variable(0)
    for expert in jit.loop(sort.expert_count):
        count = sort.allot(expert, blocks.value * block_size)
        for _ in jit.loop(0, count, block_size):
            owners[blocks.value] = expert
            blocks.value += 1
    used[0] = blocks.value * block_size
    _fill(owners, blocks.value, -1)
    _fill(routes, 0, sort.experts.shape[0] * sort.experts.shape[1])


@jit.kernel
def _list_routes(task: Value, sort: Sort[Array, Value], routes: Array) -> None:
    for token, choice in sort.routes(task):
        expert = jit.index(sort.experts[token, choice])
        with jit.when(expert < sort.expert_count):
            routes[sort.advance(task, expert)] = token * sort.experts.shape[1] + choice


@implements("get_cutlass_moe_mm_data")
def get_cutlass_moe_mm_data(
    program: Program,
    topk_ids: Tensor,
    num_experts: int,
    n: int,
    k: int,
    is_gated: bool,
    expert_offsets: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    input_permutation: Tensor,
    output_permutation: Tensor,
    blockscale_offsets: Tensor | None,
) -> None:
    tasks, sort = _count_routes(program, topk_ids, None, num_experts)
    problems = ((problem_sizes1, 2 * n if is_gated else n, k), (problem_sizes2, k, n))
    count_column = int(topk_ids.size <= MAX_SWAPPED_ROUTES and blockscale_offsets is None)
    outputs = (expert_offsets, blockscale_offsets, input_permutation)
    cost = (tasks + 2) * num_experts
    program.run(_describe_products, 1, sort, problems, count_column, *outputs, cost=cost)
    program.run(_permute, tasks, sort, input_permutation, output_permutation, cost=topk_ids.size)


@jit.kernel
def _describe_products(
    task: Value,
    sort: Sort[Array, Value],
    problems: tuple[tuple[Array, Value, Value], ...],
    count_column: Value,
    offsets: Array,
    scale_offsets: Array | None,
    tokens: Array,
) -> None:
    total, padded_total = Variable(0), Variable(0)

    def write_offsets(expert: jit.Index) -> None:
        offsets[expert] = total.value
        if scale_offsets is not None:
            scale_offsets[expert] = padded_total.value

    for expert in jit.loop(sort.expert_count):
        write_offsets(expert)
        count = sort.allot(expert, total.value)
        total.value += count
        padded_total.value += jit.ceil_div(count, SCALE_BLOCK) * SCALE_BLOCK
        for sizes, n, k in problems:
            sizes[expert, count_column], sizes[expert, 1 - count_column] = count, n
            sizes[expert, 2] = k
    write_offsets(sort.expert_count)
    for number in jit.loop(sort.cursors.shape[0]):
        sort.cursors[number, sort.expert_count] = total.value
    _fill(tokens, total.value, 0)


@jit.kernel
def _permute(task: Value, sort: Sort[Array, Value], tokens: Array, places: Array) -> None:
    for token, choice in sort.routes(task):
        expert = jit.index(sort.experts[token, choice])
        places[token * sort.experts.shape[1] + choice] = sort.cursors[task, expert]
        with jit.when(expert < sort.expert_count):
            tokens[sort.advance(task, expert)] = token
