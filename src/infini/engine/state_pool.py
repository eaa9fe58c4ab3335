"""Which recurrent states are in use, and which are snapshots of a known prefix. It touches no
tensor.

A state cannot be cut back to an earlier token, as pages can. So a prefix is reused only up to a
place where a copy of the state was put aside.
"""

from collections.abc import Callable

from infini.engine.block_pool import BlockPool
from infini.models.kv_cache import PAGE

_LEAST_GAIN = 4
"""The fewest pages that a snapshot must save, since it costs a copy and ends a step early."""
_CHANGING_TAIL = 8
"""How many of a prompt's last tokens may change in the next turn. A chat template may write the
start of an answer differently once that answer is history."""


class StatePool(BlockPool):
    """A snapshot has the key of the page at whose end it was taken.

    A large batch would overwrite the snapshot of its own system message, with its running sequences
    or with their snapshots. So some states are left to snapshots, and the latest one that a prompt
    had in common with another is overwritten last.
    """

    def __init__(self, size: int, kept: int, copy: Callable[[int, int], None]) -> None:
        """`copy` takes the number of a state, and that of the state to overwrite."""
        super().__init__(size, kept)
        self._copy, self._reserved = copy, min(kept, size // 4)
        self.common: bytes | None = None
        """The key of that snapshot, which may be still to come."""

    @property
    def can_start(self) -> bool:
        return self.available > self._reserved

    def start_from(self, key: bytes | None) -> int:
        """Returns a state for a sequence to write to, which is a copy of this key's snapshot."""
        self._renew(self.common)
        snapshot = self._renew(key)
        state = self.take()
        if snapshot is not None and state != snapshot:
            self._copy(snapshot, state)
        return state

    def save(self, state: int, key: bytes) -> None:
        """Takes a snapshot, if there is room."""
        has_common = self._renew(self.common) is not None
        if self.available > has_common and self.find(key) is None:
            snapshot = self.take()
            self._copy(state, snapshot)
            self.publish(snapshot, key)
            self.release([snapshot])

    def _renew(self, key: bytes | None) -> int | None:
        """Returns the key's snapshot, if it has one, which is then the last to be overwritten."""
        snapshot = None if key is None else self.find(key)
        if snapshot is not None:
            self.share(snapshot)
            self.release([snapshot])
        return snapshot


def snapshot_places(length: int, reused: int, known: int) -> list[int]:
    """Returns the positions in a prompt at which to take snapshots, given how many of its pages are
    reused, and how many an earlier prompt had too.

    One is where the two prompts part, as after a system message. The other is near the end, from
    where the next turn of a chat goes on.
    """
    places = []
    for pages in (known, (length - _CHANGING_TAIL) // PAGE):
        if pages - reused >= _LEAST_GAIN:
            places.append(pages * PAGE)
            reused = pages
    return places
