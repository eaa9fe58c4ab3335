"""Runs LLVM on one thread at a time, with enough free memory, and safe from signal handlers.

llvmlite takes its lock, and hands objects over to LLVM, in Python code. An exception from a signal
handler at such a point leaves the lock held, or an object with two owners. Only the main thread
runs signal handlers, so LLVM runs on a thread of its own. That also gives LLVM a large stack,
whatever the caller's is. If no thread can be started, LLVM runs on the caller's thread.
"""

import _thread
import functools
import os
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from infini.core import memory
from infini.core.memory import MIB
from infini.runtime.forking import delays_fork, llvm_lock

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_STACK_BYTES = 8 * MIB
_HEAP_BYTES = 128 * MIB
"""The memory that glibc maps for a thread's heap. Without a heap, each allocation takes a page."""
_LIBRARY_BYTES = 192 * MIB
"""The address space needed to load LLVM, which maps 153 MiB on x86-64."""
_WORKING_BYTES = 32 * MIB
_START_SECONDS = 2.0

# Callers take turns, so that they do not all count on the same free memory.
_turn = _thread.RLock()
os.register_at_fork(after_in_child=_turn._at_fork_reinit)  # type: ignore[attr-defined]


def exclusive(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    @functools.wraps(function)
    def run(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        def locked() -> _Result:
            with llvm_lock:
                return function(*arguments, **keywords)

        if sys.is_finalizing():  # No other thread will ever run again.
            if not llvm_lock.acquire(blocking=False):
                raise RuntimeError("Python is shutting down, and has stopped a thread inside LLVM")
            _require_room()
            return locked()
        is_nested = llvm_lock._is_owned()  # type: ignore[attr-defined]
        return locked() if is_nested else _in_turn(locked)

    return run


def _bytes_needed(on_main_thread: bool) -> tuple[int, int]:
    """Returns the bytes that compiling will write, and the bytes that it will only map."""
    library = 0 if "llvmlite.binding" in sys.modules else _LIBRARY_BYTES
    stack, heap = (0, 0) if on_main_thread else (_STACK_BYTES, _HEAP_BYTES)
    return _WORKING_BYTES + stack, library + heap


def _require_room() -> None:
    written, mapped = _bytes_needed(on_main_thread=_thread.get_native_id() == os.getpid())
    memory.require(written, "for the kernel compiler", mapped)


@delays_fork
def _in_turn(function: Callable[[], _Result]) -> _Result:
    with _turn:
        if memory.has_room(*_bytes_needed(on_main_thread=False)):
            return _on_another_thread(function)
        _require_room()
        return function()


def _on_another_thread(function: Callable[[], _Result]) -> _Result:
    """Calls `function` on a new thread, or on this one if the new thread fails to start. Raw locks
    are used because `threading`, like llvmlite, is not safe from exceptions in signal handlers."""
    result: _Result
    error: BaseException | None = None
    running, claim = _thread.allocate_lock(), _thread.allocate_lock()

    def run() -> None:
        nonlocal result, error
        # While this lock is held, a finaliser that runs on this thread counts as a nested call, so
        # it never waits for `_turn`, which the caller holds.
        with llvm_lock:
            if claim.acquire(blocking=False):
                try:
                    result = function()
                except BaseException as raised:
                    error = raised
                running.release()

    running.acquire()
    if not _start(run):
        return function()
    while not running.acquire(timeout=_START_SECONDS):
        # A thread that has no memory for its first frame dies silently, so take over its work.
        if claim.acquire(blocking=False):
            return function()
    if error is None:
        return result
    try:
        raise error
    finally:
        error = None  # This breaks a cycle: the error's traceback refers to this frame.


def _start(function: Callable[[], None]) -> bool:
    with llvm_lock:
        usual_bytes = _thread.stack_size(_STACK_BYTES)
        try:
            _thread.start_new_thread(function, ())
        except RuntimeError:  # Python is shutting down, or the process may have no more threads.
            return False
        finally:
            _thread.stack_size(usual_bytes)
    return True
