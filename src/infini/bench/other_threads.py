"""Puts the worker threads of linked libraries on equal terms with ours."""

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from infini.core import memory

_COUNT_VARIABLES = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
_LONGEST_SPIN_SECONDS = 0.5


@contextlib.contextmanager
def limited_to(count: int) -> Iterator[None]:
    """Libraries read these variables as they load. An OpenBLAS that has loaded is told directly."""
    if memory.limit() is not None:  # OpenBLAS ends the process if a thread's buffer cannot be had.
        yield
        return
    before = {name: os.environ.get(name) for name in _COUNT_VARIABLES}
    counts = {library: library.openblas_get_num_threads() for library in _loaded_openblas()}
    try:
        os.environ.update(dict.fromkeys(_COUNT_VARIABLES, str(count)))
        for library in counts:
            library.openblas_set_num_threads(count)
        yield
    finally:
        for library, old_count in counts.items():
            library.openblas_set_num_threads(old_count)
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _loaded_openblas() -> list[ctypes.CDLL]:
    try:
        return [ctypes.CDLL("libopenblas.so.0", os.RTLD_NOLOAD)]
    except OSError:
        return []


def wait_until_idle() -> bool:
    """Waits while other threads spin, as workers do after a call. Returns whether they stopped."""
    deadline = time.monotonic() + _LONGEST_SPIN_SECONDS
    while _any_is_running():
        if time.monotonic() > deadline:
            return False
    return True


def _any_is_running() -> bool:
    own = str(threading.get_native_id())
    for path in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # The thread has ended.
            if path.parent.name != own and path.read_bytes().rpartition(b") ")[2][:1] == b"R":
                return True
    return False
