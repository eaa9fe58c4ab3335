"""Sample calls of the operators that sort routes and sum their results."""

import functools
from collections.abc import Iterator
from typing import Any

from infini.core import dtypes
from infini.samples.generators import Array, FuzzGenerator, InputGenerator
from infini.samples.registry import Case, Workload, case, cases_of, variation_of, workloads_of
from infini.samples.routing import TIMED_TOKENS


def _ids(draw: InputGenerator, low: int, limit: int, *shape: int) -> Array:
    dtype = dtypes.int32 if draw.dtype.is_float else draw.dtype
    return draw.array(draw.random.integers(low, limit, shape), dtype)


def _routes(
    draw: InputGenerator, tokens: int, k: int, experts: int, /, **others: object
) -> dict[str, Any]:
    return {"topk_ids": _ids(draw, 0, experts, tokens, k), "num_experts": experts, **others}


# Each entry is tokens, experts per token, and experts. The last has routes for several tasks.
_ROUTES = ((1, 8, 256), (0, 2, 4), (5, 1, 1), (32, 2, 8), (13, 5, 60), (2100, 8, 37))


@cases_of("moe_align_block_size")
def _align_cases(draw: InputGenerator) -> Iterator[Case]:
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


@cases_of("get_cutlass_moe_mm_data")
def _grouped_product_cases(draw: InputGenerator) -> Iterator[Case]:
    for sizes in _ROUTES:
        yield Case(str(sizes), _routes(draw, *sizes, n=96, k=40))
    dropping = {"topk_ids": _ids(draw, -1, 5, 9, 3), "num_experts": 5, "n": 96, "k": 40}
    yield case("not gated, dropped routes", **dropping, is_gated=False)
    yield case("block scales", **dropping, blockscale_offsets=draw.output(6, dtype=dtypes.int32))


def _varied_routes(draw: FuzzGenerator, low: int, excess: int) -> dict[str, Any]:
    """Draws routes, whose ids sometimes range from `low` to `excess` beyond the last expert."""
    experts = draw.sizes(2, least=1)[0]
    bounds = draw.pick((0, experts), (low, experts + excess), (experts - 1, experts))
    return {"topk_ids": _ids(draw, *bounds, *draw.sizes(2)), "num_experts": experts}


@variation_of("moe_align_block_size")
def _align_variation(draw: FuzzGenerator) -> Case:
    routes = _varied_routes(draw, -2, 2)
    experts = routes["num_experts"]
    expert_map = draw.option(None, _ids(draw, -2, experts + 2, experts))
    return case("", **routes, expert_map=expert_map, block_size=draw.pick(1, 3, 8, 16, 64))


@variation_of("get_cutlass_moe_mm_data")
def _grouped_product_variation(draw: FuzzGenerator) -> Case:
    routes, (n, k) = _varied_routes(draw, -1, 0), draw.sizes(2)
    offsets = draw.output(routes["num_experts"] + 1, dtype=dtypes.int32)
    options = draw.option({}, {"blockscale_offsets": offsets})
    return case("", **routes, n=n, k=k, is_gated=draw.option(False, True), **options)


def _terms(draw: InputGenerator, *shape: int) -> dict[str, Any]:
    return {"input": draw.normal(*shape, scale=0.25)}


@cases_of("moe_sum")
def _sum_cases(draw: InputGenerator) -> Iterator[Case]:
    for shape in ((1, 8, 7168), (0, 2, 8), (2, 0, 5), (3, 1, 64), (21, 3, 1141)):
        yield Case(str(shape), _terms(draw, *shape))
    terms, ids = _terms(draw, 9, 4, 77), _ids(draw, -3, 10, 9, 4)
    yield case("skipped ids", **terms, topk_ids=draw.array(ids, dtypes.int64))
    yield case("a map", **terms, topk_ids=ids, expert_map=_ids(draw, -2, 3, 8))


def _route_workloads(draw: InputGenerator, **others: object) -> Iterator[Workload]:
    for experts, k in ((8, 2), (256, 8)):  # Mixtral, DeepSeek-V3.
        for tokens in TIMED_TOKENS:
            make = functools.partial(_routes, draw, tokens, k, experts, **others)
            yield Workload(f"{tokens} x {k}, {experts} experts", make)


workloads_of("moe_align_block_size")(functools.partial(_route_workloads, block_size=64))
workloads_of("get_cutlass_moe_mm_data")(functools.partial(_route_workloads, n=2048, k=7168))


@workloads_of("moe_sum")
def _sum_workloads(draw: InputGenerator) -> Iterator[Workload]:
    for k, width in ((4, 2880), (8, 2048)):  # gpt-oss, Qwen3-30B-A3B.
        for tokens in (1, 16, 300, 2048):
            make = functools.partial(_terms, draw, tokens, k, width)
            yield Workload(f"{tokens} x {k} x {width}", make)
