"""Tiny random mixtures of experts, against transformers."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import gelu, relu, silu

from infini import quantize
from tests.support.models import save_model
from tests.vllm.architectures import HEAD, UNGROUPED, WINDOW, assert_runs, eager_reference
from tests.vllm.engines import assert_greedy, random_prompts
from tests.vllm.servers import GRACE, serve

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
        {"fused_moe", "grouped_topk"},
    ),
    "ernie4_5_moe": (_CHOICE | {"moe_num_experts": 6, "moe_k": 3}, _SOFTMAX),
    "glm4_moe": (_SHARED | HEAD | {"partial_rotary_factor": 1.0}, _SIGMOID),
    "gpt_oss": (WINDOW | HEAD | {"num_local_experts": 6}, {"topk_softmax"}),
    "granitemoe": ({}, _SOFTMAX),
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
    weights = load_file(path := tmp_path / "model.safetensors")
    # Some routers' biases are buffers, which are still zero.
    weights = {
        x: w.clone().normal_(0, 0.2) if "correction" in x else w.clone() for x, w in weights.items()
    }
    save_file(weights, path)
    assert operators <= assert_runs(tmp_path)


def test_llama4_weights_its_inputs_and_attends_in_chunks(tmp_path):
    """Its attention makes new tables in every step, which a recording would not see."""
    settings = {"attention_chunk_size": 32, "no_rope_layers": [1, 0], "num_local_experts": 4}
    save_model(tmp_path, "llama4_text", intermediate_size_mlp=64, **settings, **HEAD)
    assert "fused_moe" in assert_runs(tmp_path, is_recorded=False)


@pytest.mark.parametrize(
    ("architecture", "flags"), [("gpt_oss", []), ("glm4_moe", ["--enable-expert-parallel"])]
)
def test_two_processes_split_each_expert_or_share_them_out(tmp_path, architecture, flags):
    save_model(tmp_path, architecture, **_MIXTURES[architecture][0], intermediate_size=72)
    model, prompts = eager_reference(tmp_path), random_prompts()
    sizes = ["--dtype=float32", "--kv-cache-memory-bytes=16M", "--max-num-seqs=8"]
    with serve(tmp_path, "--tensor-parallel-size=2", *flags, *sizes, GRACE) as server:
        choices = server.complete(prompts, logprobs=0).choices
    for prompt, choice in zip(prompts, choices, strict=True):
        assert_greedy(model, prompt, choice.token_ids, choice.logprobs.token_logprobs)


def _gated(function):
    return lambda x: function(*x.chunk(2, -1))


def _clamped(alpha, beta):
    return _gated(
        lambda x, up: (x := x.clamp(max=1)) * (alpha * x).sigmoid() * (up.clamp(-1, 1) + beta)
    )


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("kind", "limit", "function"),
    [
        ("silu", None, _gated(lambda x, up: silu(x) * up)),
        ("gelu", None, _gated(lambda x, up: gelu(x) * up)),
        ("gelu_tanh", None, _gated(lambda x, up: gelu(x, approximate="tanh") * up)),
        ("silu", 1.0, _clamped(1, 0)),
        ("swigluoai_uninterleave", 1.0, _clamped(1.5, 0.5)),
        ("swiglustep", 1.0, _gated(lambda x, up: silu(x).clamp(max=1) * up.clamp(-1, 1))),
        ("situ", None, _gated(lambda x, up: 2 * (x / 2).tanh() * x.sigmoid() * up)),
        ("silu_no_mul", None, silu),
        ("gelu_no_mul", None, gelu),
        ("gelu_tanh_no_mul", None, lambda x: gelu(x, approximate="tanh")),
        ("relu2_no_mul", None, lambda x: relu(x) ** 2),
    ],
)
def test_a_process_sums_the_experts_that_it_holds(kind, limit, function, has_bias):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    from infini.integrations.vllm.moe import FloatExperts

    torch.manual_seed(0)
    activation, places = MoEActivation(kind), [-1, 2, 0, -1, 1]
    rows = 20 * (1 + activation.is_gated)
    w13, w2 = torch.randn(3, rows, 24) / 4, torch.randn(3, 24, 20) / 4
    config = SimpleNamespace(
        has_bias=has_bias,
        is_lora_enabled=False,
        num_local_experts=3,
        activation_situ_beta=2.0,
        activation_situ_linear_beta=None,
    )
    layer = SimpleNamespace(
        activation=activation,
        moe_config=config,
        swiglu_limit=limit,
        swiglu_alpha=1.5,
        swiglu_beta=0.5,
        w13_bias=torch.randn(3, rows) * has_bias,
        w2_bias=torch.randn(3, 24) * has_bias,
        expert_map=torch.tensor(places, dtype=torch.int32),
        apply_router_weight_on_input=False,
    )
    with set_current_vllm_config(VllmConfig()):
        (method := FloatExperts(config)).adopt(layer, quantize(w13, "f32"), quantize(w2, "f32"))
    x, (weights, ids) = torch.randn(9, 24), torch.rand(9, 5).topk(2)
    expected = torch.zeros(9, 24, dtype=torch.float64)
    for expert, place in enumerate(places):
        if place >= 0:
            inner = function(x.double() @ w13[place].double().T + layer.w13_bias[place])
            result = inner @ w2[place].double().T + layer.w2_bias[place]
            expected += (weights * (ids == expert)).sum(1, keepdim=True) * result
    actual = method.apply(layer, x, weights, ids.int())
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=1e-5)
