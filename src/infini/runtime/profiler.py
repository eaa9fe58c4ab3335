"""Collects the time of each call, and of planning and compiling."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Literal

from infini.runtime import _launcher, reports
from infini.runtime.plan import Operands, Summary
from infini.runtime.reports import Event, Row

_MOST_EVENTS = 1_000_000
"""A trace ends after this many events, but the totals keep counting."""

ACTIVE: list["Profile"] = []


class Profile:
    """What `profile` returns. Its results can be read during its `with` block, or after."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        # Each key includes the thread's id, so that no two threads add to the same total.
        self._calls: dict[tuple[int, str, int, str], tuple[int, int, int, int]] = {}
        self._overheads: dict[tuple[int, str, str], int] = {}

    def __enter__(self) -> "Profile":
        if self in ACTIVE:
            raise RuntimeError("profile: this profile is already running")
        ACTIVE.append(self)
        _launcher.set_profiler(on_call)
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(ValueError):  # A fork may have ended the profile already.
            ACTIVE.remove(self)
        _launcher.set_profiler(None)
        # This is checked after clearing the hook, since another thread may be starting a profile.
        if ACTIVE:
            _launcher.set_profiler(on_call)

    def __str__(self) -> str:
        return reports.table(self.rows, self.planning, self.compiling)

    __repr__ = __str__

    @property
    def rows(self) -> list[Row]:
        """The totals for each operator, slot and set of shapes, the longest first."""
        rows = [
            Row(operator, slot, shapes, calls, nanoseconds / 1e9, moved, flops)
            for (_, operator, slot, shapes), (calls, nanoseconds, moved, flops) in (
                self._calls.copy().items()
            )
        ]
        return reports.merged(rows, lambda row: row.shapes)

    @property
    def planning(self) -> dict[str, float]:
        """The seconds spent planning each operator, apart from compiling."""
        return self._overhead("planning")

    @property
    def compiling(self) -> dict[str, float]:
        """The seconds spent tracing each CPU kernel, and compiling it or loading it from disk."""
        return self._overhead("compiling")

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes each call as an event in Chrome's JSON format, which Perfetto opens."""
        reports.write_chrome_trace(self._events.copy(), path)

    def _overhead(self, kind: str) -> dict[str, float]:
        seconds: dict[str, float] = {}
        for (_, its_kind, name), nanoseconds in self._overheads.copy().items():
            if its_kind == kind:
                seconds[name] = seconds.get(name, 0) + nanoseconds / 1e9
        return seconds

    def _add(self, event: Event, own_nanoseconds: int) -> None:
        if len(self._events) < _MOST_EVENTS:
            self._events.append(event)
        kind, name, thread, _, _, slot, shapes, moved, flops = event
        if kind == "call":
            old = self._calls.get((thread, name, slot, shapes), (0, 0, 0, 0))
            totals = old[0] + 1, old[1] + own_nanoseconds, old[2] + moved, old[3] + flops
            self._calls[thread, name, slot, shapes] = totals
        else:
            key = thread, kind, name
            self._overheads[key] = self._overheads.get(key, 0) + own_nanoseconds


def profile() -> Profile:
    """Returns a profile of the operator calls that any thread makes during its `with` block.

    The calls inside replayed recordings are included. Print the profile for a table, or call
    `export_chrome_trace(path)`.
    """
    return Profile()


def _end_all() -> None:
    for each in ACTIVE.copy():
        each.__exit__()


os.register_at_fork(after_in_child=_end_all)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.overhead = 0  # The nanoseconds that this thread's spans have counted so far.


_this_thread = _Thread()


def on_call(summary: Summary, operands: Operands, start: int, end: int) -> None:
    facts = summary.slot, summary.shapes, *summary.work(operands)
    event = Event("call", summary.name, threading.get_native_id(), start, end, *facts)
    for each in ACTIVE.copy():
        each._add(event, end - start)


@contextlib.contextmanager
def span(kind: Literal["planning", "compiling"], name: str) -> Iterator[None]:
    """Times work that precedes a call. A nested span's time is not counted twice."""
    start, before = time.monotonic_ns(), _this_thread.overhead
    try:
        yield
    finally:
        event = Event(kind, name, threading.get_native_id(), start, time.monotonic_ns())
        own = event.end - start - (_this_thread.overhead - before)
        _this_thread.overhead += own
        for each in ACTIVE.copy():
            each._add(event, own)
