"""The forward pass of one sequence, over a paged KV cache."""

from collections.abc import Sequence

import numpy as np

from infini import ops
from infini.models.config import Config
from infini.models.weights import Array, Weights

PAGE = 16
CHUNK = 512
"""A long prompt is fed in pieces of this many tokens, which bounds the activations' memory."""
_NO_SCALE = np.ones(1, np.float32)


class Decoder:
    def __init__(self, config: Config, weights: Weights, capacity: int) -> None:
        """Makes room for a sequence of `capacity` tokens."""
        self.config, self.weights, self.length = config, weights, 0
        pages = -(-capacity // PAGE)
        # Each head's keys lie together in memory, and the operators see a view of that.
        shape = (len(weights.layers), 2, config.kv_heads, pages, PAGE, config.head_size)
        self.caches = np.empty(shape, weights.dtype.numpy).transpose(0, 1, 3, 4, 2, 5)
        # An engine with many sequences would hand out free pages here.
        self.block_table = np.arange(pages, dtype=np.int32)[None]
        angles = np.outer(np.arange(capacity), config.frequencies)
        self.cos_sin = np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32)

    def feed(self, tokens: Sequence[int]) -> Array:
        """Appends the tokens, and returns the logits of the next one, `[1, vocabulary]`."""
        for start in range(0, len(tokens), CHUNK):
            x, residual = self._run_layers(np.array(tokens[start : start + CHUNK]))
        ops.fused_add_rms_norm(x[-1:], residual[-1:], self.weights.norm, self.config.eps)
        logits = np.empty((1, self.config.vocabulary), np.float32)
        ops.linear(x[-1:], self.weights.head, None, logits)
        return logits

    def _run_layers(self, tokens: Array) -> tuple[Array, Array]:
        """Returns the last layer's output, and the residual that it has yet to be added to."""
        config, count = self.config, len(tokens)
        heads, kv_heads, head_size = config.heads, config.kv_heads, config.head_size
        positions = np.arange(self.length, self.length + count)
        slots = self.block_table[0, positions // PAGE] * PAGE + positions % PAGE
        self.length += count

        def rows(width: int) -> Array:
            return np.empty((count, width), self.weights.dtype.numpy)

        qkv, attended = rows((heads + 2 * kv_heads) * head_size), rows(heads * head_size)
        q, k, v = np.split(qkv.reshape(count, -1, head_size), [heads, heads + kv_heads], axis=1)
        gate_up, gated = rows(2 * config.intermediate), rows(config.intermediate)
        x = ops.cast(ops.embedding(tokens, self.weights.embedding), qkv.dtype)
        residual = np.zeros_like(x)

        layers = zip(self.weights.layers, self.caches, config.windows, strict=True)
        for layer, (k_cache, v_cache), window in layers:
            ops.fused_add_rms_norm(x, residual, layer.attention_norm, config.eps)
            ops.linear(x, *layer.qkv, qkv)
            for vectors, weight in zip((q, k), layer.head_norms, strict=False):
                ops.rms_norm(vectors, weight, config.eps, vectors)
            ops.rotary_embedding(positions, q, k, self.cos_sin, head_size, True)
            ops.reshape_and_cache_flash(k, v, slots, _NO_SCALE, _NO_SCALE, "auto", k_cache, v_cache)
            ops.flash_attn_with_kvcache(
                q[None],
                k_cache,
                v_cache,
                cache_seqlens=self.length,
                block_table=self.block_table,
                causal=True,
                window_size=(window, 0),
                softcap=0.0,
                rotary_interleaved=False,
                num_splits=0,
                return_softmax_lse=False,
                out=attended.reshape(1, *q.shape),
            )
            ops.linear(attended, *layer.attention_out, x)

            ops.fused_add_rms_norm(x, residual, layer.mlp_norm, config.eps)
            ops.linear(x, *layer.gate_up, gate_up)
            ops.silu_and_mul(gate_up, gated)
            ops.linear(gated, *layer.down, x)
        return x, residual
