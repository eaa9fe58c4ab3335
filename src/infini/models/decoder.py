"""The forward pass of one sequence, over a paged KV cache."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from infini import ops
from infini.core.allocation import aligned_empty
from infini.formats.packed import PackedWeight
from infini.models.config import Config
from infini.models.weights import Array, Matrix, Projection, Weights
from infini.runtime.recording import record

PAGE = 16
CHUNK = 512
"""A long prompt is fed in pieces of this many tokens, which bounds the activations' memory."""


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
        self._step = functools.lru_cache(1)(self._make_step)

    def feed(self, tokens: Sequence[int], kept: int = 1) -> Array:
        """Appends the tokens, and returns the logits that follow the last `kept` of them, as
        `[kept, vocabulary]`. Those lie within one chunk."""
        for start in range(0, len(tokens), CHUNK):
            piece = tokens[start : start + CHUNK]
            step, run = self._step(len(piece))
            new = slice(self.length, self.length + len(piece))
            step.tokens[:], step.positions[:] = piece, self.positions[new]
            step.slots[:], step.lengths[0] = self.slots[new], new.stop
            self.length = new.stop
            run()
        x, residual = step.x[-kept:], step.residual[-kept:]
        ops.fused_add_rms_norm(x, residual, self.weights.norm, self.config.eps)
        logits = np.empty((kept, self.config.vocabulary), np.float32)
        self.linear(x, self.weights.head, None, logits)
        self.weights.check_for_overflow(logits)
        return logits

    def linear(self, input: Array, weight: Matrix, bias: Array | None, out: Array) -> None:
        if isinstance(weight, PackedWeight):
            ops.quantized_linear(input, weight, bias, out=out)
        else:
            ops.linear(input, weight, bias, out=out)

    def prepare(self, forward: Callable[[], None]) -> Callable[[], None]:
        with record() as recording:
            forward()
        return recording.replay

    def _make_step(self, count: int) -> tuple["_Step", Callable[[], None]]:
        """One recording serves every step of `count` tokens, as what changes lies in tensors."""
        step = _Step(self.config, self.weights, count)
        return step, self.prepare(lambda: self._forward(step))

    def _forward(self, step: "_Step") -> None:
        config, table = self.config, self.weights.embedding
        x, residual, q, k, v = step.x, step.residual, step.q, step.k, step.v
        if isinstance(table, PackedWeight):
            ops.quantized_embedding(step.tokens, table, out=x)
        else:
            ops.cast(ops.embedding(step.tokens, table), out=x)
        ops.fill(residual, 0.0, out=residual)

        layers = zip(self.weights.layers, self.caches, config.windows, strict=True)
        for layer, (keys, values), window in layers:
            ops.fused_add_rms_norm(x, residual, layer.attention_norm, config.eps)
            self._project(x, layer.qkv, out=step.qkv)
            if layer.head_norms:
                ops.rms_norm(q, layer.head_norms[0], config.eps, out=q)
                ops.rms_norm(k, layer.head_norms[1], config.eps, out=k)
            ops.rotary_embedding(step.positions, q, k, self.cos_sin, config.head_size, is_neox=True)
            ops.reshape_and_cache_flash(k, v, step.slots, key_cache=keys, value_cache=values)
            ops.flash_attn_with_kvcache(
                q[None],
                keys,
                values,
                cache_seqlens=step.lengths,
                block_table=self.block_table,
                causal=True,
                window_size=(window, 0),
                out=step.attended.reshape(1, *q.shape),
            )
            self._project(step.attended, layer.attention_out, out=x)

            ops.fused_add_rms_norm(x, residual, layer.mlp_norm, config.eps)
            self._project(x, layer.gate_up, out=step.gate_up)
            ops.silu_and_mul(step.gate_up, out=step.gated)
            self._project(step.gated, layer.down, out=x)

    def _project(self, input: Array, projection: Projection, out: Array) -> None:
        """The outputs of the projection's matrices lie side by side."""
        start = 0
        for weight, bias in projection:
            stop = start + weight.shape[0]
            self.linear(input, weight, bias, out[:, start:stop])
            start = stop


class _Step:
    """The inputs and activations for `count` tokens. The forward pass leaves the last layer's
    output in `x`, and in `residual` what it has yet to be added to."""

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
