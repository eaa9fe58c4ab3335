"""Replaces `nn.TransformerEncoderLayer`, whose fused path in torch calls none of its children."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from infini import ops
from infini.integrations.acceleration import multihead
from infini.integrations.acceleration.layers import LayerNorm, Linear
from infini.integrations.acceleration.replacement import (
    REFUSALS,
    Replacement,
    Whole,
    apply,
    has_global_hooks,
    is_inference,
)

_CHILDREN: dict[str, type[Replacement]] = {
    "self_attn": multihead.MultiheadAttention,
    "linear1": Linear,
    "linear2": Linear,
    "norm1": LayerNorm,
    "norm2": LayerNorm,
}
_DROPOUTS = ("dropout", "dropout1", "dropout2")
_HIDING = -1e9
"""A bias of this or less leaves a key no weight."""


def may_fuse(layer: Any) -> bool:
    """Whether torch has a fused path for the layer in eval mode."""
    attention = layer.self_attn
    return bool(
        torch.backends.mha.get_fastpath_enabled()
        and getattr(attention, "batch_first", False)
        and getattr(attention, "in_proj_bias", None) is not None
        and attention._qkv_same_embed_dim
        and attention.num_heads % 2 == 0
        and layer.activation_relu_or_gelu
        and getattr(layer.norm1, "eps", 0) == getattr(layer.norm2, "eps", 1)
    )


def _activation(layer: Any) -> str | None:
    """Returns the activation's operator, if torch's fused and unfused paths agree on it. The fused
    path goes by the layer's flag, and the unfused one by its function."""
    function, flag = layer.activation, layer.activation_relu_or_gelu
    if flag == 1 and (function is functional.relu or type(function) is nn.ReLU):
        return "relu"
    is_exact = type(function) is nn.GELU and function.approximate == "none"
    return "gelu" if flag == 2 and (function is functional.gelu or is_exact) else None


def _is_torchs(method: Any) -> bool:
    """A patch of torch's class may have copied the name of its module, but not its globals."""
    return getattr(method, "__globals__", None) is vars(nn.modules.transformer)


class EncoderLayer(Whole):
    """Runs the layer on its children's replacements, which `accelerate` installs first."""

    operators = ("add", "relu", "gelu", "flash_attn_varlen_func")

    @classmethod
    def objection(cls, module: Any) -> str | None:
        for method in ("_sa_block", "_ff_block"):
            if method in vars(module) or not _is_torchs(getattr(type(module), method)):
                return f"it has a {method} of its own"
        if _activation(module) is None:
            return "its activation is neither ReLU nor the exact GELU"
        for name, kind in _CHILDREN.items():
            if type(vars(module._modules.get(name, module)).get("forward")) is not kind:
                return f"its {name} is not replaced"
        if any(
            type(module._modules.get(name)) not in (nn.Dropout, nn.Identity) for name in _DROPOUTS
        ):
            return "its dropout is not torch's"
        return None

    @classmethod
    def absorbed(cls, module: Any) -> dict[str, tuple[str, ...]]:
        return {"activation": (str(_activation(module)),)}

    def run(
        self,
        module: Any,
        src: Tensor,
        src_mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: bool = False,
    ) -> Tensor | None:
        if not (is_inference(module, src) and self._is_usual(module, src.dtype)):
            return None
        masks = src_mask, src_key_padding_mask
        if src.is_nested:
            is_masked = is_causal or any(mask is not None for mask in masks)
            return None if is_masked else _run_nested(module, src)
        attention = module.self_attn
        mask = multihead.read_masks(attention, src, src, *masks, is_causal)
        if mask is None or (_has_biases(mask) and may_fuse(module)):
            return None
        return _run(module, src, lambda x: multihead.attend(attention, x, x, x, mask)[0])

    def _is_usual(self, module: Any, dtype: torch.dtype) -> bool:
        """Whether nothing sees what the children take and give, so that it may be overwritten."""
        if has_global_hooks() or self.objection(module):
            return False
        children = module._modules
        for child in children.values():
            if child._forward_hooks or child._forward_pre_hooks:
                return False
        if any(children[name].training and getattr(children[name], "p", 0) for name in _DROPOUTS):
            return False
        return multihead.can_attend(children["self_attn"], dtype)


def _has_biases(mask: multihead.Mask) -> bool:
    """Whether the mask does more than hide keys. torch's two paths then disagree: the fused one
    hides every key that has a bias, and the unfused one adds the bias."""
    keys = mask.keys
    if not (isinstance(keys, Tensor) and keys.is_floating_point()):
        return False
    return not ((keys == 0) | (keys <= max(_HIDING, torch.finfo(keys.dtype).min))).all()


def _run(layer: Any, x: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor | None:
    children = layer._modules
    branches = (attend, children["norm1"]), (functools.partial(_mlp, layer), children["norm2"])
    try:
        for branch, norm in branches:
            out = branch(apply(norm, x) if layer.norm_first else x)
            ops.add(x, out, out)
            x = out if layer.norm_first else apply(norm, out)
    except REFUSALS:
        return None
    return x


def _mlp(layer: Any, x: Tensor) -> Tensor:
    hidden = apply(layer._modules["linear1"], x)
    (ops.relu if layer.activation_relu_or_gelu == 1 else ops.gelu)(hidden, out=hidden)
    return apply(layer._modules["linear2"], hidden)


def _run_nested(layer: Any, src: Tensor) -> Tensor | None:
    """`nn.TransformerEncoder` nests a batch that is padded on the right, and pads the result."""
    attention = layer.self_attn
    if not (may_fuse(layer) and src.dim() == 3 and src.is_contiguous() and src.numel()):
        return None
    sizes: Any = src._nested_tensor_size()
    lengths, widths = sizes.numpy().T
    if (widths != attention.embed_dim).any():
        return None
    starts = np.concatenate(([0], lengths.cumsum())).astype(np.int32)
    offsets: Any = src._nested_tensor_storage_offsets()
    tokens = src.values()[: src.numel()].view(-1, attention.embed_dim)
    out = _run(layer, tokens, lambda x: multihead.attend_ragged(attention, x, starts))
    if out is None:
        return None
    return torch._nested_view_from_buffer(
        out.view(-1), sizes, src._nested_tensor_strides(), offsets
    )
