"""The forward pass of one sequence, over a paged KV cache."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from infini import ops, run_calls
from infini.formats.packed import PackedWeight
from infini.models.config import Config
from infini.models.weights import Array, Matrix, Projection, Weights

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
        memory = np.empty(shape, weights.cache_dtype.numpy).transpose(0, 1, 3, 4, 2, 5)
        self.caches = [(keys, values) for keys, values in memory]
        # An engine with many sequences would hand out free pages here.
        self.block_table = np.arange(pages, dtype=np.int32)[None]
        self.positions = np.arange(capacity)
        self.slots = self.block_table[0, self.positions // PAGE] * PAGE + self.positions % PAGE
        angles = np.outer(self.positions, config.frequencies)
        self.cos_sin = np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32)
        self._activations = functools.lru_cache(1)(functools.partial(_activations, config, weights))

    def feed(self, tokens: Sequence[int]) -> Array:
        """Appends the tokens, and returns the logits of the next one, `[1, vocabulary]`."""
        for start in range(0, len(tokens), CHUNK):
            x, residual = self._run_layers(np.array(tokens[start : start + CHUNK]))
        ops.fused_add_rms_norm(x[-1:], residual[-1:], self.weights.norm, self.config.eps)
        logits = np.empty((1, self.config.vocabulary), np.float32)
        _linear_for(self.weights.head)(x[-1:], self.weights.head, None, logits)
        return logits

    def _run_layers(self, tokens: Array) -> tuple[Array, Array]:
        """Returns the last layer's output, and the residual that it has yet to be added to."""
        config, head_size = self.config, self.config.head_size
        new = slice(self.length, self.length + len(tokens))
        positions, slots, self.length = self.positions[new], self.slots[new], new.stop
        x, residual, qkv, q, k, v, attended, gate_up, gated = self._activations(len(tokens))
        queries, results = q[None], attended.reshape(1, *q.shape)
        if isinstance(self.weights.embedding, PackedWeight):
            ops.quantized_embedding(tokens, self.weights.embedding, x)
        else:
            ops.cast(ops.embedding(tokens, self.weights.embedding), x)
        ops.fill(residual, 0.0, residual)

        calls: list[tuple[Any, ...]] = []
        layers = zip(self.weights.layers, self.caches, config.windows, strict=True)
        for layer, caches, window in layers:
            calls += [
                (ops.fused_add_rms_norm, x, residual, layer.attention_norm, config.eps),
                *_project(x, layer.qkv, qkv),
            ]
            if layer.head_norms:
                calls += [
                    (ops.rms_norm, q, layer.head_norms[0], config.eps, q),
                    (ops.rms_norm, k, layer.head_norms[1], config.eps, k),
                ]
            calls += [
                (ops.rotary_embedding, positions, q, k, self.cos_sin, head_size, True),
                (ops.reshape_and_cache_flash, k, v, slots, _NO_SCALE, _NO_SCALE, "auto", *caches),
                self._attention(queries, caches, window, results),
                *_project(attended, layer.attention_out, x),
                (ops.fused_add_rms_norm, x, residual, layer.mlp_norm, config.eps),
                *_project(x, layer.gate_up, gate_up),
                (ops.silu_and_mul, gate_up, gated),
                *_project(gated, layer.down, x),
            ]
        run_calls(calls)
        return x, residual

    def _attention(
        self, queries: Array, caches: tuple[Array, Array], window: int, out: Array
    ) -> tuple[Any, ...]:
        return (
            ops.flash_attn_with_kvcache,
            queries,
            *caches,
            *(None, None, None, None),  # No new keys or values, and no angles.
            *(self.length, None, None, self.block_table),
            *(None, None, True, (window, 0), 0.0),  # Causal, with the usual scale and no cap.
            *(False, 0, False),
            out,
        )


def _linear_for(weight: Matrix) -> Any:
    return ops.quantized_linear if isinstance(weight, PackedWeight) else ops.linear


def _project(input: Array, projection: Projection, out: Array) -> Iterator[tuple[Any, ...]]:
    start = 0
    for weight, bias in projection:
        stop = start + weight.shape[0]
        yield _linear_for(weight), input, weight, bias, out[:, start:stop]
        start = stop


def _activations(config: Config, weights: Weights, count: int) -> tuple[Array, ...]:
    heads, kv_heads, size = config.heads, config.kv_heads, config.head_size
    x, residual, gate_up, gated = (
        np.empty((count, width), weights.dtype.numpy)
        for width in (config.hidden, config.hidden, 2 * config.intermediate, config.intermediate)
    )
    qkv, attended = (
        np.empty((count, width * size), weights.cache_dtype.numpy)
        for width in (heads + 2 * kv_heads, heads)
    )
    q, k, v = np.split(qkv.reshape(count, -1, size), [heads, heads + kv_heads], axis=1)
    return x, residual, qkv, q, k, v, attended, gate_up, gated
