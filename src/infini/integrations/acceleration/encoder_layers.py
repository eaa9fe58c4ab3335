"""Reads the layers of transformers' encoders, which differ in little but their names."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from infini.integrations.acceleration import layers, products
from infini.integrations.acceleration.inspection import Inspection, State, Unusual

Projection = tuple[Any, Any]
"""A weight, which may be packed, and its bias or `None`."""
_ACTIVATIONS = (layers.Gelu, layers.TanhGelu, layers.NewGelu, layers.Silu)
_RELU = "torch.nn.modules.activation.ReLU"
_DROPOUT = "torch.nn.modules.dropout.Dropout"
_EMBEDDING = "torch.nn.modules.sparse.Embedding"
_FLAGS = ("chunk_size_feed_forward", "is_decoder", "is_cross_attention")
"""A module that has one of these set does more than an encoder's layer does."""


class Norm(NamedTuple):
    weight: Any
    bias: Any
    eps: float
    is_centred: bool


class Attention(NamedTuple):
    query: Projection
    key: Projection
    value: Projection
    out: Projection
    head_size: int
    scale: float


class Mlp(NamedTuple):
    """`down(activation(up(x)) * factor(x))`"""

    up: Projection
    activation: str
    down: Projection
    factor: Projection | None = None


class Layer(NamedTuple):
    attention: Attention
    attention_norm: Norm
    mlp: Mlp
    mlp_norm: Norm


class Reader(Inspection[Layer]):
    """The layers of one model in eval mode."""

    def __init__(
        self,
        model: nn.Module,
        modules: list[nn.Module],
        dtype: torch.dtype,
        assumes_eval: bool = False,
    ) -> None:
        self._flags = _FLAGS if assumes_eval else (*_FLAGS, "training")
        self.family = family_of(model)
        self._prefix = f"{type(model).__module__}.{self.family.prefix}"
        super().__init__(modules, dtype)

    def read_layers(self, modules: list[nn.Module]) -> list[Layer]:
        is_clamped = self.family.clamps_float16 and self.dtype is torch.float16
        if is_clamped or not products.is_available(products.FUSED):
            raise Unusual
        found = [self.family.read(self, module) for module in modules]
        if self.family.has_position_bias:
            first = vars(bias_maker(modules))
            self.parameter(self.child(first, "relative_attention_bias", _EMBEDDING), "weight")
            if not self.read(first, "has_relative_attention_bias"):
                raise Unusual
        return found

    def layer(self, module: Any, name: str) -> State:
        """Returns the state of a module whose class is named the family's prefix plus `name`."""
        state = self.open(module, self._prefix + name)
        parts = [state]
        if "dropout" in state["_modules"]:
            parts.append(self.child(state, "dropout", _DROPOUT))
        if any(self.read(part, flag) for part in parts for flag in self._flags if flag in part):
            raise Unusual
        return state

    def part(self, parent: State, key: str, name: str) -> State:
        return self.layer(self.read(parent["_modules"], key), name)

    def attention(
        self, mixer: State, head_size: str, *names: str, owner: State | None = None
    ) -> Attention:
        """`names` are the four linear layers. The last is a child of `owner`, if that is given."""
        chosen = self.read(vars(self.config_of(mixer)), "_attn_implementation_internal")
        size, scale, is_causal = (self.read(mixer, x) for x in (head_size, "scaling", "is_causal"))
        if chosen != "sdpa" or is_causal is not False or not size or scale is None:
            raise Unusual
        query, key, value = (self.linear(mixer, name) for name in names[:3])
        return Attention(query, key, value, self.linear(owner or mixer, names[3]), size, scale)

    def activation(self, parent: State, name: str) -> str:
        state = self.child(parent, name, *_ACTIVATIONS, _RELU)
        for setting in ("act", "approximate", "inplace"):
            self.read(state, setting)
        forward = state.get("forward")
        found = forward.name(forward.module()) if forward else "relu"
        if found is None:
            raise Unusual
        return found

    def layer_norm(self, parent: State, name: str) -> Norm:
        state = self.child(parent, name, layers.LayerNorm)
        weight, bias = self.parameter(state, "weight"), self.parameter(state, "bias")
        if weight.shape != self.read(state, "normalized_shape"):
            raise Unusual
        return Norm(weight, bias, self.read(state, "eps"), is_centred=True)

    def rms_norm(self, parent: State) -> Norm:
        state = self.part(parent, "layer_norm", "LayerNorm")
        if not products.is_available("rms_norm"):
            raise Unusual
        weight, eps = self.parameter(state, "weight"), self.read(state, "variance_epsilon")
        return Norm(weight, None, eps, is_centred=False)


def _bert(see: Reader, module: Any) -> Layer:
    layer = see.layer(module, "Layer")
    block = see.part(layer, "attention", "Attention")
    heads, mixed = see.part(block, "self", "SelfAttention"), see.part(block, "output", "SelfOutput")
    up, down = see.part(layer, "intermediate", "Intermediate"), see.part(layer, "output", "Output")
    activation = see.activation(up, "intermediate_act_fn")
    return Layer(
        see.attention(heads, "attention_head_size", "query", "key", "value", "dense", owner=mixed),
        see.layer_norm(mixed, "LayerNorm"),
        Mlp(see.linear(up, "dense"), activation, see.linear(down, "dense")),
        see.layer_norm(down, "LayerNorm"),
    )


def _distilbert(see: Reader, module: Any) -> Layer:
    layer = see.layer(module, "TransformerBlock")
    heads, mlp = (
        see.part(layer, "attention", "DistilBertSelfAttention"),
        see.part(layer, "ffn", "FFN"),
    )
    return Layer(
        see.attention(heads, "attention_head_size", "q_lin", "k_lin", "v_lin", "out_lin"),
        see.layer_norm(layer, "sa_layer_norm"),
        Mlp(see.linear(mlp, "lin1"), see.activation(mlp, "activation"), see.linear(mlp, "lin2")),
        see.layer_norm(layer, "output_layer_norm"),
    )


def _two_layer_mlp(see: Reader, mlp: State) -> Mlp:
    return Mlp(see.linear(mlp, "fc1"), see.activation(mlp, "activation_fn"), see.linear(mlp, "fc2"))


def _vit(see: Reader, module: Any) -> Layer:
    layer = see.layer(module, "Layer")
    heads = see.part(layer, "attention", "Attention")
    return Layer(
        see.attention(heads, "head_dim", "q_proj", "k_proj", "v_proj", "o_proj"),
        see.layer_norm(layer, "layernorm_before"),
        _two_layer_mlp(see, see.part(layer, "mlp", "MLP")),
        see.layer_norm(layer, "layernorm_after"),
    )


def _whisper(see: Reader, module: Any) -> Layer:
    layer = see.layer(module, "EncoderLayer")
    heads = see.part(layer, "self_attn", "Attention")
    return Layer(
        see.attention(heads, "head_dim", "q_proj", "k_proj", "v_proj", "out_proj"),
        see.layer_norm(layer, "self_attn_layer_norm"),
        _two_layer_mlp(see, layer),
        see.layer_norm(layer, "final_layer_norm"),
    )


def _t5(see: Reader, module: Any) -> Layer:
    parts = see.read(see.layer(module, "Block")["_modules"], "layer")
    if type(parts) is not nn.ModuleList or see.read(parts._modules, "2") is not None:
        raise Unusual
    block = see.part(vars(parts), "0", "LayerSelfAttention")
    outer = see.part(vars(parts), "1", "LayerFF")
    heads = see.part(block, "SelfAttention", "Attention")
    is_gated = "wi_1" in getattr(outer["_modules"].get("DenseReluDense"), "_modules", ())
    inner = see.part(outer, "DenseReluDense", "DenseGatedActDense" if is_gated else "DenseActDense")
    mlp = Mlp(
        see.linear(inner, "wi_0" if is_gated else "wi"),
        see.activation(inner, "act"),
        see.linear(inner, "wo"),
        see.linear(inner, "wi_1") if is_gated else None,
    )
    attention = see.attention(heads, "key_value_proj_dim", "q", "k", "v", "o")
    return Layer(attention, see.rms_norm(block), mlp, see.rms_norm(outer))


def bias_maker(blocks: list[Any]) -> Any:
    """Returns the module of a T5 that computes the position bias for all its layers."""
    return blocks[0].layer[0].SelfAttention


class Family(NamedTuple):
    prefix: str
    """The prefix of the names of the family's classes."""
    holder: str
    """The class whose `forward` calls the layers in turn, and in eval mode nothing between them."""
    attribute: str
    """The attribute in which the `holder` class keeps the layers."""
    read: Callable[[Reader, Any], Layer]
    is_pre_norm: bool = False
    is_for_text: bool = True
    has_position_bias: bool = False
    """Whether the first layer makes a bias for the scores, and each layer hands it on."""
    clamps_float16: bool = False


_T5 = Family("T5", "Stack", "block", _t5, True, has_position_bias=True, clamps_float16=True)
_BY_PACKAGE = {
    "bert": Family("Bert", "Encoder", "layer", _bert),
    "camembert": Family("Camembert", "Encoder", "layer", _bert),
    "distilbert": Family("", "Transformer", "layer", _distilbert),
    "electra": Family("Electra", "Encoder", "layer", _bert),
    "mt5": _T5._replace(prefix="MT5"),
    "roberta": Family("Roberta", "Encoder", "layer", _bert),
    "t5": _T5,
    "vit": Family("ViT", "Model", "layers", _vit, True, is_for_text=False),
    "whisper": Family("Whisper", "Encoder", "layers", _whisper, True, False, clamps_float16=True),
    "xlm_roberta": Family("XLMRoberta", "Encoder", "layer", _bert),
}
FAMILIES = {f"transformers.models.{x}.modeling_{x}": family for x, family in _BY_PACKAGE.items()}
"""Maps the name of each Python module in transformers to the family whose classes it defines."""


def family_of(holder: nn.Module) -> Family:
    return FAMILIES[type(holder).__module__]
