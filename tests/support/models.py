"""Tiny random checkpoints, made by transformers, and their comparison with it."""

import json

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import infini
from infini.core import dtypes
from infini.loaders.config import read_config
from infini.loaders.sources import open_model
from infini.loaders.weights import read_weights
from infini.models.decoder import Decoder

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
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.content }}]{% endfor %}"


def save_model(
    folder, architecture="llama", shard_size="1GB", dtype=torch.float32, spread=0.2, **changes
):
    """Returns the model in float64, as it is stored."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **{**SIZES, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():  # As initialised, norms and biases would not show a mistake.
        for name, parameter in model.named_parameters():
            parameter.normal_(1 if "norm" in name else 0, spread)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    _save_tokenizer(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)


def _save_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": {"content": "<s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def load(source, capacity, dtype=dtypes.float32, quantize=None, pack=False):
    model = open_model(str(source))
    config = read_config(model)
    return Decoder(config, read_weights(model, config, dtype, quantize, pack=pack), capacity)


def assert_agrees(decoder, model, prompt_length=21, steps=14, tolerance=1e-4):
    tokens = np.random.default_rng(0).integers(260, size=prompt_length + steps).tolist()
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0, prompt_length - 1 :].numpy()
    pieces = [tokens[:prompt_length], *([token] for token in tokens[prompt_length:])]
    actual = np.vstack([decoder.feed(piece) for piece in pieces])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(expected).max())


def formats(projection):
    return [getattr(weight, "format", "floats") for weight, _ in projection]


def assert_same_weights(weights, model):
    """Compares the matrices' values. Ours may be rounded to float32, and no further."""
    pairs = [([weights.embedding], [model.model.embed_tokens]), ([weights.head], [model.lm_head])]
    for ours, theirs in zip(weights.layers, model.model.layers, strict=True):
        attention, mlp = theirs.self_attn, theirs.mlp
        for projection, modules in (
            (ours.qkv, [attention.q_proj, attention.k_proj, attention.v_proj]),
            (ours.attention_out, [attention.o_proj]),
            (ours.gate_up, [mlp.gate_proj, mlp.up_proj]),
            (ours.down, [mlp.down_proj]),
        ):
            pairs.append(([weight for weight, _ in projection], modules))
    for parts, modules in pairs:
        actual = [
            part if isinstance(part, np.ndarray) else infini.dequantize(part) for part in parts
        ]
        actual = np.vstack([values.astype(np.float64) for values in actual])
        expected = np.vstack([module.weight.detach().numpy() for module in modules])
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2**-23 * abs(expected).max())
