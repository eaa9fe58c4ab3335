"""Asks the dynamic loader what it would load, which runs none of a library's code."""

import ctypes
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

_RTLD_DI_LINKMAP = 2
_SECONDS = 60


class _LinkMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


def find(soname: str) -> Path | None:
    """Returns the file for a soname, or `None`. As for the dynamic loader, a library that the
    process has already loaded comes first."""
    found = _loaded(soname) or _trace(soname).get(soname)
    return Path(found) if found else None


def missing_dependencies(file: Path) -> list[str]:
    return [] if _loaded(str(file)) else [name for name in _not_found(file) if not _loaded(name)]


@functools.cache
def _not_found(file: Path) -> list[str]:
    return [name for name, found in _trace(str(file)).items() if not found]


def _loaded(name: str) -> str | None:
    try:
        handle = ctypes.c_void_p(ctypes.CDLL(name, os.RTLD_NOLOAD)._handle)
    except OSError:
        return None
    link_map = ctypes.POINTER(_LinkMap)()
    ctypes.CDLL("libdl.so.2").dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    return os.fsdecode(link_map.contents.name)


def _trace(name: str) -> dict[str, str | None]:
    """The file of each soname that loading `name` takes, found as `ldd` finds it."""
    variables = {**os.environ, "LD_TRACE_LOADED_OBJECTS": "1", "LD_PRELOAD": name}
    try:
        child = subprocess.run(
            [sys.executable or "/bin/sh", "-c", ""],
            env=variables,
            capture_output=True,
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise TimeoutError(f"the loader gives no answer about {name}") from error
    lines = re.findall(
        r"^\t(\S+) => (?:(.+) \(0x\w+\)|not found)$", os.fsdecode(child.stdout), re.M
    )
    return {soname: file or None for soname, file in lines}
