"""`make test-gpu`, on a stand-in for a machine that lacks some of our packages."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from scripts import gpu_report
from tests.support.accelerators import add_package
from tests.support.processes import run_python
from tests.support.triton_workers import needs_triton

HIDING = """
import sys
sys.modules.update(dict.fromkeys(["platformdirs", "elftools", "gguf", "compressed_tensors"]))
"""
CHIP = """
import os, sys, infini
os.environ["TRITON_INTERPRET"] = "1"
PLATFORM = infini.Platform("zenith", device_type="acme", plugin="torch_acme", limits={})
if "bench" in sys.argv:
    from infini import samples
    from infini.bench import accelerator, slots
    from infini.core.contract import CONTRACTS
    accelerator.FLUSHED_BYTES, every = 1 << 16, samples.workloads
    samples.workloads = lambda *given: [next(every(*given))]
    slots.timeable = lambda platform: {"silu": CONTRACTS["silu"]}
"""


def test_the_report_tells_what_failed_and_what_was_cut_short(tmp_path):
    finite = {"good": ["-c", "print('all right')"], "bad": ["-c", "1 / 0"]}
    good, bad = gpu_report.run(finite, 1, time.monotonic() + 200)
    endless = dict.fromkeys(["slow", gpu_report.WHILE_TIME_REMAINS], ("-c", "while 1: pass"))
    slow, spare = gpu_report.run(endless, 1, time.monotonic() + 0.1)
    sections, path = [good, bad, slow, spare], tmp_path / "report.md"
    assert list(map(gpu_report.is_well, sections)) == [True, False, False, True]
    assert not gpu_report.is_well(spare._replace(verdict="failed"))
    gpu_report.write(sections, [*finite, *endless, "later"], "nvidia", path)
    rows = ("| good | passed |", "| slow | cut short |", "| bad | failed |", "| later | not fin")
    for text in (*rows, "ZeroDivision", "no time to start"):
        assert text in path.read_text()


def test_each_operator_is_checked_once():
    names = [f"operator{number}" for number in range(30)]
    commands = gpu_report.proofs("nvidia", names).values()
    assert sorted(word for words in commands for word in words if word in names) == sorted(names)


def test_a_named_cache_needs_no_platformdirs(tmp_path):
    code = """
import numpy as np
from infini import ops
from infini.cli import main
print(ops.relu(np.float32([-1, 2])).tolist(), main(["warmup", "silu", "--dtype=float32"]))
"""
    output, errors = run_python(HIDING + code, INFINI_OPS_CACHE_DIR=tmp_path)
    assert (output.endswith("[0.0, 2.0] 0"), errors) == (True, "")
    assert list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_tests_for_a_device_need_no_missing_package():
    files = gpu_report.files_for_a_device()
    arguments = ["--collect-only", "-q", "-m", "on_device", *files]
    code = f"import pytest; raise SystemExit(pytest.main({arguments}))"
    output, _ = run_python(HIDING + code, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    assert {line.partition("::")[0] for line in output.splitlines() if "::" in line} == set(files)
    assert "tests/runtime/test_dlpack_streams.py" in files


@pytest.mark.slow
@needs_triton
def test_the_steps_run_in_a_fresh_checkout_without_the_missing_packages(tmp_path):
    root, checkout, site = gpu_report.ROOT, tmp_path / "checkout", tmp_path / "site"
    built = shutil.ignore_patterns("*.so", "*.egg-info")
    for name in ("src", "scripts", "tests"):
        shutil.copytree(root / name, checkout / name, ignore=built)
    for name in ("Makefile", "pyproject.toml", "setup.py"):
        shutil.copy(root / name, checkout)
    site.mkdir()
    points = {"infini.platforms": "zenith = chip:PLATFORM"}
    add_package(site, points, chip=CHIP, sitecustomize=HIDING)
    variables = {**os.environ, "PYTHONPATH": f"{site}{os.pathsep}{root / 'examples/vendor/src'}"}
    variables.pop("INFINI_OPS_CACHE_DIR", None)
    steps = "ARGS=--seconds 3000 --steps 'dlpack_streams|check.swiglu\\b|time.remains'"
    command = ["make", "test-gpu", f"PYTHON={sys.executable}", steps]
    done = subprocess.run(command, cwd=checkout, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 of 3 steps passed" in done.stdout
    report = [line.split() for line in (checkout / "gpu-report.md").read_text().splitlines()]
    assert [len(row) for row in report if row[:2] == ["swiglu", "0"]] == [3]  # All have passed.
    assert any("bfloat16" in row and "GB/s" in row for row in report)
