"""vLLM's engine in the test's own process, and transformers to compare it with.

`tests.support.models.save_model` makes tiny checkpoints.
"""

import contextlib
import random

import pytest
import torch
import transformers
import vllm

_SMALL = {
    "dtype": "float32",
    "kv_cache_memory_bytes": 32 << 20,
    "max_model_len": 256,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 8,
    "use_tqdm_on_load": False,
}


@contextlib.contextmanager
def engine(model, **settings):
    """A `vllm.LLM`. There can be one at a time. A setting of `None` is left to vLLM."""
    from vllm.distributed import cleanup_dist_env_and_memory

    settings = {name: value for name, value in (_SMALL | settings).items() if value is not None}
    try:
        llm = vllm.LLM(str(model), **settings)
    except BaseException:
        cleanup_dist_env_and_memory()
        raise
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def runner_of(llm):
    """The model runner, whose `model` is the torch module."""
    return llm.llm_engine.model_executor.driver_worker.worker.model_runner


def reference(model, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(str(model), dtype=torch.float32).eval()


def random_prompts(lengths=(5, 21, 40), vocabulary=256):
    draw = random.Random(0)
    return [draw.choices(range(vocabulary), k=length) for length in lengths]


def generate(llm, prompts, count=12, **settings):
    """Returns a `CompletionOutput` for each list of tokens. They are greedy by default."""
    settings = {"temperature": 0, "max_tokens": count, "ignore_eos": True} | settings
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    results = llm.generate(inputs, vllm.SamplingParams(**settings), use_tqdm=False)
    return [result.outputs[0] for result in results]


@torch.no_grad()
def their_logprobs(model, tokens):
    """Row `i` is for the token that follows `tokens[i]`."""
    return model(torch.tensor([tokens])).logits[0].double().log_softmax(-1)


def assert_greedy(model, prompt, tokens, logprobs=None, tolerance=1e-3):
    """`tokens` are what transformers' greedy search gives, which one pass over them shows."""
    rows = their_logprobs(model, [*prompt, *tokens[:-1]])[len(prompt) - 1 :]
    assert list(tokens) == rows.argmax(-1).tolist()
    if logprobs is not None:
        assert logprobs == pytest.approx(rows.amax(-1).tolist(), abs=tolerance)


def assert_agrees(llm, model, prompts=None, count=12, tolerance=1e-3):
    """A batch has the greedy tokens of `model`, and their log-probabilities. The default count is
    enough for decoding steps to be recorded and replayed."""
    prompts = prompts or random_prompts()
    for prompt, output in zip(prompts, generate(llm, prompts, count, logprobs=0), strict=True):
        tokens = output.token_ids
        logprobs = [row[token].logprob for token, row in zip(tokens, output.logprobs, strict=True)]
        assert len(tokens) == count
        assert_greedy(model, prompt, tokens, logprobs, tolerance)
