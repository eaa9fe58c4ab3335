"""Calls C functions through ctypes, which releases the GIL.

Left to itself, ctypes cuts an int down to its parameter's bits and takes any address for any
pointer. So each argument is checked here first.
"""

import ctypes
import functools
import operator
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from infini.backends.linked.c_prototypes import STATUS, TEXT, VOID, CType, Function, Interface
from infini.backends.linked.providers import Inactive
from infini.core import dtypes
from infini.core.errors import InvalidArgument
from infini.runtime import _launcher

Converter = Callable[[Any], Any]
Observer = Callable[[Any], Callable[..., Any]]
"""Is given a ctypes function, and returns what to call in its place."""

_REALS = {ctypes.c_float: dtypes.float32, ctypes.c_double: dtypes.float64}
_CTYPES_POINTERS = ctypes.Array, ctypes._Pointer, ctypes._CFuncPtr  # type: ignore[attr-defined]
_REFERENCE = type(ctypes.byref(ctypes.c_int()))


def bind(file: Path, interface: Interface, owner: str, observer: Observer | None = None) -> Any:
    """Returns the function, or a namespace of them. Their errors name the operator `owner`."""
    library = ctypes.CDLL(str(file))

    def bound(function: Function, explain: Callable[[int], str]) -> Callable[..., Any]:
        try:
            raw = library[function.name]
        except AttributeError as error:
            raise Inactive(str(error)) from None
        raw.argtypes = [parameter.type.ctypes_type for parameter in function.parameters]
        raw.restype = ctypes.c_char_p if function.returns == TEXT else function.returns.ctypes_type
        return _checked(observer(raw) if observer else raw, function, owner, explain)

    def explain(status: int) -> str:
        if interface.error_text is None:
            return ""
        text = bound(interface.error_text, explain)
        kinds = [parameter.type.number for parameter in interface.error_text.parameters]
        words = text(*[kind(status).value for kind in kinds])
        return f": {words.strip()}" if words else ""

    functions = {function.name: bound(function, explain) for function in interface.functions}
    return SimpleNamespace(**functions) if interface.is_list else functions.popitem()[1]


def _checked(
    raw: Callable[..., Any], function: Function, owner: str, explain: Callable[[int], str]
) -> Callable[..., Any]:
    name, parameters, returns = function
    inputs = [parameter.type for parameter in parameters if not parameter.is_out]
    outputs = [(n, each.type.pointee) for n, each in enumerate(parameters) if each.is_out]
    converters, count = list(map(_converter, inputs)), len(inputs)
    is_status, has_value = returns == STATUS, returns not in (STATUS, VOID)

    def call(*values: Any) -> Any:
        if len(values) != count:
            kinds = ", ".join(map(str, inputs))
            raise TypeError(f"{owner}: {name} needs {count} arguments ({kinds}), got {len(values)}")
        converted: list[Any] = []
        try:
            for convert, value in zip(converters, values):  # noqa: B905
                converted.append(convert(value))
        except InvalidArgument as refusal:
            place = f"argument {len(converted) + 1} of {name}, {inputs[len(converted)]},"
            raise refusal.kind(f"{owner}: {place} {refusal}") from None
        if outputs:
            cells = [kind.ctypes_type() for _, kind in outputs]
            for (index, _), cell in zip(outputs, cells, strict=True):
                converted.insert(index, ctypes.byref(cell))
        result = raw(*converted)
        if is_status and result:
            raise RuntimeError(f"{owner}: {name} failed with status {result}{explain(result)}")
        if not outputs:
            return _from_c(result, returns) if has_value else None
        results = [_from_c(result, returns)] if has_value else []
        results += [_from_c(c.value, kind) for c, (_, kind) in zip(cells, outputs, strict=True)]
        return tuple(results) if len(results) > 1 else results[0]

    call.__name__ = call.__qualname__ = name
    return call


def _from_c(value: Any, kind: CType) -> Any:
    if kind == TEXT:
        text = ctypes.string_at(value) if isinstance(value, int) else value
        return None if text is None else text.decode(errors="replace")
    return value or 0 if kind.stars else value


def _refuse(rule: str, value: object, kind: type[Exception] = TypeError) -> NoReturn:
    shown = type(value).__name__ if hasattr(value, "shape") else f"{value!r:.80}"
    raise InvalidArgument(kind, f"needs {rule}, got {shown}")


@functools.cache
def _converter(kind: CType) -> Converter:
    if kind.stars:
        return _pointer(kind.pointee)
    if kind.number in _REALS:
        return _real
    if kind.number is ctypes.c_bool:
        return _integer(0, 1)
    bits = 8 * ctypes.sizeof(kind.number)
    low = -(2 ** (bits - 1)) if kind.number(-1).value < 0 else 0
    return _integer(low, low + 2**bits - 1)


def _real(value: Any) -> float:
    if type(value) is float:
        return value
    try:
        return ctypes.c_double(value).value
    except (TypeError, OverflowError):
        _refuse("a number that fits a double", value)


def _integer(low: int, high: int) -> Converter:
    def convert(value: Any) -> int:
        if type(value) is not int:
            try:
                value = operator.index(bool(value) if type(value) is np.bool_ else value)
            except TypeError:
                _refuse("an int", value)
        if not low <= value <= high:
            _refuse(f"an int from {low} to {high}", value, ValueError)
        return value  # type: ignore[no-any-return]

    return convert


def _pointer(pointee: CType) -> Converter:
    item, address_of, ndarray = pointee.ctypes_type, _launcher.address_of, np.ndarray
    as_address = _integer(0, 2**64 - 1)
    accepted: set[object] = set()

    def accept(dtype: object) -> None:
        name = str(dtype).removeprefix("torch.")
        if not _can_hold(pointee, dtypes.BY_NAME.get(name)):
            hint = "the provider's `declines` can pass such a call on"
            raise InvalidArgument(TypeError, f"cannot point to {name}; {hint}")
        accepted.add(dtype)

    def convert(value: Any) -> Any:
        if type(value) is int:
            return as_address(value)
        is_array = isinstance(value, ndarray)
        if is_array or hasattr(value, "data_ptr"):
            if value.dtype not in accepted:
                accept(value.dtype)
            return address_of(value) if is_array else value.data_ptr()
        if value is None or isinstance(value, (_REFERENCE, *_CTYPES_POINTERS)):
            return value
        if isinstance(value, list | tuple) and item:
            return _array(pointee, value)
        if isinstance(value, str | bytes) and pointee == TEXT.pointee:
            return value.encode() if isinstance(value, str) else value
        if isinstance(value, ctypes.c_void_p | ctypes.c_char_p) and not pointee.stars:
            return value
        if isinstance(value, ctypes._SimpleCData | ctypes.Structure | ctypes.Union):
            if item and type(value) is not item:
                _refuse(f"a {item.__name__}", value)
            return ctypes.byref(value)
        if isinstance(value, np.integer):
            return as_address(value)
        _refuse(f"a tensor, an address, {'a list, ' * bool(item)}a ctypes object or None", value)

    return convert


def _array(kind: CType, values: list[Any] | tuple[Any, ...]) -> Any:
    items = list(map(_converter(kind), values))
    if kind.stars and not all(item is None or type(item) is int for item in items):
        _refuse("a list of tensors or addresses", values)
    return (kind.ctypes_type * len(items))(*items)


def _can_hold(kind: CType, dtype: dtypes.DType | None) -> bool:
    """C has no type for the narrow floats, so libraries take those as integers of their size."""
    item = kind.ctypes_type
    if item is None or ctypes.sizeof(item) == 1:
        return True
    if item in _REALS or dtype is None:
        return dtype is not None and dtype is _REALS[item]
    return dtype.size == ctypes.sizeof(item) and dtype in (*dtypes.INTEGERS, *dtypes.HALVES)
