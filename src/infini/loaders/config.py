"""Reads a model's configuration. `config.json` is read as transformers 4 or 5 writes it."""

import math

import numpy as np
from numpy.typing import NDArray

from infini.core import dtypes
from infini.loaders.fields import MAX_HEAD_SIZE, MAX_LAYERS, Fields
from infini.loaders.files import ModelFiles
from infini.loaders.gguf import GgufFile
from infini.loaders.gguf_config import read_gguf_config
from infini.models.config import Config

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
_ROPE_TYPES = ("default", "linear", "llama3")
_REPLACEMENTS = (
    *("configuration_files", "per_layer_config", "text_config", "decoder", "generator"),
    *("fusion_config", "transformers_weights"),
)
"""With these, transformers takes another configuration, other layers or other weights."""
_DTYPES = {
    **{dtype.name: dtype for dtype in dtypes.FLOATS},
    "half": dtypes.float16,
    "float": dtypes.float32,
    "double": dtypes.float64,
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


def read_config(model: ModelFiles | GgufFile) -> Config:
    return read_gguf_config(model) if isinstance(model, GgufFile) else _read_json_config(model)


def read_dtype(model: ModelFiles | GgufFile) -> dtypes.DType | None:
    """The dtype that `config.json` asks to compute in. A name of no float type asks for none."""
    if isinstance(model, GgufFile):
        return None
    fields = Fields(model, "config.json", model.read_json("config.json"))
    name = fields.get("dtype", fields.get("torch_dtype"))
    if isinstance(name, dict):  # Of a dtype for each module, transformers takes the root's.
        name = name.get("", "float32")
    return _DTYPES.get(str(name).removeprefix("torch."))


def _read_json_config(files: ModelFiles) -> Config:
    fields = Fields(files, "config.json", files.read_json("config.json"))
    architecture = fields.choice("model_type", ARCHITECTURES)
    fields.choice("hidden_act", ("silu", "swish"), "silu")
    fields.require(fields.values.get("is_causal", True) is True, "is_causal", "true")
    fields.fixed("is_encoder_decoder", False)
    fields.unset(*_REPLACEMENTS)
    for key in ("attention_chunk_size", "kv_sharing_modes"):  # transformers' KV cache reads these.
        fields.fixed(key, None)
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
    frequencies, context = _rope(fields, head_size)
    window = _cache_window(fields) if architecture == "llama" else None
    context_key = None
    if window and window < context:
        context, context_key = window, "sliding_window"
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
        context=context,
        eps=fields.real("rms_norm_eps", 1e-6),
        windows=_windows(fields, architecture),
        frequencies=frequencies,
        biased=biased,
        normalises_heads=architecture == "qwen3",
        ties_embeddings=fields.flag("tie_word_embeddings"),
        end_tokens=generation.tokens("eos_token_id") or fields.tokens("eos_token_id"),
        context_key=context_key,
    )


def _cache_window(fields: Fields) -> int | None:
    """Past this, transformers' Llama slides its KV cache and not its mask, which matches no model.

    It does so whatever `use_sliding_window` says. It ignores 1, and a smaller value is no window.
    """
    window = fields.get("sliding_window", 0)
    if fields.get("layer_types") or (isinstance(window, int | float) and window <= 1):
        return None
    return fields.size("sliding_window", most=1 << 63)


def _windows(fields: Fields, architecture: str) -> list[int]:
    layers = fields.size("num_hidden_layers", most=MAX_LAYERS)
    is_qwen = architecture.startswith("qwen")
    slides = fields.flag("use_sliding_window") if is_qwen else architecture == "mistral"
    slides = slides and fields.values.get("sliding_window", 4096) is not None
    first = fields.size("max_window_layers", 28, least=0) if is_qwen and slides else 0
    usual = [_SLIDING if slides and layer >= first else _FULL for layer in range(layers)]
    kinds = fields.get("layer_types", usual)
    known = (_FULL,) if architecture == "llama" else (_FULL, _SLIDING)
    is_valid = isinstance(kinds, list) and len(kinds) == layers and all(k in known for k in kinds)
    fields.require(is_valid, "layer_types", f"{' or '.join(known)} for each layer")
    window = fields.size("sliding_window", 4096) - 1 if slides else -1
    return [window if kind == _SLIDING else -1 for kind in kinds]


def _rope(fields: Fields, head_size: int) -> tuple[NDArray[np.float64], int]:
    """Returns the frequencies, and the context that they serve."""
    rope = fields.nested("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")
    rope.unset(_FULL, _SLIDING)
    for holder in (fields, rope):
        holder.fixed("partial_rotary_factor", 1)
    kind = rope.choice("rope_type" if rope.get("rope_type") else "type", _ROPE_TYPES, "default")
    theta = rope.real("rope_theta", fields.real("rope_theta", 10000))
    frequencies = theta ** -(np.arange(0, head_size, 2, dtype=np.float64) / head_size)
    context = fields.size("max_position_embeddings")
    if kind == "default":
        return frequencies, context
    slowed = frequencies / rope.real("factor")
    if kind == "linear":  # The stated context is the one before scaling.
        return slowed, max(context, int(context * rope.real("factor")))
    # Llama 3 slows the pairs that turn seldom in the original context, and blends in between.
    low, high = rope.real("low_freq_factor"), rope.real("high_freq_factor")
    rope.require(high > low, "high_freq_factor", "to exceed 'low_freq_factor'")
    key = "original_max_position_embeddings"
    turns = frequencies * fields.size(key, rope.size(key, context)) / math.tau
    return slowed + (frequencies - slowed) * np.clip((turns - low) / (high - low), 0, 1), context
