"""The kinds of chip, each as a row of data, and the devices that tensors live on."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

from infini.core import settings


class Toolchain(NamedTuple):
    """A vendor's SDK, as a host C++ compiler needs it."""

    home_variable: str
    default_home: str
    late_includes: str = ""
    """A glob of folders in it that must be searched after the compiler's own."""
    forced_header: str = ""
    """A header of ours that precedes every host C++ source."""


# The folder with Neuware's half types also has a `stddef.h` that GCC cannot read.
_NEUWARE = Toolchain(
    "NEUWARE_HOME", "/usr/local/neuware", "lib/clang/*/include", "neuware_halves.h"
)


class Platform(NamedTuple):
    name: str
    device_type: str
    plugin: str | None = None
    """The module that teaches torch this device type."""
    is_build_of_torch: Callable[[Any], object] = lambda torch: True
    """Tells apart the platforms that share a device type. The first row that says yes wins."""
    toolchain: Toolchain | None = None


CPU = Platform("cpu", "cpu")
PLATFORMS = {
    platform.name: platform
    for platform in (
        CPU,
        Platform("iluvatar", "cuda", None, lambda torch: getattr(torch, "corex", False)),
        Platform("metax", "cuda", None, lambda torch: getattr(torch.version, "maca", None)),
        Platform("hygon", "cuda", None, lambda torch: hasattr(torch, "__hcu_version__")),
        Platform("amd", "cuda", None, lambda torch: torch.version.hip),
        Platform("nvidia", "cuda", toolchain=Toolchain("CUDA_HOME", "/usr/local/cuda")),
        Platform("cambricon", "mlu", "torch_mlu", toolchain=_NEUWARE),
        Platform("ascend", "npu", "torch_npu"),
        Platform("moore", "musa", "torch_musa"),
    )
}

# The launcher knows device types by number. The first two numbers are DLPack's.
DEVICE_TYPES = dict(enumerate(dict.fromkeys(row.device_type for row in PLATFORMS.values()), 1))
DEVICE_CODES = {name: code for code, name in DEVICE_TYPES.items()}


class Device(NamedTuple):
    type: str
    number: int

    def __str__(self) -> str:
        return "cpu" if self.type == "cpu" else f"{self.type}:{self.number}"


HOST = Device("cpu", 0)


@functools.cache
def find(name: str) -> Platform | None:
    """The platform that a platform name or torch device type stands for here, if it is present."""
    if name == "cpu":
        return CPU
    device_type = PLATFORMS[name].device_type if name in PLATFORMS else name
    rows = [row for row in PLATFORMS.values() if row.device_type == device_type]
    if not rows or not all(importlib.util.find_spec(m) for m in ("torch", rows[0].plugin) if m):
        return None
    torch = importlib.import_module("torch")
    if rows[0].plugin:
        importlib.import_module(rows[0].plugin)
    if not getattr(torch, device_type).is_available():
        return None
    platform = _overridden(rows) or next(row for row in rows if row.is_build_of_torch(torch))
    return platform if name in (device_type, platform.name) else None


def _overridden(rows: list[Platform]) -> Platform | None:
    name = settings.cuda_platform()
    if name and name not in PLATFORMS:
        raise ValueError(f"INFINI_OPS_PLATFORM needs one of {', '.join(PLATFORMS)}, got {name!r}")
    return next((row for row in rows if row.name == name), None)


def present() -> list[Platform]:
    return [platform for name in PLATFORMS if (platform := find(name))]


def accepted_names() -> list[str]:
    return list(dict.fromkeys(name for row in present() for name in (row.name, row.device_type)))
