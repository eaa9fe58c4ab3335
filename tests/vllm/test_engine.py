"""The engine's size of cache and of context, in the test's own process."""

import os

import pytest
import torch

from tests.support.models import save_model
from tests.vllm.engines import assert_agrees, engine, random_prompts, reference, runner_of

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
