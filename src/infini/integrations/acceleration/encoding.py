"""Replaces the module that holds an encoder's layers, so that they all run in one go.

Reading a layer's weights empties the processor's caches, which makes any Python that follows
several times slower. On one short text it would take as long as the kernels do. So the module's own
`forward` is shown a single layer that does the work of them all.
"""

import contextlib
import functools
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from infini.integrations.acceleration import attention, encoder_calls, masks, products
from infini.integrations.acceleration.encoder_layers import Reader, bias_maker, family_of
from infini.integrations.acceleration.inspection import Unusual, asks_for_more
from infini.integrations.acceleration.layers import Activation
from infini.integrations.acceleration.quantized import QuantizedWeight
from infini.integrations.acceleration.replacement import (
    REFUSALS,
    Replacement,
    can_fuse,
    is_unobserved,
    likely_dtype,
    stand_in,
)

_CHANGING = frozenset(
    {"cache", "past_key_values", "encoder_hidden_states", "key_value_states", "head_mask"}
    | {"attention_mask", "is_causal", "position_bias", "softcap", "dropout", "scaling"}
    | {"hidden_states", "mask", "module", "query", "key", "value", "self"}
)
"""The keywords that change what a layer computes, or that collide with its own arguments. `sdpa` is
given the others, and ignores them."""


class Encoder(Replacement):
    operators: ClassVar[tuple[str, ...]] = attention.OPERATORS

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.release()

    def release(self) -> None:
        self.kept = None  # The last `Reader`. It holds no activations, so threads can share it.

    @classmethod
    def objection(cls, module: Any) -> str | None:
        config = vars(module).get("config")
        if getattr(config, "is_decoder", False) or vars(module).get("is_decoder"):
            return "it is a decoder, so its layers run one by one"
        if type(module._modules.get(family_of(module).attribute)) is not nn.ModuleList:
            return "its layers in this version of transformers are not known"
        return None

    @classmethod
    def why_idle(cls, module: Any) -> str | None:
        layers = list(module._modules[family_of(module).attribute])
        if layers and Reader(module, layers, likely_dtype(module), assumes_eval=True).layers:
            return None
        return "its layers have a part, a setting or a dtype that makes them run one by one"

    @classmethod
    def absorbed(cls, module: Any) -> dict[str, tuple[str, ...]]:
        name = family_of(module).attribute
        layers = module._modules[name]
        is_packed = any(type(each) is QuantizedWeight for each in layers.parameters())
        return {
            path: ("quantized_linear" if is_packed else products.FUSED,)
            for path, each in layers.named_modules(prefix=name)
            if type(each) is nn.ReLU or isinstance(vars(each).get("forward"), Activation)
        }

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module = self.module()
        if not is_unobserved():
            return type(module).forward(module, *arguments, **keywords)
        name = family_of(module).attribute
        layers = module._modules.get(name)
        # In training, Whisper draws for each layer whether to drop it.
        may_join = not (module.training or asks_for_more(module, keywords))
        if may_join and self.can_bypass(module) and type(layers) is nn.ModuleList and layers:
            joined = functools.partial(self._run_layers, module, list(layers))
            module = stand_in(module, {name: [joined]})
        else:
            self.release()
        return type(module).forward(module, *arguments, **keywords)

    def _run_layers(
        self, module: Any, layers: list[Any], x: Tensor, /, *others: Any, **keywords: Any
    ) -> Any:
        """`others` are the mask, and then what only a decoder or T5's later layers are given."""
        changes = (*others[1:], *map(keywords.get, _CHANGING))
        if others and all(each is None for each in changes):
            with contextlib.suppress(Unusual, *REFUSALS):
                return self._run_together(module, layers, x, others[0])
        else:
            self.release()
        for layer in layers:
            result = x = layer(x, *others, **keywords)
            if family_of(module).has_position_bias:
                x, others = result[0], (others[0], result[1], *others[2:])
        return result

    def _run_together(self, module: Any, modules: list[Any], x: Tensor, mask: Any) -> Any:
        """Runs all the layers at once, or raises `Unusual`. The layers can then still run one by
        one, since this changes nothing that they could not do again."""
        if not (type(x) is Tensor and x.is_cpu and x.ndim == 3 and x.numel() and can_fuse(x)):
            self.release()  # The model may have been moved.
            raise Unusual
        family, (batch, length, width) = family_of(module), x.shape
        if (reader := self.kept) is None or not reader.is_current(modules, x.dtype):
            self.release()  # This frees the old weights first.
            reader = self.kept = Reader(module, modules, x.dtype)
        layers = reader.layers
        if not layers or reader.is_captured() or not attention.is_stock_sdpa():
            raise Unusual
        if mask is not None and not masks.is_boolean(mask, (batch, 1, length, length)):
            raise Unusual
        bias = None
        if family.has_position_bias:
            bias = bias_maker(modules).compute_bias(length, length).contiguous()
        tokens, is_real = x.reshape(-1, width), self._real_tokens(mask, bias is not None)
        if is_real is None:
            attend = encoder_calls.over_a_batch(batch, _keys(mask, bias is not None), bias)
            out = encoder_calls.run(layers, tokens, attend, family.is_pre_norm)
        else:
            places = torch.from_numpy(np.flatnonzero(is_real))
            attend = encoder_calls.end_to_end(is_real.sum(1).tolist(), bias)
            out = encoder_calls.run(layers, tokens[places], attend, family.is_pre_norm)
            out = out.new_zeros(tokens.shape).index_copy_(0, places, out)
        return (out.view(x.shape), bias, None) if family.has_position_bias else out.view(x.shape)

    def _real_tokens(self, mask: Tensor | None, needs_runs: bool) -> Any:
        """Returns which tokens are computed, as `[batch, tokens]` of bool, or `None` for all."""
        return None


class SkippingEncoder(Encoder):
    """Runs the layers on the real tokens of a padded batch, laid end to end."""

    operators = (*Encoder.operators, "flash_attn_varlen_func")
    options = MappingProxyType({"skip_padding": True})

    def _real_tokens(self, mask: Tensor | None, needs_runs: bool) -> Any:
        """Returns which tokens are not padding, or `None` if padding cannot be skipped. The mask
        has to hide some tokens from all queries, and do no more. A pooler reads each sequence's
        first token, so that token may not be padding."""
        if mask is None:
            return None
        visible = mask.numpy()[:, 0]
        is_real = visible[:, 0]
        if is_real.all() or not is_real[:, 0].all() or (visible != is_real[:, None]).any():
            return None
        has_gaps = (is_real[:, 1:] > is_real[:, :-1]).any()
        return None if needs_runs and has_gaps else is_real


def _keys(mask: Tensor | None, needs_runs: bool) -> masks.Band | Tensor | None:
    """Returns the mask in the form that is quickest to apply."""
    if mask is None:
        return None
    band = masks.recognise(mask)
    if needs_runs and (band is None or band.is_causal or (band.begin >= band.end).any()):
        raise Unusual
    return band or mask
