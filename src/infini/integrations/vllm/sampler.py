"""Draws tokens with one kernel, in place of vLLM's sorting and masking."""

from typing import Any

import torch
from torch import Tensor
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.worker.cpu.logits_processors import LogitsContext
from vllm.v1.worker.cpu.sampler import CPUSampler

from infini.integrations.vllm.kernels import draw


class Sampler(CPUSampler):
    def sample(
        self,
        logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: Any,
        pos: Tensor,
        input_ids: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: Any,
        return_logprobs: bool = False,
    ) -> tuple[Tensor, Tensor]:
        rows, states = idx_mapping_np, self.sampling_states
        if self.needs_logits_processing[rows].any():
            context = LogitsContext(
                expanded_idx_mapping=expanded_idx_mapping,
                idx_mapping=idx_mapping,
                idx_mapping_np=rows,
                expanded_local_pos=expanded_local_pos,
                input_ids=input_ids,
                pos=pos,
                seq_lens_upper_bound_np=seq_lens_upper_bound_np,
            )
            logits = logits.to(torch.float32, copy=True)
            for processor in self.logits_processors:
                logits = processor.apply(logits, context)
            self.thinking_budget_state.apply(logits, context)
        settings = states.temperature_np[rows], states.seeds_np[rows], pos
        top_k, top_p, min_p = states.top_k_np[rows], states.top_p_np[rows], states.min_p_np[rows]
        return draw(logits, *settings, top_k=top_k, top_p=top_p, min_p=min_p), logits


def adopt(sampler: Any) -> None:
    """Switches vLLM's sampler to ours, unless it has to return the filtered logits, which our
    kernel never forms."""
    if type(sampler) is CPUSampler and not (
        sampler.return_sampling_mask or sampler.logprobs_mode in PROCESSED_LOGPROBS_MODES
    ):
        sampler.__class__ = Sampler
