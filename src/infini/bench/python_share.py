"""The share of a decode step of `LLM.generate` that passes outside the operators."""

import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from infini import ops
from infini.engine.llm import LLM
from infini.engine.runner import Runner

TOKENS = 128


def measure(source: str, dtype: str, kind: str, rounds: int) -> float:
    """A profile would add more time than there is to find, so only the few calls of a step are
    timed: the replays of the recordings, and the sampler."""
    inside, prepare = 0.0, Runner.prepare

    def timed(function: Callable[..., object]) -> Callable[..., None]:
        def run(*arguments: object) -> None:
            nonlocal inside
            started = time.perf_counter()
            function(*arguments)
            inside += time.perf_counter() - started

        return run

    def prepare_timed(*arguments: Any) -> Callable[[], None]:
        return timed(prepare(*arguments))

    shares = []
    with (
        mock.patch.object(Runner, "prepare", prepare_timed),
        mock.patch.object(ops, "sample_tokens", timed(ops.sample_tokens)),
    ):
        llm = LLM(source, dtype, kv_cache=kind)
        for seed in range(rounds):
            pieces = llm.generate(
                [0], stream=True, max_tokens=1 + TOKENS, temperature=1, seed=seed, ignore_eos=True
            )
            next(pieces)  # The first step plans and compiles those that follow.
            inside, started = 0.0, time.perf_counter()
            list(pieces)
            shares.append(1 - inside / (time.perf_counter() - started))
    return statistics.median(shares)
