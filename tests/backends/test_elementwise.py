"""Arithmetic and activations, against their definitions in NumPy."""

import math

import numpy as np
import pytest
import torch

from infini import ops
from infini.conformance import to_numpy, to_torch
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from tests.support.calls import BFLOAT16, assert_near, assert_refused, each_float, normal
from tests.support.layouts import Guarded
from tests.support.operators import each_cpu_slot


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2


def gelu_tanh(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def relu(x):
    return np.maximum(x, 0)


CURRENT = [
    ("relu", (), relu),
    ("sigmoid", (), sigmoid),
    ("silu", (), silu),
    ("gelu", ("none",), gelu),
    ("gelu", ("tanh",), gelu_tanh),
]
LEGACY = [
    ("relu_infinilm", (), relu),
    ("sigmoid_infinilm", (), sigmoid),
    ("gelu_infinilm", ("none",), gelu),
    ("gelu_infinilm", ("",), gelu),
    ("gelutanh_infinilm", (), gelu_tanh),
]
GATED = [
    ("silu_and_mul", silu),
    ("silu_and_mul_infinilm", silu),
    ("gelu_and_mul", gelu),
    ("gelu_tanh_and_mul", gelu_tanh),
]


@each_cpu_slot
@pytest.mark.parametrize(("name", "attributes", "definition"), CURRENT + LEGACY)
def test_activation_follows_its_definition_in_place(name, attributes, definition, slot):
    x = normal(3, 67, dtype=np.float64, scale=3)
    expected = definition(x)
    getattr(ops, name)(x, *attributes, x, implementation_index=slot)
    assert_near(x, expected, 1e-13, 1e-14)


@each_cpu_slot
@pytest.mark.parametrize(("name", "definition"), GATED)
def test_the_gate_is_the_first_half(name, definition, slot):
    x = normal(2, 3, 2 * 37, dtype=np.float64, scale=3)
    expected = definition(x[..., :37]) * x[..., 37:]
    assert_near(getattr(ops, name)(x, implementation_index=slot), expected, 1e-13, 1e-14)
    getattr(ops, name)(x, x[..., 37:], implementation_index=slot)
    assert_near(x[..., 37:], expected, 1e-13, 1e-14)


@each_cpu_slot
def test_the_gate_of_swiglu_is_its_second_argument(slot):
    x, gate = normal(2, 3, 67, dtype=np.float64, scale=3)
    assert_near(ops.swiglu(x, gate, implementation_index=slot), x * silu(gate), 1e-13)


@each_cpu_slot
@each_float
@pytest.mark.parametrize(("name", "attributes", "definition"), CURRENT)
def test_special_values_in_the_body_and_in_the_tail(name, attributes, definition, dtype, slot):
    values = [-math.inf, -1e4, -100, 0, 100, math.inf, math.nan]
    x = np.array(values * 17).astype(dtype.numpy)
    with np.errstate(invalid="ignore"):
        expected = definition(x.astype(np.float64))
    actual = getattr(ops, name)(x, *attributes, implementation_index=slot)
    if slot == 8 and attributes == ("none",):  # oneDNN gives NaN for `inf` on some processors.
        actual, expected = actual[x != math.inf], expected[x != math.inf]
    assert_near(actual, expected, CONTRACTS[name].tolerance.of(dtype)[0], 1e-30)
    if name == "silu":
        assert np.signbit(actual[x == x[1]]).all()


@each_float
def test_relu_is_torchs_to_the_bit(dtype):
    # Every pattern of the high 16 bits, so both zeros, both infinities and NaNs of both signs.
    high = np.arange(1 << 16, dtype=f"u{dtype.size}") << (dtype.bits - 16)
    x = np.concatenate([high, high + 1]).view(dtype.numpy)
    actual, expected = ops.relu(x), to_numpy(torch.relu(to_torch(x)))
    assert_near(actual, expected)
    with np.errstate(invalid="ignore"):
        is_zero = expected == 0
    assert actual[is_zero].tobytes() == expected[is_zero].tobytes()


@each_cpu_slot
@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint8, np.uint32])
def test_relu_of_integers(dtype, slot):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, limits.min + 1, 0, 1, limits.max], dtype)
    assert_near(ops.relu(x, implementation_index=slot), relu(x))


@each_cpu_slot
@pytest.mark.parametrize(
    "views",
    [lambda x: (x, x.T), lambda x: (x[:, :-1], x[:, 1:]), lambda x: (x[1:], x[:-1][::-1])],
    ids=["transposed", "shifted", "reversed"],
)
def test_an_output_may_overlap_its_input_in_any_way(views, slot):
    x, out = views(normal(150, 150))
    expected = relu(x)
    ops.relu(x, out, implementation_index=slot)
    assert_near(out, expected)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16], ids=["float32", "bfloat16"])
def test_every_tail_at_every_alignment(dtype):
    x, y = normal(2, 70, dtype=dtype)
    expected = (x.astype(np.float32) * y.astype(np.float32)).astype(dtype)
    for misalignment in (0, 1, 3):
        guarded = Guarded("dense", misalignment)
        for count in range(len(x)):
            out = guarded(np.full(count, np.nan, dtype))
            ops.mul(guarded(x[:count]), guarded(y[:count]), out)
            assert_near(out, expected[:count])
        guarded.check()


@pytest.mark.parametrize("slot", [0, 1, 8])
def test_add_broadcasts_and_takes_a_new_alpha_in_each_call(slot):
    x, y = normal(5, 1, 33, dtype=np.float64), normal(4, 1, dtype=np.float64)
    assert_near(ops.add(x, y, implementation_index=slot), x + y)
    for alpha in (0.3, -2.5, 0, 7):
        assert_near(ops.add(x, y, alpha, implementation_index=slot), x + alpha * y, 1e-15, 1e-15)


@each_cpu_slot
@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint64])
def test_integers_are_exact_and_wrap(dtype, slot):
    limits = np.iinfo(dtype)
    x, y = np.random.default_rng(0).integers(limits.min, limits.max, (2, 70), dtype)
    assert_near(ops.add(x, y, implementation_index=slot), x + y)
    assert_near(ops.add(x, y, -3.0, implementation_index=slot), x - dtype(3) * y)
    assert_near(ops.mul(x, y, implementation_index=slot), x * y)
    assert_near(
        ops.mul(x, 2**62 + 3, implementation_index=slot), x * np.int64(2**62 + 3).astype(dtype)
    )


@each_cpu_slot
def test_a_number_is_new_in_each_call_and_is_not_rounded_first(slot):
    x = normal(3, 67, dtype=BFLOAT16)
    for number in (0.1, -7, 1.003):
        for function, definition in ((ops.mul, np.multiply), (ops.add, np.add)):
            expected = definition(x.astype(np.float32), np.float32(number)).astype(BFLOAT16)
            assert_near(function(x, number, implementation_index=slot), expected)


def test_a_plan_made_for_a_whole_alpha_still_refuses_a_fraction():
    x = np.ones(4, np.int32)
    ops.add(x, x, 2.0, out := np.empty_like(x))
    assert_refused(
        ValueError, "`alpha` needs to be whole for int32, got 2.5", ops.add, x, x, 2.5, out
    )


def test_complex_arithmetic_falls_to_the_torch_slot():
    x = np.array([1 + 2j, 3 - 1j], np.complex64)
    assert_near(ops.mul(x, x), x * x)
    assert_near(ops.add(x, x, 2), 3 * x)


X = np.ones((2, 6), np.float32)
OUT = np.zeros((2, 6), np.float32)
INTS = np.ones((2, 6), np.int32)
FLOAT8 = X.astype(dtypes.float8_e4m3fn.numpy)


@each_cpu_slot
@pytest.mark.parametrize(
    ("name", "arguments", "kind", "message"),
    [
        ("add", (X, X[:, :5], OUT), ValueError, "`other` needs a shape that broadcasts with"),
        ("add", (X[0], X[0], OUT), ValueError, "`out` needs shape (6,), got (2, 6)"),
        ("add", (X, INTS, OUT), TypeError, "`other` needs the dtype float32"),
        ("add", (INTS, INTS, 2**63), ValueError, "`alpha` needs to be from"),
        ("add", (FLOAT8, FLOAT8), TypeError, "got float8_e4m3fn"),
        ("mul", (X, "2", OUT), TypeError, "`other` needs a"),
        ("mul", (INTS, 0.5), ValueError, "`other` needs to be whole for int32, got 0.5"),
        ("add", (INTS > 0, 1), TypeError, "got bool"),
        ("mul", (X, X, INTS), TypeError, "`out` needs the dtype float32, got int32"),
        ("relu", (X, OUT.T), ValueError, "`out` needs shape (2, 6), got (6, 2)"),
        ("relu", (X, np.broadcast_to(OUT, (2, 6))), ValueError, "`out` needs to be writable"),
        ("relu", (X, torch.zeros(6).expand(2, 6)), ValueError, "`out` must not overlap itself"),
        ("relu_infinilm", (X.astype(np.complex64),), TypeError, "got complex64"),
        ("sigmoid", (INTS, INTS), TypeError, "`input` needs the dtype float16 or"),
        ("silu", (X, OUT.astype(np.float64)), TypeError, "`out` needs the dtype float32"),
        ("gelu", (X, "", OUT), ValueError, "`approximate` needs one of 'none', 'tanh', got ''"),
        ("gelu", (X, OUT), TypeError, "`approximate` needs a str"),
        ("gelu_infinilm", (X, "tanh", OUT), ValueError, "`approximate` needs one of 'none', ''"),
        ("swiglu", (X, X[0], OUT), ValueError, "`gate` needs shape (2, 6) to match `input`"),
        ("swiglu", (X, INTS, OUT), TypeError, "`gate` needs the dtype float32"),
        ("silu_and_mul", (X[:, :5], OUT[:, :2]), ValueError, "`input` needs an even last axis"),
        ("gelu_and_mul", (X, OUT), ValueError, "`out` needs shape (2, 3), got (2, 6)"),
        ("gelu_tanh_and_mul", (X[0, 0, ...],), ValueError, "`input` needs rank 1 or more"),
    ],
)
def test_bad_input(name, arguments, kind, message, slot):
    assert_refused(kind, message, getattr(ops, name), *arguments, implementation_index=slot)
