"""Derives an operator's overloads from ATen's schemas."""

import functools
import re
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any, NamedTuple

import torch

from infini.backends.aten.derived import exceptions
from infini.backends.aten.derived.translations import TRANSLATIONS
from infini.core import signatures
from infini.core.contract import Arguments
from infini.core.signatures import TENSOR_TYPES, Parameter, Signature

_TYPES = {
    "Tensor": "tensor",
    "List[Tensor]": "[T]",
    "List[Optional[Tensor]]": "[T?]",
    "number": "float",
    "float": "float",
    "int": "int",
    "SymInt": "int",
    "bool": "bool",
    "str": "str",
    "ScalarType": "dtype",
    "List[int]": "[int]",
    "List[SymInt]": "[int]",
    "List[float]": "[float]",
}
_HIDDEN = {f"Optional[{name}]" for name in ("Generator", "MemoryFormat", "Layout", "Device")}
_OUT = Parameter("out", "out")


class Style(Enum):
    """How the ATen overload delivers its results."""

    OUT = "into its `out` arguments"
    FUNCTIONAL = "as new tensors"
    IN_PLACE = "into `input`"
    ON_A_COPY = "into `input`, for which it is given a copy"


class Form(NamedTuple):
    """One overload of an operator, and the ATen overload that serves it."""

    signature: Signature
    overload: Any
    style: Style
    translate: Callable[..., Arguments] | None = None
    """Computes the ATen arguments that differ from the caller's arguments of the same names."""
    is_deprecated: bool = False


def aten_name(name: str) -> str:
    return re.sub("^internal_", "_", name)


def public_name(argument: Any) -> str:
    return "input" if argument.name == "self" else str(argument.name)


def visible_arguments(overload: Any) -> list[Any]:
    return [a for a in overload._schema.arguments if str(a.real_type) not in _HIDDEN]


@functools.cache
def forms_of(name: str) -> dict[Signature, Form]:
    """Returns the operator's overloads, or none if the installed torch lacks the operator."""
    distinct: dict[object, Form] = {}
    for form in (*_in_place_forms(name, Style.ON_A_COPY), *_out_forms(name)):
        distinct.setdefault(tuple((p.type, p.is_optional) for p in form.signature), form)
    by_overload = {form.overload.__name__: form for form in distinct.values()}

    forms = []
    for translation in TRANSLATIONS.get(name, ()):
        if base := by_overload.get(translation.overload):
            signature = signatures.parse(translation.signature)
            forms.append(Form(signature, base.overload, base.style, translation.function))
            by_overload[translation.overload] = base._replace(is_deprecated=translation.supersedes)
    forms += by_overload.values()
    if forms:
        forms += _in_place_forms(name, Style.IN_PLACE)
    return {form.signature: form for form in forms}


def overloads_of(aten_name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, aten_name, None)
    return [getattr(packet, overload) for overload in packet.overloads()] if packet else []


def _out_forms(name: str) -> Iterator[Form]:
    for overload in overloads_of(aten_name(name)):
        has_outputs = any(argument.is_out for argument in overload._schema.arguments)
        is_wanted = has_outputs and overload.__name__ not in exceptions.ABSENT
        if is_wanted and (parameters := _parameters(name, overload)):
            yield Form(_reordered(name, parameters), overload, Style.OUT)


def _in_place_forms(name: str, style: Style) -> Iterator[Form]:
    listed = exceptions.IN_PLACE if style is Style.IN_PLACE else exceptions.ON_A_COPY
    for overload in overloads_of(f"{aten_name(name)}_"):
        if overload.__name__ in listed and (parameters := _parameters(name, overload)):
            if style is Style.ON_A_COPY:
                parameters = [Parameter("input", "tensor"), *parameters[1:], _OUT]
            signature = _reordered(name, parameters)
            yield Form(signature, overload, style, is_deprecated=style is Style.IN_PLACE)


def as_functional(name: str, form: Form) -> Form:
    """Returns the form with its `out` overload replaced by the one that returns the results, if
    ATen has such an overload."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if not a.is_out]

    for overload in overloads_of(aten_name(name)):
        is_functional = not any(argument.is_out for argument in overload._schema.arguments)
        if is_functional and inputs(overload) == inputs(form.overload):
            return form._replace(overload=overload, style=Style.FUNCTIONAL)
    return form


def _parameters(name: str, overload: Any) -> list[Parameter]:
    """Returns the overload's parameters, or none if callers could not express them."""
    parameters = []
    for argument in visible_arguments(overload):
        optional = re.fullmatch(r"Optional\[(.*)\]", str(argument.real_type))
        kind = _TYPES.get(optional[1] if optional else str(argument.real_type))
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        if kind is None or (is_written and kind != "tensor"):
            return []
        if argument.name in exceptions.ALSO_UPDATED.get(name, ()):
            kind = "inout"
        elif is_written:
            kind = "out" if argument.is_out else "inout"
        default = None if optional else signatures.REQUIRED
        parameters.append(Parameter(public_name(argument), kind, bool(optional), default))
    return parameters if parameters[0].type in ("tensor", "inout", "[T]") else []


def _reordered(name: str, parameters: list[Parameter]) -> Signature:
    forward = [*exceptions.MOVED_FORWARD.get(name, ()), *exceptions.STAYS_IN_FRONT.get(name, ())]
    last = exceptions.MOVED_LAST.get(name, ())
    leading = next(
        (place for place, p in enumerate(parameters) if p.type not in (*TENSOR_TYPES, "[T]")), 0
    )

    def group(parameter: Parameter) -> int:
        if parameter.name in last:
            return 2
        return 0 if parameter in parameters[:leading] or parameter.name in forward else 1

    return tuple(sorted(parameters, key=group))
