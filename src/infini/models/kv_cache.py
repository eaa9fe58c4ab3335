"""The pools that hold the keys and values of all sequences, and their recurrent states."""

import math
from typing import Any, NamedTuple

import numpy as np

from infini.core import dtypes
from infini.core.allocation import aligned_empty
from infini.models.config import Config, Recurrence, Rope
from infini.models.weights import Array, Layer, Weights

PAGE = 16
"""The number of tokens in a page of the KV cache."""
KINDS = ("auto", "int8")


class LayerCache(NamedTuple):
    kind: str
    tensors: dict[str, Any]
    """The cache's tensors, by the operators' parameter names. The keys and values are
    `[pages, PAGE, KV heads, head size]`, and the scales of an int8 cache lack the last axis."""


class LayerStates(NamedTuple):
    conv: Array
    """[states, channels, conv width - 1]: the convolution's last inputs."""
    recurrent: Array
    """[states, heads, head size, key size]"""


def head_bytes(config: Config, weights: Weights, kind: str) -> int:
    if kind == "int8":
        return config.head_size + dtypes.float32.size
    return config.head_size * weights.cache_dtype.size


def page_bytes(config: Config, weights: Weights, kind: str) -> int:
    """Returns the bytes of one page over all attention layers. Pages also measure a sequence's
    length, so they have a size even if no layer attends."""
    layers = max(len(config.attention_layers), 1)
    return layers * 2 * config.kv_heads * PAGE * head_bytes(config, weights, kind)


def state_bytes(config: Config) -> int:
    """Returns the bytes of one sequence's states, over all the recurrent layers."""
    elements = sum(map(math.prod, _state_shapes(config.recurrence)))
    return len(config.recurrence.layers) * elements * dtypes.float32.size


def allocate(
    config: Config, weights: Weights, kind: str, pages: int, states: int = 0
) -> list[LayerCache | LayerStates]:
    """Returns each layer's pool. A page or a state takes memory only once it is written."""
    caches = iter(_allocate_pages(config, weights, kind, pages))
    pools = iter(_allocate_states(config.recurrence, states))
    recurrent = config.recurrence.layers
    return [next(pools) if n in recurrent else next(caches) for n in range(len(config.windows))]


def _allocate_pages(config: Config, weights: Weights, kind: str, pages: int) -> list[LayerCache]:
    def pool(dtype: dtypes.DType, *head: int) -> Array:
        # Pages are outermost, so that the first few lie in the same huge pages of memory. Within
        # one, each head's tokens lie together.
        shape = (pages, len(config.attention_layers), 2, config.kv_heads, PAGE, *head)
        return np.moveaxis(aligned_empty(shape, dtype.numpy), (0, 3), (2, 4))

    memory = pool(dtypes.int8 if kind == "int8" else weights.cache_dtype, config.head_size)
    caches = [LayerCache(kind, {"key_cache": k, "value_cache": v}) for k, v in memory]
    for cache, (k, v) in zip(caches, pool(dtypes.float32) if kind == "int8" else (), strict=False):
        cache.tensors.update(k_scale=k, v_scale=v)
    return caches


def _allocate_states(sizes: Recurrence, states: int) -> list[LayerStates]:
    def pool(shape: tuple[int, ...]) -> Array:
        # The kernels are fastest with the last two axes swapped in memory.
        memory = aligned_empty((states, len(sizes.layers), *shape[:-2], *shape[:-3:-1]), np.float32)
        return memory.swapaxes(0, 1).swapaxes(-1, -2)

    return list(map(LayerStates, *map(pool, _state_shapes(sizes))))


def _state_shapes(sizes: Recurrence) -> tuple[tuple[int, ...], ...]:
    return (sizes.channels, sizes.conv_width - 1), (sizes.heads, sizes.head_size, sizes.key_size)


def suit_weights(config: Config, weights: Weights, kind: str) -> Weights:
    """Returns the same model with keys that round well. One large channel would coarsen all."""
    if kind != "int8":
        return weights
    layers = [
        _with_even_norm(layer, rope) if layer.head_norms else _without_bias(config, layer, rope)
        for layer, rope in zip(weights.layers, config.ropes, strict=True)
    ]
    return weights._replace(layers=layers)


def _with_even_norm(layer: Layer, rope: Rope) -> Layer:
    """Moves the large weights of the keys' norm to that of the queries. Factors that are powers of
    two, and equal within a rotary pair, change no score."""
    for_queries, for_keys = layer.head_norms
    sizes, pairs = abs(for_keys.astype(np.float64)), len(rope.frequencies)
    sizes[: 2 * pairs] = np.tile(sizes[: 2 * pairs].reshape(2, pairs).max(0), 2)
    factors = 2 ** np.floor(np.log2(np.clip(sizes / (np.median(sizes) or np.inf), 1, 256)))
    norms = ((for_queries, factors), (for_keys, 1 / factors))
    return layer._replace(head_norms=tuple((norm * by).astype(norm.dtype) for norm, by in norms))


def _without_bias(config: Config, layer: Layer, rope: Rope) -> Layer:
    """Takes the keys' bias out of the projection, for attention to add."""
    is_plain = 2 * len(rope.frequencies) == config.head_size and rope.short_context is None
    if "k" not in config.biased or not is_plain or layer.recurrent:
        return layer
    first, qkv = config.heads * config.head_size, []
    for weight, bias in layer.qkv:
        if bias is not None and 0 <= first < len(bias):
            keys, bias = slice(first, first + config.kv_heads * config.head_size), bias.copy()
            layer = layer._replace(key_bias=bias[keys].reshape(config.kv_heads, -1).astype("f"))
            bias[keys] = 0
        qkv.append((weight, bias))
        first -= weight.shape[0]
    return layer._replace(qkv=tuple(qkv))
