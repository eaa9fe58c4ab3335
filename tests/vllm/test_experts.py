"""Tiny random mixtures of experts, against transformers."""

import pytest

from tests.support.models import save_model
from tests.vllm.architectures import HEAD, UNGROUPED, WINDOW, assert_runs

pytestmark = pytest.mark.usefixtures("quick_starts")

_CHOICE = {"num_experts_per_tok": 3, "moe_intermediate_size": 20}
_SHARED = _CHOICE | {"n_routed_experts": 8, "n_shared_experts": 1, "routed_scaling_factor": 1.5}
_DEEPSEEK = _SHARED | {
    **UNGROUPED,
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
}
_SOFTMAX, _SIGMOID = {"fused_moe", "topk_softmax"}, {"fused_moe", "topk_sigmoid"}
_MIXTURES = {
    "deepseek_v2": (_DEEPSEEK | {"topk_method": "group_limited_greedy"}, {"fused_moe"}),
    "deepseek_v3": (
        _DEEPSEEK | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
        {"fused_moe"},
    ),
    "ernie4_5_moe": (_CHOICE | {"moe_num_experts": 6, "moe_k": 3}, _SOFTMAX),
    "glm4_moe": (_SHARED | HEAD | {"partial_rotary_factor": 1.0}, _SIGMOID),
    "gpt_oss": (WINDOW | HEAD | {"num_local_experts": 6}, {"topk_softmax"}),
    "mixtral": ({}, _SOFTMAX),
    "olmoe": (UNGROUPED | {"num_experts": 6, "num_experts_per_tok": 3}, _SOFTMAX),
    "qwen2_moe": (_CHOICE | {"num_experts": 6, "shared_expert_intermediate_size": 24}, _SOFTMAX),
    "qwen3_moe": ({}, _SOFTMAX),
}
"""The settings of each, and the operators that it must reach."""


@pytest.mark.short
def test_every_kind_of_layer_runs_on_our_kernels(tmp_path):
    save_model(tmp_path, "granitemoeshared", num_local_experts=6, shared_intermediate_size=32)
    assert assert_runs(tmp_path) >= _SOFTMAX | {
        *("quantized_linear", "rms_norm", "rotary_embedding", "silu_and_mul"),
        *("reshape_and_cache_flash", "paged_attention", "sample_tokens"),
    }


@pytest.mark.parametrize("architecture", _MIXTURES)
def test_a_mixture_has_the_tokens_of_transformers(tmp_path, architecture):
    settings, operators = _MIXTURES[architecture]
    save_model(tmp_path, architecture, **settings)
    assert operators <= assert_runs(tmp_path)


def test_llama4_weights_its_inputs_and_attends_in_chunks(tmp_path):
    """Its attention makes new tables in every step, which a recording would not see."""
    settings = {"attention_chunk_size": 32, "no_rope_layers": [1, 0], "num_local_experts": 4}
    save_model(tmp_path, "llama4_text", intermediate_size_mlp=64, **settings, **HEAD)
    assert "fused_moe" in assert_runs(tmp_path, is_recorded=False)
