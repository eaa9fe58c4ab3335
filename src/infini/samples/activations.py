"""Sample calls of the activations."""

from collections.abc import Iterator

import numpy as np

from infini.samples import shapes
from infini.samples.generators import Array, InputGenerator
from infini.samples.registry import FAMILIES, Case, Family, Workload, case, cases_of, workloads_of


def _large(draw: InputGenerator) -> Array:
    """Returns values whose `exp` overflows float32, but whose squares still fit float16."""
    return np.array([[-250, -100, -30, 30, 100, 250]], draw.dtype.numpy)


def _unary_cases(draw: InputGenerator, **options: object) -> Iterator[Case]:
    yield from shapes.unary_cases(**options)(draw)
    if draw.dtype.is_float:
        yield case("large values", input=_large(draw), **options)


FAMILIES["activations"] = Family(_unary_cases, shapes.unary_workloads())


def _cases_for_each(draw: InputGenerator, *approximations: str) -> Iterator[Case]:
    for approximate in approximations:
        for plain in _unary_cases(draw, approximate=approximate):
            yield plain._replace(label=f"{approximate!r}, {plain.label}")


cases_of("gelu")(lambda draw: _cases_for_each(draw, "none", "tanh"))


@workloads_of("gelu")
def _gelu_workloads(draw: InputGenerator) -> Iterator[Workload]:
    for approximate in ("none", "tanh"):
        for plain in shapes.unary_workloads(approximate=approximate)(draw):
            yield plain._replace(label=f"{plain.label}, {approximate}")


cases_of("gelu_infinilm")(lambda draw: _cases_for_each(draw, "none", ""))
cases_of("gelutanh_infinilm")(shapes.unary_cases())


_GATED_SHAPES = [(*rows, 2 * width) for *rows, width in shapes.ROWS]
_gated_workloads = shapes.row_workloads(
    14336, lambda draw, rows, width: {"input": draw.normal(rows, 2 * width)}, *shapes.AWKWARD
)


@cases_of("silu_and_mul")
def _silu_and_mul_cases(draw: InputGenerator) -> Iterator[Case]:
    # The inputs lie from 0 to 1, because the float32 tolerance of about one rounding assumes so.
    yield from (case(str(shape), input=draw.uniform(*shape)) for shape in _GATED_SHAPES)
    yield case("large values", input=np.hstack([_large(draw), draw.uniform(1, 6)]))


workloads_of("silu_and_mul")(_gated_workloads)


@cases_of("swiglu")
def _swiglu_cases(draw: InputGenerator) -> Iterator[Case]:
    for shape in shapes.ELEMENTWISE:
        yield case(str(shape), input=draw.uniform(*shape), gate=draw.uniform(*shape))


workloads_of("swiglu")(
    shapes.row_workloads(
        14336,
        lambda draw, *shape: {"input": draw.normal(*shape), "gate": draw.normal(*shape)},
        *shapes.AWKWARD,
    )
)


def _gated_gelu_cases(draw: InputGenerator) -> Iterator[Case]:
    return (case(str(shape), input=draw.normal(*shape, scale=2)) for shape in _GATED_SHAPES)


cases_of("gelu_and_mul", "gelu_tanh_and_mul")(_gated_gelu_cases)
workloads_of("gelu_and_mul", "gelu_tanh_and_mul")(_gated_workloads)
