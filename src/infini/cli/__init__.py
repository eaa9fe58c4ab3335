"""The `infini` command. Each module of `commands` is one of its subcommands."""

import argparse
import contextlib
import errno
import importlib.metadata
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from infini import ops
from infini.cli import streams
from infini.cli.options import CommandError
from infini.core import platforms, settings
from infini.core.command import lack_of_resources
from infini.dispatch.registry import import_modules
from infini.loaders.files import ModelError


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="infini", description="Operators for neural-network inference.", allow_abbrev=False
    )
    version = importlib.metadata.version("infini-ops")
    parser.add_argument("--version", action="version", version=f"infini-ops {version}")
    subparsers = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    commands: list[Any] = import_modules("infini.cli.commands")
    for command in commands:
        name, summary = command.__name__.rpartition(".")[2], command.__doc__
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        subparser.set_defaults(run=command.run)
        command.configure(subparser)
    return parser


def _check_variables() -> None:
    """Validates the environment variables up front. A command might otherwise read a bad one late
    or never, or mistake the error for a kernel's failure."""
    settings.threads()
    settings.debug_level()
    platforms.override()
    if settings.instruction_set():
        from infini import jit

        jit.current_target()


def _show_warning(message: Warning | str, *origin: object) -> None:
    print(f"infini: warning: {message}", file=sys.stderr)


def _is_for_the_user(error: Exception) -> bool:
    if isinstance(error, AttributeError):
        return error.obj is ops
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return True
    return isinstance(error, CommandError | ModelError | ValueError)


def _run(arguments: Sequence[str] | None) -> int:
    try:
        parser = make_parser()
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            options = parser.parse_args(arguments)
            _check_variables()
            return int(options.run(options))
    finally:
        sys.stdout.flush()  # The parser leaves by `SystemExit` after --help and --version.


def _report(line: str) -> None:
    with contextlib.suppress(streams.StreamError):
        print(line, file=sys.stderr, flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    with streams.guarded() as failures:
        try:
            return _run(arguments) or int(bool(failures))
        except KeyboardInterrupt:
            _report("")
            return 128 + signal.SIGINT
        except Exception as error:
            if isinstance(error, BrokenPipeError) or any(each.is_broken_pipe for each in failures):
                return 128 + signal.SIGPIPE
            cause = lack_of_resources(error)
            if not cause and not _is_for_the_user(error):
                raise
            _report(f"infini: {cause or error}")
            return 1
