"""The error bounds that docs/vector-language.md states."""

import math

import mpmath
import numpy as np
import pytest

from infini import jit
from infini.backends.cpu.drivers.mapping import map_elements
from infini.backends.cpu.drivers.standalone import standalone

EXACT = {
    "exp": mpmath.exp,
    "log": mpmath.log,
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)),
    "tanh": mpmath.tanh,
    "erf": mpmath.erf,
    "erfc": mpmath.erfc,
}
IN_FLOAT64 = {
    "exp": np.exp,
    "log": np.log,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
}
# The range, and the bound in units in the last place.
BOUNDS = {
    "exp": (-86, 88.7, 1.5),
    "log": (0, 1e30, 2.5),
    "sigmoid": (-86, 100, 3),
    "tanh": (-30, 30, 3),
    "erf": (-10, 10, 3),
    "erfc": (-10, 2, 10),
}


def evaluate(name, x, **options):
    def plan(program, input, out):
        map_elements(program, lambda value: getattr(jit, name)(value, **options), out, input)

    out = np.empty_like(x)
    standalone(plan)(x, out)
    return out


def points(name, count, dtype):
    """Evenly over the range and near 0, and evenly over the exponents."""
    low, high, _ = BOUNDS[name]
    random = np.random.default_rng(0)
    magnitudes = np.exp(random.uniform(-70, 70, count)) * random.choice([-1, 1], count)
    x = np.hstack([random.uniform(low, high, count), random.uniform(-2, 2, count), magnitudes])
    return x[(low < x) & (x < high)].astype(dtype)


@pytest.mark.parametrize("name", BOUNDS)
def test_float32_ulps(name):
    x = points(name, 100_000, np.float32)
    exact = IN_FLOAT64[name](x.astype(np.float64))
    ulps = abs(evaluate(name, x) - exact) / np.spacing(abs(exact).astype(np.float32))
    assert ulps.max() <= BOUNDS[name][2]


@pytest.mark.parametrize("name", BOUNDS)
def test_float64_ulps(name):
    x = points(name, 700, np.float64)
    with mpmath.workprec(90):
        pairs = zip(x.tolist(), evaluate(name, x).tolist(), strict=True)
        ulps = [abs(y - EXACT[name](mpmath.mpf(value))) / math.ulp(y) for value, y in pairs]
    assert max(ulps) <= BOUNDS[name][2]


@pytest.mark.parametrize("name", [name for name in BOUNDS if name != "log"])
def test_fast_forms_are_far_finer_than_sixteen_bits(name):
    x = points(name, 30_000, np.float32)
    exact = IN_FLOAT64[name](x.astype(np.float64))
    assert abs(evaluate(name, x, fast_math=True) / exact - 1).max() <= 5e-5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", BOUNDS)
def test_special_values(name, dtype):
    x = np.array([np.nan, -np.inf, np.inf, 0, -0.0, -1e30, 1e30, -1e4, 1e4], dtype)
    with np.errstate(all="ignore"):
        expected = IN_FLOAT64[name](x.astype(np.float64)).astype(dtype)
    np.testing.assert_allclose(evaluate(name, x), expected, rtol=4 * np.finfo(dtype).eps)
