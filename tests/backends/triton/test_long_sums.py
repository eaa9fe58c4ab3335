"""Compensated sums, in the interpreter. That is slow, so they are short, and each term is chosen to
vanish in a plain sum beside the first."""

import numpy as np
import pytest

from infini import ops
from tests.backends.triton.test_row_kernels import limited
from tests.support.triton_workers import SLOT, interpreted

NEGLIGIBLE = 0.9 * 2.0**-24


@pytest.mark.parametrize("first", [1, np.inf])
@interpreted
def test_moe_sum(first):
    x = np.full((1, 200, 2), 1000 * NEGLIGIBLE / 2, np.float32)
    x[0, 0] = 1000 * first
    out = ops.moe_sum(x, implementation_index=SLOT)
    np.testing.assert_allclose(out, x.sum(1, np.float64), rtol=1e-6)


@interpreted
def test_softmax():
    x = np.full((1, 4096), np.log(NEGLIGIBLE / 32), np.float32)
    x[0, 0] = 0
    with limited(max_row=64, tile=32):
        out = ops.softmax(x, 1, implementation_index=SLOT)
    np.testing.assert_allclose(out[0, 0], 1 / np.exp(x.astype(np.float64)).sum(), rtol=1e-6)


@interpreted
def test_attention():
    k = np.full((1, 1300, 1), np.log(NEGLIGIBLE / 32), np.float32)
    v, q = np.ones((1, 1300, 2), np.float32), np.ones((1, 65, 1), np.float32)
    k[0, 0], v[0, 1:, 1] = 0, 0
    out = ops.scaled_dot_product_attention(q, k, v, implementation_index=SLOT)
    weights = np.exp(k[0, :, 0].astype(np.float64))
    np.testing.assert_allclose(out[0, 0], weights @ v[0] / weights.sum(), rtol=1e-6)
