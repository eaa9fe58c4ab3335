"""A model's weights in memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from numpy.typing import NDArray

from infini.core.dtypes import DType
from infini.formats.packed import PackedWeight

Array = NDArray[Any]
Matrix = Array | PackedWeight
Projection = tuple[tuple[Matrix, Array | None], ...]
"""Weights with their biases. They take one input, and their outputs lie side by side."""


class Layer(NamedTuple):
    attention_norm: Array
    qkv: Projection
    head_norms: tuple[Array, ...]
    """For queries and for keys, in the models that have them."""
    attention_out: Projection
    mlp_norm: Array
    gate_up: Projection
    down: Projection


class Weights(NamedTuple):
    dtype: DType
    """That of the activations."""
    cache_dtype: DType
    """That of the KV cache, and of the queries, keys, values and output of attention."""
    embedding: Matrix
    layers: list[Layer]
    norm: Array
    head: Matrix

    def layer_matrices(self) -> Iterator[Matrix]:
        for layer in self.layers:
            for projection in (layer.qkv, layer.attention_out, layer.gate_up, layer.down):
                yield from (weight for weight, _ in projection)
