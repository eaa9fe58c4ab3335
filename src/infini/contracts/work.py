"""Estimates the bytes that a call moves and its floating-point operations, for the profiler.

An operator that is not listed moves each tensor once, or twice if it both reads and writes it, and
does too little arithmetic to count.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from infini.contracts.attention_problem import Attention
from infini.contracts.fused_moe import sizes_of
from infini.contracts.kv_cache import is_latent
from infini.core.contract import Contents
from infini.core.tensor import Number, Tensor


class Work(NamedTuple):
    bytes: int
    flops: int = 0


FLOPS: dict[str, Callable[..., int]] = {
    "linear": lambda input, out: 2 * out.size * input.shape[-1],
    "fused_linear": lambda input, out: 2 * out.size * input.shape[-1],
    "matmul": lambda input, out: 2 * out.size * input.shape[-1],
    "quantized_linear": lambda input, out: 2 * out.size * input.shape[-1],
    "cutlass_scaled_mm": lambda a, out: 2 * out.size * a.shape[-1],
    "gemm": lambda a, trans_a, y: 2 * y.size * a.shape[-2 if trans_a else -1],
    "moe_wna16_gemm": lambda input, output: 2 * output.size * input.shape[-1],
    "fused_moe": lambda w1, w2, topk_ids: 6 * topk_ids.size * math.prod(sizes_of(w1, w2)[1:]),
    "convolution": lambda weight, out: 2 * out.size * math.prod(weight.shape[1:]),
    "gated_delta_rule": lambda k, out: 7 * out.size * k.shape[-1],
    "selective_scan": lambda B, out: 5 * out.size * B.shape[-1],
    "causal_conv1d": lambda weight, out: 2 * out.size * weight.shape[-1],
    "scaled_dot_product_attention": lambda query, key, is_causal, out: _dense_attention_flops(
        query, key.shape[-2], is_causal, out
    ),
}
"""Counts each operator's FLOPs. As in `BYTES`, a function gets the arguments that it names."""

BYTES: dict[str, Callable[..., int]] = {
    "embedding": lambda input, out: size_of([input, out, out]),
    "quantized_embedding": lambda input, weight, out: (
        size_of([input, out]) + size_of(weight[:1]) * input.size // max(weight[3], 1)
    ),
    "reshape_and_cache": lambda key, value, key_cache: _stored(key, value, key_cache),
    "reshape_and_cache_flash": lambda key, value, key_cache: _stored(key, value, key_cache),
    "kv_caching_infinilm": lambda k, v, k_cache: _stored(k, v, k_cache),
    "rotary_embedding": lambda positions, query, key, cos_sin_cache: (
        size_of([positions, query, key]) + _rows(cos_sin_cache, positions.size)
    ),
    "rotary_embedding_infinilm": lambda input, pos_ids, sin_table, out: (
        size_of([input, pos_ids, out]) + 2 * _rows(sin_table, pos_ids.size)
    ),
    "chain_speculative_sampling": lambda draft_token_ids, target_probs, out: (
        size_of([draft_token_ids, out]) + _rows(target_probs, 2 * out.shape[0])
    ),
    **dict.fromkeys(
        ("causal_conv1d", "gated_delta_rule", "selective_scan"),
        lambda **arguments: _with_states(**arguments),
    ),
    # Which experts' weights are read depends on the routes.
    "fused_moe": lambda: 0,
    "moe_wna16_gemm": lambda: 0,
    "moe_wna16_marlin_gemm": lambda: 0,
}


def size_of(tensors: Iterable[Tensor | None]) -> int:
    return sum(
        tensor.unbroadcast().size
        * tensor.dtype.size
        * (tensor.argument.is_read + tensor.argument.is_written)
        for tensor in tensors
        if tensor is not None
    )


def _rows(table: Tensor, count: int) -> int:
    return count * table.shape[-1] * table.dtype.size


def _stored(key: Tensor, value: Tensor, cache: Tensor) -> int:
    return size_of([key, value]) + (key.size + value.size) * cache.dtype.size


def _with_states(state: Tensor, **others: Any) -> int:
    """Returns the bytes moved, counting only the states of sequences that may have tokens."""
    used = min(others["state_indices"].size, others["out"].shape[0], state.shape[0])
    tensors = [value for value in others.values() if isinstance(value, Tensor)]
    return size_of([state.narrow(0, 0, used), *tensors])


def _dense_attention_flops(query: Tensor, keys: int, is_causal: bool, out: Tensor) -> int:
    queries = query.shape[-2]
    seeing_fewer = min(queries, keys) if is_causal else 0
    pairs = seeing_fewer * (seeing_fewer + 1) // 2 + (queries - seeing_fewer) * keys
    return 2 * pairs * math.prod(out.shape[:-2]) * (query.shape[-1] + out.shape[-1])


def of_attention(problem: Attention, contents: Contents) -> Work:
    """Returns the bytes and FLOPs of an attention call, counting only the keys that queries see.

    Those depend on the sequence lengths, which are read from the call's tensors.
    """

    def read(source: Tensor | Number | None, default: int) -> Sequence[Any]:
        if isinstance(source, Tensor):
            values: list[Any] = contents.array(source).tolist()
            return values
        return [int(contents.number(source)) if source else default] * problem.batch

    length, heads, size = problem.q.shape[-3:]
    capacity, channels = problem.key_capacity, size + problem.out.shape[-1]
    cached = size if is_latent(problem.k, problem.v) else channels
    moved = flops = 0
    for query_begin, query_end, key_begin, key_end in zip(
        read(problem.query_begin, 0),
        read(problem.query_end, length),
        read(problem.key_begin, 0),
        read(problem.key_end, capacity),
        strict=True,
    ):
        # The lengths are clamped, since a later call in a replay may have set them to any value.
        queries = min(max(query_end - query_begin, 0), length)
        keys = min(max(key_end - key_begin, 0) + problem.appended, capacity)
        positions = np.arange(queries) + (0 if problem.top_left else keys - queries)
        first = np.maximum(positions - problem.window_left, 0)
        end = np.minimum(positions + problem.window_right + 1, keys)
        keys_read = max(int(end[-1] - first[0]), 0) if queries else 0
        flops += 2 * int(np.maximum(end - first, 0).sum()) * heads * channels
        moved += queries * heads * channels * problem.q.dtype.size
        moved += keys_read * problem.k.shape[-2] * cached * problem.k.dtype.size
    return Work(moved, flops)
