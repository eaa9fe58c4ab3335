"""`infini config` and `infini bench --cpp`. No test here judges a speed."""

import json
import os
import shlex
from pathlib import Path

import pytest

from infini.bench import limits, timing
from infini.cli import main
from infini.cli.commands import config
from infini.cpp import PREFIX

BENCH = ["bench", "--cpp", "--rounds=1"]


@pytest.fixture(autouse=True)
def quick_limits(monkeypatch):
    monkeypatch.setattr(limits, "beyond_cache_bytes", lambda: 1 << 20)
    monkeypatch.setattr(timing, "ROUND_SECONDS", 1e-3)
    monkeypatch.setattr("infini.core.memory.keep_freed_memory", lambda: None)


def test_config_names_the_prefix_and_its_folders(capsys):
    assert main(["config", "--prefix"]) == main(["config", "--libs", "--cflags"]) == 0
    prefix, flags = capsys.readouterr().out.splitlines()
    assert Path(prefix, "include/infini/ops.h").exists()
    assert {f"-I{PREFIX}/include", f"-L{PREFIX}/lib", "-linfiniops"} <= set(shlex.split(flags))


def test_config_quotes_only_what_a_shell_would_split():
    assert config._join(["-I/a b", "-L/josé~"]) == "'-I/a b' -L/josé~"


@pytest.mark.slow
def test_bench_times_cpp_beside_python(capsys):
    assert main([*BENCH, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["operators"] == []
    assert list(report["cpp"].pop("#include <infini/ops.h>")) == ["C++"]
    assert {"known call", "ATen's abs", "first call of a program"} < report["cpp"].keys()
    assert all(each["C++"] > 0 and each["Python"] > 0 for each in report["cpp"].values())


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "--cpp needs a C++ compiler, and there is no c++ on the PATH"),
        ("echo 'x: error: old' >&2; echo more >&2; exit 1", "--cpp: c++ failed: x: error: old"),
    ],
)
def test_a_missing_or_failing_compiler_gets_a_line(script, message, tmp_path, monkeypatch, capsys):
    if script:
        (tmp_path / "c++").write_text(f"#!/bin/sh\n{script}\n")
        os.chmod(tmp_path / "c++", 0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(BENCH) == 1
    assert capsys.readouterr().err == f"infini: {message}\n"
