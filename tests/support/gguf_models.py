"""Tiny random models in GGUF files, converted as llama.cpp converts them."""

import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from tokenizers import Tokenizer

from infini.models.architectures import ARCHITECTURES
from tests.support import gguf_hybrids
from tests.support.gguf_files import quantized, tokenizer_metadata, write_gguf
from tests.support.models import GRANITE_4, TEMPLATE, save_model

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
    return model, write_gguf(folder / "model.gguf", metadata, tensors, name_of(model.config))[0]


def name_of(config):
    """The file's name for the architecture."""
    if config.model_type == GRANITE_4 and not any(gguf_hybrids.is_recurrent(config)):
        return "granitemoe" if config.num_experts_per_tok else "granite"
    return ARCHITECTURES[config.model_type].gguf


def convert(folder, architecture="llama", format_of=lambda name: "f32", fuses=False, **changes):
    """Returns a float64 model with the values of the file, and the file's keys and tensors."""
    model = save_model(folder, architecture, **changes)
    config, architecture = model.config, name_of(model.config)
    head_size = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    is_permuted = architecture.startswith(("llama", "granite"))
    has_offsets = architecture.startswith(("gemma3", "qwen35"))
    tensors = {}
    for name, parameter in _parameters(model, fuses):
        places = np.arange(parameter.numel()).reshape(parameter.shape)
        places = gguf_hybrids.arranged(config, name, places)
        if is_permuted and name.split(".")[-2] in ("attn_q", "attn_k"):
            places = places.reshape(-1, 2, head_size // 2, *places.shape[1:])
            places = places.swapaxes(1, 2).reshape(parameter.shape)
        offset = has_offsets and name.endswith("norm.weight") and "ssm" not in name
        values = parameter.float().numpy().ravel()[places] + offset
        if name.endswith("ssm_a"):
            tensors[name] = -np.exp(values)
            continue
        is_matrix = values.ndim > 1 and not re.search("gate_inp|ssm_(conv1d|d|norm)", name)
        format = format_of(name) if is_matrix else "f32"
        tensors[name] = _, data = _stored(values, format, seed=len(tensors))
        exact = gguf.quants.dequantize(data, GGMLQuantizationType[format.upper()])
        parameter.numpy().flat[places] = exact - offset
    fusions = {**gguf_hybrids.FUSED, "attn_qkv": ("attn_q", "attn_k", "attn_v")} if fuses else {}
    for whole, stems in fusions.items():
        for first in [name for name in tensors if f".{stems[0]}." in name]:
            types, parts = zip(
                *(tensors.pop(first.replace(stems[0], s)) for s in stems), strict=True
            )
            tensors[first.replace(stems[0], whole)] = types[0], np.concatenate(parts)
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        **{key: getattr(config, name, None) for key, name in _OPTIONAL_KEYS.items()},
        **_rope_keys(model, head_size, tensors),
        **gguf_hybrids.keys(config),
    }
    if architecture in ("gemma3", "phi3"):
        keys["attention.sliding_window"] = config.sliding_window or 0
    metadata = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = {"bos_token_id": config.bos_token_id, "eos_token_id": config.eos_token_id}
    metadata |= tokenizer_metadata(tokenizer, size=config.vocab_size, template=TEMPLATE, **ids)
    return model, metadata, tensors


def _parameters(model, fuses):
    """Views of the model's values, under the file's names."""
    architecture = ARCHITECTURES[model.config.model_type].gguf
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
        elif ".shared_mlp." in own_name:
            roles = ["gate", "up"] if "input" in own_name else ["down"]
            suffix = "_shexp" if model.config.num_local_experts else ""
            for role, part in zip(roles, values.chunk(len(roles)), strict=True):
                yield f"{block}.ffn_{role}{suffix}.weight", part
        elif own_name.endswith("dt_bias"):
            yield f"{block}.ssm_dt.bias", values
        elif own_name.endswith(("router.weight", ".gate.weight")):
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
