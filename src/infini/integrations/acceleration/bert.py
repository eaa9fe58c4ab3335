"""Runs a layer of BERT and its kin with less Python between the kernels.

On one short text, that Python takes nearly as long as the kernels do.
"""

from typing import Any

from torch import Tensor, nn

from infini.integrations.acceleration import attention, blocks, originals
from infini.integrations.acceleration.replacement import (
    Replacement,
    apply,
    can_fuse,
    is_unobserved,
)

_FOR_DECODERS = ("encoder_attention_mask", "cache", "past_key_values")


class Layer(Replacement):
    """Serves the call that an encoder makes, with no cache and no cross-attention."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.kept = {}
        """The code of each attention class that this has gone around."""

    @classmethod
    def objection(cls, module: Any) -> str | None:
        return None if blocks.cache_keyword(module) else blocks.UNKNOWN_SIGNATURE

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module = self.module()
        if is_unobserved() and len(arguments) == 3 and self.can_bypass(module):
            result = self._run(module, arguments, dict(keywords))
            if result is not None:
                return result
        return type(module).forward(module, *arguments, **keywords)

    def _run(self, layer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        x, mask, *unusual = arguments
        unusual += [options.pop(name, None) for name in _FOR_DECODERS]
        if layer.chunk_size_feed_forward or any(each is not None for each in unusual):
            return None
        if not (type(x) is Tensor and x.is_cpu and x.ndim == 3 and can_fuse(x)):
            return None
        block = layer._modules.get("attention")
        if not self._is_stock(block, type(layer), "Attention") or block.is_cross_attention:
            return None
        heads = block._modules.get("self")
        if not self._is_stock(heads, type(layer), "SelfAttention"):
            return None
        if heads.training or not attention.is_chosen(heads):
            return None

        batch, length, _ = x.shape
        shape = batch, length, -1, heads.attention_head_size
        q, k, v = [
            apply(heads._modules[name], x).view(shape).transpose(1, 2)
            for name in ("query", "key", "value")
        ]
        out, _ = attention.attention_forward(heads, q, k, v, mask, scaling=heads.scaling, **options)
        x = block._modules["output"](out.reshape(batch, length, -1).contiguous(), x)
        return layer.feed_forward_chunk(x)

    def _is_stock(self, module: Any, layer: type, part: str) -> bool:
        """Whether a call of the module would run that part of the layer's family, and no more."""
        cls, name = type(module), layer.__name__.removesuffix("Layer") + part
        if cls.__module__ != layer.__module__ or cls.__name__ != name:
            return False
        if module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__:
            return False
        if (original := self.kept.get(cls)) is None:
            original = self.kept[cls] = originals.original_of(module)
        return bool(original.is_called_by(cls) and original.is_run_by(module))
