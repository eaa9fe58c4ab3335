"""Sample calls that many operators share."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from infini.samples.generators import InputGenerator
from infini.samples.registry import Case, Workload

# The shapes cover a scalar, an empty tensor, a partial vector alone, several tasks with a
# remainder, and a high rank.
ELEMENTWISE = ((), (0, 4), (13,), (3, 67), (37, 3420), (2, 1, 3, 1, 2, 2, 1, 5))
ROWS = ((7,), (0, 8), (3, 64), (2, 3, 77), (41, 3420), (2, 2, 3, 5))
AWKWARD = ((77, 3420), (300, 576))
"""Benchmark shapes from small models, whose rows and widths are not powers of two."""


def unary_cases(**attributes: object) -> Callable[[InputGenerator], Iterator[Case]]:
    def cases(draw: InputGenerator) -> Iterator[Case]:
        for shape in ELEMENTWISE:
            yield Case(str(shape), {"input": draw.normal(*shape, scale=3), **attributes})

    return cases


def timed_rows(draw: InputGenerator) -> tuple[int, ...]:
    return (1, 16, 128, 2048, *draw.more_rows)


def workload(make: Callable[..., dict[str, Any]], draw: InputGenerator, *shape: int) -> Workload:
    """Returns a workload labelled with the shape, whose arguments are `make(draw, *shape)`."""
    return Workload(" x ".join(map(str, shape)), functools.partial(make, draw, *shape))


def row_workloads(
    width: int, make: Callable[[InputGenerator, int, int], dict[str, Any]], *others: tuple[int, ...]
) -> Callable[[InputGenerator], Iterator[Workload]]:
    """Returns a maker of workloads: each of `timed_rows` at this width, and then `others`."""
    return lambda draw: (
        workload(make, draw, *shape)
        for shape in (*((rows, width) for rows in timed_rows(draw)), *others)
    )


def unary_arguments(**attributes: object) -> Callable[..., dict[str, Any]]:
    return lambda draw, *shape: {"input": draw.normal(*shape), **attributes}


def unary_workloads(
    width: int = 4096, **attributes: object
) -> Callable[[InputGenerator], Iterator[Workload]]:
    return row_workloads(width, unary_arguments(**attributes), *AWKWARD)
