"""What threads gain or lose while other processes want the same CPUs."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np

import infini
from infini import ops
from infini.bench import timing
from infini.dispatch import preference

# A spinner ends with its parent, even if that is killed.
_SPIN = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: pass"
_ROUNDS_TOGETHER = 5
"""A turn has to span many of the scheduler's time slices."""


@preference.suspended()
def measure(rounds: int, chosen_threads: int | None) -> dict[str, float]:
    """The rate of a small product on all threads over that on one, beside so many busy processes.

    These are means, since a median would hide the stalls.
    """
    threads, ratios = infini.get_num_threads(), {}
    x, weight, out = (np.ones(shape, np.float32) for shape in ((1, 576), (1536, 576), (1, 1536)))
    try:
        for busy in sorted({0, 1, threads, 5 * threads // 2}):
            rates = [0.0, 0.0]
            with _spinning(busy):
                for turn in range(2 * rounds):
                    infini.set_num_threads(chosen_threads if turn % 2 else 1)
                    rates[turn % 2] += _rate(lambda: ops.linear(x, weight, None, out))
            ratios[f"beside {busy}"] = rates[1] / rates[0]
    finally:
        infini.set_num_threads(chosen_threads)
    return ratios


def _rate(call: Callable[[], object]) -> float:
    call()
    calls, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < _ROUNDS_TOGETHER * timing.ROUND_SECONDS:
        call()
        calls += 1
    return max(calls, 1) / seconds


@contextlib.contextmanager
def _spinning(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            command = [sys.executable, "-S", "-c", _SPIN]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            output = process.stdout
            assert output is not None
            output.readline()
        yield
