"""Allocates NumPy arrays that are aligned to cache lines or huge pages."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Returns an uninitialised array aligned to a cache line, so no vector load spans two lines.

    A large array is aligned to a huge page, because NumPy requests huge pages only for those that
    the array covers entirely.
    """
    return _aligned(np.empty, shape, dtype)


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Like `aligned_empty`, but zeroed. A large array still takes memory only where written."""
    return _aligned(np.zeros, shape, dtype)


def _aligned(
    make: Callable[..., NDArray[Any]], shape: tuple[int, ...], dtype: DTypeLike
) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else _CACHE_LINE
    memory = make(size + alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:size].view(dtype).reshape(shape)
