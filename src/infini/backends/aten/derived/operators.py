"""Builds the contract of an operator that is derived from ATen, and plans its calls."""

from typing import Any

import torch

from infini.backends.aten.derived import exceptions, guards, provider_guards, rehearsal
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
from infini.core import dtypes, signatures
from infini.core.contract import EXACT, Arguments, Contract, Tolerance, call_by_name
from infini.dispatch import torch_bridge
from infini.dispatch.call import Call
from infini.runtime.plan import Work

_TOLERANCE = Tolerance(1e-5, 2e-3, 1e-2)
_INTEGERS = (dtypes.int32, dtypes.int64)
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
        EXACT if name in exceptions.EXACT else _TOLERANCE,
        tested_dtypes=_INTEGERS if name in exceptions.ON_INTEGERS else dtypes.FLOATS,
        returns_outputs=False,
        deprecated_signatures=deprecated,
        check_for_providers=check_for_providers,
    )


def _check(**arguments: Any) -> None:
    """Makes the first checks of a call. The rest are left to ATen and to `guards`."""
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
    form, arguments = _for_aten(call)
    call.rules = guards.check(call.name, arguments)
    # A call with rules on its contents has a kernel that depends on values, and so may fail after
    # it has begun to write. Such a kernel must not write directly to the caller's outputs.
    is_tame = call.name in exceptions.WRITES_DIRECTLY or is_tagged(call.name)
    execution = Execution(call, form, arguments, str(call.device), is_tame and not call.rules)
    return torch_bridge.work(call, execution)


def check_for_providers(call: Call) -> None:
    """Refuses the calls that ATen would refuse, and sets the call's rules on tensor contents."""
    name, (form, arguments) = call.name, _for_aten(call)
    rules = guards.check(name, arguments)
    if provider_guards.can_be_rehearsed(name, arguments):
        only_compares_sizes = name in exceptions.ONLY_COMPARE_SIZES or is_tagged(name)
        rehearsal.check(call, form, arguments, only_compares_sizes)
    else:
        rules += provider_guards.without_rehearsal.check(name, arguments)
    if any(tensor.size for tensor in call.written):
        rules += provider_guards.on_contents.check(name, arguments)
    call.rules = rules


def _for_aten(call: Call) -> tuple[Form, Arguments]:
    form = forms_of(call.name)[call.signature]
    if call.name in exceptions.FUNCTIONAL:
        form = as_functional(call.name, form)
    arguments = call.arguments
    if form.translate:
        arguments = {**arguments, **call_by_name(form.translate, arguments)}
    if call.name in exceptions.LOSSES and arguments["reduction"]:
        arguments = {**arguments, **_first_element_of_scratch(arguments)}
    return form, arguments


def _first_element_of_scratch(arguments: Arguments) -> Arguments:
    """Returns the arguments to replace so that a reduced loss has a 0-d output.

    An output that is shaped for the unreduced losses is replaced by a view of its first element.
    """
    name = "out" if "out" in arguments else "output"
    out, input, target = arguments[name], arguments["input"].shape, arguments["target"].shape
    is_scratch = out.size and out.shape in (input, target, checks.broadcast(input, target))
    return {name: out.view((), ())} if is_scratch else {}


def is_tagged(name: str) -> bool:
    """Whether torch tags the operator as pointwise or as a reduction."""
    return any(_DIRECT_TAGS.intersection(form.tags) for form in overloads_of(aten_name(name)))
