"""Loops and branches that happen at run time, and the variables that carry values out of them.

Python's own `for`, `if` and lists act at trace time: they unroll and specialise.
"""

import contextlib
from collections.abc import Callable, Iterator

from infini.jit.memory import Span
from infini.jit.trace import TraceError, current
from infini.jit.values import Index, Value, emit, index, unify


class Variable:
    """A value that can change at run time. It keeps its first type, and lives in a register."""

    def __init__(self, initial: Value | int) -> None:
        self._like = index(initial) if isinstance(initial, int) else initial
        trace = current()
        self._slot = trace.fresh("%variable")
        trace.variables.append(f"  {self._slot} = alloca {self._like.type}")
        self.value = self._like

    @property
    def value(self) -> Value:
        like = self._like
        return emit(like.dtype, like.lanes, f"load {like.type}, ptr {self._slot}")

    @value.setter
    def value(self, new: Value | float) -> None:
        new, like = unify(new, self._like)
        if like.lanes != self._like.lanes:
            raise TraceError(f"a variable of {self._like.lanes} lanes cannot hold {new.lanes}")
        current().emit(f"store {new.type} {new.ref}, ptr {self._slot}")


def loop_while(condition: Callable[[], Value]) -> Iterator[None]:
    trace = current()
    head, body, done = (trace.fresh(name) for name in ("head", "body", "done"))
    trace.emit(f"br label %{head}")
    trace.begin_block(head)
    trace.emit(f"br i1 {condition().ref}, label %{body}, label %{done}")
    trace.begin_block(body)
    trace.open_scope()
    yield
    trace.scopes.pop()
    trace.emit(f"br label %{head}")
    trace.begin_block(done)


def loop(start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
    """Traces a run-time loop, with arguments like those of `range`. The step must be positive."""
    start, end = (0, start) if stop is None else (start, stop)
    counter = Variable(index(start))
    for _ in loop_while(lambda: counter.value < end):
        now = counter.value
        yield now
        counter.value = emit(now.dtype, 1, f"add nsw i64 {now.ref}, {index(step).ref}")


@contextlib.contextmanager
def _branch(condition: str, taken_if: bool) -> Iterator[None]:
    trace = current()
    body, done = trace.fresh("then"), trace.fresh("done")
    first, second = (body, done) if taken_if else (done, body)
    trace.emit(f"br i1 {condition}, label %{first}, label %{second}")
    trace.begin_block(body)
    trace.open_scope()
    yield
    trace.scopes.pop()
    trace.emit(f"br label %{done}")
    trace.begin_block(done)
    trace.last_condition = (condition, len(trace.lines)) if taken_if else None


def when(condition: Value) -> contextlib.AbstractContextManager[None]:
    if condition.type != "i1":
        raise TraceError("`when` needs a scalar comparison; for a vector use `select`")
    return _branch(condition.ref, True)


def otherwise() -> contextlib.AbstractContextManager[None]:
    last = current().last_condition
    if last is None or last[1] != len(current().lines):
        raise TraceError("`otherwise` must directly follow a `when`")
    return _branch(last[0], False)


def stop() -> None:
    """Ends this task."""
    current().leave(0)


def fail() -> None:
    """Ends the whole call: no later step of its plan runs."""
    current().leave(1)


def spans(count: Index, lanes: int, unroll: int = 1, paired: bool = False) -> Iterator[Span]:
    """Yields spans that cover `count` elements: first of `lanes * unroll` elements, then of
    `lanes`, and then a masked tail.

    The loop's body is traced once for each of the three. Only the unrolled spans are `paired`.
    """
    done: Index = 0
    for width in dict.fromkeys((lanes * unroll, lanes)):
        end = count & -width
        if not (isinstance(end, int) and isinstance(done, int) and end == done):
            for start in loop(done, end, width):
                yield Span(start, width, paired=paired and width > lanes)
        done = end
    rest = count - done
    if isinstance(rest, Value):
        with when(rest > 0):
            yield Span(done, lanes, rest)
    elif rest:
        yield Span(done, lanes, rest)
