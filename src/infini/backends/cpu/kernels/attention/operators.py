"""The attention operators: checking their tables, and choosing kernels."""

import itertools
from typing import Any

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.planners import Copies, check_rule, implements
from infini.backends.cpu.drivers.program import Program
from infini.backends.cpu.kernels.attention import append, decode, prefill
from infini.backends.cpu.kernels.attention.sequence import Sequence, Traced, packed_for_kernel
from infini.contracts.attention import as_problem
from infini.contracts.attention_problem import Attention
from infini.core import dtypes
from infini.core.errors import NeedsTorch
from infini.core.tensor import Number, Tensor
from infini.jit import Array, Value

_COPIED_TABLES = ("query_begin", "query_end", "key_begin", "key_end", "cache_rows")


@implements("paged_attention_prefill_infinilm")
@implements("flash_attn_varlen_func")
@implements("paged_attention")
def attend(program: Program, rules: tuple[Attention]) -> None:
    (problem,) = rules
    if not problem.out.size:
        return
    length, heads, _ = problem.q.shape[-3:]
    group = heads // problem.k.shape[-2]
    rows, decode_rows = length * group, decode.most_rows_for(group)
    # Packed sequences differ in length, so both kernels may run, and each picks its sequences.
    if rows <= decode_rows or problem.query_begin is not None:
        decode.plan(program, problem, most_rows=min(rows, decode_rows))
    if rows > decode_rows:
        prefill.plan(program, problem, more_rows_than=decode_rows)


@implements("scaled_dot_product_attention")
def scaled_dot_product_attention(
    program: Program,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: Number,
    is_causal: bool,
    scale: Number | None,
    out: Tensor,
) -> None:
    if not dropout_p.is_within(0, 0):
        raise NeedsTorch("dropout draws on torch's generator")
    problem = as_problem(query, key, value, attn_mask, is_causal, scale, out)
    tensors = [problem.out, problem.q, problem.k, problem.v, *filter(None, [problem.mask])]
    merged = layout.merge_axes(tensors, problem.out.rank - 3)
    out, q, k, v = merged[:4]
    attend(program, (problem._replace(out=out, q=q, k=k, v=v, mask=problem.mask and merged[4]),))


@implements("flash_attn_with_kvcache")
def flash_attn_with_kvcache(
    program: Program,
    rules: tuple[Attention],
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    rotary_interleaved: bool | None,
) -> None:
    (problem,) = rules
    if k and v:
        cos_sin = (rotary_cos, rotary_sin) if rotary_cos and rotary_sin else None
        problem = append.plan(program, problem, k, v, cos_sin, bool(rotary_interleaved))
    attend(program, (problem,))


@check_rule.register
def _check_tables(problem: Attention, program: Program) -> Copies:
    """Adds a step that checks and copies the problem's tables. The block table is checked but not
    copied, because it may be far wider than the part in use."""
    batch = problem.q.shape[0]
    tables = {name: x for name in _COPIED_TABLES if type(x := getattr(problem, name)) is Tensor}
    if not batch or not (tables or problem.block_table):
        return {}
    copies: dict[str, Any] = {name: program.buffer(dtypes.int64, (batch,)) for name in tables}
    checked, moves = problem._replace(**copies), zip(tables.values(), copies.values(), strict=True)
    program.run(_tables_are_valid, 1, packed_for_kernel(checked), tuple(moves), cost=20 * batch)
    return {id(problem): checked}


@jit.kernel
def _tables_are_valid(
    task: Value, problem: Traced, copies: tuple[tuple[Array, Array], ...]
) -> None:
    def require_order(*values: jit.Index) -> None:
        for earlier, later in itertools.pairwise(values):
            with jit.when(jit.index(earlier) > later):
                jit.fail()

    for number in jit.loop(problem.q.shape[0]):
        for table, copy in copies:
            copy[number] = table.load_once(number)
        sequence = Sequence(problem, number)
        if problem.query_end is not None:
            # One running total was read twice, as an end and as a start. Both reads must agree.
            with jit.when(number > 0):
                previous = problem.query_end[number - 1]
                require_order(previous, sequence.query_begin, previous)
        begin, end = sequence.key_begin, sequence.key_end
        require_order(0, sequence.query_begin, sequence.query_end, problem.q.shape[1])
        require_order(0, begin, end)
        require_order(end - begin + sequence.first_key, problem.key_capacity - problem.appended)
        require_order(0, sequence.cache_row, problem.row_count - 1)
        if problem.rotary_table is not None:
            require_order(end, problem.rotary_table.shape[0] - problem.rotary_span)
        if problem.block_table is not None:
            page_size, count = problem.k.shape[1], sequence.key_count
            unused = jit.minimum(sequence.visible(0)[0], count - problem.appended)
            first, end = sequence.first_key + unused, sequence.first_key + count
            with jit.when(first < end):
                for entry in jit.loop(first // page_size, jit.ceil_div(end, page_size)):
                    sequence.page(problem.block_table, entry)
