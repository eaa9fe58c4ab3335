"""The Triton samplers, against the PyTorch slot's sort and its random numbers."""

import math
from unittest import mock

import numpy as np
import pytest

from infini import ops
from tests.backends import test_sample_tokens as each
from tests.backends import test_sampling as shared
from tests.backends.test_sampling import ranked_pick, repeated, sample
from tests.support.calls import BFLOAT16, normal
from tests.support.triton_checks import as_on_a_device, borrowing, run_borrowed
from tests.support.triton_targets import compile_call
from tests.support.triton_workers import SLOT, compiling, interpreted


@pytest.mark.parametrize(
    ("size", "dtype", "k", "p", "order"),
    [
        (9001, np.float32, 0, 1.0, "top_k_first"),
        (9001, BFLOAT16, 50, 0.9, "top_k_first"),
        (9001, BFLOAT16, 0, 0.9, "top_k_first"),
        (9001, np.float16, 8500, 1.0, "top_k_first"),
        (300, np.float32, 12, 0.6, "joint"),
        (300, np.float32, 30, 0.4, "joint"),
    ],
)
@interpreted
def test_a_seed_gives_the_tokens_of_the_pytorch_slot(size, dtype, k, p, order):
    logits = normal(4, size, dtype=dtype, scale=2)
    stream = {"seed": 2**64 - 3, "offset": 2**63 + 5}
    with as_on_a_device():
        tokens = sample(logits, k, p, order, **stream, slot=SLOT)
    assert (
        tokens.tolist() == sample(logits.astype(np.float64), k, p, order, **stream, slot=8).tolist()
    )


@pytest.mark.parametrize(
    ("row", "k", "p", "expected"),
    [
        ([2, 2, 2, 2], 0, 0.5, {0, 1}),
        ([-0.0, -1, -0.0, 0], 2, 1.0, {0, 2}),
        ([1, 5, 5, 5], 1, 1.0, {1}),
        ([1, 5, 5, 5], 0, 1e-300, {1}),
        ([-math.inf, 0, math.nan, 0], 3, 1.0, {1, 3}),
        ([-3e38, 0, -1e30, 0, 0.1], 2, 0.99, {1, 4}),
        ([0, math.inf, 0, math.inf], 0, 0.5, {1}),
        ([math.nan] * 3, 0, 1.0, {0}),
    ],
)
@interpreted
def test_ties_and_special_values(row, k, p, expected):
    with as_on_a_device():
        assert set(sample(repeated(row, 3 * len(expected)), k, p, slot=SLOT).tolist()) == expected


@interpreted
def test_no_seed_is_a_fresh_one_in_each_call():
    first, second = (sample(repeated(np.zeros(250), 5), seed=None, slot=SLOT) for _ in range(2))
    assert first.tolist() != second.tolist()


@interpreted
def test_programs_take_several_rows_and_a_missing_row_gives_token_0():
    logits, rows = normal(3, 40), np.array([2, -1, 0, 3, 2**32 + 1, 1, 1])
    exists = (rows >= 0) & (rows < 3)
    expected = sample(logits, 9, indices=rows * exists, slot=8) * exists
    with mock.patch("infini.backends.triton.sampling._MOST_CANDIDATES", 80), as_on_a_device():
        assert sample(logits, 9, indices=rows, slot=SLOT).tolist() == expected.tolist()


@interpreted
def test_random_sample_walks_the_ranking():
    logits, out = normal(3001, dtype=BFLOAT16, scale=2), np.zeros((1, 1), np.uint16)
    with as_on_a_device():
        for numbers in ((0.77, 0.9, 50, 0.7), (0.95, 0.3, 2000, 1.5), (0.99, 2.0, 10**12, 1.0)):
            ops.random_sample_infinilm(logits, *numbers, out, implementation_index=SLOT)
            assert out.item() == ranked_pick(logits, *numbers), numbers


@borrowing(
    shared.test_random_sample_at_the_edges,
    shared.test_a_k_of_1_is_argmax_for_any_seed,
    shared.test_numbers_filter_as_tensors_of_them_do,
    shared.test_other_numbers_need_no_new_plan,
    shared.test_a_masked_token_is_never_drawn,
    each.test_ties_limits_and_special_values,
    each.test_without_a_seed_each_row_and_call_draws_afresh,
)
@interpreted
def test_edges(test):
    run_borrowed(test)


@interpreted
def test_check_nan_refuses_a_row_with_no_token():
    shared.test_check_nan_refuses_a_row_with_no_token(np.float32, SLOT)


@interpreted
def test_rows_with_their_own_settings_get_the_tokens_of_the_pytorch_slot():
    logits = normal(20, 1100, dtype=BFLOAT16, scale=2)
    requests = each.mixed_requests(logits)
    requests[1] |= {"output": [*range(500)] * 3, "frequency_penalty": 2}
    expected = each.sample(logits.astype(np.float64), requests, slot=8)
    with mock.patch("infini.backends.triton.sampling._MOST_CANDIDATES", 4000), as_on_a_device():
        assert each.sample(logits, requests, SLOT).tolist() == expected.tolist()


@interpreted
def test_bad_settings_and_histories_still_give_ids_of_the_vocabulary():
    logits = repeated([3, 2, 1], 3)
    given = each.arguments_of([{"temperature": 0, "presence_penalty": 2}] * 3)
    given["token_ids"], given["cu_seqlens"] = np.array([-1, 3, 2**32, 0]), np.array([-5, 3, 9, 2])
    with as_on_a_device():
        assert ops.sample_tokens(logits, **given, implementation_index=SLOT).tolist() == [0, 1, 0]
        for name in each.NEUTRAL.keys() - {"top_k"}:
            bad = given | {"temperature": np.ones(3), name: np.array([math.inf, math.nan, -9])}
            assert {*ops.sample_tokens(logits, **bad, implementation_index=SLOT)} <= {0, 1, 2}


@compiling
def test_a_large_vocabulary_fits_the_smallest_shared_memory():
    numbers = {"random_val": 0.5, "topp": 0.9, "topk": 50, "temperature": 1.0}
    logits = np.zeros(128256, np.float32)
    compile_call("random_sample_infinilm", {"logits": logits, **numbers}, "gfx942")
