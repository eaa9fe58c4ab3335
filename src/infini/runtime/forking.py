"""Makes a fork, and process exit, wait for other threads that are running our code.

Both leave only one thread running. Whatever the other threads held then stays held: the lock of a
half-imported module, the lock of a `cached_property`, or LLVM's state. So both first wait for the
threads that are doing such work, and keep other threads from starting it.

A thread announces the work by adding itself to a set, and takes no lock. A lock could deadlock
against an import lock, and Ctrl-C in a fork handler could leave it held.
"""

import _thread
import atexit
import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

# These modules take a lock before a fork, and such handlers run in reverse order of registration.
# Importing them first makes theirs run after ours. Otherwise they would hold a lock that the thread
# we wait for may need, or, if that thread imported them during the wait, release a lock that they
# had not taken.
with contextlib.suppress(RuntimeError):  # The first import fails once the main thread has ended.
    import concurrent.futures.thread  # noqa: F401
    import logging  # noqa: F401

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# Every wait has a timeout, since the awaited thread may need a lock that the waiting one holds.
_FORK_SECONDS = 30.0
_EXIT_SECONDS = 5.0
_GIVE_WAY_SECONDS = 1.0
_POLL_SECONDS = 0.001

_working: set[int] = set()
_stopping: set[int] = set()
"""The threads that are about to fork, or to end the process."""

llvm_lock = _thread.RLock()
"""Held while LLVM is in use. A fork waits for this lock last, and with no timeout."""


def delays_fork(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes a fork wait for a function that may import a module or take a lock."""

    @functools.wraps(function)
    def run(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        thread = _thread.get_ident()
        if thread in _working:
            return function(*arguments, **keywords)
        try:
            _working.add(thread)
            if _stopping:
                _give_way(thread)
            return function(*arguments, **keywords)
        finally:
            # Python checks for signals only after this call, so Ctrl-C cannot skip it.
            _working.discard(thread)

    return run


def _give_way(thread: int) -> None:
    if sys.is_finalizing() and _working != {thread}:
        raise RuntimeError("Python is shutting down, and has stopped a thread inside InfiniOps")
    deadline = time.monotonic() + _GIVE_WAY_SECONDS
    while _stopping and thread not in _stopping and time.monotonic() < deadline:
        _working.discard(thread)
        time.sleep(_POLL_SECONDS)
        _working.add(thread)


def _wait_for_other_threads(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        _stopping.add(_thread.get_ident())  # Another thread's fork may have emptied the set.
        if _working <= _stopping or time.monotonic() > deadline:
            return
        time.sleep(_POLL_SECONDS)


class _AfterExitHandlers:
    """Waits for other threads when it is destroyed, which happens after all exit handlers have run.

    `atexit` releases the handlers' arguments after the last handler, even those of handlers that
    were registered too late to run. Daemon threads keep working until then, so a handler may wait
    for one.
    """

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # If there is a calling frame, this is not an exit but `atexit._clear()`, as in a child
        # process of `multiprocessing`.
        if not is_finalizing() and sys._getframe().f_back is None:
            _wait_for_other_threads(_EXIT_SECONDS)
            # The lock is never released, because `exit` destroys LLVM's static objects.
            llvm_lock.acquire()


atexit.register(id, _AfterExitHandlers())

# The handlers that run after a fork are C functions, which Ctrl-C cannot interrupt.
os.register_at_fork(
    before=llvm_lock.acquire, after_in_parent=llvm_lock.release, after_in_child=llvm_lock.release
)
os.register_at_fork(after_in_child=_working.clear)
os.register_at_fork(
    before=lambda: _wait_for_other_threads(_FORK_SECONDS),
    after_in_parent=_stopping.clear,
    after_in_child=_stopping.clear,
)
