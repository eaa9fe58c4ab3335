"""Layers that keep a state. vLLM has PyTorch code for only one kind: LFM2's short convolution."""

from typing import Any

from torch import Tensor


def check(model: Any) -> None:
    """Raises for a model that would fail in its first step, before its weights are fetched."""
    is_recurrent = model.is_hybrid or (model.is_attention_free and model.has_inner_state)
    if is_recurrent and not model.hf_text_config.model_type.startswith("lfm2"):
        raise NotImplementedError(
            f"infini-ops cannot run {model.architecture}: it has no kernels for Mamba or linear "
            "attention layers, and vLLM has no PyTorch code for them"
        )


def convolve_step(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    conv_state_indices: Tensor,
) -> Tensor:
    """Takes one token of each sequence, and advances its row of `states`."""
    from vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d import causal_conv1d_update_torch

    state = states[conv_state_indices]
    out: Tensor = causal_conv1d_update_torch(x[..., None], state, weight, bias, activation)
    states[conv_state_indices] = state
    return out[..., 0]
