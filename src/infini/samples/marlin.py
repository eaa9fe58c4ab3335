"""Sample calls of the operators that repack weights for Marlin."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from infini.contracts.marlin import ORDERS, Block
from infini.core.dtypes import int32
from infini.samples.generators import FuzzGenerator, InputGenerator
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
