"""Arrays that start where kernels read them fastest."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """`np.empty` from the start of a cache line, so that no vector is read from two.

    A large array starts on a huge page, as NumPy asks only for those that it covers whole.
    """
    return _aligned(np.empty, shape, dtype)


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """`aligned_empty`, of zeros. A large array still takes memory only where it is written."""
    return _aligned(np.zeros, shape, dtype)


def _aligned(
    make: Callable[..., NDArray[Any]], shape: tuple[int, ...], dtype: DTypeLike
) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else _CACHE_LINE
    memory = make(size + alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:size].view(dtype).reshape(shape)
