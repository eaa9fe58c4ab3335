"""Quantises a model of floats once vLLM has loaded it, and frees each layer's floats in turn."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from infini.formats.mixtures import MIXTURES, format_for
from infini.formats.packed import PackedWeight
from infini.integrations.vllm import linear
from infini.quantization import quantize

_ROLES = {"o_proj": "o", "down_proj": "down", "lm_head": "head"}
_ROUTERS = ("gate", "router", "shared_expert_gate")


def method_for(config: Any, layer: torch.nn.Module, prefix: str) -> Any:
    """Many models give their embeddings no configuration, so `pack_embeddings` sees to those."""
    if not isinstance(layer, LinearBase):
        return None
    name = prefix.rpartition(".")[2]
    if name in _ROUTERS:
        return UnquantizedLinearMethod()
    roles = [_ROLES.get(name, name)]
    if isinstance(layer, QKVParallelLinear):
        is_stored_fused = config.packed_modules_mapping.get(name) == [name]
        roles = ["v"] if is_stored_fused else ["q", "k", "v"]
    return _Linear(config.name, roles, prefix)


def _place(prefix: str) -> tuple[int, int, int]:
    """Returns the layer's number, and how many layers and experts the model has."""
    model, found = get_current_vllm_config().model_config, re.search(r"\b(\d+)\.", prefix)
    return (
        int(found[1]) if found else 0,
        model.get_total_num_hidden_layers(),
        model.get_num_experts(),
    )


def _rounded(weight: Tensor, format: str, name: str) -> PackedWeight:
    """Where no block fits the columns, the weight keeps its floats."""
    try:
        return quantize(weight, linear.FLOAT_FORMATS[weight.dtype] if format == "f16" else format)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


class _Linear(UnquantizedLinearMethod):
    def __init__(self, mixture: str, roles: Sequence[str], prefix: str) -> None:
        super().__init__()
        self._mixture, self._roles, self._place = mixture, roles, _place(prefix)

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = layer.weight.detach()
        if weight.ndim != 2:
            super().process_weights_after_loading(layer)
            return
        formats = [format_for(self._mixture, r, weight.shape[1], *self._place) for r in self._roles]
        sizes = layer.output_partition_sizes if len(formats) > 1 else [len(weight)]
        parts, start = [], 0
        for format, run in itertools.groupby(zip(formats, sizes, strict=True), lambda x: x[0]):
            stop = start + sum(size for _, size in run)
            parts.append(_rounded(weight[start:stop], format, layer.prefix))
            start = stop
        linear.install(layer, parts, weight.dtype)


class _Embedding(UnquantizedEmbeddingMethod):
    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        return linear.look_up(layer.packed[0], ids, layer.params_dtype)


def pack_embeddings(model: torch.nn.Module, model_config: Any) -> None:
    """Quantises the tables of tokens and the heads. Those that are tied share a packed weight."""
    if (mixture := model_config.quantization) not in MIXTURES:
        return
    is_tied = getattr(model_config.hf_text_config, "tie_word_embeddings", False)
    by_weight: dict[int, list[Any]] = {}
    for layer in model.modules():
        # Some models keep their positions in such a layer too.
        is_table = isinstance(layer, VocabParallelEmbedding)
        if is_table and layer.num_embeddings >= model_config.get_vocab_size():
            by_weight.setdefault(layer.weight.data_ptr(), []).append(layer)
    for layers in by_weight.values():
        is_head = is_tied or any(isinstance(layer, ParallelLMHead) for layer in layers)
        weight = layers[0].weight.detach()
        format = format_for(mixture, "head" if is_head else "embedding", weight.shape[1])
        parts = [_rounded(weight, format, layers[0].prefix or "the embedding")]
        for layer in layers:
            linear.install(layer, parts, weight.dtype)
            layer.quant_method = _Embedding()
