"""Finds where torch keeps what DLPack cannot express: lazy negation, and the size of a storage.

Asking Python for either would cost more than the rest of a tiny call. So each field is located by
its value in sample tensors, with no assumption about torch's version. If that fails, the launcher
has no fast path for torch.

The test for negation catches two marks beside it. Those tensors have no memory, yet DLPack gives a
view of one its offset for an address.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np

_MARKS = ("Negative", "Functionalize", "ZeroTensor")
_IMPL_BYTES = 176  # Of a `TensorImpl`, whose size torch pins with static assertions.
_STORAGE_BYTES = 64  # Of the start of a `StorageImpl`.


class Layout(NamedTuple):
    """Offsets in bytes, and a mask. Mirrored in torch.h."""

    impl: int = 0
    """In a tensor's Python object, of the pointer to its `TensorImpl`."""
    marks: int = 0
    mask: int = 0
    """Over the byte before `marks`, and that one. 0 if the layout was not found."""
    storage: int = 0
    """In a `TensorImpl`, of the pointer to its `StorageImpl`, which holds the next two."""
    data: int = 0
    size: int = 0


def find(torch: Any) -> Layout:
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            samples = [torch.from_numpy(np.ones(shape)) for shape in ((), (7, 13))]
            samples.append(torch.nn.Parameter(samples[1].clone()[2:], requires_grad=False))
            (layout,) = {_examine(torch, sample) for sample in samples}
    except (AttributeError, RuntimeError, ValueError):  # These functions are private.
        return Layout()
    return layout


def _examine(torch: Any, tensor: Any) -> Layout:
    storage = tensor.untyped_storage()
    return Layout(
        _offset(tensor._cdata, id(tensor), torch._C.TensorBase.__basicsize__),
        *_find_marks(torch, tensor),
        _offset(storage._cdata, tensor._cdata, _IMPL_BYTES),
        _offset(storage.data_ptr(), storage._cdata, _STORAGE_BYTES),
        _offset(storage.nbytes(), storage._cdata, _STORAGE_BYTES),
    )


def _offset(value: int, address: int, size: int) -> int:
    """Of the first word with this value."""
    return 8 * memoryview(ctypes.string_at(address, size)).cast("Q").tolist().index(value)


def _find_marks(torch: Any, tensor: Any) -> tuple[int, int]:
    before = np.frombuffer(ctypes.string_at(tensor._cdata, _IMPL_BYTES), np.uint8)
    torch._C._set_neg(tensor, True)
    set_bits = np.frombuffer(ctypes.string_at(tensor._cdata, _IMPL_BYTES), np.uint8) & ~before
    if np.unpackbits(set_bits).sum() != 1 or not tensor.is_neg():
        raise ValueError("negation is not one bit")
    bits = [
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)).raw_repr() for key in _MARKS
    ]
    return int(set_bits.argmax()), (sum(bits) * int(set_bits.max()) << 8) // bits[0] & 0xFFFF
