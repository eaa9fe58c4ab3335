"""Two sequences share a paged KV cache: their keys are stored, and then each decodes a token."""

import numpy as np

import infini.ops as ops

PAGES, PAGE, HEADS, KV_HEADS, SIZE = 8, 16, 8, 2, 64
random = np.random.default_rng(0)
k_cache, v_cache = np.zeros((2, PAGES, PAGE, KV_HEADS, SIZE), np.float32)
lengths = np.array([40, 7], np.int32)
block_table = np.array([[5, 0, 3], [6, -1, -1]], np.int32)  # Entries past the end are not read.

keys, values = [], []
for pages, length in zip(block_table, lengths, strict=True):
    k, v = random.standard_normal((2, length, KV_HEADS, SIZE), np.float32)
    positions = np.arange(length)
    slots = pages[positions // PAGE] * PAGE + positions % PAGE
    ops.reshape_and_cache_flash(k, v, slots, key_cache=k_cache, value_cache=v_cache)
    keys.append(k)
    values.append(v)

q = random.standard_normal((2, 1, HEADS, SIZE), np.float32)
out = ops.flash_attn_with_kvcache(
    q, k_cache, v_cache, cache_seqlens=lengths, block_table=block_table, causal=True
)

for query, k, v, result in zip(q[:, 0], keys, values, out[:, 0], strict=True):
    k, v = (each.repeat(HEADS // KV_HEADS, axis=1).astype(np.float64) for each in (k, v))
    weights = np.exp(np.einsum("hd,khd->hk", query, k) / SIZE**0.5)
    expected = np.einsum("hk,khd->hd", weights / weights.sum(-1, keepdims=True), v)
    np.testing.assert_allclose(result, expected, atol=1e-5)
print("attended over", lengths, "keys:", out.shape)
