"""Tiny random checkpoints, made by transformers, and their comparison with it."""

import copy
import json
import math

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import infini
from infini.core import dtypes
from infini.engine.runner import MAX_TOKENS, Chunk, Runner
from infini.engine.scheduler import pages_for
from infini.loaders.config import read_config
from infini.loaders.sources import open_model
from infini.loaders.weights import read_weights

SIZES = {
    "vocab_size": 260,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "spread": 0.06}
"""Every block fits these rows."""
ROUNDED = 3e-2
"""The tolerance of logits, for activations that are rounded to 8 bits before each product."""
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.3, 1.5, 2.0, 2.5],
    "long_factor": [1.2, 2.0, 3.0, 5.0, 8.0, 13.0],
    "original_max_position_embeddings": 24,
}
_MULTIPLIERS = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "rms_norm_eps": 0.01,
}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3}
QWEN_3_5, QWEN_3_5_MOE, GRANITE_4 = "qwen3_5_text", "qwen3_5_moe_text", "granitemoehybrid"
FULL, LINEAR = "full_attention", "linear_attention"
_HYBRID = {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR]}
_DELTA_RULE = {
    **_HYBRID,
    # At 1e-6 the gated norm turns a score near 0 into its sign, and so magnifies noise.
    "rms_norm_eps": 0.01,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_MAMBA = {**_HYBRID, "mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 10}
USUAL = {
    "granite": _MULTIPLIERS,
    "granitemoe": _MULTIPLIERS | _EXPERTS,
    "mixtral": _EXPERTS,
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    "gemma3_text": {
        "head_dim": 12,
        "query_pre_attn_scalar": 20,
        "sliding_window": 7,
        "sliding_window_pattern": 2,
    },
    "phi3": {"pad_token_id": None, "original_max_position_embeddings": 24},
    QWEN_3_5: _DELTA_RULE,
    QWEN_3_5_MOE: {
        **_DELTA_RULE,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 70,
    },
    GRANITE_4: {
        **_MULTIPLIERS,
        **_EXPERTS,
        **_MAMBA,
        "shared_intermediate_size": 64,
        "mamba_chunk_size": 16,
    },
}
"""Settings that fit the tiny sizes, and that are far from having no effect."""
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.content }}]{% endfor %}"


def save_model(
    folder, architecture="llama", shard_size="1GB", dtype=torch.float32, spread=0.2, **changes
):
    """Returns the model in float64, as it is stored."""
    torch.manual_seed(0)
    settings = copy.deepcopy(SIZES | USUAL.get(architecture, {}) | changes)
    config = transformers.AutoConfig.for_model(architecture, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    draw_parameters(model, spread)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    _save_tokenizer(folder)
    return their_model(folder)


@torch.no_grad()
def draw_parameters(model, spread):
    """As initialised, norms and biases would not show a mistake.

    Decays have the ranges with which Mamba-2 and Gated DeltaNet start training: rates from 1 to 16,
    and time steps from 0.001 to 0.1.
    """
    adds_one = model.config.model_type.startswith("qwen3_5")
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(1, 16).log_()
        elif name.endswith("dt_bias"):
            parameter.uniform_(math.log(1e-3), math.log(0.1)).exp_().expm1_().log_()
        else:
            is_near_one = "linear_attn.norm" in name if adds_one else "norm" in name
            parameter.normal_(int(is_near_one), spread)


def their_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, experts_implementation="eager"
    )


def _save_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": {"__type": "AddedToken", "content": "<s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


class Decoder(Runner):
    """The engine's runner, with one sequence."""

    def __init__(self, config, weights, capacity):
        super().__init__(config, weights, pages_for(capacity))
        self.config, self.weights, self.length = config, weights, 0

    def feed(self, tokens, kept=1):
        """Appends the tokens, and returns the logits that follow the last `kept` of them."""
        length = self.length + len(tokens)
        for start in range(0, len(tokens), MAX_TOKENS):
            piece = tokens[start : start + MAX_TOKENS]
            self.forward([Chunk(piece, self.length, range(self.pages), length)])
            self.length += len(piece)
        return self.logits(range(len(piece) - kept, len(piece))).copy()


def load(source, capacity, dtype=dtypes.float32, quantize=None, pack=False):
    model = open_model(str(source))
    config = read_config(model)
    return Decoder(config, read_weights(model, config, dtype, quantize, pack=pack), capacity)


def assert_agrees(decoder, model, prompt_length=21, steps=14, tolerance=1e-4):
    tokens = np.random.default_rng(0).integers(260, size=prompt_length + steps).tolist()
    with torch.no_grad():
        logits = model(torch.tensor([tokens]), use_cache=False).logits
    expected = logits[0, prompt_length - 1 :].numpy()
    pieces = [tokens[:prompt_length], *([token] for token in tokens[prompt_length:])]
    actual = np.vstack([decoder.feed(piece) for piece in pieces])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(expected).max())


def formats(projection):
    return [getattr(weight, "format", "floats") for weight, _ in projection]


def assert_same_weights(weights, model):
    """Compares the matrices' values. Ours may be rounded to float32, and no further."""
    pairs = [([weights.embedding], [model.model.embed_tokens]), ([weights.head], [model.lm_head])]
    for ours, theirs in zip(weights.layers, model.model.layers, strict=True):
        attention, mlp = theirs.self_attn, getattr(theirs, "block_sparse_moe", None) or theirs.mlp
        projections = [
            (ours.qkv, [attention.q_proj, attention.k_proj, attention.v_proj]),
            (ours.attention_out, [attention.o_proj]),
        ]
        if ours.experts:
            router = getattr(mlp, "router", None) or mlp.gate
            matrices = router, mlp.experts.gate_up_proj, mlp.experts.down_proj
            pairs += [([a], [b]) for a, b in zip(ours.experts, matrices, strict=True)]
        else:
            projections += [
                (ours.gate_up, [mlp.gate_proj, mlp.up_proj]),
                (ours.down, [mlp.down_proj]),
            ]
        pairs += [([weight for weight, _ in parts], modules) for parts, modules in projections]
    for parts, modules in pairs:
        actual = [
            part if isinstance(part, np.ndarray) else infini.dequantize(part) for part in parts
        ]
        actual = np.vstack([values.astype(np.float64) for values in actual])
        expected = np.vstack([getattr(each, "weight", each).detach().numpy() for each in modules])
        actual, expected = (each.reshape(-1, each.shape[-1]) for each in (actual, expected))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2**-23 * abs(expected).max())
