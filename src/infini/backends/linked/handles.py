"""The handle that a library keeps for each device."""

import os
import threading
from collections.abc import Callable
from typing import Any

from infini.core.platforms import Device

_UNMADE = object()


class Handle:
    """A library's handle on one device. Adapters take turns with it, since setting its stream and
    launching are separate calls."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.lock = threading.RLock()
        self._value = _UNMADE

    def value(self, make: Callable[[], Any]) -> Any:
        if self._value is _UNMADE:
            self._value = make()
        return self._value


_handles: dict[tuple[Callable[..., Any], Device], Handle] = {}


def of(maker: Callable[..., Any], device: Device) -> Handle:
    """Returns the device's handle. Providers with the same `handle` function share it."""
    return _handles.setdefault((maker, device), Handle())


def _after_fork() -> None:
    """Forgets all handles in a forked child. A device's context does not survive a fork, and
    another thread may have held a handle's lock."""
    for handle in _handles.values():
        handle.forget()


os.register_at_fork(after_in_child=_after_fork)
