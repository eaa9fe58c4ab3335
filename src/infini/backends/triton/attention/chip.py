"""The properties of a GPU that decide attention's tile sizes and dtype conversions."""

import functools
from typing import Any, NamedTuple

from infini.backends.triton.device import ask_driver
from infini.core.platform_facts import KernelLimits
from infini.core.platforms import Device


class Chip(NamedTuple):
    shared_memory: int
    processors: int = 128
    """The number of multiprocessors. If the driver does not report it, a large GPU is assumed."""
    capability: int = 0
    """NVIDIA's compute capability, such as 90 for an H100. Other vendors' chips have 0."""
    warp_size: int = 32

    @property
    def has_warpgroups(self) -> bool:
        """Whether four warps multiply together, from shared memory, as on Hopper and the B200."""
        return 90 <= self.capability < 120


def chip_of(device: Device, limits: KernelLimits) -> Chip:
    return Chip(limits.shared_memory, *(ask_driver(device, _describe) or ()))


@functools.lru_cache
def _describe(driver: Any, device: object) -> tuple[int, int, int]:
    target = driver.get_current_target()
    processors = int(driver.utils.get_device_properties(device)["multiprocessor_count"])
    return processors, int(target.arch) if target.backend == "cuda" else 0, int(target.warp_size)
