"""The launcher's own memory, under long argument lists, re-entry and other threads."""

import gc
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from infini import ops
from infini.runtime import _launcher
from infini.runtime.plan import Plan, Work


def operator_running(function):
    return _launcher.Operator(lambda *_: Plan("test", Work(function=function)))


def duck(array, on_read):
    return types.SimpleNamespace(
        data_ptr=lambda: (on_read(), array.ctypes.data)[1],
        shape=array.shape,
        stride=lambda: tuple(step // array.itemsize for step in array.strides),
        dtype=array.dtype,
        device=types.SimpleNamespace(type="cpu"),
    )


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("count", [31, 32, 33, 64, 65, 300])
def test_more_tensors_than_a_call_has_room_for_at_first(count, wrap):
    parts = [wrap(np.full((1, 2), float(number))) for number in range(count)]
    for _ in range(2):
        assert ops.cat(parts, 0)[:, 1].tolist() == list(range(count))


def test_keys_of_every_length_tell_their_last_character():
    plans = []
    function = _launcher.Operator(lambda values, *_: plans.append(values) or Plan("test", Work()))
    lengths = (*range(17), *range(2020, 2060), 100_000)
    calls = [("a" * length + last,) for length in lengths for last in "ab\0é\u0101\ud800\U0001f600"]
    for arguments in calls * 2:
        function(*arguments)
    assert plans == calls


def test_a_list_that_is_emptied_while_it_is_read():
    parts = [np.full(2, float(number)) for number in range(4)]
    expected = np.concatenate(parts)
    ops.cat([parts[0], duck(parts[1], lambda: None), *parts[2:]], 0)
    parts[1] = duck(parts[1], parts.clear)
    assert (ops.cat(parts, 0) == expected).all()


def test_a_list_that_holds_itself():
    parts = [np.ones(2)]
    parts.append(parts)
    with pytest.raises(TypeError, match=r"^cat: "):
        ops.cat(parts, 0)


def test_an_argument_may_call_the_operator_and_clear_its_plans():
    x = np.arange(-2.0, 3.0)

    def reenter():
        ops.relu(x)
        ops.Relu.clear_cache()

    for _ in range(3):
        assert ops.relu(duck(x, reenter)).tolist() == [0, 0, 0, 1, 2]


def test_an_argument_that_calls_the_operator_for_ever():
    endless = duck(np.ones(2), lambda: ops.relu(endless))
    with pytest.raises(RecursionError):
        ops.relu(endless)


def test_a_plan_may_be_dropped_while_it_runs():
    seen = []
    function = operator_running(
        lambda operands: (_launcher.clear_plans(function), seen.extend(operands))
    )
    function(1)
    function(2.5)
    assert seen == [1, 2.5]


def test_a_plan_that_is_being_freed_may_call_its_operator():
    freed = []

    def plan(values, keywords, operand_count):
        def run(operands):
            pass

        if values != ("again",):
            weakref.finalize(run, lambda: freed.append(function("again"))).atexit = False
        return Plan("test", Work(function=run))

    function = _launcher.Operator(plan)
    count = _launcher.CACHED_PLANS + 500
    for number in range(count):
        function(str(number))
    assert 500 <= len(freed) < 520  # The plan for "again" has taken a place too.
    _launcher.clear_plans(function)
    assert len(freed) == count


def test_an_instance_is_freed_with_its_plans():
    x = np.ones(3)
    instance = ops.Relu(x, x)
    instance(x, x)
    function = weakref.ref(instance._run)
    del instance
    gc.collect()
    assert function() is None


def test_eight_threads_call_while_another_clears_the_plans():
    finished = threading.Event()

    def call(number):
        wrap = torch.from_numpy if number % 2 else np.asarray
        generator = np.random.default_rng(number)
        for turn in range(150):
            rows = (1, 3, 400)[turn % 3]  # The last releases the GIL, and uses the pool.
            x, weight = (generator.integers(-9, 9, (n, 64)).astype("f") for n in (rows, 40))
            total = wrap(np.empty_like(x))
            ops.add(wrap(x), wrap(x), total, implementation_index=0 if turn % 10 else 8)
            product = np.asarray(ops.linear(total, wrap(weight)))
            assert (product == np.einsum("mk,nk->mn", 2 * x, weight)).all()

    def clear():
        clears = 0
        while not finished.wait(1e-4):
            ops.Add.clear_cache()
            ops.Linear.clear_cache()
            clears += 1
        return clears

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(9) as pool:
        clears = pool.submit(clear)
        try:
            list(pool.map(call, range(8)))
        finally:
            finished.set()
            sys.setswitchinterval(interval)
    assert clears.result() > 0
