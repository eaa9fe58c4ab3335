"""A model's sizes and settings, whichever kind of file gave them."""

from collections.abc import Collection
from dataclasses import dataclass, field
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


NO_ROPE = Rope(np.empty(0))
"""That of a model whose attention is blind to positions."""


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
    has_shared_expert: bool = False
    """Whether those layers have the MLP too, and add its output to that of the experts."""


class Recurrence(NamedTuple):
    """The sizes of the recurrent layers. The default is that of a model without any.

    Each head keeps a state of `[head_size, key_size]`, to which a token adds its value times its
    key, and which its query reads. Mamba-2 calls these three x, B and C.
    """

    layers: Collection[int] = ()
    """Those that have a recurrence in place of attention."""
    heads: int = 0
    head_size: int = 0
    key_heads: int = 0
    """Consecutive heads share a query and a key."""
    key_size: int = 0
    conv_width: int = 1

    @property
    def values(self) -> int:
        return self.heads * self.head_size

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def channels(self) -> int:
        """Those of the convolution, through which queries, keys and values all go."""
        return 2 * self.keys + self.values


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
    recurrence: Recurrence = field(default_factory=Recurrence)

    @property
    def attention_layers(self) -> list[int]:
        return [n for n in range(len(self.windows)) if n not in self.recurrence.layers]

    @property
    def query_rows(self) -> int:
        """Those of the queries' projection, gates included."""
        return self.heads * self.head_size * (2 if self.traits.gates_attention else 1)

    @property
    def traits(self) -> Architecture:
        return ARCHITECTURES[self.architecture]

    @property
    def residual_eps(self) -> float:
        """The residual is kept divided by `residual_scale`, which saves scaling each output. With
        this epsilon, a norm of it gives what it would have given."""
        return self.eps / self.residual_scale**2
