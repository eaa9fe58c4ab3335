"""Runs the host C++ compiler, with flags that match the installed torch and the platform."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from infini.backends.linked.providers import Inactive
from infini.core.platforms import Platform
from infini.runtime import threads

INCLUDE = Path(__file__).with_name("include")
_TORCH = Path(torch.__file__).parent
_HOST_SOURCES = (".cc", ".cpp", ".cxx")
_SHOWN_LINES = 12

TORCH_LIBRARIES = (f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10")


def compiler() -> list[str]:
    chosen = _words("CXX")
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    tried = " or ".join(command[0] for command in candidates)
    raise Inactive(f"there is no C++ compiler: {tried} is not found; CXX can name another")


def check_complete() -> None:
    compiler()
    if not (_TORCH / "include/torch/library.h").is_file():
        raise Inactive(f"torch is installed without its C++ headers, in {_TORCH}")


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise Inactive(f"{variable} cannot be split into words: {error}") from None


def compile_flags(platform: Platform, suffix: str = ".cpp") -> list[str]:
    """Returns the compiler's flags for a source file with this suffix."""
    flags = [
        *("-O1", "-fPIC", f"-std=c++{_standard()}", f"-I{INCLUDE}"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-isystem{_TORCH / 'include'}",
        f"-isystem{_TORCH / 'include/torch/csrc/api/include'}",
    ]
    if sdk := platform.toolchain:
        home = Path(os.environ.get(sdk.home_variable) or sdk.default_home).absolute()
        flags += [f"-I{folder}" for folder in home.glob("include")]
        if sdk.late_includes:
            flags += [f"-idirafter{folder}" for folder in sorted(home.glob(sdk.late_includes))]
        if sdk.forced_header and suffix in _HOST_SOURCES:
            flags += ["-include", str(INCLUDE / sdk.forced_header)]
    return flags + _words("CXXFLAGS")


def _standard() -> str:
    """The C++ standard that torch was built with, which its headers may rely on."""
    settings = _TORCH / "share/cmake/Torch/TorchConfig.cmake"
    stated = re.search(r"CXX_STANDARD (\d+)", settings.read_text() if settings.is_file() else "")
    return stated[1] if stated else "17"


def build(
    sources: Mapping[Path, Sequence[str]], output: Path, libraries: Sequence[str] = ()
) -> None:
    """Compiles each source with its flags, in parallel, and links them into one shared object."""
    command = compiler()
    objects = {source: str(output.with_name(f"{source.name}.o")) for source in sources}

    def compile_one(source: Path) -> None:
        _run("compiling", [*command, *sources[source], "-c", str(source), "-o", objects[source]])

    with ThreadPoolExecutor(threads.get_num_threads()) as pool:
        list(pool.map(compile_one, sources))
    _run("linking", [*command, "-shared", *objects.values(), *libraries, "-o", str(output)])


def _run(step: str, command: list[str]) -> None:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise Inactive(f"{command[0]} cannot be run: {error.strerror}") from None
    if done.returncode:
        lines = done.stderr.splitlines()
        errors = [line for line in lines if re.search("error|multiple definition", line)]
        shown = "".join(f"\n{line}" for line in (errors or lines)[:_SHOWN_LINES])
        raise Inactive(f"{step} the glue fails with status {done.returncode}{shown}")
