"""Quantises a model of floats once vLLM has loaded it, and frees each layer's floats in turn."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from infini.formats.mixtures import MIXTURES, format_for
from infini.integrations.vllm import linear
from infini.integrations.vllm.quantization import matrices, methods
from infini.loaders.checkpoint import Quantized

_ROLES = {"qkv_proj": "v", "o_proj": "o", "down_proj": "down", "lm_head": "head"}
"""A model's own fused projection, as Phi-3 has, need not become a `QKVParallelLinear`."""
_ROUTERS = re.compile(r"\b(gate|shared_expert_gate|router(\.\w+)?)$")


def method_for(config: Any, layer: Any, prefix: str) -> Any:
    """Many models give their embeddings no configuration, so `pack_embeddings` sees to those."""
    if isinstance(layer, RoutedExperts):
        return _QuantizingExperts(layer.moe_config, _Rounding(config, prefix))
    if not isinstance(layer, LinearBase):
        return None
    if _ROUTERS.search(prefix):
        return UnquantizedLinearMethod()
    name = prefix.rpartition(".")[2]
    roles = [_ROLES.get(name, name)]
    if isinstance(layer, QKVParallelLinear):
        is_stored_apart = len(config.packed_modules_mapping.get(name, ())) == 3
        roles = ["q", "k", "v"] if is_stored_apart else ["v"]
    return _QuantizingLinear(_Rounding(config, prefix), roles)


class _Rounding:
    def __init__(self, config: Any, prefix: str) -> None:
        self._config, self._prefix = config, prefix
        model, found = get_current_vllm_config().model_config, re.search(r"\b(\d+)\.", prefix)
        counts = model.get_total_num_hidden_layers(), model.get_num_experts()
        self._place = int(found[1]) if found else 0, *counts

    def __call__(self, weight: Tensor, role: str) -> Quantized:
        if self._config.name not in MIXTURES:
            return matrices.float8(self._prefix, weight, self._config.tile)
        format = format_for(self._config.name, role, weight.shape[1], *self._place)
        return matrices.rounded(self._prefix, weight, format)


class _QuantizingLinear(UnquantizedLinearMethod):
    def __init__(self, rounding: _Rounding, roles: Sequence[str]) -> None:
        super().__init__()
        self._round, self._roles = rounding, roles

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = layer.weight.detach()
        if weight.ndim != 2:
            super().process_weights_after_loading(layer)
            return
        sizes = layer.output_partition_sizes[: len(self._roles) - 1]
        shards = weight.split([*sizes, len(weight) - sum(sizes)])
        linear.install(layer, matrices.pack(list(map(self._round, shards, self._roles))))


class _QuantizingExperts(methods.Experts):
    def __init__(self, moe: Any, rounding: _Rounding) -> None:
        super().__init__(moe)
        self._round = rounding

    def process_weights_after_loading(self, layer: Any) -> None:
        first = [[self._round(weight, "up")] for weight in layer.w13_weight.detach()]
        second = [[self._round(weight, "down")] for weight in layer.w2_weight.detach()]
        self.install(layer, first, second)


def pack_embeddings(model: torch.nn.Module, model_config: Any) -> None:
    """Quantises the tables of tokens and the heads. Those that are tied share a packed weight."""
    if (mixture := model_config.quantization) not in MIXTURES:
        return
    is_tied = getattr(model_config.hf_text_config, "tie_word_embeddings", False)
    by_weight: dict[int, list[Any]] = {}
    layer: Any
    for layer in model.modules():
        # Some models keep their positions in such a layer too.
        is_table = isinstance(layer, VocabParallelEmbedding)
        if is_table and layer.num_embeddings >= model_config.get_vocab_size():
            by_weight.setdefault(layer.weight.data_ptr(), []).append(layer)
    for layers in by_weight.values():
        is_head = is_tied or any(isinstance(layer, ParallelLMHead) for layer in layers)
        weight = layers[0].weight.detach()
        format = format_for(mixture, "head" if is_head else "embedding", weight.shape[1])
        parts = matrices.pack([matrices.rounded(layers[0].prefix or "a table", weight, format)])
        for layer in layers:
            linear.install(layer, parts)
            layer.quant_method = methods.Embedding()
