"""The error bounds of activations that the docs state, and rounding to 16 bits."""

import functools
import math

import ml_dtypes
import numpy as np
import pytest
import torch

from infini import jit, ops
from infini.backends.cpu.drivers.formulas import EXP_EFFORT
from infini.backends.cpu.drivers.mapping import map_elements
from infini.backends.cpu.drivers.standalone import standalone
from infini.core.contract import CONTRACTS
from infini.core.dtypes import bfloat16, float16, float32
from infini.jit.targets import host_targets
from tests.support.calls import assert_near
from tests.support.operators import compiled_for
from tests.support.triton_workers import SLOT, interpreted

# An error is at most so many units in the last place of the exact result, or at most the floor.
BOUNDS = {
    "exp": {float16: (0.52, 0), bfloat16: (0.51, 2e-38), float32: (1.5, 2e-38)},
    "sigmoid": {float16: (0.52, 0), bfloat16: (0.51, 2e-38), float32: (2.5, 2e-38)},
    "silu": {float16: (0.52, 0), bfloat16: (0.51, 3e-37), float32: (2.5, 3e-37)},
    "gelu_tanh": {float16: (0.52, 0), bfloat16: (0.51, 3e-37), float32: (3, 5e-8)},
    "gelu": {float16: (2.3, 0), bfloat16: (0.6, 4e-7), float32: (3, 1.2e-7)},
}
EXACT = {
    "exp": np.exp,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu_tanh": lambda x: x / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
    "gelu": lambda x: x / 2 * torch.erfc(torch.from_numpy(-x / math.sqrt(2))).numpy(),
}
OPERATORS = {
    "sigmoid": ("sigmoid",),
    "silu": ("silu",),
    "gelu_tanh": ("gelu", "tanh"),
    "gelu": ("gelu", "none"),
}

# The others differ from the best only in instructions for dot products.
TARGETS = [t for i, t in enumerate(host_targets()) if not i or t.name in ("avx2", "x86-64")]
each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
each_half = pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def inputs(dtype):
    """All 65,536 values, or else a sweep of the bit patterns and one of the usual range."""
    if dtype is not float32:
        return np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    patterns = np.arange(0, 1 << 32, 16411, dtype=np.uint32).view(np.float32)
    return np.hstack([patterns, np.linspace(-16, 16, 500_001, dtype=np.float32)])


@functools.lru_cache(maxsize=len(EXACT))
def exact_results(name, dtype):
    return EXACT[name](inputs(dtype).astype(np.float64))


def last_place(exact, dtype):
    facts = ml_dtypes.finfo(dtype.numpy)
    exponents = np.frexp(np.maximum(abs(exact), float(facts.smallest_normal)))[1] - 1
    return np.ldexp(1.0, exponents - facts.nmant)


def assert_within_bounds(name, dtype, actual):
    exact, (ulps, floor) = exact_results(name, dtype), BOUNDS[name][dtype]
    is_finite = np.isfinite(exact.astype(dtype.numpy))
    assert_near(actual[~is_finite], exact[~is_finite].astype(dtype.numpy))
    errors = abs(actual.astype(np.float64) - exact)
    is_right = errors <= np.maximum(ulps * last_place(exact, dtype), floor)
    assert inputs(dtype)[is_finite & ~is_right][:5].tolist() == [], name


def as_an_activation(formula, *arrays):
    """In the floating-point mode, and with the stores, of an operator that needs `exp`."""

    def plan(program, out, *tensors):
        map_elements(program, formula, out, *tensors, effort=EXP_EFFORT)

    standalone(plan)(out := np.empty_like(arrays[0]), *arrays)
    return out


def activation(name, x, slot=0):
    operator, *attributes = OPERATORS[name]
    return getattr(ops, operator)(x, *attributes, implementation_index=slot)


@each_target
@pytest.mark.parametrize("dtype", [float16, bfloat16, float32], ids=str)
def test_functions_are_within_their_bounds(dtype, target):
    x = inputs(dtype)
    with compiled_for(target):
        assert_within_bounds(
            "exp", dtype, as_an_activation(lambda x: jit.exp(x, dtype.size < 4), x)
        )
        for name in OPERATORS:
            assert_within_bounds(name, dtype, activation(name, x))


@each_half
@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh"])
def test_a_gate_has_the_bounds_of_its_activation(name, dtype):
    x = inputs(dtype)
    assert_within_bounds(name, dtype, getattr(ops, f"{name}_and_mul")(np.hstack([x, x**0])))


@each_half
@interpreted
def test_the_triton_formulas_are_within_the_contracts_tolerance(dtype):
    with np.errstate(all="ignore"):
        for name, (operator, *_) in OPERATORS.items():
            tolerance = CONTRACTS[operator].tolerance.of(dtype)
            actual = activation(name, inputs(dtype), SLOT)
            assert_near(actual, exact_results(name, dtype), *tolerance)


def around_every_tie(dtype, wide):
    """Each value, each midpoint of two, and their neighbours in `wide`; and how those round."""
    halves = inputs(dtype)
    low = np.flatnonzero(np.isfinite(halves))
    # The step from the largest value is to infinity, as if that were the next power of two.
    starts = halves[low].astype(np.float64)
    ties = (starts + np.copysign(last_place(starts, dtype), starts) / 2).astype(wide)
    inside, outside = np.nextafter(ties, wide(0)), np.nextafter(ties, ties * wide(np.inf))
    values = np.hstack([halves.astype(wide), inside, ties, outside])
    return values, np.hstack([halves, halves[low], halves[low + low % 2], halves[low + 1]])


def assert_same_values(actual, expected):
    assert_near(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[expected == expected].all()


def check_casts(dtype, slot, wides=(np.float32, np.float64)):
    for wide in wides:
        halves, (values, rounded) = inputs(dtype), around_every_tie(dtype, wide)
        assert_same_values(ops.cast(halves, wide, implementation_index=slot), halves.astype(wide))
        assert_same_values(ops.cast(values, dtype.numpy, implementation_index=slot), rounded)


@each_target
@each_half
def test_every_value_widens_exactly_and_every_tie_rounds_to_even(dtype, target):
    with compiled_for(target):
        check_casts(dtype, 0)


@each_half
@interpreted
def test_the_triton_kernels_widen_and_round_alike(dtype):
    with np.errstate(all="ignore"):
        check_casts(dtype, SLOT, [np.float32])


def add_fraction(x, step, fraction):
    return jit.fma(step, fraction, x)


@each_target
@each_half
def test_arithmetic_stores_round_every_tie_to_even(dtype, target):
    """These hold bfloat16 in pairs, and an activation's may use the processor's own rounding."""
    halves = inputs(dtype)
    low = np.flatnonzero(np.isfinite(halves))
    x, wide = halves[low], halves[low].astype(np.float64)
    steps = np.copysign(last_place(wide, dtype), wide).astype(dtype.numpy)
    is_flushed = (abs(wide) < 2.0**-100) & (dtype is bfloat16)
    with compiled_for(target):
        for fraction, ends in ((127 / 256, low), (0.5, low + low % 2), (129 / 256, low + 1)):
            assert_near(ops.add(x, steps, fraction), halves[ends])
            stored = as_an_activation(add_fraction, x, steps, np.full_like(x, fraction))
            assert_near(stored[~is_flushed], halves[ends][~is_flushed])
