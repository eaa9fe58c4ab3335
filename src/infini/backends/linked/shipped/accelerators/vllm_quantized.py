"""vLLM's quantised products and Marlin repacks on NVIDIA. Only stand-ins have been called."""

from collections.abc import Callable

import torch
from torch import Tensor

from infini.backends.linked.shipped.accelerators import HALVES, other_dtype
from infini.backends.linked.shipped.accelerators.vllm import link_operator

_FLOAT4_E2M1F = 562949953487106


def _needs_8bit_layout(is_a_8bit: bool) -> str | None:
    return "this version of vLLM needs `is_a_8bit` to be false" if is_a_8bit else None


def _needs_perm(perm: Tensor) -> str | None:
    return "this version of vLLM needs `perm` to be empty" if perm.numel() else None


@link_operator(
    "_C::awq_marlin_repack(Tensor b_q_weight, SymInt size_k, SymInt size_n, int num_bits, "
    "bool is_a_8bit) -> Tensor",
    without=[{"is_a_8bit": _needs_8bit_layout}],  # Up to 0.11, and from 0.34.
)
def awq_marlin_repack(
    repack: Callable[..., Tensor],
    b_q_weight: Tensor,
    size_k: int,
    size_n: int,
    num_bits: int,
    is_a_8bit: bool,
    out: Tensor,
) -> None:
    out.copy_(repack(b_q_weight, size_k, size_n, num_bits, is_a_8bit))


@link_operator(
    "_C::gptq_marlin_repack(Tensor b_q_weight, Tensor perm, SymInt size_k, SymInt size_n, "
    "int num_bits, bool is_a_8bit) -> Tensor",
    lambda perm: other_dtype((torch.int32,), perm=perm),
    without=[
        {"is_a_8bit": _needs_8bit_layout},  # Up to 0.11.
        {"perm": _needs_perm},  # From 0.30.
        {"perm": _needs_perm, "is_a_8bit": _needs_8bit_layout},  # From 0.34.
    ],
)
def gptq_marlin_repack(
    repack: Callable[..., Tensor],
    b_q_weight: Tensor,
    perm: Tensor,
    size_k: int,
    size_n: int,
    num_bits: int,
    is_a_8bit: bool,
    out: Tensor,
) -> None:
    out.copy_(repack(b_q_weight, perm, size_k, size_n, num_bits, is_a_8bit))


def _declines_tiles(
    input: Tensor, b_scales: Tensor, bit: int, rows: int, columns: int, depth: int
) -> str | None:
    per_word, size_k, size_n = 32 // bit, input.shape[1], b_scales.shape[1]
    group = size_k // b_scales.shape[2]
    if rows > 64:
        return f"`block_size_m` needs to be at most 64, got {rows}"
    if size_n % per_word:
        return f"`output` needs a width that is a multiple of {per_word}, got {size_n}"
    if columns > 1024 or columns % per_word:
        return f"`block_size_n` needs to be a multiple of {per_word} up to 1024, got {columns}"
    if size_k % depth or depth % (4 * per_word) or depth / group not in (1, 2, 4, 8):
        rule = f"to divide {size_k}, and be a multiple of {4 * per_word} and 1, 2, 4 or 8 groups"
        return f"`block_size_k` needs {rule} of {group}, got {depth}"
    return None


def _declines_product(
    input: Tensor,
    b_scales: Tensor,
    topk_weights: Tensor | None,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_pad: Tensor,
    block_size_m: int,
    block_size_n: int,
    block_size_k: int,
    bit: int,
) -> str | None:
    return (
        other_dtype(HALVES, input=input)
        or other_dtype((torch.float32,), topk_weights=topk_weights)
        or other_dtype((torch.int32,), sorted_token_ids=sorted_token_ids, expert_ids=expert_ids)
        or other_dtype((torch.int32,), num_tokens_post_pad=num_tokens_post_pad)
        or _declines_tiles(input, b_scales, bit, block_size_m, block_size_n, block_size_k)
    )


@link_operator(
    "_moe_C::moe_wna16_gemm(Tensor input, Tensor! output, Tensor b_qweight, Tensor b_scales, "
    "Tensor? b_qzeros, Tensor? topk_weights, Tensor sorted_token_ids, Tensor expert_ids, "
    "Tensor num_tokens_post_pad, int top_k, int BLOCK_SIZE_M, int BLOCK_SIZE_N, int BLOCK_SIZE_K, "
    "int bit) -> Tensor",
    _declines_product,
)
def moe_wna16_gemm(
    multiply: Callable[..., Tensor],
    input: Tensor,
    b_qweight: Tensor,
    b_scales: Tensor,
    b_qzeros: Tensor | None,
    topk_weights: Tensor | None,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_pad: Tensor,
    top_k: int,
    block_size_m: int,
    block_size_n: int,
    block_size_k: int,
    bit: int,
    output: Tensor,
) -> None:
    multiply(
        *(input, output, b_qweight, b_scales, b_qzeros, topk_weights),
        *(sorted_token_ids, expert_ids, num_tokens_post_pad),
        *(top_k, block_size_m, block_size_n, block_size_k, bit),
    )


def _declines_marlin(global_scale: Tensor | None, b_type_id: int) -> str | None:
    if global_scale is not None:
        return "`global_scale` is not supported"
    return "`b_type_id` must not be float4_e2m1f" if b_type_id == _FLOAT4_E2M1F else None


def _needs_row_order(g_idx_or_none: Tensor | None) -> str | None:
    if g_idx_or_none is not None and g_idx_or_none.shape[-1]:
        return "this version of vLLM needs `g_idx_or_none` to be None or empty"
    return None


def _needs_int8(a: Tensor) -> str | None:
    reason = other_dtype(HALVES, a=a)
    return reason and f"in this version of vLLM, {reason}"


# `is_full_k` means nothing unless the rows are reordered.
_ROW_ORDER = {"g_idx_or_none": _needs_row_order, "perm_or_none": None, "is_full_k": None}


@link_operator(
    "_moe_C::moe_wna16_marlin_gemm(Tensor! a, Tensor? c_or_none, Tensor! b_q_weight, "
    "Tensor? b_bias_or_none, Tensor! b_scales, Tensor? a_scales, Tensor? global_scale, "
    "Tensor? b_zeros_or_none, Tensor? g_idx_or_none, Tensor? perm_or_none, Tensor! workspace, "
    "Tensor sorted_token_ids, Tensor! expert_ids, Tensor! num_tokens_past_padded, "
    "Tensor! topk_weights, int moe_block_size, int top_k, bool mul_topk_weights, int b_type_id, "
    "int size_m, int size_n, int size_k, bool is_full_k, bool use_atomic_add, "
    "bool use_fp32_reduce, bool is_zp_float, int thread_k, int thread_n, int blocks_per_sm) "
    "-> Tensor",
    _declines_marlin,
    without=[_ROW_ORDER, {**_ROW_ORDER, "a_scales": _needs_int8}],  # From 0.30, and from 0.34.
)
def moe_wna16_marlin_gemm(
    multiply: Callable[..., Tensor],
    a: Tensor,
    b_q_weight: Tensor,
    b_bias_or_none: Tensor | None,
    b_scales: Tensor,
    a_scales: Tensor | None,
    global_scale: None,
    b_zeros_or_none: Tensor | None,
    g_idx_or_none: Tensor | None,
    perm_or_none: Tensor | None,
    workspace: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_past_padded: Tensor,
    topk_weights: Tensor,
    moe_block_size: int,
    top_k: int,
    mul_topk_weights: bool,
    b_type_id: int,
    size_m: int,
    size_n: int,
    size_k: int,
    is_full_k: bool,
    use_atomic_add: bool,
    use_fp32_reduce: bool,
    is_zp_float: bool,
    thread_k: int,
    thread_n: int,
    blocks_per_sm: int,
    out: Tensor,
) -> None:
    # The usual shortcut for empty outputs misses this case, as `workspace` counts as written.
    if not out.numel():
        return
    result = multiply(
        *(a, out, b_q_weight, b_bias_or_none, b_scales, a_scales, global_scale, b_zeros_or_none),
        *(g_idx_or_none, perm_or_none, workspace, sorted_token_ids, expert_ids),
        *(num_tokens_past_padded, topk_weights, moe_block_size, top_k, mul_topk_weights),
        *(b_type_id, size_m, size_n, size_k, is_full_k, use_atomic_add, use_fp32_reduce),
        *(is_zp_float, thread_k, thread_n, blocks_per_sm),
    )
    if result.data_ptr() != out.data_ptr():
        raise RuntimeError("moe_wna16_marlin_gemm: vLLM returned another tensor than `out`")
