"""Every program in examples/ runs. Those that compute check their own results."""

import runpy
import socket
import sys
from pathlib import Path

import pytest
import torch

from tests.support.processes import WITHOUT_TORCH, run_python

EXAMPLES = Path(__file__).parent.parent / "examples"
WITH_A_TEST_OF_THEIR_OWN = {"numpy_arrays.py", "tensor_parallel.py", "transformers_model.py"}


def run(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.parametrize(
    "name", sorted({path.name for path in EXAMPLES.glob("*.py")} - WITH_A_TEST_OF_THEIR_OWN)
)
def test_it_runs(name, monkeypatch, capsys):
    run(name, monkeypatch)
    assert capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["activation.py", "norm.py", "product.py"])
def test_a_tutorial_checks_its_kernel_and_prints_its_speed(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES / "kernels")
    run(f"kernels/{name}", monkeypatch)
    printed = capsys.readouterr().out
    assert printed.count(" us, torch.compile ") == 2


def test_numpy_needs_no_torch():
    output, _ = run_python(WITHOUT_TORCH + (EXAMPLES / "numpy_arrays.py").read_text("utf-8"))
    assert "best classes" in output


def test_the_accelerated_model_knows_the_capital(monkeypatch, capsys, caplog):
    with caplog.at_level("INFO", "infini"):
        run("transformers_model.py", monkeypatch)
    assert "Paris" in capsys.readouterr().out
    assert "replaced 30 LlamaAttention" in caplog.text


@pytest.mark.slow
def test_two_ranks_equal_one_process(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script, result = EXAMPLES / "tensor_parallel.py", tmp_path / "result.pt"
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    torchrun = f"from torch.distributed.run import main; main({[*flags, str(script), str(result)]})"
    output, _ = run_python(torchrun, GLOO_SOCKET_IFNAME="lo")
    assert output.startswith("2 ranks")

    example = runpy.run_path(str(script))
    problem = example["make_problem"]()
    x, gate, up, down = (tensor.double() for tensor in problem.values())
    exact = (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T
    for expected in (example["mlp"](**problem), exact.float()):
        torch.testing.assert_close(torch.load(result), expected, rtol=1e-5, atol=1e-5)
