"""The control groups through which a container limits the process."""

from collections.abc import Iterator
from pathlib import Path

ROOT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def folders(controller: str, root: Path = ROOT, membership: Path = MEMBERSHIP) -> Iterator[Path]:
    """Yields the folders of the process's control group and of its ancestors.

    For cgroup v2, `controller` is "".
    """
    own = Path()
    for line in read(membership).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controller in controllers.split(","):
            own = Path(group.lstrip("/"))
    return (root / controller / level for level in (own, *own.parents))


def read(path: Path) -> str:
    """Returns the text of a Linux kernel file, or "" where there is none."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
