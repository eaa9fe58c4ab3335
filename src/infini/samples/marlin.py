"""Sample calls of the operators that repack weights for Marlin, and of the one that reads them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from infini.contracts.marlin import BLOCK_VALUES, ORDERS, Block, moe_wna16_marlin_gemm
from infini.core.dtypes import float32, int32
from infini.samples.generators import Array, FuzzGenerator, InputGenerator
from infini.samples.quantized import routing_arguments
from infini.samples.registry import Case, Workload, cases_of, variation_of, workloads_of


def _awq(
    draw: InputGenerator, size_k: int, size_n: int, bits: int, is_a_8bit: bool
) -> dict[str, Any]:
    return {
        "b_q_weight": draw.normal(size_k, size_n * bits // 32, dtype=int32),
        "size_k": size_k,
        "size_n": size_n,
        "num_bits": bits,
        "is_a_8bit": is_a_8bit,
    }


def _gptq(
    draw: InputGenerator,
    size_k: int,
    size_n: int,
    bits: int,
    is_a_8bit: bool,
    reorder: bool = False,
) -> dict[str, Any]:
    arguments = _awq(draw, size_k, size_n, bits, is_a_8bit)
    arguments["b_q_weight"] = arguments["b_q_weight"].reshape(size_k * bits // 32, size_n)
    return {**arguments, "perm": draw.distinct(size_k, size_k * reorder, dtype=int32)}


def _repack_cases(make: Callable[..., dict[str, Any]], draw: InputGenerator) -> Iterator[Case]:
    sizes = ((208, 704), (16, 64), (32, 64), (96, 192), (0, 64))
    for size, block in zip(sizes, (*ORDERS, (4, False)), strict=True):
        yield Case(str((*size, *block)), make(draw, *size, *block))


def _varied_layout(draw: FuzzGenerator) -> tuple[int, int, int, bool]:
    block = Block(*draw.option(*ORDERS))
    down, across = draw.sizes(2, room=1 / 128)
    return down * block.rows, across * 64, *block


@variation_of("gptq_marlin_repack")
def _gptq_variation(draw: FuzzGenerator) -> Case:
    layout = _varied_layout(draw)
    return Case("", _gptq(draw, *layout, reorder=draw.option(False, not layout[3])))


variation_of("awq_marlin_repack")(lambda draw: Case("", _awq(draw, *_varied_layout(draw))))


def _repack_workloads(
    make: Callable[..., dict[str, Any]], draw: InputGenerator
) -> Iterator[Workload]:
    for size_k, size_n, bits in ((2048, 768, 4), (4096, 14336, 4), (4096, 4096, 8)):
        arguments = functools.partial(make, draw, size_k, size_n, bits, False)
        yield Workload(f"{size_k} x {size_n}, {bits} bits", arguments, cold=("b_q_weight",))


@cases_of("gptq_marlin_repack")
def _gptq_cases(draw: InputGenerator) -> Iterator[Case]:
    yield from _repack_cases(_gptq, draw)
    for bits in (4, 8):
        yield Case(f"reordered, {bits} bits", _gptq(draw, 48, 128, bits, False, reorder=True))


cases_of("awq_marlin_repack")(functools.partial(_repack_cases, _awq))
workloads_of("gptq_marlin_repack")(functools.partial(_repack_workloads, _gptq))
workloads_of("awq_marlin_repack")(functools.partial(_repack_workloads, _awq))


_TYPE_IDS = {
    (4, False): 1125899907892224,
    (8, False): 1125899923621888,
    (4, True): 1125899906843648,
}
"""Maps the number of bits, and whether there are zero points, to vLLM's id of the weight type."""


def _words(codes: Array, bits: int) -> Array:
    """Packs the last axis."""
    fields = codes.reshape(*codes.shape[:-1], -1, 32 // bits) << np.arange(0, 32, bits)
    words: Array = fields.sum(-1).astype(np.uint32).view(np.int32)
    return words


def _in_marlin_layout(codes: Array, bits: int) -> Array:
    experts, size_k, size_n = codes.shape
    rows, columns = zip(*map(Block(bits, False).source, range(BLOCK_VALUES)), strict=True)
    blocks = codes.reshape(experts, size_k // 16, 16, size_n // 64, 64).swapaxes(2, 3)
    return _words(blocks[..., rows, columns].reshape(experts, size_k // 16, -1), bits)


def _product_case(
    draw: InputGenerator, tokens: int, bits: int, groups: int, has_zeros: bool, has_extras: bool
) -> Case:
    """vLLM orders scales, zero points and biases in its own way within each 64 columns. Here they
    are equal within those, so the expected result does not depend on that order."""
    experts, top_k, size_k, size_n = 3, 2, 256, 256

    def by_column(values: Array) -> Array:
        return values.repeat(64, -1)

    a, per_group = draw.normal(tokens, size_k), (experts, groups, size_n // 64)
    codes = draw.indices(2**bits, experts, size_k, size_n)
    scales = by_column(draw.array((0.5 + draw.random.random(per_group)) / 2**bits / 4))
    zeros = by_column(draw.indices(2**bits, *per_group))
    bias = by_column(draw.normal(experts, size_n // 64))
    choices = draw.random.random((tokens, experts)).argsort()[:, :top_k]
    routing = routing_arguments(draw, choices, experts, 16)
    route_weights = draw.uniform(tokens, top_k, dtype=float32)

    offsets = zeros.repeat(size_k // groups, 1) if has_zeros else 2 ** (bits - 1)
    weights = (codes - offsets) * scales.astype(np.float64).repeat(size_k // groups, 1)
    right = np.einsum("tk,trkn->trn", a.astype(np.float64), weights[choices])
    if has_extras:
        right = (right + bias.astype(np.float64)[choices]) * route_weights[..., None]

    def judge(after: dict[str, Any]) -> None:
        rtol, atol = moe_wna16_marlin_gemm.tolerance.of(draw.dtype)
        errors = abs(after["out"].astype(np.float64).reshape(right.shape) - right)
        if wrong := np.count_nonzero(~(errors <= atol + rtol * abs(right))):
            raise AssertionError(f"`out` is wrong in {wrong} of {right.size} places")

    arguments = {
        "a": a,
        "b_q_weight": _in_marlin_layout(codes, bits),
        "b_bias_or_none": bias if has_extras else None,
        "b_scales": scales,
        "b_zeros_or_none": _words(zeros, bits) if has_zeros else None,
        "workspace": np.zeros(1024, np.int32),
        "num_tokens_past_padded": routing.pop("num_tokens_post_pad"),
        **routing,
        "topk_weights": route_weights,
        "moe_block_size": 16,
        "top_k": top_k,
        "mul_topk_weights": has_extras,
        "b_type_id": _TYPE_IDS[bits, has_zeros],
        "size_m": tokens,
        "size_n": size_n,
        "size_k": size_k,
        "is_full_k": True,
        "use_atomic_add": False,
        "use_fp32_reduce": True,
        "is_zp_float": False,
    }
    extras = ", zero points" * has_zeros + ", bias and route weights" * has_extras
    return Case(f"{tokens} x {size_n} x {size_k}, {bits} bits{extras}", arguments, judge=judge)


@cases_of("moe_wna16_marlin_gemm")
def _product_cases(draw: InputGenerator) -> Iterator[Case]:
    yield _product_case(draw, 1, 4, 2, has_zeros=False, has_extras=False)
    yield _product_case(draw, 33, 4, 4, has_zeros=True, has_extras=False)
    yield _product_case(draw, 7, 8, 1, has_zeros=False, has_extras=True)
