"""Checks a kernel's arguments against its annotations when the kernel is traced."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

from typing_extensions import dataclass_transform

from infini.jit.memory import Array
from infini.jit.trace import TraceError
from infini.jit.values import Value

_T = TypeVar("_T")
Const = Annotated[_T, "compiled in"]
"""Marks a parameter or a field as a compile-time constant. Each value compiles a new kernel."""

_hints_of = functools.cache(functools.partial(get_type_hints, include_extras=True))


@dataclass_transform(eq_default=False)
class Struct:
    """The base class of records that a planner fills and a kernel reads. Each subclass becomes a
    dataclass, which unlike a named tuple can be generic and have methods that are typed for only
    the planner or only the kernel."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(eq=False, repr=False)(cls)


def check_arguments(
    function: Callable[..., None], arguments: Sequence[object], constants: Mapping[str, object]
) -> None:
    """Raises `TraceError` if an argument does not match its annotation. A parameter without an
    annotation accepts any run-time argument."""
    hints = _hints_of(function)
    for name, value in inspect.signature(function).bind(*arguments, **constants).arguments.items():
        hint, label = hints.get(name, Any), f"`{name}` of {function.__name__}"
        is_compiled_in = name in constants or isinstance(value, bool) or callable(value)
        if is_compiled_in and get_origin(hint) is not Annotated:
            raise TraceError(f"{label} needs `Const` to compile in {_describe(value)}")
        if not _fits(value, hint, {}):
            raise TraceError(f"{label} needs {hint}, got {_describe(value)}")


def _fits(value: object, hint: Any, variables: Mapping[object, object]) -> bool:
    """Whether `value` matches `hint`, like `isinstance`, except that a bool is not a number.
    `variables` maps the type variables of the enclosing record to their types."""
    if isinstance(hint, TypeVar):
        return _fits(value, variables.get(hint, Any), {})
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind is Any:
        return True
    if kind is Annotated:
        return _fits(value, parts[0], variables)
    if kind in (Union, types.UnionType):
        return any(_fits(value, part, variables) for part in parts)
    if kind in (int, float):
        return type(value) in (int, kind)
    if not isinstance(value, kind):
        return False
    if (members := _members(value)) is None:
        return True
    if issubclass(kind, Struct) or hasattr(kind, "_fields"):
        given = [variables.get(part, part) for part in parts]
        variables = dict(zip(getattr(kind, "__parameters__", ()), given, strict=False))
        parts = tuple(_hints_of(kind).values())
    elif kind is not tuple or not parts or parts[-1] is Ellipsis:
        parts = (parts[:1] or (Any,)) * len(members)
    return len(parts) == len(members) and all(
        _fits(member, part, variables) for member, part in zip(members, parts, strict=True)
    )


def _members(value: object) -> tuple[object, ...] | None:
    if isinstance(value, Struct):
        return tuple(vars(value).values())
    return value if isinstance(value, tuple) else None


def _describe(value: object) -> str:
    if isinstance(value, Value):
        return f"a run-time {value.dtype}"
    if isinstance(value, Array):
        return f"an array of {value.dtype}"
    if (members := _members(value)) is not None:
        return f"({', '.join(map(_describe, members))})"
    return repr(value)
