"""Detects the host processor's features, its cache sizes, and which instructions are fast on it."""

import contextlib
import ctypes
import platform
from collections.abc import Set
from pathlib import Path

from infini.core import settings

_CPU = Path("/sys/devices/system/cpu/cpu0")
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_CAPABILITIES = {"dotprod": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13), "bf16": (_AT_HWCAP2, 14)}
"""For each feature, its entry and bit in the auxiliary vector. Linux sets the bit if every core has
the feature."""
_APPLE = 0x61


def features() -> set[str]:
    """Returns this processor's features, in LLVM's names."""
    return _arm_features() if platform.machine() == "aarch64" else _x86_features()


def _arm_features() -> set[str]:
    """Reads the features from the auxiliary vector. LLVM would read /proc/cpuinfo, which a sandbox
    may lack and which under qemu describes the host."""
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return {name for name, (entry, bit) in _ARM_CAPABILITIES.items() if getauxval(entry) >> bit & 1}


def _x86_features() -> set[str]:
    from llvmlite import binding

    present = {name for name, has in binding.get_host_cpu_features().items() if has}
    if "amx-tile" in present and not _may_use_amx():
        present.remove("amx-tile")
    return present


def _may_use_amx() -> bool:
    """Asks Linux to enable AMX for the whole process, and returns whether it did.

    AMX raises the minimum size of a signal stack, so Linux refuses if a thread has a smaller one.
    No request is made if `INFINI_OPS_CPU` selects another instruction set.
    """
    if settings.instruction_set() not in ("", "avx512-amx"):
        return False
    request = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return not ctypes.CDLL(None).syscall(*request)


def prefers_bfloat16_dot(architecture: str, features: Set[str]) -> bool:
    """Whether the bfloat16 dot product beats FMAs. On Intel's and Apple's cores it does not."""
    if architecture == "x86_64":
        return "sse4a" in features  # Only AMD has it.
    with contextlib.suppress(OSError, ValueError):
        return int((_CPU / "regs/identification/midr_el1").read_text(), 16) >> 24 != _APPLE
    return True


def cache_bytes(level: int) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        for cache in (_CPU / "cache").glob("index*"):
            found, kind, size = ((cache / n).read_text().strip() for n in ("level", "type", "size"))
            if int(found) == level and kind != "Instruction":
                return int(size.removesuffix("K")) << 10
    return None
