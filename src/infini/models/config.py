"""A model's sizes and settings, whichever kind of file gave them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from infini.models.architectures import ARCHITECTURES, Architecture

Frequencies = NDArray[np.float64]
"""The angle by which each pair of channels turns from one position to the next."""


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Frequencies
    amplitude: float = 1.0
    """It multiplies the cosines and sines."""
    long_frequencies: Frequencies | None = None
    """LongRoPE's, for all positions of a sequence of more than `short_context` tokens."""
    short_context: int | None = None


class Routing(NamedTuple):
    """The default is that of a model without experts."""

    experts: int = 0
    chosen: int = 0
    """How many experts each token goes to."""
    intermediate: int = 0
    renormalises: bool = True
    """Whether the chosen experts' weights are scaled to sum to 1."""
    layers: Collection[int] = ()
    """Those that have experts in place of an MLP."""


@dataclass(frozen=True)
class Config:
    architecture: str
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    eps: float
    windows: list[int]
    """For each layer, how many earlier tokens a token sees, or -1 for all."""
    ropes: list[Rope]
    """For each layer."""
    routing: Routing
    biased: Collection[str]
    """The projections that have a bias."""
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    """It multiplies the outputs of attention and of the MLP."""
    logit_divisor: float
    logit_cap: float | None
    ties_embeddings: bool
    end_tokens: frozenset[int]
    context_key: str | None = None
    """The key of `config.json` that cuts the context short, if one does."""

    @property
    def traits(self) -> Architecture:
        return ARCHITECTURES[self.architecture]

    @property
    def residual_eps(self) -> float:
        """The residual is kept divided by `residual_scale`, which saves scaling each output. With
        this epsilon, a norm of it gives what it would have given."""
        return self.eps / self.residual_scale**2
