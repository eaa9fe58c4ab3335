"""Reads the decoder layers of a transformers model as the layers of our own forward pass."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from infini.integrations.acceleration import blocks, experts, lookalikes
from infini.integrations.acceleration.inspection import Inspection, State, Unusual
from infini.integrations.acceleration.layers import RmsNorm, Silu
from infini.models.config import Config, Rope, Routing
from infini.models.weights import Experts, Layer, Projection

_GIVEN_ANGLES = Rope(np.empty(0))
"""Stands for whichever rotation the model's own `rotary_emb` computes in each step."""
_ATTENTIONS = (
    *(blocks.Attention, blocks.NormedAttention),
    *(lookalikes.Attention, lookalikes.NormedAttention),
)


class _Mixture(NamedTuple):
    """The names in a block that sends each token to the experts with the largest softmax."""

    attribute: str
    block: str
    router: str
    has_flag: bool = False
    """Whether the router says if the chosen weights are scaled to sum to 1. Otherwise they are."""


_MIXTURES = {
    "GraniteMoe": _Mixture("block_sparse_moe", "MoE", "router"),
    "Mixtral": _Mixture("mlp", "SparseMoeBlock", "gate"),
    "Qwen3Moe": _Mixture("mlp", "SparseMoeBlock", "gate", has_flag=True),
}
_SCALING = ("Granite", "GraniteMoe")
"""The families whose layers multiply what they add to the residual."""


class Stack(Inspection[Layer]):
    config: Config

    def __init__(self, model: Any, layers: list[nn.Module], dtype: torch.dtype) -> None:
        self._viewed = model.config
        self._family = type(model).__name__.removesuffix("Model")
        self._prefix = f"{type(model).__module__}.{self._family}"
        self._settings: dict[str, Any] = {}
        self.numbers: list[int] = []
        """Each layer's place in the cache."""
        super().__init__(layers, dtype)

    def read_layers(self, modules: list[nn.Module]) -> list[Layer]:
        layers = list(map(self._layer, modules))
        self.config = self._config(layers)
        return layers

    def _agree(self, name: str, value: Any) -> Any:
        """Our forward pass has one value of each setting for all its layers."""
        if self._settings.setdefault(name, value) != value:
            raise Unusual
        return value

    def _projection(self, parent: State, **sizes: str) -> Projection:
        """Takes the names of linear layers, each with the name of its number of outputs."""
        found = tuple(self.linear(parent, name) for name in sizes)
        for size, (weight, _) in zip(sizes.values(), found, strict=True):
            self._agree(size, weight.shape[0])
        return found

    def _norm(self, parent: State, name: str) -> Any:
        state = self.child(parent, name, RmsNorm, self._prefix + "RMSNorm")
        self._agree("eps", self.read(state, "variance_epsilon"))
        return self.parameter(state, "weight")

    def _need_silu(self, parent: State) -> None:
        if self.read(self.child(parent, "act_fn", Silu), "inplace"):
            raise Unusual

    def _experts(self, layer: State, names: _Mixture) -> Experts:
        block = self.child(layer, names.attribute, self._prefix + names.block)
        router = self.child(block, names.router, self._prefix + "TopKRouter")
        held = self.child(block, "experts", experts.Experts)
        self._need_silu(held)
        for name in experts.SETTINGS:
            self.read(held, name)
        self.read(held["config"].__dict__, "_experts_implementation_internal")
        is_refused = experts.Experts.objection(block["_modules"]["experts"])
        if is_refused or self.read(block, "training") or self.dtype.itemsize > 4:
            raise Unusual
        weight = self.parameter(router, "weight")
        self._agree("experts", weight.shape[0])
        self._agree("chosen", self.read(router, "top_k"))
        self._agree("renormalises", not names.has_flag or bool(self.read(router, "norm_topk_prob")))
        return Experts(weight, *(self.parameter(held, name) for name in experts.WEIGHTS))

    def _layer(self, module: nn.Module) -> Layer:
        layer = self.open(module, self._prefix + "DecoderLayer")
        mixer = self.child(layer, "self_attn", *_ATTENTIONS)
        drops = self.read(mixer, "training") and self.read(mixer, "attention_dropout")
        if drops or self.config_of(mixer) is not self._viewed:
            raise Unusual
        for name in ("head_dim", "scaling"):
            self._agree(name, self.read(mixer, name))
        scale = self.read(layer, "residual_multiplier") if self._family in _SCALING else 1.0
        if type(scale) not in (int, float):
            raise Unusual
        self._agree("residual", scale)
        self.numbers.append(self.read(mixer, "layer_idx"))
        head_norms = ("q_norm", "k_norm") if mixer["forward"].norms_heads else ()
        gate_up: Projection = ()
        down: Projection = ()
        names, routed = _MIXTURES.get(self._family), None
        if names and hasattr(self.read(layer["_modules"], names.attribute), "experts"):
            routed = self._experts(layer, names)
        else:
            mlp = self.child(layer, "mlp", self._prefix + "MLP")
            self._need_silu(mlp)
            gate_up = self._projection(mlp, gate_proj="intermediate", up_proj="intermediate")
            down = self._projection(mlp, down_proj="hidden")
        return Layer(
            attention_norm=self._norm(layer, "input_layernorm"),
            qkv=self._projection(mixer, q_proj="queries", k_proj="keys", v_proj="keys"),
            head_norms=tuple(self._norm(mixer, name) for name in head_norms),
            attention_out=self._projection(mixer, o_proj="hidden"),
            mlp_norm=self._norm(layer, "post_attention_layernorm"),
            gate_up=gate_up,
            down=down,
            experts=routed,
            output_norms=(),
        )

    def _config(self, layers: list[Layer]) -> Config:
        """Describes the layers alone: transformers computes the embedding, mask and head."""
        settings, count = self._settings, len(layers)
        if not 0 < count == len(set(self.numbers)):
            raise Unusual
        size = settings["head_dim"]
        if settings["queries"] % size or settings["keys"] % size:
            raise Unusual
        # The residual is kept divided by this scale, which could overflow float16.
        scale = settings["residual"]
        if scale != 1 and not (self.dtype is not torch.float16 and 1e-3 <= scale <= 1e3):
            raise Unusual
        routing = Routing()
        if routed := [number for number, layer in enumerate(layers) if layer.experts]:
            sizes = settings["experts"], settings["chosen"]
            routing = Routing(*sizes, renormalises=settings["renormalises"], layers=routed)
        return Config(
            architecture="llama",
            vocabulary=0,
            hidden=settings["hidden"],
            intermediate=settings.get("intermediate", 0),
            heads=settings["queries"] // size,
            kv_heads=settings["keys"] // size,
            head_size=size,
            context=0,
            eps=settings["eps"],
            windows=[-1] * count,
            ropes=[_GIVEN_ANGLES] * count,
            routing=routing,
            biased=(),
            attention_scale=settings["scaling"],
            embedding_scale=1.0,
            residual_scale=scale,
            logit_divisor=1.0,
            logit_cap=None,
            ties_embeddings=False,
            end_tokens=frozenset(),
        )
