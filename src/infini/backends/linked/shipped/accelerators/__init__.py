"""The providers in vendors' packages for torch, and the reasons to decline that they share."""

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


def other_dtype(allowed: tuple[torch.dtype, ...], **tensors: Tensor | None) -> str | None:
    """Returns a reason to decline if a tensor's dtype is not in `allowed`, or else `None`."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in allowed:
            names = " or ".join(map(str, allowed))
            return f"`{name}` needs the dtype {names}, got {tensor.dtype}".replace("torch.", "")
    return None


def older_gpu(device: torch.device, needed: int) -> str | None:
    """Returns a reason to decline if the GPU's major compute capability is below `needed`."""
    major, minor = torch.cuda.get_device_capability(device)
    if major < needed:
        return f"it needs compute capability {needed}.0 or later, and {device} has {major}.{minor}"
    return None


def declines_activation(input: Tensor) -> str | None:
    return other_dtype(FLOATS, input=input)


def declines_norm(input: Tensor, weight: Tensor | None) -> str | None:
    if weight is None:
        return "`weight` needs to be a tensor, got None"
    return other_dtype(FLOATS, input=input) or other_dtype((input.dtype,), weight=weight)
