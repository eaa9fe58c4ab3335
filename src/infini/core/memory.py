"""The end of memory. Native libraries abort there, so we look for room before entering one."""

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
"""What a lack of memory can be raised as. `shortage` tells whether it was the cause."""

# The dynamic loader's words, which come with no error number.
_LOADER_FAILURES = ("failed to map segment", "cannot map zero-fill", "cannot allocate memory")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Spares code that allocates its outputs the page faults of getting memory anew."""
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
    """Whether the process may map `size` more bytes to write, and `unwritten` more, as for the code
    of a library, which `ulimit -d` does not count. No page is touched."""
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
    """Its import can abort when memory runs out, and cannot be repeated after it has failed."""
    if "torch" in sys.modules or limit() is None:
        return
    if (spec := importlib.util.find_spec("torch")) and spec.origin:
        libraries = Path(spec.origin).parent.glob("lib/*.so")
        require(128 * MIB, "to import torch", sum(path.stat().st_size for path in libraries))


def limit() -> int | None:
    """The bytes that `ulimit -v` or `ulimit -d` allows, whichever is less."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((size for size in limits if size != resource.RLIM_INFINITY), default=None)


def total() -> int:
    """The bytes of the machine's memory, or what a container or `ulimit` allows, if less."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, limit() or sys.maxsize]
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        texts = (cgroups.read(folder / name).strip() for folder in cgroups.folders(controller))
        sizes += map(int, filter(str.isdecimal, texts))
    return min(sizes)


def blame(operator: str, error: Exception) -> NoReturn:
    """Raises a `MemoryError` that names the operator, or `error` if it has another cause."""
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
