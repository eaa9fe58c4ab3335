"""The native CPU backend, in slot 0. Its kernels are written in the vector language of `infini.jit`
and compiled on first use."""

import functools
from collections.abc import Callable, Iterator, Mapping

from infini.core.contract import Contract
from infini.core.platforms import CPU, Platform
from infini.dispatch.call import Call
from infini.dispatch.registry import Implementation, import_modules
from infini.runtime.plan import Work


def first_slot(platform: Platform) -> int | None:
    return 0 if platform is CPU else None


def implementations(contract: Contract, platform: Platform) -> Iterator[Implementation]:
    if contract.definition:
        from infini.backends.cpu.drivers import custom

        yield Implementation(0, "native", custom.plan)
    elif plan := _planners().get(contract.name):
        yield Implementation(0, "native", plan)


@functools.cache
def _planners() -> Mapping[str, Callable[[Call], Work]]:
    from infini.backends.cpu.drivers.planners import PLANNERS

    import_modules(f"{__name__}.kernels")
    return PLANNERS
