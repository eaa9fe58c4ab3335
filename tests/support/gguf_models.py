"""Tiny random models in GGUF files, converted as llama.cpp converts them."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType
from tokenizers import Tokenizer

from infini.models.architectures import ARCHITECTURES
from tests.support.gguf_files import quantized, tokenizer_metadata, write_gguf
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
_OPTIONAL_KEYS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_YARN_KEYS = {
    "attn_factor": "attention_factor",
    **{key: key for key in ("beta_fast", "beta_slow", "truncate")},
}


def saved(folder, architecture="llama", **options):
    """Returns a float64 model with the values of the file, and the file's path."""
    model, metadata, tensors = convert(folder, architecture, **options)
    name = ARCHITECTURES[architecture].gguf
    return model, write_gguf(folder / "model.gguf", metadata, tensors, name)[0]


def convert(folder, architecture="llama", format_of=lambda name: "f32", fuses=False, **changes):
    """Returns a float64 model with the values of the file, and the file's keys and tensors."""
    model = save_model(folder, architecture, **changes)
    config, architecture = model.config, ARCHITECTURES[architecture].gguf
    head_size = model.model.layers[0].self_attn.head_dim
    is_permuted = architecture in ("llama", "granite", "granitemoe")
    tensors = {}
    for name, parameter in _parameters(model, architecture, fuses):
        rows = np.arange(len(parameter))
        if is_permuted and name.split(".")[-2] in ("attn_q", "attn_k"):
            rows = rows.reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()
        offset = architecture == "gemma3" and name.endswith("norm.weight")
        values = parameter.float().numpy()[rows] + offset
        format = format_of(name) if values.ndim > 1 and "gate_inp" not in name else "f32"
        tensors[name] = _, data = _stored(values, format, seed=len(tensors))
        exact = gguf.quants.dequantize(data, GGMLQuantizationType[format.upper()])
        parameter[rows] = torch.from_numpy(exact - offset).double()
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
        **{key: getattr(config, name, None) for key, name in _OPTIONAL_KEYS.items()},
        **_rope_keys(model, head_size, tensors),
    }
    if architecture in ("gemma3", "phi3"):
        keys["attention.sliding_window"] = config.sliding_window or 0
    metadata = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = {"bos_token_id": config.bos_token_id, "eos_token_id": config.eos_token_id}
    metadata |= tokenizer_metadata(tokenizer, size=config.vocab_size, template=TEMPLATE, **ids)
    return model, metadata, tensors


def _parameters(model, architecture, fuses):
    """Views of the model's values, under the file's names."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, len(model.model.layers))
    for own_name, parameter in model.named_parameters():
        block, values = "blk." + "".join(own_name.split(".")[2:3]), parameter.data
        if own_name.endswith("experts.gate_up_proj"):
            roles = ["gate_up"] if fuses else ["gate", "up"]
            for role, part in zip(roles, values.chunk(len(roles), 1), strict=True):
                yield f"{block}.ffn_{role}_exps.weight", part
        elif own_name.endswith("experts.down_proj"):
            yield f"{block}.ffn_down_exps.weight", values
        elif own_name.endswith(("router.weight", "gate.weight")):
            yield f"{block}.ffn_gate_inp.weight", values
        elif architecture == "qwen3moe" and ".mlp." in own_name:
            yield f"{block}.ffn_{own_name.split('.')[-2].removesuffix('_proj')}.weight", values
        else:
            yield names.get_name(own_name, (".weight", ".bias")), values


def _rope_keys(model, head_size, tensors):
    both = model.config.rope_parameters
    rope = both.get("full_attention", both)
    keys = {
        "dimension_count": int(head_size * rope.get("partial_rotary_factor", 1)),
        "freq_base": rope["rope_theta"],
        "freq_base_swa": both.get("sliding_attention", {}).get("rope_theta"),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"scaling.type": rope["rope_type"], "scaling.factor": rope["factor"]}
    if rope["rope_type"] in ("yarn", "longrope"):
        keys["scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "yarn":
        keys |= {f"scaling.yarn_{key}": rope.get(name) for key, name in _YARN_KEYS.items()}
    if rope["rope_type"] == "longrope":
        keys["scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
        for kind in ("short", "long"):
            tensors[f"rope_factors_{kind}.weight"] = np.float32(rope[f"{kind}_factor"])
    return {f"rope.{key}": value for key, value in keys.items()}


def _stored(values, format, seed):
    if format not in _SCALES:
        return quantized(values, format)
    block, size = gguf.GGML_QUANT_SIZES[GGMLQuantizationType[format.upper()]]
    random = np.random.default_rng(seed)
    blocks = random.integers(256, size=(values.size // block, size), dtype=np.uint8)
    for place, scale in _SCALES[format].items():
        scales = random.uniform(scale / 2, scale, (len(blocks), 1)).astype(np.float16)
        blocks[:, place : place + 2] = scales.view(np.uint8)
    return format, blocks.reshape(*values.shape[:-1], -1)
