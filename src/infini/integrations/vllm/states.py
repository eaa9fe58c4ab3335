"""The back end of recurrent layers: which of vLLM's states each sequence of a step has."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention import backend
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID


class Backend(backend.AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "INFINI_RECURRENT"

    @staticmethod
    def get_builder_cls() -> type["BatchBuilder"]:
        return BatchBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


class Batch(NamedTuple):
    """A step's sequences. The tensors are views of buffers that stay, so a replay finds them."""

    tokens: int
    sequences: tuple[Tensor, Tensor, Tensor]
    """The operators' `cu_seqlens`, `state_indices` and `has_initial_state`."""

    @property
    def is_decoding(self) -> bool:
        return self.tokens == len(self.sequences[1])


class BatchBuilder(backend.AttentionMetadataBuilder):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        most = self.vllm_config.scheduler_config.max_num_seqs
        self._buffers = torch.zeros(2, most, dtype=torch.int32, device="cpu")

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Batch:
        step = common_attn_metadata
        lengths = step.seq_lens.numpy()
        slots, resumes = self._buffers[:, : len(lengths)]
        columns = 0
        if self.vllm_config.cache_config.enable_prefix_caching:
            # The runner has copied each state to the block in which its sequence will end.
            columns = np.maximum(lengths - 1, 0) // self.kv_cache_spec.block_size
        blocks = step.block_table_tensor.numpy()[np.arange(len(lengths)), columns]
        # All the sequences of a dummy run share the null block.
        slots.numpy()[:] = np.where(blocks == NULL_BLOCK_ID, -1, blocks)
        resumes.numpy()[:] = lengths > np.diff(step.query_start_loc.numpy())
        return Batch(step.num_actual_tokens, (step.query_start_loc, slots, resumes))
