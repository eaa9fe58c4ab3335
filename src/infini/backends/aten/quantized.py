"""Matrix products of quantised operands."""

import torch
import torch.nn.functional as F
from torch import Tensor

from infini.backends.aten.formulas import formula, widened

_EXACT_DEPTH = 1024
"""float32 holds any sum of this many products of int8 values exactly.

The product uses float32 because not every device has an integer or float64 matrix product.
"""


@formula()
def cutlass_scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, out: Tensor
) -> Tensor:
    sums = torch.zeros_like(out, dtype=torch.int64)
    for start in range(0, len(b), _EXACT_DEPTH):
        part = slice(start, start + _EXACT_DEPTH)
        sums += (a[:, part].float() @ b[part].float()).long()
    compute_dtype = torch.promote_types(out.dtype, torch.float32)
    result = sums.to(compute_dtype) * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
    return result if bias is None else result + bias


@formula()
def moe_wna16_gemm(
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
    bit: int,
) -> Tensor:
    (tokens, _), (experts, width, groups) = input.shape, b_scales.shape
    tables = sorted_token_ids.long(), expert_ids.long(), num_tokens_post_pad.long()
    owners = _expert_of_each_route(*tables, block_size_m, tokens * top_k, experts)
    counts = torch.bincount(owners, minlength=experts + 1).tolist()  # Waits for the device.
    input = widened(input)
    result = input.new_zeros(tokens * top_k, width)
    for expert, routes in enumerate(torch.split(owners.argsort(), counts)[:experts]):
        if not counts[expert] or not width:
            continue
        values = _unpacked(b_qweight[expert], bit).to(input.dtype).view(width, groups, -1)
        if b_qzeros is None:
            values -= 2 ** (bit - 1)
        else:
            values -= _unpacked(b_qzeros[expert].T, bit).T[:width, :, None]
        rows = F.linear(input[routes // top_k], (values * b_scales[expert, :, :, None]).flatten(1))
        if topk_weights is not None:
            rows *= topk_weights.reshape(-1, 1)[routes]
        result[routes] = rows
    return result.view(tokens, top_k, width)


def _unpacked(packed: Tensor, bit: int) -> Tensor:
    return packed if bit == 8 else torch.stack((packed & 15, packed >> 4), -1).flatten(-2)


def _expert_of_each_route(
    entries: Tensor, block_experts: Tensor, length: Tensor, size: int, routes: int, experts: int
) -> Tensor:
    """Returns each route's expert, or `experts` for a route with none. Indices outside their tables
    are skipped."""
    entries = entries[: len(block_experts) * size]
    places = torch.arange(len(entries), device=entries.device)
    starts, owners = places - places % size, block_experts[places // size]
    is_padding = (entries >= routes).long()
    padding_so_far = is_padding.cumsum(0)
    is_live = (padding_so_far == (padding_so_far - is_padding)[starts]) & (starts < length)
    is_live &= (entries >= 0) & (owners >= 0) & (owners < experts)
    result = entries.new_full((routes + 1,), experts)
    return result.scatter_(0, torch.where(is_live, entries, routes), owners)[:routes]
