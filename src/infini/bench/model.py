"""Times a language model: on our runner, and on the peers that are installed."""

import statistics
import warnings
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from infini.bench import divergence, engines, limits, model_work, timing
from infini.bench.engines import Engine, Ours, Transformers
from infini.bench.model_work import Work
from infini.core.dtypes import DType, bfloat16, float32
from infini.core.errors import is_installed
from infini.formats.packed import PackedWeight
from infini.formats.table import FORMATS, Format
from infini.loaders.config import read_config
from infini.loaders.files import ModelError, ModelFiles
from infini.loaders.gguf import GgufFile
from infini.loaders.sources import open_model
from infini.loaders.weights import read_weights
from infini.models.weights import Array, Weights

if TYPE_CHECKING:
    from infini.bench.llama_cpp import LlamaModel

OURS, LLAMA_CPP, STOCK, ACCELERATED = "infini", "llama.cpp", "transformers", "accelerated"
LIMIT = "hardware limit"
COMPARED = Work("logits", 1, 32, 32)
"""The run whose logits are compared: a prompt, then single tokens, to cover prefill and decode."""


class Rate(NamedTuple):
    tokens_per_second: float
    settings: str
    """The settings that llama.cpp ran with or, for the hardware limit, the limiting resource."""


class Errors(NamedTuple):
    logit_error: float | None
    """The root-mean-square difference from the logits that transformers computes in float32."""
    kl_divergence: float | None
    """What the kernels and the KV cache add to a quantised model. See `divergence`."""


def usual_dtypes(source: str) -> list[DType | None]:
    """Returns the dtypes to time by default. For a GGUF file or a quantised model that is `[None]`,
    so the model runs as it does in `infini generate`."""
    model = open_model(source)
    is_plain = isinstance(model, ModelFiles) and not model.read_json("config.json").get(
        "quantization_config"
    )
    return [bfloat16, float32] if is_plain else [None]


class Comparison:
    """One model, loaded into each engine. `kind` is that of our KV cache."""

    def __init__(self, source: str, dtype: DType | None, kind: str) -> None:
        self._source, self._kind = source, kind
        model = open_model(source)
        is_gguf = isinstance(model, GgufFile)
        self._config = config = read_config(model)
        self._weights = weights = read_weights(
            model, config, dtype, keep_narrower=is_gguf, pack=True
        )
        self._format = _main_format(weights)
        self._is_quantized = not self._format.layout.floats
        self.dtype = self._format.name if self._is_quantized else weights.dtype.name
        """The name of the compute dtype or, for quantised weights, of their main format."""
        self.notes: list[str] = []

        self._llama: LlamaModel | None = None
        if is_installed("llama_cpp") and is_installed("gguf"):
            try:
                self._llama = self._in_llama_cpp(model)
            except ModelError as error:
                self.notes.append(f"llama.cpp is left out: {error}")
        self._in_torch: dict[str, Engine] = {}
        has_torch = is_installed("transformers") and is_installed("torch")
        if has_torch and not (is_gguf or self._is_quantized):
            self._in_torch[ACCELERATED] = Transformers(source, weights.dtype, is_accelerated=True)
            self._in_torch[STOCK] = Transformers(source, weights.dtype)

        self._logits = {
            name: self._compared(each) for name, each in self._engines(COMPARED).items()
        }
        for name, logits in self._logits.items():
            if not np.corrcoef(logits, self._logits[OURS])[0, 1] > 0.99:
                warnings.warn(f"the logits of {name} differ from ours", stacklevel=1)

    def _in_llama_cpp(self, model: ModelFiles | GgufFile) -> "LlamaModel":
        from infini.bench.llama_cpp import WRITABLE, LlamaModel

        config = self._config
        if isinstance(model, GgufFile):
            return LlamaModel(config, Path(model.source))
        if self._is_quantized or config.architecture not in WRITABLE:
            raise ModelError("a GGUF file of this model brings it in")
        plain = read_weights(model, config, self._weights.dtype, keep_narrower=False)
        return LlamaModel(config, plain)

    @property
    def names(self) -> list[str]:
        return [*self._logits, LIMIT]

    def rates(self, work: Work, rounds: int) -> dict[str, Rate]:
        """Returns the medians of alternating rounds, ours first and the hardware's limit last."""
        tokens, settings = self._tokens(work), {}
        rivals: dict[str, Engine] = {OURS: Ours(self._config, self._weights, self._kind, work)}
        if self._llama:
            rivals[LLAMA_CPP] = quickest = self._llama.quickest(work, tokens, self._kind != "auto")
            settings[LLAMA_CPP] = str(quickest.settings)
        if not work.depth:
            rivals |= self._in_torch
        for engine in rivals.values():
            engines.fill(engine, tokens[:, : work.depth])
            engine.rewind(work.depth)  # A recurrent state has to be saved here.
            engine.feed(tokens[:, work.depth :][:, : work.width].tolist())  # This may compile.

        layout = self._format.layout
        flops = model_work.flops(work, self._config, self._weights)
        size = model_work.read_bytes(work, self._config, self._weights, self._kind)
        probes = {"arithmetic": limits.multiplies(layout), "bandwidth": limits.reads(int(size))}
        samples: dict[str, list[float]] = {name: [] for name in (*rivals, *probes)}
        for _ in range(rounds):
            for name, engine in rivals.items():
                samples[name].append(engines.rate(engine, work, tokens))
            seconds = timing.race(probes, 9)
            seconds["arithmetic"] *= flops / limits.flops_of_multiplies(layout)
            for name, of_step in seconds.items():
                samples[name].append(work.sequences * work.width / of_step)

        medians = {name: statistics.median(each) for name, each in samples.items()}
        tighter = min(probes, key=medians.__getitem__)
        rates = {name: Rate(medians[name], settings.get(name, "")) for name in rivals}
        return rates | {LIMIT: Rate(medians[tighter], tighter)}

    def errors(self) -> dict[str, Errors]:
        distances, divergences = {}, {}
        if self._in_torch:
            exact = self._compared(Transformers(self._source, float32))
            for name, logits in self._logits.items():
                distances[name] = float(np.sqrt(np.mean(np.square(logits - exact))))
        if self._is_quantized or self._kind != "auto":
            rivals = self._engines(Work("text", 1, 0, divergence.TOKENS))
            divergences = divergence.measure(self._config, self._weights, rivals)
        return {name: Errors(distances.get(name), divergences.get(name)) for name in self._logits}

    def _engines(self, work: Work) -> dict[str, Engine]:
        found: dict[str, Engine] = {OURS: Ours(self._config, self._weights, self._kind, work)}
        if self._llama:
            found[LLAMA_CPP] = self._llama.context(work)
        return found | self._in_torch

    def _tokens(self, work: Work) -> Array:
        shape = work.sequences, work.length
        return np.random.default_rng(0).integers(self._config.vocabulary, size=shape)

    def _compared(self, engine: Engine) -> Array:
        pieces = np.split(self._tokens(COMPARED), range(COMPARED.depth, COMPARED.length), axis=1)
        engine.rewind(0)
        return np.concatenate([engine.feed(piece.tolist())[0].astype(float) for piece in pieces])


def _main_format(weights: Weights) -> Format:
    """Returns the format that most of the layers' weights have."""
    counts: Counter[str] = Counter()
    for matrix in weights.layer_matrices():
        if isinstance(matrix, PackedWeight):
            counts[matrix.format] += matrix.rows * matrix.columns
    return FORMATS[max(counts, key=counts.__getitem__)]
