"""Records operator calls once, to replay them many times."""

import contextlib
import os
from collections.abc import Iterator

from infini.runtime import _launcher


def record() -> _launcher.Recording:
    """Returns a recording. In its `with` block, this thread's operator calls are stored, not run.

    Its `replay()` runs them on what their tensors hold at that time, with no Python between CPU
    kernels. Shapes and numbers are fixed, so whatever changes between replays must be in tensors.
    """
    return _launcher.Recording()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Pauses any recording so that calls run at once, for our own code that needs their results."""
    recording = _launcher.current_recording()
    if recording is None:
        yield
        return
    try:
        recording._is_paused = True
        yield
    finally:
        recording._is_paused = False


def _abandon() -> None:
    """Ends the current recording in a forked child.

    A worker that is forked inside the `with` block never leaves it, and would never run a call.
    """
    if recording := _launcher.current_recording():
        recording.__exit__(ChildProcessError, None, None)


os.register_at_fork(after_in_child=_abandon)
