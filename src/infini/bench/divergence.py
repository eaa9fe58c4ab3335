"""How far an engine's predictions are from those of its dequantised weights in float32.

The text is drawn from the model itself at temperature 1, so it is the kind that the model meets.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from infini import ops
from infini.core.dtypes import float32
from infini.formats.packed import PackedWeight
from infini.models.config import Config
from infini.models.decoder import Decoder
from infini.models.weights import Array, Weights
from infini.quantization import dequantize

TEXTS, TOKENS = 4, 128
"""The tokens of one text are much alike, so several short ones give a steadier mean."""


class Engine(Protocol):
    def restart(self) -> None: ...
    def feed(self, tokens: Sequence[int]) -> Array:
        """The logits of the next token."""


class _Dequantized(Decoder):
    """It holds the floats of one layer at a time, where a recording would keep them all."""

    def __init__(self, config: Config, weights: Weights, capacity: int) -> None:
        layers: Any = map(_dequantized, weights.layers)
        in_float32 = weights._replace(dtype=float32, cache_dtype=float32, layers=layers)
        super().__init__(config, in_float32._replace(head=_dequantized(weights.head)), capacity)

    def prepare(self, run: Callable[[], None]) -> Callable[[], None]:
        return run


def _dequantized(part: Any) -> Any:
    if isinstance(part, PackedWeight):
        return dequantize(part)
    if isinstance(part, tuple):
        return getattr(part, "_make", tuple)(map(_dequantized, part))
    return part


def measure(config: Config, weights: Weights, engines: Mapping[str, Engine]) -> dict[str, float]:
    """Returns each engine's mean KL divergence, in nats for a token. The first draws the texts."""
    found = [_of_one_text(config, weights, engines, seed) for seed in range(TEXTS)]
    return {name: float(np.mean([each[name] for each in found])) for name in engines}


def _of_one_text(
    config: Config, weights: Weights, engines: Mapping[str, Engine], seed: int
) -> dict[str, list[float]]:
    tokens = [min(config.end_tokens, default=0) % config.vocabulary]
    logits: dict[str, list[Array]] = {name: [] for name in engines}
    for name, engine in engines.items():
        engine.restart()
        for place in range(TOKENS):
            logits[name].append(engine.feed(tokens[place : place + 1]).ravel().copy())
            if len(tokens) == place + 1:
                row, seeds, places = logits[name][-1][None], np.array([seed]), np.array([place])
                tokens += ops.sample_tokens(row, seed=seeds, offset=places).tolist()
    exact = _Dequantized(config, weights, TOKENS).feed(tokens[:TOKENS], kept=TOKENS)
    return {name: [*map(kl_divergence, exact, logits[name])] for name in engines}


def kl_divergence(exact: Array, logits: Array) -> float:
    p, q = (x - np.logaddexp.reduce(x) for x in (exact.astype(float), logits.astype(float)))
    return float(np.sum(np.exp(p) * (p - q)))
