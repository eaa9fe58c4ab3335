"""Reads a model's configuration from the keys and the list of tensors of a GGUF file."""

import numpy as np
from numpy.typing import NDArray

from infini.loaders.checkpoint import Name
from infini.loaders.fields import MAX_HEAD_SIZE, MAX_LAYERS, Fields
from infini.loaders.gguf import GgufFile
from infini.loaders.gguf_checkpoint import ROPE_FACTORS, find_tensor, read_vector
from infini.loaders.gguf_tokenizer import end_tokens
from infini.models.config import Config

_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")
_FIXED = {
    "expert_count": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
}
_WITHOUT_EFFECT = (
    "vocab_size",
    "tensor_data_layout",
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
)


def read_gguf_config(file: GgufFile) -> Config:
    # No key that we read is an array, and a message needs only the start of one.
    values = {
        k: v[:32].tolist() if isinstance(v, np.ndarray) else v for k, v in file.metadata.items()
    }
    fields = Fields(file, "metadata", values)
    architecture = fields.choice("general.architecture", _ARCHITECTURES)
    # These weights are stored after a transform that the activations would need too.
    fields.unset("prism.hadamard.version")
    known = {f"{architecture}.{name}" for name in _WITHOUT_EFFECT}

    def key(name: str) -> str:
        known.add(f"{architecture}.{name}")
        return f"{architecture}.{name}"

    for name, value in _FIXED.items():
        fields.fixed(key(name), value)
    hidden, heads = fields.size(key("embedding_length")), fields.size(key("attention.head_count"))
    kv_heads = fields.size(key("attention.head_count_kv"), heads)
    rule = f"to divide the {heads} heads"
    fields.require(heads % kv_heads == 0, key("attention.head_count_kv"), rule)
    head_size = fields.size(key("attention.key_length"), hidden // heads, most=MAX_HEAD_SIZE)
    fields.require(head_size % 2 == 0, key("attention.key_length"), "to be even")
    fields.fixed(key("attention.value_length"), head_size)
    fields.fixed(key("rope.dimension_count"), head_size)

    theta, slowdown = fields.real(key("rope.freq_base"), 10000), 1.0
    scaling = fields.choice(key("rope.scaling.type"), ("none", "linear"), "linear")
    for factor in (key("rope.scale_linear"), key("rope.scaling.factor")):
        if scaling == "linear" and fields.get(factor, 0) != 0:
            slowdown = fields.real(factor)
    context = fields.size(key("context_length"))
    # The file would not say which layers slide.
    window = fields.size(key("attention.sliding_window"), 0, least=0)
    fields.require(not 0 < window < context, key("attention.sliding_window"), "to span the context")
    # The converter copies the context from before linear scaling, unless the file states both.
    original = fields.size(key("rope.scaling.original_context_length"), 0, least=0) or context
    context = max(context, int(original * slowdown))
    config = Config(
        architecture=architecture,
        vocabulary=_vocabulary(file),
        hidden=hidden,
        intermediate=fields.size(key("feed_forward_length")),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=min(context, window or context),
        eps=fields.real(key("attention.layer_norm_rms_epsilon")),
        windows=[-1] * fields.size(key("block_count"), most=MAX_LAYERS),
        frequencies=_frequencies(file, theta, head_size) / slowdown,
        biased={role for role in _PROJECTIONS if find_tensor(file, Name(role, 0, "bias"))},
        normalises_heads=architecture == "qwen3",
        ties_embeddings=not find_tensor(file, Name("head")),
        end_tokens=end_tokens(file),
    )
    for name in file.metadata:
        is_unknown = name.startswith(f"{architecture}.") and name not in known
        fields.require(not is_unknown, name, "to be absent")
    return config


def _vocabulary(file: GgufFile) -> int:
    name = "token_embd.weight"
    shape = file.tensors[name].shape if name in file.tensors else ()
    if len(shape) != 2:
        raise file.error(name, f"needs to be a matrix, got {shape or 'nothing'}")
    return shape[0]


def _frequencies(file: GgufFile, theta: float, head_size: int) -> NDArray[np.float64]:
    frequencies = theta ** -(np.arange(0, head_size, 2, dtype=np.float64) / head_size)
    if ROPE_FACTORS in file.tensors:
        factors = read_vector(file, ROPE_FACTORS, len(frequencies))
        if not (factors > 0).all():
            raise file.error(ROPE_FACTORS, f"needs positive numbers, got {factors.min()}")
        frequencies /= factors
    return frequencies
