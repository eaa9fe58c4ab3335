"""Signatures written as text, and matching a call's arguments to one of them.

A parameter is `name`, `name: type` or `name: type = default`. Without a type it is a tensor.
The tensor types `out` (written; the default for a parameter of that name) and `inout` (read and
written) say what an operator changes. A `?` after the name or type admits `None` and makes it
the default. A `~` before `int` marks a number that may change without a new plan, as every
`float` may. The type `packed` is a `PackedWeight`, which the launcher reads as any other tuple.
An int for an `int | [int]` stands for a list of that int, as long as the parameter's default.

A call takes a default other than `None` only if no overload fits without one. So giving a parameter
a default never changes the overload of a call that worked before.
"""

import ast
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from keyword import iskeyword
from typing import Any, NamedTuple

from infini.core.dtypes import DType
from infini.core.errors import InvalidArgument, suggestion
from infini.core.tensor import Integer, Number, Options, Tensor, Unreadable

REQUIRED: Any = object()
TENSOR_TYPES = ("tensor", "out", "inout")


class Parameter(NamedTuple):
    name: str
    type: str
    is_optional: bool = False
    default: Any = REQUIRED

    def spelled_out(self) -> "Parameter":
        """Returns the parameter without its default, unless it admits `None`."""
        return self if self.is_optional else self._replace(default=REQUIRED)


Signature = tuple[Parameter, ...]

KEYWORD_ONLY = (
    Parameter("stream", "~int", True, None),
    Parameter("implementation_index", "int", True, None),
)


def parse(text: str) -> Signature:
    parts = re.split(r",(?![^(]*\))", text)  # A default may be a tuple.
    return tuple(map(_parse_parameter, parts))


def _parse_parameter(text: str) -> Parameter:
    declaration, _, default = (part.strip() for part in text.partition("="))
    is_optional = declaration.endswith("?")
    name, _, kind = (part.strip() for part in declaration.removesuffix("?").partition(":"))
    kind = kind or ("out" if name == "out" else "tensor")
    if kind not in _TYPES:
        raise ValueError(f"unknown type in {text!r}")
    fallback = None if is_optional else REQUIRED
    return Parameter(name, kind, is_optional, ast.literal_eval(default) if default else fallback)


def python_name(parameter: str) -> str:
    """Appends `_` to a name that is a Python keyword, such as ATen's parameter `from`."""
    return parameter + "_" * iskeyword(parameter)


def show(signature: Signature) -> str:
    """Formats the signature as the docs and error messages show it."""
    parts = []
    for name, kind, is_optional, default in signature:
        text = name if kind in TENSOR_TYPES else f"{name}: {kind.lstrip('~')}"
        suffix = "?" if is_optional else "" if default is REQUIRED else f" = {default!r}"
        parts.append(text + suffix)
    return ", ".join(parts)


def _is_tensor(value: object) -> bool:
    return type(value) is Tensor or (type(value) is Unreadable and value.is_tensor)


def _list_of(accepts: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: type(value) is tuple and all(map(accepts, value))


def _is_packed(value: Any) -> bool:
    if type(value) is not tuple or tuple(map(type, value[2:])) != (str, int, int):
        return False
    return _is_tensor(value[0]) and (value[1] is None or _is_tensor(value[1]))


class _Type(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]
    also_converts: tuple[type, ...] = ()


_INTS = _list_of(lambda item: type(item) in (int, bool))
_TYPES = {
    **dict.fromkeys(TENSOR_TYPES, _Type("a tensor", _is_tensor)),
    **dict.fromkeys(("int", "~int"), _Type("an int", lambda v: type(v) is Integer, (bool,))),
    "float": _Type("a float", lambda value: isinstance(value, Number), (bool,)),
    "bool": _Type("a bool", lambda value: type(value) is bool, (Integer,)),
    "str": _Type("a str", lambda value: isinstance(value, str)),
    "dtype": _Type("a dtype", lambda value: type(value) is DType),
    "packed": _Type("a packed weight, from `infini.quantize`", _is_packed),
    "dict": _Type("a dict", lambda value: type(value) is Options),
    "[int]": _Type("a list of ints", _INTS),
    "int | [int]": _Type("an int or a list of ints", lambda v: type(v) is Integer or _INTS(v)),
    "[[int]]": _Type("a list of lists of ints", _list_of(_INTS)),
    "[float]": _Type("a list of floats", _list_of(lambda item: type(item) in (int, float))),
    "[T]": _Type("a list of tensors", _list_of(_is_tensor)),
    "[T?]": _Type("a list of tensors or None", _list_of(lambda v: v is None or _is_tensor(v))),
}


class Match(NamedTuple):
    signature: Signature
    places: tuple[tuple[Parameter, int | None], ...]
    """Pairs each parameter, keyword-only ones included, with its argument's index, or with `None`
    if no argument was given."""


class _Mismatch(Exception):
    def __init__(self, message: str, closeness: int, hint: Callable[[], str] = str) -> None:
        super().__init__(message)
        self.closeness = closeness
        # The hint is computed lazily: it is slow, and unused if another overload fits.
        self.hint = hint


def in_matching_order(signatures: Sequence[Signature]) -> list[Signature]:
    """Returns the signatures in the order in which to try them.

    Those with fewer tensors come first, so that a number selects a scalar overload. Among those
    with equally many, longer ones come first.
    """
    return sorted(signatures, key=lambda s: (sum(p.type in TENSOR_TYPES for p in s), -len(s)))


def match(
    signatures: Sequence[Signature],
    values: Sequence[object],
    keywords: Sequence[str],
    may_omit_outputs: bool,
    keyword_only: Signature = KEYWORD_ONLY,
) -> Match:
    """Returns the first signature that fits. The last `len(keywords)` values are passed by name."""
    mismatches: list[_Mismatch] = []
    both = (False, True)
    for leniency in itertools.product(both, both if may_omit_outputs else (False,), both):
        mismatches.clear()
        for signature in signatures:
            try:
                return _match_one(signature, keyword_only, values, keywords, *leniency)
            except _Mismatch as mismatch:
                # The traceback would form a reference cycle with this frame, and so keep the
                # caller's tensors alive.
                mismatches.append(mismatch.with_traceback(None))
    closest = max(mismatches, key=lambda mismatch: mismatch.closeness)
    accepted = "".join(f"\n  ({show(signature)})" for signature in signatures)
    raise InvalidArgument(TypeError, f"{closest}{closest.hint() or '.'} It accepts:{accepted}")


def _match_one(
    signature: Signature,
    keyword_only: Signature,
    values: Sequence[object],
    keywords: Sequence[str],
    use_defaults: bool,
    omit_outputs: bool,
    convert: bool,
) -> Match:
    positional = len(values) - len(keywords)
    if positional > len(signature):
        raise _Mismatch(f"got {positional} positional arguments, too many", len(signature) - 1000)
    given = {parameter.name: index for index, parameter in enumerate(signature[:positional])}
    parameters = signature + keyword_only
    names = [parameter.name for parameter in parameters]
    for index, keyword in enumerate(keywords, positional):
        if keyword not in names:
            hint = functools.partial(suggestion, keyword, names)
            raise _Mismatch(f"has no parameter `{keyword}`", index - 500, hint)
        if keyword in given:
            raise _Mismatch(f"got `{keyword}` twice", index - 500)
        given[keyword] = index

    places, problems = [], []
    for parameter in parameters:
        place = given.get(parameter.name)
        if omit_outputs and parameter.type == "out" and (place is None or values[place] is None):
            place = None
        elif place is None:
            if parameter.default is REQUIRED or not (use_defaults or parameter.is_optional):
                problems.append(f"`{parameter.name}` is missing")
        elif not _fits(parameter, values[place], convert):
            wanted = _TYPES[parameter.type].description
            problems.append(f"`{parameter.name}` needs {wanted}, got {_show_value(values[place])}")
        places.append((parameter, place))
    if problems:
        raise _Mismatch(problems[0], -len(problems))
    return Match(signature, tuple(places))


def _fits(parameter: Parameter, value: object, convert: bool) -> bool:
    if value is None:
        return parameter.is_optional
    kind = _TYPES[parameter.type]
    return kind.accepts(value) or (convert and type(value) in kind.also_converts)


def _show_value(value: object) -> str:
    if isinstance(value, Unreadable):
        return "a tensor" if value.is_tensor else f"an object of type {value.reason}"
    if isinstance(value, Options):
        return "an object of type dict"
    return f"a tensor, {value}" if isinstance(value, Tensor) else repr(value)[:80]
