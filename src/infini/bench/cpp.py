"""What the operators cost a C++ program, beside the same calls from Python."""

import contextlib
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from infini import ops
from infini.core.errors import is_installed
from infini.cpp import flags
from infini.dispatch import preference

Timer = Callable[[], float]
Timers = dict[str, dict[str, Timer]]
Figures = dict[str, dict[str, float]]
"""Seconds, by measurement and then by the caller's language."""

_CALLER = Path(__file__).with_name("cpp_caller.cc")
_BATCH, _ATEN_BATCH, _SIDES = 20_000, 1000, range(2, 22)
_FIRST_CALL = "import infini, numpy; infini.ops.mul(*numpy.zeros((3, 8), 'f')); print(0)"


class ProgramError(Exception):
    """The program could not be built or run."""


@preference.suspended()
def measure(rounds: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "caller")
        _compile(str(_CALLER), "-o", str(program), *flags.LINKER)
        with _start(program) as caller:
            known, others = _calls(caller)
            _ask(caller, "once")
            with _on_one_cpu(caller.pid):
                figures = _alternate(known, rounds)
            figures |= _alternate(others, rounds)
        starts: dict[str, Timer] = {
            "C++": lambda: _first_answer(program),
            "Python": lambda: _first_answer(sys.executable, "-uc", _FIRST_CALL),
        }
        figures |= _alternate({"first call of a program": starts}, rounds)
    added = [_compile_text("#include <infini/ops.h>\n") - _compile_text("") for _ in range(rounds)]
    return figures | {"#include <infini/ops.h>": {"C++": statistics.median(added)}}


@contextlib.contextmanager
def _on_one_cpu(pid: int) -> Iterator[None]:
    """Pins this process and `pid` to one CPU. Otherwise either might run on a virtual core that has
    just woken, which runs at about half speed for a round."""
    cpus = os.sched_getaffinity(0)
    try:
        for process in (0, pid):
            os.sched_setaffinity(process, [min(cpus)])
        yield
    finally:
        for process in (0, pid):
            os.sched_setaffinity(process, cpus)


def _alternate(timers: Timers, rounds: int) -> Figures:
    figures = {}
    for name, rivals in timers.items():
        # The first round compiles kernels and imports modules.
        _, *samples = ({who: timer() for who, timer in rivals.items()} for _ in range(rounds + 1))
        figures[name] = {who: statistics.median(each[who] for each in samples) for who in rivals}
    return figures


def _calls(caller: subprocess.Popen[str]) -> tuple[Timers, Timers]:
    """Returns the timers of the calls that stay in C, and of those that enter Python."""

    def beside(request: str, peer: Timer) -> dict[str, Timer]:
        return {"C++": functools.partial(_ask, caller, request), "Python": peer}

    a, b, out = np.zeros((3, 8), np.float32)
    mul, batch = ops.mul, range(_BATCH)
    shapes = [tuple(np.zeros((3, m, n), np.float32)) for m, n in itertools.product(_SIDES, _SIDES)]

    def known() -> None:
        for _ in batch:
            mul(a, b, out)

    def with_slot() -> None:
        for _ in batch:
            mul(a, b, out, stream=0, implementation_index=0)

    def new_shapes() -> float:
        ops.Mul.clear_cache()
        return _each(mul, shapes)

    in_c = {
        "known call": beside("known", lambda: _seconds(known) / _BATCH),
        "with a handle and a config": beside("handle", lambda: _seconds(with_slot) / _BATCH),
    }
    timers = {"new shape": beside("shapes", new_shapes)}
    if is_installed("torch"):
        import torch

        calls = [(torch.zeros(8, device="cpu"), torch.zeros(8, device="cpu"))] * _ATEN_BATCH
        timers["ATen's abs"] = beside("aten", lambda: _each(ops.abs, calls))
    return in_c, timers


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _each(function: Callable[..., object], calls: list[Any]) -> float:
    return _seconds(lambda: list(itertools.starmap(function, calls))) / len(calls)


def _start(*command: str | Path) -> subprocess.Popen[str]:
    variables, pipe = os.environ | {preference.VARIABLE: ""}, subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=variables)


def _ask(program: subprocess.Popen[str], request: str) -> float:
    answers = program.stdout
    assert answers is not None
    print(request, file=program.stdin, flush=True)
    answer = answers.readline().strip()
    try:
        return float(answer)
    except ValueError:
        raise ProgramError(answer or f"the program ended with status {program.wait()}") from None


def _first_answer(*command: str | Path) -> float:
    """Returns the seconds from launching the program to its first answer, without its exit."""
    started = time.perf_counter()
    with _start(*command) as program:
        _ask(program, "once")
        return time.perf_counter() - started


def _compile(*arguments: str, text: str = "") -> None:
    command = ["c++", "-std=c++17", "-O2", *flags.COMPILER, *arguments]
    done = subprocess.run(command, input=text, capture_output=True, text=True, errors="replace")
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise ProgramError(f"c++ failed: {errors[0] if errors else done.returncode}")


def _compile_text(text: str) -> float:
    return _seconds(lambda: _compile("-x", "c++", "-S", "-o", "-", "-", text=text))
