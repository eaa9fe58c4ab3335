"""vLLM's MoE routing on NVIDIA. Tested against a stand-in only."""

from collections.abc import Callable

import torch
from torch import Tensor

from infini.backends.linked.shipped.accelerators import FLOATS, other_dtype
from infini.backends.linked.shipped.accelerators.vllm import link_operator

_GATING = (
    "(Tensor! topk_weights, Tensor! topk_indices, Tensor! token_expert_indices, "
    "Tensor gating_output, bool renormalize, Tensor? bias) -> ()"
)
_MAX_GROUPS = _MAX_GROUPED_CHOICES = 32


def _declines_softmax(
    gating_output: Tensor, bias: Tensor | None, is_padding: Tensor | None, topk_weights: Tensor
) -> str | None:
    if is_padding is not None:
        return "`is_padding` is not supported"
    return other_dtype(FLOATS, gating_output=gating_output) or other_dtype(
        (torch.float32,), bias=bias, topk_weights=topk_weights
    )


@link_operator(f"_moe_C::topk_softmax{_GATING}", _declines_softmax)
def topk_softmax(
    choose: Callable[..., None],
    gating_output: Tensor,
    bias: Tensor | None,
    renormalize: bool,
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor | None,
) -> None:
    if token_expert_indices is None:  # `topksoftmax_infinilm` has no such output.
        token_expert_indices = torch.empty_like(topk_weights, dtype=torch.int32)
    choose(topk_weights, topk_indices, token_expert_indices, gating_output, renormalize, bias)


def _declines_sigmoid(
    gating_output: Tensor,
    e_score_correction_bias: Tensor | None,
    is_padding: Tensor | None,
    routed_scaling_factor: float,
    topk_weights: Tensor,
) -> str | None:
    if routed_scaling_factor != 1:
        return f"`routed_scaling_factor` needs to be 1, got {routed_scaling_factor}"
    reason = other_dtype((torch.float32,), e_score_correction_bias=e_score_correction_bias)
    return reason or _declines_softmax(gating_output, None, is_padding, topk_weights)


@link_operator(f"_moe_C::topk_sigmoid{_GATING}", _declines_sigmoid)
def topk_sigmoid(
    choose: Callable[..., None],
    gating_output: Tensor,
    e_score_correction_bias: Tensor | None,
    renormalize: bool,
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
) -> None:
    bias = e_score_correction_bias
    choose(topk_weights, topk_ids, token_expert_indices, gating_output, renormalize, bias)


def _declines_grouped(scores: Tensor, num_expert_group: int, topk: int) -> str | None:
    if num_expert_group > _MAX_GROUPS:
        return f"`num_expert_group` needs to be at most {_MAX_GROUPS}, got {num_expert_group}"
    if topk > _MAX_GROUPED_CHOICES:
        return f"`topk` needs to be at most {_MAX_GROUPED_CHOICES}, got {topk}"
    return other_dtype(FLOATS, scores=scores)


@link_operator(
    "_moe_C::grouped_topk(Tensor scores, Tensor scores_with_bias, int n_group, int topk_group, "
    "int topk, bool renormalize, float routed_scaling_factor) -> (Tensor, Tensor)",
    _declines_grouped,
)
def grouped_topk(
    choose: Callable[..., tuple[Tensor, Tensor]],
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
    if scoring_func == 1:
        scores = scores.sigmoid()
    biased = scores + bias.to(scores.dtype)
    values, indices = choose(
        scores, biased, num_expert_group, topk_group, topk, renormalize, routed_scaling_factor
    )
    topk_values.copy_(values)
    topk_indices.copy_(indices)


def _declines_grouped_products(
    device: torch.device, topk_ids: Tensor, is_gated: bool
) -> str | None:
    if not is_gated:
        return "`is_gated` needs to be true"
    if not topk_ids.numel():
        return "`topk_ids` must not be empty"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 9:
        return f"it needs compute capability 9.0 or later, and {device} has {major}.{minor}"
    return other_dtype((torch.int32,), topk_ids=topk_ids)


@link_operator(
    "_C::get_cutlass_moe_mm_data(Tensor topk_ids, Tensor! expert_offsets, Tensor! problem_sizes1, "
    "Tensor! problem_sizes2, Tensor! input_permutation, Tensor! output_permutation, "
    "int num_experts, int n, int k, Tensor? blockscale_offsets) -> ()",
    _declines_grouped_products,
)
def get_cutlass_moe_mm_data(
    describe: Callable[..., None],
    topk_ids: Tensor,
    num_experts: int,
    n: int,
    k: int,
    expert_offsets: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    input_permutation: Tensor,
    output_permutation: Tensor,
    blockscale_offsets: Tensor | None,
) -> None:
    describe(
        *(topk_ids, expert_offsets, problem_sizes1, problem_sizes2),
        *(input_permutation, output_permutation, num_experts, n, k, blockscale_offsets),
    )
