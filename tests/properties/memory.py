"""Places arrays against protected pages, in random layouts, and watches every byte near them."""

import numpy as np

from tests.support.layouts import GUARD, MARGIN, between_protected_pages

_arenas = {}


def strides_for(array, layout, chance):
    """In bytes. An axis that is broadcast stays so.

    "dense" keeps the array's own order. "rows" keeps its innermost axis, and pads, shuffles or
    reverses the others. "columns" makes another axis innermost, and "stepped" leaves none dense.
    """
    shape, given, step = array.shape, array.strides, array.itemsize
    axes = list(range(len(shape)))
    if not array.flags.f_contiguous or array.flags.c_contiguous:
        axes.reverse()
    if layout == "columns":
        axes[:2] = axes[:2][::-1]
    elif layout == "stepped":
        step *= chance.choice((-1, 2, -2, 3))
    if layout != "dense" and chance.random() < 0.3:
        axes[1:] = chance.sample(axes[1:], len(axes[1:]))
    strides = [0] * len(shape)
    for axis in axes:
        if given[axis] or not array.size:
            strides[axis] = step
            step = abs(step) * (shape[axis] or 1)
            if layout != "dense":
                step += array.itemsize * chance.choice((0, 0, 0, 1, 3, 16))
                step *= chance.choice((1, 1, 1, 1, 1, 1, 1, -1))
    return tuple(strides)


def _extent(array, strides):
    """How many bytes lie before the first element, and how many the view spans."""
    before = after = 0
    for size, stride in zip(array.shape, strides, strict=True):
        if stride < 0:
            before -= (size - 1) * stride
        else:
            after += (size - 1) * stride
    return (before, before + after + array.itemsize) if array.size else (0, 0)


def _aligned(offset, unit):
    return offset - offset % unit


class Memory:
    """That of one call. The next `Memory` uses the same pages again."""

    def __init__(self, chance):
        self._chance = chance
        self._windows = []
        self._snapshots = []

    def place(self, array, strides, misalignment=0):
        before, size = _extent(array, strides)
        arena, start = self._reserve(size + misalignment * array.itemsize, array.itemsize)
        return self._view(arena, start + before + misalignment, array, strides)

    def place_overlapping(self, first, first_strides, second, second_strides):
        """Where they share bytes, those of `second` remain."""
        unit = max(first.itemsize, second.itemsize)
        before, size = _extent(first, first_strides)
        other_before, other_size = _extent(second, second_strides)
        shift = self._chance.choice((0, 0, unit, -unit, self._chance.randint(-other_size, size)))
        shift = _aligned(shift, unit)
        low, high = min(shift, 0), max(size, shift + other_size)
        arena, start = self._reserve(_aligned(high - low + unit - 1, unit), unit)
        return (
            self._view(arena, start - low + before, first, first_strides),
            self._view(arena, start - low + shift + other_before, second, second_strides),
        )

    def remember(self):
        self._snapshots = [window.tobytes() for window in self._windows]

    def is_unchanged(self):
        return self._snapshots == [window.tobytes() for window in self._windows]

    def _reserve(self, size, unit):
        number, needed = len(self._windows), size + 4 * MARGIN
        if len(arena := _arenas.get(number, ())) < needed:
            arena = _arenas[number] = between_protected_pages(2 * needed)
        gap = unit * self._chance.choice((0, 0, 0, 0, 0, 1, 3, 7))
        start = len(arena) - size - gap if self._chance.random() < 0.6 else gap
        window = arena[max(start - MARGIN, 0) : start + size + MARGIN]
        window.fill(GUARD)
        self._windows.append(window)
        return arena, start

    @staticmethod
    def _view(arena, offset, array, strides):
        view = np.ndarray(array.shape, array.dtype, arena, offset, strides)
        assign(view, array)
        return view


def bits(array):
    """NumPy copies its own types several times faster than it does bfloat16."""
    return array.view(f"u{array.itemsize}") if array.dtype.kind == "V" else array


def assign(view, values):
    bits(view)[...] = bits(values)


def copied(view):
    return bits(view).copy().view(view.dtype)
