"""Sorting routes by expert, and summing the experts' results for each token.

With `k` choices per token, route `t * k + j` is choice `j` of token `t`.
"""

from infini.contracts import checks
from infini.contracts.routing import INT32_MAX, MAX_EXPERTS, check_count
from infini.core import dtypes
from infini.core.contract import Rule, Tolerance, contract
from infini.core.tensor import Tensor

SCALE_BLOCK = 128
"""`blockscale_offsets` rounds each expert's routes up to a multiple of this."""
MAX_SWAPPED_ROUTES = 64

_IDS = (dtypes.int32, dtypes.int64)


def _check_routes(topk_ids: Tensor, num_experts: int) -> None:
    checks.dtype_in(topk_ids, _IDS)
    checks.rank(topk_ids, 2)
    check_count("num_experts", num_experts, 1, MAX_EXPERTS)


def _padded_length(topk_ids: Tensor, num_experts: int, block_size: int) -> int:
    """Returns the greatest length of the routes once each expert's are padded to whole blocks."""
    length = topk_ids.size + min(topk_ids.size, num_experts) * (block_size - 1)
    rule = f"at most {INT32_MAX} routes once they are padded to blocks of {block_size}"
    checks.require(length <= INT32_MAX, "topk_ids", rule, length)
    return length


def _check_list(out: Tensor, shortest: int) -> None:
    if checks.is_given(out):
        checks.rank(out, 1)
        checks.require(out.size >= shortest, out.name, f"at least {shortest} elements", out.size)
    checks.output(out, out.shape if checks.is_given(out) else (shortest,), dtypes.int32)


@contract(
    "topk_ids, expert_map?, num_experts: int, block_size: int, "
    "sorted_token_ids: out, experts_ids: out, num_tokens_post_pad: out",
    tested_dtypes=_IDS,
    has_strict_instances=True,
)
def moe_align_block_size(
    topk_ids: Tensor,
    expert_map: Tensor | None,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
) -> None:
    """Sorts the `n = T * k` routes of `topk_ids`, `[T, k]`, into blocks of one expert each.

    Route `t * k + j` goes to expert `topk_ids[t, j]`, passed through `expert_map`, `[E]`, if there
    is one. It is dropped if that is outside `[0, E)` before or after mapping.

    `sorted_token_ids` lists the routes of each expert in turn, in ascending order and padded with
    `n` to a multiple of `block_size`. `experts_ids` names the expert of each block, and
    `num_tokens_post_pad`, `[1]`, is the length used. Beyond it the two lists hold `n` and -1.
    They need room for `n + min(n, E) * (block_size - 1)` routes. The outputs are int32.
    """
    _check_routes(topk_ids, num_experts)
    if expert_map is not None:
        checks.dtype_in(expert_map, _IDS)
        checks.shape(expert_map, (num_experts,))
    check_count("block_size", block_size, 1, INT32_MAX)
    length = _padded_length(topk_ids, num_experts, block_size)
    _check_list(sorted_token_ids, length)
    _check_list(experts_ids, -(-length // block_size))
    checks.output(num_tokens_post_pad, (1,), dtypes.int32)


_GROUPED_PRODUCT_OUTPUTS = (
    "expert_offsets: out, problem_sizes1: out, problem_sizes2: out, "
    "input_permutation: out, output_permutation: out, blockscale_offsets: out?"
)


@contract(
    f"topk_ids, num_experts: int, n: int, k: int, is_gated: bool, {_GROUPED_PRODUCT_OUTPUTS}",
    f"topk_ids, num_experts: int, n: int, k: int, {_GROUPED_PRODUCT_OUTPUTS}",
    implied={"is_gated": True},
    tested_dtypes=_IDS,
    has_strict_instances=True,
)
def get_cutlass_moe_mm_data(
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
) -> list[Rule]:
    """Describes the two grouped matrix products of a layer whose routes are `topk_ids`,
    `[T, topk]`. `n` and `k` are matrix sizes, and the short form is gated. The outputs are int32.

    With `c[e]` the number of routes to expert `e`, `expert_offsets`, `[E + 1]`, is the running
    total of `c` from 0, and `blockscale_offsets` that of `c` rounded up to multiples of 128.
    `problem_sizes1[e]` is `(c[e], 2 * n if is_gated else n, k)` and `problem_sizes2[e]` is
    `(c[e], k, n)`. Their first two columns swap if there are at most 64 routes and no
    `blockscale_offsets`.

    The permutations are `[T * topk]`. `output_permutation[r]` is a place of its own for route `r`
    in its expert's range, and `input_permutation` holds the route's token at that place. Every
    route with the id -1 gets the place `expert_offsets[E]`. Slots 0 and 8 keep each expert's routes
    in ascending order, and set `input_permutation` to 0 from `expert_offsets[E]` on.
    """
    _check_routes(topk_ids, num_experts)
    check_count("n", n, 0, INT32_MAX // 2 if is_gated else INT32_MAX)
    check_count("k", k, 0, INT32_MAX)
    _padded_length(topk_ids, num_experts, SCALE_BLOCK)
    checks.output(expert_offsets, (num_experts + 1,), dtypes.int32)
    for sizes in (problem_sizes1, problem_sizes2):
        checks.output(sizes, (num_experts, 3), dtypes.int32)
    for permutation in (input_permutation, output_permutation):
        checks.output(permutation, (topk_ids.size,), dtypes.int32)
    if blockscale_offsets is not None and checks.is_given(blockscale_offsets):
        checks.output(blockscale_offsets, (num_experts + 1,), dtypes.int32)
    return [checks.indices(topk_ids, num_experts, low=-1)]


@contract(
    "input, output: out",
    "input, topk_ids?, expert_map?, output: out",
    tolerance=Tolerance(1e-6, 1e-3, 1e-2),
    has_strict_instances=True,
)
def moe_sum(
    input: Tensor, topk_ids: Tensor | None, expert_map: Tensor | None, output: Tensor
) -> None:
    """`output[t] = input[t].sum(0)`, for an input of `[T, k, D]`.

    With `topk_ids`, `[T, k]`, a term whose id is negative is left out, whatever it holds. With
    `expert_map` too, so is one whose id lies beyond the map or maps to a negative value.
    """
    checks.floats(input)
    checks.rank(input, 3)
    if topk_ids is not None:
        checks.dtype_in(topk_ids, _IDS)
        checks.shape(topk_ids, input.shape[:2], like=input)
    if expert_map is not None:
        checks.require(topk_ids, "topk_ids", "to be passed with `expert_map`", None)
        checks.dtype_in(expert_map, _IDS)
        checks.rank(expert_map, 1)
    checks.output(output, input.shape[::2], input.dtype)
