"""Runs the forward pass. It owns the KV cache, the buffers and the recordings."""

import time
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from infini.core.allocation import aligned_empty
from infini.core.integers import ceil_div
from infini.models import forward, kv_cache
from infini.models.batch import Activations, Batch
from infini.models.config import Config
from infini.models.kv_cache import PAGE
from infini.models.rotary import RotaryTables
from infini.models.weights import Array, Weights
from infini.runtime.recording import record

MAX_TOKENS = 512
"""The tokens of a step, which bound the activations' memory."""
MAX_SEQUENCES = 64
_RECORDINGS = 2 * MAX_SEQUENCES
"""Enough for every step that only decodes, and as many others."""

_Replay = Callable[[], None]


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    """The position of the first. Those before it are in the pages."""
    pages: Sequence[int]
    """The sequence's pages, in order, with room for these tokens."""
    length: int
    """The sequence's known tokens, later chunks included. Rotary frequencies can depend on it."""
    state: int = 0
    """The sequence's place among the recurrent states."""


class Runner:
    """Runs the model's steps. The caller assigns the pages and states to the sequences.

    Reading the weights evicts everything else from the CPU's caches, so a step's Python runs cold.
    Indices are therefore written through plain buffers, which run far less code than NumPy does.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        pages: int,
        kind: str = "auto",
        max_tokens: int = MAX_TOKENS,
        max_sequences: int = MAX_SEQUENCES,
        states: int = 1,
    ) -> None:
        self.pages, self.max_tokens, self.max_sequences = pages, max_tokens, max_sequences
        self.states = states if config.recurrence.layers else 0
        self.context = min(config.context, pages * PAGE)
        """The most tokens that one sequence can have."""
        self.recording_seconds = 0.0
        """The time that has gone into planning and compiling."""
        weights = kv_cache.suit_weights(config, weights, kind)
        self.model = forward.Model(config, weights, RotaryTables(config, self.context))
        self.caches = kv_cache.allocate(config, weights, kind, pages, self.states)
        self._work = Activations.allocate(config, weights.dtype, weights.cache_dtype, max_tokens)
        self._table = np.zeros((max_sequences, ceil_div(self.context, PAGE)), np.int32)
        self._table_rows = [row.data for row in self._table]
        self._logits = aligned_empty((max_sequences, config.vocabulary), np.float32)
        self._layers: dict[int, tuple[memoryview, _Replay]] = {}
        self._heads: dict[int, tuple[memoryview, Array, _Replay]] = {}

    def forward(self, chunks: Sequence[Chunk]) -> None:
        """Runs one step, of at most `max_sequences` chunks and `max_tokens` tokens in all."""
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        query_starts, lengths, states, resumes = [0], [], [], []
        for row, (new, start, pages, length, state) in enumerate(chunks):
            stop, first_row = start + len(new), self.model.rotary.first_row(length)
            tokens += new
            positions += range(first_row + start, first_row + stop)
            for position in range(start, stop):
                slots.append(pages[position // PAGE] * PAGE + position % PAGE)
            query_starts.append(len(tokens))
            lengths.append(stop)
            states.append(state)
            resumes.append(start > 0)
            self._table_rows[row][: len(pages)] = array("i", pages)
        if absent := min(len(tokens), self.max_sequences) - len(chunks):
            query_starts += query_starts[-1:] * absent
            lengths += [0] * absent
            states += [-1] * absent
            resumes += [False] * absent
        indices, replay = self._layers_for(len(tokens))
        indices[:] = array(
            "i", tokens + positions + slots + query_starts + lengths + states + resumes
        )
        replay()

    def logits(self, rows: Sequence[int]) -> Array:
        """The logits that follow at most `max_sequences` of the last step's tokens, which `rows`
        counts across its chunks. The next call overwrites them."""
        indices, logits, replay = self._head_for(len(rows))
        indices[:] = array("i", rows)
        replay()
        return logits

    def clock(self) -> float:
        """Returns seconds, without those that went into planning and compiling."""
        return time.perf_counter() - self.recording_seconds

    def copy_state(self, source: int, target: int) -> None:
        for cache in self.caches:
            for pool in cache if isinstance(cache, kv_cache.LayerStates) else ():
                pool[target] = pool[source]

    def compile(self) -> None:
        """Compiles the kernels of steps of any size, and runs none."""
        for rows in range(1, self.max_sequences + 1):
            self._head_for(rows)
        long_steps = range(self.max_tokens, self.max_sequences, -37)
        for tokens in (*long_steps, *range(1, min(self.max_sequences, self.max_tokens) + 1)):
            self._layers_for(tokens)

    def _layers_for(self, count: int) -> tuple[memoryview, _Replay]:
        """Padding would cost arithmetic, so each count of tokens has its own recording."""
        found = self._layers.pop(count, None)
        if found is None:
            table = self._table[:count]
            indices = np.zeros(3 * count + 4 * len(table) + 1, np.int32)
            tokens, positions, slots = indices[: 3 * count].reshape(3, -1)
            query_starts, rest = np.split(indices[3 * count :], [len(table) + 1])
            lengths, *states = rest.reshape(3, -1)
            batch = Batch(tokens, positions, slots, query_starts, lengths, table, *states)
            work = self._work.first(count)
            replay = self.prepare(lambda: forward.forward(self.model, self.caches, batch, work))
            found = indices.data, replay
            if len(self._layers) >= _RECORDINGS:
                del self._layers[next(iter(self._layers))]  # The least recently used.
        self._layers[count] = found
        return found

    def _head_for(self, count: int) -> tuple[memoryview, Array, _Replay]:
        if count not in self._heads:
            rows, out = np.zeros(count, np.int32), self._logits[:count]
            replay = self.prepare(lambda: forward.logits(self.model, self._work, rows, out))
            self._heads[count] = rows.data, out, replay
        return self._heads[count]

    def prepare(self, run: Callable[[], None]) -> _Replay:
        """Returns what makes the calls that `run` makes."""
        started = time.perf_counter()
        with record() as recording:
            run()
        self.recording_seconds += time.perf_counter() - started
        return recording.replay
