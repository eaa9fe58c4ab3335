"""Sample calls of `merge_attn_states`."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from infini.core import dtypes
from infini.samples import shapes
from infini.samples.generators import FuzzGenerator, InputGenerator
from infini.samples.registry import Case, Workload, case, cases_of, variation_of, workloads_of


def _call(
    draw: InputGenerator, tokens: int, heads: int, size: int, empty: float = 0
) -> dict[str, Any]:
    """`empty` is the share of the parts that have no keys."""
    arguments: dict[str, Any] = {}
    wide = dtypes.working_float(draw.dtype)
    for part in ("prefix", "suffix"):
        lse = draw.normal(heads, tokens, scale=3, dtype=wide)
        is_empty = draw.random.random(lse.shape) < empty
        lse[is_empty] = draw.random.choice([-np.inf, np.inf], is_empty.sum())
        arguments |= {f"{part}_output": draw.normal(tokens, heads, size), f"{part}_lse": lse}
    return {**arguments, "output_lse": draw.output(heads, tokens, dtype=wide)}


@cases_of("merge_attn_states")
def _cases(draw: InputGenerator) -> Iterator[Case]:
    yield Case("no lse", {**_call(draw, 2, 9, 64), "output_lse": None})
    yield Case("empty parts", _call(draw, 37, 19, 46, empty=0.3))
    yield case("few prefixes", **_call(draw, 5, 3, 128), prefill_tokens_with_context=2)
    yield Case("no tokens", _call(draw, 0, 3, 8))


@variation_of("merge_attn_states")
def _variation(draw: FuzzGenerator) -> Case:
    tokens, heads, size = draw.sizes(3)
    arguments = _call(draw, tokens, heads, size, draw.pick(0, 0.3))
    arguments |= draw.option({}, {"output_lse": None})
    limit = draw.pick(None, draw.between(0, tokens + 1))
    return case("", **arguments, prefill_tokens_with_context=limit)


@workloads_of("merge_attn_states")
def _workloads(draw: InputGenerator) -> Iterator[Workload]:
    for rows in shapes.timed_rows(draw):
        yield Workload(f"{rows} x 32 x 128", functools.partial(_call, draw, rows, 32, 128))
