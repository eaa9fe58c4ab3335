"""Reads a model's configuration from the keys and the list of tensors of a GGUF file."""

import numpy as np

from infini.loaders import ropes
from infini.loaders.checkpoint import Name
from infini.loaders.fields import MAX_EXPERTS, MAX_HEAD_SIZE, MAX_LAYERS, Fields
from infini.loaders.gguf import GgufFile
from infini.loaders.gguf_checkpoint import find_tensor, read_factors
from infini.loaders.gguf_tokenizer import end_tokens
from infini.loaders.recurrence import read_gguf_recurrence
from infini.models.architectures import ARCHITECTURES
from infini.models.config import NO_ROPE, Config, Frequencies, Recurrence, Rope, Routing

_SHARED = "expert_shared_feed_forward_length"
_FIXED = {
    "pooling_type": 0,
    "attention.causal": True,
    "rope.scaling.yarn_ext_factor": 1,
}
_WITHOUT_EFFECT = ("vocab_size", "tensor_data_layout", "attention.layer_norm_epsilon")
_GEMMA_27B_LAYERS = 62


class _Keys:
    """Spells the keys of the file's architecture, and remembers which were asked for."""

    def __init__(self, prefix: str) -> None:
        self.prefix, self.known = f"{prefix}.", {f"{prefix}.{name}" for name in _WITHOUT_EFFECT}

    def __call__(self, name: str) -> str:
        self.known.add(self.prefix + name)
        return self.prefix + name


def read_gguf_config(file: GgufFile) -> Config:
    # No array that we read has more than a value for each layer.
    values = {
        key: value[: MAX_LAYERS + 1].tolist() if isinstance(value, np.ndarray) else value
        for key, value in file.metadata.items()
    }
    fields = Fields(file, "metadata", values)
    names = tuple(dict.fromkeys(each.gguf for each in ARCHITECTURES.values()))
    stated = fields.choice("general.architecture", names)
    # These weights are stored after a transform that the activations would need too.
    fields.unset("prism.hadamard.version")
    key = _Keys(stated)
    for name, value in _FIXED.items():
        fields.fixed(key(name), value)

    # One name may stand for an architecture with experts and for one without.
    fitting = [name for name, each in ARCHITECTURES.items() if each.gguf == stated]
    architecture = fitting[-1 if fields.get(key("expert_count")) else 0]
    if stated in ("granite", "granitemoe") and fields.get(key(_SHARED)):
        architecture = "granitemoehybrid"  # The converter renames one that has only attention.
    config = _read(file, fields, key, architecture)
    for name in file.metadata:
        is_unknown = name.startswith(key.prefix) and name not in key.known
        fields.require(not is_unknown, name, "to be absent")
    return config


def _read(file: GgufFile, fields: Fields, key: _Keys, architecture: str) -> Config:
    traits = ARCHITECTURES[architecture]

    def scale(option: str, name: str, default: float) -> float:
        """llama.cpp takes a 0 for an absent key."""
        is_stated = option in traits.options and fields.get(key(name))
        return fields.real(key(name)) if is_stated else default

    layers = fields.size(key("block_count"), most=MAX_LAYERS)
    hidden, heads = fields.size(key("embedding_length")), fields.size(key("attention.head_count"))
    counts = fields.for_each(key("attention.head_count_kv"), layers, heads)
    if traits.recurrence == "delta_rule":
        layers -= fields.size(key("nextn_predict_layers"), 0, least=0, most=layers - 1)
        key("rope.dimension_sections")  # A text's positions are the same in all sections.
    recurrence = read_gguf_recurrence(fields, key, traits, counts[:layers])
    distinct = {counts[n] for n in range(layers) if n not in recurrence.layers} or {1}
    kv_heads = max(distinct)
    is_valid = len(distinct) == 1 and kv_heads > 0 and heads % kv_heads == 0
    rule = f"to divide the {heads} heads, and to be the same wherever a layer attends"
    fields.require(is_valid, key("attention.head_count_kv"), rule)
    head_size = fields.size(key("attention.key_length"), hidden // heads, most=MAX_HEAD_SIZE)
    fields.require(head_size % 2 == 0, key("attention.key_length"), "to be even")
    fields.fixed(key("attention.value_length"), head_size)
    channels = fields.size(key("rope.dimension_count"), head_size, most=head_size)
    fields.require(channels % 2 == 0, key("rope.dimension_count"), "to be even")
    if "partial_rotary_factor" not in traits.options:
        fields.fixed(key("rope.dimension_count"), head_size)
    # In a Granite, false turns the rope off.
    is_finetuned = fields.get(key("rope.scaling.finetuned"), True)
    rope, context = _rope(file, fields, key, channels)
    if "position_embedding_type" in traits.options:
        if not fields.flag(key("rope.scaling.finetuned"), True):
            rope, context = NO_ROPE, fields.size(key("context_length"))
    elif "attention_multiplier" in traits.options:
        fields.require(is_finetuned is True, key("rope.scaling.finetuned"), "true")
    local_rope, period = rope, layers + 1
    window = fields.size(key("attention.sliding_window"), 0, least=0)
    if "sliding_window_pattern" in traits.options:
        period = fields.size(key("attention.sliding_window_pattern"), 6)
        local_rope = Rope(ropes.unscaled(fields.real(key("rope.freq_base_swa"), 10000), channels))
    elif window and ("sliding_window" not in traits.options or "layer_types" in traits.options):
        # The file would not say which layers slide.
        spans = window >= fields.size(key("context_length"))
        fields.require(spans, key("attention.sliding_window"), "to span the context")
        context, window = min(context, window), 0
    slides = [bool(window and (layer + 1) % period) for layer in range(layers)]

    # The converter drops Gemma's `query_pre_attn_scalar`, so llama.cpp goes by the model's depth.
    is_largest_gemma = "query_pre_attn_scalar" in traits.options and layers == _GEMMA_27B_LAYERS
    usual_scale = (hidden / heads if is_largest_gemma else head_size) ** -0.5
    if not traits.shared_expert:
        fields.fixed(key(_SHARED), 0)
    shared = fields.size(key(_SHARED), 0, least=0)
    mlp = fields.size(key("feed_forward_length"), shared or None)
    return Config(
        architecture=architecture,
        vocabulary=_vocabulary(file),
        hidden=hidden,
        intermediate=shared or mlp,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=context,
        eps=fields.real(key("attention.layer_norm_rms_epsilon")),
        windows=[window - 1 if each else -1 for each in slides],
        ropes=[local_rope if each else rope for each in slides],
        routing=_routing(file, fields, key, architecture, layers, mlp),
        biased=_biased(file, layers, recurrence),
        attention_scale=scale("attention_multiplier", "attention.scale", usual_scale),
        embedding_scale=scale(
            "embedding_multiplier", "embedding_scale", hidden**0.5 if traits.scales_embedding else 1
        ),
        residual_scale=scale("residual_multiplier", "residual_scale", 1),
        logit_divisor=scale("logits_scaling", "logit_scale", 1),
        logit_cap=scale("final_logit_softcapping", "final_logit_softcapping", 0) or None,
        ties_embeddings=not find_tensor(file, Name("head")),
        end_tokens=end_tokens(file),
        recurrence=recurrence,
    )


def _biased(file: GgufFile, layers: int, recurrence: Recurrence) -> set[str]:
    """Returns the roles that have a bias, judging by the first layer of each kind."""
    attending = min(set(range(layers)).difference(recurrence.layers), default=0)
    recurring = min(recurrence.layers, default=0)
    places = {
        **dict.fromkeys(("q", "k", "v", "o"), attending),
        **dict.fromkeys(("recurrent_in", "conv", "recurrent_out"), recurring),
        **dict.fromkeys(("gate", "up", "down"), 0),
    }
    return {role for role, n in places.items() if find_tensor(file, Name(role, n, "bias"))}


def _routing(
    file: GgufFile, fields: Fields, key: _Keys, architecture: str, layers: int, intermediate: int
) -> Routing:
    traits = ARCHITECTURES[architecture]
    options = traits.options
    if "num_experts_per_tok" not in options:
        fields.fixed(key("expert_count"), 0)
        fields.fixed(key("expert_used_count"), 0)
        return Routing()
    if "shared_intermediate_size" in options and not fields.get(key("expert_count")):
        key("expert_used_count")  # The converter copies it even if there are no experts.
        return Routing()
    experts = fields.size(key("expert_count"), most=MAX_EXPERTS)
    dense = [n for n in range(layers) if find_tensor(file, Name("down", n))]
    return Routing(
        experts=experts,
        chosen=fields.size(key("expert_used_count"), most=experts),
        intermediate=fields.size(key("expert_feed_forward_length"), intermediate),
        renormalises=fields.flag(key("expert_weights_norm"), True),
        layers=frozenset(range(layers)).difference(dense if "mlp_only_layers" in options else ()),
        has_shared_expert=traits.weighs_shared_expert or bool(fields.get(key(_SHARED))),
    )


def _vocabulary(file: GgufFile) -> int:
    name = "token_embd.weight"
    shape = file.tensors[name].shape if name in file.tensors else ()
    if len(shape) != 2:
        raise file.error(name, f"needs to be a matrix, got {shape or 'nothing'}")
    return shape[0]


def _rope(file: GgufFile, fields: Fields, key: _Keys, channels: int) -> tuple[Rope, int]:
    """Returns the rotary embedding, and the length of the context that it supports."""
    theta, factor = fields.real(key("rope.freq_base"), 10000), 1.0
    types = ("none", "linear", "yarn", "longrope")
    scaling = fields.choice(key("rope.scaling.type"), types, "linear")
    for name in (key("rope.scale_linear"), key("rope.scaling.factor")):
        if scaling != "none" and fields.get(name, 0) != 0:
            factor = fields.real(name)
    # The converter copies the context from before scaling, unless the file states both.
    context = fields.size(key("context_length"))
    original = fields.size(key("rope.scaling.original_context_length"), 0, least=0) or context
    context = max(context, int(original * factor))
    frequencies = ropes.unscaled(theta, channels) / factor
    amplitude = fields.real(key("rope.scaling.attn_factor"), 1)
    if scaling == "yarn":
        fields.require(theta > 1, key("rope.freq_base"), "to exceed 1")
        fast = fields.real(key("rope.scaling.yarn_beta_fast"), 32)
        slow = fields.real(key("rope.scaling.yarn_beta_slow"), 1)
        truncates = fields.flag(key("rope.scaling.yarn_truncate"), True)
        frequencies = ropes.yarn(theta, channels, factor, original, (fast, slow), truncates)
        amplitude *= fields.real(key("rope.scaling.yarn_attn_factor"), ropes.yarn_amplitude(factor))

    def slowed_by(role: str) -> Frequencies:
        return frequencies / read_factors(file, Name(role), len(frequencies))

    if scaling == "longrope" or find_tensor(file, Name("long_factors")):
        short, long = slowed_by("short_factors"), slowed_by("long_factors")
        return Rope(short, amplitude, long, original), context
    has_factors = find_tensor(file, Name("rope_factors"))
    return Rope(slowed_by("rope_factors") if has_factors else frequencies, amplitude), context
