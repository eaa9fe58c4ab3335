"""`infini bench --device`, with the CPU passed off as an accelerator."""

import contextlib
import itertools
import json
from types import SimpleNamespace

import pytest
import torch

from infini import conformance, ops, samples
from infini.bench import accelerator
from infini.cli import main, options
from infini.core import dtypes, platforms
from infini.core.contract import CONTRACTS
from infini.core.errors import CompileFailed, Declined
from infini.dispatch.planner import Planner
from infini.dispatch.registry import Implementation
from tests.support.accelerators import Event
from tests.support.operators import forget_plans
from tests.support.triton_workers import needs_triton


@pytest.fixture
def stand_in(monkeypatch):
    row = platforms._unchecked("stand-in", "cpu")
    monkeypatch.setattr(options, "find_device", lambda text: (row, "cpu"))
    monkeypatch.setattr(accelerator, "FLUSHED_BYTES", 1 << 16)
    monkeypatch.setattr(accelerator, "MATRIX_SIZE", 32)
    for name, value in (
        ("Event", Event),
        ("device", lambda device: contextlib.nullcontext()),
        ("get_device_name", lambda device: "Stand-in"),
    ):
        monkeypatch.setattr(torch.cpu, name, value, raising=False)


@needs_triton
def test_bench_uses_the_devices_timers(stand_in, monkeypatch, capsys):
    monkeypatch.setattr(Event, "elapsed_time", lambda start, end: 2.0)
    flags = ["--device=x", "--json", "--no-compile", "--rounds=1"]
    chosen = ["--workloads", r"^4096 x 1024$|^decode 1 x 128, heads 9/"]
    names = ["reshape_and_cache_flash", "flash_attn_with_kvcache"]
    assert main(["bench", *names, *flags, *chosen]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["machine"]["device"] == "Stand-in (stand-in)"
    assert report["limits"]["copy_bytes_per_second"] == (1 << 16) / 2e-3
    rows, attention = report["operators"]
    assert (rows["moved_bytes"], rows["bound"]) == (4 * 4096 * 1024 * 2, "memory")
    assert (rows["seconds"], rows["peer_seconds"]) == (2e-3, {"eager": 2e-3})
    assert [(each["slot"], each["seconds"]) for each in rows["slots"]] == [(0, 2e-3), (8, 2e-3)]
    assert report["prefer"] == ""
    assert attention["share_of_limit"] == pytest.approx(attention["flops"] / (2 * 32**3))


@needs_triton
@pytest.mark.parametrize(("refusal", "status"), [(Declined, "declined"), (CompileFailed, "failed")])
def test_a_kernel_that_does_not_compile_fails(stand_in, monkeypatch, capsys, refusal, status):
    def refuse(call):
        print("What Triton prints")
        raise refusal("at 1:2:\nno such name")

    usual, kernel = Planner._candidates, Implementation(0, "triton", refuse)
    monkeypatch.setattr(
        Planner,
        "_candidates",
        lambda self, call: usual(self, call) if call.slot else iter([kernel]),
    )
    forget_plans()
    flags = ["--device=x", "--json", "--no-compile", "--rounds=1", "--dtype=float32"]
    assert main(["bench", "silu", *flags, "--workloads", "^1 x"]) == (status == "failed")
    ours = json.loads(capsys.readouterr().out)["operators"][0]["slots"][0]
    assert ours["status"] == status
    assert ("no such name" in ours["message"]) == (status == "failed")


@pytest.mark.parametrize("name", ["flash_attn_varlen_func", "flash_attn_with_kvcache"])
def test_the_attention_peers_do_the_same_work(name):
    workload = next(samples.workloads(CONTRACTS[name], dtypes.float32))
    arguments = conformance.on_device(CONTRACTS[name], workload.make_arguments(), "cpu")
    (peer,) = accelerator._ATTENTION_PEERS[name](arguments)()
    ours = getattr(ops, name)(**arguments)
    torch.testing.assert_close(peer.transpose(1, 2).reshape(ours.shape), ours)


def test_a_device_without_events_is_timed_between_waits(stand_in, monkeypatch):
    for name in ("Event", "device", "get_device_name"):
        monkeypatch.delattr(torch.cpu, name)
    clock, queued = [0.0], []
    monkeypatch.setattr(torch.cpu, "synchronize", lambda: queued and clock.append(queued.pop()))
    monkeypatch.setattr(accelerator, "time", SimpleNamespace(perf_counter=lambda: sum(clock)))
    timed = accelerator.Accelerator(platforms.CPU, "cpu", rounds=3)
    assert timed.race({"ours": lambda: queued.append(0.5)}) == {"ours": 0.5}
    assert "the host's clock" in timed.describe()["timer"]


def test_bench_shows_the_hosts_time_beside_the_devices(stand_in, monkeypatch, capsys):
    clock = itertools.count(step=7e-6)
    monkeypatch.setattr(Event, "elapsed_time", lambda start, end: 2.0)
    monkeypatch.setattr(accelerator, "time", SimpleNamespace(perf_counter=clock.__next__))
    flags = ["--device=x", "--json", "--no-compile", "--rounds=1", "--workloads=^1 x 4096$"]
    assert main(["bench", "relu", *flags]) == 0
    output, table = capsys.readouterr()
    assert json.loads(output)["operators"][0]["host_seconds"] == pytest.approx(7e-6)
    heading, row = (next(x for x in table.splitlines() if word in x) for word in ("host", "4096"))
    assert row[: heading.index("host") + len("host")].endswith(" 7.0")


def test_a_provider_that_raises_leaves_the_race(stand_in):
    calls = iter(range(2))
    timed = accelerator.Accelerator(platforms.CPU, "cpu", rounds=3)
    found = timed._run_rounds({"guest": lambda: 1 / (1 - next(calls, 1)), "ours": int}, ["guest"])
    assert (list(found.errors), list(found.seconds)) == (["guest"], ["ours"])


def test_only_operators_are_timed_on_a_device(stand_in, capsys):
    assert main(["bench", "--device=x", "--overhead"]) == 1
    assert "--device times operators" in capsys.readouterr().err
