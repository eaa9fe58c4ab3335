"""Tiny random models with recurrent layers have the greedy tokens of transformers."""

from unittest import mock

import pytest
import torch
import vllm

from tests.support.models import GRANITE_4, QWEN_3_5, QWEN_3_5_MOE, USUAL, WIDE, save_model
from tests.vllm.architectures import IN_CHUNKS, assert_runs, eager_reference
from tests.vllm.engines import (
    assert_agrees,
    assert_greedy,
    engine,
    generate,
    random_prompts,
    runner_of,
    their_logprobs,
)

pytestmark = pytest.mark.usefixtures("quick_starts")

DELTA_RULE = {"causal_conv1d", "gated_delta_rule", "rms_norm_gated"}
SCAN = {"causal_conv1d", "selective_scan", "rms_norm_gated"}
_MODELS = {
    QWEN_3_5: (DELTA_RULE, {}),
    QWEN_3_5_MOE: (DELTA_RULE, {}),
    "qwen3_next": (DELTA_RULE, USUAL[QWEN_3_5_MOE]),
    GRANITE_4: (SCAN, {}),
    "mamba2": (
        SCAN,
        {"num_heads": 8, "head_dim": 12, "n_groups": 1, "state_size": 10, "intermediate_size": 96},
    ),
    "nemotron_h": (
        SCAN,
        {
            "hybrid_override_pattern": "M*-M",
            "num_hidden_layers": 4,
            "head_dim": 12,
            "mamba_num_heads": 8,
            "mamba_head_dim": 12,
            "n_groups": 2,
            "ssm_state_size": 10,
        },
    ),
    "falcon_h1": (
        SCAN,
        {
            "head_dim": 12,
            "mamba_d_ssm": 96,
            "mamba_n_heads": 8,
            "mamba_d_state": 10,
            "mamba_rms_norm": True,
            "mamba_norm_before_gate": False,
            "ssm_multipliers": [0.5, 1.5, 0.7, 1.2, 0.9],
        },
    ),
    "zamba2": (
        SCAN,
        {
            "layers_block_type": ["mamba", "hybrid"],
            "num_key_value_heads": 4,
            "n_mamba_heads": 8,
            "mamba_d_state": 10,
            "adapter_rank": 8,
            "time_step_min": 1e-9,  # transformers would clamp the time step, and vLLM does not.
        },
    ),
    "lfm2": (
        {"causal_conv1d"},
        {
            "layer_types": ["conv", "full_attention"],
            "block_dim": 48,
            "conv_dim": 48,
            "block_auto_adjust_ff_dim": False,
        },
    ),
}


def _save(folder, architecture, **changes):
    save_model(folder, architecture, **_MODELS[architecture][1] | changes)


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(name, marks=[pytest.mark.short] * (name == QWEN_3_5)) for name in _MODELS],
)
def test_chunked_prompts_mix_with_recorded_decoding(tmp_path, architecture):
    """A prompt of one token has a step that looks like decoding, and starts from no state."""
    _save(tmp_path, architecture)
    assert _MODELS[architecture][0] <= assert_runs(tmp_path, lengths=(1, 5, 21, 70))


@pytest.mark.parametrize("architecture", [QWEN_3_5, GRANITE_4])
def test_two_workers_divide_the_heads(tmp_path, architecture):
    _save(tmp_path, architecture)
    with engine(tmp_path, tensor_parallel_size=2, **IN_CHUNKS) as llm:
        assert_agrees(llm, eager_reference(tmp_path))


@pytest.mark.parametrize("caches_prefixes", [False, True])
def test_a_replayed_step_follows_sequences_that_come_and_go(tmp_path, caches_prefixes):
    """Two run at a time, and each takes over a block that holds another's last state."""
    _save(tmp_path, GRANITE_4)
    model, prompts = eager_reference(tmp_path), random_prompts((3, 1, 1, 9, 1, 1))
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    settings = [
        vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        for count in (120, 7, 9, 30, 6, 11)
    ]
    blocks = {"num_gpu_blocks_override": 20, "max_model_len": 128}
    with engine(tmp_path, max_num_seqs=2, enable_prefix_caching=caches_prefixes, **blocks) as llm:
        results = llm.generate(requests, settings, use_tqdm=False)
        assert len(runner_of(llm)._steps._recorded) == 2
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(model, prompt, result.outputs[0].token_ids)


@pytest.mark.parametrize("caches_prefixes", [False, True])
def test_a_preempted_sequence_gets_its_state_back(tmp_path, caches_prefixes):
    _save(tmp_path, QWEN_3_5)
    blocks = {"num_gpu_blocks_override": 16, "max_model_len": 128}
    with engine(tmp_path, enable_prefix_caching=caches_prefixes, **blocks | IN_CHUNKS) as llm:
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        scheduler._preempt_request = mock.Mock(wraps=scheduler._preempt_request)
        assert_agrees(llm, eager_reference(tmp_path), random_prompts((10, 3, 14, 7)), count=90)
        assert scheduler._preempt_request.called


@pytest.mark.parametrize("architecture", [QWEN_3_5, "mamba2"])
def test_a_cached_prefix_brings_its_state(tmp_path, architecture):
    _save(tmp_path, architecture)
    model, (text, other) = eager_reference(tmp_path), random_prompts((150, 9))
    with engine(tmp_path, enable_prefix_caching=True) as llm:
        assert_agrees(llm, model, [text])
        assert_agrees(llm, model, [text, text + other, text[:70] + other])
        (result,) = llm.generate({"prompt_token_ids": text + other[:2]}, use_tqdm=False)
    assert result.num_cached_tokens > 100


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        (QWEN_3_5, {"dtype": "bfloat16", "mamba_ssm_cache_dtype": "bfloat16"}),
        (GRANITE_4, {"dtype": "bfloat16"}),
        (QWEN_3_5, {"quantization": "q8_0"}),
    ],
    ids=["delta rule in bfloat16", "scan in bfloat16", "q8_0"],
)
def test_states_are_float32_whatever_the_weights(tmp_path, architecture, settings):
    _save(tmp_path, architecture, dtype=torch.bfloat16, **WIDE)
    model, prompts = eager_reference(tmp_path, dtype=torch.float32), random_prompts()
    with engine(tmp_path, **IN_CHUNKS | settings) as llm:
        outputs = generate(llm, prompts, logprobs=0)
        pools = [x.state() for x in runner_of(llm).model.modules() if hasattr(x, "convolve")]
    assert [pool.dtype for pool in pools] == [torch.float32] * 2
    for prompt, output in zip(prompts, outputs, strict=True):
        rows = their_logprobs(model, [*prompt, *output.token_ids[:-1]])[len(prompt) - 1 :]
        for row, token, ours in zip(rows, output.token_ids, output.logprobs, strict=True):
            assert ours[token].logprob == pytest.approx(row[token].item(), abs=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mamba_cache_dtype": "float16"}, "--mamba-cache-dtype needs one of auto, float32, got"),
        ({"use_replayssm": True}, "(?i)replayssm"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "(?i)speculat"),
    ],
    ids=["dtype", "ReplaySSM", "drafts"],
)
def test_what_would_need_other_states_is_refused(tmp_path, settings, message):
    _save(tmp_path, GRANITE_4)
    refusal = pytest.raises((ValueError, NotImplementedError), match=message)
    with refusal, engine(tmp_path, **settings):
        pass
