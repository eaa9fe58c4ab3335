"""`infini link`, and the linked part of `infini bench --overhead`."""

import json

import pytest

import infini
from infini import cli
from infini.backends import REGISTRY
from infini.backends.linked import glue, providers, resolution
from infini.bench import limits, neighbours, overhead, timing
from tests.backends.linked import support


@pytest.fixture(autouse=True)
def _short_benchmarks(monkeypatch):
    monkeypatch.setattr(limits, "measure", lambda rounds: limits.Limits(1e9, 1e9, 1e9, {}))
    monkeypatch.setattr(overhead, "measure", lambda rounds: {})
    monkeypatch.setattr(neighbours, "measure", lambda rounds, threads: {})
    monkeypatch.setattr("infini.core.memory.keep_freed_memory", lambda: None)


def listed(capsys, *options, status=0):
    assert cli.main(["link", "--json", *options]) == status
    rows = json.loads(capsys.readouterr().out)["providers"]
    return {(row["platform"], row["operator"], row["slot"]): row for row in rows}


def test_the_list_gives_a_file_or_a_reason_and_compiles_nothing(capsys, monkeypatch):
    monkeypatch.setattr(glue.Glue, "load", None)
    monkeypatch.setattr(providers, "load_modules", lambda: {"a = b": "ImportError: b"})
    support.move_to_cpu("cambricon")
    assert cli.main(["link"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    file = resolution.resolve(support.shipped("silu", "cpu")).file
    assert file.name == "libtorch_cpu.so"
    assert {
        f"cpu silu 16 torch_cpu {file}",
        "cpu rms_norm 30 apex_fused_layer_norm inactive: the distribution 'apex' is not installed",
        "moore rms_norm 16 vllm inactive: the platform is not present",
        "the entry point `a = b` fails: ImportError: b",
    } <= set(lines)


def test_a_deselected_provider(capsys, monkeypatch):
    monkeypatch.setattr(REGISTRY._selection, "has_slot", lambda name, slot: False)
    row = listed(capsys, "--build")["cpu", "silu", 16]
    assert (row["active"], row["file"]) == (False, None)
    assert row["reason"] == "INFINI_OPS_OPS does not select it"


@pytest.mark.usefixtures("nothing_compiled")
@pytest.mark.parametrize(
    ("compiler", "reason"),
    [("false", "compiling the glue fails with status 1"), ("absent++", "there is no C++ compiler")],
)
def test_a_build_that_fails(capsys, monkeypatch, compiler, reason):
    monkeypatch.setattr(resolution, "_functions", {})
    monkeypatch.setenv("CXX", compiler)
    resolution.resolve.cache_clear()
    row = listed(capsys, "--build", status=1)["cpu", "silu", 16]
    assert not row["active"]
    assert row["reason"].startswith(reason)
    assert cli.main(["bench", "--overhead", "--rounds=1"]) == 0
    assert f"at::cpu::silu_out is not timed: {reason}" in capsys.readouterr().out


def test_a_build_loads_the_function(capsys, monkeypatch):
    monkeypatch.setattr(resolution, "_functions", {})
    assert listed(capsys, "--build", "--platform=cpu")["cpu", "silu", 16]["active"]
    assert set(resolution._functions) == set(providers.declared("cpu"))


def test_the_benchmark_runs_both_rivals(capsys, monkeypatch):
    def race(rivals, rounds):
        for calls in rivals.values():
            calls[0]()
        return {name: 600.0 if name == "call" else 200.0 for name in rivals}

    monkeypatch.setattr(timing, "race", race)
    infini.link("relu", platform="cpu", slot=20)(lambda out: None)
    infini.link("gelu", platform="cpu", slot=20)(lambda out: 1 / 0)
    assert cli.main(["bench", "--overhead", "--json"]) == 0
    output = capsys.readouterr()
    place = {"platform": "cpu", "operator": "silu", "slot": 16}
    rows = json.loads(output.out)["linked"]
    assert {**place, "call_seconds": 3, "library_seconds": 1, "tensors": "torch"} in rows
    for operator in ("gemm", "relu"):
        timed = [row for row in rows if row["operator"] == operator]
        assert [row["tensors"] for row in timed] == ["torch", "numpy"]
        assert all(row["call_seconds"] > row["library_seconds"] >= 0 for row in timed)
    assert "is not timed: division by zero" in output.err
    assert "2000000.00 added to its own 1000000.00" in output.err


def test_info_says_why_a_linked_provider_is_inactive(capsys):
    library = infini.Library("acme", distribution="acme", glob="acme.so")
    where = {"platform": "cpu", "slot": 20, "library": library}
    infini.link("relu", **where, symbol="void relu()")(lambda function: None)
    assert cli.main(["info"]) == 0
    line = "cpu 20 (acme) is inactive for relu: the distribution 'acme' is not installed"
    assert line in capsys.readouterr().out.splitlines()
