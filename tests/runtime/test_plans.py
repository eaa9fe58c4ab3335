"""A kept plan serves the calls that it was made for, and no others."""

import gc
import itertools
import math
import sys
import weakref

import numpy as np
import pytest

from infini import ops
from infini.dispatch.planner import Planner
from infini.jit import compiler
from infini.runtime import _launcher
from infini.runtime.plan import Plan, Work
from tests.support.calls import on_threads
from tests.support.operators import each_cpu_slot


@pytest.fixture
def planned(monkeypatch):
    """The operators that are planned from now on."""
    names, plan = [], Planner.__call__
    monkeypatch.setattr(
        Planner,
        "__call__",
        lambda self, *rest: names.append(self.contract.name) or plan(self, *rest),
    )
    return names


def test_numbers_and_data_change_without_a_new_plan(planned):
    ops.RmsNorm.clear_cache()
    x, weight = np.ones((2, 8)), np.ones(8)
    assert (ops.rms_norm(x, weight, 0.0) == 1).all()
    assert (ops.rms_norm(x, weight, 3.0) == 0.5).all()
    weight *= 4
    assert (ops.rms_norm(x.copy(), weight, 3.0) == 2).all()
    assert planned == ["rms_norm"]
    ops.RmsNorm.clear_cache()
    ops.rms_norm(x, weight, 3.0)
    assert planned == ["rms_norm"] * 2


def test_a_number_that_breaks_a_rule_is_refused_after_one_that_kept_it():
    ones = np.ones(3, np.int32)
    assert ops.add(ones, ones, 2.0).tolist() == [3] * 3
    with pytest.raises(ValueError, match=r"`alpha`.*2\.5"):
        ops.add(ones, ones, 2.5)


def test_an_int_that_rounds_to_a_limit_is_not_taken_for_it():
    x = np.ones(1, np.int64)
    assert [ops.fill(x, value)[0] for value in (1, 2**53, 2**53 + 1)] == [1, 2**53, 2**53 + 1]


def test_an_int_too_large_for_a_double_keeps_its_sign():
    def plan(values, keywords, operand_count):
        if values[0].example < 0:
            raise ValueError("negative")
        return Plan("test", Work(), guards=((0, 0, np.inf, False),))

    function = _launcher.Operator(plan)
    function(1)
    with pytest.raises(ValueError, match="negative"):
        function(-(10**400))


def test_strides_are_part_of_the_key():
    whole = np.arange(24.0).reshape(3, 8)
    for view in (whole[:, :4].copy(), whole[:, :4], whole[:, ::2], whole[::-1, 4:]):
        assert (ops.mul(view, view) == view * view).all()


@each_cpu_slot
def test_overlap_is_judged_in_each_call(slot):
    for shift in (5000, 0, 1, -1, 100, 5000, 1):
        memory = np.arange(15000.0)
        x, out = memory[5000:10000], memory[5000 + shift :][:5000]
        expected = x + x
        ops.add(x, x, out, implementation_index=slot)
        assert (out == expected).all()


@each_cpu_slot
def test_a_product_into_one_of_its_inputs(slot):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 70, 70)).astype(np.float32)
    expected = a @ b.T
    ops.linear(a, b, None, a, implementation_index=slot)
    assert (a == expected).all()


def test_interleaved_slices_are_not_copied(monkeypatch):
    from infini.backends.cpu.drivers import mapping

    monkeypatch.delattr(mapping, "staged")
    whole = np.ones((6, 10))
    ops.add(whole[:, :5], whole[:, :5], whole[:, 5:])
    assert (whole == [1] * 5 + [2] * 5).all()


def test_two_outputs_may_not_overlap():
    x = np.ones((2, 4))
    with pytest.raises(ValueError, match="`input` and `residual` are both written"):
        ops.fused_add_rms_norm(x, x, None, 1e-6)
    assert (x == 1).all()


def test_many_shapes_neither_compile_nor_grow(monkeypatch):
    x, out = np.ones((2, 120_000), np.float32)
    shapes = itertools.product(range(2, 49), repeat=3)

    def blocks_after(count):
        for shape in itertools.islice(shapes, count):
            size = math.prod(shape)
            ops.relu(x[:size].reshape(shape), out[:size].reshape(shape))
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(2 * _launcher.CACHED_PLANS)
    monkeypatch.delattr(compiler, "load")
    assert blocks_after(100_000 - 2 * _launcher.CACHED_PLANS) < before + 1000


@pytest.mark.parametrize(("shapes", "most_misses"), [(5000, 0), (9000, 2500)])
def test_a_cycle_of_shapes_mostly_hits_even_if_it_does_not_fit(shapes, most_misses):
    misses = []
    function = _launcher.Operator(lambda *_: misses.append(1) or Plan("test", Work()))
    arrays = [np.broadcast_to(0.0, size) for size in range(shapes)]
    for _ in range(4):
        misses.clear()
        for array in arrays:
            function(array)
    assert len(misses) <= most_misses


def test_plans_that_share_a_key_or_have_long_keys_are_bounded():
    alive = weakref.WeakSet()

    def plan(values, keywords, operand_count):
        alive.add(run := lambda operands: None)
        guards = ((0, values[0].example, values[0].example, False),) * operand_count
        return Plan("test", Work(function=run), guards=guards)

    function = _launcher.Operator(plan)
    for number in range(3000):
        function(number)
    assert len(alive) == 1024
    for number in range(50):
        function(number, "x" * (1 << 20) + str(number))
    assert len(alive) < 1024


def test_a_plan_that_was_cut_for_the_threads_serves_that_count_only(planned):
    x, weight = np.ones((200, 64), np.float32), np.ones((300, 64), np.float32)
    ops.Linear.clear_cache()
    ops.Relu.clear_cache()
    for count in (2, 2, 5, 2):
        with on_threads(count):
            ops.relu(ops.linear(x, weight))
    assert planned == ["linear", "relu", "linear"]


def test_calls_keep_no_reference_to_their_arguments():
    x, out, bad = np.ones(7), np.ones(7), np.ones(8)
    before = list(map(sys.getrefcount, (x, out, bad)))
    for slot in (0, 8) * 3:
        ops.add(x, x, out, implementation_index=slot)
        ops.cat([x, x], 0, implementation_index=slot)
        with pytest.raises(ValueError, match="`out`"):
            ops.add(x, x, bad, implementation_index=slot)
    gc.collect()
    assert list(map(sys.getrefcount, (x, out, bad))) == before
