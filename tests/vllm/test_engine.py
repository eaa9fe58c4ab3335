"""The engine's size of cache and of context, in the test's own process."""

import itertools
import os
from types import SimpleNamespace

import pytest
import torch

from tests.support.models import save_model
from tests.vllm.engines import assert_agrees, engine, generate, random_prompts, reference, runner_of

BYTES_OF_TOKEN = 2 * 2 * 2 * 12 * 4
"""Layers, a key and a value, heads, their size, and float32."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_model(path := tmp_path_factory.mktemp("llama"))
    return path


@pytest.mark.short
@pytest.mark.parametrize("enforce_eager", [False, True])
def test_tokens_are_those_of_transformers(folder, enforce_eager):
    with engine(folder, enforce_eager=enforce_eager) as llm:
        assert_agrees(llm, reference(folder))
        assert bool(runner_of(llm)._steps._recorded) != enforce_eager


def test_a_default_context_is_cut_to_the_cache_and_a_chosen_one_is_refused(folder):
    room = 20 * 16 * BYTES_OF_TOKEN
    with engine(folder, max_model_len=None, block_size=16, kv_cache_memory_bytes=room) as llm:
        length = llm.llm_engine.model_config.max_model_len
        assert length == 19 * 16  # vLLM keeps one page back.
        assert_agrees(llm, reference(folder), random_prompts([length - 12]))
    with (
        pytest.raises(ValueError, match=r"max seq len \(1024\)"),
        engine(folder, max_model_len=1024, kv_cache_memory_bytes=room),
    ):
        pass


@pytest.mark.parametrize(
    ("settings", "variables", "message"),
    [
        ({"kv_cache_memory_bytes": 1 << 50}, {}, "--kv-cache-memory-bytes .* GiB free"),
        ({"kv_cache_memory_bytes": None, "gpu_memory_utilization": 1e-6}, {}, "leaves no room"),
        ({}, {"VLLM_CPU_KVCACHE_SPACE": "1000000"}, "asks for 1000000.00 GiB"),
        ({}, {"VLLM_CPU_KVCACHE_SPACE": "0.5"}, "needs a whole number of GiB"),
        ({}, {"VLLM_CPU_OMP_THREADS_BIND": "99999"}, "which 99999 is not"),
        ({}, {"CPU_VISIBLE_MEMORY_NODES": "9999"}, r"needs NUMA nodes .* got \[9999\]"),
    ],
)
def test_a_bad_setting_is_named(folder, monkeypatch, settings, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message), engine(folder, **settings):
        pass


def test_a_lone_worker_leaves_the_process_its_cpus_and_threads(folder):
    before = os.sched_getaffinity(0), torch.get_num_threads()
    with engine(folder):
        assert (os.sched_getaffinity(0), torch.get_num_threads()) == before


def test_logprobs_of_any_shape_compile_nothing(folder):
    """Each new kind of shape would stall the engine, and the ninth would end it."""
    torch.compiler.reset()
    with engine(folder, dtype="bfloat16") as llm, torch._dynamo.config.patch(recompile_limit=0):
        for lengths, count in itertools.product([(2,), (1, 3, 9)], (0, 2)):
            outputs = generate(
                llm, random_prompts(lengths), 2, logprobs=count, prompt_logprobs=count
            )
            assert {len(row) for x in outputs for row in x.logprobs} == {max(count, 1)}


def test_reloading_weights_is_refused_and_does_no_harm(folder):
    with engine(folder) as llm:
        with pytest.raises(NotImplementedError, match="cannot reload weights"):
            llm.collective_rpc("reload_weights")
        assert_agrees(llm, reference(folder))


@pytest.mark.parametrize(("new", "rows"), [(1, []), (2, [slice(0, 2)])])
def test_a_step_that_may_be_recorded_attends_to_no_image_apart(new, rows):
    """A replay would do so too. An image's last token sees the whole of it anyway."""
    from infini.integrations.vllm.attention import _images

    step = SimpleNamespace(
        mm_req_doc_ranges={0: [(3, 16)]},
        query_start_loc=torch.tensor([0, new]),
        seq_lens=torch.tensor([17]),
        block_table_tensor=torch.tensor([[1, 2]]),
    )
    assert [image.rows for image in _images(step)] == rows


def test_a_setting_that_would_overflow_is_refused_and_the_engine_goes_on(folder):
    from vllm.exceptions import VLLMValidationError

    with engine(folder) as llm:
        for name, value in [("seed", 2**63), ("seed", -(2**64)), ("repetition_penalty", 1e300)]:
            with pytest.raises(VLLMValidationError, match=name):
                generate(llm, random_prompts(), temperature=1, **{name: value})
        for penalty in (1e-30, 1e30):
            generate(llm, random_prompts(), seed=2**63 - 1, top_k=2**70, repetition_penalty=penalty)
        assert_agrees(llm, reference(folder))
