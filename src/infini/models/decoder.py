"""One sequence, fed to the forward pass."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from infini.models import forward, kv_cache
from infini.models.batch import Activations, Batch
from infini.models.config import Config
from infini.models.kv_cache import PAGE as PAGE
from infini.models.rotary import RotaryTables
from infini.models.weights import Array, Weights
from infini.runtime.recording import record

CHUNK = 512
"""A long prompt is fed in pieces of this many tokens, which bounds the activations' memory."""


class Decoder:
    def __init__(self, config: Config, weights: Weights, capacity: int, kind: str = "auto") -> None:
        """Makes room for a sequence of `capacity` tokens."""
        self.config, self.weights, self.length = config, weights, 0
        self.model = forward.Model(config, weights, RotaryTables(config, capacity))
        self._pages = -(-capacity // PAGE)
        self.caches = kv_cache.allocate(config, weights, kind, self._pages)
        self._work = Activations.allocate(config, weights, min(capacity, CHUNK))
        self._step = functools.lru_cache(1)(self._make_step)

    def feed(self, tokens: Sequence[int], kept: int = 1) -> Array:
        """Appends the tokens, and returns the logits that follow the last `kept` of them, as
        `[kept, vocabulary]`. Those lie within one chunk."""
        first_row = self.model.rotary.first_row(self.length + len(tokens))
        for start in range(0, len(tokens), CHUNK):
            piece = tokens[start : start + CHUNK]
            batch, run = self._step(len(piece))
            batch.tokens[:], batch.slots[:] = piece, range(self.length, self.length + len(piece))
            batch.positions[:] = batch.slots + first_row
            self.length += len(piece)
            batch.lengths[0] = self.length
            run()
        logits = np.empty((kept, self.config.vocabulary), np.float32)
        forward.logits(self.model, self._work, np.arange(len(piece) - kept, len(piece)), logits)
        self.weights.check_for_overflow(logits)
        return logits

    def _make_step(self, count: int) -> tuple[Batch, Callable[[], None]]:
        tokens, positions, slots = np.empty((3, count), np.int64)
        starts = np.array([[0, count], [0, 0]], np.int32)
        table = np.arange(self._pages, dtype=np.int32)[None]
        batch = Batch(tokens, positions, slots, starts[0], starts[1, :1], table)
        work = self._work.first(count)
        return batch, self.prepare(lambda: forward.forward(self.model, self.caches, batch, work))

    def prepare(self, run: Callable[[], None]) -> Callable[[], None]:
        with record() as recording:
            run()
        return recording.replay
