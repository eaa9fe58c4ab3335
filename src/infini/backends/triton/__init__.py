"""The Triton kernels, which are slot 0 on accelerators.

Under Triton's interpreter, they are slot 10 on the CPU.
"""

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
    if platform is CPU and not settings.triton_may_interpret():
        return None
    if not platforms.is_listed(platform):
        return None
    if not all(map(importlib.util.find_spec, ("torch", "triton"))):
        return None
    return INTERPRETER_SLOT if platform is CPU else 0


def implementations(contract: Contract, platform: Platform) -> Iterator[Implementation]:
    if platform is CPU and not _import_failure() and not settings.triton_interprets():
        return
    if plan := _planner(contract):
        yield Implementation(INTERPRETER_SLOT if platform is CPU else 0, "triton", plan)
        if contract.name == "add" and platform.name == "nvidia":
            # The C++ InfiniOps offers Triton's `add` on NVIDIA as slot 10, so that slot works here
            # too.
            yield Implementation(INTERPRETER_SLOT, "triton", plan)


def _planner(contract: Contract) -> Callable[[Call], Work] | None:
    if contract.definition is None or not _planners():
        return _planners().get(contract.name)
    from infini.backends.triton import custom

    return custom.planner(contract.definition)


def is_expected(platform: Platform) -> bool:
    """Whether the platform is an accelerator that should have Triton.

    Such a platform states Triton's limits in its row of the platform table.
    """
    return platform is not CPU and platforms.has_limits(platform)


def why_missing(platform: Platform) -> str | None:
    """Returns why a platform that should have the Triton kernels has none, or else `None`.

    `infini check` treats such a reason as a failure.
    """
    if is_expected(platform) and (failure := _import_failure()):
        return f"Triton cannot be imported: {failure}"
    return None


@functools.cache
def _import_failure() -> str | None:
    try:
        importlib.import_module("triton.language")
    except Exception as error:
        return str(error) or type(error).__name__
    return None


@functools.cache
def _planners() -> Mapping[str, Callable[[Call], Work]]:
    if failure := _import_failure():
        message = f"Triton cannot be imported, so InfiniOps uses PyTorch instead: {failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return {}
    from infini.backends.triton.planners import PLANNERS

    import_modules(__name__)
    return PLANNERS
