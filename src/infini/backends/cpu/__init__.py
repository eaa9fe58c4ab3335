"""Slot 0 on CPU: kernels in the vector language, compiled on first use."""

import functools
from collections.abc import Iterator

from infini.core.contract import Contract
from infini.core.platforms import CPU, Platform
from infini.dispatch.registry import Implementation, import_modules


def first_slot(platform: Platform) -> int | None:
    return 0 if platform is CPU else None


def implementations(contract: Contract, platform: Platform) -> Iterator[Implementation]:
    from infini.backends.cpu.drivers.planners import PLANNERS

    _load_kernels()
    if contract.name in PLANNERS:
        yield Implementation(0, "native", PLANNERS[contract.name])


@functools.cache
def _load_kernels() -> None:
    import_modules(f"{__name__}.kernels")
