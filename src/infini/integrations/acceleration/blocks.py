"""Replacements for the composite modules of Llama and similar models.

They serve prompts, accelerators and whatever else `decoding` cannot record. The time for a single
token is dominated by the Python between the kernels, so these modules call their children's
replacements directly. A child that has a hook, or is of another kind, is called as usual.
"""

import functools
import inspect
import sys
from typing import Any, ClassVar

from torch import Tensor, nn

from infini import ops
from infini.integrations.acceleration import attention, caches, devices, paging, rotation
from infini.integrations.acceleration.layers import Silu
from infini.integrations.acceleration.replacement import (
    REFUSALS,
    Replacement,
    Unary,
    apply,
    can_fuse,
    is_plain,
    is_unobserved,
    stand_in,
    unhooked,
)

UNKNOWN_SIGNATURE = "its signature in this version of transformers is not known"


class GatedMlp(Unary):
    operators = ("swiglu", "mul")

    @classmethod
    def on_accelerator(cls, module: Any) -> tuple[str, ...]:
        activation = module._modules.get("act_fn")
        return ("swiglu",) if activation is not None and type(unhooked(activation)) is Silu else ()

    @classmethod
    def absorbed(cls, module: Any) -> dict[str, tuple[str, ...]]:
        return {"act_fn": ("swiglu",)} if cls.on_accelerator(module) else {}

    def serve(self, module: Any, x: Tensor) -> Tensor | None:
        return self.compute(module, x) if can_fuse(x) else None

    def compute(self, module: Any, x: Tensor) -> Tensor | None:
        children = module._modules
        activation = children.get("act_fn")
        if activation is None:
            return None
        gate = apply(children["gate_proj"], x)
        is_silu = type(unhooked(activation)) is Silu
        if not is_silu:
            gate = apply(activation, gate)
        up = apply(children["up_proj"], x)
        gated = None
        if type(gate) is type(up) is Tensor and gate.dtype is up.dtype:
            try:
                gated = ops.swiglu(up, gate) if is_silu else ops.mul(gate, up)
            except REFUSALS:
                gated = None
        if gated is None:
            gated = (activation(gate) if is_silu else gate) * up
        return apply(children["down_proj"], gated)


def cache_keyword(module: nn.Module) -> str:
    """Returns the name of the cache's parameter in the module's `forward`, or "" for a version of
    transformers that uses the cache in a way that we do not know."""
    parameters = inspect.signature(type(module).forward).parameters
    if "cache" in parameters:
        return "cache"
    # Older versions pass the cache its positions as well.
    is_known = "past_key_values" in parameters and "cache_position" not in parameters
    return "past_key_values" if is_known else ""


class Block(Replacement):
    """Replaces a module that takes hidden states, and the mask, angles and cache by keyword."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.cache_keyword = cache_keyword(module)

    @classmethod
    def objection(cls, module: Any) -> str | None:
        return None if cache_keyword(module) else UNKNOWN_SIGNATURE

    def is_usual(self, keywords: dict[str, Any]) -> bool:
        return (
            "attention_mask" in keywords
            and type(keywords.get("position_embeddings")) is tuple
            and ("past_key_values" not in keywords or self.cache_keyword == "past_key_values")
        )

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module = self.module()
        if is_unobserved() and self.is_usual(keywords) and self.can_bypass(module):
            rest = dict(keywords)
            given = (
                (*arguments, rest.pop("hidden_states")) if "hidden_states" in rest else arguments
            )
            if len(given) == 1 and is_plain(given[0]) and can_fuse(given[0]):
                result = self.run(module, given[0], rest)
                if result is not None:
                    return result
        return type(module).forward(module, *arguments, **keywords)

    def run(self, module: Any, x: Tensor, keywords: dict[str, Any]) -> Any:
        """Returns the output, or `None` to have the original code run instead. So it may return
        `None` only before it has run a hook or changed the cache."""
        raise NotImplementedError


class Attention(Block):
    operators: ClassVar[tuple[str, ...]] = ("rotary_embedding", *attention.OPERATORS)
    norms_heads: ClassVar = False
    caps_scores: ClassVar = False
    is_gated: ClassVar = False
    """Whether it gates its output, and may rotate only a part of each head, as Qwen3.5's does."""

    @classmethod
    def on_accelerator(cls, module: Any) -> tuple[str, ...]:
        is_capped = cls.caps_scores and module.attn_logit_softcapping is not None
        return "rotary_embedding", *(() if is_capped else attention.ON_ACCELERATOR)

    def run(self, module: Any, x: Tensor, keywords: dict[str, Any]) -> Any:
        out = self.attend(module, x, keywords, may_drop_weights=False)
        return None if out is None else (out, None)

    def attend(
        self, module: Any, x: Tensor, keywords: dict[str, Any], may_drop_weights: bool
    ) -> Tensor | None:
        config = module.config
        if type(config) is not attention.ConfigView or type(x) is not Tensor or x.ndim != 3:
            return None
        kind = config.viewed._attn_implementation
        is_paged = type(keywords.get(self.cache_keyword)) is paging.Step
        if not (is_paged or kind == "sdpa" or (kind == "eager" and may_drop_weights)):
            return None
        rotated = self._rotated(module, x, keywords["position_embeddings"])
        if rotated is None:
            return None

        children, size = module._modules, module.head_dim
        batch, length, _ = x.shape
        q, k, gate = rotated
        v = apply(children["v_proj"], x)
        if length == 1:
            shape = (batch, -1, 1, size)
            q, k, v = q.view(shape), k.view(shape), v.view(shape)
        else:
            q, k, v = (each.view(batch, length, -1, size).transpose(1, 2) for each in (q, k, v))

        options = dict(keywords)
        del options["position_embeddings"]
        mask, cache = options.pop("attention_mask"), options.pop(self.cache_keyword, None)
        if cache is not None and (grown := caches.append(cache, module.layer_idx, k, v)):
            k, v = grown
        elif cache is not None and self.cache_keyword == "cache":
            k, v = cache.update(k, v, module.layer_idx, kwargs=options)
        elif cache is not None:
            k, v = cache.update(k, v, module.layer_idx)
        options["dropout"] = module.attention_dropout if module.training else 0.0
        options["scaling"] = module.scaling
        if self.caps_scores:
            options["softcap"] = module.attn_logit_softcapping
        if is_paged:
            out = options.pop(paging.DEFERRED)(module, q, k, v, options)
        elif kind == "sdpa":
            out = attention.like_sdpa(module, q, k, v, mask, options)
        else:
            out = attention.like_eager(module, q, k, v, mask, options)
        if out is None:
            out, _ = _original_attention(module, kind)(module, q, k, v, mask, **options)
        if gate is not None:
            out = _gated(out, gate)
        return apply(children["o_proj"], out.reshape(batch, length, -1))

    def _rotated(
        self, module: Any, x: Tensor, angles: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor | None] | None:
        """Returns the rotated queries and keys, and any gates. They are rotated in place, so this
        returns `None` if a hook or a wrapper could have kept them."""
        children, size = module._modules, module.head_dim
        for name in ("q_proj", "k_proj", "q_norm", "k_norm")[: 4 if self.norms_heads else 2]:
            forward = unhooked(children[name])
            if type(forward) is functools.partial:
                forward = devices.beneath_device_map(children[name])
            if not isinstance(forward, Unary):
                return None
        found = rotation.angles_of(module, angles, x, may_be_partial=self.is_gated)
        if found is None:
            return None
        positions, table = found
        batch, length, _ = x.shape
        q, k = apply(children["q_proj"], x), apply(children["k_proj"], x)
        gate = None
        if self.is_gated:
            q, gate = q.view(batch, length, -1, 2 * size).chunk(2, -1)
        if self.norms_heads:
            q = apply(children["q_norm"], q.view(batch, length, -1, size))
            k = apply(children["k_norm"], k.view(batch, length, -1, size))
        if not (type(q) is type(k) is Tensor and q.dtype is table.dtype):
            return None
        try:
            ops.rotary_embedding(positions, q, k, table, size, True)
        except REFUSALS:
            return None
        return q, k, gate


def _gated(x: Tensor, gate: Tensor) -> Tensor:
    if type(x) is type(gate) is Tensor and x.dtype is gate.dtype:
        try:
            shares = ops.sigmoid(gate)
            ops.mul(x, shares, shares)
            return shares  # type: ignore[no-any-return]
        except REFUSALS:
            pass
    return x * gate.sigmoid()


def _original_attention(module: Any, kind: str) -> Any:
    if kind == "sdpa":
        return attention.original_sdpa
    return sys.modules[type(module).__module__].eager_attention_forward


class NormedAttention(Attention):
    norms_heads = True


class CappedAttention(Attention):
    caps_scores = True


class DecoderLayer(Block):
    """Runs the layer's own `forward`, but calls its children's replacements directly.

    The layer discards the attention weights, which our kernels do not compute. So only here can
    they serve `eager` attention, which would return them.
    """

    def run(self, module: Any, x: Tensor, keywords: dict[str, Any]) -> Any:
        shortcuts = {}
        for name, child in module._modules.items():
            forward = getattr(child, "__dict__", {}).get("forward")
            if isinstance(forward, Unary):
                shortcuts[name] = functools.partial(apply, child)
            elif isinstance(forward, Attention):
                shortcuts[name] = functools.partial(_attend, child)
        # The decorators of `forward` serve only checkpointing and an older name of the cache.
        return self.original.undecorated(stand_in(module, shortcuts), x, **keywords)


SandwichLayer = DecoderLayer
"""Older pickles name this class."""


def _attend(module: Any, /, hidden_states: Tensor, **keywords: Any) -> Any:
    forward = unhooked(module)
    if isinstance(forward, Attention) and forward.is_usual(keywords):
        out = forward.attend(module, hidden_states, keywords, may_drop_weights=True)
        if out is not None:
            return out, None
    return module(hidden_states=hidden_states, **keywords)
