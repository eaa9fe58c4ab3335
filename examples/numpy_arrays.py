"""Operators on NumPy arrays. This needs no torch."""

import ml_dtypes
import numpy as np

import infini.ops as ops

random = np.random.default_rng(0)
x = random.standard_normal((4, 256), np.float32)
weight = (random.standard_normal((10, 256)) / 16).astype(ml_dtypes.bfloat16)

normed = ops.rms_norm(x, np.ones(256, np.float32), 1e-6)  # Leave the output out to get it back,
logits = np.empty((4, 10), np.float32)
ops.linear(normed, weight, out=logits)  # or pass one. The weights stay in bfloat16.

expected = x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) @ weight.astype(np.float64).T
np.testing.assert_allclose(logits, expected, atol=1e-5)
print("best classes:", logits.argmax(-1))
