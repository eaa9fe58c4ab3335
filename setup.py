"""Builds the C libraries and the launcher. Everything else is declared in pyproject.toml.

Nothing here is C++, since our C++ interface is all in headers. So an installation needs no C++
compiler, and a program may use any standard library.
"""

import hashlib
import json
import os
import re
import sys
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PACKAGE = Path("src/infini")
INCLUDE = "cpp/prefix/include"
LIBRARIES = "infini.cpp.prefix.lib."
# What the runtime and its two clients have to agree on.
COUPLED = sorted(
    path
    for pattern in ("runtime/*/*.[ch]", "cpp/ops/*.[ch]", "cpp/*.py")
    for path in PACKAGE.glob(pattern)
)
BUILD = hashlib.sha256(b"".join(map(Path.read_bytes, COUPLED))).hexdigest()[:15]
FLAGS = ["-std=gnu11", "-O3", "-Wall", "-fwrapv", "-fno-plt", "-fvisibility=hidden"]


def binary(name: str, folder: str, *link_flags: str) -> Extension:
    return Extension(
        name,
        sources=sorted(map(str, PACKAGE.glob(f"{folder}/*.c"))),
        depends=list(map(str, [*COUPLED, *(PACKAGE / INCLUDE).glob("infini/*_c.h")])),
        include_dirs=[numpy.get_include(), str(PACKAGE / INCLUDE)],
        define_macros=[("INFINI_BUILD", f"0x{BUILD}")],
        libraries=["dl", "m", "pthread"],
        extra_compile_args=FLAGS,
        extra_link_args=list(link_flags),
    )


def library(name: str, folder: str, *link_flags: str) -> Extension:
    # Threads and exit handlers keep running a library's code, so it is never unloaded.
    flags = (f"-Wl,-soname,{name}.so", "-Wl,-z,nodelete", "-Wl,-Bsymbolic-functions")
    return binary(LIBRARIES + name, folder, *flags, *link_flags)


def runtime_in(folder: str) -> tuple[str, ...]:
    """The old kind of rpath, since `LD_LIBRARY_PATH` may name another installation's prefix."""
    return "-linfini_runtime", "-Wl,--disable-new-dtags", f"-Wl,-rpath,{folder}"


class Build(build_ext):
    def get_ext_filename(self, name: str) -> str:
        is_library = name.rpartition(".")[2].startswith("lib")
        return f"{Path(*name.split('.'))}.so" if is_library else super().get_ext_filename(name)

    def run(self) -> None:
        if self.inplace:  # No interpreter can be found from a checkout's path.
            python = os.environ.get("INFINI_OPS_PYTHON") or sys.executable
            for extension in self.extensions:
                extension.define_macros.append(("INFINI_PYTHON", json.dumps(python)))
        self.parallel = None  # The runtime comes first.
        self.library_dirs.append(f"{self.build_lib}/infini/cpp/prefix/lib")
        super().run()
        write_headers(PACKAGE if self.inplace else Path(self.build_lib, "infini"))


def write_headers(package: Path) -> None:
    """They are generated ahead, into one file, since ATen's signatures would need torch here."""
    text = (PACKAGE / "cpp/generated_headers.txt").read_text("utf-8")
    _, *parts = re.split(r"^// File: (\S+)\n", text, flags=re.MULTILINE)
    paths = [package / INCLUDE / name for name in parts[::2]]
    for stale in set((package / INCLUDE).glob("base/*.h")) - set(paths):
        stale.unlink()
    for path, contents in zip(paths, parts[1::2], strict=True):
        # A header that is left alone makes no program rebuild.
        if not path.exists() or path.read_text("utf-8") != contents:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(contents, "utf-8")


setup(
    ext_modules=[
        library("libinfini_runtime", "runtime/c"),
        library("libinfinirt", "cpp/rt"),
        library("libinfiniops", "cpp/ops", *runtime_in("$ORIGIN")),
        binary(
            "infini.runtime._launcher",
            "runtime/extension",
            *runtime_in("$ORIGIN/../cpp/prefix/lib"),
        ),
    ],
    cmdclass={"build_ext": Build},
)
