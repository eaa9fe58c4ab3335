"""The comparison of one tiny random decoder with transformers."""

import transformers

import infini
from tests.vllm.engines import assert_agrees, engine, random_prompts, runner_of

WINDOW = {"sliding_window": 7}
HEAD = {"head_dim": 12}
UNGROUPED = {"num_key_value_heads": 4}
IN_CHUNKS = {"block_size": 16, "max_num_batched_tokens": 32}
"""The longest of the usual prompts then takes three pages and two steps."""


def eager_reference(folder, **changes):
    """transformers' other attention ignores soft caps, and its other experts refuse odd sizes."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager", **changes
    )


def operators_of(profile):
    """Those that ran on our own kernels."""
    return {row.operator for row in profile.rows if row.slot == 0}


def assert_runs(folder, model=None, lengths=(5, 21, 40), is_recorded=True, **settings):
    """Returns the operators that ran. The second batch is smaller, and finds a cached prefix."""
    model, prompts = model or eager_reference(folder), random_prompts(lengths)
    with engine(folder, **IN_CHUNKS | settings) as llm:
        with infini.profile() as profile:
            assert_agrees(llm, model, prompts, count=10)
        assert_agrees(llm, model, [prompts[0], prompts[-1][:-2]], count=8)
        assert bool(runner_of(llm)._steps._recorded) == is_recorded
    return operators_of(profile)
