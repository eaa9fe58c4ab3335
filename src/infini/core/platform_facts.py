"""A platform's Triton limits and toolchain, and the checks on what a vendor declares."""

import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, NoReturn

from infini.core import dtypes
from infini.core.errors import suggestion


class Toolchain(NamedTuple):
    """Where a vendor's SDK is, and what a host C++ compiler needs to build against it."""

    home_variable: str
    default_home: str
    late_includes: str = ""
    """A glob of the SDK's folders that must be searched after the compiler's own."""
    forced_header: str = ""
    """A header that is included before every host C++ source: an absolute path, or the name of one
    of our headers."""


class KernelLimits(NamedTuple):
    """What a Triton kernel may ask of a platform. The defaults are cautious."""

    tile: int = 1024
    """The number of elements that one program handles at a time in an elementwise kernel."""
    max_row: int = 8192
    """The longest row that one program holds at once."""
    warps: tuple[int, ...] = (1, 2, 4)
    max_programs: int = 65535
    """The most programs that one launch may have."""
    shared_memory: int = 64 << 10
    """The bytes of shared memory for one program, on the platform's smaller chips. A limit that the
    device itself reports takes precedence."""
    lacks: tuple[str, ...] = ()
    """The dtypes that kernels cannot load."""

    def fitting_warps(self, wanted: int) -> int:
        return max([count for count in self.warps if count <= wanted], default=self.warps[0])


LEAST_SHARED_MEMORY = 16 << 10
_BLOCKS = [2**power for power in range(8, 17)]
_WARPS = [2**power for power in range(7)]


def refuse(name: str, rule: str, got: object, kind: type[Exception] = ValueError) -> NoReturn:
    raise kind(f"Platform: `{name}` needs {rule}, got {got!r}")


def text(name: str, value: object, rule: str, holds: Any = bool) -> str:
    if not isinstance(value, str):
        refuse(name, rule, value, TypeError)
    if "\0" in value or not holds(value):
        refuse(name, rule, value)
    return value


def dotted_name(name: str, value: object, rule: str) -> str:
    return text(name, value, rule, lambda path: all(map(str.isidentifier, path.split("."))))


def limits(given: object) -> KernelLimits:
    result = KernelLimits(**_entries("limits", given, KernelLimits._fields))
    for key in ("tile", "max_row"):
        _integer(key, getattr(result, key), _BLOCKS, "a power of two from 256 to 65536")
    _integer("max_programs", result.max_programs, range(1, 2**31), "an int from 1 to 2^31 - 1")
    rule = "a number of bytes from 16384 to 2^31 - 1"
    _integer("shared_memory", result.shared_memory, range(LEAST_SHARED_MEMORY, 2**31), rule)

    rule = "a list of powers of two up to 64"
    for count in _items("warps", result.warps, rule) or refuse('limits["warps"]', rule, []):
        _integer("warps", count, _WARPS, rule)
    rule = 'a list of the names of dtypes, such as ["float64"]'
    for name in _items("lacks", result.lacks, rule):
        text('limits["lacks"]', name, rule, dtypes.BY_NAME.__contains__)
    return result._replace(warps=tuple(sorted(result.warps)), lacks=tuple(result.lacks))


def toolchain(given: object, own_headers: Collection[str]) -> Toolchain:
    entries = _entries("toolchain", given, Toolchain._fields)
    rules: dict[str, tuple[str, Any]] = {
        "home_variable": ('the name of a variable, such as "ACME_HOME"', str.isidentifier),
        "default_home": ("an absolute path", os.path.isabs),
        "late_includes": (
            "a glob relative to the SDK's home",
            lambda glob: not os.path.isabs(glob),
        ),
        "forced_header": (
            "an absolute path",
            lambda path: not path or os.path.isabs(path) or path in own_headers,
        ),
    }
    for key, (rule, holds) in rules.items():
        if key not in entries and key not in Toolchain._field_defaults:
            refuse("toolchain", f"the key {key!r}", given)
        value = entries.get(key, "")
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        entries[key] = text(f'toolchain["{key}"]', value, rule, holds)
    return Toolchain(**entries)


def _entries(name: str, given: object, keys: Collection[str]) -> dict[str, Any]:
    rule = f"a dict with keys among {', '.join(keys)}"
    if not isinstance(given, Mapping):
        refuse(name, rule, given, TypeError)
    for key in given:
        if key not in keys:
            raise ValueError(
                f"Platform: `{name}` needs {rule}, got {key!r}{suggestion(str(key), keys)}"
            )
    return dict(given)


def _integer(key: str, value: object, allowed: Collection[int], rule: str) -> None:
    if type(value) is not int or value not in allowed:
        refuse(f'limits["{key}"]', rule, value, ValueError if type(value) is int else TypeError)


def _items(key: str, value: object, rule: str) -> Collection[object]:
    if not isinstance(value, list | tuple | set | frozenset):
        refuse(f'limits["{key}"]', rule, value, TypeError)
    return value
