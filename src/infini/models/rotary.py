"""The cosines and sines of the positions."""

import numpy as np

from infini.models.config import Config
from infini.models.weights import Array

_STRIDE = 256


class RotaryTables:
    """Rows are computed when first asked for, as a context may be far longer than any request."""

    def __init__(self, config: Config, capacity: int) -> None:
        """Serves sequences of up to `capacity` tokens."""
        self._config, self._filled = config, 0
        self._table = np.empty((capacity, config.head_size), np.float32)

    def of_layer(self, number: int) -> Array:
        return self._table

    def regime(self, length: int) -> int:
        """Which frequencies a sequence of this length has at all its positions. When that changes,
        its cached keys are stale."""
        return 0

    def first_row(self, length: int) -> int:
        """Makes the rows for a sequence of this length ready, and returns that of position 0."""
        if length > self._filled:
            stop = min(-(-length // _STRIDE) * _STRIDE, len(self._table))
            angles = np.outer(np.arange(self._filled, stop), self._config.frequencies)
            self._table[self._filled : stop] = np.hstack([np.cos(angles), np.sin(angles)])
            self._filled = stop
        return 0
