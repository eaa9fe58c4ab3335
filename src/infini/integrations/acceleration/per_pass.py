"""Caches a value derived from a tensor for one forward pass, so that all layers share it."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

Derived = TypeVar("Derived")


class _Entry(NamedTuple):
    tensor: weakref.ref[Tensor]
    """A weak reference whose callback removes this entry when the tensor is freed."""
    context: tuple[object, ...]
    copies: list[tuple[int, Tensor]]
    """A copy of each tensor that has no version counter, with its place among the arguments."""
    askers: set[int]
    value: Any


class PerPass(Generic[Derived]):
    """Remembers what a function returned for some tensors, while they stay unchanged.

    A hook may change a tensor within a pass. Its version counter shows that or, in inference mode,
    a comparison with a copy. Between passes a caller may change it unseen, as through NumPy. So the
    value is also derived again when a layer asks a second time, or a layer of another model asks.
    """

    def __init__(self, derive: Callable[..., Derived]) -> None:
        self._derive = derive
        self._entries: dict[int, _Entry] = {}

    def __call__(self, layer: Any, *tensors: Tensor) -> Derived:
        key, entries = id(tensors[0]), self._entries
        versions = [None if tensor.is_inference() else tensor._version for tensor in tensors]
        config = getattr(layer, "config", None)
        context = (id(getattr(config, "viewed", config)), versions, *map(id, tensors))
        entry = entries.get(key)
        if (
            entry is None
            or entry.context != context
            or id(layer) in entry.askers
            or (entry.copies and not all(torch.equal(tensors[i], old) for i, old in entry.copies))
        ):
            reference = weakref.ref(tensors[0], lambda _: entries.pop(key, None))
            copies = [(i, tensors[i].clone()) for i, known in enumerate(versions) if known is None]
            entry = entries[key] = _Entry(reference, context, copies, set(), self._derive(*tensors))
        entry.askers.add(id(layer))
        return entry.value  # type: ignore[no-any-return]
