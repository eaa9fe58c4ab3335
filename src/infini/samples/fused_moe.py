"""Sample calls of `fused_moe`.

The reference cannot round the input of `w2`, so the samples give that rounding little to change.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from infini.contracts.fused_moe import NO_EXPERT, Sizes
from infini.contracts.packed import ACTIVATIONS
from infini.core import dtypes
from infini.formats.layout import PANEL
from infini.formats.table import FORMATS
from infini.samples.generators import FuzzGenerator, InputGenerator
from infini.samples.packed import KINDS, on_the_grid, random_weight
from infini.samples.registry import Case, Workload, case, cases_of, variation_of, workloads_of

_FLOAT_KINDS = [name for name in KINDS if FORMATS[name].layout.floats]


def moe_arguments(
    draw: InputGenerator, formats: tuple[str, str] | None, tokens: int, top_k: int, sizes: Sizes
) -> dict[str, Any]:
    """Without `formats`, the weights are plain. A token's experts differ, if there are enough."""
    experts, hidden, intermediate = sizes
    shapes = (2 * intermediate, hidden), (hidden, intermediate)
    weights: list[Any] = [
        random_weight(draw, formats[n], experts * rows, columns)
        if formats
        else draw.normal(experts, rows, columns, scale=max(columns, 1) ** -0.5)
        for n, (rows, columns) in enumerate(shapes)
    ]
    ids = draw.random.random((tokens, max(experts, top_k))).argsort()[:, :top_k] % experts
    return {
        "hidden_states": on_the_grid(draw, tokens, hidden),
        "w1": weights[0],
        "w2": weights[1],
        "topk_weights": draw.array(
            draw.random.random((tokens, top_k)) / max(top_k, 1), dtypes.float32
        ),
        "topk_ids": draw.array(ids, dtypes.int32),
    }


@cases_of("fused_moe")
def _cases(draw: InputGenerator) -> Iterator[Case]:
    for tokens, top_k, sizes in (
        (1, 2, Sizes(3, 41, 19)),
        (23, 3, Sizes(5, 70, 37)),
        (0, 2, Sizes(3, 8, 8)),
        (2, 2, Sizes(3, 8, 0)),
    ):
        arguments = moe_arguments(draw, None, tokens, top_k, sizes)
        arguments["topk_ids"][1::4, 1] = NO_EXPERT
        yield case(f"{tokens} x {top_k} of {tuple(sizes)}", **arguments)
    yield case("q4_0 and f16", **moe_arguments(draw, ("q4_0", "f16"), 9, 2, Sizes(3, 64, 21)))
    arguments = moe_arguments(draw, ("f32", "q8_0"), 1, 3, Sizes(2, 24, 64))
    # Rounding to int8 keeps a value that is alone among its 32.
    panels = arguments["w1"].data.view(np.float32).reshape(16, -1, PANEL)
    panels[1::2], panels[..., 1:] = 0, 0
    yield case("f32 and q8_0", **arguments, activation="gelu_tanh")


@variation_of("fused_moe")
def _variation(draw: FuzzGenerator) -> Case:
    formats = draw.option(None, (draw.option(*KINDS), draw.option(*_FLOAT_KINDS)))
    tokens, hidden, intermediate = draw.sizes(3, room=4)
    if formats and not (layout := FORMATS[formats[0]].layout).floats:
        hidden = -(-hidden // layout.block) * layout.block
    sizes = Sizes(draw.between(1, 6), hidden, intermediate)
    arguments = moe_arguments(draw, formats, tokens, draw.between(0, 4), sizes)
    ids = draw.indices(sizes.experts + 1, *arguments["topk_ids"].shape) + NO_EXPERT
    arguments["topk_ids"] = draw.array(ids, draw.option(dtypes.int32, dtypes.int64))
    return case("", **arguments, activation=draw.option(*ACTIVATIONS))


@workloads_of("fused_moe")
def _workloads(draw: InputGenerator) -> Iterator[Workload]:
    """A layer of granite-3.1-1b-a400m."""
    sizes, top_k = Sizes(32, 1024, 512), 8
    weights = 3 * sizes.hidden * sizes.intermediate
    for format in ("q4_0", "bf16"):
        layout = FORMATS[format].layout
        for tokens in (1, 16, 512):
            make = functools.partial(moe_arguments, draw, (format, format), tokens, top_k, sizes)
            chosen = min(tokens * top_k, sizes.experts)
            moved = chosen * weights * layout.block_bytes // (PANEL * layout.block)
            label = f"{tokens} x {top_k} of {tuple(sizes)}, {format}"
            yield Workload(label, make, 2 * tokens * top_k * weights, moved, cold=("w1", "w2"))
