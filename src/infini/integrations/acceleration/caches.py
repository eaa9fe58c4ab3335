"""Makes transformers' `DynamicCache` grow in place, where its `update` copies it for each token.

The cache and its layers keep their classes. A layer's `keys` and `values` become views of memory
that has room for more tokens, so whatever else transformers does with them works as before. A layer
with a sliding window is a view that moves along that memory.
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
"""Below this size, copying the keys takes less time than the Python that would avoid the copy."""

Form = tuple[int, int, int, torch.dtype]
"""The batch size, number of heads, head size and dtype of a layer's keys."""


class Room:
    """The memory of one layer of a cache, whose tokens are those from `start` to `end`.

    No token that a living tensor can see is ever overwritten.
    """

    def __init__(self, form: Form, capacity: int) -> None:
        batch, heads, size, dtype = self.form = form
        known = dtypes.from_torch(dtype)
        assert known is not None
        self.capacity = capacity
        self.start = self.end = 0
        # A pickled tensor takes its whole storage along, so the keys and values do not share one.
        self._memory = [aligned_zeros((heads, batch, capacity, size), known.numpy) for _ in "kv"]
        # We write through tensors of our own. Otherwise each write would count as a change of the
        # tensors that callers hold, and autograd would refuse those that it has saved.
        self._writable, self._shown = self._as_tensors(), self._as_tensors()
        self._addresses = [each.data_ptr() for each in self._shown]
        self._strides = self._shown[0].stride()
        self._token_bytes = size * dtype.itemsize
        self._storages = [each.untyped_storage() for each in self._shown]
        self._own_users = self._users()

    def pages(self) -> list[Any]:
        """The keys and values as paged caches. Place `t` of sequence `b` is the whole of page
        `b * capacity + t`, so a block table can leave out any tokens that a mask hides."""
        _, heads, size, _ = self.form
        return [each.reshape(heads, -1, 1, size).transpose(1, 2, 0, 3) for each in self._memory]

    def start_of(self, layer: Any) -> int | None:
        """Returns the place at which the layer's tokens start, if they are in this memory."""
        keys, values = layer.keys, layer.values
        offset = keys.data_ptr() - self._addresses[0]
        start, rest = divmod(offset, self._token_bytes)
        is_here = not rest and 0 <= start < self.capacity
        is_here = is_here and values.data_ptr() - self._addresses[1] == offset
        return start if is_here and keys.stride() == values.stride() == self._strides else None

    def views(self) -> int:
        """Counts the living tensors, other than our own, that are views of this memory."""
        return self._users() - self._own_users

    def is_free(self) -> bool:
        """Whether all of the memory may be overwritten and then shown again.

        `share_memory_`, which sending a tensor to another process calls, gives its storage other
        memory. The tensors that we show would then no longer see what we write.
        """
        return not self.views() and [each.data_ptr() for each in self._shown] == self._addresses

    def fill(self, layer: Any) -> None:
        """Copies the layer's tokens to the start of this memory."""
        self.start = self.end = 0
        self.write(layer.keys, layer.values)
        self.end = layer.keys.shape[2]

    def write(self, keys: Tensor, values: Tensor) -> None:
        """Puts tokens after the last one. They are not the layer's until `advance` is called."""
        self._writable[0].narrow(2, self.end, keys.shape[2]).copy_(keys)
        self._writable[1].narrow(2, self.end, keys.shape[2]).copy_(values)

    def advance(self, layer: Any, count: int) -> None:
        """Gives the layer `count` tokens that have been written, and moves its window on."""
        self.end += count
        if layer.is_sliding:
            layer.cumulative_length += count
            self.start = max(self.start, self.end - layer.sliding_window + 1)
        layer.keys, layer.values = self.tokens(self.start)

    def tokens(self, start: int) -> tuple[Tensor, Tensor]:
        """Returns views of the keys and values from this place to the last token."""
        (keys, values), length = self._shown, self.end - start
        return keys.narrow(2, start, length), values.narrow(2, start, length)

    def _users(self) -> int:
        keys, values = self._storages
        return torch._C._storage_Use_Count(keys._cdata) + torch._C._storage_Use_Count(values._cdata)

    def _as_tensors(self) -> list[Tensor]:
        """Returns the keys and the values, each as `[batch, heads, capacity, size]`."""
        with torch.inference_mode(False):
            both = [torch.from_numpy(each.view(np.uint8)) for each in self._memory]
            return [each.view(self.form[3]).transpose(0, 1) for each in both]


_ROOMS: weakref.WeakKeyDictionary[Any, Room] = weakref.WeakKeyDictionary()
"""Maps each layer of a cache to the memory that holds its tokens."""


def is_dynamic(cache: Any) -> bool:
    return _is_stock(cache, "DynamicCache") and not cache.offloading


def growing_layer(cache: Any, number: int, form: Form) -> Any:
    """Returns a layer of a cache that `is_dynamic`, if it holds keys and values of this form on the
    CPU and we know what its `update` does. Otherwise returns `None`."""
    layer = _known_layer(cache, number)
    if layer is None:
        return None
    keys, values = layer.keys, layer.values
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
    start = room.start_of(layer) if room else None
    if room is None or room.form != form or room.capacity < (start or 0) + length + count:
        room = Room(form, (ceil_div(int((length + count) * _GROWTH), _STEP) + 1) * _STEP)
    elif start is None:  # The layer has other tensors, as it does after beam search reorders it.
        if room.is_free():
            room.fill(layer)
            return room
        room = Room(form, room.capacity)
    elif start + length < room.end and room.views() > 2:
        # Besides the layer's own two tensors, there is one that may see what `crop` has cut off.
        room = Room(form, room.capacity)
    else:
        room.start, room.end = start, start + length
        return room
    room.fill(layer)
    _ROOMS[layer] = room
    layer.keys, layer.values = room.tokens(0)  # This frees the old memory.
    return room


def append(cache: Any, number: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor] | None:
    """Does what `cache.update` does without gradients, or else nothing and returns `None`."""
    if not (keys.is_cpu and is_dynamic(cache) and type(keys) is type(values) is Tensor):
        return None
    layer = _known_layer(cache, number)
    if layer is None or (getattr(layer.keys, "nbytes", 0) < _SMALL_BYTES and layer not in _ROOMS):
        return None
    batch, heads, count, size = keys.shape
    layer = growing_layer(cache, number, (batch, heads, size, keys.dtype))
    if layer is None or keys.shape != values.shape or keys.dtype is not values.dtype:
        return None
    room = make_room(layer, count)
    start = room.start
    room.write(keys, values)
    room.advance(layer, count)
    # The new queries still see the tokens that the window has just left behind.
    return (layer.keys, layer.values) if room.start == start else room.tokens(start)


def _known_layer(cache: Any, number: int) -> Any:
    """Returns the layer if its `update` only appends, and drops the tokens that leave a window."""
    layer: Any = cache.layers[number] if 0 <= number < len(cache.layers) else None
    if _is_stock(layer, "DynamicLayer"):
        return layer
    # Assisted generation sets `record_past`, and the layer then keeps tokens beyond its window.
    is_window = _is_stock(layer, "DynamicSlidingWindowLayer") and layer.sliding_window > 1
    return layer if is_window and not getattr(layer, "record_past", False) else None


def _is_stock(value: Any, name: str) -> bool:
    """Whether `value` is exactly transformers' cache class `name`, with its original `update`."""
    kind = type(value)
    return (
        kind.__name__ == name
        and kind.__module__ == "transformers.cache_utils"
        and getattr(kind.update, "__globals__", {}).get("__name__") == kind.__module__
        and "update" not in vars(value)
    )
