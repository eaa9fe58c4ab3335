"""Faults that the fuzzer has found, each in its smallest form."""

import numpy as np
import pytest

from infini import ops
from infini.backends.linked import prototypes
from tests.support.calls import BFLOAT16
from tests.support.operators import each_cpu_slot


@each_cpu_slot
@pytest.mark.parametrize(
    "p", [np.float32(1e-40), BFLOAT16.type(1e-40), np.float64(1e-320)], ids=lambda p: p.dtype.name
)
def test_a_subnormal_top_p_keeps_one_token(p, slot):
    logits = np.tile(np.float32([0, 0.1, 0]), (50, 1))
    tokens = ops.top_k_top_p_sampler(logits, None, np.full(1, p), implementation_index=slot)
    assert tokens.tolist() == [1] * 50


@each_cpu_slot
def test_with_no_keys_a_nan_query_gets_zeros(slot):
    query, nothing = np.ones((1, 2, 3, 8), np.float32), np.ones((1, 2, 0, 8), np.float32)
    query[0, 0, 0, 0] = np.nan
    out = ops.scaled_dot_product_attention(query, nothing, nothing, implementation_index=slot)
    assert np.array_equal(out, np.zeros(query.shape))


@each_cpu_slot
@pytest.mark.parametrize(("dtype", "expected"), [(np.float32, -np.inf), (np.float64, -1e39)])
def test_a_scale_is_rounded_like_the_sums(dtype, expected, slot):
    ones, y = np.ones((2, 2), dtype), np.empty((2, 2), dtype)
    ops.gemm(ones, ones, ones, 1.0, -1e39, 0, 0, y, implementation_index=slot)
    assert (y == expected).all()


@each_cpu_slot
def test_an_empty_sum_is_scaled_too(slot):
    a, b, y = np.ones((2, 0)), np.ones((0, 3)), np.zeros((2, 3))
    ops.gemm(a, b, None, np.nan, 0.0, 0, 0, y, implementation_index=slot)
    assert np.isnan(y).all()


@pytest.mark.parametrize(
    ("symbol", "message"),
    [
        ("f(std::vector<long, bool)", "a demangled function"),
        ("f(long>, bool<)", "a demangled function"),
        ("f(long, , bool)", "a demangled function"),
        ('f(long")', "a demangled function"),
        (f"f({'std::optional<' * 1000}long{'>' * 1000})", "templates at most 32 deep"),
        ("f" * 10**6, "at most 16384 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_a_malformed_signature_is_refused_before_the_compiler_sees_it(symbol, message):
    with pytest.raises(ValueError, match=f"link: `symbol` needs .*{message}"):
        prototypes.parse(symbol, "void", ())
