"""Fills `torch.ops.infini` lazily, so that registering the operators adds no import time."""

from typing import Any

import torch

from infini.backends import REGISTRY
from infini.dispatch import surface
from infini.integrations.dispatcher import NAME, TWINS
from infini.runtime.forking import delays_fork


class _Namespace(torch._ops._OpNamespace):
    __module__ = torch._ops.__name__  # torch derives each operator's `__module__` from this.

    @delays_fork
    def __getattr__(self, name: str) -> Any:
        if name == "byte_offset":
            import infini.integrations.dispatcher.views  # noqa: F401
        elif name in surface.USERS_FUNCTIONS or (not name.startswith("_") and REGISTRY.find(name)):
            from infini.integrations.dispatcher import library

            library.register(name)
        return super().__getattr__(name)

    @delays_fork
    def __dir__(self) -> list[str]:
        return REGISTRY.names()


def install() -> None:
    for name in (NAME, TWINS):
        getattr(torch.ops, name).__class__ = _Namespace
