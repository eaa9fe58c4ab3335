"""Replaces `nn.MultiheadAttention`, which hands its weights to torch and calls no child."""

# mypy: disable-error-code="no-any-return"
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infini import ops
from infini.core.errors import RefusedValueError
from infini.integrations.acceleration import attention, masks
from infini.integrations.acceleration.layers import PLAIN
from infini.integrations.acceleration.replacement import REFUSALS, Whole, is_inference


class Mask(NamedTuple):
    """The `attn_mask` and `is_causal` of `scaled_dot_product_attention`, or else a band."""

    keys: masks.Band | Tensor | None = None
    is_causal: bool = False


class MultiheadAttention(Whole):
    operators = ("linear", *attention.OPERATORS, "gemm", "softmax")

    @classmethod
    def objection(cls, module: Any) -> str | None:
        adds_keys = module.bias_k is not None or module.add_zero_attn
        return "it adds keys of its own" if adds_keys else None

    @classmethod
    def absorbed(cls, module: Any) -> dict[str, tuple[str, ...]]:
        return {"out_proj": ("linear",)}

    def run(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None] | None:
        given = query, key, value
        if not is_inference(module, *given) or any(each.is_nested for each in given):
            return None
        mask = read_masks(module, query, key, attn_mask, key_padding_mask, is_causal, need_weights)
        if mask is None or not can_attend(module, query.dtype):
            return None
        try:
            out, weights = attend(module, query, key, value, mask, need_weights)
        except REFUSALS:
            return None
        return out, weights.mean(-3) if weights is not None and average_attn_weights else weights


def can_attend(module: Any, dtype: torch.dtype) -> bool:
    if (module.training and module.dropout) or MultiheadAttention.objection(module):
        return False
    weights = module.in_proj_weight, module.q_proj_weight, module.k_proj_weight
    others = module.v_proj_weight, module.in_proj_bias, module.out_proj.weight, module.out_proj.bias
    return all(
        each is None or (type(each) in PLAIN and each.dtype is dtype) for each in weights + others
    )


def _by_sequence(module: Any, x: Tensor) -> Tensor:
    """Returns a view of `[batch, tokens, channels]`."""
    return x[None] if x.ndim == 2 else x if module.batch_first else x.transpose(0, 1)


def _by_head(module: Any, x: Tensor) -> Tensor:
    """Returns a view of `[batch, heads, tokens, channels]`."""
    x = _by_sequence(module, x)
    return x.view(*x.shape[:2], module.num_heads, -1).transpose(1, 2)


def read_masks(
    module: Any,
    query: Tensor,
    key: Tensor,
    scores: Any,
    padding: Any,
    is_causal: bool,
    as_bias: bool = False,
) -> Mask | None:
    """Combines the attention mask `scores` and the padding mask. Returns `None` for masks that
    torch refuses, and if `is_causal` is set but `scores` is not causal."""
    if not (query.ndim == key.ndim and query.ndim in (2, 3) and query.numel() and key.numel()):
        return None
    (batch, length, _), (rows, keys, _) = (_by_sequence(module, x).shape for x in (query, key))
    if rows != batch or (is_causal and scores is None):
        return None
    parts = []
    if scores is not None:
        if not _is_mask(scores, (length, keys), (batch * module.num_heads, length, keys)):
            return None
        visible = _visible(scores)
        is_triangle = visible is not None and (visible == np.tri(length, keys, dtype=bool)).all()
        if is_causal and not is_triangle:
            return None
        is_causal = bool(is_triangle) and not as_bias
        if not is_causal:
            shape = (batch, -1, length, keys) if scores.ndim == 3 else (1, 1, length, keys)
            parts.append(
                (scores.reshape(shape), None if visible is None else visible.reshape(shape))
            )
    if padding is not None:
        if not _is_mask(padding, (batch, keys) if query.ndim == 3 else (keys,)):
            return None
        padding = padding.reshape(batch, 1, 1, keys)
        visible = _visible(padding)
        # A band's last query stands at its last key, which is not where torch's triangle ends.
        is_alone = not (parts or is_causal or as_bias)
        if (
            is_alone
            and visible is not None
            and (band := masks.recognise(torch.from_numpy(visible)))
        ):
            return Mask(masks.Band(band.begin, band.end, False, -1))
        parts.append((padding, visible))
    return _joined(parts, is_causal, query.dtype, as_bias)


def _is_mask(mask: Any, *shapes: tuple[int, ...]) -> bool:
    if type(mask) not in PLAIN or mask.is_nested or mask.layout is not torch.strided:
        return False
    if not mask.is_cpu or (mask.requires_grad and torch.is_grad_enabled()):
        return False
    return mask.shape in shapes and (mask.dtype is torch.bool or mask.is_floating_point())


def _visible(mask: Tensor) -> NDArray[np.bool_] | None:
    """Returns the keys that the mask leaves, or `None` if it does more than hide the others."""
    if mask.dtype is torch.bool:
        return ~mask.numpy()
    values = (mask if mask.itemsize >= 4 else mask.float()).detach().numpy()
    visible = values == 0
    return visible if (visible | (values == -np.inf)).all() else None


def _joined(
    parts: list[tuple[Tensor, NDArray[np.bool_] | None]],
    is_causal: bool,
    dtype: torch.dtype,
    as_bias: bool,
) -> Mask | None:
    """Joins the masks into one. Each part is a mask and its visible keys, as from `_visible`."""
    if not parts:
        return Mask(None, is_causal)
    seen = [visible for _, visible in parts if visible is not None]
    if len(seen) == len(parts) and not as_bias:
        return Mask(torch.from_numpy(seen[0] & seen[-1]), is_causal)
    biases = [
        mask if visible is None else torch.where(torch.from_numpy(visible), 0, -np.inf).to(dtype)
        for mask, visible in parts
    ]
    if any(bias.dtype is not dtype for bias in biases):
        return None
    return Mask(sum(biases[1:], biases[0]), is_causal)


def _project(module: Any, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Returns the queries, keys and values. Those that share an input come from one product."""
    weight, bias, width = module.in_proj_weight, module.in_proj_bias, module.embed_dim
    if not (query.dtype is key.dtype is value.dtype and key.shape[:-1] == value.shape[:-1]):
        raise RefusedValueError("torch words this error")
    if module._qkv_same_embed_dim and key is value:
        runs = [(query, 0, 3)] if query is key else [(query, 0, 1), (key, 1, 3)]
    else:
        runs = [(query, 0, 1), (key, 1, 2), (value, 2, 3)]
    apart = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
    projected: list[Tensor] = []
    for x, first, end in runs:
        rows = slice(first * width, end * width)
        matrix = weight[rows] if module._qkv_same_embed_dim else apart[first]
        projected += ops.linear(x, matrix, None if bias is None else bias[rows]).split(width, -1)
    return projected


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Mask, need_weights: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Returns the module's output, and each head's weights if they are needed."""
    q, k, v = (_by_head(module, each) for each in _project(module, query, key, value))
    mixed = query.new_empty((*query.shape[:-1], module.embed_dim))
    weights = None
    if need_weights:
        weights = q.new_empty((*q.shape[:3], k.shape[2]))
        biases: Any = mask.keys
        ops.gemm(q, k, biases, q.shape[3] ** -0.5, 1.0, 0, 1, weights)
        ops.softmax(weights, -1, out=weights)
        ops.gemm(weights, v, _by_head(module, mixed))
        weights = weights[0] if query.ndim == 2 else weights
    else:
        operator, *arguments = attention.call_of(
            q, k, v, mask.keys, None, _by_head(module, mixed), mask.is_causal
        )
        operator(*arguments)
    return ops.linear(mixed, module.out_proj.weight, module.out_proj.bias), weights


def attend_ragged(module: Any, x: Tensor, starts: NDArray[np.int32]) -> Tensor:
    """Self-attention within each of the sequences that lie end to end in `x`."""
    mixed = torch.empty_like(x)
    shape = len(x), module.num_heads, -1
    q, k, v, out = (each.view(shape) for each in (*_project(module, x, x, x), mixed))
    ops.flash_attn_varlen_func(q, k, v, starts, starts, len(x), len(x), out)
    return ops.linear(mixed, module.out_proj.weight, module.out_proj.bias)
