"""`torch.infini`: the device, stream and event calls, as `torch.cuda` has them.

Every operator finishes before it returns. So work on any stream is always complete, and waiting
for it takes no time.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator

import torch

from infini.core.platforms import OWN_DEVICE
from infini.integrations.device import memory

_Device = torch.device | str | int | None


def _check(device: _Device) -> None:
    if isinstance(device, str | torch.device):
        if not memory.is_ours(device := torch.device(device)):
            raise ValueError(f"`device` needs to be of the type {OWN_DEVICE}, got {device}")
        device = device.index
    memory.check_index(device)


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: _Device) -> None:
    _check(device)


def device(device: _Device) -> contextlib.AbstractContextManager[None]:
    """Returns a context manager that selects the device. With one device, it does nothing."""
    _check(device)
    return contextlib.nullcontext()


def get_device_name(device: _Device = None) -> str:
    _check(device)
    return "InfiniOps CPU"


def synchronize(device: _Device = None) -> None:
    _check(device)


def manual_seed_all(seed: int) -> None:
    """Seeds the CPU's generator, which the device also uses."""
    torch.default_generator.manual_seed(seed)


def get_rng_state(device: _Device = None) -> torch.Tensor:
    _check(device)
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = None) -> None:
    _check(device)
    torch.set_rng_state(new_state)


def _is_in_bad_fork() -> bool:
    return False


class Event:
    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        if blocking or interprocess:
            raise NotImplementedError("Event: `blocking` and `interprocess` need to be False")
        self._is_timed = enable_timing
        self._seconds: float | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        self._seconds = time.perf_counter()

    def wait(self, stream: "Stream | None" = None) -> None:
        """Does nothing, since the work before the event is already complete."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """Does nothing, since the work before the event is already complete."""

    def elapsed_time(self, end_event: "Event") -> float:
        """Returns the time from this event to `end_event`, in milliseconds."""
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("elapsed_time: both events need `enable_timing=True`")
        if self._seconds is None or end_event._seconds is None:
            raise ValueError("elapsed_time: both events need to have been recorded")
        return 1000 * (end_event._seconds - self._seconds)


class Stream:
    _handles = itertools.count()

    def __init__(self, device: _Device = None, priority: int = 0) -> None:
        _check(device)
        if priority:
            raise NotImplementedError(f"Stream: `priority` needs to be 0, got {priority}")
        self.native_handle = next(self._handles)

    def __repr__(self) -> str:
        return f"<torch.{OWN_DEVICE}.Stream {self.native_handle}>"

    @property
    def device(self) -> torch.device:
        return torch.device(OWN_DEVICE, 0)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """Does nothing, since the stream's work is already complete."""


_DEFAULT_STREAM = Stream()


class _ThreadState(threading.local):
    stream = _DEFAULT_STREAM


_state = _ThreadState()


def default_stream(device: _Device = None) -> Stream:
    _check(device)
    return _DEFAULT_STREAM


def current_stream(device: _Device = None) -> Stream:
    _check(device)
    return _state.stream


def set_stream(stream: Stream | None) -> None:
    if not isinstance(stream, Stream | None):
        raise TypeError(f"`stream` needs a torch.{OWN_DEVICE}.Stream, got {stream!r}")
    _state.stream = stream or _state.stream


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    """Makes `stream` the current stream of this thread inside a `with` block."""
    previous = current_stream()
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(previous)
