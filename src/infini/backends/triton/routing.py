"""Choosing experts for tokens. A program holds the scores of a few tokens in registers."""

from typing import Any

import triton
import triton.language as tl

from infini.backends.triton.language import (
    divide,
    kernel,
    load,
    rounded,
    store,
    this_task,
)
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program
from infini.backends.triton.ranking import ABSENT, MINUS_INFINITY, key_of, value_of
from infini.contracts.routing import SMALLEST_ROUNDED
from infini.core import dtypes
from infini.core.errors import Declined
from infini.core.integers import ceil_div, power_of_two
from infini.core.tensor import Number, Tensor

_SCORES_PER_WARP = 256
_LEFT_OUT = tl.constexpr(ABSENT.value + 1)
"""The key of an expert that is chosen only when no other candidate is left."""


@implements("topk_softmax")
def topk_softmax(program: Program, bias: Tensor | None, topk_indices: Tensor, **given: Any) -> None:
    _plan_gate(program, bias, topk_indices, None, **given)


@implements("topk_sigmoid")
def topk_sigmoid(
    program: Program,
    e_score_correction_bias: Tensor | None,
    topk_ids: Tensor,
    routed_scaling_factor: Number,
    **given: Any,
) -> None:
    _plan_gate(program, e_score_correction_bias, topk_ids, routed_scaling_factor, **given)


def _plan_gate(
    program: Program,
    shifts: Tensor | None,
    chosen: Tensor,
    sigmoid_factor: Number | None,
    gating_output: Tensor,
    is_padding: Tensor | None,
    renormalize: bool,
    topk_weights: Tensor,
    token_expert_indices: Tensor | None,
    **others: object,
) -> None:
    width = power_of_two(gating_output.shape[1])
    tasks, common = _tiling(program, gating_output, width, chosen)
    program.launch(
        _gate,
        tasks,
        **common,
        bias=shifts,
        is_padding=is_padding and is_padding.reinterpret(dtypes.int8),
        factor=sigmoid_factor,
        weights=topk_weights,
        sources=token_expert_indices,
        experts=gating_output.shape[1],
        RENORMALIZE=renormalize,
        EXPERTS=width,
    )


@implements("grouped_topk")
def grouped_topk(
    program: Program,
    scores: Tensor,
    bias: Tensor,
    num_expert_group: int,
    topk_group: int,
    renormalize: bool,
    routed_scaling_factor: Number,
    scoring_func: int,
    topk_values: Tensor,
    topk_indices: Tensor,
) -> None:
    size = scores.shape[1] // num_expert_group
    groups, members = power_of_two(num_expert_group), power_of_two(size)
    tasks, common = _tiling(program, scores, groups * members, topk_indices)
    program.launch(
        _gate_by_groups,
        tasks,
        **common,
        bias=bias,
        factor=routed_scaling_factor,
        weights=topk_values,
        groups=num_expert_group,
        size=size,
        kept_groups=topk_group,
        SMALLEST=SMALLEST_ROUNDED.get(scores.dtype, 0.0),
        SIGMOID=bool(scoring_func),
        RENORMALIZE=renormalize,
        GROUPS=groups,
        MEMBERS=members,
    )


def _tiling(
    program: Program, scores: Tensor, width: int, indices: Tensor
) -> tuple[int, dict[str, Any]]:
    """Returns the number of programs, and the arguments that both routing kernels take.

    `width` is the length of a row of scores after padding.
    """
    if scores.dtype is dtypes.float64:
        raise Declined("the kernel has no float64")
    if width > program.limits.max_row:
        raise Declined(f"a program cannot hold {scores.shape[1]} experts")
    tokens, k = indices.shape
    rows = max(4 * _SCORES_PER_WARP // width, 1)
    return ceil_div(tokens, rows), {
        "warps": rows * width // _SCORES_PER_WARP,
        "scores": scores,
        "indices": indices,
        "tokens": tokens,
        "K": k,
        "CHOICES": power_of_two(k),
        "ROWS": rows,
    }


# fmt: off
@kernel("tokens", "is_padding", "weights", "indices", "sources")
def _gate(
    first_task, tokens, experts, factor,
    scores, scores_stride0, scores_stride1,
    bias, bias_stride0,
    is_padding, is_padding_stride0,
    weights, weights_stride0, weights_stride1,
    indices, indices_stride0, indices_stride1,
    sources, sources_stride0, sources_stride1,
    K: tl.constexpr, CHOICES: tl.constexpr, RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr, EXPERTS: tl.constexpr, INDEX: tl.constexpr,
):
    """Chooses each token's `K` experts, scored by sigmoid if `factor` is given, else by softmax."""
    token = this_task(first_task, INDEX) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, EXPERTS).to(INDEX)[None, :]
    is_token, is_expert = token < tokens, expert < experts
    x = load(scores + token * scores_stride0 + expert * scores_stride1, is_token & is_expert)
    if factor is None:
        x = tl.where(is_expert, x, float("-inf"))
        x = tl.exp(x - tl.max(x, 1)[:, None])
        x = divide(x, tl.sum(x, 1)[:, None])
    else:
        x = _sigmoid(x)
    x = tl.where(x == x, x, 0.0)
    biased = x
    if bias is not None:
        biased += load(bias + expert * bias_stride0, is_expert).to(tl.float32)
    chosen, values = _choose(tl.where(is_expert, key_of(biased), ABSENT), x, K, CHOICES)

    if RENORMALIZE:
        total = tl.sum(values, 1)[:, None]
        values = divide(values, tl.where(total > 0, total, 1.0))
    if factor is not None:
        values *= factor
    if is_padding is not None:
        marked = tl.load(is_padding + token * is_padding_stride0, is_token)
        chosen = tl.where(marked != 0, -1, chosen)
    choice = tl.arange(0, CHOICES).to(INDEX)[None, :]
    exists = is_token & (choice < K)
    store(weights + token * weights_stride0 + choice * weights_stride1, values, exists)
    store(indices + token * indices_stride0 + choice * indices_stride1, chosen, exists)
    if sources is not None:
        places = sources + token * sources_stride0 + choice * sources_stride1
        store(places, choice * tokens + token, exists)


@kernel("tokens", "weights", "indices")
def _gate_by_groups(
    first_task, tokens, groups, size, kept_groups, factor,
    scores, scores_stride0, scores_stride1,
    bias, bias_stride0,
    weights, weights_stride0, weights_stride1,
    indices, indices_stride0, indices_stride1,
    K: tl.constexpr, CHOICES: tl.constexpr, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr,
    SMALLEST: tl.constexpr, ROWS: tl.constexpr,
    GROUPS: tl.constexpr, MEMBERS: tl.constexpr, INDEX: tl.constexpr,
):
    STORED: tl.constexpr = scores.dtype.element_ty
    token = this_task(first_task, INDEX) * ROWS + tl.arange(0, ROWS)[:, None]
    group = tl.arange(0, GROUPS)[None, :]
    member = tl.arange(0, MEMBERS)[None, None, :]
    expert = (group[:, :, None] * size + member).to(INDEX)
    is_expert = (group[:, :, None] < groups) & (member < size)
    rows = scores + token[:, :, None] * scores_stride0
    raw = load(rows + expert * scores_stride1, (token[:, :, None] < tokens) & is_expert)
    x = raw
    if SIGMOID:
        x = _rounded(_sigmoid(raw), STORED, SMALLEST)
    shift = rounded(load(bias + expert * bias_stride0, is_expert), STORED)
    keys = tl.where(is_expert, key_of(_rounded(x + shift, STORED, SMALLEST)), ABSENT)

    best = tl.max(keys, 2)
    holder = tl.min(tl.where(keys == best[:, :, None], member, MEMBERS), 2)
    second = tl.max(tl.where(member == holder[:, :, None], ABSENT, keys), 2)
    group_keys = key_of(_rounded(value_of(best) + value_of(second), STORED, SMALLEST))
    has_groups = tl.sum((group_keys > MINUS_INFINITY).to(tl.int32), 1)[:, None] >= kept_groups
    for _ in range(kept_groups):
        group_keys = tl.where(group == _first_largest(group_keys), ABSENT, group_keys)

    is_finite = tl.abs(raw) < float("inf")
    is_candidate = is_expert & (group_keys == ABSENT)[:, :, None]
    keys = tl.where(is_candidate, tl.where(is_finite, keys, _LEFT_OUT), ABSENT)
    chosen, values = _choose(
        tl.reshape(keys, (ROWS, GROUPS * MEMBERS)),
        tl.reshape(tl.where(is_finite, x, 0.0), (ROWS, GROUPS * MEMBERS)),
        K, CHOICES,
    )
    if RENORMALIZE:
        total = tl.sum(values, 1)[:, None]
        values = divide(values, tl.where(total != 0, total, 1.0))
    choice = tl.arange(0, CHOICES).to(INDEX)[None, :]
    values = tl.where(has_groups, values * factor, 1 / K)
    chosen = tl.where(has_groups, chosen // MEMBERS * size + chosen % MEMBERS, choice)
    exists = (token < tokens) & (choice < K)
    store(weights + token * weights_stride0 + choice * weights_stride1, values, exists)
    store(indices + token * indices_stride0 + choice * indices_stride1, chosen, exists)
# fmt: on


@triton.jit
def _sigmoid(x):
    return divide(tl.full(x.shape, 1, tl.float32), 1 + tl.exp(-x))


@triton.jit
def _rounded(score, dtype: tl.constexpr, SMALLEST: tl.constexpr):
    return tl.where(tl.abs(score) < SMALLEST, score, rounded(score, dtype))


@triton.jit
def _first_largest(keys):
    """Returns the index of the first largest key in each row, with shape `[rows, 1]`."""
    column = tl.arange(0, keys.shape[1])[None, :]
    return tl.min(tl.where(keys == tl.max(keys, 1)[:, None], column, keys.shape[1]), 1)[:, None]


@triton.jit
def _choose(keys, scores, K: tl.constexpr, CHOICES: tl.constexpr):
    """Returns the columns of each row's `K` largest keys, largest first, and their scores."""
    column = tl.arange(0, keys.shape[1])[None, :]
    choice = tl.arange(0, CHOICES)[None, :]
    chosen = tl.zeros((keys.shape[0], CHOICES), tl.int32)
    values = tl.zeros((keys.shape[0], CHOICES), tl.float32)
    for rank in range(K):
        best = _first_largest(keys)
        value = tl.sum(tl.where(column == best, scores, 0.0), 1)[:, None]
        keys = tl.where(column == best, ABSENT, keys)
        chosen = tl.where(choice == rank, best, chosen)
        values = tl.where(choice == rank, value, values)
    return chosen, values
