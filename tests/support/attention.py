"""Attention and rotation in plain float64 NumPy, sharing nothing with the operators' formulas."""

import numpy as np
import pytest

from infini import ops
from infini.cli import conformance
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from tests.support.calls import on_threads
from tests.support.layouts import Guarded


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


def assert_within_tolerance(name, actual, expected, dtype=None):
    bounds = CONTRACTS[name].tolerance.of(dtype or dtypes.BY_NAME[actual.dtype.name])
    assert actual.shape == expected.shape
    conformance.assert_close(name, actual, expected, *bounds)


def run_guarded(name, arguments, slot, layout="dense"):
    """Runs the operator on misaligned copies with guard bytes, and returns those."""
    guarded = Guarded(layout, misalignment=1)
    placed = conformance.map_tensors(guarded, arguments)
    getattr(ops, name)(**placed, implementation_index=slot)
    guarded.check()
    return placed


def tensor_bytes(arguments):
    return {name: x.tobytes() for name, x in arguments.items() if isinstance(x, np.ndarray)}


def assert_refused(name, arguments, slot, kind, message):
    """The call raises `kind`, with the operator's name and `message`, and writes nothing."""
    before = tensor_bytes(arguments)
    with pytest.raises(kind, match=f"^{name}: .*{message}"):
        getattr(ops, name)(**arguments, implementation_index=slot)
    assert tensor_bytes(arguments) == before


def assert_same_on_any_thread_count(name, arguments):
    results = []
    for count in (1, 2, 5):
        with on_threads(count):
            results.append(tensor_bytes(run_guarded(name, arguments, 0)))
    assert results[0] != tensor_bytes(arguments)
    assert results[0] == results[1] == results[2]
