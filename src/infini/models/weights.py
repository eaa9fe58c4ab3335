"""A model's weights in memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from infini.core.dtypes import DType, float16
from infini.formats.packed import PackedWeight

Array = NDArray[Any]
Matrix = Array | PackedWeight
Projection = tuple[tuple[Matrix, Array | None], ...]
"""Weights with their biases. They take one input, and their outputs lie side by side."""


class Experts(NamedTuple):
    router: Matrix
    gate_up: Any
    """This and `down` are both arrays or both packed, as `fused_moe` takes them."""
    down: Any


class Recurrent(NamedTuple):
    """What a recurrent layer has between its two projections, all in float32."""

    conv: Array
    """[channels, conv width]"""
    conv_bias: Array | None
    decay: Array
    """[heads]: `A_log` for the delta rule, and `-exp(A_log)` for Mamba-2."""
    dt_bias: Array
    skip: Array | None
    """[heads]: the share of its value that Mamba-2 adds to a token's output."""
    norm: Array


class Layer(NamedTuple):
    """One decoder layer's weights. In a recurrent layer, `qkv` and `attention_out` are the
    projections before and after the recurrence."""

    attention_norm: Array
    qkv: Projection
    head_norms: tuple[Array, ...]
    """The per-head norm weights for queries and for keys, or empty if the model has none."""
    attention_out: Projection
    mlp_norm: Array
    gate_up: Projection
    down: Projection
    experts: Experts | None
    """The routed experts. With them, `gate_up` and `down` are the shared expert, or empty."""
    output_norms: tuple[Array, ...]
    """The norm weights after attention and after the MLP, or empty if the model has none."""
    key_bias: Array | None = None
    """The keys' bias as [KV heads, head size], if attention adds it instead of `qkv`."""
    recurrent: Recurrent | None = None
    shared_router: Projection = ()
    """One row, whose sigmoid weighs the shared expert, in the models that have it."""


class Weights(NamedTuple):
    dtype: DType
    """The dtype of the activations."""
    cache_dtype: DType
    """The dtype of the KV cache, and of the queries, keys, values and output of attention."""
    embedding: Matrix
    layers: list[Layer]
    norm: Array
    """The final norm's weight, already divided by the model's `logit_divisor`."""
    head: Matrix

    def layer_matrices(self) -> Iterator[Matrix]:
        for layer in self.layers:
            mlp = layer.gate_up, layer.down, layer.shared_router
            for projection in (layer.qkv, layer.attention_out, *mlp):
                yield from (weight for weight, _ in projection)
            yield from layer.experts or ()

    def check_for_overflow(self, logits: Array) -> None:
        """Raises if a model that uses float16 gave logits that are not finite. An activation that
        overflowed anywhere makes the logits infinite or NaN."""
        if self.cache_dtype is float16 and not np.isfinite(logits).all():
            part = "activations" if self.dtype is float16 else "queries, keys or values"
            raise ValueError(
                f"the logits are not finite: the model's {part} overflow float16, whose limit is "
                "65504, or a weight is damaged; use the dtype float32 (--dtype float32)"
            )
