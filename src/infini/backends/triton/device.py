"""Queries Triton's driver and torch about the device that a call is on."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import triton

from infini.backends.triton.language import INTERPRETED
from infini.core import platforms
from infini.core.errors import Declined
from infini.core.platform_facts import LEAST_SHARED_MEMORY, KernelLimits
from infini.dispatch import torch_bridge
from infini.dispatch.call import Call

Answer = TypeVar("Answer")


def ask_driver(
    device: platforms.Device, question: Callable[[Any, object], Answer]
) -> Answer | None:
    """Returns `question(driver, device_number)`, which is called with `device` current.

    Returns `None` under the interpreter, or if the query fails.
    """
    if INTERPRETED.value:
        return None
    try:
        with torch_bridge.on_stream(device, None):
            driver = triton.runtime.driver.active
            return question(driver, driver.get_current_device())
    except Exception:  # There is no driver, or a vendor's driver does not support the query.
        return None


def limits(call: Call) -> KernelLimits:
    """Returns the platform's limits, with the shared memory per program of the call's device."""
    stated, offered = call.platform.limits, ask_driver(call.device, _shared_memory) or 0
    # A chip without shared memory reports a tiny placeholder amount.
    return stated._replace(shared_memory=offered) if offered >= LEAST_SHARED_MEMORY else stated


@functools.lru_cache
def _shared_memory(driver: Any, device: object) -> int:
    """Returns the shared memory limit, in bytes, that Triton checks when it loads a kernel."""
    return int(driver.utils.get_device_properties(device)["max_shared_mem"])


def model(call: Call) -> tuple[str, ...]:
    """Returns a key that tells the device's model from others, and is the same in every process."""
    ask = getattr(getattr(torch, call.device.type), "get_device_name", None)
    with torch_bridge.on_stream(call.device, None):
        target = triton.runtime.driver.active.get_current_target()
    return call.platform.name, repr(target), ask(call.device.number) if ask else str(call.device)


def why_unserved(device_type: str) -> str | None:
    """Returns why Triton cannot run on this device type, or `None` if it can.

    Triton has one active driver per process, which may be for another kind of chip.
    """
    try:
        ask = getattr(triton.runtime.driver.active, "get_active_torch_device", None)
        served = ask().type if ask else device_type  # Older forks of Triton lack this query.
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None if served == device_type else f"its driver is for {served}"


def require_host_memory(call: Call) -> None:
    """Declines the call if the host cannot read its memory, which would crash the interpreter."""
    tensor = next((x for x in call.tensors if x.size and x.argument.device == call.device), None)
    if call.device == platforms.HOST or tensor is None:
        return
    reading, writing = os.pipe()
    try:
        os.write(writing, (ctypes.c_char * 1).from_address(tensor.argument.address))
    except OSError:
        raise Declined(f"Triton's interpreter cannot reach the memory of {call.device}") from None
    finally:
        os.close(reading)
        os.close(writing)


def is_capturing(device_type: str) -> bool:
    """Whether a graph is being captured on the current stream."""
    ask = getattr(getattr(torch, device_type), "is_current_stream_capturing", None)
    return bool(ask and ask())


def allocator(device: platforms.Device, size: int) -> Callable[[], torch.Tensor]:
    """Returns a function that allocates `size` bytes on the device, for the current stream."""
    return functools.partial(torch.empty, size, dtype=torch.uint8, device=torch.device(str(device)))
