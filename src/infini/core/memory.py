"""Checks for free memory, recognises out-of-memory errors, and tunes the allocator.

Native libraries abort when memory runs out, so we check that there is enough before calling one.
"""

import ctypes
import errno
import functools
import importlib.util
import mmap
import os
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from infini.core import cgroups

MIB = 1 << 20

SYMPTOMS = (MemoryError, ImportError, OSError, SystemError)
"""The exceptions that a lack of memory can cause. `shortage` tells whether it was the cause."""

# The dynamic loader reports a lack of memory with these messages, and with no error number.
_LOADER_FAILURES = ("failed to map segment", "cannot map zero-fill", "cannot allocate memory")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Makes glibc keep all freed memory, so that newly allocated outputs cause no page faults."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def keep_some_freed_memory() -> None:
    """Has glibc keep up to 62 MiB of freed memory, unless the program has set its limits itself.

    glibc keeps twice the largest block of under 32 MiB that was ever freed. With less, one layer's
    activations are returned to the system, and the next layer takes page faults to get them back.
    Freeing such a block changes no setting, and is harmless with another allocator.
    """
    library = ctypes.CDLL(None)
    library.malloc.restype, library.free.argtypes = ctypes.c_void_p, (ctypes.c_void_p,)
    library.free(library.malloc(ctypes.c_size_t(31 * MIB)))


def prefer_huge_pages(address: int, size: int) -> None:
    """Asks Linux to back fresh memory with huge pages, as NumPy does for its large arrays.

    Otherwise a kernel that fills the memory takes a page fault for every 4 KiB.
    """
    if madvise := _madvise():
        skipped = -address % mmap.PAGESIZE
        madvise(address + skipped, (size - skipped) & -mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


@functools.cache
def _madvise() -> Callable[[int, int, int], int] | None:
    is_declined = os.environ.get("THP_MEM_ALLOC_ENABLE") == "0"  # This is torch's own switch.
    if is_declined or not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    madvise = ctypes.PyDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return madvise


def has_room(size: int, unwritten: int = 0) -> bool:
    """Whether the process can map `size` more writable bytes and `unwritten` more read-only ones.

    Read-only memory, such as a library's code, does not count towards `ulimit -d`. No page is
    touched.
    """
    try:
        with (
            mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE),
            mmap.mmap(-1, max(unwritten, 1), mmap.MAP_PRIVATE, mmap.PROT_READ),
        ):
            return True
    except (OSError, MemoryError):
        return False


def require(size: int, purpose: str, unwritten: int = 0) -> None:
    if not has_room(size, unwritten):
        raise MemoryError(f"cannot allocate {-(-(size + unwritten) // MIB)} MiB {purpose}")


def require_for_torch() -> None:
    """Raises `MemoryError` if `ulimit` leaves too little memory to import torch.

    That import can abort when memory runs out, and cannot be repeated after it has failed.
    """
    if "torch" in sys.modules or limit() is None:
        return
    if (spec := importlib.util.find_spec("torch")) and spec.origin:
        libraries = Path(spec.origin).parent.glob("lib/*.so")
        require(128 * MIB, "to import torch", sum(path.stat().st_size for path in libraries))


def limit() -> int | None:
    """Returns the lower of `ulimit -v` and `ulimit -d` in bytes, or `None` if neither is set."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((size for size in limits if size != resource.RLIM_INFINITY), default=None)


def total() -> int:
    """Returns the machine's memory in bytes, or the container's or `ulimit`'s limit if lower."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, limit() or sys.maxsize]
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        texts = (cgroups.read(folder / name).strip() for folder in cgroups.folders(controller))
        sizes += map(int, filter(str.isdecimal, texts))
    return min(sizes)


def blame(operator: str, error: Exception) -> NoReturn:
    """Raises a `MemoryError` naming the operator if memory ran out, and otherwise `error`."""
    if cause := shortage(error):
        raise MemoryError(f"{operator}: {cause}") from None
    raise error


def shortage(error: BaseException | None) -> str | None:
    """Describes the lack of memory that led to `error`, or returns `None` if none did."""
    while error is not None:
        if isinstance(error, MemoryError):
            return str(error) or "out of memory"
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            return "out of memory"
        # Python itself loses the exception in some places where an allocation fails.
        if isinstance(error, SystemError) and not has_room(16 * MIB):
            return "out of memory"
        if isinstance(error, ImportError | OSError) and limit() is not None:
            for line in reversed(str(error).splitlines()):
                if any(words in line.lower() for words in _LOADER_FAILURES):
                    return f"out of memory: {line}"
        error = error.__context__
    return None
