"""The contract of a derived operator, and the planning of its calls."""

from typing import Any

import torch

from infini.backends.aten.derived import exceptions, guards
from infini.backends.aten.derived.execution import Execution
from infini.backends.aten.derived.forms import (
    Form,
    Style,
    as_functional,
    aten_name,
    forms_of,
    overloads_of,
)
from infini.contracts import checks
from infini.core import signatures
from infini.core.contract import Arguments, Contract, Tolerance, call_by_name
from infini.dispatch import torch_bridge
from infini.dispatch.call import Call
from infini.runtime.plan import Work

_TOLERANCE = Tolerance(1e-5, 1e-2, 1e-2)
_DIRECT_TAGS = {getattr(torch.Tag, tag, None) for tag in ("pointwise", "reduction")}


def derive(name: str) -> Contract | None:
    forms = forms_of(name)
    if not forms:
        return None
    doc = _documentation(name, list(forms.values()))
    deprecated = [signature for signature, form in forms.items() if form.is_deprecated]
    return Contract(
        name,
        list(forms),
        _check,
        doc,
        _TOLERANCE,
        returns_outputs=False,
        deprecated_signatures=deprecated,
    )


def _check(**arguments: Any) -> None:
    """The rest is for ATen to judge, and for `guards`."""
    if arguments.get("training") is False:
        statistics = (arguments.get(name) for name in ("running_mean", "running_var", "noise"))
        checks.left_unchanged(*filter(None, statistics))


def _documentation(name: str, forms: list[Form]) -> str:
    lines = [
        f"PyTorch's `torch.ops.aten.{aten_name(name)}`. Every output must be passed, with the "
        "shape and dtype of its result."
    ]
    for form in forms:
        shown = f"`({signatures.show(form.signature)})`"
        if form.style is Style.IN_PLACE:
            lines.append(f"{shown} changes `input`, and is deprecated.")
        elif form.is_deprecated:
            lines.append(f"{shown} is deprecated.")
    updated = [p.name for f in forms for p in f.signature[1:] if p.type == "inout"]
    if updated:
        lines.append(f"It updates `{'` and `'.join(dict.fromkeys(updated))}`.")
    return "\n".join(lines)


def plan(call: Call) -> Work:
    form = forms_of(call.name)[call.signature]
    if call.name in exceptions.FUNCTIONAL:
        form = as_functional(call.name, form)
    arguments = call.arguments
    if form.translate:
        arguments = {**arguments, **call_by_name(form.translate, arguments)}
    if call.name in exceptions.LOSSES and arguments["reduction"]:
        arguments = {**arguments, **_first_element_of_scratch(arguments)}
    call.rules += guards.check(call.name, arguments)
    # A rule marks a kernel that looks at values, and so may fail when it has begun to write.
    may_write_directly = not call.rules and _writes_directly(call.name)
    return torch_bridge.work(call, Execution(call, form, arguments, may_write_directly))


def _first_element_of_scratch(arguments: Arguments) -> Arguments:
    """The output of a reduced loss as a 0-d view, if it is shaped for the unreduced losses."""
    name = "out" if "out" in arguments else "output"
    out, input, target = arguments[name], arguments["input"].shape, arguments["target"].shape
    is_scratch = out.size and out.shape in (input, target, checks.broadcast(input, target))
    return {name: out.view((), ())} if is_scratch else {}


def _writes_directly(name: str) -> bool:
    return name in exceptions.WRITES_DIRECTLY or any(
        _DIRECT_TAGS.intersection(overload.tags) for overload in overloads_of(aten_name(name))
    )
