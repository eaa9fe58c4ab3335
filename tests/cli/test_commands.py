"""`infini info`, `check` and `bench`. No test here judges a speed."""

import functools
import json
import os
import re
import subprocess
import sys
import sysconfig

import pytest
import torch

from infini import ops
from infini.bench import limits, operators, timing
from infini.cli import main
from infini.core.contract import CONTRACTS
from tests.support.models import save_model
from tests.support.processes import WITHOUT_TORCH, run_python

WIDTHS = {"hidden_size": 128, "intermediate_size": 96}


def test_info_shows_the_machine_and_the_slots(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    for fact in ("processor", "vectors", "threads", "cache", "platforms  cpu"):
        assert re.search(f"^{fact}", output, re.MULTILINE)
    assert re.search(r"rms_norm +native +torch", output)


def test_info_needs_no_torch():
    output, _ = run_python(WITHOUT_TORCH + "from infini.cli import main; main(['info'])")
    assert re.search(r"rms_norm +native *\n", output)


def test_check_passes_right_slots(capsys):
    assert main(["check", "mul", "--json"]) == 0
    cases = json.loads(capsys.readouterr().out)["cases"]
    assert {(case["slot"], case["status"]) for case in cases} == {(0, "passed"), (8, "passed")}


def test_check_fails_on_a_wrong_kernel(capsys, monkeypatch):
    slots = {0: ops.add, 8: ops.mul}
    monkeypatch.setattr(ops, "mul", lambda **given: slots[given["implementation_index"]](**given))
    assert main(["check", "mul"]) == 1
    output = capsys.readouterr().out
    assert re.search(r"mul, slot 0, float32, .* is wrong in \d+ of", output)
    assert "slot 8," not in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "rmsnorm"], "no operator 'rmsnorm' to check on cpu; did you mean 'rms_norm'"),
        (["check", "--device", "abacus"], "--device needs one of cpu"),
        (["check", "--device", "cpu:7"], "--device needs a number below 1"),
        (["bench", "lineer"], "did you mean 'linear'"),
        (["bench", "silu", "--plot", "chart.doc"], "--plot needs a .png"),
        (["bench", "--measure", "decode"], "--measure needs --model"),
        (["bench", "--kv-cache", "auto"], "--kv-cache needs --model"),
    ],
)
def test_mistakes_get_one_line(arguments, message, capsys):
    assert main(arguments) == 1
    assert re.fullmatch(f"infini: .*{re.escape(message)}.*\n", capsys.readouterr().err)


SCRIPT, MODULE = [sysconfig.get_path("scripts") + "/infini"], [sys.executable, "-m", "infini"]


@pytest.mark.parametrize(
    ("command", "name", "value"),
    [
        (SCRIPT, "OPS", "silo"),
        (MODULE, "OPS", "~no-such-user/ops.json"),
        (MODULE, "TORCH_OPS", "abz"),
        (MODULE, "PREFER", "gemm:16"),
        (MODULE, "THREADS", "-1"),
        (MODULE, "DEBUG", "yes"),
        (MODULE, "CPU", "mmx"),
        (MODULE, "PLATFORM", "nvida"),
    ],
)
def test_a_bad_variable_gets_one_line(command, name, value):
    variables = {**os.environ, f"INFINI_OPS_{name}": value}
    done = subprocess.run([*command, "info"], env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(f"infini: INFINI_OPS_{name}.*{re.escape(value)}.*\n", done.stderr)


def test_a_deselected_operator_that_a_command_needs_gets_one_line():
    code = """
        from infini.bench import limits, timing
        from infini.cli import main
        limits.beyond_cache_bytes, timing.ROUND_SECONDS = lambda: 1 << 20, 1e-3
        raise SystemExit(main(["bench", "--overhead", "--rounds=1"]))
    """
    _, errors = run_python(code, status=1, INFINI_OPS_OPS="silu")
    assert re.fullmatch("infini: .*it is not selected.*\n", errors)


def test_bench_counts_bytes_and_times_the_peers(bench, tmp_path):
    chart = tmp_path / "chart.svg"
    report = bench("silu_and_mul", "--no-compile", "--overhead", "--plot", str(chart))
    result = report["operators"][0]
    assert result["moved_bytes"] == 3 * 14336 * 2
    assert result["speedup"] == result["peer_seconds"]["eager"] / result["seconds"]
    groups = report["limits"].pop("dot_flops_per_second"), report["limits"], report["overhead"]
    assert {"beside 0", "beside 1"} <= report["neighbours"].keys()
    assert all(figure > 0 for group in (*groups, report["neighbours"]) for figure in group.values())
    assert "silu_and_mul" in chart.read_text()


def test_bench_times_a_packed_weight(bench):
    (result,) = bench("quantized_linear", "--no-compile")["operators"]
    assert result["flops"] == 2 * 8192 * 2048
    assert 0 < result["moved_bytes"] - 8192 * 2048 * 18 // 32 <= 2 * (8192 + 2048)
    assert result["speedup"] > 0 < result["share_of_limit"]


def test_rivals_take_turns(monkeypatch):
    monkeypatch.setattr(timing, "ROUND_SECONDS", 0)
    order = []
    timing.race({name: [lambda name=name: order.append(name)] for name in "ab"}, rounds=3)
    assert "".join(order).endswith("ababab")


def test_impossible_limits_are_doubted():
    assert len(limits.Limits(1e15, 1e9, 1e18, {}).doubts()) == 3


@pytest.mark.parametrize("flags", [[], ["--quantize=q8_0", "--draft={}"]], ids=str)
def test_generate_compiles_nothing_after_a_warmup(tmp_path, flags):
    save_model(tmp_path, **WIDTHS)
    flags = [flag.format(tmp_path) for flag in flags]
    variables = {"INFINI_OPS_CACHE_DIR": tmp_path / "cache", "INFINI_OPS_DEBUG": 1}
    start = (
        WITHOUT_TORCH + f"from infini.cli import main; model = {[f'--model={tmp_path}', *flags]}\n"
    )
    assert "entries" in run_python(start + "main(['warmup', 'relu', *model])", **variables)[0]
    code = "for n in (1, 4, 40, 600): main(['generate', 'a' * n, *model, '--raw', '--seed=1'])"
    if not flags:
        code += f"\nimport infini; llm = infini.LLM({str(tmp_path)!r})"
        code += "\nllm.generate(['a'] * 3, max_tokens=1, logprobs=[0, 1, 20])"
    _, errors = run_python(start + code, **variables)
    assert "loaded" in errors
    assert "compiled" not in errors


def test_a_warmup_without_a_cache_fails(tmp_path):
    (tmp_path / "file").touch()
    code = "from infini.cli import main; raise SystemExit(main(['warmup', 'relu']))"
    _, errors = run_python(code, status=1, INFINI_OPS_CACHE_DIR=tmp_path / "file")
    assert "cannot be used" in errors


def test_the_compiled_peer_is_really_compiled(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    arguments = {"input": torch.ones(2, 8), "out": torch.ones(2, 4)}
    peers = operators.peers_of(CONTRACTS["silu_and_mul"], [arguments], compile=True)
    assert peers["compiled"][0]().shape == (2, 4)
    assert len(graphs) == 1
