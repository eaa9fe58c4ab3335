"""Operators on packed weights, which are unpacked anew in each call."""

# mypy: disable-error-code="no-untyped-call,no-any-return"
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from infini.backends.aten.formulas import formula, widened
from infini.contracts.fused_moe import sizes_of
from infini.core import dtypes
from infini.dispatch.torch_bridge import torch_dtype
from infini.formats.layout import PANEL, QUAD, RECORD, WORD_BYTES, Layout, Minimum
from infini.formats.packed import PackedWeight
from infini.formats.table import FORMATS

_ACTIVATIONS: dict[str, Any] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


@formula()
def quantized_linear(
    input: Tensor,
    weight: Sequence[Any] | Tensor,
    bias: Tensor | None,
    activation: str | None,
    gate: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    """Computes the linear layer. `weight` may be an unpacked tensor, which the benchmark passes."""
    if not isinstance(weight, Tensor):
        input = widened(input)
        weight = _unpacked(PackedWeight(*weight), input.dtype)
    result = F.linear(input, weight)
    result = result if bias is None else result + bias
    result = result if activation is None else _ACTIVATIONS[activation](result)
    result = result if gate is None else result * gate
    return result if residual is None else result + residual


@formula()
def quantized_embedding(input: Tensor, weight: Sequence[Any]) -> Tensor:
    packed = PackedWeight(*weight)
    ids = input.long().flatten().clamp(0, max(packed.rows - 1, 0))
    panels = packed._replace(data=packed.data[ids // PANEL], rows=len(ids) * PANEL)
    rows = torch.arange(len(ids), device=ids.device) * PANEL + ids % PANEL
    return _unpacked(panels, torch.float32)[rows].view(*input.shape, packed.columns)


@formula()
def fused_moe(
    hidden_states: Tensor,
    w1: Sequence[Any] | Tensor,
    w2: Sequence[Any] | Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str,
) -> Tensor:
    """Computes the mixture of experts, and skips any id that names no expert."""
    (experts, hidden, intermediate), (tokens, top_k) = sizes_of(w1, w2), topk_ids.shape
    ids, input = topk_ids.long().flatten(), widened(hidden_states)
    ids = torch.where((ids >= 0) & (ids < experts), ids, experts)
    counts = torch.bincount(ids, minlength=experts + 1).tolist()  # Waits for the device.
    result = input.new_zeros(tokens * top_k, hidden)
    for expert, routes in enumerate(torch.split(ids.argsort(), counts)[:experts]):
        if counts[expert] and intermediate and hidden:
            first = _expert(w1, expert, 2 * intermediate, input.dtype)
            gate, up = F.linear(input[routes // top_k], first).chunk(2, -1)
            second = _expert(w2, expert, hidden, input.dtype)
            rows = F.linear(_ACTIVATIONS[activation](gate) * up, second)
            result[routes] = rows * topk_weights.reshape(-1, 1)[routes].to(input.dtype)
    return result.view(tokens, top_k, hidden).sum(1)


def _expert(weight: Sequence[Any] | Tensor, number: int, rows: int, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Tensor):
        return weight[number].to(dtype)
    skipped = number * rows % PANEL
    panels = PackedWeight(*weight).narrow(number * rows - skipped, skipped + rows)
    return _unpacked(panels, dtype)[skipped:]


def _unpacked(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    layout, (panels, size) = FORMATS[weight.format].layout, weight.data.shape
    blocks = weight.data.reshape(panels, size // layout.block_bytes, 1, layout.block_bytes)
    records = blocks[:, :, 0, layout.header_bytes :].unflatten(-1, (layout.records, -1))
    # The axes are panel, block, record, group, depth and channel.
    values = _codes(records, layout).to(dtype).unflatten(-2, (layout.groups, -1)) - layout.offset
    if layout.minimum is Minimum.ZERO_POINT:
        values = values - _field(blocks, layout.minimum_at, 1, dtypes.uint8).unsqueeze(-2)
    if layout.scale:
        scale, minimum = _factors(blocks, records, layout)
        values = values * scale.unsqueeze(-2).to(dtype)
        values = values if minimum is None else values - minimum.unsqueeze(-2).to(dtype)
    values = values.flatten(1, -2).transpose(1, 2).flatten(0, 1)[: weight.rows, : weight.columns]
    if weight.order is None:
        return values
    order = weight.order.long().clamp(0, max(weight.columns - 1, 0))
    return torch.zeros_like(values).index_add(1, order, values)


def _field(source: Tensor, start: int, count: int, dtype: dtypes.DType) -> Tensor:
    """Returns `count` values for each channel, as `[..., count, channel]`."""
    part = source[..., start : start + count * PANEL * dtype.size]
    values = part.new_empty((*part.shape[:-1], count * PANEL), dtype=torch_dtype(dtype))
    values.view(torch.uint8).copy_(part)
    return values.unflatten(-1, (count, PANEL))


def _codes(records: Tensor, layout: Layout) -> Tensor:
    if layout.floats is dtypes.bfloat16:
        pairs = _field(records, 0, RECORD, layout.floats).flatten(-2).unflatten(-1, (-1, PANEL, 2))
        return pairs.transpose(-1, -2).flatten(-3, -2)
    if layout.floats is dtypes.float8_e4m3fn:  # A packed weight has no NaN code: 0x7F is 480.
        bits = _field(records, 0, RECORD, dtypes.int8).short()
        return (bits << 7 & ~0x4000).view(torch.float16).float() * 256
    if layout.floats:
        return _field(records, 0, RECORD, layout.floats)
    quads = []
    for number in range(RECORD // QUAD):
        codes: Any = 0
        for plane in layout.planes:
            start, shift = plane.locate(number)
            word = records[..., start : start + WORD_BYTES].unflatten(-1, (PANEL, QUAD))
            codes = codes | (word >> shift & (1 << plane.width) - 1) << plane.position
        quads.append(codes.transpose(-1, -2))
    codes = torch.cat(quads, -2)
    return records.new_tensor(layout.table)[codes.long()] if layout.table else codes


def _factors(blocks: Tensor, records: Tensor, layout: Layout) -> tuple[Tensor, Tensor | None]:
    """Returns each group's scale and minimum, which float32 holds exactly."""
    stored = layout.scale
    assert stored is not None
    scale = _field(blocks, 0, 1, stored).float()
    if stored is dtypes.uint8:
        scale = torch.where(
            scale < 2, 2.0**-128 * (scale + 1), (scale.int() - 1 << 23).view(scale.dtype)
        )
    minimum = None
    if layout.minimum is Minimum.BLOCK:
        minimum = -_field(blocks, layout.minimum_at, 1, dtypes.float16).float()
    elif layout.minimum is Minimum.GROUP:
        bytes_ = _field(records, layout.group_minimums_at, layout.groups, dtypes.uint8)
        minimum = _field(blocks, layout.minimum_at, 1, dtypes.float16).float()
        minimum = minimum * (bytes_ >> 4 if layout.group_scale_bits == 4 else bytes_)
    if layout.group_scale_bits:
        bytes_ = _field(records, layout.group_scales_at, layout.groups, dtypes.int8)
        scale = scale * (bytes_ & 15 if layout.group_scale_bits == 4 else bytes_)
    return scale, minimum
