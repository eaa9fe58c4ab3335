from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from infini import ops
from infini.bench.engines import Engine
from infini.core.dtypes import float32
from infini.engine.runner import Chunk, Runner
from infini.engine.scheduler import pages_for
from infini.formats.packed import PackedWeight
from infini.models.config import Config
from infini.models.weights import Array, Experts, Weights
from infini.quantization import dequantize

TEXTS, TOKENS = 4, 128
"""The tokens of one text are much alike, so several short ones give a steadier mean."""


class _Unrecorded(Runner):
    def prepare(self, run: Callable[[], None]) -> Callable[[], None]:
        return run


def _exact_logits(config: Config, weights: Weights, tokens: list[int]) -> Array:
    """Computes the logits in float32. It runs unrecorded, so that only one layer is dequantised at
    a time: a recording would keep them all."""
    head, count, pages = _dequantized(weights.head), len(tokens), pages_for(len(tokens))
    in_float32 = weights._replace(dtype=float32, cache_dtype=float32, head=head)
    runner = _Unrecorded(config, in_float32, pages, max_tokens=count, max_sequences=count)
    layers: Any = map(_dequantized, weights.layers)
    runner.model = runner.model._replace(weights=in_float32._replace(layers=layers))
    runner.forward([Chunk(tokens, 0, range(pages), count)])
    return runner.logits(range(count))


def _dequantized(part: Any) -> Any:
    if isinstance(part, PackedWeight):
        return dequantize(part)
    if isinstance(part, Experts):
        router, *stacks = map(_dequantized, part)
        return Experts(router, *(x.reshape(len(router), -1, x.shape[-1]) for x in stacks))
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
        engine.rewind(0)
        for place in range(TOKENS):
            row = engine.feed([tokens[place : place + 1]])
            logits[name].append(row[0].copy())
            if len(tokens) == place + 1:
                drawn = ops.sample_tokens(row, seed=np.array([seed]), offset=np.array([place]))
                tokens.append(drawn.item())
    exact = _exact_logits(config, weights, tokens[:TOKENS])
    return {name: [*map(kl_divergence, exact, logits[name])] for name in engines}


def kl_divergence(exact: Array, logits: Array) -> float:
    p, q = (x - np.logaddexp.reduce(x) for x in (exact.astype(float), logits.astype(float)))
    return float(np.sum(np.exp(p) * (p - q)))
