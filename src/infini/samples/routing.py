"""Sample calls of the operators that choose experts."""

import functools
from collections.abc import Iterator
from typing import Any

from infini.core import dtypes
from infini.samples.generators import FuzzGenerator, InputGenerator
from infini.samples.registry import Case, Workload, cases_of, variation_of, workloads_of

TIMED_TOKENS = (1, 16, 300, 4096)


def _gating(
    draw: InputGenerator, tokens: int, experts: int, k: int, /, **others: object
) -> dict[str, Any]:
    return {
        "gating_output": draw.normal(tokens, experts),
        "renormalize": True,
        "topk_weights": draw.output(tokens, k, dtype=dtypes.working_float(draw.dtype)),
        **others,
    }


def _bias(draw: InputGenerator, experts: int) -> object:
    return draw.normal(experts, scale=0.1, dtype=dtypes.float32)


def _gating_cases(
    draw: InputGenerator, bias: str, indices: str, **others: object
) -> Iterator[Case]:
    for sizes in ((1, 8, 2), (0, 8, 2), (3, 1, 1), (5, 7, 7), (77, 256, 8)):
        yield Case(str(sizes), _gating(draw, *sizes, **others))
    yield Case("not renormalised", _gating(draw, 19, 60, 4, renormalize=False, **others))
    options = {
        bias: _bias(draw, 37),
        "is_padding": draw.normal(21, dtype=dtypes.bool_),
        indices: draw.output(21, 6, dtype=dtypes.int64),
    }
    yield Case("bias, padding", _gating(draw, 21, 37, 6, **options, **others))


@cases_of("topk_softmax")
def _softmax_cases(draw: InputGenerator) -> Iterator[Case]:
    return _gating_cases(draw, "bias", "topk_indices")


@cases_of("topk_sigmoid")
def _sigmoid_cases(draw: InputGenerator) -> Iterator[Case]:
    return _gating_cases(draw, "e_score_correction_bias", "topk_ids", routed_scaling_factor=2.5)


@cases_of("topksoftmax_infinilm")
def _legacy_cases(draw: InputGenerator) -> Iterator[Case]:
    for tokens, experts, k, norm in ((1, 10, 7, True), (0, 8, 2, True), (19, 67, 4, False)):
        arguments = {"input": draw.normal(tokens, experts), "topk": k, "norm": norm}
        yield Case(str((tokens, experts, k)), arguments)


def _grouped(
    draw: InputGenerator,
    tokens: int,
    experts: int,
    groups: int,
    kept: int,
    k: int,
    **changes: object,
) -> dict[str, Any]:
    return {
        "scores": draw.normal(tokens, experts),
        "bias": _bias(draw, experts),
        "num_expert_group": groups,
        "topk_group": kept,
        "topk": k,
        "renormalize": True,
        "routed_scaling_factor": 2.5,
        "scoring_func": 1,
        **changes,
    }


@cases_of("grouped_topk")
def _grouped_cases(draw: InputGenerator) -> Iterator[Case]:
    for sizes in ((1, 2, 1, 1, 2), (0, 8, 2, 1, 2), (9, 35, 7, 2, 10), (41, 256, 8, 4, 8)):
        yield Case(str(sizes), _grouped(draw, *sizes), exact_dtypes=True)
    options = {"scoring_func": 0, "renormalize": False, "bias": draw.normal(160)}
    yield Case("plain scores", _grouped(draw, 19, 160, 8, 3, 6, **options), exact_dtypes=True)


def _varied_choices(draw: FuzzGenerator) -> tuple[int, int, int]:
    tokens, experts = draw.sizes(2)
    experts = max(experts, 1)
    return tokens, experts, draw.between(1, min(experts, draw.pick(8, 70)))


def _gating_variation(draw: FuzzGenerator, bias: str, **others: object) -> Case:
    tokens, experts, k = _varied_choices(draw)
    options = {
        bias: draw.option(None, _bias(draw, experts)),
        "is_padding": draw.option(None, draw.normal(tokens, dtype=dtypes.bool_)),
        "renormalize": draw.option(False, True),
    }
    return Case("", _gating(draw, tokens, experts, k, **options, **others))


variation_of("topk_softmax")(functools.partial(_gating_variation, bias="bias"))
variation_of("topk_sigmoid")(
    functools.partial(_gating_variation, bias="e_score_correction_bias", routed_scaling_factor=2.5)
)


@variation_of("topksoftmax_infinilm")
def _legacy_variation(draw: FuzzGenerator) -> Case:
    *shape, k = _varied_choices(draw)
    return Case("", {"input": draw.normal(*shape), "topk": k, "norm": draw.option(False, True)})


@variation_of("grouped_topk")
def _grouped_variation(draw: FuzzGenerator) -> Case:
    tokens, groups, size = draw.sizes(3)
    groups, size = max(groups, 1), max(size, 2)
    kept = draw.between(1, min(groups, 70))
    k = draw.between(1, min(kept * size, draw.pick(8, 70)))
    options = {"scoring_func": draw.option(0, 1), "renormalize": draw.option(False, True)}
    arguments = _grouped(draw, tokens, groups * size, groups, kept, k, **options)
    return Case("", arguments, exact_dtypes=True)


@workloads_of("topk_softmax")
def _softmax_workloads(draw: InputGenerator) -> Iterator[Workload]:
    for experts, k in ((8, 2), (60, 4), (128, 8)):  # Mixtral, Qwen1.5-MoE, Qwen3.
        for tokens in TIMED_TOKENS:
            make = functools.partial(_gating, draw, tokens, experts, k)
            yield Workload(f"{tokens} x {experts}, k {k}", make)


@workloads_of("topk_sigmoid")
def _sigmoid_workloads(draw: InputGenerator) -> Iterator[Workload]:
    options = {"e_score_correction_bias": _bias(draw, 256), "routed_scaling_factor": 1.0}
    for tokens in TIMED_TOKENS:  # MiniMax-M2.
        make = functools.partial(_gating, draw, tokens, 256, 8, **options)
        yield Workload(f"{tokens} x 256, k 8", make)


@workloads_of("grouped_topk")
def _grouped_workloads(draw: InputGenerator) -> Iterator[Workload]:
    for experts, groups, kept in ((256, 8, 4), (384, 1, 1)):  # DeepSeek-V3, Kimi K2.
        for tokens in TIMED_TOKENS:
            make = functools.partial(_grouped, draw, tokens, experts, groups, kept, 8)
            yield Workload(f"{tokens} x {experts}, {kept} of {groups} groups, k 8", make)
