"""`infini check` does not pass on an accelerator whose kernels do not work."""

import os
import pty
import signal
import subprocess
import sys
from unittest import mock

import pytest

from infini import conformance, ops
from infini.backends import triton
from infini.cli import main
from infini.core import platforms
from infini.core.errors import CompileFailed, Declined
from infini.runtime.plan import Work
from tests.support.accelerators import OnDevice, installed
from tests.support.operators import forget_plans
from tests.support.processes import run_python
from tests.support.torch_providers import checked
from tests.support.triton_workers import needs_triton

pytestmark = [needs_triton, pytest.mark.filterwarnings("ignore")]
SILU = ("silu", "--device=nvidia")
COMPILER_SAYS = "Triton cannot compile silu: CompilationError: at 1:2:\n  x = y\nNameError: no y"


@pytest.fixture
def nvidia(monkeypatch):
    """Slot 0 is planned for the device. What it accepts is run on CPU, like the other slots."""
    run = conformance.run_on_device

    def run_on_device(contract, case, slot, device):
        if slot == 0:
            arguments = conformance.map_tensors(OnDevice, case.arguments)
            getattr(ops, contract.name)(**arguments, implementation_index=0)
        return run(contract, case, 8, "cpu")

    monkeypatch.setattr(conformance, "run_on_device", run_on_device)
    with installed("nvidia"):
        yield


def refusing(refusal, dtypes=None):
    def plan(planner, call):
        if call.written[0].size and (not dtypes or call.written[0].dtype.name in dtypes):
            print("What Triton prints")
            raise refusal
        return Work(function=lambda operands: None)

    forget_plans()
    return mock.patch.object(type(triton._planners()["silu"]), "__call__", plan)


def failures(report):
    return {
        (c["slot"], c["dtype"], c["message"]) for c in report["cases"] if c["status"] == "failed"
    }


def test_one_form_that_does_not_compile_fails_with_the_compilers_reason(nvidia, capsys):
    with refusing(CompileFailed(COMPILER_SAYS), ["float16"]):
        status, report = checked(*SILU)
        assert (status, failures(report)) == (1, {(0, "float16", COMPILER_SAYS)})
        capsys.readouterr()
        assert main(["check", *SILU]) == 1
    output = capsys.readouterr().out
    assert output.count(COMPILER_SAYS) == 1
    assert "at 1:2: (as above)\n" in output
    assert "\nOperators that fail: silu\n" in output


def test_a_kernel_may_decline_some_cases_but_not_all(nvidia, capsys):
    with refusing(Declined("not these"), ["float16"]):
        assert checked(*SILU)[0] == 0
    with refusing(Declined("not these")):
        assert main(["check", *SILU]) == 1
        assert checked(*SILU, "--slot=8")[0] == 0
    assert "slot 0 has no working kernel: it declines every case" in capsys.readouterr().out


def test_it_may_decline_all_if_the_platform_lacks_their_dtypes_or_states_no_limits(nvidia):
    row = platforms.PLATFORMS["nvidia"]
    lacking = row.limits._replace(lacks=("float16", "bfloat16", "float32", "float64"))
    for change in ({"limits": lacking}, {"_limits": None}):
        with refusing(Declined("not these")), mock.patch.dict(vars(row), change):
            status, report = checked(*SILU)
            assert (status, [each["slot"] for each in report["not_checked"]]) == (0, [0])
            assert checked(*SILU, "--slot=0")[0] == 1


def test_a_driver_that_does_not_build_fails(nvidia):
    import triton as library

    broken = mock.PropertyMock(side_effect=RuntimeError("Failed to find C compiler"))
    with mock.patch.object(type(library.runtime.driver), "active", broken):
        status, report = checked(*SILU)
    assert status == 1
    assert any("Failed to find C compiler" in message for *_, message in failures(report))


@pytest.mark.slow
@pytest.mark.parametrize("is_installed", [True, False])
def test_a_triton_that_cannot_be_imported_fails(is_installed, tmp_path):
    (tmp_path / "triton.py").write_text("raise OSError('no driver')")
    code = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        if not {is_installed}:
            sys.modules["triton"] = None
        from infini import conformance
        from infini.cli import main
        from tests.support.accelerators import installed
        run = conformance.run_on_device
        conformance.run_on_device = lambda contract, case, *_: run(contract, case, 8, "cpu")
        with installed("nvidia"):
            slots = [], ["--slot=0"], ["--slot=8"]
            print([main(["check", "silu", "--device=nvidia", *each]) for each in slots])
    """
    output, _ = run_python(code)
    assert output.endswith("[1, 1, 0]")
    reason = "no driver" if is_installed else "No module named"
    assert output.count(f"silu, slot 0 cannot be loaded: Triton cannot be imported: {reason}") == 2


KILLED = """
import os, signal, sys, infini.cli
infini.link("neg", platform="cpu", slot=20, tensors="torch")(lambda input, out: out.copy_(input))
infini.link("sin", platform="cpu", slot=20)(lambda out: os.kill(os.getpid(), signal.SIGKILL))
infini.cli.main(["check", "--slot=20", *sys.argv[1:]])
"""


@pytest.mark.parametrize("flags", [[], pytest.param(["--json"], marks=pytest.mark.slow)])
def test_a_run_that_is_killed_leaves_its_results(flags):
    """Without --json, they go to a pipe while a terminal shows the progress."""
    variables = {**os.environ, "TERM": "xterm", "PYTHONUNBUFFERED": ""}
    screen, terminal = pty.openpty()
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE if flags else terminal}
    command = [sys.executable, "-c", KILLED, *flags]
    with os.fdopen(screen), os.fdopen(terminal):
        done = subprocess.run(command, env=variables, text=True, timeout=240, **streams)
    assert done.returncode == -signal.SIGKILL
    results = done.stderr if flags else done.stdout
    assert "neg, slot 20, float32, " in results
    assert any(line.split()[:2] == ["neg", "20"] for line in results.splitlines())
    assert not (flags and done.stdout)
