"""Subnormal arithmetic can take a hundred times as long, so sums run with it switched off."""

import numpy as np
import pytest

from infini import ops
from tests.support.calls import BFLOAT16, assert_near, on_threads
from tests.support.operators import each_cpu_slot

TINY = np.finfo(np.float32).tiny


def assert_the_caller_still_has_subnormals():
    assert np.float32(1e-40) * np.float32(2) > np.float32(1e-40)


@pytest.mark.parametrize("rows", [1, 40], ids=["few rows", "many rows"])
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16], ids=["float32", "bfloat16"])
def test_no_thread_multiplies_a_subnormal_weight(dtype, rows):
    """Each product would be a normal number, so a 0 shows that the weight was read as 0."""
    x, weight = np.full((rows, 512), 1e30, dtype), np.full((2048, 512), 1e-40, dtype)
    assert weight.all()
    with on_threads(3):
        assert not ops.linear(x, weight).any()
    assert_the_caller_still_has_subnormals()


@pytest.mark.parametrize("dim", [0, 1])
def test_no_thread_of_a_softmax_makes_a_subnormal(dim):
    line = np.hstack([np.zeros(100), np.full(1000, -95), np.linspace(-110, -80, 2996)])
    x = np.moveaxis(np.tile(line, (64, 1)), 1, dim).astype(np.float32, order="C")
    with on_threads(3):
        out = ops.softmax(x, dim)
    assert ((out == 0) | (out >= TINY)).all()
    assert_near(out, np.exp(x.astype(np.float64)) / 100, 1e-5, 3e-38)
    assert_the_caller_still_has_subnormals()


@each_cpu_slot
def test_any_slot_is_right_to_within_the_subnormals(slot):
    x, weight = np.ones((2, 64), np.float32), np.full((8, 64), 1e-40, np.float32)
    assert_near(ops.linear(x, weight, implementation_index=slot), np.zeros((2, 8)), 0, TINY)
    logits = np.array([0] + [-95] * 63, np.float32)
    assert_near(ops.softmax(logits, 0, implementation_index=slot), logits == 0, 0, TINY)
    assert_the_caller_still_has_subnormals()
