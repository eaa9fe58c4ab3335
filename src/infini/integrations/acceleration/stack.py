"""Reads the decoder layers of a transformers model as the layers of our own forward pass."""

import itertools
import operator
from typing import Any

import numpy as np
import torch
from torch import nn

from infini.integrations.acceleration import attention, blocks
from infini.integrations.acceleration.layers import PLAIN, Linear, RmsNorm, Silu
from infini.integrations.acceleration.quantized import QuantizedWeight, packed_form
from infini.integrations.acceleration.replacement import Replacement, can_skip_call
from infini.models.config import Config, Rope, Routing
from infini.models.weights import Layer, Projection

_GIVEN_ANGLES = Rope(np.empty(0))
"""Stands for whichever rotation the model's own `rotary_emb` computes in each step."""


class Unusual(Exception):
    """The layers have to run one by one."""


class Stack:
    """A model's decoder layers as they are now. It holds their weights themselves, and no copies.

    It also notes each attribute that it reads, so that `is_current` can see any later change.
    """

    def __init__(self, model: Any, layers: list[nn.Module], dtype: torch.dtype) -> None:
        self._modules, self.dtype, self._viewed = layers, dtype, model.config
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self._hooks: list[dict[int, Any]] = []
        self._collectors: set[Any] = set()
        self._objects: list[object] = []
        self._classes: dict[object, tuple[Replacement, nn.Module]] = {}
        self._settings: dict[str, Any] = {}
        self.numbers: list[int] = []
        """Each layer's place in the cache."""
        self.is_usual = True
        try:
            self.layers = [self._layer(layer) for layer in layers]
            self.config = self._config()
        except Unusual:  # What has been read so far tells when to look again.
            self.is_usual = False
        self._found = self._survey()

    def is_current(self, layers: list[nn.Module], dtype: torch.dtype) -> bool:
        """Whether to read the layers again would find the same. It runs for each token."""
        found = map(dict.get, self._tables, self._names)
        return (
            layers == self._modules
            and dtype is self.dtype
            and all(map(operator.is_, found, self._values))
            and self._survey() == self._found
        )

    def _survey(self) -> tuple[object, ...]:
        """Returns what can change while each attribute stays the same object."""
        are_stock = list(itertools.starmap(can_skip_call, self._classes.values()))
        hook_ids = list(map(tuple, filter(None, self._hooks)))
        return hook_ids, list(map(type, self._objects)), are_stock

    def is_captured(self) -> bool:
        """Whether transformers' hooks on the layers would collect outputs in the running call."""
        return any(collector.get() for collector in self._collectors)

    def _allow_hooks(self, hooks: dict[int, Any]) -> None:
        """One call with `output_hidden_states` leaves transformers' hooks on the layers for good.
        They do nothing in other calls, so they alone are allowed."""
        self._hooks.append(hooks)
        for hook in list(hooks.values()):
            names = getattr(hook, "__globals__", {})
            is_capturing = names.get("__name__") == "transformers.utils.output_capturing"
            if not (is_capturing and "_active_collector" in names):
                raise Unusual
            self._collectors.add(names["_active_collector"])

    def _read(self, table: dict[str, Any], name: str) -> Any:
        self._tables.append(table)
        self._names.append(name)
        self._values.append(value := table.get(name))
        return value

    def _agree(self, name: str, value: Any) -> Any:
        """Our forward pass has one value of each setting for all its layers."""
        if self._settings.setdefault(name, value) != value:
            raise Unusual
        return value

    def _open(self, module: Any, *kinds: type[Replacement]) -> dict[str, Any]:
        """Returns the attributes of a module whose call would run one of `kinds` and no more."""
        state = getattr(module, "__dict__", {})
        forward = self._read(state, "forward")
        if type(forward) not in kinds or forward.module() is not module:
            raise Unusual
        self._allow_hooks(self._read(state, "_forward_hooks"))
        self._allow_hooks(self._read(state, "_forward_pre_hooks"))
        self._objects.append(module)
        self._classes[forward.original] = forward, module
        if self._read(state, "_compiled_call_impl") or not can_skip_call(forward, module):
            raise Unusual
        return state

    def _child(
        self, parent: dict[str, Any], name: str, *kinds: type[Replacement]
    ) -> dict[str, Any]:
        return self._open(self._read(parent["_modules"], name), *kinds)

    def _parameter(self, state: dict[str, Any], name: str) -> Any:
        """Returns a weight or bias. A pruned or parametrised one is missing, and so unusual."""
        found = self._read(state["_parameters"], name)
        if name not in state["_parameters"]:
            raise Unusual
        self._objects.append(found)
        if found is None and name == "bias":
            return None
        is_packed = type(found) is QuantizedWeight and not found.form[3]
        if not (is_packed or type(found) in PLAIN) or found.dtype is not self.dtype:
            raise Unusual
        return packed_form(found) if is_packed else found

    def _projection(self, parent: dict[str, Any], **sizes: str) -> Projection:
        """Takes the names of linear layers, each with the name of its number of outputs."""
        found = []
        for name, size in sizes.items():
            state = self._child(parent, name, Linear)
            weight = self._parameter(state, "weight")
            if len(weight.shape) != 2:
                raise Unusual
            self._agree(size, weight.shape[0])
            found.append((weight, self._parameter(state, "bias")))
        return tuple(found)

    def _norm(self, parent: dict[str, Any], name: str) -> Any:
        state = self._child(parent, name, RmsNorm)
        self._agree("eps", self._read(state, "variance_epsilon"))
        return self._parameter(state, "weight")

    def _layer(self, module: nn.Module) -> Layer:
        layer = self._open(module, blocks.DecoderLayer)
        mixer = self._child(layer, "self_attn", blocks.Attention, blocks.NormedAttention)
        mlp = self._child(layer, "mlp", blocks.GatedMlp)
        config = self._read(mixer, "config")
        if type(config) is not attention.ConfigView or config.viewed is not self._viewed:
            raise Unusual
        drops = self._read(mixer, "training") and self._read(mixer, "attention_dropout")
        if drops or self._read(self._child(mlp, "act_fn", Silu), "inplace"):
            raise Unusual
        for name in ("head_dim", "scaling"):
            self._agree(name, self._read(mixer, name))
        self.numbers.append(self._read(mixer, "layer_idx"))
        head_norms = ("q_norm", "k_norm") if mixer["forward"].norms_heads else ()
        return Layer(
            attention_norm=self._norm(layer, "input_layernorm"),
            qkv=self._projection(mixer, q_proj="queries", k_proj="keys", v_proj="keys"),
            head_norms=tuple(self._norm(mixer, name) for name in head_norms),
            attention_out=self._projection(mixer, o_proj="hidden"),
            mlp_norm=self._norm(layer, "post_attention_layernorm"),
            gate_up=self._projection(mlp, gate_proj="intermediate", up_proj="intermediate"),
            down=self._projection(mlp, down_proj="hidden"),
            experts=None,
            output_norms=(),
        )

    def _config(self) -> Config:
        """Describes the layers alone: transformers computes the embedding, mask and head."""
        settings, count = self._settings, len(self.layers)
        if not 0 < count == len(set(self.numbers)):
            raise Unusual
        size = settings["head_dim"]
        if settings["queries"] % size or settings["keys"] % size:
            raise Unusual
        return Config(
            architecture="llama",
            vocabulary=0,
            hidden=settings["hidden"],
            intermediate=settings["intermediate"],
            heads=settings["queries"] // size,
            kv_heads=settings["keys"] // size,
            head_size=size,
            context=0,
            eps=settings["eps"],
            windows=[-1] * count,
            ropes=[_GIVEN_ANGLES] * count,
            routing=Routing(),
            biased=(),
            attention_scale=settings["scaling"],
            embedding_scale=1.0,
            residual_scale=1.0,
            logit_divisor=1.0,
            logit_cap=None,
            ties_embeddings=False,
            end_tokens=frozenset(),
        )
