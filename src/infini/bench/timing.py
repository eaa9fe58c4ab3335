"""Times competing calls in alternating rounds, so that drift in machine speed affects all alike."""

import contextlib
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from infini.bench import other_threads

Call = Callable[[], object]
ROUND_SECONDS = 0.02
_HOPELESS_SECONDS, _HOPELESS_RATIO = 1.0, 20


class Rounds(NamedTuple):
    seconds: dict[str, list[float]]
    """Each rival's seconds for one call, in each round."""
    errors: dict[str, Exception]
    """What each rival that has left the race raised."""

    def medians(self) -> dict[str, float]:
        return {name: statistics.median(seconds) for name, seconds in self.seconds.items()}

    @contextlib.contextmanager
    def dropping(self, name: str, guests: Collection[str]) -> Iterator[None]:
        """Takes the rival out of the race, if it is a guest and the block raises."""
        try:
            yield
        except Exception as error:
            if name not in guests:
                raise
            self.errors[name] = error.with_traceback(None)
            self.seconds.pop(name, None)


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
    return run_rounds(rivals, rounds).medians()


def run_rounds(
    rivals: Mapping[str, Sequence[Call]], rounds: int, guests: Collection[str] = ()
) -> Rounds:
    """Times the rivals in alternating rounds. Each rival cycles through its list of calls.

    A rival that takes seconds, and many times as long as the first rival, is timed only once.

    `guests` names the rivals from third-party libraries. A guest is dropped if it raises. Its
    worker threads and ours spin for a while after a call, so each of its turns begins and ends with
    a wait for them.
    """
    cycles = {name: itertools.cycle(calls) for name, calls in rivals.items()}
    found, counts = Rounds({}, {}), {}
    threads_do_idle, bar = True, None

    @contextlib.contextmanager
    def turn(name: str) -> Iterator[None]:
        nonlocal threads_do_idle
        if name in guests:
            threads_do_idle = threads_do_idle and other_threads.wait_until_idle()
        with found.dropping(name, guests):
            yield
        if name in guests:
            threads_do_idle = threads_do_idle and other_threads.wait_until_idle()

    for name, calls in cycles.items():
        with turn(name):
            first = _seconds(calls, 1)  # This may compile.
            if bar is None:
                bar = max(_HOPELESS_SECONDS, _HOPELESS_RATIO * _seconds(calls, 1))
            elif first > bar:
                found.seconds[name] = [first]
                continue
            counts[name], found.seconds[name] = _calls_per_round(calls), []
    gc.disable()
    try:
        for _, name in itertools.product(range(rounds), counts):
            if name not in found.errors:
                with turn(name):
                    for call in itertools.islice(cycles[name], min(counts[name] - 1, 2)):
                        call()  # Warm the caches, which the previous rival has filled.
                    found.seconds[name].append(_seconds(cycles[name], counts[name]))
    finally:
        gc.enable()
    return found
