"""Argument handling that `as_numpy` and `as_torch` share."""

from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any, NamedTuple

from infini.core.axes import is_contiguous
from infini.core.tensor import Library, Number, Overlap, Tensor
from infini.dispatch.call import Call
from infini.runtime.plan import Operands

Run = Callable[[Operands], None]


class Layout(Enum):
    """The strides that an adapter takes."""

    CONTIGUOUS = 0
    LAST_STRIDE_OF_1 = 1
    ANY = 2

    def fits(self, view: Tensor) -> bool:
        if self is Layout.LAST_STRIDE_OF_1:
            return view.strides[-1:] in ((), (1,))
        return self is Layout.ANY or is_contiguous(view)


class Passed(NamedTuple):
    """One of an adapter's arguments, as the planner knows it."""

    value: Any
    layout: Layout

    @property
    def operand(self) -> int | None:
        """The argument's index among the call's operands, or `None` for a constant."""
        source = self.value.argument if isinstance(self.value, Tensor) else self.value
        return getattr(source, "operand", None)

    def is_ready(self, call: Call, *libraries: Library) -> bool:
        """Whether the adapter can get the caller's own object: it comes from one of these
        libraries, and needs no copy or view."""
        value = self.value
        if isinstance(value, tuple):
            return not any(isinstance(item, Tensor | Number) for item in value)
        return not isinstance(value, Tensor) or (
            # The tensor must be the call's own, and not a view that a legacy operator made of one.
            value in call.tensors + call.pending
            and value.argument.library in libraries
            and value.argument.overlap == Overlap.NONE
            and not value.argument.private_format
            and self.layout.fits(value)
            and not may_be_conjugated(value)
        )


def map_values(function: Callable[[Any, Layout], Any], passed: Iterable[Passed]) -> tuple[Any, ...]:
    """Applies `function` to each value, including the items of lists. This is not a recursive
    closure, since that would keep tensors alive until the next garbage collection."""
    return tuple(
        map_values(function, (Passed(item, layout) for item in value))
        if isinstance(value, tuple)
        else function(value, layout)
        for value, layout in passed
    )


def may_be_conjugated(view: Tensor) -> bool:
    """Whether the tensor may be lazily conjugated. torch conjugates a complex tensor by setting a
    flag, which neither its memory nor the plan shows."""
    return view.argument.library == Library.TORCH and view.dtype.name.startswith("complex")
