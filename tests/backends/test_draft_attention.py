"""Masks among the new tokens of `paged_attention`, and merging results by their log-sum-exps."""

import numpy as np
import pytest

from infini import ops
from tests.backends.test_cache_forms import PAGE, normal
from tests.support.attention import attend, flash_biases
from tests.support.operators import each_cpu_slot

HEADS, KEYS = 4, 9 * PAGE
CACHES = normal(2, 9, PAGE, 2, 64)
K, V = CACHES.reshape(2, KEYS, 2, 64)


def paged(q, counts, lengths, slot=None, first_page=0, **options):
    table = np.tile(np.arange(first_page, 9), (len(counts), 1))
    tables = np.cumsum([0, *counts]), np.array(lengths), table
    return ops.paged_attention(q, *CACHES, *tables, **options, implementation_index=slot)


def ancestors(count, columns):
    """The mask of a random tree, whose row for a token has the token and its ancestors."""
    mask, draw = np.eye(count, max(count, columns), dtype=bool), np.random.default_rng(count)
    for token in range(1, count):
        mask[token] |= mask[draw.integers(token)]
    return mask[:, :columns]


@each_cpu_slot
@pytest.mark.parametrize("columns", [0, 7, 32])
def test_a_tree_of_drafts(columns, slot):
    """The trees straddle blocks of keys, and the last is wider than any mask."""
    counts, lengths = [6, 1, 20, 40], [131, 5, 20, 140]
    q, masks = normal(sum(counts), HEADS, 64), [ancestors(count, columns) for count in counts]
    mask = np.concatenate(masks)
    if columns == 32:
        mask = np.packbits(mask, 1, "little").view(np.uint16)
    out, lse = paged(q, counts, lengths, slot, mask=mask, return_softmax_lse=True)
    for stop, count, length, own in zip(np.cumsum(counts), counts, lengths, masks, strict=True):
        biases, rows = flash_biases(count, length, True), slice(stop - count, stop)
        biases[:, length - count :][:, :columns][~own[:, :count]] = -np.inf
        expected = attend(q[rows], K[:length], V[:length], biases=biases)
        assert abs(out[rows] - expected[0]).max() < 1e-5
        assert abs(lse[:, rows] - expected[1]).max() < 1e-5


@pytest.mark.parametrize("slot", [0])
@pytest.mark.parametrize("causal", [False, True])
def test_a_chain_has_the_bits_of_causal_attention(causal, slot):
    counts, lengths = [6, 40], [131, 140]
    q, mask = normal(46, HEADS, 64), np.concatenate([np.tri(n, 40, dtype=bool) for n in counts])
    found = paged(q, counts, lengths, slot, mask=mask, causal=causal, return_softmax_lse=True)
    expected = paged(q, counts, lengths, slot, return_softmax_lse=True)
    assert [x.tobytes() for x in found] == [x.tobytes() for x in expected]


@each_cpu_slot
def test_a_hidden_key_is_not_the_largest_score(slot):
    """Otherwise the weights of the keys that are seen would underflow."""
    for count in (2, 40):
        q, mask = np.repeat(100 * K[None, 0], count, 0).repeat(2, 1), np.eye(count, dtype=bool)
        out, _ = paged(q, [count], [count], slot, mask=mask, return_softmax_lse=True)
        np.testing.assert_allclose(out[:, ::2], V[:count], 1e-6)


@each_cpu_slot
def test_two_parts_merge_into_the_whole(slot):
    q, options = normal(5, HEADS, 64), {"return_softmax_lse": True}
    prefix = paged(q, [5], [3 * PAGE], slot, causal=False, **options)
    suffix = paged(q, [5], [KEYS - 3 * PAGE], slot, first_page=3, **options)
    ops.merge_attn_states(*prefix, *suffix, None, *prefix, implementation_index=slot)
    expected = attend(q, K, V, biases=flash_biases(5, KEYS, True))
    for found, exact in zip(prefix, expected, strict=True):
        assert abs(found - exact).max() < 1e-5


@each_cpu_slot
def test_the_lse_counts_a_sink(slot):
    q, sinks = normal(41, HEADS, 64), np.array([6, -np.inf, 200, -3], np.float32)
    _, lse = paged(q, [1, 40], [KEYS, 0], slot, sinks=sinks, return_softmax_lse=True)
    np.testing.assert_allclose(lse[:, 0], np.logaddexp(attend(q[:1], K, V)[1][:, 0], sinks), 1e-6)
    assert (sinks == lse[:, 1:].T).all()


@each_cpu_slot
@pytest.mark.parametrize("empty", [-np.inf, np.inf])
def test_an_empty_part_is_ignored(empty, slot):
    """Tokens lack a prefix, a suffix, both, and a prefix by their place."""
    results, lses = normal(2, 4, 3, 46), 300 * normal(2, 3, 4)
    lses[0, :, 0] = lses[1, :, 1] = lses[:, :, 2] = empty
    results[0, 0] = results[1, 1] = results[:, 2] = results[0, 3] = np.nan
    lse = np.zeros((3, 4), np.float32)
    parts = results[0], lses[0], results[1], lses[1]
    out = ops.merge_attn_states(*parts, 3, output_lse=lse, implementation_index=slot)
    for token, part in ((0, 1), (1, 0), (3, 1)):
        assert (out[token] == results[part, token]).all()
        assert (lse[:, token] == lses[part, :, token]).all()
    assert not out[2].any()
    assert (lse[:, 2] == -np.inf).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": np.ones((2, 2), "f")}, TypeError, "`mask` needs the dtype bool or uint8 or"),
        ({"mask": np.ones((3, 2), bool)}, ValueError, r"`mask` needs shape \(2, any\)"),
        ({"softmax_lse": np.ones((4, 2), "f")}, ValueError, "`softmax_lse` needs to be given exa"),
    ],
)
def test_refusals_of_attention(options, error, message):
    with pytest.raises(error, match=f"paged_attention: {message}"):
        paged(normal(2, HEADS, 64), [2], [9], **options)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("suffix_output", normal(2, 3, 9), ValueError),
        ("prefix_lse", normal(2, 3), ValueError),
        ("prefix_lse", normal(3, 2).astype(np.float16), TypeError),
        ("output_lse", normal(2, 3), ValueError),
        ("prefill_tokens_with_context", -1, ValueError),
    ],
)
def test_refusals_of_merging(name, value, error):
    part = {"output": normal(2, 3, 8), "lse": normal(3, 2)}
    arguments = {f"{side}_{kind}": x for side in ("prefix", "suffix") for kind, x in part.items()}
    with pytest.raises(error, match=f"merge_attn_states: `{name}` needs"):
        ops.merge_attn_states(**arguments | {name: value})
