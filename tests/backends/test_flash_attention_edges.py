"""Special values, shared memory and bad input, for attention over packed sequences and caches."""

import numpy as np
import pytest

from infini import ops
from infini.core.dtypes import float32
from infini.samples.generators import InputGenerator
from tests.support.attention import attend
from tests.support.by_name import assert_refused, assert_within_tolerance
from tests.support.operators import each_cpu_slot

VARLEN, KVCACHE = "flash_attn_varlen_func", "flash_attn_with_kvcache"
PAGED, PAGED_PREFILL = "paged_attention_infinilm", "paged_attention_prefill_infinilm"
SIZE = 8
SCORING = {"causal": True, "window_size": (-1, -1), "softcap": 0.0}


def full(value, *shape):
    return np.full((*shape, SIZE), value, np.float32)


def ints(values, dtype=np.int32):
    return np.array(values, dtype)


def varlen(queries=(2, 1), keys=(5, 3), **changes):
    return {
        "q": full(0, sum(queries), 1),
        "k": full(1, sum(keys), 1),
        "v": full(np.arange(sum(keys))[:, None, None], sum(keys), 1),
        "cu_seqlens_q": ints(np.cumsum([0, *queries])),
        "cu_seqlens_k": ints(np.cumsum([0, *keys])),
        "max_seqlen_q": max(queries),
        "max_seqlen_k": max(keys),
        "dropout_p": 0.0,
        "deterministic": False,
        "return_attn_probs": False,
        "out": full(7, sum(queries), 1),
        **SCORING,
        **changes,
    }


def kvcache(**changes):
    """Two sequences, each with two pages of four."""
    return {
        "q": full(0, 2, 1, 1),
        "k_cache": full(1, 4, 4, 1),
        "v_cache": full(1, 4, 4, 1),
        "cache_seqlens": ints([5, 3]),
        "block_table": ints([[3, 1], [0, 2]]),
        "rotary_interleaved": False,
        "num_splits": 0,
        "return_softmax_lse": False,
        "out": full(7, 2, 1, 1),
        **SCORING,
        **changes,
    }


def paged(**changes):
    return {
        "q": full(0, 2, 1),
        "k_cache": full(1, 4, 1, 4),
        "v_cache": full(1, 4, 1, 4),
        "block_tables": ints([[3, 1], [0, 2]]),
        "seq_lens": ints([5, 3]),
        "scale": 1.0,
        "out": full(7, 2, 1),
        **changes,
    }


def paged_prefill(**changes):
    return paged(**{"cum_seq_lens_q": ints([0, 1, 2]), **changes})


MAKE = {VARLEN: varlen, KVCACHE: kvcache, PAGED: paged, PAGED_PREFILL: paged_prefill}
NEW = {"k": full(2, 2, 1, 1), "v": full(2, 2, 1, 1)}


def first_channel(name, arguments, slot):
    getattr(ops, name)(**arguments, implementation_index=slot)
    return arguments["out"][..., 0].ravel()


@each_cpu_slot
def test_the_unwritten_part_of_a_cache_may_hold_nan(slot):
    caches, one = full(np.nan, 2, 4, 4, 1), np.ones(1, np.float32)
    k, v = full(1, 3, 1), full([[[1]], [[2]], [[3]]], 3, 1)
    slots = ints([0, 1, 2], np.int64)
    ops.reshape_and_cache_flash(k, v, slots, one, one, "auto", *caches, implementation_index=slot)
    arguments = kvcache(k_cache=caches[0], v_cache=caches[1], cache_seqlens=ints([0, 3]))
    np.testing.assert_allclose(first_channel(KVCACHE, arguments, slot), [0, 2], rtol=1e-6)


@each_cpu_slot
def test_causal_queries_stand_at_the_last_keys(slot):
    np.testing.assert_allclose(first_channel(VARLEN, varlen([2], [5]), slot), [1.5, 2], rtol=1e-6)


@each_cpu_slot
@pytest.mark.parametrize("queries", [3, 40])
@pytest.mark.parametrize("keys", [0, 1])
def test_a_query_that_sees_no_key_gets_zeros(slot, queries, keys):
    arguments = varlen([queries], [keys], v=full(5, keys, 1))
    expected = [0] * (queries - keys) + [5] * keys
    np.testing.assert_array_equal(first_channel(VARLEN, arguments, slot), expected)


@each_cpu_slot
@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (3, 3), (2, 7), (1, 67), (1, 600), (40, 40), (70, 70), (40, 515)]
)
def test_nan_in_a_query_gives_nan_for_that_query_alone(slot, queries, keys):
    arguments = varlen([queries], [keys])
    arguments["q"][0, 0, 3] = np.nan
    is_nan = np.isnan(first_channel(VARLEN, arguments, slot))
    assert is_nan.tolist() == [True] + [False] * (queries - 1)


@each_cpu_slot
@pytest.mark.parametrize("queries", [1, 40])
def test_keys_before_the_window_may_hold_nan(slot, queries):
    arguments = varlen([queries], [600], window_size=(2, 0))
    for name in "kv":
        arguments[name][: 598 - queries] = np.nan
    expected = np.arange(600 - queries, 600) - 1
    np.testing.assert_allclose(first_channel(VARLEN, arguments, slot), expected, rtol=1e-6)


@each_cpu_slot
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores_pick_one_key(slot, queries, sign):
    arguments = varlen([queries], [600], q=full(sign * 1e4, queries, 1), causal=False)
    arguments["k"][333] += sign * 0.5
    np.testing.assert_allclose(first_channel(VARLEN, arguments, slot), 333, rtol=1e-6)


@each_cpu_slot
def test_rows_outside_the_running_totals_are_not_written(slot):
    arguments = varlen([50], [1], v=full(5, 1, 1), cu_seqlens_q=ints([3, 45]), causal=False)
    assert first_channel(VARLEN, arguments, slot).tolist() == [7] * 3 + [5] * 42 + [7] * 5


@each_cpu_slot
@pytest.mark.parametrize("shared", "qkv")
def test_out_may_be_an_input(slot, shared):
    q, k, v = InputGenerator(float32, "shared").normal(3, 330, 1, SIZE)
    expected, _ = attend(q, k, v)
    arguments = varlen([330], [330], q=q, k=k, v=v, causal=False)
    ops.flash_attn_varlen_func(**{**arguments, "out": arguments[shared]}, implementation_index=slot)
    assert_within_tolerance(VARLEN, arguments[shared], expected)


@each_cpu_slot
def test_caches_that_are_only_read_may_be_one_read_only_array(slot):
    cache = np.broadcast_to(full(3), (4, 4, 1, SIZE))
    arguments = kvcache(k_cache=cache, v_cache=cache)
    np.testing.assert_allclose(first_channel(KVCACHE, arguments, slot), 3, rtol=1e-6)
    assert_refused(
        KVCACHE, {**arguments, **NEW}, slot, ValueError, "`k_cache` needs to be writable"
    )


@each_cpu_slot
def test_a_length_below_one_gives_zeros_in_legacy_decoding(slot):
    arguments = paged(seq_lens=ints([-1, 0]), block_tables=ints([[-1, -1], [99, 99]]))
    assert first_channel(PAGED, arguments, slot).tolist() == [0, 0]


@each_cpu_slot
def test_a_kept_plan_checks_each_new_length(slot):
    for length in (8, 1):
        assert first_channel(KVCACHE, kvcache(cache_seqlens=length), slot) == pytest.approx(1)
    assert_refused(KVCACHE, kvcache(cache_seqlens=9), slot, IndexError, "`cache_seqlens`.*got 9")


PAGES = {"k": full(1, 4, 4, 1), "v": full(1, 4, 4, 1), "block_table": ints([[3, 1], [0, 2]])}
TABLES = dict.fromkeys(("rotary_cos", "rotary_sin"), np.ones((5, 4), np.float32))


@each_cpu_slot
@pytest.mark.parametrize(
    ("name", "argument", "values", "culprit", "others"),
    [
        (VARLEN, "cu_seqlens_q", [0, 2, 4], 4, {}),
        (VARLEN, "cu_seqlens_q", [-1, 2, 3], -1, {}),
        (VARLEN, "cu_seqlens_q", [0, 3, 2], 2, {}),
        (VARLEN, "cu_seqlens_k", [0, 5, 9], 9, {}),
        (VARLEN, "cu_seqlens_k", [0, 5, 4], 4, {}),
        (VARLEN, "cu_seqlens_k", [-(2**31), 5, 8], -(2**31), {}),
        (VARLEN, "cu_seqlens_k", [0, 9, 10], 9, PAGES),
        (VARLEN, "block_table", [[3, 4], [0, 2]], 4, PAGES),
        (KVCACHE, "cache_seqlens", [5, 9], 9, {}),
        (KVCACHE, "cache_seqlens", [-1, 3], -1, {}),
        (KVCACHE, "cache_seqlens", [5, 8], 8, NEW),
        (KVCACHE, "cache_seqlens", [5, 2**31 - 1], 2**31 - 1, NEW),
        (KVCACHE, "cache_seqlens", [4, 5], 5, {**NEW, **TABLES}),
        (KVCACHE, "cache_seqlens", [5, 3], 3, {"cache_leftpad": ints([0, 4])}),
        (KVCACHE, "cache_leftpad", [0, -1], -1, {}),
        (KVCACHE, "cache_batch_idx", [0, 2], 2, {}),
        (KVCACHE, "cache_batch_idx", [-1, 0], -1, {}),
        (KVCACHE, "block_table", [[3, -1], [0, 2]], -1, {}),
        (KVCACHE, "block_table", [[3, 1], [0, 4]], 4, {**NEW, "cache_seqlens": ints([1, 4])}),
        (PAGED, "seq_lens", [5, 9], 9, {}),
        (PAGED, "block_tables", [[3, 4], [0, 2]], 4, {}),
        (PAGED_PREFILL, "seq_lens", [-1, 3], -1, {}),
        (PAGED_PREFILL, "cum_seq_lens_q", [0, 1, 3], 3, {}),
        (PAGED_PREFILL, "block_tables", [[3, 1], [-2, 2]], -2, {}),
    ],
)
def test_a_bad_index_or_length_is_refused(slot, name, argument, values, culprit, others):
    arguments = MAKE[name](**{**others, argument: ints(values)})
    assert_refused(name, arguments, slot, IndexError, f"`{argument}` needs .*, got {culprit}$")


@each_cpu_slot
@pytest.mark.parametrize("length", [2**32 + 3, 2**63 - 1, -(2**63)])
def test_a_wide_length_does_not_wrap_into_range(slot, length):
    arguments = kvcache(cache_seqlens=ints([5, length], np.int64), **NEW)
    assert_refused(KVCACHE, arguments, slot, IndexError, f"`cache_seqlens` .*, got {length}$")


@pytest.mark.parametrize(
    ("name", "argument", "value", "kind", "others"),
    [
        (VARLEN, "q", full(0, 3), ValueError, {}),
        (VARLEN, "k", full(0, 8, 1).astype(np.float16), TypeError, {}),
        (VARLEN, "k", full(0, 8, 2), ValueError, {"v": full(0, 8, 2)}),
        (VARLEN, "k", full(0, 8, 0), ValueError, {"v": full(0, 8, 0)}),
        (VARLEN, "v", full(0, 7, 1), ValueError, {}),
        (VARLEN, "cu_seqlens_q", ints([]), ValueError, {}),
        (VARLEN, "cu_seqlens_k", ints([0, 8]), ValueError, {}),
        (VARLEN, "cu_seqlens_k", ints([0, 5, 8], np.float32), TypeError, {}),
        (VARLEN, "block_table", ints([[0, 1]]), ValueError, PAGES),
        (VARLEN, "k", full(1, 4, 0, 1), ValueError, {**PAGES, "v": full(1, 4, 0, 1)}),
        (VARLEN, "dropout_p", 0.1, ValueError, {}),
        (VARLEN, "window_size", (3,), ValueError, {}),
        (VARLEN, "window_size", (-2, 0), ValueError, {}),
        (VARLEN, "softcap", float("nan"), ValueError, {}),
        (VARLEN, "alibi_slopes", np.ones(2, np.float32), ValueError, {}),
        (VARLEN, "softmax_lse", np.ones((1, 3), np.float32), ValueError, {}),
        (VARLEN, "softmax_lse", None, ValueError, {"return_attn_probs": True}),
        (VARLEN, "out", full(0, 2, 1), ValueError, {}),
        (KVCACHE, "v", None, ValueError, NEW),
        (KVCACHE, "k", None, ValueError, TABLES),
        (KVCACHE, "k", full(0, 1, 1, 1), ValueError, NEW),
        (KVCACHE, "rotary_sin", None, ValueError, {**NEW, **TABLES}),
        (KVCACHE, "cache_seqlens", None, ValueError, NEW),
        (KVCACHE, "cache_seqlens", -1, IndexError, {}),
        (KVCACHE, "cache_seqlens", 2**70, IndexError, {}),
        (KVCACHE, "block_table", ints([[0, 1]]), ValueError, {}),
        (KVCACHE, "num_splits", -1, ValueError, {}),
        (PAGED, "v_cache", full(1, 4, 4, 1), ValueError, {}),
        (PAGED, "seq_lens", ints([5]), ValueError, {}),
        (PAGED, "block_tables", ints([[0, 1]]), ValueError, {}),
        (PAGED_PREFILL, "seq_lens", ints([0, 5, 8]), ValueError, {}),
    ],
)
def test_a_bad_argument_is_refused(name, argument, value, kind, others):
    assert_refused(
        name, MAKE[name](**{**others, argument: value}), None, kind, f"`{argument}` needs"
    )


@each_cpu_slot
@pytest.mark.parametrize("pages", [0, 2])
def test_a_cache_without_blocks_serves_sequences_without_keys(slot, pages):
    caches = dict.fromkeys(("k_cache", "v_cache"), full(1, 0, 4, 1))
    table = np.zeros((2, pages), np.int32)
    arguments = kvcache(**caches, cache_seqlens=ints([0, 0]), block_table=table)
    assert first_channel(KVCACHE, arguments, slot).tolist() == [0, 0]


@each_cpu_slot
def test_new_tokens_are_appended_even_without_queries(slot):
    arguments = kvcache(q=full(0, 2, 0, 1), out=full(7, 2, 0, 1), **NEW)
    ops.flash_attn_with_kvcache(**arguments, implementation_index=slot)
    for name in ("k_cache", "v_cache"):
        assert np.argwhere(arguments[name][..., 0, 0] == 2).tolist() == [[0, 3], [1, 1]]
