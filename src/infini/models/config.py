"""A model's sizes and settings, whichever kind of file gave them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from infini.models.architectures import ARCHITECTURES, Architecture

Frequencies = NDArray[np.float64]
"""The RoPE angle by which each pair of channels rotates from one position to the next."""


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Frequencies
    amplitude: float = 1.0
    """The factor that multiplies the cosines and sines."""
    long_frequencies: Frequencies | None = None
    """LongRoPE's frequencies for all positions of a sequence longer than `short_context`."""
    short_context: int | None = None


NO_ROPE = Rope(np.empty(0))
"""The `Rope` of a model whose attention uses no position encoding."""


class Routing(NamedTuple):
    """The mixture-of-experts settings. The defaults describe a model without experts."""

    experts: int = 0
    chosen: int = 0
    """How many experts each token goes to."""
    intermediate: int = 0
    renormalises: bool = True
    """Whether the chosen experts' weights are scaled to sum to 1."""
    layers: Collection[int] = ()
    """The layers that have experts in place of an MLP."""
    has_shared_expert: bool = False
    """Whether those layers have the MLP too, and add its output to that of the experts."""


class Recurrence(NamedTuple):
    """The sizes of the recurrent layers. The default is that of a model without any.

    Each head keeps a state of `[head_size, key_size]`, to which a token adds its value times its
    key, and which its query reads. Mamba-2 calls these three x, B and C.
    """

    layers: Collection[int] = ()
    """The layers that have a recurrence in place of attention."""
    heads: int = 0
    head_size: int = 0
    key_heads: int = 0
    """The number of query and key heads. Each is shared by a group of consecutive heads."""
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
        """The number of channels of the convolution, which covers queries, keys and values."""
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
    """For each layer, how many earlier tokens a token attends to, or -1 for all."""
    ropes: list[Rope]
    """Each layer's rotary embedding."""
    routing: Routing
    biased: Collection[str]
    """The projections that have a bias."""
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    """The factor that multiplies the outputs of attention and of the MLP."""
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
        """The number of rows of the query projection, including any gates."""
        return self.heads * self.head_size * (2 if self.traits.gates_attention else 1)

    @property
    def traits(self) -> Architecture:
        return ARCHITECTURES[self.architecture]

    @property
    def residual_eps(self) -> float:
        """The epsilon for norms of the residual. The residual is kept divided by `residual_scale`,
        which saves scaling each output, and this epsilon makes the norms' results the same."""
        return self.eps / self.residual_scale**2
