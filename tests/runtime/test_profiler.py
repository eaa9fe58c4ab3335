import json
import threading
import time

import numpy as np
import pytest
import torch

import infini
from infini import jit, ops
from infini.backends.cpu.drivers.standalone import standalone
from infini.runtime import profiler


def ones(*shape):
    return np.ones(shape, np.float32)


def facts(function, *arguments, **keywords):
    with infini.profile() as timings:
        function(*arguments, **keywords)
    (row,) = timings.rows
    return row.bytes, row.flops


def test_calls_are_counted_by_operator_slot_and_shapes_wherever_they_are_made():
    x, weight, out = ones(2, 8), ones(3, 8), ones(2, 3)
    with infini.record() as step:
        ops.linear(x, weight, out=out)
        ops.relu(out, out)
    with infini.profile() as timings:
        step.replay()
        infini.run_calls([(ops.linear, x, weight, None, out)] * 3)
        ops.linear(x[:1], weight)
        ops.relu(out, out, implementation_index=8)
        thread = threading.Thread(target=step.replay)
        thread.start()
        thread.join()
        with pytest.raises(IndexError):
            ops.embedding(np.array([5]), weight)
    step.replay()
    assert sorted(row[:4] for row in timings.rows) == [
        ("linear", 0, "float32 [1,8] [3,8] [1,3]", 1),
        ("linear", 0, "float32 [2,8] [3,8] [2,3]", 5),
        ("relu", 0, "float32 [2,3] [2,3]", 2),
        ("relu", 8, "float32 [2,3] [2,3]", 1),
    ]
    lines = str(timings).splitlines()
    assert lines[0].split()[:3] == ["operator", "slot", "calls"]
    assert ["linear", "0", "6"] in [line.split()[:3] for line in lines]
    assert lines[-1].startswith("running ")


def test_bytes_and_flops():
    assert facts(ops.linear, ones(2, 8), ones(3, 8)) == (4 * (16 + 24 + 6), 2 * 2 * 3 * 8)
    assert facts(ops.gemm, ones(8, 2), ones(8, 3), trans_a=1)[1] == 2 * 2 * 3 * 8
    assert facts(ops.fused_add_rms_norm, ones(2, 8), ones(2, 8), ones(8), 0.1) == (4 * 72, 0)
    assert facts(ops.embedding, np.arange(2), ones(1000, 8)) == (16 + 2 * 64, 0)
    assert facts(ops.conv2d, ones(1, 2, 5, 5), ones(4, 2, 3, 3))[1] == 2 * 4 * 9 * 18
    q = ones(1, 2, 4, 8)
    assert facts(ops.scaled_dot_product_attention, q, q, q, is_causal=True)[1] == 4 * 2 * 10 * 8


@pytest.mark.parametrize(
    ("window", "pairs", "keys"), [(-1, 9 + 10 + 1 + 2, 12), (2, 3 + 3 + 1 + 2, 6)]
)
def test_attention_counts_the_keys_in_use_and_not_the_cache(window, pairs, keys):
    q, cache, lengths = ones(2, 2, 6, 8), ones(2, 1000, 3, 8), np.array([10, 2], np.int32)
    options = {"cache_seqlens": lengths, "causal": True, "window_size": (window, 0)}
    expected = 2 * q.nbytes + keys * 2 * 3 * 8 * 4, 4 * pairs * 6 * 8
    assert facts(ops.flash_attn_with_kvcache, q, cache, cache, **options) == expected


def test_planning_and_compiling_are_apart(monkeypatch):
    clock = iter(range(0, 10**12, 10**9))
    with infini.profile() as timings, monkeypatch.context() as patch:
        patch.setattr(time, "monotonic_ns", lambda: next(clock))
        with profiler.span("planning", "a"), profiler.span("compiling", "b"):
            pass
    assert (timings.planning, timings.compiling) == ({"a": 2}, {"b": 1})

    @jit.kernel
    def new(task: jit.Value):
        pass

    ops.Silu.clear_cache()
    ops.relu(ones(3))
    with infini.profile() as timings:
        ops.silu(ones(3))
        ops.relu(ones(3))
        standalone(lambda program: program.run(new, 1, cost=0))()
    assert list(timings.planning) == ["silu"]
    assert "test_profiler.new" in timings.compiling


def test_the_trace_has_each_call_within_the_block_and_in_order(tmp_path):
    x = ones(4)
    with infini.record() as step:
        ops.relu(x, x)
        ops.mul(x, x, x)
    ops.Add.clear_cache()
    start = time.monotonic_ns() / 1e3
    with infini.profile() as timings:
        step.replay()
        ops.add(x, x)
    end = time.monotonic_ns() / 1e3
    timings.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    events = [event for event in events if event["cat"] != "compiling"]
    assert [event["name"] for event in events] == ["relu", "mul", "planning add", "add"]
    times = [start, *(t for e in events for t in (e["ts"], e["ts"] + e["dur"])), end]
    assert np.diff(times).min() > -0.01
    assert {(e["ph"], e["tid"]) for e in events} == {("X", threading.get_native_id())}
    assert events[0]["args"] == {"slot": 0, "shapes": "float32 [4] [4]", "bytes": 32, "flops": 0}


def test_profiles_nest_and_totals_outlast_the_trace(monkeypatch):
    monkeypatch.setattr(profiler, "_MOST_EVENTS", 3)
    with infini.profile() as outer:
        with infini.profile() as inner:
            ops.relu(ones(1))
        for size in range(1, 10):
            ops.relu(ones(size))
    assert [sum(row.calls for row in each.rows) for each in (inner, outer)] == [1, 10]
    assert len(outer._events) == 3
    assert "5 other sets" in str(outer)
    assert str(infini.profile()).endswith("compiling 0.000 ms")


def test_operators_show_in_torchs_profiler_once_each():
    x, array = torch.ones(2, 4), ones(4)
    with infini.record() as step:
        ops.silu(x, x)
        ops.silu(x, x)
    with torch.profiler.profile(record_shapes=True) as timings:
        ops.relu(x)
        ops.mul(array, array)
        step.replay()
        infini.run_calls([(ops.add, x, x, x)] * 3)
        torch.ops.infini.sigmoid(x)
        with pytest.raises(IndexError):
            ops.embedding(torch.tensor([7]), x)
    events = [event for event in timings.events() if event.name.startswith("infini::")]
    names = [event.name.removeprefix("infini::") for event in events]
    assert names == ["relu", "mul", "silu", "silu", "add", "add", "add", "sigmoid", "embedding"]
    assert events[0].input_shapes == [[2, 4], [2, 4]]
