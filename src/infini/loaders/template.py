"""Renders a chat template, which is a stranger's program.

Jinja's sandbox keeps it from Python's objects, but not from looping or allocating without end. So
it runs in a child process with limits. The child is this file, which imports nothing of ours.
"""

import datetime
import functools
import json
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

CPU_SECONDS = 5
MEMORY_MIB = 512
MAX_CHARACTERS = 1 << 20


class TemplateError(Exception):
    pass


def render(source: str, variables: Mapping[str, object]) -> str:
    job = {"path": list(map(str, sys.path)), "seconds": CPU_SECONDS}
    try:
        child = subprocess.run(
            [sys.executable, "-I", __file__],
            input=json.dumps({**job, "source": source, "variables": variables}).encode(),
            capture_output=True,
        )
    except OSError as error:
        raise TemplateError(f"no process can be started for it: {error.strerror}") from None
    if child.returncode == -signal.SIGKILL:
        raise TemplateError(f"it ran for more than {CPU_SECONDS} s")
    if child.returncode:
        raise TemplateError(child.stderr.decode(errors="replace") or f"status {child.returncode}")
    return child.stdout.decode()


def _limit(kind: int, most: int) -> None:
    inherited = resource.getrlimit(kind)[0]
    most = most if inherited == resource.RLIM_INFINITY else min(most, inherited)
    resource.setrlimit(kind, (most, most))


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _serve(job: dict[str, Any]) -> None:
    sys.path[:] = job["path"]
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """transformers' tag that marks an answer for training. It leaves the text as it is."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation]
    )
    # As in transformers. Jinja's own filter escapes for HTML.
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    # Compiling already folds constants, so the limits come first.
    _limit(resource.RLIMIT_CPU, job["seconds"])
    _limit(resource.RLIMIT_AS, MEMORY_MIB << 20)
    _limit(resource.RLIMIT_CORE, 0)
    try:
        text = sandbox.from_string(job["source"]).render(
            raise_exception=_raise,
            strftime_now=lambda form: datetime.datetime.now().strftime(form),
            **job["variables"],
        )
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"it wrote more than {MAX_CHARACTERS} characters")
        sys.stdout.buffer.write(text.encode())
    except MemoryError:
        sys.exit(f"it needs more than {MEMORY_MIB} MiB")
    except Exception as error:
        sys.exit(str(error)[:200])


if __name__ == "__main__":
    _serve(json.load(sys.stdin.buffer))
