"""Slots side by side in `infini bench`, and their order in `infini info`. No speed is judged."""

import ctypes
import json
import os
import re
import shlex
import threading
import time

import pytest

import infini
from infini import ops, samples
from infini.backends import REGISTRY
from infini.bench import limits, other_threads, slots, timing, winners
from infini.bench.slots import SlotTime
from infini.cli import main
from infini.core import platforms
from infini.core.contract import CONTRACTS
from infini.dispatch import preference
from infini.dispatch.registry import Implementation
from tests.support import preferences
from tests.support.calls import normal
from tests.support.preferences import link_marker


@pytest.fixture(autouse=True)
def _restored():
    with preferences.restored():
        yield


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs the command on one small workload, and gives slots the times in `pretend`."""
    every_workload, run_rounds = samples.workloads, timing.run_rounds
    monkeypatch.setattr(samples, "workloads", lambda *given: [next(every_workload(*given))])
    monkeypatch.setattr(limits, "beyond_cache_bytes", lambda: 1 << 20)
    monkeypatch.setattr(timing, "ROUND_SECONDS", 1e-4)
    monkeypatch.setattr("infini.core.memory.keep_freed_memory", lambda: None)

    def run(*arguments, pretend):
        def with_pretended_times(*given):
            found = run_rounds(*given)
            for name in filter(re.compile("slot").match, found.seconds):
                found.seconds[name] = [pretend.get(int(name.split()[1]), 1.0)]
            return found

        monkeypatch.setattr(timing, "run_rounds", with_pretended_times)
        assert main(["bench", "--json", "--rounds=2", "--no-compile", *arguments]) == 0
        output, table = capsys.readouterr()
        return json.loads(output), table

    return run


def test_each_slot_is_shown_and_the_setting_picks_the_winners(bench):
    calls = iter(range(3))
    link_marker("relu", 20, declines=lambda input: "halves" if input.itemsize == 2 else None)
    infini.link("relu", platform="cpu", slot=21)(lambda out: 1 / 0)
    infini.link("relu", platform="cpu", slot=22)(lambda out: [0, 1][next(calls, 2)] and None)
    link_marker("add", 20)
    report, table = bench("relu", "add", pretend={8: 0.5, 20: 0.25, 21: 1e-9, 22: 1e-9})

    halves, floats, add = report["operators"]
    statuses = {each["slot"]: each["status"] for each in halves["slots"]}
    assert statuses == {0: "timed", 8: "timed", 20: "declined", 21: "failed", 22: "failed"}
    assert (halves["slot"], halves["seconds"], halves["slots"][2]["message"]) == (0, 1, "halves")
    assert (floats["dtype"], floats["slots"][2]["seconds"]) == ("float32", 0.25)
    assert [each["slot"] for each in add["slots"]] == [0, 8, 20]
    assert re.search(r"ours +slot 8 +slot 20 +slot 21 +slot 22 +eager", table)
    assert re.search(r"bfloat16 +1000000 +500000 +declined +failed +failed", table)
    assert re.search(r"slot 21 \(\w+\) failed: ZeroDivisionError", table)
    assert report["prefer"] == "add=20;relu=20,8"
    assert shlex.split(table.splitlines()[-1]) == ["INFINI_OPS_PREFER=add=20;relu=20,8"]


def test_ours_is_slot_0_whatever_is_preferred(bench, monkeypatch):
    link_marker("relu", 20)
    link_marker("copy", 20)
    infini.prefer(20)
    with infini.profile() as timings:
        monkeypatch.setattr(slots, "worth_timing", lambda *place: [REGISTRY.in_slot(*place, 0)])
        report, table = bench("relu", pretend={})
    assert {row.slot for row in timings.rows if row.operator in ("relu", "copy")} == {0}
    assert (report["prefer"], str(preference.in_force())) == ("", "20")
    assert table.endswith("The default order picks the winners: leave INFINI_OPS_PREFER unset.\n")


def test_an_operator_needs_no_slot_0_and_no_workloads(bench, monkeypatch):
    monkeypatch.setattr(REGISTRY, "selects", lambda name, slot: (name, slot) != ("relu", 0))
    link_marker("relu_infinilm", 20)
    assert not samples.has_workloads(CONTRACTS["relu_infinilm"])
    report, _ = bench("relu", "relu_infinilm", "--dtype=float32", pretend={20: 0.5})
    relu, *others = report["operators"]
    assert (relu["slot"], report["prefer"]) == (8, "relu_infinilm=20")
    assert [each["workload"][:7] for each in others] == ["sample:"] * 3


def test_other_numbers_of_a_slot_and_the_interpreter_are_not_timed(monkeypatch):
    def timed(platform, **plans):
        every = [Implementation(n, name, name) for name, numbers in plans.items() for n in numbers]
        monkeypatch.setattr(REGISTRY, "implementations", lambda *_: sorted(every))
        return [found.slot for found in slots.worth_timing(None, platform)]

    assert timed(platforms.CPU, native=[0], torch=[1, 8], triton=[10], acme=[16]) == [0, 8, 16]
    assert timed(platforms.known()["nvidia"], triton=[0, 10], torch=[1, 2]) == [0, 2]


def race(spread=1.0, **outcomes):
    """Takes `s16=2.0` for a slot's seconds, or a status."""
    return [
        SlotTime(int(key[1:]), "", value)
        if isinstance(value, str)
        else SlotTime(int(key[1:]), "", "timed", value, (value / spread, value * spread))
        for key, value in outcomes.items()
    ]


@pytest.mark.parametrize(
    ("races", "setting"),
    [
        ([race(s0=1, s8=0.97)], ""),
        ([race(s0=1, s8=0.9)], "relu=8"),
        ([race(s0=1, s8=0.9, spread=1.1)], ""),
        ([race(s0=1, s8=2), race(s0=1000, s8=700)], ""),
        ([race(s0=1, s16=0.5), *[race(s0=1, s16="declined")] * 30], "relu=16"),
        ([race(s0=9, s8=3, s16=1), race(s0=9, s8=8, s16="declined")], "relu=16,8"),
        ([race(s0=1, s8=9, s16=3), race(s0="declined", s8=9, s16=5)], "relu=0,16"),
        ([race(s0=9, s16=1), race(s0=9, s16="failed")], ""),
        ([race(s16="failed", s17=1)], "relu=17"),
        ([], ""),
    ],
)
def test_the_winner(races, setting):
    assert str(winners.best_order({CONTRACTS["relu"]: races})) == setting


@pytest.mark.parametrize(("seconds", "setting"), [(0.5, "relu=8"), (2, "relu=8;relu_infinilm=0")])
def test_a_legacy_name_is_kept_from_following_its_target_into_a_loss(seconds, setting):
    races = {"relu_infinilm": [race(s0=1, s8=seconds)], "relu": [race(s0=1, s8=0.5)]}
    assert str(winners.best_order({CONTRACTS[name]: races[name] for name in races})) == setting


def test_a_guests_turn_is_set_apart_by_waits(monkeypatch):
    order = []
    monkeypatch.setattr(timing, "ROUND_SECONDS", 0)
    monkeypatch.setattr(other_threads, "wait_until_idle", lambda: order.append(".") or True)
    timing.run_rounds({name: [lambda name=name: order.append(name)] for name in "abc"}, 2, ["b"])
    assert "".join(order).endswith("a.b.ca.b.c")


def test_a_spinning_thread_is_waited_for_but_not_for_ever(monkeypatch):
    library = ctypes.CDLL(None)
    lock, is_about_to_spin = ctypes.c_int(), threading.Event()
    library.pthread_spin_init(ctypes.byref(lock), 0)
    library.pthread_spin_lock(ctypes.byref(lock))
    spin = lambda: (is_about_to_spin.set(), library.pthread_spin_lock(ctypes.byref(lock)))  # noqa: E731
    (thread := threading.Thread(target=spin)).start()
    try:
        is_about_to_spin.wait()
        time.sleep(0.05)
        monkeypatch.setattr(other_threads, "_LONGEST_SPIN_SECONDS", 0.02)
        assert not other_threads.wait_until_idle()
    finally:
        library.pthread_spin_unlock(ctypes.byref(lock))
        thread.join()
    monkeypatch.setattr(other_threads, "_LONGEST_SPIN_SECONDS", 60)
    assert other_threads.wait_until_idle()


def test_openblas_gets_our_number_of_threads_even_if_it_is_loaded(monkeypatch):
    ops.matmul(normal(2, 2), normal(2, 2), implementation_index=16)
    count = ctypes.CDLL("libopenblas.so.0").openblas_get_num_threads
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "7")
    before = count(), dict(os.environ)
    with other_threads.limited_to(3):
        assert (count(), os.environ["OPENBLAS_NUM_THREADS"]) == (3, "3")
    assert (count(), dict(os.environ)) == before


def test_info_shows_the_order_in_force(capsys):
    assert main(["info"]) == 0
    assert "\nprefer     the lowest slot first\n" in capsys.readouterr().out
    link_marker("abs", 20)
    infini.prefer(20, 21)
    infini.prefer(8, operators=["mul", "rms_norm"])
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert "\nprefer     mul,rms_norm=8;20,21, then the lowest slot first\n" in output
    assert output.endswith("\ncpu asks 20, 8 for abs\ncpu asks 8, 0 for mul, rms_norm\n")


def test_a_warmup_compiles_slot_0_whatever_is_preferred():
    infini.prefer(8)
    with infini.profile() as timings:
        assert main(["warmup", "relu", "--dtype=float32"]) == 0
    assert {row.slot for row in timings.rows} == {0}
