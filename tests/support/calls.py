"""Small helpers for tests that call operators on arrays of their own."""

import contextlib

import numpy as np
import pytest

import infini
from infini import conformance
from infini.core import dtypes

BFLOAT16 = dtypes.bfloat16.numpy
each_float = pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)


def normal(*shape, dtype=np.float32, scale=1.0, seed=0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(dtype)


def assert_near(actual, expected, rtol=0.0, atol=0.0):
    """NaN and infinities must match exactly, and so must the shape."""
    assert actual.shape == np.shape(expected)
    conformance.assert_close("the result", actual, np.asarray(expected), rtol, atol)


def assert_refused(kind, message, operator, *arguments, **keywords):
    """The error names the operator and holds `message`, and no array has changed."""
    arrays = [x for x in (*arguments, *keywords.values()) if isinstance(x, np.ndarray)]
    before = [array.tobytes() for array in arrays]
    with pytest.raises(kind, match=f"^{operator.__name__}: ") as raised:
        operator(*arguments, **keywords)
    assert message in str(raised.value)
    assert [array.tobytes() for array in arrays] == before


@contextlib.contextmanager
def on_threads(count):
    infini.set_num_threads(count)
    try:
        yield
    finally:
        infini.set_num_threads(None)
