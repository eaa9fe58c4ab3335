"""The short convolution of the LFM models, the one recurrent layer that vLLM has in PyTorch."""

from torch import Tensor
from vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d import causal_conv1d_update_torch


def convolve_step(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    conv_state_indices: Tensor,
) -> Tensor:
    """Takes one token of each sequence, and advances its row of `states`."""
    state = states[conv_state_indices]
    out: Tensor = causal_conv1d_update_torch(x[..., None], state, weight, bias, activation)
    states[conv_state_indices] = state
    return out[..., 0]
