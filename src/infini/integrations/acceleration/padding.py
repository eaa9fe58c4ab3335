"""Runs the layers of BERT and its kin on the real tokens of a padded batch, laid end to end."""

from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from infini.integrations.acceleration import attention, masks, originals
from infini.integrations.acceleration.replacement import (
    REFUSALS,
    Replacement,
    can_fuse,
    is_inference,
    is_unobserved,
)

_TOKENWISE = (nn.Linear, nn.LayerNorm, nn.Dropout, nn.GELU, nn.ReLU, nn.SiLU, nn.ModuleList)
_ASKING_FOR_MORE = ("cache", "past_key_values", "encoder_hidden_states", "is_causal")


class Encoder(Replacement):
    """For a stack of layers in which only attention looks at more than one token."""

    operators = ("flash_attn_varlen_func",)
    options = MappingProxyType({"skip_padding": True})

    @classmethod
    def objection(cls, module: Any) -> str | None:
        home = type(module).__module__
        for each in module.modules():
            kind, state = type(each), vars(each)
            is_known = kind in _TOKENWISE or kind.__module__ in (home, "transformers.activations")
            is_stock = kind is nn.ModuleList or not originals.objection(each)
            is_wrapped = "forward" in state and not isinstance(state["forward"], Replacement)
            if is_wrapped or not (is_known and is_stock):
                return f"its {kind.__name__} may depend on the padding"
            if state.get("is_causal") or state.get("is_decoder"):
                return "it is a decoder"
            if state.get("chunk_size_feed_forward"):
                return "it cuts its tokens into chunks"
            if attention.uses_interface(each) and not attention.is_chosen(each):
                return "its attention is not replaced"
        return None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module = self.module()
        forward, rest = type(module).forward, dict(keywords)
        given = (*arguments, rest.pop("hidden_states")) if "hidden_states" in rest else arguments
        mask = rest.pop("attention_mask", None)
        is_usual = len(given) == 1 and all(rest.get(name) is None for name in _ASKING_FOR_MORE)
        if not (is_usual and is_unobserved() and is_inference(module, *given, mask)):
            return forward(module, *arguments, **keywords)
        (x,) = given
        is_real = _real_tokens(x, mask)
        if is_real is None or not (can_fuse(x) and self._is_unseen(module)):
            return forward(module, *arguments, **keywords)

        lengths = is_real.sum(1)
        starts = np.concatenate(([0], lengths.cumsum())).astype(np.int32)
        places = torch.from_numpy(np.flatnonzero(is_real))
        tokens = x.flatten(0, 1).index_select(0, places)[None]
        ragged = masks.Ragged(starts, int(lengths.max()))
        try:
            output = forward(module, tokens, attention_mask=ragged, **rest)
        except REFUSALS:  # The layers keep no state, so they can run again.
            return forward(module, *arguments, **keywords)
        padded = x.new_zeros(x.shape)
        padded.flatten(0, 1).index_copy_(0, places, output.last_hidden_state[0])
        output.last_hidden_state = padded
        return output

    def _is_unseen(self, module: Any) -> bool:
        """Whether no hook would see the packed tokens, and no dropout would draw for them."""
        return not (
            any(
                each.training or each._forward_hooks or each._forward_pre_hooks
                for child in module.children()
                for each in child.modules()
            )
            or self.objection(module)
        )


def _real_tokens(x: Tensor, mask: Tensor) -> Any:
    """Returns `[batch, tokens]` of bool, if the mask hides some tokens from all and does no more.

    A pooler reads each sequence's first token, so that one may not be padding.
    """
    if x.ndim != 3 or not x.numel() or mask.dtype is not torch.bool:
        return None
    batch, length, _ = x.shape
    if mask.shape != (batch, 1, length, length):
        return None
    visible = mask.numpy()[:, 0]
    is_real = visible[:, 0]
    is_padded = is_real[:, 0].all() and not is_real.all()
    return is_real if is_padded and (visible == is_real[:, None]).all() else None
