"""Reads a model's configuration. `config.json` is read as transformers 4 or 5 writes it."""

import math

import numpy as np
from numpy.typing import NDArray

from infini.loaders.fields import MAX_HEAD_SIZE, MAX_LAYERS, Fields
from infini.loaders.files import ModelFiles
from infini.loaders.gguf import GgufFile
from infini.loaders.gguf_config import read_gguf_config
from infini.models.config import Config

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
_ROPE_TYPES = ("default", "linear", "llama3")


def read_config(model: ModelFiles | GgufFile) -> Config:
    return read_gguf_config(model) if isinstance(model, GgufFile) else _read_json_config(model)


def _read_json_config(files: ModelFiles) -> Config:
    fields = Fields(files, "config.json", files.read_json("config.json"))
    architecture = fields.choice("model_type", ARCHITECTURES)
    fields.choice("hidden_act", ("silu", "swish"), "silu")
    hidden, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    kv_heads = fields.size("num_key_value_heads", heads)
    fields.require(heads % kv_heads == 0, "num_key_value_heads", f"to divide the {heads} heads")
    usual_size = 128 if architecture == "qwen3" else hidden // heads
    head_size = fields.size("head_dim", usual_size, most=MAX_HEAD_SIZE)
    fields.require(head_size % 2 == 0, "head_dim", "to be even")

    biased = {"q", "k", "v"} if architecture == "qwen2" else set()
    if architecture in ("llama", "qwen3") and fields.flag("attention_bias"):
        biased |= {"q", "k", "v", "o"}
    if architecture == "llama" and fields.flag("mlp_bias"):
        biased |= {"gate", "up", "down"}
    name = "generation_config.json"
    generation = Fields(files, name, files.read_json(name, required=False))
    return Config(
        architecture=architecture,
        vocabulary=fields.size("vocab_size"),
        hidden=hidden,
        intermediate=fields.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=fields.size("max_position_embeddings"),
        eps=fields.real("rms_norm_eps", 1e-6),
        windows=_windows(fields, architecture),
        frequencies=_frequencies(fields, head_size),
        biased=biased,
        normalises_heads=architecture == "qwen3",
        ties_embeddings=fields.flag("tie_word_embeddings"),
        end_tokens=generation.tokens("eos_token_id") or fields.tokens("eos_token_id"),
    )


def _windows(fields: Fields, architecture: str) -> list[int]:
    layers = fields.size("num_hidden_layers", most=MAX_LAYERS)
    is_qwen = architecture.startswith("qwen")
    slides = fields.flag("use_sliding_window") if is_qwen else architecture == "mistral"
    if not slides or fields.values.get("sliding_window", 4096) is None:
        return [-1] * layers
    window = fields.size("sliding_window", 4096) - 1
    first = fields.size("max_window_layers", 28, least=0) if is_qwen else 0
    known = ("full_attention", "sliding_attention")
    kinds = fields.get("layer_types", [known[layer >= first] for layer in range(layers)])
    is_valid = isinstance(kinds, list) and len(kinds) == layers and all(k in known for k in kinds)
    fields.require(is_valid, "layer_types", f"{' or '.join(known)} for each layer")
    return [window if kind == "sliding_attention" else -1 for kind in kinds]


def _frequencies(fields: Fields, head_size: int) -> NDArray[np.float64]:
    rope = fields.nested("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")
    for holder in (fields, rope):
        holder.fixed("partial_rotary_factor", 1)
    kind = rope.choice("rope_type" if rope.get("rope_type") else "type", _ROPE_TYPES, "default")
    theta = rope.real("rope_theta", fields.real("rope_theta", 10000))
    frequencies = theta ** -(np.arange(0, head_size, 2, dtype=np.float64) / head_size)
    if kind == "default":
        return frequencies
    slowed = frequencies / rope.real("factor")
    if kind == "linear":
        return slowed
    # Llama 3 slows the pairs that turn seldom in the original context, and blends in between.
    low, high = rope.real("low_freq_factor"), rope.real("high_freq_factor")
    rope.require(high > low, "high_freq_factor", "to exceed 'low_freq_factor'")
    turns = frequencies * rope.size("original_max_position_embeddings") / math.tau
    return slowed + (frequencies - slowed) * np.clip((turns - low) / (high - low), 0, 1)
