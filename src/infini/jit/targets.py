"""The processors that kernels are compiled for."""

import contextlib
import functools
import platform
from collections.abc import Iterator, Set
from pathlib import Path
from typing import NamedTuple

from infini.core import settings
from infini.core.dtypes import DType
from infini.jit.exclusive import exclusive


class Target(NamedTuple):
    name: str
    architecture: str
    llvm_cpu: str
    """A feature level, never a model: a virtual machine may mask what its model's name promises."""
    vector_bytes: int
    registers: int
    converts_float16: bool = True
    extensions: str = ""
    """LLVM's features beyond the level."""
    level1_bytes: int = 32 << 10
    level2_bytes: int = 512 << 10
    checked: bool = False
    """Whether every access is checked against its array's bounds."""

    @property
    def triple(self) -> str:
        return f"{self.architecture}-unknown-linux-gnu"

    @property
    def has_bfloat16(self) -> bool:
        """Whether it rounds to bfloat16, and multiplies pairs of them, in one instruction."""
        return "+avx512bf16" in self.extensions

    @property
    def has_byte_dots(self) -> bool:
        return "+avx512vnni" in self.extensions

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.size


_AVX2 = "sse3 ssse3 sse4.1 sse4.2 popcnt cx16 sahf avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512cd avx512dq avx512vl"
_VNNI = "+avx512vnni"

# Each target with the features that it needs, the best first.
_LEVELS = (
    # Only AMD has SSE4a. Intel's bfloat16 dot does no more than the FMAs that it replaces.
    (
        Target("avx512-bf16", "x86_64", "x86-64-v4", 64, 32, extensions=f"{_VNNI},+avx512bf16"),
        f"{_AVX512} avx512vnni avx512bf16 sse4a",
    ),
    (
        Target("avx512-vnni", "x86_64", "x86-64-v4", 64, 32, extensions=_VNNI),
        f"{_AVX512} avx512vnni",
    ),
    (Target("avx512", "x86_64", "x86-64-v4", 64, 32), _AVX512),
    (Target("avx2", "x86_64", "x86-64-v3", 32, 16), _AVX2),
    (Target("x86-64", "x86_64", "x86-64", 16, 16, converts_float16=False), ""),
    (Target("neon", "aarch64", "generic", 16, 32), ""),
)
TARGETS = {target.name: target for target, _ in _LEVELS}

_override: Target | None = None


def supported(architecture: str, features: Set[str]) -> list[Target]:
    """The targets that a processor can run, the best first."""
    return [
        target
        for target, needs in _LEVELS
        if target.architecture == architecture and features >= set(needs.split())
    ]


@functools.cache
@exclusive
def host_targets() -> list[Target]:
    from llvmlite import binding

    architecture = platform.machine()
    features = binding.get_host_cpu_features() if architecture == "x86_64" else {}
    level1, level2 = _cache_bytes(1), _cache_bytes(2)
    return [
        target._replace(
            level1_bytes=level1 or target.level1_bytes, level2_bytes=level2 or target.level2_bytes
        )
        for target in supported(architecture, {name for name in features if features[name]})
    ]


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
