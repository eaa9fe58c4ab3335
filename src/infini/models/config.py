"""Reads `config.json`, as transformers 4 or 5 writes it."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infini.loaders.files import ModelFiles

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
_ROPE_TYPES = ("default", "linear", "llama3")
_MOST = {"num_hidden_layers": 1 << 12, "head_dim": 1 << 10}


@dataclass(frozen=True)
class Config:
    architecture: str
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    eps: float
    windows: list[int]
    """For each layer, how many earlier tokens a token sees, or -1 for all."""
    frequencies: NDArray[np.float64]
    """The angle by which each pair of channels turns from one position to the next."""
    biased: Collection[str]
    """The projections that have a bias."""
    normalises_heads: bool
    ties_embeddings: bool
    end_tokens: frozenset[int]


class _Fields:
    """A JSON object, read with checks. `null` counts as absent."""

    def __init__(self, files: ModelFiles, name: str, values: dict[str, Any]) -> None:
        self._files, self._name, self.values = files, name, values

    def require(self, holds: bool, key: str, rule: str) -> None:
        if not holds:
            got = repr(self.values[key])[:80] if key in self.values else "nothing"
            raise self._files.error(self._name, f"{key!r} needs {rule}, got {got}")

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        value, most = self.get(key, default), _MOST.get(key, 1 << 30)
        rule = f"a whole number from {least} to {most}"
        self.require(type(value) in (int, float) and least <= value <= most, key, rule)
        self.require(value % 1 == 0, key, rule)
        return int(value)

    def real(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        is_valid = type(value) in (int, float) and 1e-30 <= value <= 1e30
        self.require(is_valid, key, "a number from 1e-30 to 1e30")
        return float(value)

    def flag(self, key: str) -> bool:
        self.require(type(self.get(key, False)) is bool, key, "true or false")
        return bool(self.get(key))

    def choice(self, key: str, choices: tuple[str, ...], default: str | None = None) -> str:
        self.require(self.get(key, default) in choices, key, f"one of {', '.join(choices)}")
        return str(self.get(key, default))

    def tokens(self, key: str) -> frozenset[int]:
        ids = self.get(key, [])
        ids = ids if isinstance(ids, list) else [ids]
        self.require(all(type(id) is int for id in ids), key, "a token id or a list of them")
        return frozenset(ids)

    def nested(self, key: str) -> "_Fields":
        self.require(isinstance(self.get(key, {}), dict), key, "an object")
        return _Fields(self._files, f"{self._name}: {key!r}", self.get(key, {}))


def read_config(files: ModelFiles) -> Config:
    fields = _Fields(files, "config.json", files.read_json("config.json"))
    architecture = fields.choice("model_type", ARCHITECTURES)
    fields.choice("hidden_act", ("silu", "swish"), "silu")
    fields.require(not fields.get("quantization_config"), "quantization_config", "to be absent")
    hidden, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    kv_heads = fields.size("num_key_value_heads", heads)
    fields.require(heads % kv_heads == 0, "num_key_value_heads", f"to divide the {heads} heads")
    head_size = fields.size("head_dim", 128 if architecture == "qwen3" else hidden // heads)
    fields.require(head_size % 2 == 0, "head_dim", "to be even")

    biased = {"q", "k", "v"} if architecture == "qwen2" else set()
    if architecture in ("llama", "qwen3") and fields.flag("attention_bias"):
        biased |= {"q", "k", "v", "o"}
    if architecture == "llama" and fields.flag("mlp_bias"):
        biased |= {"gate", "up", "down"}
    name = "generation_config.json"
    generation = _Fields(files, name, files.read_json(name, required=False))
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


def _windows(fields: _Fields, architecture: str) -> list[int]:
    layers = fields.size("num_hidden_layers")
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


def _frequencies(fields: _Fields, head_size: int) -> NDArray[np.float64]:
    rope = fields.nested("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")
    for holder in (fields, rope):
        holder.require(holder.get("partial_rotary_factor", 1) == 1, "partial_rotary_factor", "1")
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
