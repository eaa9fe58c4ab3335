"""Models with recurrent layers against transformers, from both kinds of file."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import infini
from infini.loaders import checkpoint
from infini.loaders.config import read_config, read_dtype
from infini.loaders.files import ModelError
from infini.loaders.sources import open_model
from infini.models import kv_cache
from tests.support.checkpoints import save_quantized
from tests.support.gguf_files import write_gguf
from tests.support.gguf_models import convert, name_of, saved
from tests.support.models import (
    FULL,
    GRANITE_4,
    LINEAR,
    QWEN_3_5,
    QWEN_3_5_MOE,
    ROUNDED,
    SIZES,
    USUAL,
    WIDE,
    YARN,
    assert_agrees,
    draw_parameters,
    edit_json,
    formats,
    load,
    save_model,
    their_model,
)

DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}
ROPE = {"position_embedding_type": "rope"}
MODELS = {
    "qwen": (QWEN_3_5, {}),
    "qwen-fused": (QWEN_3_5, {"fuses": True, "attention_bias": True, "rope_parameters": YARN}),
    "qwen-experts": (QWEN_3_5_MOE, {"tie_word_embeddings": True}),
    "granite": (GRANITE_4, {}),
    "granite-dense": (GRANITE_4, {**DENSE, "mamba_conv_bias": False, "mamba_proj_bias": True}),
    "granite-rope": (GRANITE_4, {**ROPE, "attention_bias": True}),
    "granite-only-mamba": (GRANITE_4, {"layer_types": [LINEAR] * 3}),
    "granite-only-attention": (GRANITE_4, {**ROPE, **DENSE, "layer_types": [FULL] * 3}),
    "granite-only-attention-experts": (GRANITE_4, {**ROPE, "layer_types": [FULL] * 3}),
}
WIDE_QWEN = {**WIDE, "linear_num_value_heads": 16, "linear_value_head_dim": 16}
"""A block of a K-quant spans all the value heads."""


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_those_of_transformers(name, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_PIECE_ELEMENTS", 1000)
    architecture, changes = MODELS[name]
    model, path = saved(tmp_path, architecture, **changes)
    assert_agrees(load(tmp_path, 35, pack=True), model)
    assert_agrees(load(path, 35, pack=True), model)


@pytest.mark.parametrize("architecture", [QWEN_3_5, GRANITE_4])
def test_the_first_token_reaches_the_last_through_the_state_alone(architecture, tmp_path):
    """Otherwise the random models would pass with a state that is lost or read wrongly."""
    save_model(tmp_path, architecture, layer_types=[LINEAR] * 3)
    logits = [load(tmp_path, 35, pack=True).feed([first, *range(20)]) for first in (50, 51)]
    assert abs(logits[0] - logits[1]).max() > 1e-3 * abs(logits[0]).max()


@pytest.mark.parametrize("architecture", [QWEN_3_5, GRANITE_4])
def test_the_pools_have_the_stated_sizes(architecture, tmp_path):
    save_model(tmp_path, architecture)
    decoder = load(tmp_path, 1, pack=True)
    first, pages, last = kv_cache.allocate(decoder.config, decoder.weights, "int8", 3, states=5)
    assert sum(pool.nbytes for pool in (*first, *last)) == 5 * kv_cache.state_bytes(decoder.config)
    size = kv_cache.page_bytes(decoder.config, decoder.weights, "int8")
    assert sum(pool.nbytes for pool in pages.tensors.values()) == 3 * size


def test_an_int8_cache_leaves_the_biases_of_a_recurrent_layer_alone(tmp_path):
    save_model(tmp_path, GRANITE_4, **ROPE, attention_bias=True, mamba_proj_bias=True)
    decoder = load(tmp_path, 1, pack=True)
    first, attending, _ = kv_cache.suit_weights(decoder.config, decoder.weights, "int8").layers
    assert attending.key_bias is not None
    np.testing.assert_array_equal(first.qkv[0][1], decoder.weights.layers[0].qkv[0][1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "changes", "dtype", "tolerance"),
    [(QWEN_3_5, {}, "bfloat16", 5e-2), (GRANITE_4, DENSE, "float16", 1e-2)],
)
def test_sixteen_bits(architecture, changes, dtype, tolerance, tmp_path):
    model = save_model(tmp_path, architecture, dtype=getattr(torch, dtype), spread=0.1, **changes)
    decoder = load(tmp_path, 35, dtype=None, pack=True)
    assert decoder.weights.dtype.name == dtype
    assert_agrees(decoder, model, tolerance=tolerance)


def test_quantised_value_heads_are_put_back_in_order(tmp_path):
    def format_of(name):
        return "q4_k" if "ssm_out" in name else "q8_0"

    sizes = {**WIDE_QWEN, "num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
    model, path = saved(tmp_path, QWEN_3_5, format_of=format_of, fuses=True, **sizes)
    decoder = load(path, 35, dtype=None, pack=True)
    ours, theirs = decoder.weights.layers[0], model.model.layers[0].linear_attn
    inputs = [getattr(theirs, f"in_proj_{role}") for role in ("qkv", "z", "b", "a")]
    for ((weight, _),), modules in ((ours.qkv, inputs), (ours.attention_out, [theirs.out_proj])):
        expected = np.vstack([module.weight.data for module in modules])
        np.testing.assert_allclose(infini.dequantize(weight), expected, rtol=0, atol=1e-7)
    assert formats(ours.qkv + ours.attention_out) == ["q8_0", "q4_k"]
    assert_agrees(decoder, model, tolerance=ROUNDED)


@pytest.mark.slow
def test_a_gptq_checkpoint_that_keeps_its_gates_in_floats(tmp_path):
    def settings_of(name):
        return None if name.endswith(("in_proj_a", "in_proj_b")) else {}

    config = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    model = save_quantized(tmp_path, config, settings_of, QWEN_3_5, linear_value_head_dim=16)
    decoder = load(tmp_path, 35, dtype=None, pack=True)
    assert formats(decoder.weights.layers[0].qkv) == ["uint4_g32_float16", "f32"]
    assert_agrees(decoder, model, tolerance=ROUNDED)


def test_quantising_on_load_chooses_the_types_of_llama_quantize(tmp_path):
    def layers(architecture, **changes):
        save_model(tmp_path / architecture, architecture, **changes)
        return load(tmp_path / architecture, 1, None, "q4_k", pack=True).weights.layers

    first, _, last = layers(QWEN_3_5_MOE, **WIDE_QWEN, shared_expert_intermediate_size=256)
    assert [formats(first.qkv), formats(last.qkv)] == [["q4_k"], ["q6_k", "q4_k"]]
    assert formats(first.down + last.down + last.shared_router) == ["q4_k", "q6_k", "f32"]
    # The one attention layer is the last of those that have a value projection.
    _, attending, last = layers(GRANITE_4, **WIDE)
    assert [formats(attending.qkv), formats(last.qkv)] == [["q4_k", "q6_k"], ["q4_k"]]


@pytest.mark.parametrize(("name", "is_tied"), [("qwen3_5", True), ("qwen3_5_moe", False)])
def test_qwen_as_it_is_published(name, is_tied, tmp_path):
    torch.manual_seed(0)
    text = {**SIZES, **USUAL[f"{name}_text"], "tie_word_embeddings": is_tied}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, "mrope_interleaved": True}
    text["rope_parameters"] |= {"mrope_section": [1, 1, 0], "partial_rotary_factor": 0.25}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    config = transformers.AutoConfig.for_model(
        name, text_config=dict(text), vision_config=vision, tie_word_embeddings=is_tied
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    draw_parameters(model, 0.2)
    model.save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(path := tmp_path / "model.safetensors")
    assert {"model.language_model.norm.weight", "model.visual.pos_embed.weight"} < set(tensors)
    safetensors.torch.save_file(tensors | {"mtp.fc.weight": torch.ones(48, 96)}, path)
    text |= {"dtype": "bfloat16", "mtp_num_hidden_layers": 1, "attn_output_gate": True}
    edit_json(tmp_path / "config.json", text_config=text, dtype=None)
    assert_agrees(load(tmp_path, 35, pack=True), their_model(tmp_path))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto").dtype
    assert f"torch.{read_dtype(open_model(str(tmp_path)))}" == str(theirs)


def test_granite_as_it_is_published(tmp_path):
    save_model(tmp_path, GRANITE_4)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["time_step_limit"], config["rope_parameters"]
    config |= {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_scaling": None}))
    assert_agrees(load(tmp_path, 35, pack=True), their_model(tmp_path))


def test_a_gguf_file_with_an_interval_and_a_block_for_drafts(tmp_path):
    model, metadata, tensors = convert(tmp_path, QWEN_3_5)
    del metadata["qwen35.attention.recurrent_layers"]
    keys = {"full_attention_interval": 2, "block_count": 4, "nextn_predict_layers": 1}
    metadata |= {f"qwen35.{key}": value for key, value in keys.items()}
    tensors["blk.3.nextn.enorm.weight"] = tensors["blk.3.attn_norm.weight"] = ones(48)
    (path,) = write_gguf(tmp_path / "model.gguf", metadata, tensors, "qwen35")
    assert_agrees(load(path, 35, pack=True), model)


@pytest.mark.parametrize(
    ("architecture", "changes", "name"),
    [
        (QWEN_3_5_MOE, {}, "ffn_gate_inp_shexp"),
        (GRANITE_4, {"mamba_n_groups": 1}, "ssm_norm"),
    ],
)
def test_llama_quantize_drops_a_leading_axis_of_one(architecture, changes, name, tmp_path):
    model, metadata, tensors = convert(tmp_path, architecture, **changes)
    _, (tensors[f"blk.0.{name}.weight"],) = tensors[f"blk.0.{name}.weight"]
    (path,) = write_gguf(tmp_path / "model.gguf", metadata, tensors, name_of(model.config))
    assert_agrees(load(path, 35, pack=True), model)


@pytest.mark.parametrize("limit", [[0.0, 0.5], [0.01, {"__float__": "Infinity"}], 3])
def test_a_limit_on_the_time_step_is_refused(limit, tmp_path):
    (tmp_path / "model.safetensors").touch()
    config = {**SIZES, **USUAL[GRANITE_4], "model_type": GRANITE_4, "time_step_limit": limit}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="'time_step_limit' needs to be from 0 to infinity"):
        read_config(open_model(str(tmp_path)))


def test_a_gate_that_only_vllm_would_apply_is_refused(tmp_path):
    (tmp_path / "model.safetensors").touch()
    config = {**SIZES, **USUAL[QWEN_3_5], "model_type": QWEN_3_5, "output_gate_type": "swish"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_config(open_model(str(tmp_path))).recurrence.layers == {0, 2}
    edit_json(tmp_path / "config.json", output_gate_type="sigmoid")
    with pytest.raises(ModelError, match="'output_gate_type' needs one of silu, swish"):
        read_config(open_model(str(tmp_path)))


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    names = {"qwen35": QWEN_3_5, "granitehybrid": GRANITE_4}
    return {key: convert(tmp_path_factory.mktemp(key), name)[1:] for key, name in names.items()}


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("qwen35", {"ssm.group_count": 4}, "group_count' needs to divide the 6 heads, got 4"),
        ("qwen35", {"ssm.time_step_rank": 5}, "rank' needs to divide the 72 channels, got 5"),
        ("qwen35", {"attention.recurrent_layers": [True]}, "or one for each of the 3 blocks"),
        ("qwen35", {"nextn_predict_layers": 3}, "layers' needs a whole number from 0 to 2"),
        ("qwen35", {"blk.3.attn_norm.weight": ones(48)}, "has no place in a qwen35 model of 3"),
        ("qwen35", {"blk.0.ssm_a": ones(6)}, "blk.0.ssm_a: needs negative numbers, got 1.0"),
        ("granitehybrid", {"blk.2.ssm_d": ones(8)}, r"ssm_d: has shape \(8,\), and"),
        ("granitehybrid", {"attention.head_count_kv": [0, 2, 4]}, "same wherever a layer attends"),
        ("granitehybrid", {"ssm.dt_b_c_rms": True}, "dt_b_c_rms' needs to be absent"),
        ("granitehybrid", {"nextn_predict_layers": 1}, "layers' needs to be absent"),
        (
            "qwen35",
            {"blk.0.ssm_conv1d.weight": ones(104, 1, 4)},
            r"ssm_conv1d.weight: has shape \(104, 1, 4\), and",
        ),
    ],
)
def test_a_bad_gguf_file_is_refused(architecture, changes, message, originals, tmp_path):
    metadata, tensors = map(dict, originals[architecture])
    for name, value in changes.items():
        if name.startswith("blk."):
            tensors[name] = value
        else:
            metadata[f"{architecture}.{name}"] = value
    (path,) = write_gguf(tmp_path / "model.gguf", metadata, tensors, architecture)
    with pytest.raises(ModelError, match=message):
        load(path, 1, pack=True)
