"""The Triton kernels of speculative sampling, against the PyTorch slot and its random numbers."""

from unittest import mock

import numpy as np
import pytest

from tests.backends import test_speculative as shared
from tests.backends.test_speculative import chain, renorm, softmax
from tests.support.calls import BFLOAT16, normal
from tests.support.triton_checks import as_on_a_device, borrowing, run_borrowed
from tests.support.triton_workers import SLOT, interpreted


@borrowing(
    shared.test_renorm_with_ties_and_special_values,
    shared.test_a_number_filters_as_a_tensor_of_it_does,
    shared.test_no_seed_is_a_fresh_one,
    shared.test_chains_with_zeros_and_special_values,
    shared.test_counts_are_added_to_running_totals,
)
@interpreted
def test_edges(test):
    run_borrowed(test)


@pytest.mark.parametrize("limit", [50, 0.9])
@interpreted
def test_a_program_filters_several_long_rows_in_place(limit):
    probs = softmax(normal(2, 9001, scale=3), BFLOAT16)
    expected = [shared.by_sorting(row, limit) for row in probs]
    with mock.patch("infini.backends.triton.sampling._MOST_CANDIDATES", 9001), as_on_a_device():
        renorm(probs, limit, SLOT, out=probs)
    np.testing.assert_allclose(probs.astype(np.float64), expected, rtol=2**-8)


@interpreted
def test_a_seed_gives_the_tokens_of_the_pytorch_slot():
    arguments = shared.random_chains(6, 9001)
    numbers = {"seed": 2**64 - 3, "offset": 2**63 + 5}
    for stream in (numbers, {"seed": np.arange(6) - 3, "offset": np.arange(6) * 2**40}):
        with as_on_a_device():
            results = np.column_stack(chain(*arguments, SLOT, **stream))
        assert (results == np.column_stack(chain(*arguments, 8, **stream))).all()


@interpreted
def test_an_id_outside_the_vocabulary_ends_the_drafts():
    one_hot = np.eye(3)
    for slot in (SLOT, 8):
        with as_on_a_device():
            results = chain(one_hot[:2], [[0, 3], [-7, 1], [2**31 - 1, 1]], one_hot, slot)
        expected = [[0, 1, -1, 1, 1], [0, -1, -1, 0, 0], [0, -1, -1, 0, 0]]
        assert np.column_stack(results).tolist() == expected
