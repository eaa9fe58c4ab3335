"""Sample calls of the operators on packed weights."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from infini.contracts.packed import ACTIVATIONS, LARGEST_ACTIVATION_CODE
from infini.core import dtypes
from infini.formats.layout import PANEL, RECORD, Minimum
from infini.formats.packed import PackedWeight
from infini.formats.table import BY_GGUF_TYPE, FORMATS
from infini.samples.generators import Array, FuzzGenerator, InputGenerator
from infini.samples.registry import Case, Workload, case, cases_of, variation_of, workloads_of

KINDS = (
    *(row.name for row in BY_GGUF_TYPE.values()),
    *("int4_g128_bfloat16", "uint4_g64_float16", "uint8_g256_float32", "uint3_g32_float16"),
    "fp8_g128",
)
"""Formats that between them take every path of the kernels."""


def random_weight(draw: InputGenerator, format: str, rows: int, columns: int) -> PackedWeight:
    """Has codes from their whole range, and scales that make a product's sums about 1."""
    layout = FORMATS[format].layout
    panels, size = shape = layout.data_shape(rows, columns)
    data = np.frombuffer(bytearray(draw.random.bytes(panels * size)), np.uint8).reshape(shape)
    blocks = data.reshape(panels, size // layout.block_bytes, layout.block_bytes)
    typical = max(columns, 1) ** -0.5

    def put(start: int, values: Array) -> None:
        blocks[..., start : start + values.shape[-1] * values.itemsize] = values.view(np.uint8)

    def factors(size: float, dtype: dtypes.DType) -> Array:
        return draw.array(draw.random.uniform(-size, size, (*blocks.shape[:2], PANEL)), dtype)

    if layout.floats:
        count, scale = layout.block * PANEL, 1 if layout.scale else typical
        put(
            layout.header_bytes,
            draw.normal(*blocks.shape[:2], count, scale=scale, dtype=layout.floats),
        )
    else:
        typical *= 4 / layout.largest_code / 2 ** max(layout.group_scale_bits - 1, 0)
    if layout.scale is dtypes.uint8:
        put(0, (np.log2(abs(factors(typical, dtypes.float32)) + typical) + 128).astype(np.uint8))
    elif layout.scale:
        put(0, factors(typical, layout.scale))
    if layout.minimum is Minimum.ZERO_POINT:
        blocks[..., layout.minimum_at : layout.header_bytes] &= layout.largest_code
    elif layout.minimum is not Minimum.NONE:
        put(layout.minimum_at, factors(typical * layout.largest_code / 4, dtypes.float16))
    return PackedWeight(data, None, format, rows, columns)


def on_the_grid(draw: InputGenerator, *shape: int) -> Array:
    """Activations that rounding to int8 leaves as they are, so that all slots agree on them."""
    top = LARGEST_ACTIVATION_CODE
    codes = draw.random.integers(-top, top + 1, (*shape[:-1], -(-shape[-1] // RECORD), RECORD))
    codes[..., 5] = draw.random.choice([-top, top], codes.shape[:-1])
    values = codes * 2.0 ** draw.random.integers(-8, -5, (*codes.shape[:-1], 1))
    return draw.array(values.reshape(*shape[:-1], codes.shape[-2] * RECORD)[..., : shape[-1]])


def _linear_arguments(
    draw: InputGenerator, format: str, tokens: tuple[int, ...], rows: int, columns: int
) -> dict[str, Any]:
    weight = random_weight(draw, format, rows, columns)
    return {"input": on_the_grid(draw, *tokens, columns), "weight": weight}


@cases_of("quantized_linear")
def _linear_cases(draw: InputGenerator) -> Iterator[Case]:
    for tokens, rows, columns in (((), 5, 32), ((0,), 16, 64), ((3,), 9, 0), ((2, 11), 77, 1184)):
        arguments = _linear_arguments(draw, "q4_0", tokens, rows, columns)
        yield case(f"q4_0, {tokens} x {rows} x {columns}", **arguments)
    yield case("q6_k", **_linear_arguments(draw, "q6_k", (2,), 40, 512), bias=draw.normal(40))
    yield case("bf16", **_linear_arguments(draw, "bf16", (1,), 33, 75))
    finish = {"activation": "silu", "gate": draw.normal(9, 48), "residual": draw.normal(9, 48)}
    yield case("gated", **_linear_arguments(draw, "q4_k", (9,), 48, 256), bias=None, **finish)
    arguments = _linear_arguments(draw, "uint4_g64_float16", (3,), 20, 128)
    order = draw.distinct(128, 128, dtype=dtypes.int32)
    arguments["input"][:, order] = arguments["input"].copy()
    yield case(
        "reordered", input=arguments["input"], weight=arguments["weight"]._replace(order=order)
    )


def _varied_weight(draw: FuzzGenerator, rows: int, columns: int) -> PackedWeight:
    format, is_reordered = draw.option(*KINDS), draw.option(False, False, False, True)
    layout = FORMATS[format].layout
    columns = columns if layout.floats else -(-columns // layout.block) * layout.block
    order = draw.distinct(columns, columns, dtype=dtypes.int32) if is_reordered else None
    return random_weight(draw, format, rows, columns)._replace(order=order)


@variation_of("quantized_linear")
def _linear_variation(draw: FuzzGenerator) -> Case:
    tokens, rows, columns = draw.sizes(3, room=16)
    weight = _varied_weight(draw, rows, columns)
    leading = draw.option((tokens,), (tokens,), (2, tokens // 2))
    arguments = {"input": draw.normal(*leading, weight.columns), "weight": weight}
    arguments["bias"] = draw.option(None, draw.normal(rows))
    if draw.option(False, True):
        arguments["activation"] = draw.option(None, *ACTIVATIONS)
        for name in ("gate", "residual"):
            arguments[name] = draw.option(None, draw.normal(*leading, rows))
    return Case("", arguments)


@workloads_of("quantized_linear")
def _linear_workloads(draw: InputGenerator) -> Iterator[Workload]:
    rows, columns = 8192, 2048
    for format in ("q4_0", "q4_k", "q6_k", "q8_0", "bf16"):
        for tokens in (1, 4, 8, 16, 512):
            make = functools.partial(_linear_arguments, draw, format, (tokens,), rows, columns)
            label = f"{tokens} x {rows} x {columns}, {format}"
            yield Workload(label, make, 2 * tokens * rows * columns, cold=("weight",))


@cases_of("quantized_embedding")
def _embedding_cases(draw: InputGenerator) -> Iterator[Case]:
    for format, shape, columns in (("q8_0", (), 96), ("q4_k", (3, 7), 512), ("f16", (0,), 5)):
        weight = random_weight(draw, format, 50, columns)
        yield case(f"{format}, {shape}", input=draw.indices(50, *shape), weight=weight)
    weight = random_weight(draw, "fp8_g128", 20, 150)
    weight = weight._replace(order=draw.distinct(150, 150, dtype=dtypes.int32))
    ids = draw.indices(20, 9, dtype=dtypes.int32)
    yield case("reordered", input=ids, weight=weight, out=draw.output(9, 150))


@variation_of("quantized_embedding")
def _embedding_variation(draw: FuzzGenerator) -> Case:
    tokens, rows, columns = draw.sizes(3, room=4)
    weight = _varied_weight(draw, rows + 1, columns)
    out = draw.output(tokens, weight.columns)
    return case("", input=draw.indices(weight.rows, tokens), weight=weight, out=out)
