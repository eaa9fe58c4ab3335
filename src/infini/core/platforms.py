"""The kinds of chip, each as a row of data, and the devices that tensors live on."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from infini.core import memory, settings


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


class KernelLimits(NamedTuple):
    """What a Triton kernel may ask of a platform."""

    tile: int = 2048
    """The elements that one program takes at a time in elementwise work."""
    max_row: int = 16384
    """The longest row that one program holds at once."""
    warps: tuple[int, ...] = (1, 2, 4, 8, 16)
    max_programs: int = 2**31 - 1
    """In one launch."""
    shared_memory: int = 64 << 10
    """In bytes, for one program, on the platform's smaller chips."""
    lacks: tuple[str, ...] = ()
    """The dtypes that kernels cannot load."""


_NO_FLOAT64 = ("float64",)
_NVIDIA = KernelLimits(shared_memory=99 << 10)
_HIP = KernelLimits(max_programs=2**22 - 1)  # A launch has fewer than 2**32 threads.
_ILUVATAR = KernelLimits(1024, 8192, (1, 2, 4, 8), lacks=_NO_FLOAT64)
_METAX = KernelLimits(2048, 8192, (1, 2, 4, 8))
_MOORE = KernelLimits(1024, 8192, (1, 2, 4), lacks=_NO_FLOAT64)
_CAMBRICON = KernelLimits(8192, 8192, (1,), 65535, lacks=_NO_FLOAT64)
_ASCEND = KernelLimits(
    2048, 4096, (4,), 65535, lacks=("float64", "uint8", "uint16", "uint32", "uint64")
)


class Platform(NamedTuple):
    name: str
    device_type: str
    plugin: str | None = None
    """The module that teaches torch this device type."""
    is_build_of_torch: Callable[[Any], object] = lambda torch: True
    """Tells apart the platforms that share a device type. The first row that says yes wins."""
    toolchain: Toolchain | None = None
    limits: KernelLimits = _NVIDIA


CPU = Platform("cpu", "cpu")
PLATFORMS = {
    platform.name: platform
    for platform in (
        CPU,
        Platform("iluvatar", "cuda", None, lambda t: getattr(t, "corex", False), limits=_ILUVATAR),
        Platform("metax", "cuda", None, lambda t: getattr(t.version, "maca", 0), limits=_METAX),
        Platform("hygon", "cuda", None, lambda t: hasattr(t, "__hcu_version__"), limits=_HIP),
        Platform("amd", "cuda", None, lambda t: t.version.hip, limits=_HIP),
        Platform("nvidia", "cuda", toolchain=Toolchain("CUDA_HOME", "/usr/local/cuda")),
        Platform("cambricon", "mlu", "torch_mlu", toolchain=_NEUWARE, limits=_CAMBRICON),
        Platform("ascend", "npu", "torch_npu", limits=_ASCEND),
        Platform("moore", "musa", "torch_musa", limits=_MOORE),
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
OWN_DEVICE = "infini"
"""The torch device type that `infini.register_device` adds."""


@functools.cache
def find(name: str) -> Platform | None:
    """The platform that a platform name or torch device type stands for here, if it is present."""
    if name == "cpu":
        return CPU
    device_type = PLATFORMS[name].device_type if name in PLATFORMS else name
    rows = [row for row in PLATFORMS.values() if row.device_type == device_type]
    if not rows or not all(importlib.util.find_spec(m) for m in ("torch", rows[0].plugin) if m):
        return None
    memory.require_for_torch()
    torch = importlib.import_module("torch")
    if rows[0].plugin:
        importlib.import_module(rows[0].plugin)
    if not getattr(torch, device_type).is_available():
        return None
    platform = _overridden(rows) or next(row for row in rows if row.is_build_of_torch(torch))
    return platform if name in (device_type, platform.name) else None


def override() -> str:
    """The platform that the user says torch's `cuda` device is, or nothing."""
    name = settings.cuda_platform()
    if name and name not in PLATFORMS:
        raise ValueError(f"INFINI_OPS_PLATFORM needs one of {', '.join(PLATFORMS)}, got {name!r}")
    return name


def _overridden(rows: list[Platform]) -> Platform | None:
    name = override()
    return next((row for row in rows if row.name == name), None)


def known() -> Mapping[str, Platform]:
    """Every row by its name, whether or not the platform is present."""
    return PLATFORMS


def each_present() -> Iterator[Platform]:
    """The CPU comes first, and nothing is imported to find it."""
    yield CPU
    yield from filter(None, (find(name) for name in known() if name != CPU.name))


def present() -> list[Platform]:
    return list(each_present())


def accepted_names() -> list[str]:
    return list(dict.fromkeys(name for row in present() for name in (row.name, row.device_type)))
