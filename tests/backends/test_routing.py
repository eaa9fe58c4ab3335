"""The routing operators against their definitions, written as loops over one token."""

import math
from math import inf, nan

import numpy as np
import pytest

from infini import ops
from infini.core.contract import CONTRACTS
from tests.support.calls import BFLOAT16, normal
from tests.support.layouts import Guarded
from tests.support.operators import each_cpu_slot


def largest(keys, count, among=None):
    keys = [-inf if math.isnan(key) else key for key in keys]
    return sorted(among or range(len(keys)), key=lambda place: (-keys[place], place))[:count]


def softmax(row):
    numerators = np.exp(row - row.max())
    return numerators / numerators.sum()


def sigmoid(row):
    return 1 / (1 + np.exp(-row))


def routed(logits, k, score, bias=0, renormalize=False):
    weights, experts = [], []
    for row in logits.astype(np.float64):
        scores = score(row)
        experts.append(largest(scores + bias, k))
        weights.append(scores[experts[-1]] / (scores[experts[-1]].sum() if renormalize else 1))
    return np.array(weights), experts


def gate(name, logits, k, slot, bias=None, padding=None, renormalize=False, factor=1.0, ids="i4"):
    guarded = Guarded()
    logits = guarded(np.asarray(logits, getattr(logits, "dtype", np.float32)))
    outputs = [guarded(np.full((len(logits), k), 91, dtype)) for dtype in ("f4", ids, "i4")]
    attributes = (renormalize, factor) if name == "topk_sigmoid" else (renormalize,)
    getattr(ops, name)(logits, bias, padding, *attributes, *outputs, implementation_index=slot)
    guarded.check()
    return outputs


each_gate = pytest.mark.parametrize("name", ["topk_softmax", "topk_sigmoid"])


@each_cpu_slot
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(
    ("name", "score", "factor"), [("topk_softmax", softmax, 1), ("topk_sigmoid", sigmoid, -2.5)]
)
def test_the_bias_chooses_but_does_not_weigh(name, score, factor, renormalize, slot):
    logits, bias = normal(19, 61), normal(61) / 8
    padding = np.arange(19) % 3 == 1
    weights, experts, sources = gate(
        name, logits, 5, slot, bias, padding, renormalize, factor, ids="i8"
    )
    expected_weights, expected_experts = routed(logits, 5, score, bias, renormalize)
    np.testing.assert_allclose(weights, expected_weights * factor, rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(experts, np.where(padding[:, None], -1, expected_experts))
    assert sources.tolist() == [[j * 19 + t for j in range(5)] for t in range(19)]


@each_cpu_slot
def test_padding_is_all_ones_in_uint32(slot):
    padding = np.array([True, False])
    _, experts, _ = gate("topk_softmax", [[0, 1], [0, 1]], 1, slot, padding=padding, ids="u4")
    assert experts.tolist() == [[2**32 - 1], [1]]


@each_cpu_slot
@each_gate
def test_every_tail_of_tokens_and_experts_with_many_ties(name, slot):
    score = softmax if name == "topk_softmax" else sigmoid
    for size in range(1, 35):
        logits, k = normal(35 - size, size).round(), (size + 1) // 2
        weights, experts, _ = gate(name, logits, k, slot)
        expected_weights, expected_experts = routed(logits, k, score)
        assert experts.tolist() == expected_experts
        np.testing.assert_allclose(weights, expected_weights, rtol=1e-6, atol=1e-6)


@each_cpu_slot
@pytest.mark.parametrize("renormalize", [False, True])
def test_softmax_that_is_not_finite_counts_as_zero(renormalize, slot):
    rows = [[nan] * 8, [-inf] * 8, [1, 2, 3, nan, 5, 6, 7, 8], [0, 0, 0, 0, 0, inf, 0, 0], [0] * 8]
    weights, experts, _ = gate("topk_softmax", rows, 4, slot, renormalize=renormalize)
    assert experts.tolist() == [[0, 1, 2, 3]] * 5
    assert weights.tolist() == [[0] * 4] * 4 + [[0.25 if renormalize else 0.125] * 4]


@each_cpu_slot
def test_sigmoid_of_nan_counts_as_zero(slot):
    rows = [[nan] * 4, [nan, -inf, 0, inf]]
    weights, experts, _ = gate("topk_sigmoid", rows, 3, slot, factor=2.0)
    assert experts.tolist() == [[0, 1, 2], [3, 2, 0]]
    assert weights.tolist() == [[0, 0, 0], [2, 1, 0]]


@each_cpu_slot
@each_gate
def test_a_bias_that_is_not_finite_gives_distinct_experts(name, slot):
    bias = np.array([nan, -inf, -3, nan, inf, -inf], np.float32)
    _, experts, _ = gate(name, normal(3, 6), 6, slot, bias)
    assert experts.tolist() == [[4, 2, 0, 1, 3, 5]] * 3


def test_the_kernel_does_not_lose_many_small_weights_beside_a_large_one():
    logits = np.full((1, 4096), -16.7, np.float32)
    logits[0, 0] = 0
    weights, _, _ = gate("topk_softmax", logits, 1, 0)
    np.testing.assert_allclose(weights, routed(logits, 1, softmax)[0], rtol=1e-6)


def test_a_token_is_routed_alike_in_any_batch():
    logits = normal(300, 60)
    weights, experts, _ = gate("topk_softmax", logits, 4, 0)
    for part in (slice(299, 300), slice(5, 18)):
        some_weights, some_experts, _ = gate("topk_softmax", logits[part], 4, 0)
        np.testing.assert_array_equal(some_weights, weights[part])
        np.testing.assert_array_equal(some_experts, experts[part])


@each_cpu_slot
def test_weights_may_replace_the_logits(slot):
    logits = normal(40, 8)
    expected, _ = routed(logits, 8, softmax)
    ops.topk_softmax(logits, None, None, False, logits, implementation_index=slot)
    np.testing.assert_allclose(logits, expected, rtol=1e-6, atol=1e-6)


@each_cpu_slot
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_legacy_name(dtype, norm, slot):
    logits = normal(11, 23, dtype=dtype)
    values, indices = np.empty((11, 3), np.float32), np.empty((11, 3), np.int32)
    ops.topksoftmax_infinilm(logits, 3, norm, values, indices, implementation_index=slot)
    weights, experts = routed(logits, 3, softmax, renormalize=norm)
    assert indices.tolist() == experts
    np.testing.assert_allclose(values, weights, rtol=1e-6, atol=1e-6)


def grouped(row, bias, groups, kept, k, renormalize, factor, scoring_func):
    def rounded(values):
        return np.asarray(values).astype(row.dtype).astype(np.float64)

    raw, size = rounded(row), len(row) // groups
    scores = rounded(sigmoid(raw)) if scoring_func else raw
    keys = rounded(scores + rounded(bias))
    best = largest([rounded(sum(sorted(group)[-2:])) for group in keys.reshape(groups, size)], kept)
    experts = largest(keys, k, [e for e in range(len(row)) if e // size in best])
    total = scores[experts].sum() if renormalize else 1
    return scores[experts] / total * factor, experts


@each_cpu_slot
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
@pytest.mark.parametrize(
    ("experts", "attributes"),
    [(256, (8, 4, 8, True, 2.5, 1)), (120, (40, 17, 34, False, 0.5, 0))],
    ids=["DeepSeek-V3", "many groups"],
)
def test_grouped_topk_rounds_each_step(experts, attributes, dtype, slot):
    scores, bias = normal(50, experts, dtype=dtype), normal(experts) / 4
    values, indices = ops.grouped_topk(scores, bias, *attributes, implementation_index=slot)
    for row, row_values, row_indices in zip(scores, values, indices, strict=True):
        expected_values, expected_indices = grouped(row, bias, *attributes)
        assert row_indices.tolist() == expected_indices
        np.testing.assert_allclose(row_values, expected_values, rtol=1e-6, atol=1e-6)


@each_cpu_slot
@pytest.mark.parametrize(
    ("row", "indices", "values"),
    [
        pytest.param([1] * 6, [0, 1, 2], [2, 2, 2], id="ties"),
        pytest.param([-0.0, -0.0, 0, 0, 0, 0], [0, 1, 2], [0, 0, 0], id="zeros of either sign"),
        pytest.param([0, 3, 0, 0, 3, 3], [1, 4, 5], [6, 6, 6], id="ties across groups"),
        pytest.param([9, nan, 1, 2, 3, 4], [5, 4, 3], [8, 6, 4], id="NaN sinks its group"),
        pytest.param([inf, 0, 1, 2, 3, 4], [5, 4, 1], [8, 6, 0], id="inf lifts only its group"),
        pytest.param([inf, -inf, 1, 2, 3, 4], [5, 4, 3], [8, 6, 4], id="a group score of NaN"),
        pytest.param([0, 0, inf, inf, inf, -4], [5, 2, 3], [-8, 0, 0], id="too few experts"),
        pytest.param([nan, 1, 1, -inf, 3, 4], [0, 1, 2], [1 / 3] * 3, id="too few groups"),
    ],
)
def test_grouped_topk_special_rows(row, indices, values, slot):
    scores, bias = np.array([row], np.float32), np.full(6, -0.0, np.float32)
    actual = ops.grouped_topk(scores, bias, 3, 2, 3, False, 2.0, 0, implementation_index=slot)
    assert actual[1].tolist() == [indices]
    np.testing.assert_allclose(actual[0], [values], rtol=1e-6)


@each_cpu_slot
@pytest.mark.parametrize("largest_logit", [-12, -20, -50, -87])
@pytest.mark.parametrize(
    ("dtype", "rtol"), [(np.float32, 1e-6), (np.float16, 1e-3), (BFLOAT16, 8e-3)], ids=str
)
def test_sigmoid_routers_keep_very_negative_logits(dtype, rtol, largest_logit, slot):
    logits = (largest_logit - np.array([[7, 6, 4, 5, 3, 1, 0, 2]])).astype(dtype)
    expected, _ = routed(logits, 2, sigmoid, renormalize=True)
    options = {"renormalize": True, "routed_scaling_factor": 1.0, "implementation_index": slot}
    for weights, experts, *_ in (
        ops.grouped_topk(logits, np.zeros(8, dtype), 2, 1, 2, scoring_func=1, **options),
        gate("topk_sigmoid", logits, 2, slot, renormalize=True),
    ):
        assert experts.tolist() == [[6, 5]]
        np.testing.assert_allclose(weights, expected, rtol=rtol)


@each_cpu_slot
@pytest.mark.parametrize(
    ("row", "values"),
    [([1e-30, 3e-30], [0.75, 0.25]), ([2.0**-149] * 2, [0.5, 0.5]), ([0, 0], [0, 0])],
)
def test_grouped_topk_adds_nothing_to_a_small_sum(row, values, slot):
    scores, bias = np.array([row], np.float32), np.zeros(2, np.float32)
    actual, _ = ops.grouped_topk(scores, bias, 1, 1, 2, True, 1.0, implementation_index=slot)
    np.testing.assert_allclose(actual, [values], rtol=1e-6)


@each_cpu_slot
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("gap", [30, 60, 86, 88])
def test_a_bias_may_choose_tiny_softmax_scores(gap, renormalize, slot):
    logits = np.array([[5, 4 - gap, 5 - gap, 3]], np.float32)
    bias = np.array([0, 2, 3, 0], np.float32)
    weights, experts, _ = gate("topk_softmax", logits, 2, slot, bias, renormalize=renormalize)
    assert experts.tolist() == [[2, 1]]
    np.testing.assert_allclose(weights, routed(logits, 2, softmax, bias, renormalize)[0], rtol=1e-6)


@each_cpu_slot
def test_subnormal_softmax_scores_keep_their_order(slot):
    logits = np.array([[-100, -inf, 0, -90, -95]], np.float32)
    assert gate("topk_softmax", logits, 4, slot)[1].tolist() == [[2, 3, 4, 0]]
    _, legacy = ops.topksoftmax_infinilm(logits, 4, True, implementation_index=slot)
    assert legacy.tolist() == [[2, 3, 4, 0]]


def valid_arguments(name):
    outputs = [np.full((3, 2), 91, dtype) for dtype in ("f4", "i4", "i4")]
    values = {
        "topk_softmax": (None, None, True, *outputs),
        "topk_sigmoid": (None, None, True, 1.0, *outputs),
        "grouped_topk": (normal(8), 4, 1, 2, True, 1.0, 1, *outputs[:2]),
        "topksoftmax_infinilm": (2, True, *outputs[:2]),
    }[name]
    names = [parameter.name for parameter in CONTRACTS[name].signatures[0]]
    return dict(zip(names, (normal(3, 8), *values), strict=True))


NO_OUTPUTS = dict.fromkeys(["topk_weights", "topk_indices", "token_expert_indices"])


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("topk_softmax", {"gating_output": normal(8)}, ValueError, "rank 2"),
        ("topk_softmax", {"gating_output": normal(3, 0)}, ValueError, "1 to 1048576 columns"),
        ("topk_softmax", {"gating_output": np.ones((3, 8), int)}, TypeError, "the dtype"),
        ("topk_softmax", {"bias": normal(7)}, ValueError, r"shape \(8,\)"),
        ("topk_softmax", {"is_padding": np.ones(2, bool)}, ValueError, r"shape \(3,\)"),
        ("topk_softmax", {"is_padding": normal(3)}, TypeError, "the dtype bool"),
        ("topk_softmax", {"topk_weights": normal(3, 9)}, ValueError, "1 to 8 columns"),
        ("topk_softmax", {"topk_weights": normal(3, 0)}, ValueError, "1 to 8 columns"),
        ("topk_softmax", {"topk_weights": np.ones((3, 2), "f2")}, TypeError, "the dtype float32"),
        ("topk_softmax", {"topk_indices": np.ones((3, 3), "i4")}, ValueError, r"shape \(3, 2\)"),
        ("topk_softmax", {"token_expert_indices": np.ones((3, 2), int)}, TypeError, "the dtype"),
        ("topk_softmax", NO_OUTPUTS, TypeError, "to be passed"),
        ("topk_sigmoid", {"routed_scaling_factor": inf}, ValueError, "to be finite, got inf"),
        ("topk_sigmoid", {"routed_scaling_factor": nan}, ValueError, "to be finite, got nan"),
        ("topksoftmax_infinilm", {"topk": 9}, ValueError, "to be from 1 to 8, got 9"),
        ("grouped_topk", {"num_expert_group": 0}, ValueError, "to divide the 8 experts"),
        ("grouped_topk", {"num_expert_group": 3}, ValueError, "to divide the 8 experts"),
        ("grouped_topk", {"num_expert_group": 8}, ValueError, "to divide the 8 experts"),
        ("grouped_topk", {"topk_group": 5}, ValueError, "to be from 1 to 4, got 5"),
        ("grouped_topk", {"topk": 3}, ValueError, "to be from 1 to 2, got 3"),
        ("grouped_topk", {"scoring_func": 2}, ValueError, "one of 0, 1, got 2"),
    ],
)
def test_bad_input(name, changes, error, message):
    arguments = valid_arguments(name)
    getattr(ops, name)(**arguments)  # A cached plan must not let the bad call through.
    with pytest.raises(error, match=f"{name}: `{next(iter(changes))}` needs {message}"):
        getattr(ops, name)(**{**arguments, **changes})
