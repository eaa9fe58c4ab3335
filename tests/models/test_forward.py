"""The decoder against transformers."""

import json

import pytest
import torch
import transformers

import infini
from infini import LLM
from infini.cli.options import DEFAULT_MODEL
from infini.engine.runner import MAX_TOKENS
from infini.loaders import checkpoint
from infini.loaders.files import ModelFiles
from infini.loaders.text import Text
from tests.support import preferences
from tests.support.models import (
    LLAMA3,
    assert_agrees,
    assert_same_weights,
    edit_json,
    load,
    save_model,
)
from tests.support.text import chat, streamed

SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
MODELS = {
    "llama": {},
    "llama-tied-sharded": {"tie_word_embeddings": True, "shard_size": "20KB"},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "llama-linear-rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    "llama-3-rope": {"rope_parameters": LLAMA3},
    "mistral": {"sliding_window": 7, "head_dim": 20, "dtype": torch.bfloat16},
    "mistral-no-window": {"sliding_window": None},
    "qwen2": {"shard_size": "50KB"},
    "qwen2-window": SLIDING,
    "qwen3": {"head_dim": 32, "dtype": torch.float16},
    "qwen3-window": {"head_dim": 16, "attention_bias": True, **SLIDING},
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_those_of_transformers(name, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_PIECE_ELEMENTS", 1000)
    model = save_model(tmp_path, name.partition("-")[0], **MODELS[name])
    is_sharded = (tmp_path / "model.safetensors.index.json").exists()
    assert is_sharded == ("shard_size" in MODELS[name])
    assert_agrees(load(tmp_path, 35), model)


@pytest.mark.parametrize(("dtype", "format"), [("float32", "f32"), ("bfloat16", "bf16")])
def test_floats_are_packed_whatever_their_sizes(dtype, format, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_PIECE_ELEMENTS", 1000)
    model = save_model(tmp_path, dtype=getattr(torch, dtype), tie_word_embeddings=True)
    decoder = load(tmp_path, 35, pack=True)
    weights = decoder.weights
    assert weights.head is weights.embedding
    assert {matrix.format for matrix in (*weights.layer_matrices(), weights.head)} == {format}
    assert_same_weights(weights, model)
    assert_agrees(decoder, model)


@pytest.mark.parametrize("slot", [8, 16])
def test_it_loads_and_decodes_on_a_preferred_slot(slot, tmp_path):
    model = save_model(tmp_path, "qwen3", dtype=torch.bfloat16)
    with preferences.restored():
        infini.prefer(slot)
        assert_agrees(load(tmp_path, 35), model)


def test_a_prompt_longer_than_a_chunk(tmp_path):
    model = save_model(tmp_path)
    assert_agrees(load(tmp_path, MAX_TOKENS + 32), model, prompt_length=MAX_TOKENS + 30, steps=2)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 5e-2), ("float16", 1e-2)])
def test_sixteen_bit_activations(dtype, tolerance, tmp_path):
    model = save_model(tmp_path, dtype=getattr(torch, dtype))
    decoder = load(tmp_path, 35, dtype=None)
    assert decoder.caches[0].tensors["key_cache"].dtype.name == dtype
    assert_agrees(decoder, model, tolerance=tolerance)


def test_the_rope_fields_of_transformers_4(tmp_path):
    model = save_model(tmp_path, rope_parameters=LLAMA3)
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config.update(rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    (tmp_path / "config.json").write_bytes(json.dumps(config).encode("utf-8-sig"))
    assert_agrees(load(tmp_path, 35), model)


def test_a_mistral_whose_layers_alternate(tmp_path):
    kinds = ["full_attention", "sliding_attention"]
    save_model(tmp_path, "mistral", sliding_window=7)
    edit_json(tmp_path / "config.json", layer_types=kinds)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float64)
    assert_agrees(load(tmp_path, 35), model)


def test_a_template_file_outranks_the_template_in_the_settings(tmp_path):
    save_model(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", bos_token="<s>")
    (tmp_path / "chat_template.jinja").write_text("({{ messages[0].content }})")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}])["input_ids"]
    assert chat(Text(ModelFiles(str(tmp_path))), "Hi") == expected


def test_a_real_model_gives_the_tokens_of_transformers():
    text = Text(ModelFiles(DEFAULT_MODEL))
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    messages = [{"role": "user", "content": "Hi"}]
    expected_chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert chat(text, "Hi") == expected_chat

    prompt = text.encode("The three laws of thermodynamics say that")
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)[
        0
    ].tolist()
    (result,) = LLM(DEFAULT_MODEL, "float32").generate(prompt, max_tokens=40, temperature=0)
    tokens = result.token_ids
    assert prompt + tokens == expected
    assert streamed(text, prompt, tokens) == tokenizer.decode(tokens)


def test_tensors_at_odd_offsets_as_old_writers_left_them(tmp_path):
    model = save_model(tmp_path)
    data = (path := tmp_path / "model.safetensors").read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = (length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" "
    path.write_bytes(header + data[8 + length :])
    assert_agrees(load(tmp_path, 35), model)
