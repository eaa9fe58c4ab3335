"""What the commands that generate text share."""

import argparse
import io
import os
import re
import sys
from typing import TextIO

from infini.cli import options as shared
from infini.cli.options import number
from infini.core import memory
from infini.formats.mixtures import MIXTURES
from infini.models.kv_cache import KINDS

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SETTINGS = {
    "max_tokens": ("the most to generate", number(int, 1, 2**30), "N"),
    "temperature": ("0 is greedy", number(float, 0, 1000), "T"),
    "top_k": ("0 keeps all tokens", number(int, 0, 2**30), "K"),
    "top_p": ("1 keeps all tokens", number(float, 0, 1), "P"),
}


def add_flags(parser: argparse.ArgumentParser, **defaults: float) -> None:
    """A setting with no default here takes the model's."""

    def add(flag: str, help: str, **details: object) -> None:
        help += " (default: %(default)s)" if details.get("default") else ""
        parser.add_argument(flag, help=help, **details)  # type: ignore[arg-type]

    sources = "a folder, a GGUF file, a Hub id, or ID:TYPE for a GGUF file on the Hub"
    add("--model", sources, default=shared.DEFAULT_MODEL, metavar="MODEL")
    add("--quantize", "quantise float weights while loading them", choices=MIXTURES)
    auto = "auto is the model's own, or float32 with a float16 KV cache for quantised weights"
    add("--dtype", auto, choices=("auto", *shared.FLOAT_NAMES), default="auto")
    add("--kv-cache", "the type of the cached keys and values", choices=KINDS, default="auto")
    guesses = "a smaller model, or 'lookup' for the text so far, that guesses tokens ahead"
    add("--draft", guesses + "; it speeds up decoding and changes no token", metavar="MODEL")
    for name, (help, kind, metavar) in _SETTINGS.items():
        help += " (default: the model's)" * (name not in defaults)
        flag = "--" + name.replace("_", "-")
        add(flag, help, type=kind, default=defaults.get(name), metavar=metavar)
    add("--seed", "makes the draws repeatable", type=number(int, 0, 2**63 - 1), metavar="N")
    shared.add_threads(parser)


def settings_of(options: argparse.Namespace) -> dict[str, object]:
    values = {name: getattr(options, name) for name in (*_SETTINGS, "seed")}
    return {name: value for name, value in values.items() if value is not None}


def prepare(command: str) -> None:
    """Checks for the packages and the memory that the loaders need, before they are imported."""
    shared.require_extra(command, "models")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    memory.require(128 * memory.MIB, "to load the libraries that read a model")


def standard_input() -> TextIO:
    """Returns standard input, set to accept any line ends and to replace undecodable bytes."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace", newline=None)
    return sys.stdin


def without_file_marks(text: str) -> str:
    """Removes a byte order mark and a final line end, which an editor or `echo` adds."""
    return text.removeprefix("\N{BYTE ORDER MARK}").removesuffix("\n")


def show(text: str) -> None:
    if sys.stdout.isatty():
        text = _TERMINAL_CONTROLS.sub("?", text)
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
