"""`torch_ops_metadata.json`: the overloads that map directly onto an ATen schema."""

import json
import re
from collections.abc import Iterator
from typing import Any

import torch

from infini.backends import REGISTRY
from infini.backends.aten import derived
from infini.backends.aten.derived.forms import Form, forms_of, public_name
from infini.backends.aten.derived.translations import TRANSLATIONS
from infini.core import signatures
from infini.core.signatures import TENSOR_TYPES, Signature

_ALSO_HAND_WRITTEN = {
    *("add", "cat", "fill", "gelu", "linear", "matmul"),
    *("mul", "relu", "sigmoid", "silu", "softmax"),
}


def text() -> str:
    names = sorted(derived.names() | _ALSO_HAND_WRITTEN)
    entries = [_entry(name, form) for name in names for form in _direct_forms(name)]
    lines = ",\n".join(json.dumps(entry, separators=(",", ":")) for entry in entries)
    return f'{{"ops":[\n{lines}\n]}}\n'


def _direct_forms(name: str) -> Iterator[Form]:
    def outline(signature: Signature) -> list[tuple[str, bool]]:
        return [(parameter.name, parameter.type in TENSOR_TYPES) for parameter in signature]

    contract = REGISTRY.contract(name)
    exposed = [outline(signature) for signature in contract.signatures] if contract else []
    newer = [signatures.parse(t.signature) for t in TRANSLATIONS.get(name, ()) if t.supersedes]
    for signature, form in forms_of(name).items():
        if name == "set" and signature[1].name == "source":
            # It has the parameters of `set_`, though another overload serves it.
            suffix = "_storage_offset" if form.translate else ""
            form = form._replace(overload=getattr(torch.ops.aten.set_, f"source_Tensor{suffix}"))
        if outline(signature) in exposed and signature not in newer:
            yield form


def _entry(name: str, form: Form) -> dict[str, Any]:
    schema = form.overload._schema
    declarations = str(schema).partition("(")[2]
    places = {public_name(argument): place for place, argument in enumerate(schema.arguments)}
    parameters = []
    for parameter in form.signature:
        place = places.get(parameter.name)
        spelling, is_out = "Tensor(a!)", True
        if place is not None:
            argument = schema.arguments[place]
            spelling = re.findall(rf"(\S+) {argument.name}[=,)]", declarations)[0]
            is_out = argument.is_out
        parameters.append(
            {
                "name": parameter.name,
                "type": spelling,
                "is_tensor": parameter.type in TENSOR_TYPES and not parameter.is_optional,
                "is_out": is_out,
                "schema_index": place,
            }
        )
    aten_name = schema.name.removeprefix("aten::")
    return {"name": name, "overload_name": name, "aten_name": aten_name, "params": parameters}
