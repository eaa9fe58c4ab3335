"""The standard streams of a command, any of which may be closed or on a full disk."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from infini.cli.options import CommandError

_TASKS = {
    "stdin": "read standard input",
    "stdout": "write to standard output",
    "stderr": "write to standard error",
}


class StreamError(CommandError):
    """A standard stream failed. This is no `OSError`, which argparse and others would swallow."""

    def __init__(self, name: str, error: OSError) -> None:
        super().__init__(f"cannot {_TASKS[name]}: {error.strerror or error}")
        self.is_broken_pipe = isinstance(error, BrokenPipeError)


class _Guarded:
    """Stands for a stream, and notes its failures. Losing a diagnostic does not stop the work."""

    def __init__(self, name: str, stream: Any, failures: list[StreamError]) -> None:
        self._name, self._stream, self._failures = name, stream, failures

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        """Lets `isinstance` see the stream's own type."""
        return type(self._stream)

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(self._stream, attribute)
        if attribute == "buffer":
            return _Guarded(self._name, value, self._failures)
        if attribute.startswith(("read", "write", "flush")) and callable(value):
            return lambda *arguments: self._call(value, *arguments)
        return value

    def __iter__(self) -> Iterator[Any]:
        while line := self.readline():
            yield line

    def _call(self, method: Any, *arguments: object) -> Any:
        try:
            return method(*arguments)
        except OSError as error:
            self._failures.append(failure := StreamError(self._name, error))
        if self._name != "stdin":
            self._discard_output()
        if self._name != "stderr" or failure.is_broken_pipe:
            raise failure
        return None

    def _discard_output(self) -> None:
        """Redirects the stream to nowhere, or Python's flush at exit would fail again."""
        with contextlib.suppress(OSError), open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), self._stream.fileno())


@contextlib.contextmanager
def guarded() -> Iterator[list[StreamError]]:
    """Yields a list to which each failure is added."""
    failures: list[StreamError] = []
    with contextlib.ExitStack() as stack:
        for name in _TASKS:
            stream = getattr(sys, name)
            stack.callback(setattr, sys, name, stream)
            if stream is None or getattr(stream, "closed", False):
                stream = stack.enter_context(_stand_in(name))
            setattr(sys, name, _Guarded(name, stream, failures))
        yield failures


def _stand_in(name: str) -> Any:
    """A descriptor that is open the wrong way round fails as a closed one does. Whoever closes
    standard error wants no diagnostics, so that one only discards them."""
    access = os.O_RDONLY if name == "stdout" else os.O_WRONLY
    mode = "r" if name == "stdin" else "w"
    return open(os.open(os.devnull, access), mode, encoding="utf-8", errors="replace")
