"""Rotary position embedding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from infini.backends.aten.formulas import formula, widened
from infini.contracts.rotary import sections_of


def rotated(channels: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Returns `channels` with each pair rotated by the angle that `cos` and `sin` give.

    `channels` is `[..., heads, 2 * pairs]`, and `cos` and `sin` are `[..., pairs]`.
    """
    values, pairs = widened(channels), cos.shape[-1]
    cos, sin = cos.unsqueeze(-2).to(values.dtype), sin.unsqueeze(-2).to(values.dtype)
    x, y = (
        (values[..., ::2], values[..., 1::2])
        if interleaved
        else (values[..., :pairs], values[..., pairs:])
    )
    turned = (x * cos - y * sin, y * cos + x * sin)
    return torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)


@formula(1)
def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    cos_sin_cache: Tensor,
    head_size: int,
    is_neox: bool,
    rope_dim_offset: int,
    inverse: bool,
    mrope_section: Sequence[int] | None,
    mrope_interleaved: bool,
) -> None:
    sections = sections_of(mrope_section, mrope_interleaved, positions.dim())
    table, width = cos_sin_cache[positions.long()], cos_sin_cache.shape[1]
    if sections:
        axes = torch.zeros(width // 2, dtype=torch.int64, device=table.device)
        for axis, pairs in enumerate(sections, 1):
            axes[slice(*pairs)] = axis
        table = table.gather(0, axes.repeat(2).expand(1, *table.shape[1:]))[0]
    cos, sin = table[..., : width // 2], table[..., width // 2 :]
    for tensor in (query, key):
        if tensor is not None:
            if tensor.dim() == table.dim():
                tensor = torch.unflatten(tensor, -1, (tensor.shape[-1] // head_size, head_size))
            channels = tensor[..., rope_dim_offset : rope_dim_offset + width]
            channels.copy_(rotated(channels, cos, -sin if inverse else sin, not is_neox))


@formula()
def rotary_embedding_infinilm(
    input: Tensor, pos_ids: Tensor, sin_table: Tensor, cos_table: Tensor, is_neox: bool
) -> Tensor:
    positions = pos_ids.long()
    turned = rotated(input, cos_table[positions], sin_table[positions], interleaved=is_neox)
    return turned.reshape(input.shape)
