"""Finds where torch marks a tensor as lazily negated, which DLPack cannot express.

Asking `is_neg` of three tensors is a third of a tiny call. So the bit is located by watching it
change, with no assumption about torch's version. If that fails, the launcher asks after all.

The same test catches two marks beside it. Those tensors have no memory, yet DLPack gives a view of
one its offset for an address.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np

_MARKS = ("Negative", "Functionalize", "ZeroTensor")
_IMPL_BYTES = 176  # Of a `TensorImpl`, whose size torch pins with static assertions.


class Flag(NamedTuple):
    pointer_offset: int = 0
    """In a tensor's Python object, of the pointer to its `TensorImpl`."""
    byte_offset: int = 0
    mask: int = 0
    """Over the byte before that one, and that one. 0 if it was not found."""


def find_flag(torch: Any) -> Flag:
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            samples = [torch.from_numpy(np.ones(shape)) for shape in ((), (2, 3))]
            samples.append(torch.nn.Parameter(samples[0].clone(), requires_grad=False))
            flags = {_watch(torch, sample) for sample in samples}
    except (AttributeError, RuntimeError):  # These functions are private.
        return Flag()
    return flags.pop() if len(flags) == 1 else Flag()


def _watch(torch: Any, tensor: Any) -> Flag:
    words = np.frombuffer(ctypes.string_at(id(tensor), torch._C.TensorBase.__basicsize__), np.uintp)
    (pointers,) = np.nonzero(words == tensor._cdata)
    before = np.frombuffer(ctypes.string_at(tensor._cdata, _IMPL_BYTES), np.uint8)
    torch._C._set_neg(tensor, True)
    set_bits = np.frombuffer(ctypes.string_at(tensor._cdata, _IMPL_BYTES), np.uint8) & ~before
    if len(pointers) != 1 or np.unpackbits(set_bits).sum() != 1 or not tensor.is_neg():
        return Flag()
    bits = [
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)).raw_repr() for key in _MARKS
    ]
    mask = (sum(bits) * int(set_bits.max()) << 8) // bits[0] & 0xFFFF
    return Flag(int(pointers[0]) * words.itemsize, int(set_bits.argmax()), mask)
