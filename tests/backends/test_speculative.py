"""Filtered probabilities against a sort, and chain rejection sampling against its target."""

import math

import numpy as np
import pytest

from infini import ops
from tests.backends.test_sampling import assert_distributed_as, repeated, sample
from tests.support.calls import BFLOAT16, normal, on_threads
from tests.support.operators import each_cpu_slot

NAN, INF = math.nan, math.inf


def softmax(logits, dtype=np.float32):
    weights = np.exp(logits.astype(np.float64))
    return (weights / weights.sum(-1, keepdims=True)).astype(dtype)


def renorm(probs, limit, slot=0, **keywords):
    """An int is a `top_k`, and a float a `top_p`."""
    if isinstance(limit, int):
        function, limits = ops.top_k_renorm_probs, np.full(len(probs), limit, np.int32)
    else:
        function, limits = ops.top_p_renorm_probs, np.full(len(probs), limit, np.float32)
    return function(probs, limits, **keywords, implementation_index=slot)


def by_sorting(row, limit):
    row = row.astype(np.float64)
    ranked = np.argsort(-row, kind="stable")
    if isinstance(limit, float):
        limit = 1 + np.count_nonzero(row[ranked].cumsum() < np.float32(limit) * row.sum())
    result = np.zeros(len(row))
    result[ranked[:limit]] = row[ranked[:limit]]
    return result / result.sum()


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize("limit", [1, 50, 157, 158, 19000, 0.01, 0.5, 0.9, 0.99])
def test_renorm_keeps_what_a_sort_keeps_also_in_place(limit, dtype):
    """The rows go from flat to peaked, and have 157 blocks. In bfloat16 most values are tied."""
    probs = softmax(normal(4, 20011) * np.array([[0.3], [2], [4], [8]]), dtype)
    expected = [by_sorting(row, limit) for row in probs]
    result = renorm(probs, limit)
    rtol = 1e-6 if dtype is np.float32 else 2**-8
    np.testing.assert_allclose(result.astype(np.float64), expected, rtol=rtol, atol=2.0**-120)
    renorm(probs, limit, out=probs)
    assert probs.tobytes() == result.tobytes()


@each_cpu_slot
@pytest.mark.parametrize(
    ("row", "limit", "expected"),
    [
        ([1, 2, 2, 2], 2, [0, 0.5, 0.5, 0]),
        ([0.25] * 4, 0.5, [0.5, 0.5, 0, 0]),
        ([0.25] * 4, 0.51, [1 / 3] * 3 + [0]),
        ([1, 3, 3, 1], 0.0, [0, 1, 0, 0]),
        ([1, 3, 3, 1], -INF, [0, 1, 0, 0]),
        *(([1, 3], limit, [0.25, 0.75]) for limit in (0, -1, 2, 9, 1.0, INF, NAN)),
        *(([0, 1, 0, 3, -0.0], limit, [0, 0.25, 0, 0.75, 0]) for limit in (4, 0.999)),
        *(([NAN, 1, -5, 3, -INF], limit, [0, 0.25, 0, 0.75, 0]) for limit in (0, 3, 0.9)),
        *(([0, NAN, 1e-40], limit, [0, 0, 0]) for limit in (0, 1, 2, 0.5)),
        *(([INF, 0, 3e38, 0], limit, [0.5, 0, 0.5, 0]) for limit in (0, 2, 0.9)),
        ([1e-35, 3e-35, 2e-36], 2, [0.25, 0.75, 0]),
    ],
)
def test_renorm_with_ties_and_special_values(row, limit, expected, slot):
    result = renorm(np.array([row], np.float32), limit, slot)
    np.testing.assert_allclose(result, [expected], rtol=1e-6)


@each_cpu_slot
def test_a_number_filters_as_a_tensor_of_it_does(slot):
    probs = softmax(normal(2, 40))
    for function, limits in (
        (ops.top_k_renorm_probs, ((5, 5), (-(10**30), 0), (10**30, 0))),
        (ops.top_p_renorm_probs, ((0.5, 0.5), (-3, 0.0), (1e300, 1.0), (NAN, 1.0))),
    ):
        for number, like in limits:
            result = function(probs, number, implementation_index=slot)
            assert result.tolist() == renorm(probs, like, slot).tolist(), number


def test_the_filters_give_the_distribution_that_the_sampler_draws_from():
    logits = normal(67).round(1)
    expected = renorm(renorm(softmax(logits[None]), 20), 0.8)[0].astype(np.float64)
    tokens = sample(repeated(logits, 20000), 20, 0.8)
    assert_distributed_as(tokens, expected)
    assert set(tokens.tolist()) == set(np.flatnonzero(expected).tolist())


def chain(draft, ids, target, slot=0, **keywords):
    """Every row has the same distributions, unless they have three axes."""
    ids = np.asarray(ids, np.int32)
    draft, target = (np.asarray(x, np.float32) for x in (draft, target))
    draft, target = (np.broadcast_to(x, (len(ids), *x.shape[-2:])) for x in (draft, target))
    return ops.chain_speculative_sampling(
        draft, ids, target, **{"seed": 1, **keywords}, implementation_index=slot
    )


TARGET = softmax(normal(3, 12))
DRAFTS = {
    "near": softmax(np.log(TARGET[:2]) + normal(2, 12, scale=0.5)[::-1]),
    "opposite": softmax(-0.5 * np.log(TARGET[:2])),
    "truncated": np.array([by_sorting(row, 3) for row in TARGET[:2]]),
    "greedy": np.eye(12)[TARGET[:2].argmax(1)],
    "equal": TARGET[:2],
}


@each_cpu_slot
@pytest.mark.parametrize("kind", DRAFTS)
def test_tokens_follow_the_target_whatever_the_draft(kind, slot):
    """The drafts are drawn with the chain's own seed and offsets."""
    draft, rows = DRAFTS[kind], 8000
    with np.errstate(divide="ignore"):
        ids = sample(np.tile(np.log([*draft, draft[0]], dtype=np.float32), (rows, 1)), seed=1)
    tokens, accepted, emitted = chain(draft, ids.reshape(rows, 3)[:, :2], TARGET, slot)
    for place, expected in enumerate(TARGET.astype(np.float64)):
        assert ((tokens[:, place] >= 0) == (emitted >= place)).all()
        assert_distributed_as(tokens[emitted >= place, place], expected)
    first, second = np.minimum(draft, TARGET[:2]).sum(1, dtype=np.float64)
    if kind == "equal":
        assert (emitted == 2).all()
        return
    assert_distributed_as(emitted, np.array([1 - first, first * (1 - second), first * second]))
    assert_distributed_as(accepted, np.convolve([1 - first, first], [1 - second, second]))


def test_steps_that_go_by_position_are_independent():
    """The second step starts at positions for which the first had drafts too."""
    rows, draft, target = 8000, [0.7, 0.2, 0.1], np.array([0.2, 0.3, 0.5])
    seed, offset, texts = np.arange(rows), np.zeros(rows, np.int64), np.zeros((rows, 6), np.int64)
    for _ in range(2):
        logits = repeated(np.log(draft), rows)
        ids = np.stack([ops.sample_tokens(logits, seed=seed, offset=offset + i) for i in (0, 1)], 1)
        tokens, _, emitted = chain([draft] * 2, ids, [target] * 3, seed=seed, offset=offset)
        np.put_along_axis(texts, offset[:, None] + np.arange(3), tokens, 1)
        offset += emitted + 1
    assert_distributed_as(3 * texts[:, 0] + texts[:, 1], np.outer(target, target).ravel())


def random_chains(rows, size):
    target = softmax(normal(rows, 4, size, scale=3))
    draft = softmax(np.log(target[:, :3]) + normal(rows, 3, size, scale=0.5))
    return draft, sample(np.log(draft).reshape(-1, size)).reshape(rows, 3), target


def test_a_seed_gives_the_same_tokens_on_both_slots_on_any_threads_and_in_any_batch():
    arguments = random_chains(24, 9001)
    expected = np.column_stack(chain(*arguments, slot=8, seed=2**64 - 3, offset=5))
    assert set(expected[:, -1]) == {0, 1, 2, 3}
    for count in (1, 3):
        with on_threads(count):
            assert (np.column_stack(chain(*arguments, seed=-3, offset=5)) == expected).all()
    streams = {"seed": np.full(24, -3), "offset": 5 + 4 * np.arange(24)}
    streams = {name: values[:9:-1] for name, values in streams.items()}
    for slot in (0, 8):
        results = chain(*(x[:9:-1] for x in arguments), slot, **streams)
        assert (np.column_stack(results) == expected[:9:-1]).all()


@each_cpu_slot
def test_no_seed_is_a_fresh_one(slot):
    arguments = np.zeros((0, 250)), np.zeros((6, 0)), np.full((1, 250), 0.004), slot
    first, second = (chain(*arguments, seed=None)[0].tolist() for _ in range(2))
    assert first != second


@each_cpu_slot
@pytest.mark.parametrize(
    ("draft", "token", "target", "expected"),
    [
        ([0.5, 0.5, 0], 1, [0.5, 0.5, 0], [1, 2]),
        ([1, 0, 0], 1, [0.5, 0.5, 0], [1, 2]),
        ([0.5, 0.5, 0], 0, [0, 0.5, 0.5], [2, -1]),
        ([0, 1, 0], 0, [0, 1, 0], [1, -1]),  # Nothing is left of the target.
        ([0.5, NAN, 0.5], 0, [NAN, 0.5, 0.5], [1, -1]),
        ([NAN, 1, 0], 0, [0.5, 0.5, 0], [0, 2]),
        ([1, 0, 0], 0, [-1, INF, 0], [1, -1]),
        ([0, 1, 0], 1, [0, NAN, 0], [0, -1]),
        ([0, 1, 0], -1, [0, 1, 0], [1, -1]),
    ],
)
def test_chains_with_zeros_and_special_values(draft, token, target, expected, slot):
    tokens, accepted, emitted = chain([draft], [[token]] * 4, [target, [0, 0, 1]], slot)
    assert tokens.tolist() == [expected] * 4
    assert accepted.tolist() == emitted.tolist() == [expected[1] >= 0] * 4


def test_a_row_whose_drafts_end_early_draws_from_the_target():
    tokens, accepted, _ = chain(DRAFTS["near"], [[-1, 3]] * 4000, TARGET)
    assert_distributed_as(tokens[:, 0], TARGET[0].astype(np.float64))
    assert (tokens[:, 1:] == -1).all()
    assert not accepted.any()


@each_cpu_slot
def test_counts_are_added_to_running_totals(slot):
    totals = np.array([10, 20], np.int32), np.array([30, 40], np.int32)
    names = "maybe_output_accepted_token_num", "maybe_output_emitted_draft_token_num"
    given, one_hot = dict(zip(names, totals, strict=True)), np.eye(4)
    tokens, *counts = chain(one_hot[:3], [[0, 3, 2], [0, 1, 2]], one_hot, slot, **given)
    assert tokens.tolist() == [[0, 1, -1, -1], [0, 1, 2, 3]]
    assert np.array(counts).tolist() == np.array(totals).tolist() == [[12, 23], [31, 43]]


@each_cpu_slot
@pytest.mark.parametrize("token", [-2, 12, 2**31 - 1])
def test_an_id_out_of_range_is_refused_before_anything_is_written(token, slot):
    out = np.full((2, 3), 91, np.int32)
    rule = f"chain_speculative_sampling: `draft_token_ids` needs .* less than 12, got {token}"
    with pytest.raises(IndexError, match=rule):
        chain(DRAFTS["near"], [[0, 1], [1, token]], TARGET, slot, out=out)
    assert (out == 91).all()


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"target_probs": normal(2, 2, 5)}, ValueError, r"`target_probs` needs shape \(2, 3, 5\)"),
        ({"draft_probs": normal(2, 2, 4)}, ValueError, r"`draft_probs` needs shape \(2, 2, 5\)"),
        ({"target_probs": normal(2, 3, 0)}, ValueError, "`target_probs` needs 1 to"),
        ({"draft_token_ids": normal(2, 2)}, TypeError, "`draft_token_ids` needs the dtype"),
        ({"seed": np.arange(3)}, ValueError, r"`seed` needs shape \(2,\)"),
        ({"offset": -1}, ValueError, "`offset` needs to be at least 0"),
    ],
)
def test_bad_chains_are_refused(changes, kind, message):
    arguments = {
        "draft_probs": normal(2, 2, 5),
        "draft_token_ids": np.zeros((2, 2), np.int32),
        "target_probs": normal(2, 3, 5),
    }
    with pytest.raises(kind, match=f"chain_speculative_sampling: {message}"):
        ops.chain_speculative_sampling(**arguments | changes)


def test_bad_filters_are_refused():
    with pytest.raises(ValueError, match=r"top_k_renorm_probs: `top_k` needs shape \(2,\)"):
        ops.top_k_renorm_probs(normal(2, 5), np.arange(3))
    with pytest.raises(TypeError, match="top_p_renorm_probs: `top_p` needs the dtype"):
        ops.top_p_renorm_probs(normal(2, 5), np.arange(2))
    with pytest.raises(ValueError, match="top_p_renorm_probs: `probs` needs rank 2"):
        ops.top_p_renorm_probs(normal(5), 0.5)
