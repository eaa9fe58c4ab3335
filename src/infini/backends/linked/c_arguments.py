"""Turns an adapter's values into the arguments of a C function.

Left to itself, ctypes cuts an int down to its parameter's bits and takes any address for any
pointer. So each value is checked here, and ctypes is given objects that state their own types.
"""

import ctypes
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from infini.backends.linked.c_prototypes import TEXT, CType
from infini.core import dtypes

_REALS = {ctypes.c_float: dtypes.float32, ctypes.c_double: dtypes.float64}
_POINTERS = (
    type(ctypes.byref(ctypes.c_int())),
    ctypes.Array,
    ctypes._Pointer,
    ctypes._CFuncPtr,  # type: ignore[attr-defined]
)
_LARGEST_QUICK = 2**63 - 1


class Conversion(NamedTuple):
    """How to convert one argument. The launcher handles common values in C, using the other fields,
    and calls `convert` for the rest."""

    convert: Callable[[Any], Any]
    cell: Any
    """A ctypes object for the result, or `None` for an int that ctypes can pass as a C `int`."""
    low: int | None = None
    high: int | None = None
    dtypes: set[object] | None = None
    """The tensor dtypes that a pointer parameter has already accepted."""


def conversion(kind: CType, place: str) -> Conversion:
    """Returns the conversion to this C type. Its error messages begin with `place`."""
    if kind.stars:
        return _pointer(kind.pointee, place)
    if kind.number in _REALS:
        return _real(kind.number, place)
    return _integer(kind.number, place)


def _refuse(place: str, rule: str, value: object, kind: type[Exception] = TypeError) -> NoReturn:
    shown = f"a {type(value).__name__}" if getattr(value, "shape", ()) else f"{value!r:.80}"
    raise kind(f"{place} needs {rule}, got {shown}") from None


def _real(box: Any, place: str) -> Conversion:
    def convert(value: Any) -> Any:
        try:
            return box(value)
        except (TypeError, ValueError, OverflowError):
            _refuse(place, "a number that fits a double", value)

    return Conversion(convert, box())


def _integer(box: Any, place: str) -> Conversion:
    bits = 1 if box is ctypes.c_bool else 8 * ctypes.sizeof(box)
    low = -(2 ** (bits - 1)) if box(-1).value < 0 else 0
    high = low + 2**bits - 1

    def convert(value: Any) -> Any:
        try:
            whole = operator.index(bool(value) if type(value) is np.bool_ else value)
        except TypeError:
            _refuse(place, "an int", value)
        if not low <= whole <= high:
            shown = whole if whole.bit_length() < 256 else "a far larger one"
            _refuse(place, f"an int from {low} to {high}", shown, ValueError)
        return box(whole)

    return Conversion(convert, box() if bits > 32 else None, low, min(high, _LARGEST_QUICK))


def _pointer(pointee: CType, place: str) -> Conversion:
    item, accepted = pointee.ctypes_type, set[object]()
    as_address = _integer(ctypes.c_void_p, place).convert
    as_item = conversion(pointee, f"{place} in each item,").convert if item else None

    def of_tensor(tensor: Any) -> Any:
        name = str(tensor.dtype).removeprefix("torch.")
        if not _can_hold(pointee, dtypes.BY_NAME.get(name)):
            hint = "the provider's `declines` can pass such a call on"
            raise TypeError(f"{place} cannot point to {name}; {hint}")
        accepted.add(tensor.dtype)
        return as_address(tensor.ctypes.data if type(tensor) is np.ndarray else tensor.data_ptr())

    def convert(value: Any) -> Any:
        if isinstance(value, list | tuple) and as_item:
            items = list(map(as_item, value))
            if pointee.stars:
                # A cast keeps alive what it points to, and the array keeps the casts.
                items = [ctypes.cast(each, ctypes.c_void_p) for each in items]
            array = (item * len(items))(*items)
            array.items = items
            return array
        if value is None or isinstance(value, _POINTERS):
            return value
        if isinstance(value, np.ndarray):
            return of_tensor(np.asarray(value))
        if hasattr(value, "data_ptr"):
            return of_tensor(value)
        if isinstance(value, int | np.integer):
            return as_address(value)
        if isinstance(value, str | bytes) and pointee == TEXT.pointee:
            return ctypes.c_char_p(value.encode() if isinstance(value, str) else value)
        if isinstance(value, ctypes.c_void_p | ctypes.c_char_p) and not pointee.stars:
            if value.value is None and pointee.base not in ("void", "char"):
                hint = "declare it `out void**` to get a handle, or pass None for NULL"
                raise TypeError(f"{place} cannot tell what an empty c_void_p is for; {hint}")
            return value
        if not isinstance(value, ctypes._SimpleCData | ctypes.Structure | ctypes.Union):
            kinds = f"a tensor, an address, {'a list, ' * bool(item)}a ctypes object or None"
            _refuse(place, kinds, value)
        if item and type(value) is not item:
            _refuse(place, f"a {item.__name__}", value)
        return ctypes.byref(value)

    return Conversion(convert, ctypes.c_void_p(), 0, _LARGEST_QUICK, accepted)


def _can_hold(kind: CType, dtype: dtypes.DType | None) -> bool:
    """C has no type for the narrow floats, so libraries take those as integers of their size."""
    item = kind.ctypes_type
    if item is None or (kind.base.endswith("char") and not kind.stars):
        return True
    if item in _REALS or dtype is None:
        return dtype is not None and dtype is _REALS[item]
    return dtype.size == ctypes.sizeof(item) and (dtype.size < 4 or dtype in dtypes.INTEGERS)
