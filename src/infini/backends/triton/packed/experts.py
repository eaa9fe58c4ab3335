"""Plans `fused_moe`.

The steps are a sort by expert, the gate and up projections, the activation, the down projection,
and a sum over each token's experts.
"""

from typing import Any

from infini.backends.triton import movement
from infini.backends.triton.moe_layout import moe_align_block_size
from infini.backends.triton.moe_sum import sum_terms
from infini.backends.triton.packed.linear import matrix
from infini.backends.triton.packed.product import Routes, Weight, multiply
from infini.backends.triton.packed.rounding import prepared
from infini.backends.triton.packed.tiling import token_tile
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program
from infini.contracts.fused_moe import sizes_of
from infini.core.dtypes import bfloat16, float32, int32
from infini.core.integers import ceil_div
from infini.core.tensor import Tensor, constant

_MOST_SCRATCH_BYTES = 1 << 30
"""The scratch memory allowed for intermediate results.

A larger batch is processed in chunks of tokens, and each chunk reads the weights again.
"""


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
        movement.fill(program, constant(0), out)
        return
    first, second = Weight.of(program, w1), Weight.of(program, w2)
    between = bfloat16 if hidden_states.dtype is second.floats is bfloat16 else float32
    token_bytes = float32.size * (top_k * (3 * intermediate + hidden) + hidden)
    chunk = ceil_div(tokens, ceil_div(tokens * token_bytes, _MOST_SCRATCH_BYTES))
    most_routes = chunk * top_k
    tile = token_tile(ceil_div(most_routes, experts), per_expert=True)
    gates_and_ups = program.buffer(float32, (most_routes, 2 * intermediate))
    all_terms = program.buffer(float32, (most_routes, hidden))
    x = gated = None
    for start in range(0, tokens, chunk):
        input, factors, ids, results = (
            tensor.narrow(0, start, min(chunk, tokens - start))
            for tensor in (hidden_states, topk_weights, topk_ids, out)
        )
        both, terms = (buffer.narrow(0, 0, ids.size) for buffer in (gates_and_ups, all_terms))
        routes = _routes(program, ids, experts, tile)
        x = prepared(program, input, first.layout, first.order, input.dtype, reused=x)
        multiply(program, tile, x, first, both, routes)
        gated = prepared(program, both, second.layout, second.order, between, activation, gated)
        gate = matrix(program, factors.unsqueeze(-1)).broadcast_to(terms.shape)
        multiply(program, tile, gated, second, terms, routes._replace(top_k=1), gate=gate)
        sum_terms(program, terms.unflatten(0, ids.shape), ids, experts, None, results)


def _routes(program: Program, ids: Tensor, experts: int, tile: int) -> Routes:
    tokens, top_k = ids.shape
    if tokens == 1:  # One token's experts are usually distinct, so sorting would save nothing.
        return Routes(experts, top_k, ids.select(0, 0))
    # Each chosen expert needs at most `tile - 1` rows of padding.
    tiles = (ids.size + min(experts, ids.size) * (tile - 1)) // tile
    entries, owners, length = (program.buffer(int32, (n,)) for n in (tiles * tile, tiles, 1))
    moe_align_block_size(program, ids, None, experts, tile, entries, owners, length)
    return Routes(experts, top_k, owners, entries)
