"""Commands whose standard streams are closed, full or broken."""

import contextlib
import errno
import io
import os
import subprocess
import sys

import pytest

from infini.cli import main
from infini.cli.commands import info

FULL = "infini: cannot write to standard output: No space left on device\n"
CLOSED = "infini: cannot write to standard output: Bad file descriptor\n"
UNREADABLE = "infini: cannot read standard input: Bad file descriptor\n"
needs_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


@contextlib.contextmanager
def replaced(name, state):
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        stream = None
        if state == "closed":
            (stream := io.StringIO()).close()
        elif state == "broken":
            reader, writer = os.pipe()
            os.close(reader)
            stream = stack.enter_context(open(writer, "w", buffering=1))
        elif state != "none":
            buffering = 1 if state == "full, by lines" else -1
            stream = stack.enter_context(open("/dev/full", "w", buffering=buffering))
        patch.setattr(sys, name, stream)
        yield
        assert getattr(sys, name) is stream


@pytest.mark.parametrize(
    "command", ["--help", "--version", "generate --help", "info", "config --prefix", "link"]
)
@pytest.mark.parametrize(
    ("state", "status", "line"),
    [
        pytest.param("full", 1, FULL, marks=needs_full),
        pytest.param("full, by lines", 1, FULL, marks=needs_full),
        ("closed", 1, CLOSED),
        ("none", 1, CLOSED),
        ("broken", 141, ""),
    ],
)
def test_standard_output(command, state, status, line, capsys):
    with replaced("stdout", state):
        assert main(command.split()) == status
    assert capsys.readouterr().err == line


@pytest.mark.parametrize(
    ("state", "status"),
    [pytest.param("full, by lines", 1, marks=needs_full), ("closed", 0), ("none", 0)],
)
def test_the_work_goes_on_without_standard_error(state, status, capsys, monkeypatch):
    monkeypatch.setattr(info, "run", lambda _: print("a", file=sys.stderr) or print("b") or 0)
    with replaced("stderr", state):
        assert main(["info"]) == status
    assert capsys.readouterr().out == "b\n"


@pytest.mark.parametrize("state", ["closed", "none"])
@pytest.mark.parametrize(
    "read",
    [input, lambda: sys.stdin.read(), lambda: sys.stdin.buffer.read(), lambda: list(sys.stdin)],
)
def test_standard_input(read, state, capsys, monkeypatch):
    monkeypatch.setattr(info, "run", lambda _: read())
    with replaced("stdin", state):
        assert main(["info"]) == 1
    assert capsys.readouterr().err == UNREADABLE


def test_a_command_sees_the_kind_of_its_stream(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    monkeypatch.setattr(info, "run", lambda _: 7 * isinstance(sys.stdin, io.TextIOWrapper))
    assert main(["info"]) == 7


def test_a_full_disk_under_another_file(capsys, monkeypatch):
    def run(options):
        raise OSError(errno.ENOSPC, "No space left on device", "a.so")

    monkeypatch.setattr(info, "run", run)
    assert main(["info"]) == 1
    assert capsys.readouterr().err == "infini: [Errno 28] No space left on device: 'a.so'\n"


@needs_full
@pytest.mark.parametrize(
    ("command", "status", "errors"),
    [
        ("--version >/dev/full", 1, FULL),
        ("--help <&- >&-", 1, CLOSED),
        ("--version >/dev/full 2>/dev/full", 1, ""),
        ("nonsense 2>/dev/full", 2, ""),
    ],
)
def test_python_adds_nothing_as_it_exits(command, status, errors):
    shell = ["sh", "-c", f'"$0" -m infini {command}', sys.executable]
    done = subprocess.run(shell, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (status, "", errors)
