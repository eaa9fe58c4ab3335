"""The works on which a language model is timed, and what each asks of the hardware."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from infini.models import kv_cache
from infini.models.config import Config
from infini.models.weights import Matrix, Weights

STEP_TOKENS = 512
"""The most that an engine is fed at once."""


class Work(NamedTuple):
    label: str
    sequences: int
    depth: int
    """The tokens that each sequence has before the timing starts."""
    steps: int
    width: int = 1
    """The tokens that a step adds to each sequence."""

    @property
    def length(self) -> int:
        return self.depth + self.steps * self.width

    @property
    def timed_tokens(self) -> int:
        return self.sequences * self.steps * self.width


WORKS = {
    "prefill": Work("prefill 512", 1, 0, 1, STEP_TOKENS),
    "decode": Work("decode 128", 1, 0, 128),
    "batched_decode": Work("decode 16 x 32 after 128", 16, 128, 32),
    "deep_decode": Work("decode 64 after 4096", 1, 4096, 64),
}


def flops(work: Work, config: Config, weights: Weights) -> float:
    """Returns the operations in a mean step. Only each sequence's last token gets logits."""
    share = config.routing.chosen / max(config.routing.experts, 1)
    elements = sum(part * math.prod(matrix.shape) for matrix, part in _used(weights, share))
    keys = _visible_keys(config, np.arange(work.depth, work.length))
    of_token = 2 * elements + 4 * keys * config.heads * config.head_size
    of_token += _recurrent_flops(config)
    return work.sequences * (work.width * of_token + 2 * math.prod(weights.head.shape))


def read_bytes(work: Work, config: Config, weights: Weights, kind: str) -> float:
    """Returns the bytes that an average step reads, if its tokens choose their experts evenly and
    independently.

    Recurrent states count twice, as a step also writes all of them.
    """
    passed_over = 1 - config.routing.chosen / max(config.routing.experts, 1)
    share = 1 - passed_over ** (work.sequences * work.width)
    matrices = sum(part * matrix.nbytes for matrix, part in _used(weights, share))
    keys = _visible_keys(config, np.arange(work.depth, work.length)[work.width - 1 :: work.width])
    of_key = 2 * config.kv_heads * kv_cache.head_bytes(config, weights, kind)
    of_sequence = keys * of_key + 2 * kv_cache.state_bytes(config)
    return matrices + weights.head.nbytes + work.sequences * of_sequence


def _recurrent_flops(config: Config) -> int:
    """A token scales each element of a state, adds a product to it, and reads it with its query.
    The delta rule also reads it with the key."""
    sizes = config.recurrence
    of_element = 7 if config.traits.recurrence == "delta_rule" else 5
    of_layer = of_element * sizes.values * sizes.key_size + 2 * sizes.channels * sizes.conv_width
    return len(sizes.layers) * of_layer


def _used(weights: Weights, share_of_experts: float) -> Iterator[tuple[Matrix, float]]:
    """The layers' matrices, each with the share of it that takes part."""
    routed = {id(matrix) for layer in weights.layers for matrix in (layer.experts or ())[1:]}
    for matrix in weights.layer_matrices():
        yield matrix, share_of_experts if id(matrix) in routed else 1


def _visible_keys(config: Config, positions: np.ndarray) -> float:
    """Returns the mean number of keys that a token at these positions sees, summed over layers."""
    windows = [config.windows[number] for number in config.attention_layers]
    earlier = [positions if size < 0 else np.minimum(positions, size) for size in windows]
    return float(np.mean(np.sum(earlier, axis=0))) + len(earlier)
