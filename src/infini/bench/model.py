"""Times a language model's prefill and decode: ours, and the peers that are installed."""

import functools
import inspect
import math
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import infini
from infini.bench import divergence, limits, timing
from infini.bench.divergence import Engine
from infini.core.dtypes import DType, bfloat16, float32
from infini.core.errors import is_installed
from infini.formats.packed import PackedWeight
from infini.formats.table import FORMATS
from infini.loaders.config import read_config
from infini.loaders.files import ModelError, ModelFiles
from infini.loaders.gguf import GgufFile
from infini.loaders.sources import open_model
from infini.loaders.weights import read_weights
from infini.models.config import Config
from infini.models.decoder import Decoder
from infini.models.weights import Array, Weights

PREFILL_TOKENS, DECODE_TOKENS = 512, 128
STOCK, ACCELERATED = "transformers", "accelerated"
_LIMIT = "hardware limit"
_COMPARED_PROMPT, _COMPARED_STEPS = 32, 32


class Rates(NamedTuple):
    """In tokens per second. Decode starts from an empty context, as in `llama-bench`."""

    engine: str
    dtype: str
    """Or the main format of quantised weights."""
    prefill: float
    decode: float
    logit_error: float | None
    """The root mean square of the difference from the logits of transformers in float32."""
    kl_divergence: float | None
    """What the kernels add to a quantised model. See `divergence`."""


class _Ours(Decoder):
    def restart(self) -> None:
        self.length = 0


class _Transformers:
    def __init__(self, source: str, dtype: DType, is_accelerated: bool = False) -> None:
        import transformers

        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        loader: Any = transformers.AutoModelForCausalLM
        self._model = loader.from_pretrained(source, dtype=dtype.name).eval()
        if is_accelerated:
            infini.accelerate(self._model)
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


def usual_dtypes(source: str) -> list[DType | None]:
    """A GGUF file or a quantised model runs as it does in `infini generate`."""
    model = open_model(source)
    is_plain = isinstance(model, ModelFiles) and not model.read_json("config.json").get(
        "quantization_config"
    )
    return [bfloat16, float32] if is_plain else [None]


def measure(source: str, dtype: DType | None, rounds: int) -> list[Rates]:
    model = open_model(source)
    config = read_config(model)
    if config.context < PREFILL_TOKENS:
        raise ModelError(f"{source}: the benchmark needs a context of {PREFILL_TOKENS} tokens")
    path = Path(model.source) if isinstance(model, GgufFile) else None
    weights = read_weights(model, config, dtype, keep_narrower=path is not None)
    format = _main_format(weights)
    engines: dict[str, Engine] = {"infini": _Ours(config, weights, PREFILL_TOKENS)}
    if is_installed("llama_cpp") and is_installed("gguf") and (path or not format):
        from infini.bench.llama_cpp import LlamaCpp

        engines["llama.cpp"] = LlamaCpp(config, path or weights, PREFILL_TOKENS)
    tokens = np.random.default_rng(0).integers(config.vocabulary, size=PREFILL_TOKENS).tolist()
    exact = None
    if is_installed("transformers") and is_installed("torch") and not (path or format):
        exact = _logits(_Transformers(source, float32), tokens)
        engines[ACCELERATED] = _Transformers(source, weights.dtype, is_accelerated=True)
        engines[STOCK] = _Transformers(source, weights.dtype)
    logits = {name: _logits(engine, tokens) for name, engine in engines.items()}
    _check_agreement(logits)
    errors = {} if exact is None else {n: _distance(each, exact) for n, each in logits.items()}
    divergences = divergence.measure(config, weights, engines) if format else {}

    flops, read_bytes = _work(config, weights)
    operand = FORMATS[format].layout if format else weights.dtype
    probes = {"fma": limits.multiplies(operand), "read": limits.reads(read_bytes)}
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in (*engines, _LIMIT)}
    steps = [[token] for token in tokens[:DECODE_TOKENS]]
    for _ in range(rounds):
        for name, engine in engines.items():
            samples[name].append((_rate(engine, [tokens]), _rate(engine, steps)))
        seconds = timing.race(probes, 9)
        peak = limits.flops_of_multiplies(operand) / seconds["fma"]
        samples[_LIMIT].append((PREFILL_TOKENS * peak / flops, 1 / seconds["read"]))
    medians = {name: np.median(pairs, axis=0).tolist() for name, pairs in samples.items()}
    kind = format or weights.dtype.name
    return [
        Rates(name, kind, prefill, decode, errors.get(name), divergences.get(name))
        for name, (prefill, decode) in medians.items()
    ]


def _main_format(weights: Weights) -> str | None:
    """Returns the format that most of the layers' packed weights have, if there are any."""
    counts: Counter[str] = Counter()
    for matrix in weights.layer_matrices():
        if isinstance(matrix, PackedWeight):
            counts[matrix.format] += matrix.rows * matrix.columns
    return max(counts, key=counts.__getitem__, default=None)


def _rate(engine: Engine, pieces: list[list[int]]) -> float:
    for warming in (True, False):
        engine.restart()
        started = time.perf_counter()
        for piece in pieces[:1] if warming else pieces:
            engine.feed(piece)
    return sum(map(len, pieces)) / (time.perf_counter() - started)


def _logits(engine: Engine, tokens: list[int]) -> Array:
    """After a prompt and after each of some single tokens, so that both phases count."""
    steps = [[token] for token in tokens[_COMPARED_PROMPT:][:_COMPARED_STEPS]]
    pieces = [tokens[:_COMPARED_PROMPT], *steps]
    return np.concatenate([engine.feed(piece).ravel().astype(np.float64) for piece in pieces])


def _distance(logits: Array, exact: Array) -> float:
    return float(np.sqrt(np.mean(np.square(logits - exact))))


def _check_agreement(logits: dict[str, Array]) -> None:
    for name in logits:
        if not np.corrcoef(logits[name], logits["infini"])[0, 1] > 0.99:
            warnings.warn(f"the logits of {name} differ from ours", stacklevel=1)


def _work(config: Config, weights: Weights) -> tuple[int, int]:
    """The FLOPs of the prefill, and the mean bytes that a step of the decode reads."""
    matrices = list(weights.layer_matrices())
    channels = len(weights.layers) * config.head_size
    flops = 2 * PREFILL_TOKENS * sum(math.prod(matrix.shape) for matrix in matrices)
    flops += 2 * math.prod(weights.head.shape) + 2 * PREFILL_TOKENS**2 * config.heads * channels
    cache_bytes = DECODE_TOKENS * config.kv_heads * channels * weights.cache_dtype.size
    return flops, sum(matrix.nbytes for matrix in (*matrices, weights.head)) + cache_bytes
