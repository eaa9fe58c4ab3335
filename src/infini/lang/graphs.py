"""Records a formula as a list of primitives, from which each back end makes its own code."""

import functools
import numbers
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.errors import InvalidArgument
from infini.lang import values
from infini.lang.values import Value

Formula = Callable[..., Any]
REDUCTIONS = ("sum", "max", "min", "count")


class Step(NamedTuple):
    primitive: str
    dtype: DType
    operands: tuple[int, ...]
    """The places of earlier steps."""
    detail: Any
    """A constant's value, an input's number, or the dtype that is rounded to."""


class Graph:
    """`inputs` are the dtypes of the operands that are known only when the kernel runs."""

    def __init__(self, inputs: list[DType]) -> None:
        self.inputs = inputs
        self.float_dtype = dtypes.working_float(*inputs)
        self.steps: list[Step] = []
        self.result = 0

    def emit(self, primitive: str, dtype: DType, operands: list[int], detail: Any) -> int:
        self.steps.append(Step(primitive, dtype, tuple(operands), detail))
        return len(self.steps) - 1

    def leading_to(self, place: int, past_reductions: bool = False) -> Iterator[tuple[int, Step]]:
        """The steps that this one needs, in order, ending with itself."""
        needed = {place}
        for earlier in range(place, -1, -1):
            step = self.steps[earlier]
            if earlier in needed and (past_reductions or step.primitive not in REDUCTIONS):
                needed.update(step.operands)
        return ((each, self.steps[each]) for each in sorted(needed))

    @functools.cached_property
    def reductions(self) -> list[int]:
        steps = self.leading_to(self.result, past_reductions=True)
        return [place for place, step in steps if step.primitive in REDUCTIONS]

    @functools.cached_property
    def rows(self) -> list[list[int]]:
        """For each reduction and then for the result, the inputs that are read along its row."""
        ends = [*(self.steps[place].operands[0] for place in self.reductions), self.result]
        return [
            [x.detail for _, x in self.leading_to(end) if x.primitive == "input"] for end in ends
        ]


@functools.cache
def trace(formula: Formula, *operands: Hashable) -> Graph:
    """Calls the formula with a traced value for each `DType`, and with the others as they are."""
    graph = Graph([x for x in operands if isinstance(x, DType)])
    with values.building(graph):
        inputs = (values.apply("input", dtype=x, detail=n) for n, x in enumerate(graph.inputs))
        result = formula(*[next(inputs) if isinstance(x, DType) else x for x in operands])
        if not isinstance(result, Value | numbers.Real):
            got = "None" if result is None else f"an object of type {type(result).__name__}"
            hint = "; a kernel that writes to `out` needs `tasks`" * (result is None)
            raise InvalidArgument(
                TypeError, f"a formula needs to return one value, got {got}{hint}"
            )
        graph.result = values.handle_of(*values.promoted(result))  # type: ignore[arg-type]
    return graph
