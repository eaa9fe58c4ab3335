"""Sorting routes by expert, and summing the experts' results for each token.

With `k` choices per token, route `t * k + j` is choice `j` of token `t`.
"""

import functools
from collections.abc import Iterator
from typing import Any

from infini.contracts import checks
from infini.contracts.routing import INT32_MAX, MAX_EXPERTS, TIMED_TOKENS, check_count
from infini.core import dtypes
from infini.core.contract import Rule, Tolerance, contract
from infini.core.samples import Array, Case, Draw, Vary, Workload, case, varies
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
    """The most room that the routes can take when each expert's are padded to whole blocks."""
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


def _ids(draw: Draw, low: int, limit: int, *shape: int) -> Array:
    dtype = dtypes.int32 if draw.dtype.is_float else draw.dtype
    return draw.array(draw.random.integers(low, limit, shape), dtype)


def _routes(draw: Draw, tokens: int, k: int, experts: int, /, **others: object) -> dict[str, Any]:
    return {"topk_ids": _ids(draw, 0, experts, tokens, k), "num_experts": experts, **others}


# Tokens, choices and experts. The last has enough routes for several tasks.
_ROUTES = ((1, 8, 256), (0, 2, 4), (5, 1, 1), (32, 2, 8), (13, 5, 60), (2100, 8, 37))


@moe_align_block_size.cases
def _align_cases(draw: Draw) -> Iterator[Case]:
    for sizes, block_size in zip(_ROUTES, (16, 4, 1, 8, 3, 64), strict=True):
        yield Case(str(sizes), _routes(draw, *sizes, block_size=block_size))
    yield case(
        "a map, dropped routes and spare room",
        topk_ids=_ids(draw, -2, 14, 33, 4),
        expert_map=_ids(draw, -2, 14, 12),
        num_experts=12,
        block_size=8,
        sorted_token_ids=draw.output(251, dtype=dtypes.int32),
        experts_ids=draw.output(50, dtype=dtypes.int32),
    )


@get_cutlass_moe_mm_data.cases
def _grouped_product_cases(draw: Draw) -> Iterator[Case]:
    for sizes in _ROUTES:
        yield Case(str(sizes), _routes(draw, *sizes, n=96, k=40))
    dropping = {"topk_ids": _ids(draw, -1, 5, 9, 3), "num_experts": 5, "n": 96, "k": 40}
    yield case("not gated, dropped routes", **dropping, is_gated=False)
    yield case("block scales", **dropping, blockscale_offsets=draw.output(6, dtype=dtypes.int32))


def _varied_routes(draw: Vary, low: int, excess: int) -> dict[str, Any]:
    """With ids from `low` to `excess` beyond the experts, at times."""
    experts = draw.sizes(2, least=1)[0]
    bounds = draw.pick((0, experts), (low, experts + excess), (experts - 1, experts))
    return {"topk_ids": _ids(draw, *bounds, *draw.sizes(2)), "num_experts": experts}


@varies(moe_align_block_size)
def _align_variation(draw: Vary) -> Case:
    routes = _varied_routes(draw, -2, 2)
    experts = routes["num_experts"]
    expert_map = draw.option(None, _ids(draw, -2, experts + 2, experts))
    return case("", **routes, expert_map=expert_map, block_size=draw.pick(1, 3, 8, 16, 64))


@varies(get_cutlass_moe_mm_data)
def _grouped_product_variation(draw: Vary) -> Case:
    routes, (n, k) = _varied_routes(draw, -1, 0), draw.sizes(2)
    offsets = draw.output(routes["num_experts"] + 1, dtype=dtypes.int32)
    options = draw.option({}, {"blockscale_offsets": offsets})
    return case("", **routes, n=n, k=k, is_gated=draw.option(False, True), **options)


def _terms(draw: Draw, *shape: int) -> dict[str, Any]:
    return {"input": draw.normal(*shape, scale=0.25)}


@moe_sum.cases
def _sum_cases(draw: Draw) -> Iterator[Case]:
    for shape in ((1, 8, 7168), (0, 2, 8), (2, 0, 5), (3, 1, 64), (21, 3, 1141)):
        yield Case(str(shape), _terms(draw, *shape))
    terms, ids = _terms(draw, 9, 4, 77), _ids(draw, -3, 10, 9, 4)
    yield case("skipped ids", **terms, topk_ids=draw.array(ids, dtypes.int64))
    yield case("a map", **terms, topk_ids=ids, expert_map=_ids(draw, -2, 3, 8))


def _route_workloads(draw: Draw, **others: object) -> Iterator[Workload]:
    for experts, k in ((8, 2), (256, 8)):  # Mixtral, DeepSeek-V3.
        for tokens in TIMED_TOKENS:
            make = functools.partial(_routes, draw, tokens, k, experts, **others)
            yield Workload(f"{tokens} x {k}, {experts} experts", make)


moe_align_block_size.workloads(functools.partial(_route_workloads, block_size=64))
get_cutlass_moe_mm_data.workloads(functools.partial(_route_workloads, n=2048, k=7168))


@moe_sum.workloads
def _sum_workloads(draw: Draw) -> Iterator[Workload]:
    for k, width in ((4, 2880), (8, 2048)):  # gpt-oss, Qwen3-30B-A3B.
        for tokens in (1, 16, 300, 2048):
            make = functools.partial(_terms, draw, tokens, k, width)
            yield Workload(f"{tokens} x {k} x {width}", make)
