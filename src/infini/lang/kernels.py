"""What a full kernel has beyond a formula: arrays, loops, branches and state."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple, TypeVar

from infini import jit
from infini.core import dtypes
from infini.core.dtypes import DType, int64
from infini.core.errors import InvalidArgument
from infini.jit.trace import TraceError, current
from infini.lang import blocks, values, vectors
from infini.lang.graphs import REDUCTIONS
from infini.lang.values import Operand, Value

_Item = TypeVar("_Item")
_UNROLLS = (1, 2, 4)


class Checks(Enum):
    """Which indices are compared with their array's shape."""

    ALL = "all"
    DATA = "those that come from a tensor's contents, a number or a variable"
    NONE = "none"


class Fault(NamedTuple):
    """An index outside an array. It reaches the caller within the 31 bits of a status."""

    line: int
    argument: int
    axis: int

    @property
    def status(self) -> int:
        return (min(self.line, 2**17 - 1) + 1) << 13 | self.argument << 6 | self.axis

    @classmethod
    def of(cls, status: int) -> Fault:
        return cls((status >> 13) - 1, status >> 6 & 127, status & 63)


@dataclasses.dataclass(frozen=True, eq=False)
class _Extent:
    """Stands for one iteration of `spans`. All the vectors that come from its span share it."""

    mask: jit.Value | None
    """The lanes that exist, in a row's last span. Sums and reductions leave out the others."""


def _shared(*extents: _Extent | None) -> _Extent | None:
    found = set(extents) - {None}
    if len(found) > 1:
        raise TraceError("the spans of two loops do not mix; use `lang.loop` for one of them")
    return found.pop() if found else None


class _Lanes(NamedTuple):
    """The handle of a value in a full kernel."""

    vector: jit.Value
    is_data: bool
    """Whether it depends on more than the shapes."""
    extent: _Extent | None = None
    factors: tuple[jit.Value, ...] = ()
    """Of a product, which a sum takes in one instruction."""

    @property
    def mask(self) -> jit.Value | None:
        return self.extent.mask if self.extent else None

    def filled(self, fill: float) -> jit.Value:
        return self.vector if self.mask is None else jit.select(self.mask, self.vector, fill)


class _Builder:
    def __init__(self, function: Callable[..., object], float_dtype: DType, checks: Checks) -> None:
        self.float_dtype, self.checks = float_dtype, checks
        self._file = function.__code__.co_filename
        self._history: list[tuple[str, str]] = []
        self._is_repeating = False

    def emit(self, primitive: str, dtype: DType, operands: list[_Lanes], detail: Any) -> _Lanes:
        self._history.append((primitive, repr(detail)))
        is_data = any(x.is_data for x in operands)
        if primitive in REDUCTIONS:
            (x,) = operands
            if primitive == "count":
                x, primitive = x._replace(vector=jit.constant(1, dtype, x.vector.lanes)), "sum"
            return _Lanes(vectors.folded(primitive, x.filled(vectors.IDENTITIES[primitive])), True)
        inputs = tuple(x.vector for x in operands)
        extent = _shared(*[x.extent for x in operands])
        return _Lanes(
            vectors.emit(primitive, dtype, inputs, detail, fast_math=False),
            is_data,
            extent,
            inputs if primitive == "multiply" and dtype.is_float else (),
        )

    def iterations(self, begin: Callable[[], Iterator[_Item]]) -> Iterator[_Item]:
        """Traces a loop, and then again to see that Python carries nothing between iterations.

        A name that the body reads and then rebinds would keep its first value in the kernel. In
        the second trace it holds a value from the wrong scope, or gives other instructions.
        """
        history, lines = self._history, current().lines
        start = len(history)
        yield from begin()
        if self._is_repeating:
            return
        middle, end, self._is_repeating = len(history), len(lines), True
        yield from begin()
        if history[start:middle] != history[middle:]:
            raise TraceError(
                "the body of a traced loop cannot change Python's own values from one iteration "
                "to the next; keep them in a `Variable`"
            )
        del history[middle:], lines[end:]
        self._is_repeating = False

    def line(self) -> int:
        """That of the kernel's own file which is being traced."""
        frame = inspect.currentframe()
        while frame and frame.f_code.co_filename != self._file:
            frame = frame.f_back
        return frame.f_lineno if frame else 0


def _builder(what: str) -> _Builder:
    found = values.builder()
    if not isinstance(found, _Builder):
        raise TraceError(f"{what} is for a full kernel, whose `infini.operator` has `tasks`")
    return found


def _lanes(operand: Operand, dtype: DType | None = None) -> _Lanes:
    (value,) = values.promoted(operand)
    handle: _Lanes = values.handle_of(values.converted(value, dtype or value.dtype))
    return handle


def _whole(what: str, operand: object) -> _Lanes:
    if isinstance(operand, numbers.Integral | Value):
        found = _lanes(operand)  # type: ignore[arg-type]
        if found.vector.dtype is int64 and found.vector.lanes == 1:
            return found
    hint = "; use `lang.spans` for a run of elements" * isinstance(operand, slice)
    raise TraceError(f"{what} needs to be one int, got {operand!r:.80}{hint}")


class Span:
    """Neighbouring elements of a last axis, from `spans`. Adding an int moves it along."""

    def __init__(self, span: jit.Span, is_data: bool, extent: _Extent) -> None:
        self._span, self._is_data, self._extent = span, is_data, extent

    def __add__(self, distance: Value | int) -> Span:
        moved = _whole("the distance by which a span moves", distance)
        return Span(self._span.moved(moved.vector), self._is_data or moved.is_data, self._extent)

    __radd__ = __add__

    def __sub__(self, distance: Value | int) -> Span:
        return self + -distance


class Array:
    """A tensor in a full kernel. It takes an int for each axis, or a span for the last."""

    def __init__(self, array: jit.Array, name: str, number: int, is_output: bool) -> None:
        self.dtype = array.dtype
        self.shape = tuple(Value(int64, _Lanes(jit.index(n), False)) for n in array.shape)
        self._array, self._name, self._number, self._is_output = array, name, number, is_output

    def __getitem__(self, where: Any) -> Value:
        indices, span = self._locate(where)
        vector = self._array[indices].to(values.held_as(self.dtype))
        return Value(vector.dtype, _Lanes(vector, True, span._extent if span else None))

    def __setitem__(self, where: Any, value: Operand) -> None:
        if not self._is_output:
            raise TraceError(f"`{self._name}` is an input; an output is `out` or ends in `_out`")
        indices, span = self._locate(where)
        found = _lanes(value, values.held_as(self.dtype))
        if span:
            _shared(span._extent, found.extent)
        elif found.extent:
            raise TraceError("one element cannot hold a span's values; reduce them, as `sum` does")
        self._array[indices] = found.vector

    def __iter__(self) -> Iterator[Value]:
        raise TraceError("Python cannot loop over an array; use `lang.loop` or `lang.spans`")

    def _locate(self, where: Any) -> tuple[tuple[jit.Value | jit.Span, ...], Span | None]:
        given = list(where or (0,)) if isinstance(where, tuple) else [where]
        if len(given) != len(self.shape):
            rule = f"an index for each of its {len(self.shape)} axes"
            raise TraceError(f"`{self._name}` needs {rule}, got {len(given)}")
        span = given.pop() if isinstance(given[-1], Span) else None
        indices: list[jit.Value | jit.Span] = []
        for axis, index in enumerate(given):
            if isinstance(index, Span):
                raise TraceError(f"only the last index of `{self._name}` may be a span")
            if isinstance(index, numbers.Integral) and index < 0:
                index = self.shape[axis] + index
            found = _whole(f"an index of `{self._name}`", index)
            self._check(axis, found.vector, 1, found.is_data)
            indices.append(found.vector)
        if span:
            start, lanes, length, _ = span._span
            self._check(len(given), start, lanes if length is None else length, span._is_data)
            indices.append(span._span)
        return tuple(indices), span

    def _check(self, axis: int, start: jit.Index, count: jit.Index, is_data: bool) -> None:
        builder = _builder("an array")
        if builder.checks is Checks.ALL or (builder.checks is Checks.DATA and is_data):
            start = jit.index(start)
            with jit.when((start < 0) | (start > jit.index(self._array.shape[axis]) - count)):
                current().leave(Fault(builder.line(), self._number, axis).status)


def loop(start: Value | int, stop: Value | int | None = None, step: int = 1) -> Iterator[Value]:
    """Like `range`, but the loop runs in the kernel and is not unrolled."""
    builder = _builder("`loop`")
    if not isinstance(step, numbers.Integral) or not 0 < abs(step) < 2**31:
        raise TraceError(f"the step of a loop needs to be a Python int other than 0, got {step!r}")
    bounds = (0, start) if stop is None else (start, stop)
    first, end = (_whole("the bound of a loop", bound) for bound in bounds)
    low, high = (first.vector, end.vector) if step > 0 else (end.vector, first.vector)
    # Counting the iterations keeps a bound near the end of int64 from wrapping the counter.
    last = (high - low - 1).to(dtypes.uint64) // abs(int(step))
    count = jit.select(high > low, jit.minimum(last, 2**62).to(int64) + 1, 0)
    for number in builder.iterations(lambda: jit.loop(count)):
        counter = first.vector + number * int(step)
        yield Value(int64, _Lanes(counter, first.is_data or end.is_data))


def spans(count: Value | int, unroll: int = 1) -> Iterator[Span]:
    """Loops over `count` elements in spans of `unroll` vector registers, and then over the rest.

    The body is compiled once for each width of span, so two or three times.
    """
    lanes = jit.lanes_of(_builder("`spans`").float_dtype)
    if type(unroll) is not int or unroll not in _UNROLLS:
        raise TraceError(f"`unroll` needs to be one of {_UNROLLS}, got {unroll!r:.80}")
    total = _whole("the count of `spans`", count)
    for span in jit.spans(jit.maximum(total.vector, 0), lanes, unroll):
        yield Span(span, total.is_data, _Extent(None if span.length is None else span.mask()))


def zeros(span: Span) -> Value:
    """A float zero for each element of the span, with which to start a `Variable`."""
    dtype = _builder("`zeros`").float_dtype
    if not isinstance(span, Span):
        raise TraceError(f"`zeros` needs a span, got {span!r:.80}")
    return Value(dtype, _Lanes(jit.constant(0, dtype, span._span.lanes), False, span._extent))


def when(condition: Value) -> contextlib.AbstractContextManager[None]:
    """The block of `with when(condition):` runs only if that one comparison holds."""
    _builder("`when`")
    found = _lanes(values.truth(condition))
    if found.vector.lanes > 1:
        raise TraceError("`when` needs one comparison; for a span's values use `where`")
    frame = inspect.currentframe()
    if frame and frame.f_back and (mistake := blocks.mistake_in(frame.f_back)):
        raise TraceError(mistake)
    return jit.when(found.vector)


def _check_scope(what: str, scope: int) -> None:
    if scope not in current().scopes:
        raise TraceError(
            f"a `{what}` is used outside the traced loop or branch that made it; make it before"
        )


class Variable:
    """State that a loop or a branch can change: assign to `value`. It keeps its first dtype."""

    def __init__(self, initial: Operand) -> None:
        _builder("`Variable`")
        self._first = _lanes(initial)
        self._variable, self._scope = jit.Variable(self._first.vector), current().scopes[-1]

    @property
    def value(self) -> Value:
        _check_scope("Variable", self._scope)
        vector = self._variable.value
        return Value(vector.dtype, _Lanes(vector, True, self._first.extent))

    @value.setter
    def value(self, new: Operand) -> None:
        _check_scope("Variable", self._scope)
        first, found = self._first.vector, _lanes(new)
        if found.vector.dtype.is_float and not first.dtype.is_float:
            raise TraceError(f"a variable of {first.dtype} cannot hold a float; start it with 0.0")
        if first.dtype is dtypes.bool_ and found.vector.dtype is not dtypes.bool_:
            raise TraceError("a variable of bool cannot hold an int; start it with 0")
        if found.extent not in (None, self._first.extent):
            raise TraceError(
                "a variable can hold only the span that it began with; start it with "
                "`lang.zeros(span)`, reduce the values first, or use `lang.Sum`"
            )
        self._variable.value = _lanes(new, first.dtype).vector


class Sum:
    """Adds up values and spans of them, in vector registers. 16-bit floats add up in float32."""

    def __init__(self, dtype: object = None) -> None:
        usual = _builder("`Sum`").float_dtype
        stored = usual if dtype is None else values.dtype_of(dtype)
        self._dtype = values.held_as(stored) if stored.is_float else int64
        self._vectors = jit.Sum(self._dtype)
        self._scalars = jit.Variable(jit.constant(0, self._dtype))
        self._scope = current().scopes[-1]

    def add(self, value: Operand) -> None:
        """Lanes beyond the end of a row do not count, whatever was computed from them."""
        _check_scope("Sum", self._scope)
        if _lanes(value).vector.dtype.is_float and not self._dtype.is_float:
            raise TraceError(f"a sum of {self._dtype} cannot take a float")
        found, sums = _lanes(value, self._dtype), self._vectors
        if found.vector.lanes < sums.lanes:  # One value, or a float32 sum in a float64 kernel.
            self._scalars.value += jit.reduce_sum(found.filled(0))
            return
        terms = found.factors if found.factors and found.mask is None else (found.filled(0),)
        pieces = (jit.split(x.broadcast(found.vector.lanes), sums.lanes) for x in terms)
        for number, (term, *factor) in enumerate(zip(*pieces, strict=True)):
            chain = sums.chains[number % len(sums.chains)]
            chain.value = jit.fma(term, factor[0], chain.value) if factor else term + chain.value

    def total(self) -> Value:
        """The sum of all that has been added so far."""
        _check_scope("Sum", self._scope)
        return Value(self._dtype, _Lanes(self._vectors.total() + self._scalars.value, True))


def trace_task(
    function: Callable[..., object],
    task: jit.Value,
    arguments: Mapping[str, object],
    outputs: tuple[str, ...],
    checks: Checks,
    is_count_data: bool,
) -> None:
    """Emits the function's body for one task. `is_count_data` if a number sets their count."""
    arrays = [x for x in arguments.values() if isinstance(x, jit.Array)]
    float_dtype = dtypes.working_float(*[array.dtype for array in arrays])

    def traced(number: int, name: str, value: object) -> object:
        if isinstance(value, jit.Array):
            return Array(value, name, number, name in outputs)
        if isinstance(value, jit.Value):
            value = value.to(float_dtype if value.dtype.is_float else int64)
            return Value(value.dtype, _Lanes(value, True))
        return value

    with values.building(_Builder(function, float_dtype, checks)):
        given = [traced(number, *item) for number, item in enumerate(arguments.items())]
        if function(Value(int64, _Lanes(task, is_count_data)), *given) is not None:
            message = "a kernel with `tasks` needs to write to its outputs and return nothing"
            raise InvalidArgument(TypeError, message)
