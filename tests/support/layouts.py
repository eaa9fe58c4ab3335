"""Ways to lay an array out in memory, each with known bytes all around its elements."""

import ctypes
import mmap

import numpy as np

GUARD = 0xFF  # NaN as any float, and -1 as an index.
MARGIN = 128


class Guarded:
    """Places copies of arrays, and later checks that no byte beside them has changed."""

    def __init__(self, layout="dense", misalignment=0):
        self._arrange = LAYOUTS[layout]
        self._misalignment = misalignment
        self._placed = []

    def __call__(self, array):
        shape, select = self._arrange(array.shape) if array.ndim else ((), lambda whole: whole)
        size = int(np.prod(shape)) * array.itemsize
        memory = np.full(size + 3 * MARGIN + self._misalignment * array.itemsize, GUARD, np.uint8)
        start = MARGIN + -memory.ctypes.data % 64 + self._misalignment * array.itemsize
        view = select(memory[start : start + size].view(array.dtype).reshape(shape))
        view[...] = array
        self._placed.append((memory, view))
        return view

    def check(self):
        for memory, view in self._placed:
            bits = view.view(f"u{view.itemsize}")
            kept = bits.copy()
            bits[...] = np.iinfo(bits.dtype).max
            assert (memory == GUARD).all(), "a byte outside a tensor was written"
            bits[...] = kept


def between_protected_pages(size):
    """Bytes, `size` at least. Any access just before or after them ends the process."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, -(-size // page) * page + 2 * page), np.uint8)
    for fence in (memory[:page], memory[-page:]):
        address = ctypes.c_void_p(fence.ctypes.data)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    return memory[page:-page]


def _padded(shape):
    return [size + 3 for size in shape], lambda whole: whole[tuple(slice(1, n + 1) for n in shape)]


LAYOUTS = {
    "dense": lambda shape: (shape, lambda whole: whole),
    "padded": _padded,
    "transposed": lambda shape: (shape[::-1], lambda whole: whole.T),
    "stepped": lambda shape: ((*shape[:-1], 2 * shape[-1]), lambda whole: whole[..., ::2]),
    "reversed": lambda shape: (shape, np.flip),
}
