"""Times a language model's prefill and decode: ours, and the peers that are installed."""

import functools
import inspect
import statistics
import time
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from infini.cli.benchmark import limits, timing
from infini.cli.options import is_installed
from infini.core.dtypes import DType
from infini.models.config import Config, read_config
from infini.models.decoder import Decoder
from infini.models.files import ModelError, ModelFiles
from infini.models.weights import Array, Weights, read_weights

PREFILL_TOKENS, DECODE_TOKENS = 512, 128
_LIMIT = "hardware limit"


class Engine(Protocol):
    def restart(self) -> None: ...
    def feed(self, tokens: Sequence[int]) -> Array:
        """The logits of the next token."""


class Rates(NamedTuple):
    """In tokens per second. Decode starts from an empty context, as in `llama-bench`."""

    engine: str
    dtype: str
    prefill: float
    decode: float


class _Ours(Decoder):
    def restart(self) -> None:
        self.length = 0


class _Transformers:
    def __init__(self, source: str, dtype: DType) -> None:
        import transformers

        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        loader: Any = transformers.AutoModelForCausalLM
        self._model = loader.from_pretrained(source, dtype=dtype.name).eval()
        self._make_cache = functools.partial(transformers.DynamicCache, config=self._model.config)
        self.restart()

    def restart(self) -> None:
        names = inspect.signature(self._model.forward).parameters
        self._cache = {"cache" if "cache" in names else "past_key_values": self._make_cache()}

    def feed(self, tokens: Sequence[int]) -> Array:
        import torch

        with torch.inference_mode():
            ids = torch.tensor([tokens])
            output = self._model(ids, **self._cache, use_cache=True, logits_to_keep=1)
        return np.asarray(output.logits[0].float())


def measure(source: str, dtype: DType | None, rounds: int) -> list[Rates]:
    files = ModelFiles(source)
    config = read_config(files)
    if config.context < PREFILL_TOKENS:
        raise ModelError(f"{source}: the benchmark needs a context of {PREFILL_TOKENS} tokens")
    weights = read_weights(files, config, dtype, keep_narrower=False)
    engines: dict[str, Engine] = {"infini": _Ours(config, weights, PREFILL_TOKENS)}
    if is_installed("llama_cpp") and is_installed("gguf"):
        from infini.cli.benchmark.llama_cpp import LlamaCpp

        engines["llama.cpp"] = LlamaCpp(config, weights, PREFILL_TOKENS)
    if is_installed("transformers") and is_installed("torch"):
        engines["transformers"] = _Transformers(source, weights.dtype)
    tokens = np.random.default_rng(0).integers(config.vocabulary, size=PREFILL_TOKENS).tolist()
    _check_agreement(engines, tokens[:8])

    flops, read_bytes = _work(config, weights)
    probes = {"fma": limits.multiplies(), "read": limits.reads(read_bytes)}
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in (*engines, _LIMIT)}
    steps = [[token] for token in tokens[:DECODE_TOKENS]]
    for _ in range(rounds):
        for name, engine in engines.items():
            samples[name].append((_rate(engine, [tokens]), _rate(engine, steps)))
        seconds = timing.race(probes, 9)
        peak = limits.fma_flops() / seconds["fma"]
        samples[_LIMIT].append((PREFILL_TOKENS * peak / flops, 1 / seconds["read"]))
    return [
        Rates(name, weights.dtype.name, *map(statistics.median, zip(*pairs, strict=True)))
        for name, pairs in samples.items()
    ]


def _rate(engine: Engine, pieces: list[list[int]]) -> float:
    for warming in (True, False):
        engine.restart()
        started = time.perf_counter()
        for piece in pieces[:1] if warming else pieces:
            engine.feed(piece)
    return sum(map(len, pieces)) / (time.perf_counter() - started)


def _check_agreement(engines: dict[str, Engine], tokens: list[int]) -> None:
    logits = {name: engine.feed(tokens).ravel() for name, engine in engines.items()}
    for name in engines:
        if not np.corrcoef(logits[name], logits["infini"])[0, 1] > 0.99:
            warnings.warn(f"the logits of {name} differ from ours", stacklevel=1)


def _work(config: Config, weights: Weights) -> tuple[int, int]:
    """The FLOPs of the prefill, and the mean bytes that a step of the decode reads."""
    matrices = [
        weight
        for layer in weights.layers
        for weight, _ in (layer.qkv, layer.attention_out, layer.gate_up, layer.down)
    ]
    channels = len(weights.layers) * config.head_size
    flops = 2 * PREFILL_TOKENS * sum(matrix.size for matrix in matrices) + 2 * weights.head.size
    flops += 2 * PREFILL_TOKENS**2 * config.heads * channels
    cache_bytes = DECODE_TOKENS * config.kv_heads * channels * weights.dtype.size
    return flops, sum(matrix.nbytes for matrix in (*matrices, weights.head)) + cache_bytes
