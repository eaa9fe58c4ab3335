"""Which accelerators our kernels serve, and the wrappers with which a `device_map` spans them."""

import functools
import types
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from infini import ops
from infini.core import platforms
from infini.core.errors import BrokenKernel, Refusal
from infini.runtime import recording

_PROBES = ("rms_norm", "swiglu", "add", "mul")
"""Operators that take two vectors. `INFINI_OPS_OPS` may leave out any of them."""


@functools.cache
def objection(device: torch.device) -> str | None:
    """Returns why the device has no kernels of ours, or `None` if it has. This makes one small
    call, since nothing else shows whether Triton serves the device."""
    if device.type == "cpu":
        return None
    if platforms.find(device.type) is None:
        return "it is not the device of any platform"
    name = next((name for name in _PROBES if hasattr(ops, name)), None)
    if name is None:
        return f"INFINI_OPS_OPS leaves out {', '.join(_PROBES)}"
    with _disable_current_modes(), recording.paused():
        x = torch.zeros(16, dtype=torch.float32, device=device)
        try:
            getattr(ops, name)(x, x, implementation_index=0)
        except (Refusal, BrokenKernel) as refusal:
            return str(refusal)
    return None


def forward_attribute(module: nn.Module) -> str:
    """Returns the name of the attribute that holds the module's own `forward`.

    For a `device_map`, Hugging Face's `accelerate` wraps `forward` and moves the old one aside.
    """
    state = vars(module)
    return "_old_forward" if "_hf_hook" in state and "_old_forward" in state else "forward"


def beneath_device_map(module: nn.Module) -> object:
    """Returns the instance's `forward`, or what that wraps if it only moves tensors."""
    state = vars(module)
    forward = state.get("forward")
    only_moves = (
        type(forward) is functools.partial
        and forward.func.__module__ == "accelerate.hooks"
        and type(state.get("_hf_hook")).__name__ == "AlignDevicesHook"
    )
    return state.get("_old_forward") if only_moves else forward


def is_original(module: Any, forward: object) -> bool:
    """Whether an instance with this `forward` runs that of its class."""
    return forward is None or forward == types.MethodType(type(module).forward, module)


def where_each_runs(model: nn.Module) -> dict[nn.Module, torch.device]:
    """A module runs where its first weight is. One that has none runs where its parent does."""
    by_name: dict[str, torch.device] = {}
    found = {}
    for name, module in model.named_modules():
        inherited = by_name.get(name.rpartition(".")[0], torch.device("cpu"))
        device = next((weight.device for weight in module.parameters()), inherited)
        if device.type == "meta":  # A `device_map` fetches offloaded weights for each call.
            hooks = (vars(each).get("_hf_hook") for each in module.modules())
            targets = (getattr(hook, "execution_device", None) for hook in hooks)
            device = next((torch.device(each) for each in targets if each is not None), device)
        found[module] = by_name[name] = device
    return found
