"""Sample calls of arithmetic on two tensors, or on a tensor and a number."""

from collections.abc import Iterator

from infini.samples import shapes
from infini.samples.generators import InputGenerator
from infini.samples.registry import FAMILIES, Case, Family, case, cases_of, workloads_of


def _pair_cases(draw: InputGenerator) -> Iterator[Case]:
    broadcasts = [((5, 1, 33), (4, 33)), ((6, 1), (1, 19)), ((), (3, 2))]
    for left, right in [*((shape, shape) for shape in shapes.ELEMENTWISE), *broadcasts]:
        yield case(f"{left} and {right}", input=draw.normal(*left), other=draw.normal(*right))


_pair_workloads = shapes.row_workloads(
    4096,
    lambda draw, *shape: {"input": draw.normal(*shape), "other": draw.normal(*shape)},
    *shapes.AWKWARD,
)
FAMILIES["arithmetic"] = Family(_pair_cases, _pair_workloads)


def _with_numbers(draw: InputGenerator) -> Iterator[Case]:
    yield from _pair_cases(draw)
    for number in (-3, *((0.375,) if draw.dtype.is_float else ())):
        yield case(f"the number {number}", input=draw.normal(5, 37), other=number)


cases_of("mul")(_with_numbers)


@cases_of("add")
def _add_cases(draw: InputGenerator) -> Iterator[Case]:
    yield from _with_numbers(draw)
    for alpha in (3.0, -2, *((0.375,) if draw.dtype.is_float else ())):
        yield case(f"alpha {alpha}", input=draw.normal(5, 37), other=draw.normal(37), alpha=alpha)


workloads_of("add", "mul")(_pair_workloads)
