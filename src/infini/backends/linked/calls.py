"""Plans how a checked call reaches a provider's adapter, and with which arguments."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from infini.backends.linked import handles, resolution
from infini.backends.linked.providers import Inactive, Provider
from infini.backends.linked.resolution import Kind
from infini.backends.linked.staging import Layout, Passed
from infini.core import memory, platforms
from infini.core.contract import call_by_name, named_parameters
from infini.core.errors import Declined
from infini.core.signatures import python_name
from infini.core.tensor import Library, Number, Tensor
from infini.dispatch.call import Call
from infini.runtime.plan import Work

Adapter = Callable[..., object]


class Tensors(Protocol):
    """A way of handing tensors to an adapter: `as_torch` or `as_numpy`."""

    def device(self, call: Call) -> object: ...
    def without_data(self, view: Tensor) -> object: ...
    def constant(self, value: Any) -> Any: ...
    def work(
        self, call: Call, adapter: Adapter, passed: Sequence[Passed], is_raw: bool
    ) -> Work: ...


def plan(provider: Provider, call: Call, adapter: Adapter | None = None) -> Work:
    """Plans a call of the provider. An `adapter` that is given replaces the provider's own, and
    must already be bound to the library's function."""
    if check := call.contract.check_for_providers:
        call = copy.copy(call)  # The check may add rules, which the next slot must not inherit.
        check(call)
    resolved = resolution.resolve(provider)
    kind, form = resolved.kind, resolved.form or provider
    tensors = _tensors(provider, kind, call)
    is_raw = kind in (Kind.C, Kind.PYTHON) or _has_pointers(form)
    if is_raw and call.device != platforms.HOST:
        from infini.dispatch import torch_bridge

        torch_bridge.require_plain_memory(call)
    _check_accepted(form, call, tensors)
    if not any(tensor.size for tensor in call.written + call.pending):
        # There is nothing to write. A library would often launch an empty grid, which is an error.
        return Work(function=call.verifier())
    try:
        function = form.converted(resolution.function(provider))
    except Inactive as error:
        raise Declined(str(error)) from None
    leading = (function,) if provider.library else ()
    names = named_parameters(provider.adapter, len(leading)) or ()
    adapter = adapter or functools.partial(provider.adapter, *leading)
    if provider.handle:
        device = [tensors.device(call)] * len(named_parameters(provider.handle, len(leading)) or ())
        make = functools.partial(provider.handle, *leading, *device)
        handle = handles.of(provider.handle, call.device)
        adapter = _with_handle(adapter, names.index("handle"), handle, make)
    if "stream" in names and call.device != platforms.HOST:
        adapter = _with_stream(adapter, names.index("stream"), call.device)
    values = {"stream": call.stream or 0, "handle": None, **_arguments(call)}
    passed = [Passed(values[name], _layout(provider, name)) for name in names]
    return tensors.work(call, adapter, passed, is_raw)


def _arguments(call: Call) -> dict[str, Any]:
    return {python_name(name): value for name, value in call.arguments.items()}


def _tensors(provider: Provider, kind: Kind | None, call: Call) -> Tensors:
    has_torch = any(tensor.argument.library == Library.TORCH for tensor in call.tensors)
    is_for_torch = has_torch or kind in (Kind.CPP, Kind.SCHEMA) or call.device != platforms.HOST
    if provider.tensors == "numpy" or (provider.tensors is None and not is_for_torch):
        from infini.backends.linked import as_numpy

        return as_numpy
    memory.require_for_torch()
    from infini.backends.linked import as_torch

    return as_torch


def _has_pointers(provider: Provider) -> bool:
    parameters = provider.prototype.parameters if provider.prototype else ()
    return any("*" in parameter for parameter in parameters)


def _layout(provider: Provider, name: str) -> Layout:
    if name in provider.any_strides:
        return Layout.ANY
    return Layout.LAST_STRIDE_OF_1 if name in provider.strided else Layout.CONTIGUOUS


def _check_accepted(provider: Provider, call: Call, tensors: Tensors) -> None:
    def without_data(value: Any) -> Any:
        if isinstance(value, Tensor):
            return tensors.without_data(value)
        if isinstance(value, tuple):
            return tuple(map(without_data, value))
        return value.pinned() if isinstance(value, Number) else tensors.constant(value)

    if must_name := call.contract.adapter_must_name:
        named = named_parameters(provider.adapter, bool(provider.library)) or ()
        for name in call_by_name(must_name, call.arguments):
            if name not in named:
                raise Declined(f"its adapter does not name `{name}`, which this call needs")
    for declines in filter(None, (*provider.limits, provider.declines)):
        arguments = {"device": tensors.device(call), **_arguments(call)}
        names = named_parameters(declines) or ()
        if reason := declines(*[without_data(arguments[name]) for name in names]):
            raise Declined(reason)


def _with_handle(
    adapter: Adapter, place: int, handle: handles.Handle, make: Callable[[], Any]
) -> Adapter:
    def run(*given: Any) -> None:
        values = [*given]
        with handle.lock:
            values[place] = handle.value(make)
            adapter(*values)

    return run


def _with_stream(adapter: Adapter, place: int, device: platforms.Device) -> Adapter:
    """Passes the adapter the current stream, which by then has been set to the caller's."""
    from infini.dispatch import torch_bridge

    current_stream = torch_bridge.stream_reader(device)

    def run(*given: Any) -> None:
        values = [*given]
        values[place] = current_stream()
        adapter(*values)

    return run
