"""`infini.prefer` and `INFINI_OPS_PREFER`. Slot 0 of `relu` gives 0 here, and a marker its slot."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import infini
from infini import ops
from infini.backends import REGISTRY
from infini.dispatch import preference
from infini.dispatch.planner import Planner
from infini.dispatch.preference import Order
from tests.support import acceleration, preferences
from tests.support.calls import assert_near, normal
from tests.support.preferences import link_marker
from tests.support.processes import run_python

X = np.full(4, -1, np.float32)


@pytest.fixture(autouse=True)
def _restored():
    with preferences.restored():
        yield


def slot_of(function, *arguments, **keywords):
    with infini.profile() as timings:
        function(*arguments, **keywords)
    (row,) = timings.rows
    return row.slot


def test_slots_are_asked_in_the_order_given_and_then_lowest_first():
    asked = []

    def refuser(slot):
        return lambda: asked.append(slot) or "it is shy"

    for slot in (20, 21, 22, 23):
        link_marker("relu", slot, declines=refuser(slot))
    infini.prefer(22, 30, 20)
    assert (slot_of(ops.relu, X), asked) == (0, [22, 20])
    found = REGISTRY.in_order(REGISTRY.contract("relu"), infini.core.platforms.CPU)
    assert [each.slot for each in found if each.slot != 1] == [22, 20, 0, 8, 21, 23]
    assert ops.Relu.active_implementation_indices("cpu")[-4:] == [20, 21, 22, 23]


def test_a_slot_serves_the_calls_that_it_accepts():
    link_marker("relu", 20, declines=lambda input: "too long" if input.shape[0] > 4 else None)
    link_marker("relu", 21)
    infini.prefer(20, 21)
    assert [ops.relu(np.ones(size, "f4"))[0] for size in (4, 5)] == [20, 21]
    assert slot_of(ops.mul, X, X) == 0


def test_an_inactive_slot_is_passed_over():
    absent = infini.Library("absent", path="/nowhere/libabsent.so")
    infini.link("relu", platform="cpu", slot=20, library=absent, symbol="f()", returns="int")(
        lambda f: None
    )
    infini.prefer(20)
    assert slot_of(ops.relu, X) == 0


def test_a_named_slot_is_unaffected_and_keeps_its_plan(monkeypatch):
    link_marker("relu", 20)
    link_marker("relu", 21, declines=lambda: "no")
    ops.relu(X, implementation_index=0)
    infini.prefer(20)
    with pytest.raises(NotImplementedError, match=r"accepts this call; slot 21 \(\w+\): no$"):
        ops.relu(X, implementation_index=21)
    monkeypatch.setattr(Planner, "choose", None)
    assert ops.relu(X, implementation_index=0)[0] == 0


def test_an_order_that_has_not_changed_costs_no_plan(monkeypatch):
    link_marker("relu", 20)
    infini.prefer(20)
    ops.relu(X)
    monkeypatch.setattr(Planner, "choose", None)
    infini.prefer(20)
    assert ops.relu(X)[0] == 20


def test_an_operators_own_order_goes_ahead_of_the_general_one():
    for name in ("relu", "sigmoid"):
        link_marker(name, 20)
        link_marker(name, 21, declines=lambda input: "too long" if input.shape[0] > 4 else None)

    def slots():
        return slot_of(ops.relu, X), slot_of(ops.relu, normal(5)), slot_of(ops.sigmoid, X)

    infini.prefer(21, operators=[ops.relu])
    assert slots() == (21, 0, 0)
    infini.prefer(np.int64(20))
    assert slots() == (21, 20, 20)
    infini.prefer(0, operators=iter(["sigmoid"]))
    infini.prefer(8, operators=[])
    assert slots() == (21, 20, 0)
    infini.prefer(operators={"relu"})
    assert slots() == (20, 20, 0)
    infini.prefer()
    assert slots() == (0, 0, 0)
    assert preference.in_force() == Order()


def test_a_legacy_name_follows_its_target_unless_it_has_an_order():
    link_marker("silu_and_mul", 20)
    infini.prefer(20, operators=["silu_and_mul"])
    assert slot_of(ops.silu_and_mul_infinilm, X) == 20
    infini.prefer(8, operators=["silu_and_mul_infinilm"])
    assert (slot_of(ops.silu_and_mul_infinilm, X), slot_of(ops.silu_and_mul, X)) == (8, 20)


@pytest.mark.parametrize(
    ("slots", "operators", "kind", "message"),
    [
        ((True,), None, TypeError, "`slots` needs ints, got True"),
        ((np.True_,), None, TypeError, "`slots` needs ints"),
        ((8, 20.0), None, TypeError, "`slots` needs ints, got 20.0"),
        (("20",), None, TypeError, "got '20'"),
        ((None,), None, TypeError, "got None"),
        (([20, 21],), None, TypeError, "got [20, 21]; pass each slot by itself"),
        ((32,), None, ValueError, "from 0 to 31, got 32"),
        ((-1,), ["relu"], ValueError, "from 0 to 31, got -1"),
        ((10**5000,), None, ValueError, "from 0 to 31, got an int beyond"),
        ((8, 20, 8), None, ValueError, "distinct numbers, got 8 twice"),
        ((8,), "relu", TypeError, "`operators` needs a list of operators' names or functions"),
        ((), 8, TypeError, "`operators` needs a list"),
        ((8,), ["relu", 5], TypeError, "got one with 5"),
        ((), ["gemm", "rmsnorm"], ValueError, "no operator 'rmsnorm'; did you mean 'rms_norm'?"),
    ],
    ids=lambda value: "",
)
def test_bad_arguments_change_nothing(slots, operators, kind, message):
    infini.prefer(20)
    infini.prefer(16, operators=["gemm"])
    with pytest.raises(kind, match=f"^prefer: .*{re.escape(message)}"):
        infini.prefer(*slots, operators=operators)
    assert str(preference.in_force()) == "gemm=16;20"


@pytest.mark.parametrize(
    ("text", "spelt"),
    [
        ("", ""),
        (" 20 21 ;", "20,21"),
        ("21;20,", "21,20"),
        ("20;linear = 16, 8\n gemm,abs=16", "abs,gemm=16;linear=16,8;20"),
    ],
)
def test_the_variable_is_read_leniently(text, spelt):
    assert str(preference.parse(text, REGISTRY.known_names)) == spelt


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *[
            (text, f"with `;` between them, got {text!r}")
            for text in ("gemm", "gemm=", "=16", "=", "-1", "1.0", "٢", "gemm=16,linear=8")
        ],
        ("9" * 5000, "between them, got '999"),
        ("gemm=32", "from 0 to 31, got 32"),
        ("20;20", "got 20 twice"),
        ("gemm=16;gemm=8", "one order for each operator, got two of gemm"),
        ("gem=16", "no operator 'gem'; did you mean 'gemm'?"),
    ],
    ids=lambda text: text[:16],
)
def test_a_malformed_variable_is_refused(text, message):
    with pytest.raises(ValueError, match=f"^INFINI_OPS_PREFER.*{re.escape(message)}"):
        preference.parse(text, REGISTRY.known_names)


def test_the_variable_loads_nothing_early_and_a_provider_needs_no_torch(tmp_path):
    selection = '{"relu": {"implementations": "all"}, "mul": {"implementations": [0]}}'
    (path := tmp_path / "ops.json").write_text(selection)
    code = """
        import sys, numpy as np, infini
        from infini import ops
        assert "infini.backends.linked.providers" not in sys.modules
        x = np.ones(2, "f4")
        results = [ops.relu(x)]
        infini.link("relu", platform="cpu", slot=20, declines=lambda: "no")(lambda out: None)
        results += [ops.relu(x)]
        infini.link("relu", platform="cpu", slot=21)(lambda out: out.fill(21))
        results += [ops.relu(x), ops.mul(x, x)]
        infini.prefer()
        results += [ops.relu(x), ops.relu(x, implementation_index=21)]
        print([int(each[0]) for each in results], "torch" in sys.modules)
    """
    output, _ = run_python(code, INFINI_OPS_PREFER="mul,abs=8;20,21", INFINI_OPS_OPS=path)
    assert output == "[1, 1, 21, 1, 1, 21] False"


def _instance(x, out):
    relu = ops.Relu(x, out)
    return lambda: relu(x, out)


def _recording(x, out):
    with infini.record() as step:
        ops.relu(x, out)
    return step.replay


def _nested_recording(x, out):
    inner = _recording(x, out)
    with infini.record() as outer:
        inner()
    return outer.replay


def _compiled(x, out):
    graph = torch.compile(lambda x: ops.relu(x) + 0, backend="aot_eager", fullgraph=True)
    return lambda: out.copy_(graph(x))


WAYS = {
    "function": lambda x, out: lambda: ops.relu(x, out),
    "returning": lambda x, out: lambda: out.copy_(ops.relu(x)),
    "instance": _instance,
    "run_calls": lambda x, out: lambda: infini.run_calls([(ops.relu, x, out)] * 2),
    "recording": _recording,
    "nested recording": _nested_recording,
    "dispatcher": lambda x, out: lambda: out.copy_(torch.ops.infini.relu(x)),
    "autograd": lambda x, out: lambda: out.copy_(ops.relu(x.clone().requires_grad_()).detach()),
    "compiled": _compiled,
}


@pytest.mark.parametrize("way", WAYS)
def test_earlier_plans_follow(way):
    link_marker("relu", 20)
    out = torch.ones(4)
    call, seen = WAYS[way](torch.tensor(X), out), []
    for change in (
        infini.prefer,
        lambda: infini.prefer(21, 20),
        lambda: link_marker("relu", 21),
        infini.prefer,
    ):
        change()
        for _ in range(2):
            call()
            seen.append(out[0].item())
    assert seen == [0, 0, 20, 20, 21, 21, 0, 0]


def test_recorded_calls_that_shared_a_plan_keep_their_own_numbers_and_libraries():
    kinds = []

    @infini.link("rms_norm", platform="cpu", slot=20, declines=lambda eps: "no" * (eps > 2) or None)
    def fill(eps, out):
        kinds.append(type(out))
        out[...] = eps

    inputs = [X, X, torch.tensor(X), X]
    outputs = [np.zeros(4, "f4"), np.zeros(4, "f4"), torch.zeros(4), np.zeros(4, "f4")]
    with infini.record() as step:
        for x, eps, out in zip(inputs, (1.0, 2.0, 1.0, 3.0), outputs, strict=True):
            ops.rms_norm(x, x, eps, out)
    infini.prefer(20)
    step.replay()
    assert [float(out[0]) for out in outputs] == pytest.approx([1, 2, 1, 0.5])
    assert kinds == [np.ndarray, np.ndarray, torch.Tensor]


def test_a_recording_is_planned_again_with_its_lists_as_they_were():
    parts = [normal(2), normal(3)]
    with infini.record() as step:
        joined = ops.cat(parts, 0)
    expected = np.concatenate(parts)
    parts.reverse()
    infini.prefer(8)
    assert slot_of(step.replay) == 8
    assert np.array_equal(joined, expected)


def test_a_changed_tensor_is_refused_as_such_and_a_failed_plan_leaves_the_recording_whole():
    link_marker("relu", 20, declines=lambda: 1 / 0)
    x, out = torch.ones(4), torch.zeros(4)
    replay = _recording(x, out)
    infini.prefer(20)
    with pytest.raises(Exception, match="division by zero"):
        replay()
    assert not out.any()
    memory, x.data = x.data, torch.ones(5)
    infini.prefer(8)
    with pytest.raises(RuntimeError, match="`input` was resized"):
        replay()
    x.data = memory
    assert slot_of(replay) == 8
    assert out.all()


def pause():
    """Returns a function that waits, the first time, and the events that tell of it and end it."""
    is_waiting, may_go_on = threading.Event(), threading.Event()

    def wait():
        if not is_waiting.is_set():
            is_waiting.set()
            assert may_go_on.wait(60)

    return wait, is_waiting, may_go_on


@pytest.mark.parametrize("change", [lambda: infini.prefer(21), lambda: link_marker("relu", 22)])
def test_a_plan_that_is_under_way_serves_only_its_own_call(change):
    wait, is_waiting, may_go_on = pause()
    link_marker("relu", 20, declines=lambda: wait())
    link_marker("relu", 21)
    infini.prefer(22, 20)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(ops.relu, X)
        assert is_waiting.wait(60)
        change()
        may_go_on.set()
    assert first.result()[0] == 20
    assert ops.relu(X)[0] in (21, 22)


def test_a_replay_follows_while_an_earlier_one_still_runs():
    wait, is_waiting, may_go_on = pause()
    infini.link("sigmoid", platform="cpu", slot=20)(lambda out: wait())
    link_marker("relu", 21)
    infini.prefer(20)
    with infini.record() as step:
        ops.sigmoid(X)
        out = ops.relu(X)
    with ThreadPoolExecutor() as pool:
        earlier = pool.submit(step.replay)
        assert is_waiting.wait(60)
        infini.prefer(21)
        step.replay()
        seen = [out[0]]
        may_go_on.set()
    earlier.result()
    seen.append(out[0])
    step.replay()
    assert [*seen, out[0]] == [21, 0, 21]


def test_an_accelerated_model_follows_and_stays_right():
    stock, ours = acceleration.make_pair()
    prompt = acceleration.tokens()

    def decode(model):
        with torch.no_grad():
            cache = model(prompt).past_key_values
            return model(prompt[:, :1], past_key_values=cache).logits

    expected = decode(stock)
    for slot in (0, 8, 16):
        infini.prefer(slot)
        with infini.profile() as timings:
            acceleration.assert_close(decode(ours), expected)
        has_slot = slot in ops.Linear.active_implementation_indices("cpu")
        assert {row.slot for row in timings.rows if row.operator == "linear"} == {slot * has_slot}


def test_quantising_gives_the_same_bits_under_any_order():
    weight = normal(32, 256)
    packed = infini.quantize(weight, "q4_k")
    values = infini.dequantize(packed)
    infini.prefer(8)
    assert np.array_equal(infini.quantize(weight, "q4_k").data, packed.data)
    assert_near(infini.dequantize(packed), values)


def test_a_change_that_ctrl_c_has_cut_short_can_be_made_again(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    link_marker("relu", 20)
    assert slot_of(ops.relu, X) == 0
    with monkeypatch.context() as patch:
        patch.setattr(preference._launcher, "publish_order", interrupt)
        with pytest.raises(KeyboardInterrupt):
            infini.prefer(20)
    infini.prefer(20)
    assert slot_of(ops.relu, X) == 20


def test_a_recording_follows_after_a_nested_list_has_changed():
    link_marker("tensordot", 20)
    x, out, dims = torch.ones(2, 2), torch.zeros(2, 2), [[1], [0]]
    with infini.record() as step:
        ops.tensordot(x, x, dims, out)
    dims[0][0] = 0
    infini.prefer(20)
    step.replay()
    assert (out == 20).all()
