"""The processors that kernels are compiled for."""

import contextlib
import functools
import platform
from collections.abc import Iterator, Set
from typing import NamedTuple

from infini.core import settings
from infini.core.dtypes import DType
from infini.jit import processor
from infini.jit.exclusive import exclusive


class Tuning(NamedTuple):
    """The properties of a processor that affect speed, but not which code it can run."""

    level1_bytes: int = 32 << 10
    level2_bytes: int = 512 << 10


class Target(NamedTuple):
    name: str
    architecture: str
    llvm_cpu: str
    """LLVM's name for a feature level. It is never a processor model, because a virtual machine may
    disable features that the model normally has."""
    vector_bytes: int
    registers: int
    features: frozenset[str] = frozenset()
    """The features that code may use beyond SSE2 or plain AArch64, in LLVM's names."""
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
_NEON = frozenset({"neon"})
_I8MM = _NEON | {"dotprod", "i8mm"}

TARGETS = {
    target.name: target
    for target in (
        Target("avx512-amx", "x86_64", "x86-64-v4", 64, 32, _AMX),
        Target("avx512-bf16", "x86_64", "x86-64-v4", 64, 32, _VNNI | {"avx512bf16"}),
        Target("avx512-vnni", "x86_64", "x86-64-v4", 64, 32, _VNNI),
        Target("avx512", "x86_64", "x86-64-v4", 64, 32, _AVX512),
        Target("avx-vnni", "x86_64", "x86-64-v3", 32, 16, _AVX2 | {"avxvnni"}),
        Target("avx2", "x86_64", "x86-64-v3", 32, 16, _AVX2),
        Target("x86-64", "x86_64", "x86-64", 16, 16),
        Target("neon-bf16", "aarch64", "generic", 16, 32, _I8MM | {"bf16"}),
        Target("neon-i8mm", "aarch64", "generic", 16, 32, _I8MM),
        Target("neon-dotprod", "aarch64", "generic", 16, 32, _NEON | {"dotprod"}),
        Target("neon", "aarch64", "generic", 16, 32, _NEON),
    )
}
"""All targets by name. Within each architecture, the best comes first."""

_override: Target | None = None


def supported(architecture: str, features: Set[str]) -> list[Target]:
    """Returns the targets that suit a processor with this machine's caches, the best first."""
    usual = Tuning()
    tuning = Tuning(
        processor.cache_bytes(1) or usual.level1_bytes,
        processor.cache_bytes(2) or usual.level2_bytes,
    )
    if not processor.prefers_bfloat16_dot(architecture, features):
        features = features - {"avx512bf16", "bf16"}
    return [
        target._replace(tuning=tuning)
        for target in TARGETS.values()
        if target.architecture == architecture and target.features <= features | _NEON
    ]


@functools.cache
@exclusive
def host_targets() -> list[Target]:
    return supported(platform.machine(), processor.features())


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
    """Makes new plans use `target`, in every thread, until the block ends. Existing plans are not
    affected."""
    global _override
    outer, _override = _override, target
    try:
        yield
    finally:
        _override = outer
