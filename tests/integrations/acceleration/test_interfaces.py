"""Models that no list names gain through transformers' interfaces."""

import logging

import pytest
import torch
import transformers
from torch.nn import functional
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import infini
from infini.integrations.acceleration import attention
from tests.support.acceleration import (
    EXPERTS,
    T5,
    WHISPER,
    assert_close,
    assert_log_is_true,
    assert_same_output,
    compare,
    make_model,
    make_pair,
    operators_run,
    padding,
    tokens,
)

SDPA, FLASH = attention.OPERATORS
PADDED = padding(right=(0, 6))


def logged_pair(caplog, *arguments, **settings):
    with caplog.at_level(logging.INFO, "infini"):
        return make_pair(*arguments, **settings)


def test_vit(caplog):
    pair = logged_pair(caplog, "vit", transformers.AutoModel, image_size=8, patch_size=4)
    counts = compare(*pair, pixel_values=torch.randn(2, 3, 8, 8))
    assert (counts["conv2d"], counts[SDPA], counts["fused_linear"]) == (1, 2, 6)
    assert_log_is_true(caplog, set(counts))


def test_a_convolution_keeps_channels_last():
    layer = infini.accelerate(torch.nn.Conv2d(3, 4, 1))
    x = torch.randn(2, 3, 5, 5).to(memory_format=torch.channels_last)
    assert layer(x).is_contiguous(memory_format=torch.channels_last)


def test_whisper(caplog):
    pair = logged_pair(caplog, "whisper", transformers.AutoModel, **WHISPER)
    counts = compare(*pair, input_features=torch.randn(2, 8, 20), decoder_input_ids=tokens())
    assert (counts["conv1d"], counts[SDPA]) == (2, 6)
    assert_log_is_true(caplog, set(counts))


@pytest.mark.parametrize("mask", [padding(), PADDED, padding(left=(0, 13))])
def test_t5_with_its_position_bias(mask):
    stock, ours = make_pair("t5", transformers.AutoModelForSeq2SeqLM, **T5)
    if ours.config._attn_implementation != "sdpa":
        pytest.skip("in this version of transformers, T5 is not on the interface")
    inputs = {"input_ids": tokens(), "attention_mask": mask}
    counts = compare(stock, ours, **inputs, decoder_input_ids=tokens(length=5))
    # The encoder makes a call for each length. Only transformers serves a sequence with no tokens.
    encoder = 2 * len(mask.sum(1).unique())
    assert (counts[SDPA], counts["rms_norm"]) == (4 + encoder if mask.any(1).all() else 2, 12)
    settings = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    steps = (m.generate(**inputs, **settings, decoder_start_token_id=0) for m in (ours, stock))
    assert_close(*(torch.stack(each.logits) for each in steps))


@pytest.mark.parametrize("architecture", ["granitemoe", "mixtral"])
def test_experts_and_their_router(architecture, caplog):
    stock, ours = logged_pair(caplog, architecture, **EXPERTS)
    counts = compare(stock, ours, input_ids=tokens(), attention_mask=PADDED)
    assert (counts["fused_moe"], counts["rms_norm"], counts["linear"]) == (2, 5, 11)
    assert counts["rotary_embedding"] == 2  # Their attention is a copy of Llama's.
    assert_log_is_true(caplog, set(counts))


def test_attention_that_rotates_in_another_way_keeps_its_rotation():
    counts = compare(*make_pair("cohere"), input_ids=tokens())
    assert (counts["rotary_embedding"], counts[SDPA], counts["layer_norm"]) == (0, 2, 3)


def test_experts_that_are_left_come_first_in_the_log(caplog):
    _, model = logged_pair(caplog, "gpt_oss", **EXPERTS, head_dim=12)
    held = sum(weight.numel() for name, weight in model.named_parameters() if "experts" in name)
    share = f"{held / model.num_parameters():.1%} of the weights"
    first = next(message for message in caplog.messages if "left" in message)
    assert first == f"accelerate: left 2 GptOssExperts: its experts have biases ({share})"


def test_a_layer_that_is_only_read_is_logged_as_left(caplog):
    sizes = {"conv_dim": (8,), "conv_stride": (2,), "conv_kernel": (3,)}
    _, model = logged_pair(caplog, "wavlm", transformers.AutoModel, hidden_size=64, **sizes)
    layer = infini.accelerate(model, quantize="q8_0").encoder.layers[0]
    assert type(layer.attention.q_proj.weight) is torch.nn.Parameter
    assert type(layer.feed_forward.intermediate_dense.weight) is not torch.nn.Parameter
    assert "left 8 Linear: its parent uses its weights and does not call it" in caplog.text


def test_the_log_of_a_quantised_model_is_true(caplog):
    model = make_model("gpt2", hidden_size=64, tie_word_embeddings=False)
    with caplog.at_level(logging.INFO, "infini"):
        infini.accelerate(model, quantize="q8_0")
    assert "Embedding" in assert_log_is_true(caplog, set(operators_run(model, tokens())[1]))


def test_an_attention_modules_config_passes_for_the_models():
    model = infini.accelerate(make_model("phi"))
    config = model.model.layers[0].self_attn.config
    assert isinstance(config, type(model.config))
    assert (config, repr(config)) == (model.config, repr(model.config))
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("architecture", ["llama", "phi"])
@pytest.mark.parametrize("is_registered", [False, True])
def test_a_patched_sdpa_is_obeyed(architecture, is_registered, monkeypatch):
    pair = make_pair(architecture)
    if is_registered:
        table = ALL_ATTENTION_FUNCTIONS._global_mapping
        monkeypatch.setitem(table, "sdpa", lambda _, q, *rest, **more: (q.transpose(1, 2), None))
    else:
        monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda q, *_, **more: q)
    assert_same_output(*pair, tokens())
