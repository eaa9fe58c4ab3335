"""The commands in commands.md and settings.md do what the pages say, and print what they show."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import cpp
from tests.test_docs import ROOT, blocks


def run_shown(page, command, **options):
    """Runs a line of one of the page's blocks in a shell, and returns its standard output."""
    assert command in "".join(blocks(ROOT / "docs" / page, "sh")).splitlines()
    command = command.replace("infini ", '"$0" -m infini ', 1)
    shell = ["sh", "-c", command, sys.executable]
    return subprocess.run(shell, capture_output=True, text=True, check=True, **options).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "command"),
    [
        ("commands.md", 'infini generate "Why is the sky blue?"'),
        ("commands.md", "infini generate -  # Reads the prompt from standard input."),
        ("commands.md", 'infini chat --system "Answer in one sentence."'),
        ("models.md", 'infini generate "Why is the sky blue?" --quantize q4_0'),
    ],
)
def test_the_default_model_answers(page, command):
    assert run_shown(page, command, input="Why is the sky blue?\n").strip()


@pytest.mark.slow
def test_the_cpp_program_builds_with_the_shown_line(tmp_path):
    (source,) = blocks(ROOT / "docs/cpp.md", "cpp")
    (tmp_path / "main.cc").write_text(source)
    run_shown(
        "commands.md", "c++ -std=c++17 main.cc $(infini config --cflags --libs)", cwd=tmp_path
    )
    assert cpp.run(tmp_path / "a.out").stdout == re.findall(r"printf.*// (.*\n)", source)[0]


@pytest.mark.slow
def test_info_follows_the_thread_setting():
    assert "threads" in run_shown("commands.md", "infini info")
    lines = run_shown("settings.md", "INFINI_OPS_THREADS=2 infini info").splitlines()
    assert ["threads", "2"] in [line.split()[:2] for line in lines]


@pytest.mark.slow
def test_check_prints_the_listed_keys():
    report = json.loads(run_shown("commands.md", "infini check rms_norm sin --json"))
    listed = {"platform", "device", "cases", "not_checked", "inactive", "broken_entry_points"}
    assert report.keys() == listed
    assert report["cases"]


def test_a_traced_call_prints_the_shown_line():
    code = "import numpy, infini.ops; x = numpy.ones(8, 'f'); infini.ops.rms_norm(x[None], x, 1e-6)"
    variables = {**os.environ, "INFINI_OPS_TRACE_CALLS": "1"}
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert [done.stderr] == blocks(ROOT / "docs/settings.md", "text")
