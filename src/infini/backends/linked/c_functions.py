"""Calls C functions through ctypes, which releases the GIL."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from infini.backends.linked.c_arguments import conversion
from infini.backends.linked.c_prototypes import STATUS, TEXT, VOID, CType, Function, Interface
from infini.backends.linked.providers import Inactive
from infini.runtime import _launcher

Observer = Callable[[Any], Callable[..., Any]]
"""A function that takes a ctypes function, and returns what to call in its place."""


class _Functions:
    """What an adapter gets for a list of symbols. Each function is an attribute."""

    def __init__(self, owner: str, functions: dict[str, Callable[..., Any]]) -> None:
        vars(self).update(functions)
        self.__known = f"{owner}: the provider's `symbol` lists {', '.join(functions)}"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{vars(self).get('_Functions__known')}, and not {name}")

    def __call__(self, *arguments: object) -> NoReturn:
        raise TypeError(f"{self.__known}, so call each by its name")


def bind(file: Path, interface: Interface, owner: str, observer: Observer | None = None) -> Any:
    """Returns the function, or a namespace of them. Their errors name the operator `owner`."""
    library = ctypes.CDLL(str(file))

    def bound(function: Function) -> Callable[..., Any]:
        try:
            raw = library[function.name]
        except AttributeError as error:
            raise Inactive(str(error)) from None
        raw.restype = function.returns.ctypes_type
        return _checked(observer(raw) if observer else raw, function, owner, explain)

    def explain(status: int) -> str:
        if interface.error_text is None:
            return ""
        statuses = [each.type.number(status).value for each in interface.error_text.parameters]
        words = bound(interface.error_text)(*statuses)
        return f": {words.strip()}" if words else ""

    functions = {function.name: bound(function) for function in interface.functions}
    return _Functions(owner, functions) if interface.is_list else functions.popitem()[1]


def _checked(
    raw: Callable[..., Any], function: Function, owner: str, explain: Callable[[int], str]
) -> Callable[..., Any]:
    name, parameters, returns = function
    inputs = [parameter.type for parameter in parameters if not parameter.is_out]
    outputs = [(n, each.type.pointee) for n, each in enumerate(parameters) if each.is_out]
    conversions = tuple(
        conversion(kind, f"{owner}: argument {number} of {name}, {kind},")
        for number, kind in enumerate(inputs, 1)
    )
    is_status, has_value = returns == STATUS, returns not in (STATUS, VOID)
    c_arguments = _launcher.c_arguments

    def call(*values: Any) -> Any:
        arguments = c_arguments(values, conversions)
        if arguments is None:
            wanted = f"{len(inputs)} arguments ({', '.join(map(str, inputs))})"
            raise TypeError(f"{owner}: {name} needs {wanted}, got {len(values)}")
        if outputs:
            cells = [kind.ctypes_type() for _, kind in outputs]
            for (index, _), cell in zip(outputs, cells, strict=True):
                arguments = (*arguments[:index], ctypes.byref(cell), *arguments[index:])
        result = raw(*arguments)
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
        return value and ctypes.string_at(value).decode(errors="replace")
    return (value or 0) if kind.stars else value
