"""A model's sizes and settings, whichever kind of file gave them."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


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
    frequencies: NDArray[np.float64]
    """The angle by which each pair of channels turns from one position to the next."""
    biased: Collection[str]
    """The projections that have a bias."""
    normalises_heads: bool
    ties_embeddings: bool
    end_tokens: frozenset[int]
    context_key: str | None = None
    """The key of `config.json` that cuts the context short, if one does."""
