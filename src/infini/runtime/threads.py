"""Decides how many threads CPU kernels use."""

import operator
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from infini.core import cgroups, settings
from infini.runtime import _launcher, torch_layout

MAX_THREADS = _launcher.MAX_THREADS
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/self/stat.
_GET_NUM_THREADS = "_ZN2at15get_num_threadsEv"
"""The symbol of `at::get_num_threads`. OpenMP's thread count is per thread, and torch applies its
own count to a new thread only in this function."""

_chosen = 0
_configured = False


def set_num_threads(count: int | None) -> None:
    """Sets the number of threads that CPU kernels use, for the whole process.

    `None` restores the default, which is to follow `torch.set_num_threads` or `OMP_NUM_THREADS`,
    within the CPUs that the process may use. torch's own count is left alone.
    """
    global _chosen
    if count is not None and not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(f"the number of threads needs to be 1 to {MAX_THREADS}, got {count}")
    _chosen = count or 0
    _configure()


def get_num_threads() -> int:
    """Returns the number of threads that a large CPU call would use if this thread made it now."""
    return _launcher.thread_count()


def reconsider() -> None:
    """Has the thread count recomputed before the next parallel work, as after importing torch."""
    global _configured
    _configured = False
    _launcher.set_greeter(_greet)


def _greet() -> None:
    """The launcher calls this before each thread's first threaded work."""
    if not _configured:
        _configure()


def _configure() -> None:
    global _configured
    _launcher.configure_threads(
        _chosen or min(settings.threads(), MAX_THREADS),
        _openmp_count("OMP_NUM_THREADS"),
        min(allowed_cpus(), _openmp_count("OMP_THREAD_LIMIT")),
        os.environ.get("OMP_WAIT_POLICY", "").strip().lower() == "passive",
        _openmp_stack(),
        torch_layout.address_of(sys.modules.get("torch"), _GET_NUM_THREADS),
    )
    _configured = True


def _openmp_count(variable: str) -> int:
    """Returns the thread count in an OpenMP variable, or `MAX_THREADS` if it holds none.

    As OpenMP does, this takes the first entry of a list and ignores an invalid value.
    """
    text = os.environ.get(variable, "").partition(",")[0].strip()
    count = int(text) if text.isdecimal() and len(text) < 10 else 0
    return min(count or MAX_THREADS, MAX_THREADS)


def _openmp_stack() -> int:
    """Returns the stack size set for OpenMP in bytes, or 0. A setting with no unit is in KiB."""
    text = os.environ.get("OMP_STACKSIZE") or os.environ.get("GOMP_STACKSIZE", "")
    size = re.fullmatch(r"\s*(\d{1,12})\s*([bkmg]?)\s*", text.lower())
    return int(size[1]) << 10 * "bkmg".index(size[2] or "k") if size else 0


def allowed_cpus(root: Path = cgroups.ROOT, membership: Path = cgroups.MEMBERSHIP) -> int:
    """Returns the number of CPUs in the affinity mask, capped by the container's CPU quota.

    The quota is rounded down.
    """
    cpus = _launcher.find_openmp() or len(os.sched_getaffinity(0))
    return max(1, min([cpus, *_quotas(root, membership)]))


def _quotas(root: Path, membership: Path) -> Iterator[int]:
    """Yields the quotas of the process's group and of those above it, in cgroup v2 and v1."""
    for controller, files in (
        ("", ["cpu.max"]),
        ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]),
    ):
        for folder in cgroups.folders(controller, root, membership):
            limit = " ".join(cgroups.read(folder / name) for name in files).split()
            if len(limit) == 2 and all(map(str.isdecimal, limit)):
                yield int(limit[0]) // int(limit[1])


def _imported_after_fork_with_openmp() -> bool:
    """Whether this process was forked without `exec`, and has GNU OpenMP loaded.

    OpenMP's threads may then be lost. Our runtime releases them before a fork, but only if it was
    imported before that fork.
    """
    fields = cgroups.read(Path("/proc/self/stat")).rpartition(")")[2].split()
    forked = len(fields) > 6 and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    return forked and "/libgomp" in cgroups.read(Path("/proc/self/maps"))


if _imported_after_fork_with_openmp():
    _launcher.openmp_is_lost()
reconsider()
os.register_at_fork(after_in_child=reconsider)  # Workers often narrow their affinity as they start.
