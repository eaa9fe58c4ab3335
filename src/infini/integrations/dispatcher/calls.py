"""Sends a call of `infini.ops` through torch's dispatcher. The launcher decides which calls do."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from infini.core.integers import as_int64
from infini.dispatch import surface
from infini.dispatch.call import Call
from infini.integrations.dispatcher import gradients, library
from infini.integrations.dispatcher.binding import Binding
from infini.integrations.dispatcher.schemas import Outputs, Overload
from infini.runtime import _launcher, readers


def call(
    function: _launcher.Operator, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    contract = surface.contract_of(function)
    assert contract is not None
    with _jit_trace_paused():
        binding = Binding(contract, arguments, keywords)
    call = binding.call
    if binding.foreign:
        tensors = [binding.tensor(tensor) for tensor in call.tensors]
        is_differentiated = call.pending and gradients.are_needed(tensors)
        if not (is_differentiated or _is_recorded() or any(map(readers.is_stand_in, tensors))):
            return function._run_directly(*arguments, **keywords)
        for tensor in binding.foreign:
            if tensor.argument.is_written:
                rule = "needs to be a torch tensor in a call that torch traces or differentiates"
                raise TypeError(f"{contract.name}: `{tensor.name}` {rule}, got another {tensor}")

    overload = overload_for(call)
    described = overload.flattened(call.arguments)
    results = library.operator_of(overload)(
        *[_passed(binding, overload, p.name, described[p.name]) for p in overload.parameters],
        stream=binding.value(call.stream),
        implementation_index=call.slot,
    )
    if len(overload.returned) < 2:
        return results
    wanted = [results[overload.returned.index(out.name)] for out in call.pending]
    return tuple(wanted) if len(wanted) > 1 else wanted[0]


@contextlib.contextmanager
def _jit_trace_paused() -> Iterator[None]:
    """Pauses `torch.jit.trace`, under which sizes would be tensors instead of ints."""
    state = torch._C._get_tracing_state()
    if state is None:
        yield
        return
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def _is_recorded() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is tracing. Both may run on real tensors."""
    proxy_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return torch._C._is_tracing() or proxy_mode is not None


def overload_for(call: Call) -> Overload:
    kinds = {parameter.name: parameter.type for parameter in call.signature}
    written = {kinds[tensor.name] for tensor in call.written}
    outputs = Outputs.RETURNED
    if "out" in written:
        outputs = Outputs.MIXED if call.pending else Outputs.GIVEN
    is_read_only = {"out", "inout"} <= set(kinds.values()) and "inout" not in written
    return Overload(call.contract, call.signature, outputs, is_read_only)


def _passed(binding: Binding, overload: Overload, name: str, described: object) -> object:
    if any(described is output for output in binding.call.pending):
        return None
    value = binding.value(described)
    if name in overload.unsigned and type(value) is int:
        return as_int64(value)
    return value
