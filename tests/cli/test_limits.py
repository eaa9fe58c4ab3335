"""The command when memory or threads run out."""

import errno
import re
import subprocess
import sys

import pytest

from infini.cli import main
from infini.cli.commands import info
from infini.core import memory
from infini.loaders import template
from infini.loaders.files import ModelError


@pytest.mark.parametrize("mib", [60, 120, 180])
def test_too_little_address_space_gets_one_line(mib, tmp_path):
    command = [sys.executable, "-m", "infini", "generate", "hi", f"--model={tmp_path}"]
    limited = ["sh", "-c", f'ulimit -v {mib << 10} && exec "$@"', "sh", *command]
    done = subprocess.run(limited, capture_output=True, text=True, timeout=240)
    assert done.returncode == 1
    assert re.fullmatch(f"infini: .+; ulimit allows {mib} MiB of memory\n", done.stderr)


UNMAPPED = "libx.so: failed to map segment from shared object"


@pytest.mark.parametrize(
    ("error", "cause", "line"),
    [
        (MemoryError(), None, "out of memory"),
        (ImportError(f"Advice.\n\n{UNMAPPED}\n"), None, f"out of memory: {UNMAPPED}"),
        (ModelError("it is damaged"), OSError(errno.ENOMEM, "no"), "out of memory"),
        (RuntimeError("can't start new thread"), None, "cannot start a thread"),
    ],
)
def test_the_line_names_the_cause(error, cause, line, monkeypatch, capsys):
    def run(options):
        error.__context__ = cause
        raise error

    monkeypatch.setattr(info, "run", run)
    monkeypatch.setattr(memory, "limit", lambda: 5 << 20)
    assert main(["info"]) == 1
    assert capsys.readouterr().err == f"infini: {line}; ulimit allows 5 MiB of memory\n"


def test_a_template_for_which_no_process_starts_is_a_template_error(monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.EAGAIN, "Try again")

    monkeypatch.setattr(subprocess, "run", refuse)
    with pytest.raises(template.TemplateError, match="no process can be started for it: Try again"):
        template.render("", {}, ["[]"])
