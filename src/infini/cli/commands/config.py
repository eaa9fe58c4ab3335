"""Print what a compiler needs to build a C or C++ program against the operators."""

import argparse
import shlex

from infini.cli.options import CommandError
from infini.cpp import PREFIX, flags


def _join(words: list[str]) -> str:
    """Joins the words, quoting only those with spaces. A shell's `$(...)` would keep the quotes, so
    only a word that it would split anyway gets them."""
    return " ".join(shlex.quote(word) if len(word.split()) > 1 else word for word in words)


_ANSWERS = {
    "prefix": ("the folder that holds include and lib, for CMAKE_PREFIX_PATH", f"{PREFIX}"),
    "cflags": ("the compiler's flags", _join(flags.COMPILER)),
    "libs": ("the linker's flags", _join(flags.LINKER)),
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
