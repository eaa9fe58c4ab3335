"""Tiny random models in GGUF files, converted as llama.cpp converts them."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType
from tokenizers import Tokenizer

from tests.support.gguf_files import quantized, tokenizer_metadata
from tests.support.models import TEMPLATE, save_model

_SCALES = {
    "q2_k": {80: 6e-3, 82: 9e-3},
    "q3_k": {108: 2e-3},
    "q4_k": {0: 2e-4, 2: 15e-4},
    "q5_k": {0: 1e-4, 2: 15.5e-4},
    "q6_k": {208: 6e-5},
    "iq4_nl": {0: 1e-3},
    "iq4_xs": {0: 6e-5},
}
"""The `gguf` package cannot make these types, so their blocks are random. These are the offsets and
sizes of their float16 scales, chosen so that the weights' mean is near 0."""


def convert(folder, architecture="llama", format_of=lambda name: "f32", fuses=False, **changes):
    """Returns a float64 model with the values of the file, and the file's keys and tensors."""
    model = save_model(folder, architecture, **changes)
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], len(model.model.layers))
    head_size = model.model.layers[0].self_attn.head_dim
    tensors = {}
    for own_name, parameter in model.named_parameters():
        name = names.get_name(own_name, (".weight", ".bias"))
        rows = np.arange(len(parameter))
        if architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            rows = rows.reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()
        values = parameter.detach().float().numpy()[rows]
        format = format_of(name) if values.ndim == 2 else "f32"
        tensors[name] = _, data = _stored(values, format, seed=len(tensors))
        exact = gguf.quants.dequantize(data, GGMLQuantizationType[format.upper()])
        parameter.data[rows] = torch.from_numpy(exact).double()
    for query in [name for name in tensors if fuses and "attn_q." in name]:
        parts = [tensors.pop(query.replace("_q", f"_{role}")) for role in "qkv"]
        tensors[query.replace("_q", "_qkv")] = parts[0][0], np.concatenate([p[1] for p in parts])
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.dimension_count": head_size,
        "rope.freq_base": config.rope_parameters["rope_theta"],
    }
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = {"bos_token_id": config.bos_token_id, "eos_token_id": config.eos_token_id}
    metadata |= tokenizer_metadata(tokenizer, size=config.vocab_size, template=TEMPLATE, **ids)
    return model, metadata, tensors


def _stored(values, format, seed):
    if format not in _SCALES:
        return quantized(values, format)
    block, size = gguf.GGML_QUANT_SIZES[GGMLQuantizationType[format.upper()]]
    random = np.random.default_rng(seed)
    blocks = random.integers(256, size=(values.size // block, size), dtype=np.uint8)
    for place, scale in _SCALES[format].items():
        scales = random.uniform(scale / 2, scale, (len(blocks), 1)).astype(np.float16)
        blocks[:, place : place + 2] = scales.view(np.uint8)
    return format, blocks.reshape(len(values), -1)
