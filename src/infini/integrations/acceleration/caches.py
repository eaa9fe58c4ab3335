"""Makes transformers' `DynamicCache` grow in place, where its `update` copies it for each token.

The cache and its layers keep their classes. A layer's `keys` and `values` become views of memory
that has room for more tokens, so whatever else transformers does with them works as before.
"""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infini.core import dtypes
from infini.core.allocation import aligned_zeros
from infini.core.integers import ceil_div

_GROWTH = 1.25
_STEP = 64
"""Capacities are multiples of this many tokens, so that few shapes are ever planned."""
_SMALL_BYTES = 64 << 10
"""To copy fewer keys than this takes less time than the Python that would avoid it."""


class Room:
    """The memory of one layer. No token that a living tensor can see is ever overwritten."""

    def __init__(self, keys: Tensor, capacity: int) -> None:
        batch, heads, _, size = keys.shape
        dtype = dtypes.from_torch(keys.dtype)
        assert dtype is not None
        self.form = batch, heads, size, keys.dtype
        self.capacity = capacity
        self.length = 0
        """How many tokens it holds."""
        self._memory = aligned_zeros((2, heads, batch, self.capacity, size), dtype.numpy)
        self._writable, self._shown = self._as_tensors(), self._as_tensors()
        """They have storages and version counters of their own."""
        keys, values = self._shown
        self._places = keys.data_ptr(), values.data_ptr(), keys.stride(), values.stride()
        self._storage = keys.untyped_storage()
        self._own_users = torch._C._storage_Use_Count(self._storage._cdata)

    def pages(self) -> list[Any]:
        """The keys and values as paged caches. Token `t` of sequence `b` is the whole of page
        `b * capacity + t`, so a block table can leave out any tokens that a mask hides."""
        _, heads, size, _ = self.form
        return [each.reshape(heads, -1, 1, size).transpose(1, 2, 0, 3) for each in self._memory]

    def show(self, layer: Any, length: int) -> None:
        """Makes the first `length` tokens the contents of the cache's layer."""
        keys, values = self._shown
        layer.keys, layer.values = keys.narrow(2, 0, length), values.narrow(2, 0, length)
        self.length = length

    def is_shown_by(self, layer: Any) -> bool:
        """Whether the layer holds the first tokens of this memory, as it also does after `crop`."""
        keys, values = layer.keys, layer.values
        return (keys.data_ptr(), values.data_ptr(), keys.stride(), values.stride()) == self._places

    def views(self) -> int:
        """Counts the living tensors that were shown, or were made from those without a copy."""
        return torch._C._storage_Use_Count(self._storage._cdata) - self._own_users

    def write(self, start: int, keys: Tensor, values: Tensor) -> None:
        self._writable[0].narrow(2, start, keys.shape[2]).copy_(keys)
        self._writable[1].narrow(2, start, keys.shape[2]).copy_(values)

    def _as_tensors(self) -> tuple[Tensor, ...]:
        """Returns the keys and the values, each as `[batch, heads, capacity, size]`."""
        with torch.inference_mode(False):
            both = torch.from_numpy(self._memory.view(np.uint8))
            return both.view(self.form[3]).transpose(1, 2).unbind()


_ROOMS: weakref.WeakKeyDictionary[Any, Room] = weakref.WeakKeyDictionary()


def is_dynamic(cache: Any) -> bool:
    return _is_stock(cache, "DynamicCache") and not cache.offloading


def growing_layer(cache: Any, number: int, form: tuple[int, int, int, torch.dtype]) -> Any:
    """Returns a layer of a cache that `is_dynamic`, if its `update` would only append to some keys
    and values on the CPU. `form` is their batch, heads, head size and dtype."""
    layer = cache.layers[number] if 0 <= number < len(cache.layers) else None
    if not _is_stock(layer, "DynamicLayer"):
        return None
    keys, values = layer.keys, layer.values  # type: ignore[union-attr]
    if not (type(keys) is type(values) is Tensor and keys.is_cpu and values.is_cpu):
        return None
    shape = keys.shape
    if len(shape) != 4 or shape != values.shape or keys.dtype is not values.dtype or 0 in shape:
        return None
    return layer if (shape[0], shape[1], shape[3], keys.dtype) == form else None


def make_room(layer: Any, count: int) -> Room:
    """Returns memory that has the tokens of a `growing_layer`, and can take `count` more."""
    room, (batch, heads, length, size) = _ROOMS.get(layer), layer.keys.shape
    form = batch, heads, size, layer.keys.dtype
    if room is None or room.form != form or room.capacity < length + count:
        capacity = (ceil_div(int((length + count) * _GROWTH), _STEP) + 1) * _STEP
        room = Room(layer.keys, capacity)
    elif not room.is_shown_by(layer):  # Beam search has reordered the sequences, for one.
        room = Room(layer.keys, room.capacity) if room.views() else room
    elif length < room.length and room.views() > 2:  # Others see what `crop` has cut off.
        room = Room(layer.keys, room.capacity)
    else:
        room.length = length
        return room
    room.write(0, layer.keys, layer.values)
    room.length = length
    if room is not _ROOMS.get(layer):
        _ROOMS[layer] = room
        room.show(layer, length)  # This frees the old memory.
    return room


def append(cache: Any, number: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor] | None:
    """Does what `cache.update` does without gradients, or else nothing and returns `None`."""
    if not (keys.is_cpu and is_dynamic(cache) and type(keys) is type(values) is Tensor):
        return None
    layer = cache.layers[number] if 0 <= number < len(cache.layers) else None
    if getattr(getattr(layer, "keys", None), "nbytes", 0) < _SMALL_BYTES and layer not in _ROOMS:
        return None
    batch, heads, count, size = keys.shape
    layer = growing_layer(cache, number, (batch, heads, size, keys.dtype))
    if layer is None or keys.shape != values.shape or keys.dtype is not values.dtype:
        return None
    room = make_room(layer, count)
    room.write(room.length, keys, values)
    room.show(layer, room.length + count)
    return layer.keys, layer.values


def _is_stock(value: Any, name: str) -> bool:
    """Whether it is of this class of transformers, with the `update` that came with it."""
    kind = type(value)
    return (
        kind.__name__ == name
        and kind.__module__ == "transformers.cache_utils"
        and getattr(kind.update, "__globals__", {}).get("__name__") == kind.__module__
        and "update" not in vars(value)
    )
