"""Derives something from a tensor once in a forward pass, for all the layers that are given it."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

Derived = TypeVar("Derived")


class _Entry(NamedTuple):
    tensor: weakref.ref[Tensor]
    """Its callback removes the entry."""
    context: tuple[object, ...]
    askers: set[int]
    value: Any


class PerPass(Generic[Derived]):
    """A caller may change a tensor between passes, and in inference mode no version counter tells.
    So a value is also dropped when a layer asks a second time, or a layer of another model asks."""

    def __init__(self, derive: Callable[..., Derived]) -> None:
        self._derive = derive
        self._entries: dict[int, _Entry] = {}

    def __call__(self, layer: Any, tensor: Tensor, *others: Tensor) -> Derived:
        key, entries = id(tensor), self._entries
        version = None if tensor.is_inference() else tensor._version
        config = getattr(layer, "config", None)
        context = (id(getattr(config, "viewed", config)), version, *map(id, others))
        entry = entries.get(key)
        if entry is None or entry.context != context or id(layer) in entry.askers:
            reference = weakref.ref(tensor, lambda _: entries.pop(key, None))
            entry = entries[key] = _Entry(reference, context, set(), self._derive(tensor, *others))
        entry.askers.add(id(layer))
        return entry.value  # type: ignore[no-any-return]
