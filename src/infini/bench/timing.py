"""Times rivals in alternating rounds, so that a drifting machine treats them alike."""

import ctypes
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

Call = Callable[[], object]
ROUND_SECONDS = 0.02
_HOPELESS_SECONDS, _HOPELESS_RATIO = 1.0, 20
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Spares the peers that allocate their outputs the page faults of getting memory anew."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def _seconds(calls: "itertools.cycle[Call]", count: int) -> float:
    batch = list(itertools.islice(calls, count))
    started = time.perf_counter()
    for call in batch:
        call()
    return (time.perf_counter() - started) / count


def _calls_per_round(calls: "itertools.cycle[Call]") -> int:
    count = 1
    while (seconds := _seconds(calls, count)) * count < ROUND_SECONDS / 4:
        count *= 4
    return max(round(ROUND_SECONDS / seconds), 1)


def race(rivals: Mapping[str, Sequence[Call]], rounds: int) -> dict[str, float]:
    """The median seconds for a call. Each rival rotates through its calls.

    One that takes seconds, and many times as long as the first rival, is timed only once.
    """
    cycles = {name: itertools.cycle(calls) for name, calls in rivals.items()}
    first = {name: _seconds(calls, 1) for name, calls in cycles.items()}  # This may compile.
    leader = next(iter(cycles))
    bar = max(_HOPELESS_SECONDS, _HOPELESS_RATIO * _seconds(cycles[leader], 1))
    hopeless = {name: first[name] for name in cycles if name != leader and first[name] > bar}
    cycles = {name: calls for name, calls in cycles.items() if name not in hopeless}
    counts = {name: _calls_per_round(calls) for name, calls in cycles.items()}
    samples: dict[str, list[float]] = {name: [] for name in cycles}
    gc.disable()
    try:
        for _ in range(rounds):
            for name, calls in cycles.items():
                for call in itertools.islice(calls, min(counts[name] - 1, 2)):
                    call()  # The last rival has used the caches.
                samples[name].append(_seconds(calls, counts[name]))
    finally:
        gc.enable()
    return {name: statistics.median(seconds) for name, seconds in samples.items()} | hopeless
