"""Print what a compiler needs to build a C or C++ program against the operators."""

import argparse

from infini.cli.options import CommandError
from infini.cpp import PREFIX

_ANSWERS = {
    "prefix": ("the folder that holds include and lib, for CMAKE_PREFIX_PATH", f"{PREFIX}"),
    "cflags": ("the compiler's flags", f"-I{PREFIX}/include -DWITH_CPU=1"),
    "libs": (
        "the linker's flags",
        f"-L{PREFIX}/lib -Wl,-rpath,{PREFIX}/lib -linfiniops -linfinirt",
    ),
}


def configure(parser: argparse.ArgumentParser) -> None:
    for name, (meaning, _) in _ANSWERS.items():
        parser.add_argument(f"--{name}", action="store_true", help=meaning)


def run(options: argparse.Namespace) -> int:
    asked = [text for name, (_, text) in _ANSWERS.items() if getattr(options, name)]
    if not asked:
        raise CommandError("config needs --prefix, --cflags or --libs")
    print(*asked)
    return 0
