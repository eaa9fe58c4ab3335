"""LLVM is used by one thread at a time, and never where an interrupt can land.

llvmlite takes its lock, and hands objects over to LLVM, in Python code. An exception from a signal
handler in the midst of that leaves the lock held, or an object with two owners. Only the main
thread runs signal handlers, so this work gets a thread of its own. That also gives LLVM a large
stack, whatever the caller's is.
"""

import _thread
import atexit
import functools
import os
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_STACK_BYTES = 8 << 20

_lock = threading.RLock()
# A child must not inherit the lock, or LLVM's state, from the middle of a compile.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@atexit.register
def _wait_for_llvm() -> None:
    """Its static objects must not be destroyed under a compile that an interrupt left running."""
    with _lock:
        pass


def exclusive(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    @functools.wraps(function)
    def run(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        def locked() -> _Result:
            with _lock:
                return function(*arguments, **keywords)

        is_nested = _lock._is_owned()  # type: ignore[attr-defined]
        return locked() if is_nested else _on_another_thread(locked)

    return run


def _on_another_thread(function: Callable[[], _Result]) -> _Result:
    """With bare locks, since `threading` has the same weakness as llvmlite."""
    results: list[_Result] = []
    errors: list[BaseException] = []
    running = _thread.allocate_lock()

    def run() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)
        running.release()

    running.acquire()
    if not _start(run):
        return function()
    running.acquire()
    if errors:
        raise errors.pop()
    return results[0]


def _start(function: Callable[[], None]) -> bool:
    with _lock:
        usual_bytes = _thread.stack_size(_STACK_BYTES)
        try:
            _thread.start_new_thread(function, ())
        except RuntimeError:  # Python is shutting down, or the process may have no more threads.
            return False
        finally:
            _thread.stack_size(usual_bytes)
    return True
