"""The samplers, against a sort of the whole row."""

import math
from unittest import mock

import numpy as np
import pytest
import torch

from infini import ops
from infini.dispatch.call import Call
from tests.support.calls import BFLOAT16, assert_refused, normal, on_threads
from tests.support.operators import each_cpu_slot


def probabilities(logits, k, p, order="top_k_first"):
    logits = logits.astype(np.float64)
    ranked = np.argsort(-logits, kind="stable")
    weights = np.exp(logits[ranked] - logits.max())
    count = k if 0 < k < len(logits) else len(logits)
    if 0 < p < 1:
        total = weights.sum() if order == "joint" else weights[:count].sum()
        count = min(count, 1 + np.count_nonzero(weights.cumsum() < p * total))
    result = np.zeros(len(logits))
    result[ranked[:count]] = weights[:count] / weights[:count].sum()
    return result


def sample(logits, k=0, p=1.0, order="top_k_first", seed=1, offset=None, indices=None, slot=0):
    count = len(logits if indices is None else indices)
    filters = np.full(count, k, np.int64), np.full(count, p, np.float64)
    return ops.top_k_top_p_sampling_from_logits(
        logits, *filters, indices, order, True, False, seed, offset, implementation_index=slot
    )


def repeated(row, count):
    return np.broadcast_to(np.asarray(row, np.float32), (count, len(row)))


def assert_distributed_as(tokens, expected):
    """Pearson's test, at a level of about one in a million. Rare tokens share one bin."""
    counts, wanted = np.bincount(tokens, minlength=len(expected)), expected * len(tokens)
    assert not counts[expected == 0].any()
    rare = wanted < 5
    counts, wanted = (np.append(x[~rare], x[rare].sum()) for x in (counts, wanted))
    statistic = ((counts - wanted)[wanted > 0] ** 2 / wanted[wanted > 0]).sum()
    freedom = np.count_nonzero(wanted) - 1
    limit = freedom * (1 - 2 / (9 * freedom) + 4.75 * math.sqrt(2 / (9 * freedom))) ** 3
    assert statistic < limit


@each_cpu_slot
@pytest.mark.parametrize(
    ("k", "p", "order"),
    [
        (0, 1.0, "top_k_first"),
        (1000, 0.0, "top_k_first"),
        (7, 1.5, "top_k_first"),
        (-1, 0.6, "top_k_first"),
        (12, 0.6, "top_k_first"),
        (12, 0.6, "joint"),
        (30, 0.4, "joint"),
    ],
)
def test_draws_follow_the_filtered_softmax(k, p, order, slot):
    row = normal(67)
    tokens = sample(repeated(row, 20000), k, p, order, slot=slot)
    expected = probabilities(row, k, p, order)
    assert_distributed_as(tokens, expected)
    assert set(tokens.tolist()) == set(np.flatnonzero(expected).tolist())


@each_cpu_slot
def test_rows_and_seeds_draw_independently(slot):
    uniform = repeated(np.zeros(4), 8000)
    first, second = (sample(uniform, seed=seed, slot=slot) for seed in (1, 2))
    for left, right in ((first[::2], first[1::2]), (first, second), (first[1:], second[:-1])):
        assert_distributed_as(4 * left + right, np.full(16, 1 / 16))


@each_cpu_slot
def test_seeds_and_offsets(slot):
    logits = repeated(normal(300), 64)

    def draws(**stream):
        return sample(logits, slot=slot, **stream).tolist()

    assert draws(seed=5) == draws(seed=5) == draws(seed=5, offset=0) != draws(seed=6)
    assert draws(seed=5, offset=10)[:-10] == draws(seed=5)[10:]
    assert draws(seed=-1) == draws(seed=2**64 - 1) != draws(seed=2**63 - 1)
    assert draws(seed=None) != draws(seed=None)


@pytest.mark.parametrize(("k", "p"), [(0, 1.0), (50, 0.9), (0, 0.9), (4000, 0.99)])
def test_a_seed_gives_the_same_tokens_on_both_slots_and_on_any_threads(k, p):
    logits = normal(24, 5003, dtype=np.float64, scale=2)
    expected = sample(logits, k, p, slot=8).tolist()
    for count in (1, 3):
        with on_threads(count):
            assert sample(logits, k, p).tolist() == expected


@each_cpu_slot
def test_each_output_has_its_own_row_and_filters(slot):
    logits = np.array([[0, 0, 0, 0], [0, 1, 2, 3]], np.float32)
    rows, k, p = np.tile([[1, 0, 1], [1, 3, 0], [1, 1, 0.7]], 200)
    arguments = (k.astype(np.int32), p.astype(np.float16), rows.astype(np.int64), "top_k_first")
    tokens = ops.top_k_top_p_sampling_from_logits(
        logits, *arguments, True, False, 1, implementation_index=slot
    )
    assert tokens.dtype == np.int64
    assert [set(tokens[n::3].tolist()) for n in range(3)] == [{3}, {0, 1, 2}, {2, 3}]


@each_cpu_slot
@pytest.mark.parametrize(
    ("row", "k", "p", "expected"),
    [
        ([2, 2, 2, 2], 0, 0.5, {0, 1}),
        ([1, 5, 5, 5], 1, 1.0, {1}),
        ([1, 5, 5, 5], 2, 1.0, {1, 2}),
        ([1, 5, 5, 5], 0, 1e-300, {1}),
        ([-math.inf, 0, math.nan, 0], 3, 1.0, {1, 3}),
        ([-3e38, 0, -1e30, 0, 0.5], 2, 0.99, {1, 4}),
        ([0, math.inf, 0, math.inf], 0, 0.5, {1}),
        ([-math.inf] * 3, 2, 0.5, {0}),
        ([math.nan] * 3, 0, 1.0, {0}),
    ],
)
def test_ties_and_special_values(row, k, p, expected, slot):
    assert set(sample(repeated(row, 300), k, p, slot=slot).tolist()) == expected


@each_cpu_slot
@pytest.mark.parametrize(
    ("k", "p"),
    [(5, 0.7), (None, 0.7), (5, None), (None, None), (-3, 1), (2**64 + 1, 1e-300), (9, math.nan)],
)
def test_numbers_filter_as_tensors_of_them_do(k, p, slot):
    logits, options = normal(6, 40), {"seed": 1, "implementation_index": slot}
    tensors = np.full(6, min(k or 0, 40)), np.full(6, 1 if p is None else p, np.float64)
    expected = sample(logits, *tensors, slot=slot).tolist()
    for filters in ((k, p), (k, tensors[1]), (tensors[0], p)):
        current = ops.top_k_top_p_sampling_from_logits(logits, *filters, **options)
        assert current.tolist() == expected
    assert ops.top_k_top_p_sample_infinilm(logits, k, p, offset=0, **options).tolist() == expected


@each_cpu_slot
def test_other_numbers_need_no_new_plan(slot):
    logits = repeated([0, 0.1, 0.2, 0.3], 60)

    def drawn(k, p):
        options = {"seed": 1, "implementation_index": slot}
        return set(ops.top_k_top_p_sampling_from_logits(logits, k, p, **options).tolist())

    assert drawn(2, 0.9) == {2, 3}
    with mock.patch.object(Call, "__init__", side_effect=AssertionError("a new plan")):
        assert [drawn(1, 1.0), drawn(0, 0.7), drawn(2**70, 0.0)] == [{3}, {1, 2, 3}, {0, 1, 2, 3}]


@each_cpu_slot
def test_a_k_of_1_is_argmax_for_any_seed(slot):
    for seed in (None, 0, 1, -1, 2**63 - 1):
        assert sample(repeated([1, 5, 5, 5], 2), 1, seed=seed, slot=slot).tolist() == [1, 1]


def test_a_long_tail_is_not_lost_beside_one_likely_token():
    # Each weight of the tail is below float32's rounding of 1, and together they are 0.5%.
    row = np.full(128256, -17, np.float32)
    row[0] = 0
    expected = ranked_pick(row, 0.999, 1.0, len(row), 1.0)
    assert abs(int(ops.random_sample_infinilm(row, 0.999, 1.0, len(row), 1.0)) - expected) < 50


@each_cpu_slot
def test_check_nan(slot):
    logits, out = normal(3, 67), np.zeros(3, np.int32)
    arguments = (logits, out.copy(), np.ones(3), None, "joint", True, True, 1, 0, out)
    operator = ops.top_k_top_p_sampling_from_logits
    operator(*arguments, implementation_index=slot)
    logits[2, 66] = np.nan
    assert_refused(ValueError, "one at [2, 66]", operator, *arguments, implementation_index=slot)


@each_cpu_slot
@pytest.mark.parametrize("dtype", [np.float32, np.float64, BFLOAT16], ids=str)
def test_check_nan_refuses_a_row_with_no_token(dtype, slot):
    operator, logits = ops.top_k_top_p_sampling_from_logits, np.full((3, 67), -np.inf, dtype)
    logits[0, 66], logits[2, 3] = -3e38, np.inf
    options = {"check_nan": True, "out": np.full(3, 7, np.int32), "implementation_index": slot}
    for indices in (None, np.array([2, 2, 1])):
        assert_refused(ValueError, "-inf in row 1", operator, logits, indices=indices, **options)
    operator(logits, indices=np.array([2, 0, 0]), **options)
    assert options["out"].tolist() == [3, 66, 66]
    assert operator(logits, implementation_index=slot).tolist() == [66, 0, 3]


@each_cpu_slot
@pytest.mark.parametrize("allowed", [[-3e38], [3e38, -3e38], [0, -100, -200], [1e-45, 0, 0]])
def test_a_masked_token_is_never_drawn(allowed, slot):
    row, ids = np.full(70, -np.inf, np.float32), [69, 17, 33][: len(allowed)]
    row[ids], row[1] = allowed, np.nan
    for k, p, order in ((0, 1.0, "joint"), (5, 1 - 1e-7, "top_k_first"), (2, 1e-300, "joint")):
        assert set(sample(repeated(row, 4), k, p, order, slot=slot).tolist()) <= set(ids)
    for numbers in ((1.0, 1.0, 70, 1.0), (1.0, 2.0, 5, math.inf), (1e-300, 1e-300, 70, 1e-300)):
        assert ops.random_sample_infinilm(row, *numbers, implementation_index=slot) in ids


def test_a_scan_that_rounds_upwards_does_not_draw_a_masked_token():
    cumsum, row = torch.Tensor.cumsum, np.array([0, -np.inf, 0, -np.inf], np.float32)

    def drifting(weights, axis):
        return cumsum(weights, axis) + torch.arange(weights.shape[-1]) / 10

    with mock.patch.object(torch.Tensor, "cumsum", drifting):
        assert set(sample(repeated(row, 200), slot=8).tolist()) == {0, 2}
        assert ops.random_sample_infinilm(row, 1.0, 1.0, 4, 1.0, implementation_index=8) == 2


FILTERS = [([5], [0.7]), ([5], None), (None, [0.7]), (None, None), ([1, 5] * 300, [0.7])]


def filter_arrays(k, p):
    return k and np.array(k, np.int64), p and np.array(p, np.float64)


@each_cpu_slot
@pytest.mark.parametrize(("k", "p"), FILTERS)
def test_the_seeded_legacy_sampler_is_the_current_one(k, p, slot):
    logits, stream = normal(600, 20), {"seed": 2**64 - 3, "offset": 2**63 + 5}
    tokens = ops.top_k_top_p_sample_infinilm(
        logits, *filter_arrays(k, p), **stream, implementation_index=slot
    )
    assert tokens.dtype == np.int32
    assert tokens.tolist() == sample(logits, k or 0, p or 1, **stream, slot=slot).tolist()


@each_cpu_slot
@pytest.mark.parametrize(("k", "p"), FILTERS)
def test_the_unseeded_sampler_draws_afresh_from_what_its_filters_keep(k, p, slot):
    # Every token kept has a chance above 8%, so missing one in 600 draws has one below 1e-20.
    row = np.linspace(0, 0.3, 10)
    first, second = (
        ops.top_k_top_p_sampler(repeated(row, 600), *filter_arrays(k, p), implementation_index=slot)
        for _ in range(2)
    )
    kept = np.flatnonzero(probabilities(row, max(k or [0]), max(p or [1])))
    assert set(first.tolist()) == set(kept.tolist())
    assert first.tolist() != second.tolist()


def ranked_pick(logits, random_val, topp, topk, temperature):
    logits = logits.astype(np.float64)
    ranked = np.argsort(-logits, kind="stable")
    if topk == 1 or 0 in (random_val, topp, temperature):
        return ranked[0]
    weights = np.exp((logits[ranked] - logits.max()) / temperature)
    running = weights.cumsum() / weights.sum()
    point = random_val * min(topp, running[min(topk, len(logits)) - 1])
    return ranked[np.flatnonzero(running >= point)[0]]


@each_cpu_slot
@pytest.mark.parametrize("dtype", [np.float64, BFLOAT16], ids=["float64", "bfloat16"])
def test_random_sample_walks_the_ranking(dtype, slot):
    logits, out = normal(3001, dtype=dtype, scale=2), np.zeros((1, 1), np.uint16)
    for topp, topk, temperature in (
        (0.9, 50, 0.7),
        (0.3, 2000, 1.5),
        (2.0, 10**12, 1.0),
        (0.9, 1, 1.0),
        (0.0, 50, 1.0),
        (0.9, 50, 0.0),
    ):
        for random_val in (0.0, 0.01, 0.2, 0.5, 0.77, 0.95):
            numbers = (random_val, topp, topk, temperature)
            ops.random_sample_infinilm(logits, *numbers, out, implementation_index=slot)
            assert out.item() == ranked_pick(logits, *numbers), numbers


@each_cpu_slot
@pytest.mark.parametrize(
    ("row", "random_val", "topk", "temperature", "expected"),
    [
        ([0, 0, 0, 0], 0.5, 4, 1.0, 1),
        ([0, 0, 0, 0], 0.51, 4, 1.0, 2),
        ([3, 1, 2, 0], 1.0, 3, 1.0, 1),
        ([0, -math.inf, 1, math.nan], 1.0, 4, 1.0, 0),
        ([0, 2, 1, -math.inf], 0.99, 4, 1e-300, 1),
        ([0, 2, 1, -math.inf], 0.99, 4, math.inf, 0),
        ([0, math.inf, 1], 0.9, 3, 1.0, 1),
        ([-math.inf, -math.inf], 0.9, 3, 1.0, 0),
    ],
)
def test_random_sample_at_the_edges(row, random_val, topk, temperature, expected, slot):
    arguments = (np.array(row, np.float32), random_val, 1.0, topk, temperature)
    assert ops.random_sample_infinilm(*arguments, implementation_index=slot) == expected


LOGITS = np.ones((2, 300), np.float32)
K, P, OUT = np.ones(2, np.int32), np.ones(2, np.float32), np.full(2, 7, np.int32)
VALID = {
    "top_k_top_p_sampling_from_logits": {
        "logits": LOGITS,
        "top_k": K,
        "top_p": P,
        "filter_apply_order": "joint",
        "deterministic": True,
        "check_nan": False,
        "out": OUT,
    },
    "top_k_top_p_sampler": {"logits": LOGITS, "out": OUT},
    "top_k_top_p_sample_infinilm": {"logits": LOGITS, "seed": 0, "offset": 0, "out": OUT},
    "random_sample_infinilm": {
        "logits": LOGITS[0],
        "random_val": 0.5,
        "topp": 0.5,
        "topk": 5,
        "temperature": 1.0,
        "out": OUT[:1],
    },
}
CURRENT, UNSEEDED, SEEDED, BY_RANK = VALID


@each_cpu_slot
@pytest.mark.parametrize(
    ("name", "argument", "value", "kind", "rule"),
    [
        (CURRENT, "logits", LOGITS[0], ValueError, "rank 2"),
        (CURRENT, "logits", LOGITS[:, :0], ValueError, "1 to 16777216 columns"),
        (CURRENT, "logits", LOGITS.astype(np.int32), TypeError, "the dtype float16 or"),
        (CURRENT, "top_k", K[:1], ValueError, "shape (2,) to match `logits`"),
        (CURRENT, "top_k", P, TypeError, "the dtype int32 or"),
        (CURRENT, "top_p", K, TypeError, "the dtype float16 or"),
        (CURRENT, "indices", K + 1, IndexError, "values at least 0 and less than 2, got 2"),
        (CURRENT, "filter_apply_order", "p", ValueError, "one of 'top_k_first', 'joint'"),
        (CURRENT, "offset", -1, ValueError, "to be at least 0, got -1"),
        (CURRENT, "out", P.copy(), TypeError, "the dtype int32 or"),
        (UNSEEDED, "k", np.ones(3, np.int32), ValueError, "a shape that broadcasts to (2,)"),
        (UNSEEDED, "p", K, TypeError, "the dtype float16 or"),
        (UNSEEDED, "out", OUT[:1], ValueError, "shape (2,)"),
        (SEEDED, "seed", -1, ValueError, "to be at least 0"),
        (SEEDED, "offset", None, TypeError, "an int, got None"),
        (BY_RANK, "logits", LOGITS, ValueError, "rank 1"),
        (BY_RANK, "random_val", 1.5, ValueError, "to be from 0 to 1, got 1.5"),
        (BY_RANK, "topp", math.nan, ValueError, "to be at least 0, got nan"),
        (BY_RANK, "topk", 0, ValueError, "to be from 1 to"),
        (BY_RANK, "temperature", -1.0, ValueError, "to be at least 0"),
        (BY_RANK, "out", OUT, ValueError, "one element"),
        (BY_RANK, "out", np.zeros(1, np.uint8), TypeError, "a dtype that holds ids up to 299"),
    ],
)
def test_bad_input(name, argument, value, kind, rule, slot):
    operator, valid = getattr(ops, name), {**VALID[name], "implementation_index": slot}
    operator(**valid)
    assert_refused(kind, f"`{argument}` needs {rule}", operator, **{**valid, argument: value})
