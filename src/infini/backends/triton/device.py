"""What Triton's driver knows of the device that a call is on."""

import functools
from typing import Any

import triton

from infini.backends.triton.language import INTERPRETED
from infini.core.platform_facts import LEAST_SHARED_MEMORY, KernelLimits
from infini.dispatch import torch_bridge
from infini.dispatch.call import Call


def limits(call: Call) -> KernelLimits:
    """The platform's, with the shared memory that the call's own device offers one program."""
    stated = call.platform.limits
    if INTERPRETED.value:
        return stated
    try:
        with torch_bridge.on_stream(call.device, None):
            driver = triton.runtime.driver.active
            offered = _shared_memory(driver, driver.get_current_device())
    except Exception:  # There is no driver, or it is a fork's that cannot say.
        return stated
    # A chip that has no such memory reports a token amount.
    return stated._replace(shared_memory=offered) if offered >= LEAST_SHARED_MEMORY else stated


@functools.lru_cache
def _shared_memory(driver: Any, device: object) -> int:
    """The figure against which Triton checks a kernel that it loads."""
    return int(driver.utils.get_device_properties(device)["max_shared_mem"])
