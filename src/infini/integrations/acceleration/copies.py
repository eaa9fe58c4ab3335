"""Gives a copied or unpickled module a replacement of its own, once it has its attributes."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from infini.integrations.acceleration import devices, pickles, replacement
from infini.integrations.acceleration.replacement import INSTALLED, Replacement

Replace = Callable[[nn.Module, dict[str, Any]], None]


def register(replace: Replace) -> None:
    """Registers the builders that restore an accelerated module from a pickle or a copy. `replace`
    accelerates one module, given a dict of keywords of `accelerate`."""

    def finish_later(module: Any) -> Any:
        # `pickle` and `copy` look for this method on the instance.
        vars(module)["__setstate__"] = functools.partial(_finish, replace, module)
        return module

    def forward(module: nn.Module, options: dict[str, Any]) -> Replacement:
        if INSTALLED in vars(module):  # The pickle is of `forward`, and so has it twice.
            return vars(module)[INSTALLED]  # type: ignore[no-any-return]
        waiting = Replacement(finish_later(module))
        waiting.options = options
        return waiting

    pickles.BUILDERS["module"] = lambda make, arguments: finish_later(make(*arguments))
    pickles.BUILDERS["forward"] = forward
    pickles.BUILDERS["original forward"] = Replacement


def _finish(replace: Replace, module: nn.Module, saved: Any) -> None:
    state = vars(module)
    del state["__setstate__"]
    module.__setstate__(saved)  # type: ignore[no-untyped-call]
    forward: Replacement | None = state.get(INSTALLED)
    if forward is None:  # The class has a `__getstate__` of its own.
        return
    kind = type(forward)
    if forward.__self__ is not module:  # The module is a shallow copy of another.
        del state[INSTALLED]
        # A wrapper that other code has made calls the first module, as it would without us.
        if state.get(devices.forward_attribute(module)) is forward:
            replacement.install(module, kind)
    else:
        replacement.install(module, kind)
        if "options" in vars(forward):
            replace(module, vars(forward).pop("options"))
