"""The forward pass of one sequence, over a paged KV cache."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from infini import ops, run_calls
from infini.core.allocation import aligned_empty
from infini.formats.packed import PackedWeight
from infini.models.config import Config
from infini.models.weights import Array, Matrix, Projection, Weights

PAGE = 16
CHUNK = 512
"""A long prompt is fed in pieces of this many tokens, which bounds the activations' memory."""
_UNSCALED = np.ones(1, np.float32), np.ones(1, np.float32), "auto"
_Call = tuple[Any, ...]


class Decoder:
    def __init__(self, config: Config, weights: Weights, capacity: int) -> None:
        """Makes room for a sequence of `capacity` tokens."""
        self.config, self.weights, self.length = config, weights, 0
        pages = -(-capacity // PAGE)
        # Each head's keys lie together in memory, and the operators see a view of that.
        shape = (len(weights.layers), 2, config.kv_heads, pages, PAGE, config.head_size)
        memory = aligned_empty(shape, weights.cache_dtype.numpy).transpose(0, 1, 3, 4, 2, 5)
        self.caches = [(keys, values) for keys, values in memory]
        # An engine with many sequences would hand out free pages here.
        self.block_table = np.arange(pages, dtype=np.int32)[None]
        self.positions = np.arange(capacity)
        self.slots = self.block_table[0, self.positions // PAGE] * PAGE + self.positions % PAGE
        angles = np.outer(self.positions, config.frequencies)
        self.cos_sin = np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32)
        self._step = functools.lru_cache(1)(self._plan_step)

    def feed(self, tokens: Sequence[int], kept: int = 1) -> Array:
        """Appends the tokens, and returns the logits that follow the last `kept` of them, as
        `[kept, vocabulary]`. Those lie within one chunk."""
        for start in range(0, len(tokens), CHUNK):
            piece = tokens[start : start + CHUNK]
            step, new = self._step(len(piece)), slice(self.length, self.length + len(piece))
            step.tokens[:], step.positions[:] = piece, self.positions[new]
            step.slots[:], step.lengths[0] = self.slots[new], new.stop
            self.length = new.stop
            run_calls(step.calls)
        x, residual = step.x[-kept:], step.residual[-kept:]
        ops.fused_add_rms_norm(x, residual, self.weights.norm, self.config.eps)
        logits = np.empty((kept, self.config.vocabulary), np.float32)
        self.linear_for(self.weights.head)(x, self.weights.head, None, logits)
        self.weights.check_for_overflow(logits)
        return logits

    def linear_for(self, weight: Matrix) -> Any:
        return ops.quantized_linear if isinstance(weight, PackedWeight) else ops.linear

    def _plan_step(self, count: int) -> "_Step":
        """The calls serve every step of `count` tokens, as all that changes lies in tensors."""
        config, step = self.config, _Step(self.config, self.weights, count)
        x, residual, q, k, v, calls = step.x, step.residual, step.q, step.k, step.v, step.calls
        table = self.weights.embedding
        if isinstance(table, PackedWeight):
            calls += [(ops.quantized_embedding, step.tokens, table, x)]
        else:
            rows = np.empty(x.shape, table.dtype)
            calls += [(ops.embedding, step.tokens, table, rows), (ops.cast, rows, x)]
        calls += [(ops.fill, residual, 0.0, residual)]

        layers = zip(self.weights.layers, self.caches, config.windows, strict=True)
        for layer, caches, window in layers:
            calls += [
                (ops.fused_add_rms_norm, x, residual, layer.attention_norm, config.eps),
                *self._project(x, layer.qkv, step.qkv),
            ]
            if layer.head_norms:
                calls += [
                    (ops.rms_norm, q, layer.head_norms[0], config.eps, q),
                    (ops.rms_norm, k, layer.head_norms[1], config.eps, k),
                ]
            calls += [
                (ops.rotary_embedding, step.positions, q, k, self.cos_sin, config.head_size, True),
                (ops.reshape_and_cache_flash, k, v, step.slots, *_UNSCALED, *caches),
                self._attention(step, caches, window),
                *self._project(step.attended, layer.attention_out, x),
                (ops.fused_add_rms_norm, x, residual, layer.mlp_norm, config.eps),
                *self._project(x, layer.gate_up, step.gate_up),
                (ops.silu_and_mul, step.gate_up, step.gated),
                *self._project(step.gated, layer.down, x),
            ]
        return step

    def _project(self, input: Array, projection: Projection, out: Array) -> Iterator[_Call]:
        start = 0
        for weight, bias in projection:
            stop = start + weight.shape[0]
            yield self.linear_for(weight), input, weight, bias, out[:, start:stop]
            start = stop

    def _attention(self, step: "_Step", caches: tuple[Array, Array], window: int) -> _Call:
        return (
            ops.flash_attn_with_kvcache,
            step.q[None],
            *caches,
            *(None, None, None, None),  # No new keys or values, and no angles.
            *(step.lengths, None, None, self.block_table),
            *(None, None, True, (window, 0), 0.0),  # Causal, with the usual scale and no cap.
            *(False, 0, False),
            step.attended.reshape(1, *step.q.shape),
        )


class _Step:
    """The inputs, activations and calls for `count` tokens. The calls leave the last layer's output
    in `x`, and in `residual` what it has yet to be added to."""

    def __init__(self, config: Config, weights: Weights, count: int) -> None:
        heads, kv_heads, size = config.heads, config.kv_heads, config.head_size
        self.tokens, self.positions, self.slots = np.empty((3, count), np.int64)
        self.lengths = np.empty(1, np.int32)
        self.x, self.residual, self.gate_up, self.gated = (
            aligned_empty((count, width), weights.dtype.numpy)
            for width in (
                config.hidden,
                config.hidden,
                2 * config.intermediate,
                config.intermediate,
            )
        )
        self.qkv, self.attended = (
            aligned_empty((count, width * size), weights.cache_dtype.numpy)
            for width in (heads + 2 * kv_heads, heads)
        )
        by_head = self.qkv.reshape(count, -1, size)
        self.q, self.k, self.v = np.split(by_head, [heads, heads + kv_heads], axis=1)
        self.calls: list[_Call] = []
