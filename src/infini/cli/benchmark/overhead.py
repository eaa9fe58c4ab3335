"""What a call costs apart from its work."""

import itertools
import time

import torch

from infini import ops
from infini.cli.benchmark import timing

_BATCH = 100


def measure(rounds: int) -> dict[str, float]:
    """Seconds for a product of eight floats."""
    a, b, c = (torch.ones(8) for _ in range(3))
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

    rivals = {"ours": [ours], "ours, NumPy": [ours_on_arrays], "torch.mul(out=)": [theirs]}
    seconds = {name: total / _BATCH for name, total in timing.race(rivals, rounds).items()}
    return {**seconds, "ours, a new shape": _new_shape()}


def _new_shape() -> float:
    sizes = itertools.product(range(2, 22), repeat=2)
    calls = [[torch.ones(size) for _ in range(3)] for size in sizes]
    fastest = float("inf")
    for _ in range(5):
        ops.Mul.clear_cache()
        started = time.perf_counter()
        for a, b, c in calls:
            ops.mul(a, b, c)
        fastest = min(fastest, time.perf_counter() - started)
    return fastest / len(calls)
