"""`infini.record` keeps calls, and a replay runs them on what their tensors hold by then."""

import gc
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import infini
from infini import conformance, ops, samples
from infini.core.contract import CONTRACTS
from infini.dispatch.planner import Planner
from tests.support.calls import normal, on_threads
from tests.support.operators import TESTED
from tests.support.processes import run_python


class Subclass(torch.Tensor):
    pass


def recorded(function, *arguments, **keywords):
    with infini.record() as step:
        function(*arguments, **keywords)
    return step


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_nothing_runs_until_a_replay_which_reads_the_present_values(wrap):
    total, step_size = wrap(np.zeros(3)), wrap(np.ones(3))
    with infini.record() as step:
        ops.add(total, step_size, 2.0, out=total)
        doubled = ops.add(total, total)
    assert total.tolist() == [0] * 3
    step.replay()
    step_size[:] = 10
    step.replay()
    assert (total.tolist(), doubled.tolist()) == ([22] * 3, [44] * 3)


@pytest.mark.parametrize("name", TESTED)
def test_a_replay_of_every_operator_equals_its_call(name):
    contract = CONTRACTS[name]
    case = next(samples.cases(contract, contract.tested_dtypes[0]))
    if name == "top_k_top_p_sampler":  # It takes no seed.
        case.arguments["k"] = 1
    direct, replayed = (conformance.map_tensors(np.array, case.arguments) for _ in range(2))
    results = getattr(ops, name)(**direct)
    with infini.record() as step, infini.profile() as timings:
        later = getattr(ops, name)(**replayed)
    with timings:
        step.replay()
    np.testing.assert_equal((later, replayed), (results, direct))
    assert [(row.operator, row.calls) for row in timings.rows] == [(name, 1)]


def test_attention_follows_the_lengths_and_checks_them_each_time():
    q, out = np.zeros((2, 1, 1, 1, 8), np.float32)
    cache = np.arange(32, dtype=np.float32).repeat(8).reshape(2, 16, 1, 8)
    lengths, table = np.array([99], np.int32), np.array([[0, 1]], np.int32)
    with infini.record() as step:
        ops.flash_attn_with_kvcache(
            q, cache, cache, cache_seqlens=lengths, block_table=table, causal=True, out=out
        )
    for length in (3, 21):
        lengths[0] = length
        step.replay()
        assert out.ravel().tolist() == pytest.approx([(length - 1) / 2] * 8)
    table[0, 1] = 2
    with pytest.raises(IndexError, match=r"^flash_attn_with_kvcache: `block_table` .* got 2$"):
        step.replay()
    assert out.max() == pytest.approx(10)


def layers(rows):
    x, weight, scale = normal(rows, 256), normal(512, 256, scale=0.1), normal(256)
    for _ in range(20):
        x = ops.rms_norm(ops.add(x, ops.silu_and_mul(ops.linear(x, weight))), scale, 1e-6)
    return x


def test_plans_follow_the_number_of_threads_and_results_do_not(monkeypatch):
    expected, planned, plan = layers(70), [], Planner.choose
    with on_threads(2), infini.record() as step:
        result = layers(70)
    monkeypatch.setattr(
        Planner, "choose", lambda self, call: planned.append(call.name) or plan(self, call)
    )
    for count in (2, 7, 7, 1):
        result[:] = 0
        with on_threads(count):
            step.replay()
        assert np.array_equal(result, expected)
    assert planned == ["linear"] * 2


def test_it_keeps_its_tensors_and_its_plans_alive_and_no_longer_than_itself():
    x, out = torch.ones(4), np.zeros(4, np.float32)
    step, alive = recorded(ops.add, x, x, out), weakref.ref(x)
    x.step = step
    del x
    ops.Add.clear_cache()
    gc.collect()
    step.replay()
    assert out.tolist() == [2] * 4
    del step
    gc.collect()
    assert alive() is None


def move_storage(tensor):
    tensor.untyped_storage().resize_(1 << 22)


CHANGES = {
    "grown": lambda tensor: tensor.resize_(1000, 1000),
    "shrunk": lambda tensor: tensor.resize_(1),
    "transposed": lambda tensor: tensor.transpose_(0, -1),
    "replaced": lambda tensor: setattr(tensor, "data", tensor.data.clone()),
    "reinterpreted": lambda tensor: setattr(tensor, "data", tensor.data.view(torch.int32)),
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "moved": move_storage,
    "shared": lambda tensor: tensor.share_memory_(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("shape", [(2, 2), (2, 1, 1, 1, 1, 1, 2)], ids=["rank 2", "rank 7"])
@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
def test_a_torch_tensor_that_has_changed_is_refused_before_anything_runs(kind, shape, change):
    x, first, second = (torch.ones(shape).as_subclass(kind) for _ in range(3))
    with infini.record() as step:
        ops.add(first, first, first)
        ops.relu(x, second)
    step.replay()
    step.replay()
    CHANGES[change](x)
    with pytest.raises(RuntimeError, match=r"^relu: `input` was resized, moved or made read-only"):
        step.replay()
    assert (first == 4).all()


def test_a_torch_tensor_that_has_since_been_negated_is_refused():
    x = torch.ones(4)
    with infini.record() as step:
        ops.relu(x, torch.ones(4))
    step.replay()
    torch._C._set_neg(x, True)
    with pytest.raises(RuntimeError, match=r"^relu: `input`"):
        step.replay()


@pytest.mark.parametrize(
    "change", [lambda a: a.resize(99, refcheck=False), lambda a: a.setflags(write=False)]
)
def test_an_array_that_has_changed_is_refused(change):
    out = np.zeros(4)
    step = recorded(ops.relu, np.ones(4), out=out)
    change(out)
    with pytest.raises(RuntimeError, match=r"^relu: `out` was resized"):
        step.replay()


def test_a_producer_is_replayed_as_long_as_it_exports_the_same_memory():
    x, out = np.ones(3), np.zeros(3)
    producer = types.SimpleNamespace(__dlpack__=x.__dlpack__)
    step = recorded(ops.relu, producer, out)
    x[:] = 5
    step.replay()
    assert out.tolist() == [5] * 3
    producer.__dlpack__ = x.copy().__dlpack__
    with pytest.raises(RuntimeError, match="`input` was resized, moved"):
        step.replay()


@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
def test_a_replay_bumps_each_written_version_once(kind):
    x, out = torch.ones(4), torch.zeros(4).as_subclass(kind)
    with infini.record() as step:
        for _ in range(5):
            ops.relu(x, out)
    before = out._version
    step.replay()
    assert (out._version - before, x._version) == (1, 0)


def test_inference_tensors_and_weights_that_need_gradients():
    weight = torch.nn.Parameter(torch.ones(2, 3))
    with torch.inference_mode():
        x, out = torch.ones(1, 3), torch.zeros(1, 2)
    with infini.record() as step:
        product = ops.linear(x, weight)
        ops.relu(product, out)
    step.replay()
    assert (out.tolist(), product.requires_grad) == ([[3, 3]], False)


def test_a_call_on_another_slot_is_replayed_in_its_turn():
    x, negated = torch.ones(3), torch.zeros(3)
    with infini.record() as step:
        ops.add(x, x, x)
        ops.mul(x, x, x, implementation_index=8)
        ops.neg(x, negated)
        ops.add(negated, x, 2.0, x)
    assert x.tolist() == [1] * 3
    step.replay()
    step.replay()
    assert x.tolist() == [64] * 3


def test_calls_that_go_through_torch_are_refused():
    x = torch.ones(3)
    step = recorded(ops.relu, x)
    with FlopCounterMode(display=False), pytest.raises(RuntimeError, match="would not see"):
        step.replay()
    with infini.record():
        with pytest.raises(RuntimeError, match=r"^relu: .* cannot be recorded"):
            torch.ops.infini.relu(x)
        with FlopCounterMode(display=False), pytest.raises(RuntimeError, match="be recorded"):
            ops.relu(x)


def test_run_calls_instances_and_replays_are_recorded_too():
    total, one = np.zeros(1), np.ones(1)
    inner = recorded(ops.add, total, one, total)
    with infini.record() as step:
        infini.run_calls([(ops.add, total, one, total)] * 2)
        ops.Add(total, one, total)(total, one, total)
        inner.replay()
    del inner
    assert total.item() == 0
    step.replay()
    assert total.item() == 4
    one.setflags(write=False)
    with pytest.raises(RuntimeError, match="`other` was"):
        step.replay()


def test_quantizing_is_not_recorded():
    model = torch.nn.Sequential(torch.nn.Linear(32, 16))
    torch.nn.init.constant_(model[0].weight, -8)
    with infini.record():
        values = infini.dequantize(infini.quantize(np.full((16, 32), -8, np.float32), "q4_0"))
        weight = infini.accelerate(model, quantize="q4_0")[0].weight.clone()
    assert (values == -8).all()
    assert (weight == -8).all()


def test_a_child_that_is_forked_in_a_block_runs_its_calls():
    code = """
        import os, numpy as np, infini
        with infini.record(), infini.profile() as timings:
            if not (child := os.fork()):
                os._exit(int(infini.ops.add(np.ones(1), np.ones(1))[0]) + 10 * len(timings.rows))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(code)[0] == "2"


def test_other_threads_are_not_recorded_and_may_replay_together():
    x, out = np.ones(1 << 18), np.zeros(1 << 18)
    with ThreadPoolExecutor(4) as pool:
        with infini.record() as step:
            assert pool.submit(ops.add, x, x).result()[0] == 2
            ops.relu(x, out)
        list(pool.map(lambda _: step.replay(), range(40)))
    assert out.all()


def test_a_block_that_another_thread_ends():
    x, step = np.ones(1), infini.record()
    step.__enter__()
    thread = threading.Thread(target=step.__exit__, args=(None, None, None))
    thread.start()
    thread.join()
    assert ops.add(x, x).item() == 2


def test_a_draw_without_a_seed_differs_between_replays():
    with infini.record() as step:
        chosen = ops.top_k_top_p_sampling_from_logits(np.zeros((1, 10_000), np.float32))
    assert len({step.replay() or chosen.item() for _ in range(8)}) > 1


def test_misuse():
    x = np.ones(2)
    with infini.record() as step:
        with pytest.raises(RuntimeError, match="has yet to end"):
            step.replay()
        with pytest.raises(RuntimeError, match="already recording"), infini.record():
            pass
        with pytest.raises(ValueError, match=r"^add: "):
            ops.add(x, np.ones(3))
    step.replay()
    with pytest.raises(RuntimeError, match="only once"), step:
        pass
    with pytest.raises(ValueError, match=r"^add: "), infini.record() as broken:
        ops.add(x, np.ones(3))
    with pytest.raises(RuntimeError, match="incomplete"):
        broken.replay()
    assert ops.add(x, x).tolist() == [2, 2]


def test_ctrl_c_stops_a_replay_and_run_calls_between_calls():
    code = """
        import os, signal, threading, time, numpy as np, infini
        from infini import ops
        infini.set_num_threads(1)
        x, out = np.ones((2, 1500, 1500), np.float32)
        count, one = np.zeros(1), np.ones(1)
        calls = [(ops.add, count, one, count), (ops.linear, x, x, None, out)] * 60
        with infini.record() as step:
            infini.run_calls(calls)

        def interrupt():
            while not count[0]:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        for run in (step.replay, lambda: infini.run_calls(calls)):
            count[0] = 0
            threading.Thread(target=interrupt).start()
            try:
                run()
            except KeyboardInterrupt:
                print(count[0] < 30)
    """
    assert run_python(code)[0].split() == ["True", "True"]
