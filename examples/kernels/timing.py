"""Prints the time of a tutorial's operator beside that of its reference under `torch.compile`."""

import statistics
import timeit

import torch

ROUNDS = 9


def compare(operator, reference, *arguments):
    """Both allocate their result and use all cores. They take turns, so that noise hits both."""
    rivals = {"infini": operator, "torch.compile": torch.compile(reference, dynamic=False)}
    timers = {name: timeit.Timer(lambda f=f: f(*arguments)) for name, f in rivals.items()}
    for timer in timers.values():
        timer.timeit(3)  # The first call compiles.
    rounds = [
        {name: timer.timeit(50) / 50 for name, timer in timers.items()} for _ in range(ROUNDS)
    ]
    ours, theirs = (statistics.median(each[name] for each in rounds) for name in rivals)
    first = arguments[0]
    print(
        f"{operator.__name__}, {tuple(first.shape)} in {str(first.dtype).removeprefix('torch.')}: "
        f"{1e6 * ours:.1f} us, torch.compile {1e6 * theirs:.1f} us, {theirs / ours:.2f} x"
    )
