"""More than one process gives the tokens that one does, which are those of transformers."""

import json
import os
import re

import pytest

from tests.support.models import save_model
from tests.support.processes import run_python
from tests.vllm.engines import assert_agrees, assert_greedy, engine, random_prompts, reference
from tests.vllm.servers import GRACE, HOST, free_port, serve, start

SMALL = ["--dtype=float32", "--kv-cache-memory-bytes=16M", "--max-num-seqs=8"]
SMALL += ["--max-num-batched-tokens=32", GRACE]
CPUS = sorted(os.sched_getaffinity(0))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("llama"))
    return folder


def assert_serves(server):
    model, prompts = reference(server.model), random_prompts()
    for batch in (prompts, prompts[:1]):
        choices = server.complete(batch, logprobs=0).choices
        for prompt, choice in zip(batch, choices, strict=True):
            assert len(choice.token_ids) == 16
            assert_greedy(model, prompt, choice.token_ids, choice.logprobs.token_logprobs)


def shares(server):
    """Each worker's count of threads and its CPUs."""
    found = re.findall(r"runs (\d+) thread\(s\) on CPUs ([\d,]+)", server.log())
    return sorted((int(count), set(map(int, cpus.split(",")))) for count, cpus in found)


def assert_cores_are_split(server):
    (_, first), (_, second) = shares(server)
    assert first | second == set(CPUS)
    assert all(count <= len(cpus) for count, cpus in shares(server))
    assert len(CPUS) <= 2 or not first & second  # Two CPUs may be one core.


def assert_recorded(server, workers):
    assert server.log().count("Decoding steps are recorded") == workers


@pytest.mark.parametrize("kind", ["tensor", "pipeline", "data"])
def test_two_workers_need_no_variable(llama, kind):
    with serve(llama, f"--{kind}-parallel-size=2", *SMALL) as server:
        assert_serves(server)
        assert_cores_are_split(server)
        assert_recorded(server, 2)


@pytest.mark.short
def test_workers_can_be_forked_from_the_callers_process(llama):
    with engine(llama, tensor_parallel_size=2) as llm:
        assert_agrees(llm, reference(llama))


def test_a_plain_script_can_make_an_llm_after_torch_has_started_threads(tmp_path):
    """vLLM forks, so it needs no guard on `__main__`."""
    save_model(tmp_path, hidden_size=256, intermediate_size=1024, spread=0.06)
    (prompt,) = random_prompts([200])
    (script := tmp_path / "script.py").write_text(f"""
import pathlib, torch, vllm
torch.ones(1 << 22).exp()
llm = vllm.LLM("{tmp_path}", dtype="float32")
(result,) = llm.generate({{"prompt_token_ids": {prompt}}}, vllm.SamplingParams(temperature=0))
pathlib.Path("{tmp_path}/tokens").write_text(str(result.outputs[0].token_ids))
""")
    code = f"import runpy; runpy.run_path('{script}', run_name='__main__')"
    run_python(code, VLLM_ENABLE_V1_MULTIPROCESSING=1)
    assert_greedy(reference(tmp_path), prompt, json.loads((tmp_path / "tokens").read_text()))


def test_replicas_of_a_mixture_share_its_experts(tmp_path):
    save_model(tmp_path, "granitemoe", intermediate_size=64)
    with serve(tmp_path, "--data-parallel-size=2", "--enable-expert-parallel", *SMALL) as server:
        assert_serves(server)


@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_two_machines(llama, kind):
    """Both are this one."""
    flags = [f"--{kind}-parallel-size=2", "--nnodes=2", *SMALL]
    flags += [f"--master-addr={HOST}", f"--master-port={free_port()}"]
    first, last = ({"VLLM_CPU_OMP_THREADS_BIND": str(CPUS[n])} for n in (0, -1))
    with (
        start(llama, *flags, "--node-rank=1", "--headless", **last) as follower,
        serve(llama, *flags, "--node-rank=0", **first) as leader,
    ):
        assert_serves(leader)
        assert shares(leader) + shares(follower) == [(1, {CPUS[0]}), (1, {CPUS[-1]})]
        assert_recorded(follower, 1)
