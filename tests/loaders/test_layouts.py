"""Whichever names and grouping a file gives the tensors, the model is the same."""

import re

import pytest
import safetensors.torch
import torch

from infini.loaders.files import ModelError
from tests.support.gguf_files import write_gguf
from tests.support.gguf_models import convert, saved
from tests.support.models import (
    ROUNDED,
    WIDE,
    assert_agrees,
    assert_same_weights,
    edit_json,
    formats,
    load,
    save_model,
    their_model,
)

ALL_CHOSEN = {**WIDE, "num_local_experts": 3, "num_experts_per_tok": 3}
"""Rounding cannot change which experts these choose."""


def rewrite(folder, change):
    path = folder / "model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load_file(path)), path, {"format": "pt"})


def test_a_tied_model_that_is_stored_only_as_its_head(tmp_path):
    model = save_model(tmp_path, tie_word_embeddings=True)
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    assert "model.embed_tokens.weight" not in safetensors.torch.load_file(
        tmp_path / "model.safetensors"
    )
    assert_agrees(load(tmp_path, 35), model)


@pytest.mark.parametrize("prefix", ["", "model.model."])
@pytest.mark.parametrize("is_tied", [True, False])
def test_names_with_a_prefix_less_or_more(prefix, is_tied, tmp_path):
    model = save_model(tmp_path, tie_word_embeddings=is_tied)
    head = "model.lm_head" if prefix else "lm_head"
    rewrite(
        tmp_path,
        lambda tensors: {
            name.replace("model.", prefix).replace("lm_head", head): tensor
            for name, tensor in tensors.items()
        },
    )
    assert torch.equal(their_model(tmp_path).lm_head.weight, model.lm_head.weight)
    assert_same_weights(load(tmp_path, 1).weights, model)


def test_a_tensor_under_two_names_is_refused(tmp_path):
    save_model(tmp_path)
    rewrite(tmp_path, lambda tensors: tensors | {"norm.weight": torch.ones(48)})
    with pytest.raises(ModelError, match=r"has norm.weight, .* under the name model.norm.weight"):
        load(tmp_path, 1)


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe", "granitemoe"])
def test_experts_as_transformers_holds_them_in_memory(architecture, tmp_path):
    model = save_model(tmp_path, architecture)
    published = set(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert published != set(model.state_dict())
    rewrite(tmp_path, lambda _: {name: t.float() for name, t in model.state_dict().items()})
    assert_same_weights(load(tmp_path, 1).weights, model)


def test_an_early_gguf_file_with_a_tensor_for_each_expert(tmp_path):
    model, metadata, tensors = convert(tmp_path, "mixtral")
    for name in [name for name in tensors if "_exps" in name]:
        for number, matrix in enumerate(tensors.pop(name)[1]):
            tensors[name.replace("_exps", f".{number}")] = matrix
    (path,) = write_gguf(tmp_path / "model.gguf", metadata, tensors)
    assert_same_weights(load(path, 1).weights, model)


@pytest.mark.parametrize("down", ["q6_k", "f16"])
def test_quantised_experts_stay_quantised(down, tmp_path):
    def format_of(name):
        return down if "down" in name else "q4_0"

    model, path = saved(tmp_path, "granitemoe", format_of=format_of, **ALL_CHOSEN)
    decoder = load(path, 35, dtype=None)
    _, gate_up, own_down = decoder.weights.layers[0].experts
    assert (gate_up.format, own_down.format) == ("q4_0", down)
    assert_same_weights(decoder.weights, model)
    assert_agrees(decoder, model, tolerance=ROUNDED)


def test_experts_of_two_formats_are_refused(tmp_path):
    def format_of(name):
        return "q8_0" if "up" in name else "q4_0"

    _, path = saved(tmp_path, "mixtral", format_of=format_of, **ALL_CHOSEN)
    message = "ffn_up_exps.weight: is in q8_0, after a matrix in q4_0, so it cannot be stacked"
    with pytest.raises(ModelError, match=message):
        load(path, 1)


def test_quantising_on_load_follows_llama_quantize_and_spares_the_router(tmp_path):
    save_model(tmp_path, "mixtral", num_local_experts=8, dtype=torch.bfloat16, **WIDE)
    layers = load(tmp_path, 1, None, "q4_k", pack=True).weights.layers
    assert [[matrix.format for matrix in layer.experts] for layer in layers] == [
        ["bf16", "q4_k", "q4_k"],
        ["bf16", "q4_k", "q6_k"],
    ]
    assert formats(layers[0].qkv + layers[0].attention_out) == ["q4_k", "q8_0", "q5_0"]


def test_quantising_experts_whose_rows_end_within_a_panel(tmp_path):
    model = save_model(tmp_path, "mixtral", **{**ALL_CHOSEN, "intermediate_size": 70})
    decoder = load(tmp_path, 35, None, "q8_0", pack=True)
    assert [matrix.format for matrix in decoder.weights.layers[0].experts] == ["f32", "q8_0", "f32"]
    assert_agrees(decoder, model, tolerance=5e-2)  # The weights are rounded too.


def in_fp8(tensors, pattern):
    """Returns the tensors to store, and the values that they stand for."""
    stored, exact = dict(tensors), dict(tensors)
    for name in filter(re.compile(pattern).search, tensors):
        scale = tensors[name].abs().max() / 448
        stored[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"], exact[name] = scale, stored[name].float() * scale
    return stored, exact


@pytest.mark.parametrize("architecture", ["mixtral", "phi3"])
def test_fp8_experts_and_fused_projections(architecture, tmp_path):
    save_model(tmp_path, architecture, **ALL_CHOSEN)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    stored, exact = in_fp8({name: t.clone() for name, t in tensors.items()}, r"experts|_proj")
    rewrite(tmp_path, lambda _: exact)
    model = their_model(tmp_path)
    rewrite(tmp_path, lambda _: stored)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    decoder = load(tmp_path, 35)
    layer = decoder.weights.layers[0]
    assert (layer.experts.down if layer.experts else layer.down[0][0]).format.startswith("fp8")
    assert_agrees(decoder, model)


@pytest.mark.parametrize(
    ("architecture", "pattern", "message"),
    [
        ("mixtral", r"experts\.[01]", r"experts.2.w1.weight is in floats, after a matrix in fp8"),
        ("granitemoe", "put_linear", "has all the experts in F8_E4M3, and quantised experts need"),
    ],
)
def test_quantised_experts_that_cannot_be_stacked(architecture, pattern, message, tmp_path):
    save_model(tmp_path, architecture, **ALL_CHOSEN)
    rewrite(tmp_path, lambda tensors: in_fp8(tensors, pattern)[0])
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(ModelError, match=message):
        load(tmp_path, 1)
