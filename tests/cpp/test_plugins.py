"""A C caller inside a Python program, which holds a lock of its own during each call."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from infini.core.contract import CONTRACTS
from infini.cpp import standby
from tests.support import cpp

HERE = Path(__file__).parent
WAITING = ["deadlock", "preferences", "held_gil"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    plugin = tmp_path_factory.mktemp("plugin") / "plugin.so"
    cpp.build(plugin, "-shared", "-fPIC", HERE / "plugin.c", compiler="cc", standard="c11")
    command = [sys.executable, "-Wignore::DeprecationWarning", "-m", "tests.cpp.plugged", plugin]
    return lambda scenario: cpp.run("env", "-C", HERE.parents[1], *command, scenario)


@pytest.fixture(scope="module")
def waited(run):
    """These run together, since each waits two seconds for the GIL before the standby steps in."""
    with ThreadPoolExecutor(len(WAITING)) as pool:
        return {scenario: pool.submit(run, scenario) for scenario in WAITING}


@pytest.mark.parametrize("scenario", WAITING)
def test_a_scenario_that_withholds_the_gil(scenario, waited):
    assert waited[scenario].result().stderr == ""


@pytest.mark.parametrize("scenario", ["garbage", "torch_threads", "interrupt", "no_package"])
def test_a_scenario(scenario, run):
    assert run(scenario).stderr == ""


@pytest.mark.parametrize("width", [16, 32, 64])
@pytest.mark.parametrize("own", ["avx512-amx", "avx-vnni", "x86-64"])
def test_the_standby_planner_compiles_only_what_its_parent_can_run(width, own, monkeypatch):
    known = standby.targets.TARGETS
    hosts = [target for target in known.values() if target.architecture == "x86_64"]
    monkeypatch.setattr(standby.targets, "host_targets", lambda: hosts)
    with standby.jit.using_target(known[own]):
        target = standby.parents_target(width)
    assert target.vector_bytes == min(width, known[own].vector_bytes)
    assert not target.features & {"amx-tile", "avxvnni"}


@pytest.mark.parametrize(
    ("name", "published", "is_first"),
    [
        ("mul", "\nmul", True),
        ("mul", "mul=0;8\nmul", True),
        ("mul", "gemm=16;20\ngemm relu", True),
        ("mul", "8", False),
        ("mul", "20\nmul", False),
        ("silu_and_mul_infinilm", "20\nsilu_and_mul", False),
        ("silu", "16", False),
    ],
)
def test_the_standby_planner_knows_when_slot_0_is_not_first(name, published, is_first):
    assert standby.asks_slot_0_first(CONTRACTS[name], published) is is_first


def test_a_known_plan_needs_no_gil(run):
    assert run("known_plan").stderr == ""


def test_a_finaliser_can_call_with_a_new_shape_while_python_ends(run):
    done = run("shutdown")
    assert (done.stdout, done.stderr) == ("0 9.0", "")
