"""Sample calls of the deprecated samplers."""

import functools
from collections.abc import Iterator
from typing import Any

from infini.core import dtypes
from infini.samples.generators import FuzzGenerator, InputGenerator
from infini.samples.registry import Case, Workload, cases_of, variation_of, workloads_of
from infini.samples.sampling import judge_draws, varied_filters


def _judge(after: dict[str, Any]) -> None:
    judge_draws(after["logits"], after.get("k"), after.get("p"), after["out"], joint=False)


def _filter_cases(draw: InputGenerator, **others: object) -> Iterator[Case]:
    for label, rows, k, p in (
        ("for each row", 4, [1, 5, 0, 40], [1.0, 0.0, 0.3, 0.6]),
        ("shared", 9, [7], [0.5]),
        ("no p", 3, [1, 2, 3], None),
        ("no k", 3, None, [0.1, 0.2, 0.3]),
        ("no rows", 0, None, None),
        ("numbers", 3, 7, 0.5),
        ("a number for p", 3, [1, 2, 3], 0.5),
        ("a number for k", 3, 7, [0.1, 0.2, 0.3]),
    ):
        filters = {
            "k": draw.array(k, dtypes.int32) if isinstance(k, list) else k,
            "p": draw.array(p, dtypes.float32) if isinstance(p, list) else p,
        }
        arguments = {"logits": draw.normal(rows, 301, scale=3), **filters, **others}
        yield Case(label, arguments, judge=_judge)


def _filter_variation(draw: FuzzGenerator, **others: object) -> Case:
    vocabulary, top_k, top_p = varied_filters(draw)
    k, p = draw.array(top_k, dtypes.int32), draw.array(top_p, dtypes.float32)
    filters = {"k": draw.option(None, k, k[:1]), "p": draw.option(None, p, p[:1])}
    logits = draw.normal(len(k), vocabulary, scale=3)
    return Case("", {"logits": logits, **filters, **others}, judge=_judge)


cases_of("top_k_top_p_sampler")(_filter_cases)
variation_of("top_k_top_p_sampler")(_filter_variation)
cases_of("top_k_top_p_sample_infinilm")(functools.partial(_filter_cases, seed=2**64 - 1, offset=5))
variation_of("top_k_top_p_sample_infinilm")(functools.partial(_filter_variation, seed=3, offset=5))


def _ranked_arguments(
    draw: InputGenerator,
    vocabulary: int,
    random_val: float,
    topp: float,
    topk: int,
    temperature: float,
) -> dict[str, Any]:
    numbers = {"random_val": random_val, "topp": topp, "topk": topk, "temperature": temperature}
    return {"logits": draw.normal(vocabulary, scale=3), **numbers}


@cases_of("random_sample_infinilm")
def _ranked_cases(draw: InputGenerator) -> Iterator[Case]:
    for numbers in (
        (1, 0.5, 0.9, 3, 1.0),
        (7, 0.99, 1.0, 100, 4.0),
        (5003, 0.8, 0.9, 50, 0.7),
        (5003, 0.6, 0.5, 5003, 2.0),
        (300, 0.0, 0.9, 50, 1.0),
        (300, 0.5, 0.9, 50, 0.0),
    ):
        yield Case(str(numbers), _ranked_arguments(draw, *numbers))
    out = draw.output(1, dtype=dtypes.int64)
    yield Case("int64", {**_ranked_arguments(draw, 300, 0.9, 0.9, 5, 1.0), "out": out})


@variation_of("random_sample_infinilm")
def _ranked_variation(draw: FuzzGenerator) -> Case:
    (vocabulary,) = draw.sizes(1, least=1)
    topp, topk = draw.pick(0.0, 0.3, 0.9, 1.0), draw.between(1, vocabulary + 1)
    numbers = draw.random.random(), topp, topk, draw.pick(0.0, 0.05, 0.7, 1.0, 30.0)
    return Case("", _ranked_arguments(draw, vocabulary, *numbers))


@workloads_of("random_sample_infinilm")
def _ranked_workloads(draw: InputGenerator) -> Iterator[Workload]:
    for topk in (50, 128256):
        make = functools.partial(_ranked_arguments, draw, 128256, 0.6, 0.9, topk, 0.8)
        yield Workload(f"128256, k {topk}, p 0.9", make)
