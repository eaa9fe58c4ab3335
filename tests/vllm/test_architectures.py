"""Tiny random decoders, which have the greedy tokens of transformers or are refused."""

import json

import pytest
import torch
import transformers
import vllm
from safetensors.torch import save_file
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from vllm.lora.request import LoRARequest

from tests.support.models import GRANITE_4, LONGROPE, QWEN_3_5, YARN, save_model
from tests.vllm.architectures import (
    HEAD,
    IN_CHUNKS,
    UNGROUPED,
    WINDOW,
    assert_runs,
    eager_reference,
)
from tests.vllm.engines import assert_agrees, assert_greedy, engine, random_prompts

pytestmark = pytest.mark.usefixtures("quick_starts")

_DECODERS = {
    "bloom": UNGROUPED,
    "cohere": {},
    "falcon": {"num_key_value_heads": 1},
    "gemma": HEAD,
    "gemma2": WINDOW | HEAD | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 20},
    "gemma3_text": {},
    "gemma4_text": WINDOW
    | HEAD
    | {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 260,
        "hidden_size_per_layer_input": 16,
    },
    "glm4": HEAD | {"pad_token_id": None, "partial_rotary_factor": 1.0},
    "gpt2": UNGROUPED,
    "gpt_neox": UNGROUPED | {"rotary_pct": 0.5},
    "gptj": UNGROUPED | {"rotary_dim": 8},
    "granite": {},
    "llama": {},
    "mistral": WINDOW,
    "nemotron": HEAD,
    "olmo": {},
    "olmo2": {},
    "opt": UNGROUPED | {"ffn_dim": 70, "word_embed_proj_dim": 48},
    "phi": UNGROUPED,
    "qwen2": {},
    "qwen3": HEAD | {"rope_parameters": YARN},
    "smollm3": {"pad_token_id": None},
    "stablelm": {"partial_rotary_factor": 0.5},
    "starcoder2": WINDOW,
}
_REFUSED = {
    "deepseek_v32": {"num_key_value_heads": 4},
    "olmo_hybrid": {"layer_types": ["linear_attention", "full_attention"], "pad_token_id": None},
}


@pytest.mark.parametrize("architecture", _DECODERS)
def test_a_decoder_has_the_tokens_of_transformers(tmp_path, architecture):
    save_model(tmp_path, architecture, **_DECODERS[architecture])
    assert {"quantized_linear", "paged_attention"} <= assert_runs(tmp_path)


def test_phi3_uses_its_long_factors(tmp_path):
    """vLLM uses them from the first token, and transformers only once a sequence is long."""
    save_model(tmp_path, "phi3", rope_parameters=LONGROPE)
    assert_runs(tmp_path, lengths=(25, 30, 40))


def test_cohere2_has_the_window_that_vllm_gives_it(tmp_path):
    save_model(tmp_path, "cohere2", layer_types=["sliding_attention", "full_attention"], **WINDOW)
    assert_runs(tmp_path, eager_reference(tmp_path, sliding_window=WINDOW["sliding_window"] + 1))


@pytest.mark.parametrize("architecture", _REFUSED)
def test_layers_that_have_no_kernel_are_refused_before_the_weights_are_read(tmp_path, architecture):
    save_model(tmp_path, architecture, **_REFUSED[architecture])
    (tmp_path / "model.safetensors").unlink()
    with (
        pytest.raises(NotImplementedError, match=r"no kernels for (its kind of recurrent|sparse)"),
        engine(tmp_path),
    ):
        pass


def test_attention_that_the_kernel_lacks_is_refused(tmp_path):
    save_model(tmp_path, "mistral", rswa_window=8)
    with pytest.raises(NotImplementedError, match="R-SWA not supported"), engine(tmp_path):
        pass


def test_a_kind_of_cache_that_the_kernel_lacks_is_refused(tmp_path):
    save_model(tmp_path, "mistral")
    refusal = pytest.raises(ValueError, match=r"--kv-cache-dtype needs one of .* got fp8_per")
    with refusal, engine(tmp_path, kv_cache_dtype="fp8_per_token_head"):
        pass


def test_fourier_rotations_use_their_own_table(tmp_path):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.rotary_embedding.fope import FourierRotaryEmbedding

    save_model(tmp_path, "mistral")
    with engine(tmp_path) as llm, set_current_vllm_config(llm.llm_engine.vllm_config):
        layer = FourierRotaryEmbedding(8, 8, 64, 10.0, True, torch.float32, False, 2, 4, True, 0.5)
    for parameter in layer.parameters():
        parameter.data.normal_()
    inputs = torch.arange(5), torch.randn(5, 32), torch.randn(5, 16)
    expected = layer.forward_native(*inputs)
    torch.testing.assert_close(layer(*inputs), expected)


def test_rotations_have_any_number_of_sections(tmp_path):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding

    save_model(tmp_path, "mistral")
    with engine(tmp_path) as llm, set_current_vllm_config(llm.llm_engine.vllm_config):
        layers = [
            MRotaryEmbedding(8, 8, 64, 10.0, True, torch.float32, sections)
            for sections in ([1, 2, 1], [1, 1, 1, 1])
        ]
    for layer in layers:
        positions = torch.arange(5 * len(layer.mrope_section)).view(-1, 5)
        inputs = positions, torch.randn(5, 32), torch.randn(5, 16)
        expected = layer.forward_native(*inputs)
        torch.testing.assert_close(layer(*inputs), expected)


def _to_int8(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round() * scale


@pytest.mark.parametrize(
    ("kind", "rounded", "tolerance"),
    [
        pytest.param("int8_per_token_head", _to_int8, 0.01, marks=pytest.mark.short),
        ("fp8", lambda x: x.to(torch.float8_e4m3fn).float(), 0.04),
        ("fp8_e5m2", lambda x: x.to(torch.float8_e5m2).float(), 0.1),
    ],
    ids=["int8", "e4m3", "e5m2"],
)
def test_an_8_bit_cache_only_rounds_keys_and_values(tmp_path, kind, rounded, tolerance):
    """The tolerance lets a few values round the other way. With no rounding, the distance is over
    three times as large."""

    def attend(module, query, key, value, *others, **keywords):
        inputs = query, rounded(key), rounded(value)
        return sdpa_attention_forward(module, *inputs, *others, **keywords)

    save_model(tmp_path, "mistral", sliding_window=None)
    transformers.AttentionInterface.register("rounded", attend)
    model = eager_reference(tmp_path)
    model.set_attn_implementation("rounded")
    with engine(tmp_path, kv_cache_dtype=kind, **IN_CHUNKS) as llm:
        assert_agrees(llm, model, tolerance=tolerance)


_ADAPTED = ["q_proj", "v_proj", "up_proj", "down_proj", "in_proj", "out_proj"]


def _save_adapter(folder, model, rank=8, alpha=16):
    """Also adds the adapter to the model's weights."""
    tensors = {}
    for name, layer in model.named_modules():
        if name.endswith(tuple(_ADAPTED)):
            a, b = torch.randn(rank, layer.in_features), torch.randn(layer.out_features, rank)
            tensors[f"base_model.model.{name}.lora_A.weight"] = a / 8
            tensors[f"base_model.model.{name}.lora_B.weight"] = b / 8
            layer.weight.data += alpha / rank * b @ a / 64
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"r": rank, "lora_alpha": alpha, "target_modules": _ADAPTED}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def test_adapters_of_experts_are_refused(tmp_path):
    save_model(tmp_path, GRANITE_4)
    refusal = pytest.raises(NotImplementedError, match="--lora-target-modules")
    with refusal, engine(tmp_path, enable_lora=True):
        pass


@pytest.mark.parametrize("architecture", ["llama", "mistral", QWEN_3_5, GRANITE_4])
def test_an_adapter_changes_only_the_requests_that_ask_for_it(tmp_path, architecture):
    save_model(tmp_path, architecture)
    plain, adapted = eager_reference(tmp_path), eager_reference(tmp_path)
    _save_adapter(tmp_path / "adapter", adapted)
    adapter, prompts = LoRARequest("adapter", 1, str(tmp_path / "adapter")), random_prompts()
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    greedy = vllm.SamplingParams(temperature=0, max_tokens=10, ignore_eos=True)
    targets = _ADAPTED if architecture == GRANITE_4 else None  # It has experts.
    with engine(tmp_path, enable_lora=True, lora_target_modules=targets, **IN_CHUNKS) as llm:
        results = llm.generate(inputs, greedy, lora_request=[adapter, None, adapter])
    for model, prompt, result in zip((adapted, plain, adapted), prompts, results, strict=True):
        assert_greedy(model, prompt, result.outputs[0].token_ids)
