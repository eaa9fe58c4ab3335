"""The cosines and sines of the positions."""

import numpy as np

from infini.core.integers import ceil_div
from infini.models.config import Config
from infini.models.weights import Array

_STRIDE = 256


class RotaryTables:
    """Rows are computed when first asked for, as a context may be far longer than any request.

    With LongRoPE, the rows for long sequences follow those for short ones.
    """

    def __init__(self, config: Config, capacity: int) -> None:
        """Serves sequences of up to `capacity` tokens."""
        self._ropes = config.ropes
        short = min(capacity, *(rope.short_context or capacity for rope in config.ropes))
        self._sizes, self._filled = (short, capacity if short < capacity else 0), [0, 0]
        self._tables = {
            rope: np.empty((sum(self._sizes), 2 * len(rope.frequencies)), np.float32)
            for rope in set(config.ropes)
        }

    def of_layer(self, number: int) -> Array:
        return self._tables[self._ropes[number]]

    def regime(self, length: int) -> int:
        """Which frequencies a sequence of this length has at all its positions. When that changes,
        its cached keys are stale."""
        short, long = self._sizes
        return 1 if long and length > short else 0

    def first_row(self, length: int) -> int:
        """Makes the rows for a sequence of this length ready, and returns that of position 0."""
        regime = self.regime(length)
        first, start = regime * self._sizes[0], self._filled[regime]
        if length > start:
            stop = min(ceil_div(length, _STRIDE) * _STRIDE, self._sizes[regime])
            for rope, table in self._tables.items():
                long = rope.long_frequencies if regime else None
                angles = np.outer(range(start, stop), rope.frequencies if long is None else long)
                rows = np.hstack([np.cos(angles), np.sin(angles)])
                table[first + start : first + stop] = rope.amplitude * rows
            self._filled[regime] = stop
        return first
