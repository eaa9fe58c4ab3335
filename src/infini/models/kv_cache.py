"""The pool of pages that holds the keys and values of all sequences."""

from typing import NamedTuple

from infini.core.allocation import aligned_empty
from infini.models.config import Config
from infini.models.weights import Array, Weights

PAGE = 16
"""The tokens of a page."""
KINDS = ("auto",)


class LayerCache(NamedTuple):
    keys: Array
    """[pages, PAGE, KV heads, head size]"""
    values: Array


def page_bytes(config: Config, weights: Weights, kind: str) -> int:
    lines = len(config.windows) * 2 * config.kv_heads * PAGE
    return lines * config.head_size * weights.cache_dtype.size


def allocate(config: Config, weights: Weights, kind: str, pages: int) -> list[LayerCache]:
    """A page takes memory only once it is written."""
    # Each head's keys lie together in memory, and the operators see a view of that.
    shape = (len(config.windows), 2, config.kv_heads, pages, PAGE, config.head_size)
    memory = aligned_empty(shape, weights.cache_dtype.numpy).transpose(0, 1, 3, 4, 2, 5)
    return [LayerCache(keys, values) for keys, values in memory]
