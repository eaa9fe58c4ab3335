"""Argument parsing and validation that the subcommands share."""

import argparse
from collections.abc import Callable, Collection, Iterator, Sequence

import infini
from infini.backends import REGISTRY
from infini.core import errors, platforms
from infini.core.contract import CONTRACTS, Contract
from infini.core.dtypes import DType
from infini.core.errors import suggestion
from infini.runtime import threads

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLOAT_NAMES = ("bfloat16", "float16", "float32")


class CommandError(Exception):
    """An error that ends the command and is printed as one line on standard error."""


def number(kind: type[int] | type[float], low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"needs to be from {low} to {high}, got {text}")
        return kind(text)

    parse.__name__ = kind.__name__  # argparse shows this name in its "invalid value" message.
    return parse


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads",
        type=number(int, 1, threads.MAX_THREADS),
        metavar="N",
        help="CPU threads (default: as many as the process may use)",
    )


def use_threads(options: argparse.Namespace) -> int:
    if options.threads:
        infini.set_num_threads(options.threads)
    return infini.get_num_threads()


def require_extra(what: str, extra: str) -> None:
    try:
        errors.require_extra(what, extra)
    except ImportError as error:
        raise CommandError(error) from None


def find_device(text: str) -> tuple[platforms.Platform, str]:
    """Returns the platform and the torch device that `--device` names."""
    name, colon, number = text.partition(":")
    platform = platforms.find(name)
    if platform is None:
        accepted = ", ".join(platforms.accepted_names())
        is_known = any(name in (row.name, row.device_type) for row in platforms.known().values())
        why = ", whose plugin or device is not present" if is_known else ""
        raise CommandError(f"--device needs one of {accepted}, got {text!r}{why}")
    count = platforms.device_count(platform)
    if colon and number not in map(str, range(count)):
        raise CommandError(f"--device needs a number below {count}, got {text!r}")
    return platform, platform.device_type + colon + number


def native_contracts() -> Iterator[Contract]:
    """The operators that have slot 0 selected on CPU."""
    return (each for each in CONTRACTS.values() if REGISTRY.in_slot(each, platforms.CPU, 0))


def dtypes_to_run(contract: Contract, asked: Sequence[DType]) -> Sequence[DType]:
    """Returns the requested dtypes that the operator takes, or else one that it does take."""
    tested = contract.tested_dtypes
    return [dtype for dtype in asked if dtype in tested] or tested[:1]


def chosen_operators(names: Sequence[str], available: Collection[str], verb: str) -> list[str]:
    """Returns the named operators, or all available ones if none is named."""
    for name in names:
        if name not in available:
            raise CommandError(
                f"there is no operator {name!r} to {verb}{suggestion(name, available)}"
            )
    return list(dict.fromkeys(names)) or sorted(available)
