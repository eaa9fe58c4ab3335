"""Slot 0 on accelerators: Triton kernels. In Triton's interpreter they are slot 10 on CPU."""

import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Mapping

from infini.core import platforms, settings
from infini.core.contract import Contract
from infini.core.platforms import CPU, Platform
from infini.dispatch.call import Call
from infini.dispatch.registry import Implementation, import_modules
from infini.runtime.plan import Work

INTERPRETER_SLOT = 10


def first_slot(platform: Platform) -> int | None:
    if platform is CPU and not settings.triton_interprets():
        return None
    if not platforms.is_listed(platform):
        return None
    if not all(map(importlib.util.find_spec, ("torch", "triton"))):
        return None
    return INTERPRETER_SLOT if platform is CPU else 0


def implementations(contract: Contract, platform: Platform) -> Iterator[Implementation]:
    if plan := _planners().get(contract.name):
        yield Implementation(INTERPRETER_SLOT if platform is CPU else 0, "triton", plan)
        if contract.name == "add" and platform.name == "nvidia":  # As in the C++ InfiniOps.
            yield Implementation(INTERPRETER_SLOT, "triton", plan)


@functools.cache
def _planners() -> Mapping[str, Callable[[Call], Work]]:
    try:
        importlib.import_module("triton.language")
    except Exception as error:
        message = f"Triton cannot be imported, so InfiniOps uses PyTorch instead: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return {}
    from infini.backends.triton.planners import PLANNERS

    import_modules(__name__)
    return PLANNERS
