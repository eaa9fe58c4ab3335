"""Our runner and transformers behind one interface, and the timing of a work on it."""

import functools
import inspect
import time
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

import infini
from infini.bench import other_threads
from infini.bench.model_work import STEP_TOKENS, Work
from infini.core.dtypes import DType
from infini.engine.runner import Chunk, Runner
from infini.engine.scheduler import pages_for
from infini.engine.sizing import default_pages
from infini.models.config import Config
from infini.models.weights import Array, Weights

Rows = Sequence[Sequence[int]]
"""A list of tokens for each sequence. All the lists have the same length."""


class Engine(Protocol):
    def rewind(self, length: int) -> None:
        """Forgets all but the first `length` tokens of each sequence."""

    def feed(self, rows: Rows) -> Array:
        """Appends the tokens, and returns the logits of each sequence's next one."""


def fill(engine: Engine, prompts: Array) -> None:
    engine.rewind(0)
    width = STEP_TOKENS // len(prompts)
    for start in range(0, prompts.shape[1], width):
        engine.feed(prompts[:, start : start + width].tolist())


def rate(engine: Engine, work: Work, tokens: Array) -> float:
    """Returns tokens per second. The engine holds the first `work.depth` of each row already."""
    starts = range(work.depth, work.length, work.width)
    steps = [tokens[:, start : start + work.width].tolist() for start in starts]
    other_threads.wait_until_idle()
    engine.rewind(work.depth)
    # Warm the caches, which the previous rival has filled.
    engine.feed([row[:1] for row in steps[0]])
    engine.rewind(work.depth)
    started = time.perf_counter()
    for rows in steps:
        engine.feed(rows)
    return work.timed_tokens / (time.perf_counter() - started)


class Ours:
    def __init__(self, config: Config, weights: Weights, kind: str, work: Work) -> None:
        """The pool is as large as an `LLM`'s, so the kernels see the same shapes."""
        each = pages_for(work.length)
        pool = max(work.sequences * each, default_pages(config, weights, kind))
        self._runner = Runner(config, weights, pool, kind, states=work.sequences)
        self._pages = [[*range(n * each, (n + 1) * each)] for n in range(work.sequences)]
        self._length, self._final_length = 0, work.length

    def rewind(self, length: int) -> None:
        """Resets only the length. Recurrent states can go back only to the start, but stale states
        take as long to run as the right ones."""
        self._length = length

    def feed(self, rows: Rows) -> Array:
        start, width = self._length, len(rows[0])
        self._runner.forward(
            [Chunk(row, start, self._pages[n], self._final_length, n) for n, row in enumerate(rows)]
        )
        self._length += width
        return self._runner.logits(range(width - 1, len(rows) * width, width))


class Transformers:
    """An engine that runs the model in transformers. It can rewind only to the start."""

    def __init__(self, source: str, dtype: DType, is_accelerated: bool = False) -> None:
        import transformers

        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        loader: Any = transformers.AutoModelForCausalLM
        self._model = loader.from_pretrained(source, dtype=dtype.name).eval()
        if is_accelerated:
            infini.accelerate(self._model)
        self._make_cache = functools.partial(transformers.DynamicCache, config=self._model.config)
        self.rewind(0)

    def rewind(self, length: int) -> None:
        names = inspect.signature(self._model.forward).parameters
        self._cache = {"cache" if "cache" in names else "past_key_values": self._make_cache()}

    def feed(self, rows: Rows) -> Array:
        import torch

        with torch.inference_mode():
            ids = torch.tensor(rows, device="cpu")
            output = self._model(ids, **self._cache, use_cache=True, logits_to_keep=1)
        return np.asarray(output.logits[:, -1].float())
