"""A request's logits and tokens have the same bits under any schedule."""

import random

import numpy as np
import pytest
import torch

import infini
from infini.engine.loop import Engine
from infini.engine.requests import Request
from infini.engine.results import collect
from infini.engine.runner import Runner
from infini.engine.sampler import Sampler, Sampling
from infini.engine.scheduler import Scheduler, pages_for
from infini.models.kv_cache import KINDS
from tests.support.models import GRANITE_4, LONGROPE, QWEN_3_5, QWEN_3_5_MOE, WIDE, save_model

LONGEST = 600
"""Beyond a step's tokens, and beyond the places where attention splits its keys."""
MODELS = {
    "float32": ({}, {}),
    "bfloat16 with biases": ({"architecture": "qwen2"}, {"dtype": "bfloat16"}),
    "float16 with windows": ({"architecture": "gemma3_text"}, {"dtype": "float16"}),
    "LongRoPE": ({"architecture": "phi3", "rope_parameters": LONGROPE}, {}),
    "q4_k": (WIDE, {"quantize": "q4_k"}),
    "bfloat16 experts": ({"architecture": "qwen3_moe"}, {"dtype": "bfloat16"}),
    "q4_0 experts": ({"architecture": "granitemoe", **WIDE}, {"quantize": "q4_0"}),
    **{f"{kind} cache": (WIDE, {"quantize": "q8_0", "kv_cache": kind}) for kind in KINDS[1:]},
    "bfloat16 delta rule": ({"architecture": QWEN_3_5_MOE}, {"dtype": "bfloat16"}),
    "q8_0 Mamba-2": ({"architecture": GRANITE_4, **WIDE}, {"quantize": "q8_0", "kv_cache": "int8"}),
}


@pytest.fixture(autouse=True)
def threads():
    before = infini.get_num_threads()
    yield
    infini.set_num_threads(before)


@pytest.fixture
def seen(monkeypatch):
    """For each sequence that a token was chosen for, all the logits that it was chosen from."""
    logits_of, choose = {}, Sampler.choose

    def spy(self, logits, rows):
        for row, values in zip(rows, logits, strict=True):
            logits_of.setdefault(tuple(row.tokens), set()).add(values.tobytes())
        return choose(self, logits, rows)

    monkeypatch.setattr(Sampler, "choose", spy)
    return logits_of


def draw_requests(rng):
    stem = rng.choices(range(256), k=LONGEST)
    lengths = [1, 15, 20, 32, 33, *rng.choices(range(1, 140), k=6), 255, LONGEST - 12]
    return [
        Request(
            stem[:length] if rng.random() < 0.6 else rng.choices(range(256), k=length),
            Sampling(rng.choice([0, 1.5]), top_p=0.9, repetition_penalty=1.1, seed=length),
            max_tokens=rng.randint(6, 12),
            ignore_eos=True,
        )
        for length in lengths
    ]


def run(engine, requests):
    return collect([request.prompt for request in requests], engine.stream(requests))


@pytest.mark.parametrize("name", MODELS)
def test_any_schedule_gives_the_same_bits(name, tmp_path, seen):
    sizes, options = MODELS[name]
    save_model(tmp_path, dtype=torch.bfloat16, **sizes)
    llm, rng = infini.LLM(tmp_path, **options, kv_cache_tokens=LONGEST), random.Random(name)
    config, weights, _ = llm._engine.runner.model
    requests = draw_requests(rng)

    def make_engine(pages, tokens, sequences):
        kind = options.get("kv_cache", "auto")
        runner = Runner(config, weights, pages, kind, tokens, sequences, rng.randint(1, 12))
        kept = rng.choice([0, pages]), rng.randint(0, runner.states)
        return Engine(runner, llm._engine.text, *kept)

    infini.set_num_threads(1)
    alone = [run(llm._engine, [request])[0] for request in requests]
    tight = pages_for(LONGEST)
    for pages, tokens, sequences in [(500, 512, 64), (tight, 1, 1), (tight, 37, 9), (500, 5, 64)]:
        infini.set_num_threads(rng.choice([1, 2, 2, 3]) if tokens > 1 else 1)
        engine = make_engine(pages, tokens, sequences)
        for _ in range(2):  # The second round finds prefixes of the first.
            order = rng.sample(range(len(requests)), rng.randint(9, len(requests)))
            assert run(engine, [requests[i] for i in order]) == [alone[i] for i in order]
    assert {len(each) for each in seen.values()} == {1}

    regime = llm._engine.runner.model.rotary.regime
    for result in alone:
        tokens = result.prompt_token_ids + result.token_ids[:-1]
        scored = llm.logits(tokens)
        assert np.ptp(scored) > 0
        for length in range(len(result.prompt_token_ids), len(tokens) + 1):
            if regime(length) == regime(len(tokens)):
                assert seen[tuple(tokens[:length])] == {scored[length - 1].tobytes()}


@pytest.mark.parametrize("architecture", [QWEN_3_5, GRANITE_4])
def test_a_preempted_sequence_gets_its_state_back(architecture, tmp_path, seen, monkeypatch):
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda *call: preempted.append(preempt(*call)))
    save_model(tmp_path, architecture)
    llm = infini.LLM(tmp_path, kv_cache_tokens=96)
    prompts = [list(range(first, first + 10)) for first in (0, 50, 100)]
    settings = {"max_tokens": 40, "ignore_eos": True}
    alone = [llm.generate(prompt, **settings)[0].token_ids for prompt in prompts]
    assert not preempted
    assert [result.token_ids for result in llm.generate(prompts, **settings)] == alone
    assert preempted
    assert {len(each) for each in seen.values()} == {1}


def test_a_sequence_that_outgrows_the_short_context_is_computed_again(tmp_path):
    model = save_model(tmp_path, "phi3", rope_parameters=LONGROPE)
    tokens = list(range(20))
    (result,) = infini.LLM(tmp_path).generate(tokens, max_tokens=12, ignore_eos=True)
    with torch.no_grad():
        for _ in range(12):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    assert result.token_ids == tokens[20:]
