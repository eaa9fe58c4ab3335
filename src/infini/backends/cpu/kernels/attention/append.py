"""Writing the new tokens of `flash_attn_with_kvcache` to the cache, and rotating its queries."""

from typing import Any

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.program import Program
from infini.backends.cpu.kernels import kv_cache
from infini.backends.cpu.kernels.attention.sequence import Sequence, Traced, packed_for_kernel
from infini.backends.cpu.kernels.movement import copy_row
from infini.backends.cpu.kernels.rotary import rotate
from infini.contracts.attention_problem import Attention
from infini.contracts.flash_attention import queries_advance
from infini.core.tensor import Tensor
from infini.jit import Array, Const, Value


def plan(
    program: Program,
    problem: Attention,
    k: Tensor,
    v: Tensor,
    cos_sin: tuple[Tensor, Tensor] | None,
    interleaved: bool,
) -> Attention:
    """Adds the steps that append keys and values, and returns the problem with its queries rotated
    if `cos_sin` is given."""
    traced, (batch, tokens, heads, _) = packed_for_kernel(problem), k.shape
    rotation: dict[str, Any] = {
        "pairs": cos_sin[0].shape[1] if cos_sin else 0,
        "interleaved": interleaved,
    }
    owners = kv_cache.count_owners(program, batch * tokens, heads)
    cost = kv_cache.cost_of(k, v)
    program.run(_append, heads * owners, traced, k, v, cos_sin, owners, cost=cost, **rotation)
    if not cos_sin:
        return problem
    rotated, cost = program.buffer(problem.q.dtype, problem.q.shape), problem.q.size / 4
    tasks, queries = layout.batches(batch * problem.q.shape[1], cost)
    arguments = traced, rotated, cos_sin, queries, int(queries_advance(problem))
    program.run(_rotate_queries, tasks, *arguments, cost=cost, **rotation)
    return problem._replace(q=rotated)


def _one_head(heads: Array, head: Value) -> Array:
    return heads.shifted(head).restrided((1, heads.shape[1]), heads.strides)


@jit.kernel
def _append(
    task: Value,
    problem: Traced,
    k: Array,
    v: Array,
    cos_sin: tuple[Array, Array] | None,
    owners: Value,
    *,
    pairs: Const[int],
    interleaved: Const[bool],
) -> None:
    """Writes the new keys and values. A task owns one head of a set of slots, because two sequences
    may name the same slot and the later one must win."""
    head = task // owners
    for number in jit.loop(problem.q.shape[0]):
        sequence = Sequence(problem, number)
        old = sequence.key_count - problem.appended
        for key, page, slot in sequence.each_key(old, sequence.key_count):
            with jit.when(kv_cache.owns(task, owners, page * problem.k.shape[1] + slot)):
                for source, cache in ((k, problem.k), (v, problem.v)):
                    new = source.at(number, key - old, head)
                    copy_row(new, cache.at(page, slot, head), source.shape[3])
                if cos_sin:
                    cos, sin = (table.at(sequence.key_end + key - old) for table in cos_sin)
                    given = _one_head(k.at(number, key - old), head)
                    stored = _one_head(problem.k.at(page, slot), head)
                    rotate([(given, stored)], cos, sin, pairs, interleaved)


@jit.kernel
def _rotate_queries(
    task: Value,
    problem: Traced,
    rotated: Array,
    cos_sin: tuple[Array, Array],
    queries: layout.Batches[Value],
    advance: Value,
    *,
    pairs: Const[int],
    interleaved: Const[bool],
) -> None:
    for query in queries.of(task):
        source, out, length = problem.q.row(query, 2), rotated.row(query, 2), problem.q.shape[1]
        for head in jit.loop(source.shape[0]):
            copy_row(source.at(head), out.at(head), source.shape[1])
        position = Sequence(problem, query // length).key_end + advance * (query % length)
        rotate([(out, out)], cos_sin[0].at(position), cos_sin[1].at(position), pairs, interleaved)
