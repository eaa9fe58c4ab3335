"""Copies of arrays in several layouts, with known bytes all around their elements."""

import math
from typing import Any

import numpy as np

from infini.core.tensor import Shape, dense_strides
from infini.samples.arguments import to_numpy, to_torch
from infini.samples.generators import Array

LAYOUTS = ("dense", "padded", "transposed")

_AROUND_INPUTS = 0xFF  # NaN as any float, so that a stray read spoils the result.
_AROUND_OUTPUTS = 0xA5  # Another value, or what is computed from a stray read would look like it.
_ALIGNMENT = 256
_LEAST_MARGIN = 4096


def _strides(shape: Shape, layout: str) -> tuple[Shape, int]:
    """Returns the strides of the layout, and how many elements the layout takes."""
    if layout == "transposed":
        return dense_strides(shape[::-1])[::-1], math.prod(shape)
    if layout == "padded" and shape:  # Rows stay as aligned as they are when dense.
        shape = (*[size + 1 for size in shape[:-1]], shape[-1] + 16)
    return dense_strides(shape), math.prod(shape)


class Guarded:
    """A copy of an array. `tensor` is a NumPy array, or a torch tensor if there is a `device`."""

    def __init__(self, array: Array, layout: str, device: str | None, is_written: bool) -> None:
        strides, count = _strides(array.shape, layout)
        item = array.itemsize
        # A kernel that mistakes the dtype for one 8 times as wide still stays within the margin.
        margin = _LEAST_MARGIN + min(8 * array.nbytes, 2**20) // _ALIGNMENT * _ALIGNMENT
        self._guard = _AROUND_OUTPUTS if is_written else _AROUND_INPUTS
        size = _LEAST_MARGIN + count * item + margin
        raw = np.full(size + _ALIGNMENT, self._guard, np.uint8)
        self._bytes = raw[-raw.ctypes.data % _ALIGNMENT :][:size]
        geometry = _LEAST_MARGIN, [step * item for step in strides]
        self._array = np.ndarray(array.shape, array.dtype, self._bytes, *geometry)
        self._array[...] = array
        self._whole: Any = None
        self.tensor: Any = self._array
        if device is not None:
            self._whole = to_torch(self._bytes.view(array.dtype)).to(device)
            self.tensor = self._whole.as_strided(array.shape, strides, _LEAST_MARGIN // item)

    def collect(self) -> tuple[Array, int]:
        """Returns the values, and how many bytes beside them have changed. It can be asked once."""
        if self._whole is not None:
            self._bytes[:] = to_numpy(self._whole).view(np.uint8)
        values = self._array.copy()
        self._array[..., None].view(np.uint8)[...] = self._guard
        return values, int(np.count_nonzero(self._bytes != self._guard))
