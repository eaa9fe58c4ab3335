"""What one forward pass is given, and the memory that it works in."""

from typing import NamedTuple

import numpy as np

from infini.core.allocation import aligned_empty
from infini.core.dtypes import DType, float32, int32
from infini.models.config import Config
from infini.models.weights import Array


class Batch(NamedTuple):
    """The new tokens of some sequences, end to end. A sequence may have none."""

    tokens: Array
    """[tokens]"""
    positions: Array
    """[tokens]: each token's row in the rotary tables."""
    slots: Array
    """[tokens]: each token's slot in the KV cache."""
    query_starts: Array
    """[sequences + 1]: running totals of the new tokens."""
    lengths: Array
    """[sequences]: each sequence's length, including its new tokens."""
    block_table: Array
    """[sequences, pages]"""
    state_indices: Array
    """[sequences]: each sequence's index in the pools of states, or -1 if it has no tokens."""
    has_initial_state: Array
    """[sequences]: 0 if the first new token is at position 0, so the stored state is not read."""


class Activations(NamedTuple):
    """A row for each token. The layers leave their last output in `x`, and in `residual` what it
    has yet to be added to."""

    x: Array
    residual: Array
    qkv: Array
    q: Array
    k: Array
    v: Array
    attention_gate: Array
    attended: Array
    projected: Array
    """Only recurrent layers use `projected`, `convolved` and `recalled`."""
    convolved: Array
    recalled: Array
    gate_up: Array
    gated: Array
    router_logits: Array
    expert_weights: Array
    expert_ids: Array
    expert_sources: Array
    shared: Array
    shared_weight: Array

    @classmethod
    def allocate(
        cls, config: Config, dtype: DType, cache_dtype: DType, tokens: int
    ) -> "Activations":
        kv_heads, size, sizes = config.kv_heads, config.head_size, config.recurrence
        has_shared = config.routing.has_shared_expert
        has_mlp = has_shared or len(config.routing.layers) < len(config.windows)
        inner = config.intermediate if has_mlp else 0
        scalars = sizes.heads * (2 if config.traits.recurrence == "delta_rule" else 1)

        def rows(width: int, dtype: DType = dtype) -> Array:
            return aligned_empty((tokens, width), dtype.numpy)

        heads = config.query_rows // size
        qkv = aligned_empty((tokens, heads + 2 * kv_heads, size), cache_dtype.numpy)
        q, k, v = np.split(qkv, [heads, heads + kv_heads], axis=1)
        q, gate = (q[:, ::2], q[:, 1::2]) if config.traits.gates_attention else (q, q[:, :0])
        return cls(
            x=rows(config.hidden),
            residual=rows(config.hidden),
            qkv=qkv.reshape(tokens, -1),
            q=q,
            k=k,
            v=v,
            attention_gate=gate,
            attended=aligned_empty(q.shape, q.dtype),
            projected=rows(sizes.channels + sizes.values + scalars),
            convolved=rows(sizes.channels),
            recalled=rows(sizes.values),
            gate_up=rows(2 * inner),
            gated=rows(inner),
            router_logits=rows(config.routing.experts, float32),
            expert_weights=rows(config.routing.chosen, float32),
            expert_ids=rows(config.routing.chosen, int32),
            expert_sources=rows(config.routing.chosen, int32),
            shared=rows(config.hidden if has_shared else 0),
            shared_weight=rows(1),
        )

    def first(self, tokens: int) -> "Activations":
        """Views for a smaller batch, so that batches of all sizes share one memory."""
        return Activations(*(array[:tokens] for array in self))
