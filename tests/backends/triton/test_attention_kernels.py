"""The Triton attention kernels, against plain NumPy and with bad indices."""

import contextlib
import re

import numpy as np
import pytest

from infini import ops
from infini.core.dtypes import bfloat16, float16, float32, uint32
from infini.samples.generators import InputGenerator
from tests.backends import test_attention as dot_product
from tests.backends import test_flash_attention as flash
from tests.backends import test_flash_attention_edges as edges
from tests.backends.test_flash_attention_edges import (
    KVCACHE,
    MAKE,
    NEW,
    PAGED,
    PAGED_PREFILL,
    PAGES,
    TABLES,
    VARLEN,
    first_channel,
    full,
    ints,
)
from tests.support.triton_checks import as_on_a_device, borrowing, run_borrowed
from tests.support.triton_targets import compile_launch, launches
from tests.support.triton_workers import SLOT, compiling, interpreted


@pytest.mark.parametrize(
    ("make", "dtype", "group", "sizes", "options", "layout"),
    [
        (flash.random_varlen, float32, 3, (80, 24), "paged int64 softcap alibi lse", "reversed"),
        (flash.random_varlen, bfloat16, 5, (16, 16), "lse", "dense"),
        (flash.random_kvcache, float32, 2, (20, 20), "append rotary rows lse", "stepped"),
        (flash.random_kvcache, float16, 9, (17, 3), "paged append rotary adjacent", "padded"),
        (flash.random_kvcache, float16, 1, (192, 128), "int leftpad alibi", "dense"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@interpreted
def test_random_calls(make, dtype, group, sizes, options, layout):
    draw, name = InputGenerator(dtype, options), VARLEN if make is flash.random_varlen else KVCACHE
    with as_on_a_device():
        for _ in range(3):
            flash.check(name, dtype, *make(draw, group, sizes, options), layout, slots=[SLOT])


@pytest.mark.parametrize("queries", [[1, 0, 2], [70]], ids=["decode", "prefill"])
@interpreted
def test_packed_sequences_with_split_keys(queries):
    keys = [2100, 5, 0][: len(queries)]
    draw = InputGenerator(float16, "splits")
    while True:
        arguments, expected = flash.random_varlen(draw, 1, (16, 16), "lse", queries, keys)
        if arguments["window_size"][0] == -1:
            break
    assert [x.kernel.__name__ for x in launches(VARLEN, arguments)] == ["attend", "join_splits"]
    with as_on_a_device():
        flash.check(VARLEN, float16, arguments, expected, slots=[SLOT])


@borrowing(
    edges.test_the_unwritten_part_of_a_cache_may_hold_nan,
    edges.test_causal_queries_stand_at_the_last_keys,
    dot_product.test_no_keys_give_zeros,
    edges.test_a_query_that_sees_no_key_gets_zeros,
    edges.test_nan_in_a_query_gives_nan_for_that_query_alone,
    edges.test_keys_before_the_window_may_hold_nan,
    edges.test_huge_scores_pick_one_key,
    edges.test_rows_outside_the_running_totals_are_not_written,
    edges.test_a_length_below_one_gives_zeros_in_legacy_decoding,
    edges.test_a_cache_without_blocks_serves_sequences_without_keys,
    edges.test_new_tokens_are_appended_even_without_queries,
)
@interpreted
def test_edges(test):
    run_borrowed(test)


@interpreted
def test_on_the_cpu_a_bad_index_is_still_refused():
    run_borrowed(edges.test_a_bad_index_or_length_is_refused, contextlib.nullcontext)


@interpreted
def test_out_may_be_the_keys():
    arguments, expected = flash.random_varlen(
        InputGenerator(float16, "shared"), 1, (8, 8), "", [140], [140]
    )
    ops.flash_attn_varlen_func(**{**arguments, "out": arguments["k"]}, implementation_index=SLOT)
    flash.assert_within_tolerance(VARLEN, arguments["k"], expected["out"])


@interpreted
def test_split_keys_leave_rows_outside_the_totals_unwritten():
    arguments = edges.varlen([4], [600], v=full(5, 600, 1), cu_seqlens_q=ints([1, 3]))
    np.testing.assert_allclose(first_channel(VARLEN, arguments, SLOT), [7, 5, 5, 7], rtol=1e-6)


@interpreted
def test_the_lowest_float_in_a_mask_hides_keys_only_beside_others():
    mask = np.full((2, 300), np.finfo(np.float32).min)
    mask[0, 200] = 0
    arguments = dot_product.plain(
        InputGenerator(float32, "low"), (2, 8), (300, 8), (300, 8), (2, 8)
    )
    dot_product.check({**arguments, "attn_mask": mask}, slots=[SLOT])


@interpreted
def test_a_huge_soft_cap_changes_nothing():
    arguments, expected = flash.random_varlen(
        InputGenerator(float32, "cap"), 2, (8, 8), "", [3], [40]
    )
    flash.check(VARLEN, float32, {**arguments, "softcap": 1e30}, expected, slots=[SLOT])


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32])
@interpreted
def test_no_index_leads_outside_a_tensor(dtype):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    wild = np.array([limits.min, limits.max, -1, 0, 1, 2, 3, 4, 8, 9, 2**30, 2**32 + 1])
    sequences = {"cache_batch_idx": ints([1, 0]), "cache_leftpad": ints([0, 1])}
    for name, others in (
        (VARLEN, {}),
        (VARLEN, PAGES),
        (KVCACHE, {**NEW, **TABLES, **sequences}),
        (KVCACHE, {**NEW, **sequences, "block_table": None}),
        (PAGED_PREFILL, {}),
    ):
        with as_on_a_device():
            for _ in range(4):
                arguments = MAKE[name](**others)
                for key, value in arguments.items():
                    if getattr(value, "dtype", None) == np.int32:
                        is_wild = random.random(value.shape) < 0.4
                        value = np.where(is_wild, random.choice(wild, value.shape), value)
                        arguments[key] = value.astype(dtype)
                assert np.isfinite(first_channel(name, arguments, SLOT)).all()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        pytest.param({"block_table": ints([[3, 4], [-1, 2]])}, [0.8, 0], id="pages read as zeros"),
        pytest.param({"cache_seqlens": ints([99, -5])}, [1, 0], id="lengths are cut"),
        pytest.param({"cache_batch_idx": ints([2, 0])}, [0, 1], id="a missing row is empty"),
        pytest.param({"cache_seqlens": ints([8, 2**31 - 1]), **NEW}, [1, 1], id="a full cache"),
        pytest.param({"block_table": ints([[3, 4], [-1, 2]]), **NEW}, [4 / 6, 0], id="no page"),
    ],
)
@interpreted
def test_bad_indices_leave_the_cache_alone(changes, expected):
    arguments = edges.kvcache(**changes)
    with as_on_a_device():
        np.testing.assert_allclose(first_channel(KVCACHE, arguments, SLOT), expected, rtol=1e-6)
    assert (arguments["k_cache"] == 1).all()
    assert (arguments["v_cache"] == 1).all()


@interpreted
def test_a_page_beyond_32_bit_offsets():
    pages = 2**31 // (16 * 8) + 2
    cache = np.zeros((pages, 1, 16, 8), np.float16)  # The system maps only what is touched.
    cache[-1] = 3
    q, table = np.zeros((1, 1, 8), np.float16), ints([[pages - 1]], uint32.numpy)
    arguments = edges.paged(q=q, k_cache=cache, v_cache=cache, block_tables=table, out=q.copy())
    with as_on_a_device():
        assert first_channel(PAGED, {**arguments, "seq_lens": ints([16])}, SLOT).tolist() == [3]


def compiled_decode(queries, keys):
    draw = InputGenerator(bfloat16, "counts")
    q, (k, v) = draw.normal(sum(queries), 8, 128), draw.normal(2, sum(keys), 2, 128)
    lse = {"return_attn_probs": True, "softmax_lse": draw.output(8, len(q), dtype=float32)}
    arguments = edges.varlen(queries, keys, q=q, k=k, v=v, out=q.copy(), **lse)
    return compile_launch(launches(VARLEN, arguments)[0], "sm_90")


@compiling
def test_new_token_counts_compile_nothing():
    counts = ([1], [1]), ([1] * 16, [16] * 16), ([2, 1, 1], [900, 33, 7])
    kernels = [compiled_decode(*lengths) for lengths in counts]
    assert len({kernel.hash for kernel in kernels}) == 1
    assert "cp.async.cg" in kernels[0].asm["ptx"]  # Keys are fetched ahead, 128 bits at a time.
    assert "mma.sync" in kernels[0].asm["ptx"]


@compiling
def test_scores_are_rounded_before_their_maximum_is_taken_off():
    """An `fma` would leave a huge score's rounding error, and ptxas may fuse a plain `sub`."""
    ptx = compiled_decode([1], [1]).asm["ptx"]
    makers = {result: name for name, result in re.findall(r"^\s*(\w\S+)\s+(%\w+),", ptx, re.M)}
    exponents = re.findall(r"ex2\S+\s+%\w+, (%\w+)", ptx)
    assert {makers[exponent] for exponent in exponents} == {"sub.rn.f32"}
