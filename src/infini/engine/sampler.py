"""Generating tokens with a decoder."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from infini import ops
from infini.models.decoder import Decoder
from infini.models.weights import Array

_COLDEST = 1e-6
"""Below this temperature the choice is greedy, before scaled logits could overflow."""


class Sampler(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None

    def choose(self, logits: Array, step: int) -> int:
        is_greedy = self.temperature < _COLDEST or self.top_p == 0
        if not is_greedy:
            ops.mul(logits, np.array(1 / self.temperature, np.float32), logits)
        chosen = ops.top_k_top_p_sampling_from_logits(
            logits,
            top_k=1 if is_greedy else self.top_k,
            top_p=self.top_p,
            check_nan=True,
            seed=self.seed,
            offset=step,
        )
        return int(chosen[0])


def generate(decoder: Decoder, prompt: Sequence[int], sampler: Sampler) -> Iterator[int]:
    """Goes on for as long as it is asked, which must be within the decoder's capacity."""
    tokens = prompt
    for step in itertools.count():
        tokens = [sampler.choose(decoder.feed(tokens), step)]
        yield tokens[0]
