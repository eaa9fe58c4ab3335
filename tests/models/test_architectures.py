"""Each architecture and rotary scaling against transformers, from both kinds of file."""

import json

import numpy as np
import pytest
import torch
import transformers

from infini.loaders import checkpoint
from infini.loaders.config import read_config
from infini.loaders.sources import open_model
from tests.support.gguf_models import saved
from tests.support.models import (
    LONGROPE,
    SIZES,
    USUAL,
    YARN,
    assert_agrees,
    edit_json,
    load,
    save_model,
    their_model,
)

GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 3e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
STATED_YARN = {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False, "attention_factor": 0.8}
MODELS = {
    "granite": {"attention_bias": True, "mlp_bias": True},
    "granitemoe": {"tie_word_embeddings": True},
    "mixtral": {},
    "qwen3_moe": {"norm_topk_prob": True, "head_dim": 16},
    "qwen3_moe-dense-layer": {"norm_topk_prob": True, "mlp_only_layers": [0], "fuses": True},
    # A GGUF file has neither the scalar nor the pattern.
    "gemma3_text": {
        "query_pre_attn_scalar": 12,
        "sliding_window_pattern": 6,
        "num_hidden_layers": 6,
        "rope_parameters": GEMMA_ROPES,
        "final_logit_softcapping": 3.0,
    },
    "phi3": {"sliding_window": 7},
    "phi3-partial": {"hidden_size": 64, "partial_rotary_factor": 0.75, "tie_word_embeddings": True},
    "qwen2-yarn": {"rope_parameters": YARN},
    "llama-yarn": {"rope_parameters": YARN | STATED_YARN},
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_those_of_transformers(name, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_PIECE_ELEMENTS", 1000)
    model, path = saved(tmp_path, name.partition("-")[0], **MODELS[name])
    assert_agrees(load(tmp_path, 35, pack=True), model)
    assert_agrees(load(path, 35), model)


@pytest.mark.parametrize("stated", [True, False, None])
def test_norm_topk_prob(stated, tmp_path):
    save_model(tmp_path, "qwen3_moe")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["norm_topk_prob"]
    config |= {} if stated is None else {"norm_topk_prob": stated}
    (tmp_path / "config.json").write_text(json.dumps(config))
    decoder = load(tmp_path, 35, pack=True)
    assert decoder.config.routing.renormalises == bool(stated)
    assert_agrees(decoder, their_model(tmp_path))


@pytest.mark.parametrize("architecture", ["granitemoe", "gemma3_text"])
def test_bfloat16(architecture, tmp_path):
    # With every expert chosen, rounding cannot change the choice.
    model = save_model(tmp_path, architecture, dtype=torch.bfloat16, num_experts_per_tok=6)
    assert_agrees(load(tmp_path, 35, dtype=None, pack=True), model, tolerance=5e-2)


def test_a_long_sequence_has_longropes_long_factors_at_all_positions(tmp_path):
    model, path = saved(tmp_path, "phi3", rope_parameters=LONGROPE, **MODELS["phi3-partial"])
    for source in (tmp_path, path):
        decoder = load(source, 35)
        assert [decoder.model.rotary.regime(length) for length in (1, 24, 25, 35)] == [0, 0, 1, 1]
        assert_agrees(decoder, model, prompt_length=21, steps=3)
        assert_agrees(load(source, 35), model, prompt_length=25, steps=10)
        assert_agrees(load(source, 24), model, prompt_length=21, steps=3)


@pytest.mark.parametrize("name", ["su", "yarn", "longrope"])
def test_phi_3_as_it_was_published(name, tmp_path):
    save_model(tmp_path, "phi3")
    scaling = {"type": name, **{key: LONGROPE[key] for key in ("short_factor", "long_factor")}}
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_scaling=scaling, rope_theta=500)
    assert_agrees(load(tmp_path, 35), their_model(tmp_path), prompt_length=25, steps=2)


def test_yarn_extends_a_context_that_is_stated_before_scaling(tmp_path):
    _, path = saved(tmp_path, "qwen2", rope_parameters=YARN, max_position_embeddings=256)
    assert [read_config(open_model(str(each))).context for each in (tmp_path, path)] == [1024] * 2


def test_the_text_part_of_a_multimodal_gemma(tmp_path):
    torch.manual_seed(0)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 8}
    # As published, with the rope keys of transformers 4.
    text = {**SIZES, **USUAL["gemma3_text"], "rope_local_base_freq": 50}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    config = transformers.Gemma3Config(
        text_config=dict(text), vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.2)
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", text_config=text)
    assert_agrees(load(tmp_path, 35), their_model(tmp_path))


def test_the_largest_gemma_scales_its_scores_as_llama_cpp_assumes(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 62}
    _, path = saved(tmp_path, "gemma3_text", query_pre_attn_scalar=16 // 4, **sizes)
    scales = [read_config(open_model(str(each))).attention_scale for each in (tmp_path, path)]
    np.testing.assert_equal(scales, [0.5, 0.5])


@pytest.mark.parametrize("name", ["granitemoe", "gemma3_text"])
def test_a_token_has_the_same_bits_alone_and_among_others(name, tmp_path):
    save_model(tmp_path, name, **MODELS[name])
    tokens = list(range(100, 135))
    whole, decoder = load(tmp_path, 35, pack=True).feed(tokens, 35), load(tmp_path, 35, pack=True)
    np.testing.assert_array_equal(np.vstack([decoder.feed([token]) for token in tokens]), whole)
