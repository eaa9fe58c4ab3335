"""What the operators of `infini.operator` accept, and the outputs that they give."""

import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Arguments, Definition, named_parameters
from infini.core.dtypes import DType
from infini.core.errors import InvalidArgument
from infini.core.tensor import Number, Shape, Tensor
from infini.lang import graphs
from infini.lang.graphs import Graph
from infini.lang.kernels import Checks

MOST_TASKS = 2**48
Axes = tuple[str | int, ...]
"""A declared shape: for each axis a size, or the name of one."""


def _tensors(values: Iterable[object]) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor)]


def _result_dtype(inputs: Sequence[Tensor]) -> DType:
    """Returns the float inputs' dtype if they agree, and otherwise one that holds them all."""
    kinds = {x.dtype for x in inputs if x.dtype.is_float} or {inputs[0].dtype}
    return kinds.pop() if len(kinds) == 1 else dtypes.working_float(*kinds)


def _broadcast(tensors: Sequence[Tensor], axes: slice = slice(None)) -> Shape:
    shape: Shape = ()
    for number, tensor in enumerate(tensors):
        both = checks.broadcast(shape, tensor.shape[axes])
        if both is None:
            others = " and ".join(f"`{x.name}` {x.shape}" for x in tensors[:number])
            checks.refuse(tensor.name, f"a shape that broadcasts with {others}", tensor.shape)
        shape = both
    return shape


@dataclasses.dataclass(frozen=True, eq=False)
class UsersFormula(Definition):
    """An elementwise formula, or a row-wise one if it has reductions."""

    def graph(self, operands: Sequence[object]) -> Graph:
        """Traces the formula, with every tensor and number in the dtype of the computation."""
        dtype = dtypes.working_float(*[x.dtype for x in _tensors(operands)])
        kinds = [dtype if isinstance(x, Tensor | Number) else x for x in operands]
        return graphs.trace(self.function, *kinds)

    def check(self, /, **arguments: Any) -> None:
        *operands, out = arguments.values()
        tensors = _tensors(operands)
        if not tensors:
            raise InvalidArgument(TypeError, "a formula needs a tensor as an input, got none")
        checks.floats(*tensors)
        graph = self.graph(operands)
        shape = _broadcast(tensors, slice(-1) if graph.reductions else slice(None))
        if graph.reductions:
            inputs = [x for x in operands if isinstance(x, Tensor | Number)]
            rows = [_tensors(inputs[n] for n in row) for row in graph.rows]
            widths = [_broadcast(row, slice(-1, None)) for row in rows]
            shape += widths[-1] or (1,)
        checks.output(out, shape, _result_dtype(tensors), also=dtypes.FLOATS)


@dataclasses.dataclass(frozen=True, eq=False)
class FullKernel(Definition):
    tasks: Callable[..., object] | int
    shapes: dict[str, Axes] | None
    checks: Checks

    @functools.cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.signature if parameter.type == "out")

    @functools.cached_property
    def is_count_data(self) -> bool:
        """Whether the count of tasks depends on a number that can change from call to call."""
        names = () if isinstance(self.tasks, int) else named_parameters(self.tasks) or ()
        return any(p.name in names and p.type in ("float", "~int") for p in self.signature)

    def checks_for(self, values: Sequence[object]) -> Checks:
        """Returns the accesses to check. An empty tensor needs all of them checked, since a kernel
        may assume that each axis has a first element."""
        is_empty = any(0 in tensor.shape for tensor in _tensors(values))
        return Checks.ALL if is_empty and self.checks is Checks.DATA else self.checks

    def check(self, /, **arguments: Any) -> None:
        tensors = _tensors(arguments.values())
        inputs = [x for x in tensors if x.name not in self.outputs]
        for tensor in tensors:
            checks.dtype_in(tensor, dtypes.REALS)
        for parameter in self.signature:
            if parameter.type == "~int" and arguments[parameter.name] is not None:
                checks.within(arguments[parameter.name], *checks.integer_range(dtypes.int64))
        if self.shapes is None:
            # Without `shapes` an omitted output gets no shape, so `Call` reports it as missing.
            return
        sizes = self._sizes([x for x in tensors if not x.argument.is_pending])
        for out in (x for x in tensors if x.argument.is_pending):
            axes = self.shapes[out.name]
            if all(isinstance(axis, int) or axis in sizes for axis in axes):
                shape = tuple(axis if isinstance(axis, int) else sizes[axis] for axis in axes)
                checks.output(out, shape, _result_dtype(inputs or tensors))

    def _sizes(self, tensors: Sequence[Tensor]) -> dict[str, int]:
        """Returns the size for each name in `shapes`, and checks every tensor against them."""
        sizes: dict[str, int] = {}
        if self.shapes is None:
            return sizes
        for tensor in tensors:
            axes = self.shapes[tensor.name]
            shown = [f"{axis} = {sizes[axis]}" if axis in sizes else str(axis) for axis in axes]
            for axis, size in zip(axes, tensor.shape, strict=False):
                if isinstance(axis, str):
                    sizes.setdefault(axis, size)
            expected = tuple(axis if isinstance(axis, int) else sizes.get(axis) for axis in axes)
            if tensor.shape != expected:
                checks.refuse(tensor.name, f"shape ({', '.join(shown)})", tensor.shape)
        return sizes

    def count_tasks(self, values: Sequence[object]) -> int:
        if isinstance(self.tasks, int):
            return self.tasks
        known: Arguments = dict(zip((p.name for p in self.signature), values, strict=True))
        known |= self._sizes(_tensors(values))
        given = [_plain(known.get(name)) for name in named_parameters(self.tasks) or ()]
        count: Any = self.tasks(*given)
        if not hasattr(count, "__index__") or not 0 <= operator.index(count) <= MOST_TASKS:
            checks.refuse("tasks", "to return an int from 0 to 2^48", f"{count!r:.80}")
        return operator.index(count)


def _plain(value: object) -> object:
    if isinstance(value, Tensor):
        return types.SimpleNamespace(shape=value.shape)
    return value.pinned() if isinstance(value, Number) else value
