"""vLLM's MoE routing on NVIDIA. Only stand-ins have been called."""

from collections.abc import Callable

import torch
from torch import Tensor

from infini.backends.linked.shipped.accelerators import FLOATS, older_gpu, other_dtype
from infini.backends.linked.shipped.accelerators.vllm import link_operator

_GATING = (
    "Tensor! topk_weights, Tensor! topk_indices, Tensor! token_expert_indices, "
    "Tensor gating_output, bool renormalize, Tensor? bias"
)
_MAX_GROUPS = _MAX_GROUPED_CHOICES = 32
_Choose = Callable[..., tuple[Tensor, Tensor]]


def _needs_padding(is_padding: Tensor | None) -> str | None:
    return None if is_padding is None else "this version of vLLM needs `is_padding` to be None"


def _needs_bias(bias: Tensor | None) -> str | None:
    return None if bias is None else "this version of vLLM needs `bias` to be None"


def _needs_factor(routed_scaling_factor: float) -> str | None:
    if routed_scaling_factor == 1:
        return None
    rule = "this version of vLLM needs `routed_scaling_factor` to be 1"
    return f"{rule}, got {routed_scaling_factor}"


def _as_bool(is_padding: Tensor | None) -> Tensor | None:
    return None if is_padding is None else is_padding.bool()


def _declines_softmax(
    gating_output: Tensor, bias: Tensor | None, topk_weights: Tensor
) -> str | None:
    return other_dtype(FLOATS, gating_output=gating_output) or other_dtype(
        (torch.float32,), bias=bias, topk_weights=topk_weights
    )


@link_operator(
    f"_moe_C::topk_softmax({_GATING}, Tensor? is_padding) -> ()",
    _declines_softmax,
    without=[
        {"is_padding": _needs_padding},  # Up to 0.26.
        {"is_padding": _needs_padding, "bias": _needs_bias},  # Up to 0.14.
    ],
)
def topk_softmax(
    choose: Callable[..., None],
    gating_output: Tensor,
    bias: Tensor | None,
    is_padding: Tensor | None,
    renormalize: bool,
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor | None,
) -> None:
    if token_expert_indices is None:  # `topksoftmax_infinilm` has no such output.
        token_expert_indices = torch.empty_like(topk_weights, dtype=torch.int32)
    choose(
        *(topk_weights, topk_indices, token_expert_indices, gating_output, renormalize),
        *(bias, _as_bool(is_padding)),
    )


def _declines_sigmoid(
    gating_output: Tensor, e_score_correction_bias: Tensor | None, topk_weights: Tensor
) -> str | None:
    reason = other_dtype((torch.float32,), e_score_correction_bias=e_score_correction_bias)
    return reason or _declines_softmax(gating_output, None, topk_weights)


@link_operator(
    f"_moe_C::topk_sigmoid({_GATING}, float routed_scaling_factor, Tensor? is_padding) -> ()",
    _declines_sigmoid,
    without=[
        {"is_padding": _needs_padding},  # 0.26.
        {"is_padding": _needs_padding, "routed_scaling_factor": _needs_factor},  # Up to 0.25.
    ],
)
def topk_sigmoid(
    choose: Callable[..., None],
    gating_output: Tensor,
    e_score_correction_bias: Tensor | None,
    is_padding: Tensor | None,
    renormalize: bool,
    routed_scaling_factor: float,
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
) -> None:
    choose(
        *(topk_weights, topk_ids, token_expert_indices, gating_output, renormalize),
        *(e_score_correction_bias, routed_scaling_factor, _as_bool(is_padding)),
    )


def _declines_grouped(scores: Tensor, num_expert_group: int, topk: int) -> str | None:
    if num_expert_group > _MAX_GROUPS:
        return f"`num_expert_group` needs to be at most {_MAX_GROUPS}, got {num_expert_group}"
    if topk > _MAX_GROUPED_CHOICES:
        return f"`topk` needs to be at most {_MAX_GROUPED_CHOICES}, got {topk}"
    return other_dtype(FLOATS, scores=scores)


def _scoring_first(choose: _Choose) -> _Choose:
    """Up to 0.11, vLLM's caller applies the sigmoid and adds the bias."""

    def score_and_choose(
        scores: Tensor,
        n_group: int,
        topk_group: int,
        topk: int,
        renormalize: bool,
        factor: float,
        bias: Tensor,
        scoring_func: int,
        is_padding: None,
    ) -> tuple[Tensor, Tensor]:
        scores = scores.sigmoid() if scoring_func == 1 else scores
        return choose(scores, scores + bias, n_group, topk_group, topk, renormalize, factor)

    return score_and_choose


_GROUPS = "int n_group, int topk_group, int topk, bool renormalize, float routed_scaling_factor"
_SCORED = (
    f"_moe_C::grouped_topk(Tensor scores, Tensor scores_with_bias, {_GROUPS}) -> (Tensor, Tensor)"
)


@link_operator(
    f"_moe_C::grouped_topk(Tensor scores, {_GROUPS}, Tensor bias, int scoring_func, "
    "Tensor? is_padding=None) -> (Tensor, Tensor)",
    _declines_grouped,
    without=[{"is_padding": None}],  # Up to 0.33.
    others=[(_SCORED, _scoring_first)],
)
def grouped_topk(
    choose: _Choose,
    scores: Tensor,
    bias: Tensor,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    scoring_func: int,
    topk_values: Tensor,
    topk_indices: Tensor,
) -> None:
    # The contract rounds the bias to the dtype of the scores, and only some of vLLM's kernels do.
    bias, is_padding = bias.to(scores.dtype), None
    values, indices = choose(
        *(scores, num_expert_group, topk_group, topk, renormalize, routed_scaling_factor),
        *(bias, scoring_func, is_padding),
    )
    topk_values.copy_(values)
    topk_indices.copy_(indices)


def _needs_ungated(is_gated: bool) -> str | None:
    return None if is_gated else "this version of vLLM needs `is_gated` to be true"


def _declines_grouped_products(device: torch.device, topk_ids: Tensor) -> str | None:
    if not topk_ids.numel():
        return "`topk_ids` must not be empty"
    return older_gpu(device, 9) or other_dtype((torch.int32,), topk_ids=topk_ids)


@link_operator(
    "_C::get_cutlass_moe_mm_data(Tensor topk_ids, Tensor! expert_offsets, Tensor! problem_sizes1, "
    "Tensor! problem_sizes2, Tensor! input_permutation, Tensor! output_permutation, "
    "int num_experts, int n, int k, Tensor? blockscale_offsets, bool is_gated, "
    "Tensor!? sorted_expert_ids=None) -> ()",
    _declines_grouped_products,
    without=[
        {"sorted_expert_ids": None},  # Up to 0.33.
        {"sorted_expert_ids": None, "is_gated": _needs_ungated},  # Up to 0.18.
    ],
)
def get_cutlass_moe_mm_data(
    describe: Callable[..., None],
    topk_ids: Tensor,
    num_experts: int,
    n: int,
    k: int,
    is_gated: bool,
    expert_offsets: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    input_permutation: Tensor,
    output_permutation: Tensor,
    blockscale_offsets: Tensor | None,
) -> None:
    sorted_expert_ids = None
    describe(
        *(topk_ids, expert_offsets, problem_sizes1, problem_sizes2),
        *(input_permutation, output_permutation, num_experts, n, k, blockscale_offsets),
        *(is_gated, sorted_expert_ids),
    )
    # For the id -1, older versions write `expert_offsets[-1]` and newer ones the number of routes.
    # Their schemas are the same.
    torch.minimum(output_permutation, expert_offsets[-1], out=output_permutation)
