"""Measures the fixed overhead of an operator call, using tiny tensors."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from infini import ops, record, run_calls
from infini.bench import timing
from infini.core.contract import class_name
from infini.dispatch import preference

_BATCH = 100
_SHAPES = 5000


@preference.suspended()
def measure(rounds: int) -> dict[str, float]:
    """Returns the seconds per tiny call, such as a `mul` of eight floats, for each way to call."""
    a, b, c = (torch.ones(8, device="cpu") for _ in range(3))
    x, y, z = (tensor.numpy() for tensor in (a, b, c))
    our_mul, torch_mul, batch = ops.mul, torch.mul, range(_BATCH)

    def ours() -> None:
        for _ in batch:
            our_mul(a, b, c)

    def ours_on_arrays() -> None:
        for _ in batch:
            our_mul(x, y, z)

    def theirs() -> None:
        for _ in batch:
            torch_mul(a, b, out=c)

    calls = [(our_mul, a, b, c)] * _BATCH
    with record() as step:
        ours()
    with record() as apart:
        for _ in batch:
            our_mul(a.clone(), b.clone(), c.clone())
    rivals: dict[str, list[timing.Call]] = {
        "ours": [ours],
        "ours, NumPy": [ours_on_arrays],
        "torch.mul(out=)": [theirs],
        "in run_calls": [lambda: run_calls(calls)],
        "in a replay": [step.replay],
        "in a replay, no tensor twice": [apart.replay],
        f"among {_SHAPES} shapes": _rotating(),
    }
    seconds = {name: total / _BATCH for name, total in timing.race(rivals, rounds).items()}
    return seconds | {f"new shape, {name}": _new_shape(name, rounds) for name in _TINY_CALLS}


def _rotating() -> list[timing.Call]:
    """Returns batches of calls that all have different row strides, and so different plans."""
    memory, out = torch.ones(_SHAPES + 4, device="cpu"), torch.ones(2, 4, device="cpu")
    views = [memory.as_strided((2, 4), (step, 1)) for step in range(_SHAPES)]

    def multiply(start: int) -> None:
        for view in views[start : start + _BATCH]:
            ops.mul(view, view, out)

    batches = [functools.partial(multiply, start) for start in range(0, _SHAPES, _BATCH)]
    for batch in batches:
        batch()
    return list(batches)


_TINY_CALLS: dict[str, Callable[[int, int], list[Any]]] = {
    "mul": lambda m, n: [torch.ones(m, n, device="cpu") for _ in range(3)],
    "rms_norm": lambda m, n: [
        torch.ones(m, n, device="cpu"),
        torch.ones(n, device="cpu"),
        1e-6,
        torch.ones(m, n, device="cpu"),
    ],
    "linear": lambda m, n: [
        torch.ones(m, n, device="cpu"),
        torch.ones(8, n, device="cpu"),
        None,
        torch.ones(m, 8, device="cpu"),
    ],
}


def _new_shape(name: str, rounds: int) -> float:
    calls = [_TINY_CALLS[name](*sizes) for sizes in itertools.product(range(2, 22), repeat=2)]
    function, samples = getattr(ops, name), []
    for _ in range(rounds + 1):
        getattr(ops, class_name(name)).clear_cache()
        started = time.perf_counter()
        for arguments in calls:
            function(*arguments)
        samples.append((time.perf_counter() - started) / len(calls))
    return statistics.median(samples[1:])  # The first round includes compilation.
