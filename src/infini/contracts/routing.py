"""Choosing experts for tokens. There are `T` tokens, `E` experts and `k` choices per token."""

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Arguments, Tolerance, contract
from infini.core.tensor import Number, Shape, Tensor

MAX_EXPERTS = 2**20
"""The number of experts is limited because scratch memory grows with it."""
INT32_MAX = 2**31 - 1

SMALLEST_ROUNDED = {dtypes.float16: 2.0**-14, dtypes.bfloat16: 2.0**-126}
"""`grouped_topk` does not round a score below these, the dtypes' smallest normal numbers."""

_TOLERANCE = Tolerance(1e-6, 1e-6, 1e-6)


def check_count(name: str, value: int, low: int, high: int) -> None:
    checks.require(low <= value <= high, name, f"to be from {low} to {high}", value)


def _check_scores(scores: Tensor, bias: Tensor | None) -> Shape:
    checks.floats(scores, bias)
    checks.rank(scores, 2)
    rule, got = f"1 to {MAX_EXPERTS} columns", f"shape {scores.shape}"
    checks.require(1 <= scores.shape[1] <= MAX_EXPERTS, scores.name, rule, got)
    checks.shape(bias, scores.shape[1:], like=scores)
    return scores.shape


def _check_choices(scores: Tensor, k: int, weights: Tensor, indices: Tensor) -> None:
    shape, work = (scores.shape[0], k), dtypes.working_float(scores.dtype)
    checks.output(weights, shape, work, (dtypes.float32, dtypes.float64))
    checks.output(indices, shape, dtypes.int32, dtypes.INDICES)


def _check_gating(
    scores: Tensor, bias: Tensor | None, is_padding: Tensor | None, *outputs: Tensor
) -> None:
    tokens, experts = _check_scores(scores, bias)
    if is_padding is not None:
        checks.dtype_in(is_padding, (dtypes.bool_, dtypes.uint8))
        checks.shape(is_padding, (tokens,), like=scores)
    weights, indices, sources = outputs
    given = next(filter(checks.is_given, outputs), None)
    if given is None:
        checks.refuse(weights.name, "to be passed, as its shape gives k", "no output", TypeError)
    checks.rank(given, 2)
    k, got = given.shape[1], f"shape {given.shape}"
    checks.require(1 <= k <= experts, given.name, f"1 to {experts} columns", got)
    checks.require(tokens * k <= INT32_MAX, given.name, f"at most {INT32_MAX} elements", got)
    _check_choices(scores, k, weights, indices)
    checks.output(sources, (tokens, k), dtypes.int32)


@contract(
    "gating_output, bias?, is_padding?, renormalize: bool = False, "
    "topk_weights: out, topk_indices: out, token_expert_indices: out",
    tolerance=_TOLERANCE,
    has_strict_instances=True,
)
def topk_softmax(
    gating_output: Tensor,
    bias: Tensor | None,
    is_padding: Tensor | None,
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
) -> None:
    """Chooses `k` experts for each row of `gating_output`, `[T, E]`, by its softmax.

    With `s` the softmax, or 0 where that is not finite, the experts with the largest `s + bias`
    are listed in descending order. Ties go to the lower expert, and NaN counts as `-inf`. The
    weights are `s` without the bias; `renormalize` divides them by their sum if that is positive.

    The outputs are `[T, k]`, and at least one must be passed to give `k`. The weights are float32
    or float64, and the indices int32, int64 or uint32. `token_expert_indices[t, j]`, int32, is
    `j * T + t`. A token marked in `is_padding`, `[T]`, keeps its weights and gets the index -1.
    """
    _check_gating(gating_output, bias, is_padding, topk_weights, topk_indices, token_expert_indices)


@contract(
    "gating_output, e_score_correction_bias?, is_padding?, renormalize: bool = False, "
    "routed_scaling_factor: float = 1.0, "
    "topk_weights: out, topk_ids: out, token_expert_indices: out",
    tolerance=_TOLERANCE,
    has_strict_instances=True,
)
def topk_sigmoid(
    gating_output: Tensor,
    e_score_correction_bias: Tensor | None,
    is_padding: Tensor | None,
    routed_scaling_factor: Number,
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
) -> None:
    """As `topk_softmax`, with `s = sigmoid(gating_output)`, or 0 where that is NaN.

    Last of all, the weights are multiplied by `routed_scaling_factor`.
    """
    outputs = (topk_weights, topk_ids, token_expert_indices)
    _check_gating(gating_output, e_score_correction_bias, is_padding, *outputs)
    checks.finite(routed_scaling_factor)


@contract(
    "input, topk: int, norm: bool, values: out, indices: out",
    tolerance=_TOLERANCE,
    replacement="topk_softmax",
)
def topksoftmax_infinilm(input: Tensor, topk: int, values: Tensor, indices: Tensor) -> None:
    """`topk_softmax` with `k = topk`, `renormalize = norm`, and only its first two outputs."""
    _, experts = _check_scores(input, None)
    check_count("topk", topk, 1, experts)
    _check_choices(input, topk, values, indices)


@topksoftmax_infinilm.adapts_to(topk_softmax)
def _as_topk_softmax(input: Tensor, norm: bool, values: Tensor, indices: Tensor) -> Arguments:
    return {
        "gating_output": input,
        "renormalize": norm,
        "topk_weights": values,
        "topk_indices": indices,
    }


@contract(
    "scores, bias, num_expert_group: int, topk_group: int, topk: int, renormalize: bool, "
    "routed_scaling_factor: float, scoring_func: int = 0, topk_values: out, topk_indices: out",
    tolerance=Tolerance(1e-6, (2e-3, 1e-3), 3e-3),
    has_strict_instances=True,
)
def grouped_topk(
    scores: Tensor,
    bias: Tensor,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    scoring_func: int,
    topk_values: Tensor,
    topk_indices: Tensor,
) -> None:
    """Chooses `topk` experts for each row of `scores`, `[T, E]`, from its best groups of experts.

    `s` is `scores` for `scoring_func` 0, and `sigmoid(scores)` for 1. `c = s + bias`,
    with NaN counting as `-inf`. The experts form `num_expert_group` equal, consecutive groups,
    each of which scores the sum of its two largest `c`. `s`, the bias, `c` and that sum are each
    rounded to the dtype of `scores`. An `s`, `c` or sum that would be subnormal in float16 or
    bfloat16 stays float32, so that very negative logits keep their order and their weights.

    The experts with the largest `c` in the best `topk_group` groups are listed in descending
    order. Ties go to the lower index at both levels. An expert whose entry in `scores` is not
    finite is listed only when no other is left, and then has the value 0. The values are `s`,
    divided by their sum if `renormalize` and that is not 0, times `routed_scaling_factor`. If fewer
    than `topk_group` groups score above `-inf`, the row is experts 0 to `topk - 1`, each of value
    `1 / topk`. The outputs are `[T, topk]`, with the dtypes of `topk_softmax`'s.
    """
    _, experts = _check_scores(scores, bias)
    is_even = 1 <= num_expert_group <= experts // 2 and experts % num_expert_group == 0
    rule = f"to divide the {experts} experts into equal groups of at least 2"
    checks.require(is_even, "num_expert_group", rule, num_expert_group)
    check_count("topk_group", topk_group, 1, num_expert_group)
    check_count("topk", topk, 1, topk_group * experts // num_expert_group)
    checks.one_of("scoring_func", scoring_func, (0, 1))
    _check_choices(scores, topk, topk_values, topk_indices)
