"""Renders a chat template, which is untrusted code.

Jinja's sandbox keeps the template from Python's objects, but not from looping or allocating without
end. So the template runs in a child process with resource limits. The child runs this file, which
imports nothing from InfiniOps.
"""

import datetime
import json
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

CPU_SECONDS = 5
MEMORY_MIB = 512
MAX_CHARACTERS = 1 << 20
"""Each of these limits holds for one conversation."""

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class TemplateError(Exception):
    def __init__(self, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index
        """The conversation on which the template failed, if it got as far as one."""


def render(source: str, variables: Mapping[str, object], conversations: Sequence[str]) -> list[str]:
    """Returns the text of each conversation, which is given as a message list in one JSON line."""
    job = {"path": list(map(str, sys.path)), "seconds": CPU_SECONDS}
    lines = [json.dumps({**job, "source": source, "variables": variables}), *conversations]
    try:
        child = subprocess.run(
            [sys.executable, "-I", __file__], input="\n".join(lines).encode(), capture_output=True
        )
    except OSError as error:
        raise TemplateError(f"no process can be started for it: {error.strerror}") from None
    # The child writes an empty line once it has compiled, and then a line for each conversation.
    answers = child.stdout.split(b"\n")[:-1]
    index = len(answers) - 1 if answers else None
    if child.returncode == -signal.SIGPROF:
        raise TemplateError(f"it ran for more than {CPU_SECONDS} s", index)
    if child.returncode or index != len(conversations):
        cause = child.stderr.decode(errors="replace").strip()
        raise TemplateError(cause or f"status {child.returncode}", index)
    return [json.loads(answer) for answer in answers[1:]]


def _limit(kind: int, most: int) -> None:
    inherited = resource.getrlimit(kind)[0]
    most = most if inherited == resource.RLIM_INFINITY else min(most, inherited)
    resource.setrlimit(kind, (most, most))


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter, with transformers' parameters. Jinja's own filter escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _sandbox() -> Any:
    from jinja2 import nodes
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """transformers' tag that marks an answer for training. It leaves the text unchanged."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise
    sandbox.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    return sandbox


def _normalize(message: dict[str, Any]) -> dict[str, Any]:
    """Returns the message as transformers prepares it: without null values, and with any reasoning
    under both names that templates use for it."""
    message = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _serve(job: dict[str, Any]) -> None:
    sys.path[:] = job["path"]
    sandbox = _sandbox()
    # Set the limits first, because compiling a template already evaluates constant expressions.
    _limit(resource.RLIMIT_AS, MEMORY_MIB << 20)
    _limit(resource.RLIMIT_CORE, 0)
    # The timer's signal ends the process, even in the middle of one long call into C.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, job["seconds"])
    try:
        template = sandbox.from_string(job["source"])
        print(flush=True)
        for line in sys.stdin.buffer:
            signal.setitimer(signal.ITIMER_PROF, job["seconds"])
            messages = list(map(_normalize, json.loads(line)))
            text = template.render(job["variables"], messages=messages)
            if len(text) > MAX_CHARACTERS:
                raise ValueError(f"it wrote more than {MAX_CHARACTERS} characters")
            print(json.dumps(text), flush=True)
    except MemoryError:
        sys.exit(f"it needs more than {MEMORY_MIB} MiB")
    except Exception as error:
        sys.exit(str(error)[:200])


if __name__ == "__main__":
    _serve(json.loads(sys.stdin.buffer.readline()))
