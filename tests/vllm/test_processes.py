"""More than one process gives the tokens that one does, which are those of transformers."""

import os
import re

import pytest

from tests.support.models import save_model
from tests.vllm.engines import assert_greedy, random_prompts, reference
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


@pytest.mark.parametrize(
    "kind", [pytest.param("tensor", marks=pytest.mark.short), "pipeline", "data"]
)
def test_two_workers_need_no_variable(llama, kind):
    with serve(llama, f"--{kind}-parallel-size=2", *SMALL) as server:
        assert_serves(server)
        assert_cores_are_split(server)
        assert_recorded(server, 2)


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
