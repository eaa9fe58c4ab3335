"""The compiled code through which one library's C++ symbols are called."""

import ctypes
import functools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from infini.backends.linked import toolchain
from infini.backends.linked.prototypes import Prototype
from infini.backends.linked.providers import Inactive
from infini.core import cache, settings
from infini.core.platforms import Platform

_loaded: dict[str, str | None] = {}
"""For each cache key that was tried, why loading failed, or `None`. Nothing is tried twice, as a
compile takes seconds."""


class Glue:
    """The glue for one library: a shared object with one source file per distinct signature."""

    def __init__(self, prototypes: Collection[Prototype], platform: Platform, root: Path) -> None:
        self._sources = {_name(prototype): prototype.source() for prototype in prototypes}
        self._flags = toolchain.compile_flags(platform)
        headers = sorted({header for prototype in prototypes for header in prototype.headers})
        if headers:
            self._flags.append(f"-idirafter{root}")
        read = [folder / header for folder in _include_folders(self._flags) for header in headers]
        read += sorted(toolchain.INCLUDE.glob("*.h"))
        # The key omits the compiler, so that a filled cache works on a machine without one.
        self._key = cache.key_of(
            sorted(self._sources.items()),
            self._flags,
            [path.read_bytes() for path in read if path.is_file()],
            (torch.__version__, torch.version.git_version, os.uname().machine),
        )
        self._scope = f"infini_glue_{self._key[:16]}"

    def check_obtainable(self) -> None:
        if self._key not in _loaded and cache.read(self._key) is None:
            toolchain.check_complete()

    def load(self) -> None:
        """Loads the glue, after compiling it if the cache lacks it."""
        if self._key not in _loaded:
            try:
                _load(cache.read(self._key) or self._compile())
                _loaded[self._key] = None
            except (Inactive, OSError) as error:
                _loaded[self._key] = str(error)
        if failure := _loaded[self._key]:
            raise Inactive(failure)

    def operator(self, prototype: Prototype) -> Callable[..., Any]:
        """Returns the glue's operator for this signature, which takes a function's address, the
        number of times to call it, and its arguments."""
        self.load()
        overload = getattr(getattr(torch.ops, self._scope), _name(prototype)).default
        # Calling `op` directly avoids the Python frame of the overload's `__call__`.
        operator: Callable[..., Any] = overload.op
        return operator

    def _compile(self) -> bytes:
        if settings.debug_level() >= settings.Debug.COMPILES:
            print(f"[INFINI_OPS_DEBUG] compiling {self._scope} with", *self._flags, file=sys.stderr)
        if settings.debug_level() >= settings.Debug.IR:
            print(*self._sources.values(), sep="\n", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="infini-glue-") as folder:
            sources = {}
            for name, text in self._sources.items():
                source = Path(folder, f"{name}.cpp")
                source.write_text(text)
                names = [f'-DINFINI_NAMESPACE="{self._scope}"', f'-DINFINI_NAME="{name}"']
                sources[source] = self._flags + names
            output = Path(folder, "glue.so")
            toolchain.build(sources, output, ["-s", *toolchain.TORCH_LIBRARIES])
            code = output.read_bytes()
        cache.write(self._key, code)
        return code


def _include_folders(flags: list[str]) -> list[Path]:
    options = (re.fullmatch("(?:-I|-isystem|-idirafter)(.+)", flag) for flag in flags)
    return [Path(option[1]) for option in options if option]


def _name(prototype: Prototype) -> str:
    return f"call_{cache.key_of(prototype.source())[:12]}"


def _load(code: bytes) -> None:
    """Loads the code from an anonymous file, so that what runs is what the cache has just verified.

    The file stays open. If its descriptor were reused, the loader would take the next file for this
    same library.
    """
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("infini-glue")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(code)
    ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def bind(operator: Callable[..., Any], file: Path, mangled: bytes) -> functools.partial[Any]:
    """Returns a callable for the C++ function. The symbol is looked up through its own library's
    handle, so another library may export the same name."""
    try:
        function = ctypes.CDLL(str(file))[mangled.decode()]
    except AttributeError as error:
        raise Inactive(str(error)) from None
    return functools.partial(operator, ctypes.cast(function, ctypes.c_void_p).value, 1)


def repeated(function: functools.partial[Any], calls: int) -> Callable[..., Any]:
    """Returns a version of a function from `bind` that runs `calls` times in a C++ loop."""
    return functools.partial(function.func, function.args[0], calls)
