"""What attention's tiles and conversions depend on."""

import functools
from typing import Any, NamedTuple

import triton

from infini.backends.triton.language import INTERPRETED
from infini.core.platform_facts import KernelLimits
from infini.core.platforms import Device
from infini.dispatch import torch_bridge


class Chip(NamedTuple):
    shared_memory: int
    processors: int = 128
    """Its multiprocessors, or as many as a large GPU has if it does not say."""
    capability: int = 0
    """NVIDIA's compute capability, such as 90 for an H100. Other vendors' chips have 0."""
    warp_size: int = 32

    @property
    def has_warpgroups(self) -> bool:
        """Whether four warps multiply together, from shared memory, as on Hopper and the B200."""
        return 90 <= self.capability < 120


def chip_of(device: Device, limits: KernelLimits) -> Chip:
    if INTERPRETED.value:
        return Chip(limits.shared_memory)
    try:
        with torch_bridge.on_stream(device, None):
            driver = triton.runtime.driver.active
            return Chip(limits.shared_memory, *_ask(driver, driver.get_current_device()))
    except Exception:  # There is no driver, or it is a fork's that cannot say.
        return Chip(limits.shared_memory)


@functools.lru_cache
def _ask(driver: Any, device: object) -> tuple[int, int, int]:
    target = driver.get_current_target()
    processors = int(driver.utils.get_device_properties(device)["multiprocessor_count"])
    return processors, int(target.arch) if target.backend == "cuda" else 0, int(target.warp_size)
