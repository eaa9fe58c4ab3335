"""The processors that kernels are compiled for."""

import contextlib
import ctypes
import functools
import platform
from collections.abc import Iterator, Set
from pathlib import Path
from typing import NamedTuple

from infini.core import settings
from infini.core.dtypes import DType
from infini.jit.exclusive import exclusive


class Tuning(NamedTuple):
    """What makes code quick on a processor, as opposed to what it can run."""

    level1_bytes: int = 32 << 10
    level2_bytes: int = 512 << 10
    prefers_bfloat16_dot: bool = True
    """Whether the bfloat16 dot instruction, if there is one, beats the FMAs that it replaces."""


class Target(NamedTuple):
    name: str
    architecture: str
    llvm_cpu: str
    """A feature level, never a model: a virtual machine may mask what its model's name promises."""
    vector_bytes: int
    registers: int
    features: frozenset[str] = frozenset()
    """What code may use beyond the architecture's baseline, in LLVM's names."""
    tuning: Tuning = Tuning()
    checked: bool = False
    """Whether every access is checked against its array's bounds."""

    def has(self, *features: str) -> bool:
        return self.features.issuperset(features)

    @property
    def triple(self) -> str:
        return f"{self.architecture}-unknown-linux-gnu"

    @property
    def llvm_features(self) -> str:
        return ",".join(f"+{feature}" for feature in sorted(self.features))

    @property
    def converts_float16(self) -> bool:
        return self.architecture == "aarch64" or self.has("f16c")

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.size


_SSE4 = frozenset({"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cx16", "sahf"})
_AVX2 = _SSE4 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_VNNI = _AVX512 | {"avx512vnni"}
_AMX = _VNNI | {"amx-tile", "amx-int8", "amx-bf16"}

TARGETS = {
    target.name: target
    for target in (
        Target("avx512-amx", "x86_64", "x86-64-v4", 64, 32, _AMX),
        Target("avx512-bf16", "x86_64", "x86-64-v4", 64, 32, _VNNI | {"avx512bf16"}),
        Target("avx512-vnni", "x86_64", "x86-64-v4", 64, 32, _VNNI),
        Target("avx512", "x86_64", "x86-64-v4", 64, 32, _AVX512),
        Target("avx2", "x86_64", "x86-64-v3", 32, 16, _AVX2),
        Target("x86-64", "x86_64", "x86-64", 16, 16),
        Target("neon", "aarch64", "generic", 16, 32),
    )
}
"""The best comes first."""

_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18
_override: Target | None = None


def supported(architecture: str, features: Set[str]) -> list[Target]:
    """Returns the targets that suit a processor with this machine's caches, the best first."""
    tuning = _tuning(features)
    if not tuning.prefers_bfloat16_dot:
        features = features - {"avx512bf16"}
    return [
        target._replace(tuning=tuning)
        for target in TARGETS.values()
        if target.architecture == architecture and target.features <= features
    ]


@functools.cache
@exclusive
def host_targets() -> list[Target]:
    from llvmlite import binding

    architecture = platform.machine()
    features = binding.get_host_cpu_features() if architecture == "x86_64" else {}
    present = {name for name in features if features[name]}
    if "amx-tile" in present and not _may_use_amx():
        present.remove("amx-tile")
    return supported(architecture, present)


def _may_use_amx() -> bool:
    """Asks Linux, for the whole process. That raises the least size of a signal stack, so it
    refuses if a thread has a smaller one, and we do not ask under a cap."""
    if settings.instruction_set() not in ("", "avx512-amx"):
        return False
    request = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return not ctypes.CDLL(None).syscall(*request)


def _tuning(features: Set[str]) -> Tuning:
    usual = Tuning()
    return Tuning(
        _cache_bytes(1) or usual.level1_bytes,
        _cache_bytes(2) or usual.level2_bytes,
        # Only AMD has SSE4a. Intel's bfloat16 dot does no more than the FMAs that it replaces.
        prefers_bfloat16_dot="sse4a" in features,
    )


def _cache_bytes(level: int) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
            found, kind, size = ((cache / n).read_text().strip() for n in ("level", "type", "size"))
            if int(found) == level and kind != "Instruction":
                return int(size.removesuffix("K")) << 10
    return None


@functools.cache
def _default_target() -> Target:
    targets, cap = host_targets(), settings.instruction_set()
    names = [name for name in TARGETS if TARGETS[name].architecture == targets[0].architecture]
    if cap and cap not in names:
        raise ValueError(f"INFINI_OPS_CPU needs one of {', '.join(names)}, got {cap!r}")
    allowed = names[names.index(cap) :] if cap else names
    return next(t for t in targets if t.name in allowed)._replace(checked=settings.checked())


def current_target() -> Target:
    return _override or _default_target()


@contextlib.contextmanager
def using_target(target: Target) -> Iterator[None]:
    """New plans use `target` meanwhile, in every thread. Plans already made stay as they are."""
    global _override
    outer, _override = _override, target
    try:
        yield
    finally:
        _override = outer
