"""Attention and rotation in plain float64 NumPy, sharing nothing with the operators' formulas."""

import numpy as np


def attend(q, k, v, scale=None, biases=None, softcap=0.0):
    """One sequence, as `[length, heads, D]`. `biases` broadcasts to `[heads, queries, keys]`, with
    -inf for a hidden key. Returns the result, and the lse as `[heads, queries]`."""
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    queries, heads, size = q.shape
    scale = 1 / np.sqrt(size) if scale is None else scale
    biases = np.broadcast_to(0.0 if biases is None else biases, (heads, queries, len(k)))
    out, lse = np.zeros((queries, heads, v.shape[2])), np.full((heads, queries), -np.inf)
    for head, query in np.ndindex(heads, queries):
        seen = biases[head, query] > -np.inf
        if seen.any():
            scores = k[seen, head // (heads // k.shape[1])] @ q[query, head] * scale
            scores = softcap * np.tanh(scores / softcap) if softcap else scores
            scores = scores + biases[head, query, seen]
            weights = np.exp(scores - scores.max())
            out[query, head] = weights @ v[seen, head // (heads // v.shape[1])] / weights.sum()
            lse[head, query] = scores.max() + np.log(weights.sum())
    return out, lse


def flash_biases(queries, keys, causal=False, window=(-1, -1), slopes=None):
    position, key = np.arange(queries)[:, None] + keys - queries, np.arange(keys)
    left, right = window[0], 0 if causal else window[1]
    biases = np.zeros((queries, keys))
    if left != -1:
        biases[position - key > left] = -np.inf
    if right != -1:
        biases[key - position > right] = -np.inf
    if slopes is None:
        return biases
    return biases - slopes.astype(np.float64)[:, None, None] * abs(position - key)


def rotate(head, cos, sin, adjacent, offset=0):
    """A copy of `[..., channels]` in which `len(cos)` pairs from `offset` on are rotated."""
    before = head.astype(np.float64)
    after = before.copy()
    for i, (c, s) in enumerate(zip(cos.astype(np.float64), sin.astype(np.float64), strict=True)):
        first, second = (2 * i, 2 * i + 1) if adjacent else (i, i + len(cos))
        x, y = before[..., offset + first], before[..., offset + second]
        after[..., offset + first], after[..., offset + second] = x * c - y * s, y * c + x * s
    return after
