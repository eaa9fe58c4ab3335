"""How many threads CPU kernels use."""

import operator
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from infini.core import settings
from infini.runtime import _launcher

MAX_THREADS = 1024
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/self/stat.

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
    """The number of threads that a large CPU call made now, on this thread, would use."""
    return _launcher.thread_count()


def on_new_thread() -> None:
    """Called by the launcher before a Python thread's first threaded work."""
    if not _configured:
        _configure()
    # OpenMP's count is per thread, and torch hands its own to a new thread only when asked.
    if get_torch_threads := getattr(sys.modules.get("torch"), "get_num_threads", None):
        get_torch_threads()


def _configure() -> None:
    global _configured
    chosen = _chosen or min(settings.threads(), MAX_THREADS)
    if not _launcher.configure_threads(chosen, allowed_cpus(), _POOL_MAY_BE_DEAD):
        warnings.warn("libgomp.so.1 is not installed, so CPU kernels use one thread", stacklevel=2)
    _configured = True


def _forget_configuration() -> None:
    global _configured
    _configured = False


# Workers often narrow their affinity mask as they start.
os.register_at_fork(after_in_child=_forget_configuration)


def allowed_cpus(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The CPUs in the affinity mask, or the container's quota, rounded down, if that is less."""
    # With OMP_PROC_BIND, OpenMP has narrowed this thread's mask to its own place.
    pinned = os.environ.keys() & {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"}
    cpus = (os.cpu_count() or 1) if pinned else len(os.sched_getaffinity(0))
    return max(1, min([cpus, *_quotas(cgroups, membership)]))


def _quotas(cgroups: Path, membership: Path) -> Iterator[int]:
    groups = {Path()}
    for line in _read(membership).splitlines():
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        groups |= {group, *group.parents}
    for group in groups:
        old = cgroups / "cpu" / group
        limit = _read(cgroups / group / "cpu.max").split() or [
            _read(old / "cpu.cfs_quota_us").strip(),
            _read(old / "cpu.cfs_period_us").strip(),
        ]
        if len(limit) == 2 and all(map(str.isdecimal, limit)):
            yield int(limit[0]) // int(limit[1])


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _imported_after_fork_with_openmp() -> bool:
    """The launcher releases the pool before a fork, but only once it has been imported."""
    fields = _read(Path("/proc/self/stat")).rpartition(")")[2].split()
    forked = len(fields) > 6 and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    return forked and "/libgomp.so" in _read(Path("/proc/self/maps"))


_POOL_MAY_BE_DEAD = _imported_after_fork_with_openmp()
