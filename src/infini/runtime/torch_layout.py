"""Finds the offsets of torch's fields that DLPack lacks: lazy negation, storages and versions.

Reading any of them through Python would cost more than the rest of a tiny call. So each field is
located by its value in sample tensors, with no assumption about torch's version. If that fails, the
launcher has no fast path for torch.

The mask that tests for negation also covers two neighbouring dispatch keys, those of functional and
zero tensors. Such tensors have no memory, yet DLPack reports a view's offset as its address.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MARKS = ("Negative", "Functionalize", "ZeroTensor")
_IMPL_BYTES = 176  # The size of the smallest `TensorImpl`. In torch 2.11 it is a word larger.
_MOST_IMPL_BYTES = 208  # torch enforces this limit with a static assertion.
_COUNTER_BYTES = 24  # A `VersionCounter` holds its reference counts and then the version.
_STORAGE_BYTES = 64  # Only this many bytes at the start of a `StorageImpl` are searched.


class Layout(NamedTuple):
    """Where torch keeps its fields, as offsets in bytes and a mask. Mirrored in torch.h."""

    impl: int = 0
    """The offset of the `TensorImpl` pointer in a tensor's Python object."""
    marks: int = 0
    mask: int = 0
    """The bits of the dispatch keys in `_MARKS`, within the byte at offset `marks` and the one
    before it. The mask is 0 if no layout was found."""
    storage: int = 0
    """The offset of the `StorageImpl` pointer in a `TensorImpl`. `data` and `size` are offsets in
    that `StorageImpl`."""
    data: int = 0
    size: int = 0
    wrapped: int = 0
    """The offset of the `StorageImpl` pointer in a storage's Python object."""
    counter: int = 0
    """The offset of the version counter's pointer in a `TensorImpl`. `version` is an offset in that
    counter."""
    version: int = 0


def find(torch: Any) -> Layout:
    try:
        with (
            torch.inference_mode(False),
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
        ):
            samples = [torch.from_numpy(np.ones(shape)) for shape in ((), (7, 13))]
            samples.append(torch.nn.Parameter(samples[1].clone()[2:], requires_grad=False))
            (layout,) = {_examine(torch, sample) for sample in samples}
    except (AttributeError, RuntimeError, ValueError):
        # The torch functions used here are private, and may change.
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
        _offset(storage._cdata, id(storage), torch._C.StorageBase.__basicsize__),
        *_find_version(torch, tensor),
    )


def _words(address: int, size: int) -> NDArray[np.uint64]:
    return np.frombuffer(ctypes.string_at(address, size), np.uint64)


def _offset(value: int, address: int, size: int) -> int:
    """Returns the offset in bytes of the first word with this value."""
    return 8 * int(_words(address, size).tolist().index(value))


def _find_version(torch: Any, tensor: Any) -> tuple[int, int]:
    """Returns the offset of the version counter's pointer, and of the version in the counter.

    The pointer is the word that `detach` shares and `data` does not. Both share the storage.
    """
    aliases = tensor, tensor.detach(), tensor.detach(), tensor.data, tensor.data
    words = np.array([_words(alias._cdata, _IMPL_BYTES) for alias in aliases])
    is_shared = (words[:3] == words[0]).all(0)
    are_distinct = (words[2:] != words[[3, 4, 2]]).all(0)
    (place,) = np.flatnonzero(
        is_shared & are_distinct & (words > 0xFFFF).all(0) & (words % 8 == 0).all(0)
    )
    before = _words(int(words[0, place]), _COUNTER_BYTES).view(np.uint32)
    torch._C._increment_version([tensor])
    after = _words(int(words[0, place]), _COUNTER_BYTES).view(np.uint32)
    (field,) = np.flatnonzero((after == before + 1) & (after == tensor._version))
    return 8 * int(place), 4 * int(field)


def _find_marks(torch: Any, tensor: Any) -> tuple[int, int]:
    # The dispatch keys are the last field, so a search that stops there stays within the object.
    keys, ends = torch._C._dispatch_keys(tensor).raw_repr(), range(8, _MOST_IMPL_BYTES + 1, 8)
    size = next((end for end in ends if int(_words(tensor._cdata, end)[-1]) == keys), 0)
    before = np.frombuffer(ctypes.string_at(tensor._cdata, size), np.uint8)
    torch._C._set_neg(tensor, True)
    set_bits = np.frombuffer(ctypes.string_at(tensor._cdata, size), np.uint8) & ~before
    if np.unpackbits(set_bits).sum() != 1 or not tensor.is_neg():
        raise ValueError("negation is not one bit")
    bits = [
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)).raw_repr() for key in _MARKS
    ]
    return int(set_bits.argmax()), (sum(bits) * int(set_bits.max()) << 8) // bits[0] & 0xFFFF


def address_of(torch: Any, symbol: str) -> int:
    """Returns the address of one of torch's C++ functions, or 0."""
    try:
        function = ctypes.CDLL(torch._C.__file__)[symbol]
    except (AttributeError, OSError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0
