"""Attention over the paged cache of transformers' continuous batching, where that holds the keys.

transformers lists the cache's rows that a step writes and reads. These lists become the slots and
block tables of our operators.
"""

# mypy: disable-error-code="no-any-return"
import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infini import ops
from infini.integrations.acceleration.replacement import REFUSALS

OPERATORS = ("reshape_and_cache_flash", "paged_attention", "flash_attn_varlen_func")
DEFERRED = "infini_paged_attention"
"""The keyword under which `Step.update` leaves its work to the attention function."""


class Tables(NamedTuple):
    slots: NDArray[np.int64]
    seq_lens: NDArray[np.int32]
    block_table: NDArray[np.int64]


class Step:
    """Stands in for a `PagedAttentionCache` during one call of the model with this `batch`."""

    def __init__(self, batch: dict[str, Any]) -> None:
        self._batch, self.cache = batch, batch["cache"]
        self.query_starts = batch["cu_seq_lens_q"].numpy()
        self._tables = {
            each: self._tables_of(each) for each in self.cache.cache_allocators.values()
        }

    def _tables_of(self, allocator: Any) -> Tables | None:
        """Returns where this step writes and reads in the layers of one allocator, or `None` if its
        new keys would overwrite old ones in a sliding window that it still has to read."""
        batch, page, stride = (
            self._batch,
            allocator.tokens_per_page,
            allocator.block_physical_stride,
        )
        written = batch["write_index"][allocator.index].numpy()
        rows = batch["read_index"][allocator.index].numpy()
        if not rows.size:  # No sequence has a past.
            rows = written
        key_starts = batch["cu_seq_lens_k"][allocator.layer_type].numpy()
        lengths = np.diff(key_starts)
        page_starts = np.arange(0, lengths.max(), page)[None]
        if window := getattr(allocator, "sliding_window", None):
            if lengths.max() > window:
                return None
            if rows is not written:
                rows = rows.copy()
                rows[rows == allocator.sentinel_index] = written
            # Position p is at place p % window of a ring, but rows are listed from the oldest key.
            # A ring that has wrapped has one query, to which the order of its keys is all the same.
            ends = batch["position_ids"].numpy()[0, self.query_starts[1:] - 1] + 1
            page_starts = (page_starts - (ends - lengths)[:, None]) % window
        blocks = rows.take(key_starts[:-1, None] + page_starts, mode="clip") // stride
        return Tables(written // stride * page + written % stride, lengths, blocks)

    def update(
        self, key: Tensor, value: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        kwargs[DEFERRED] = functools.partial(self._attend, layer_idx)
        return key, value

    def tables_shared_by(self, layers: list[int]) -> Tables | None:
        first, *others = {self.cache.layer_to_allocator[number] for number in layers}
        return None if others else self._tables[first]

    def pages(self, layer_idx: int) -> list[Tensor]:
        """Returns a layer's keys and values. A block has a page of each for every layer."""
        from transformers.generation.continuous_batching import cache_allocators

        allocator = self.cache.layer_to_allocator[layer_idx]
        # The subclass for sliding windows has the same layout, but declines to show it.
        pages = cache_allocators.FullAttentionCacheAllocator.get_cache_for_block_table(
            allocator, layer_idx
        )
        stride = allocator.block_physical_stride // allocator.tokens_per_page
        return [each[::stride] for each in pages]

    def _attend(
        self,
        layer_idx: int,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        keywords: dict[str, Any],
    ) -> Tensor:
        """Writes the new keys and values to the cache, and attends. The inputs have the shape
        `[1, heads, tokens, channels]`, and the result has `[1, tokens, heads, channels]`."""
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        allocator = self.cache.layer_to_allocator[layer_idx]
        scale, softcap = keywords["scaling"], keywords.get("softcap") or 0.0
        is_usual = type(query) is type(key) is type(value) is Tensor and not keywords["dropout"]
        if is_usual:
            q, k, v = map(_by_token, (query, key, value))
            if tables := self._tables[allocator]:
                out, (keys, values) = q.new_empty(q.shape), self.pages(layer_idx)
                with contextlib.suppress(*REFUSALS):  # The write is harmless to repeat.
                    ops.reshape_and_cache_flash(
                        k, v, tables.slots, None, None, "auto", keys, values
                    )
                    ops.paged_attention(
                        q,
                        keys,
                        values,
                        cu_seqlens_q=self.query_starts,
                        seq_lens=tables.seq_lens,
                        block_table=tables.block_table,
                        softmax_scale=scale,
                        softcap=softcap,
                        out=out,
                    )
                    return out[None]

        key, value = self.cache.update(key, value, layer_idx, kwargs=keywords)
        if is_usual and self._tables[allocator] is None:
            k, v = _by_token(key), _by_token(value)
            with contextlib.suppress(*REFUSALS):
                return ops.flash_attn_varlen_func(
                    q,
                    k,
                    v,
                    cu_seqlens_q=self.query_starts,
                    cu_seqlens_k=keywords["cu_seq_lens_k"],
                    max_seqlen_q=keywords["max_length_q"],
                    max_seqlen_k=keywords["max_length_k"],
                    softmax_scale=scale,
                    causal=True,
                    window_size=(allocator.sliding_window - 1, -1),
                    softcap=softcap,
                )[None]
        original = ALL_ATTENTION_FUNCTIONS[module.config.viewed._attn_implementation]
        return original(module, query, key, value, self.masks[allocator.layer_type], **keywords)[0]

    @functools.cached_property
    def masks(self) -> dict[str, Tensor]:
        """The masks that transformers would have made for its own attention, by type of layer."""
        from transformers.generation.continuous_batching.utils import build_attention_mask

        masks, dtype, queries = {}, self.cache.dtype, self.query_starts.tolist()
        for kind, allocator in self.cache.cache_allocators.items():
            keys = self._batch["cu_seq_lens_k"][kind].tolist()
            shape = 1, 1, queries[-1], keys[-1]
            masks[kind] = torch.full(shape, torch.finfo(dtype).min, dtype=dtype, device="cpu")
            build_attention_mask(
                masks[kind], queries, keys, getattr(allocator, "sliding_window", 1)
            )
        return masks


def _by_token(heads: Tensor) -> Tensor:
    return heads[0].transpose(0, 1)
