"""Sample calls of the matrix products of quantised operands."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from infini.core import dtypes
from infini.samples.generators import Array, FuzzGenerator, InputGenerator
from infini.samples.registry import Case, Workload, cases_of, variation_of, workloads_of


def _scaled_arguments(draw: InputGenerator, height: int, width: int, depth: int) -> dict[str, Any]:
    def scales(*shape: int) -> Array:
        values = (0.5 + draw.random.random(shape)) / (74 * max(depth, 1) ** 0.25)
        return draw.array(values, dtypes.float32)

    return {
        "a": draw.normal(height, depth, dtype=dtypes.int8),
        "b": draw.normal(width, depth, dtype=dtypes.int8).T,
        "scale_a": scales(height, 1),
        "scale_b": scales(1, width),
        "bias": draw.normal(width),
        "out_dtype": draw.dtype,
    }


@cases_of("cutlass_scaled_mm")
def _scaled_cases(draw: InputGenerator) -> Iterator[Case]:
    for sizes in ((1, 48, 64), (3, 21, 150), (0, 16, 16), (33, 80, 1040)):
        yield Case(str(sizes), _scaled_arguments(draw, *sizes))
    scales = {name: draw.array([0.004], dtypes.float32) for name in ("scale_a", "scale_b")}
    yield Case("one scale each", {**_scaled_arguments(draw, 2, 32, 48), **scales, "bias": None})


@workloads_of("cutlass_scaled_mm")
def _scaled_workloads(draw: InputGenerator) -> Iterator[Workload]:
    sizes = [(rows, 4096, 4096) for rows in (1, 16, 128, 512)]
    for rows, width, depth in [*sizes, (77, 3420, 1280)]:
        make = functools.partial(_scaled_arguments, draw, rows, width, depth)
        yield Workload(f"{rows} x {width} x {depth}", make, 2 * rows * width * depth, cold=("b",))


def routing_arguments(
    draw: InputGenerator, choices: Array, experts: int, size: int
) -> dict[str, Any]:
    entries = np.full(choices.size + experts * (size - 1), choices.size)
    owners, length = np.full(-(-entries.size // size), -1), 0
    for expert in range(experts):
        routes = np.flatnonzero(choices == expert)
        blocks = -(-routes.size // size)
        entries[length : length + routes.size] = routes
        owners[length // size :][:blocks] = expert
        length += blocks * size
    return {
        "sorted_token_ids": draw.array(entries, dtypes.int32),
        "expert_ids": draw.array(owners, dtypes.int32),
        "num_tokens_post_pad": draw.array([length], dtypes.int32),
    }


def _expert_arguments(
    draw: InputGenerator,
    tokens: int,
    top_k: int,
    weights: tuple[int, int, int],
    group: int,
    bit: int = 4,
    is_symmetric: bool = False,
    block_size: int = 16,
) -> dict[str, Any]:
    (experts, width, depth), per_byte = weights, 8 // bit
    choices = draw.random.random((tokens, experts)).argsort()[:, :top_k]
    scales = (0.5 + draw.random.random((experts, width, depth // group))) / 2**bit / depth**0.5
    zeros = draw.normal(experts, -(-width // per_byte), depth // group, dtype=dtypes.uint8)
    return {
        "input": draw.normal(tokens, depth, scale=3),
        "b_qweight": draw.normal(experts, width, depth // per_byte, dtype=dtypes.uint8),
        "b_scales": draw.array(scales),
        "b_qzeros": None if is_symmetric else zeros,
        "topk_weights": None if is_symmetric else draw.uniform(tokens, top_k, dtype=dtypes.float32),
        **routing_arguments(draw, choices, experts, block_size),
        "top_k": top_k,
        "block_size_m": block_size,
        "block_size_n": 128,
        "block_size_k": group,
        "bit": bit,
    }


@cases_of("moe_wna16_gemm")
def _expert_cases(draw: InputGenerator) -> Iterator[Case]:
    yield Case("no token", _expert_arguments(draw, 0, 2, (4, 8, 128), 128))
    yield Case("one token", _expert_arguments(draw, 1, 2, (4, 136, 384), 128))
    yield Case("8 bits", _expert_arguments(draw, 3, 2, (3, 20, 192), 64, 8, is_symmetric=True))
    arguments = _expert_arguments(draw, 40, 2, (5, 40, 640), 128)
    arguments["expert_ids"][1] = -1
    yield Case("many tokens, and a block of no expert", arguments)


@variation_of("moe_wna16_gemm")
def _expert_variation(draw: FuzzGenerator) -> Case:
    bit, group = draw.option(4, 8), draw.option(8, 24, 32, 128)
    tokens, width, groups = draw.sizes(3, room=8 / group)
    experts, is_symmetric = draw.between(1, 4), draw.option(False, True)
    weights, block_size = (experts, width, max(groups, 1) * group), draw.pick(1, 5, 16, 64)
    arguments = _expert_arguments(
        draw, tokens, draw.between(1, experts), weights, group, bit, is_symmetric, block_size
    )
    owners = arguments["expert_ids"]
    owners[draw.random.random(len(owners)) < 0.1] = -1
    return Case("", arguments)


@workloads_of("moe_wna16_gemm")
def _expert_workloads(draw: InputGenerator) -> Iterator[Workload]:
    dense, sparse = (1, 4096, 4096), (32, 1536, 2048)
    sizes = [(tokens, 1, dense) for tokens in (1, 4, 128)]
    for tokens, top_k, weights in [*sizes, (1, 8, sparse), (16, 8, sparse), (300, 8, sparse)]:
        experts, width, depth = weights
        make = functools.partial(_expert_arguments, draw, tokens, top_k, weights, 128)
        yield Workload(
            f"{tokens} x {width} x {depth}, {top_k} of {experts} experts",
            make,
            flops=2 * tokens * top_k * width * depth,
            moved_bytes=min(tokens * top_k, experts) * width * depth // 2,
            cold=("b_qweight", "b_scales", "b_qzeros"),
        )
