"""The softmaxes, against their definitions in NumPy. Tolerances are relative: outputs are small."""

import math

import numpy as np
import pytest

from infini import ops
from tests.support.calls import (
    BFLOAT16,
    assert_near,
    assert_refused,
    each_float,
    normal,
    on_threads,
)
from tests.support.layouts import Guarded
from tests.support.operators import each_cpu_slot


def softmax(x, axis=-1):
    x = x.astype(np.float64)
    with np.errstate(invalid="ignore"):
        weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def causal_softmax(x):
    queries, keys = x.shape[-2:]
    out = np.zeros(x.shape)
    for i in range(queries):
        visible = i + keys - queries + 1
        out[..., i, :visible] = softmax(x[..., i, :visible])
    return out


@each_cpu_slot
@pytest.mark.parametrize("name", ["softmax", "softmax_infinilm"])
@pytest.mark.parametrize("dim", range(-3, 3))
def test_any_axis_in_place(name, dim, slot):
    x = normal(5, 130, 37, dtype=np.float64, scale=3)
    expected = softmax(x, dim)
    getattr(ops, name)(x, dim, None, x, implementation_index=slot)
    assert_near(x, expected, 1e-13)


@each_cpu_slot
@pytest.mark.parametrize("name", ["scaled_softmax", "scaled_softmax_infinilm"])
def test_the_scale_may_change_between_calls(name, slot):
    x = normal(3, 77, dtype=np.float64)
    for scale in (0.5, -40.0, 0.0):
        actual = getattr(ops, name)(x, scale, implementation_index=slot)
        assert_near(actual, softmax(scale * x), 1e-13)


@each_cpu_slot
@pytest.mark.parametrize("name", ["causal_softmax", "causal_softmax_infinilm"])
@pytest.mark.parametrize("shape", [(37, 37), (3, 5, 77), (1, 9), (5, 4098), (40, 8200)], ids=str)
def test_the_causal_diagonal_ends_at_the_bottom_right(name, shape, slot):
    x = normal(*shape, dtype=np.float64, scale=3)
    expected = causal_softmax(x)
    x[expected == 0] = np.nan
    getattr(ops, name)(x, x, implementation_index=slot)
    assert_near(x, expected, 1e-13)


@each_cpu_slot
def test_hidden_columns_are_zero_in_a_row_of_nan(slot):
    out = ops.causal_softmax(np.full((2, 3), np.nan, np.float32), implementation_index=slot)
    assert_near(out, [[math.nan, math.nan, 0], [math.nan] * 3])


@each_cpu_slot
@each_float
@pytest.mark.parametrize("dim", [0, 1])
def test_special_values(dim, dtype, slot):
    inf, nan = math.inf, math.nan
    lines = [[1, nan, 2], [inf, 0, 0], [-inf] * 3, [0, -inf, -inf], [-1e4, -1e4, -inf]]
    expected = np.array([[nan] * 3] * 3 + [[1, 0, 0], [0.5, 0.5, 0]])
    x = np.moveaxis(np.array(lines), 1, dim).astype(dtype.numpy, order="C")
    assert_near(ops.softmax(x, dim, implementation_index=slot), np.moveaxis(expected, 1, dim))


@each_cpu_slot
@pytest.mark.parametrize("copies", [1, 8], ids=["shared rows", "whole rows"])
def test_special_values_in_one_piece_of_a_long_row(copies, slot):
    x = normal(6, 13000)
    x[0, :9000], x[1, 4096:], x[2] = -math.inf, -math.inf, -math.inf
    x[3, 12999], x[4, 5000], x[5, 8200] = math.nan, math.inf, 1e30
    x = np.tile(x, (copies, 1))
    with on_threads(2):
        assert_near(ops.softmax(x, 1, implementation_index=slot), softmax(x), 1e-5)


@each_cpu_slot
def test_the_input_is_converted_to_dtype_first(slot):
    x = normal(3, 77, scale=3) + 100
    narrowed = ops.softmax(x, 1, BFLOAT16.type, implementation_index=slot)
    assert narrowed.dtype == BFLOAT16
    assert_near(narrowed, softmax(x.astype(BFLOAT16)), 2.0**-7)
    widened = ops.softmax(x, 0, np.float64, implementation_index=slot)
    assert_near(widened, softmax(x, 0), 1e-13)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((1, 128256), 1), ((1, 1100003), 1), ((9, 128256), 1), ((9000, 20), 0), ((20000, 9), 0)],
    ids=str,
)
def test_a_long_tail_is_not_lost_beside_one_large_weight(shape, dim):
    x = normal(*shape, scale=0.1)
    np.moveaxis(x, dim, 0)[0] = 17
    assert_near(ops.softmax(x, dim), softmax(x, dim), 1e-5)


@pytest.mark.parametrize("dim", [0, 1])
def test_every_tail_of_bfloat16(dim):
    guarded = Guarded("padded", misalignment=1)
    for width in range(1, 70):
        x = normal(3, width, dtype=BFLOAT16, scale=3)
        out = guarded(np.full_like(x, np.nan))
        ops.softmax(guarded(x), dim, None, out)
        assert_near(out, softmax(x, dim), 2.0**-7)
    guarded.check()


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16], ids=["float32", "bfloat16"])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(dtype):
    x = normal(24, 50257, dtype=dtype, scale=3)
    results = set()
    for count, rows in ((1, 1), (1, 24), (3, 1), (3, 24), (7, 24)):
        with on_threads(count):
            results.add(ops.softmax(x[:rows], 1)[0].tobytes())
    assert len(results) == 1


X = np.ones((2, 6), np.float32)
OUT = np.zeros((2, 6), np.float32)
HALVES = X.astype(np.float16)


@each_cpu_slot
@pytest.mark.parametrize(
    ("name", "arguments", "kind", "message"),
    [
        ("softmax", (X, 2, None, OUT), IndexError, "`dim` needs to be from -2 to 1 for `input`"),
        ("softmax", (X, 0, None, HALVES), TypeError, "`out` needs the dtype float32, got float16"),
        ("softmax", (X, 0, np.float16, OUT), TypeError, "`out` needs the dtype float16"),
        ("softmax", (X, 0, np.int32), TypeError, "`dtype` needs to be float16 or"),
        ("softmax", (X.astype(np.int32), 0), TypeError, "`input` needs the dtype float16 or"),
        ("softmax_infinilm", (X, 0, None, OUT[0]), ValueError, "`out` needs shape (2, 6)"),
        ("scaled_softmax", (X, math.inf, OUT), ValueError, "`scale` needs to be finite, got inf"),
        ("scaled_softmax_infinilm", (X, math.nan, OUT), ValueError, "`scale` needs to be finite"),
        ("causal_softmax", (X.T, OUT.T), ValueError, "no more rows than columns, got shape (6, 2)"),
        ("causal_softmax_infinilm", (X[0], OUT[0]), ValueError, "`input` needs rank 2 or more"),
    ],
)
def test_bad_input(name, arguments, kind, message, slot):
    assert_refused(kind, message, getattr(ops, name), *arguments, implementation_index=slot)
