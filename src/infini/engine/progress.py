"""A progress bar for long jobs, on a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator

_DELAY_SECONDS = 2.0

Report = Callable[[int, int], None]
"""Takes the tokens that a step has computed, and the units of the job that it has finished."""


def ignore(tokens: int, finished: int) -> None:
    pass


@contextlib.contextmanager
def progress(total: int, unit: str) -> Iterator[Report]:
    if sys.stderr is None or sys.stderr.closed or not sys.stderr.isatty():
        yield ignore
        return
    from tqdm import tqdm

    computed = 0

    def report(tokens: int, finished: int) -> None:
        nonlocal computed
        computed += tokens
        bar.set_postfix_str(f"{computed} tokens computed", refresh=False)
        bar.update(finished)

    with tqdm(
        total=total, unit=unit, delay=_DELAY_SECONDS, leave=False, miniters=0, smoothing=0
    ) as bar:
        yield report
