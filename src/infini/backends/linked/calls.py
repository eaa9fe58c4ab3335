"""Everything between a checked call and a provider's adapter."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from infini.backends.linked import resolution
from infini.backends.linked.providers import Inactive, Provider
from infini.core import platforms
from infini.core.axes import is_contiguous
from infini.core.contract import named_parameters
from infini.core.dtypes import DType
from infini.core.errors import Declined
from infini.core.tensor import Library, Number, Overlap, Tensor
from infini.dispatch import torch_bridge
from infini.dispatch.call import Call
from infini.runtime.plan import Operands, Work

Run = Callable[[Operands], None]


def plan(provider: Provider, call: Call, function: Callable[..., Any] | None = None) -> Work:
    """The adapter gets `function` if there is one, and otherwise the library's."""
    _check_accepted(provider, call)
    if not any(tensor.size for tensor in call.written + call.pending):
        # Libraries tend to launch an empty grid, which is an error.
        return Work(function=call.verifier())
    try:
        adapter = functools.partial(provider.adapter, function or resolution.function(provider))
    except Inactive as error:
        raise Declined(str(error)) from None
    names = named_parameters(provider.adapter, skip=1) or ()
    arguments = [(call.arguments[name], name in provider.strided) for name in names]
    staged = torch_bridge.work(call, functools.partial(_run_staged, adapter, arguments))
    if staged.function and all(_is_ready(call, *argument) for argument in arguments):
        values = [value for value, _ in arguments]
        return Work(function=_direct(adapter, values, call, staged.function))
    return staged


def _check_accepted(provider: Provider, call: Call) -> None:
    def without_data(value: Any) -> Any:
        if isinstance(value, Tensor):
            dtype = torch_bridge.torch_dtype(value.dtype)
            return torch.empty(value.shape, dtype=dtype, device="meta")
        if isinstance(value, tuple):
            return tuple(map(without_data, value))
        return value.pinned() if isinstance(value, Number) else _constant(value)

    if provider.declines is not None:
        arguments = {"device": torch.device(str(call.device)), **call.arguments}
        names = named_parameters(provider.declines) or ()
        if reason := provider.declines(*[without_data(arguments[name]) for name in names]):
            raise Declined(reason)


def _constant(value: Any) -> Any:
    if isinstance(value, Number):
        return value.read(())
    return torch_bridge.torch_dtype(value) if isinstance(value, DType) else value


def _has_layout(view: Tensor, is_strided: bool) -> bool:
    """Whether the library takes these strides."""
    return view.strides[-1:] in ((), (1,)) if is_strided else is_contiguous(view)


def _run_staged(
    adapter: Callable[..., None], arguments: list[tuple[Any, bool]], running: torch_bridge.Running
) -> None:
    copies = []

    def stage(value: Any, is_strided: bool) -> Any:
        if isinstance(value, tuple):
            return tuple(stage(item, is_strided) for item in value)
        wrapped = running.value(value)
        if not isinstance(value, Tensor) or _has_layout(value, is_strided):
            return wrapped
        # An output is copied in as well, since an operator may leave parts of it as they are.
        dense = wrapped.clone(memory_format=torch.contiguous_format)
        if value.argument.is_written:
            copies.append((wrapped, dense))
        return dense

    adapter(*[stage(*argument) for argument in arguments])
    for tensor, dense in copies:
        tensor.copy_(dense)


def _is_ready(call: Call, value: Any, is_strided: bool) -> bool:
    """Whether the adapter can be given the caller's own object."""
    if isinstance(value, tuple):
        return not any(isinstance(item, Tensor | Number) for item in value)
    return not isinstance(value, Tensor) or (
        value in call.tensors + call.pending  # Not a view that a legacy name has made of one.
        and value.argument.library == Library.TORCH
        and value.argument.overlap == Overlap.NONE
        and _has_layout(value, is_strided)
    )


def _direct(adapter: Callable[..., None], values: list[Any], call: Call, staged: Run) -> Run:
    """The usual call, which wraps and copies nothing. Under autocast it leaves it to `staged`."""
    constants: list[Any] = []
    places = []
    for value in values:
        source = value.argument if isinstance(value, Tensor) else value
        place = getattr(source, "operand", None)
        if place is None:
            constants.insert(0, _constant(value))
        places.append(-len(constants) if place is None else place)
    tail = tuple(constants)
    pick = operator.itemgetter(*places) if len(places) > 1 else lambda row: [row[n] for n in places]
    verify = call.verifier()
    has_rules = bool(verify.rules)
    is_autocast, inference_mode = torch._C._is_any_autocast_enabled, torch._C._InferenceMode

    def run(operands: Operands) -> None:
        if is_autocast():
            return staged(operands)
        if has_rules:
            verify(operands)
        with inference_mode(True):
            adapter(*pick(operands + tail))
        return None

    guard = torch_bridge.stream_guard(call)

    def run_on_stream(operands: Operands) -> None:
        with guard(operands):
            run(operands)

    return run if call.device == platforms.HOST else run_on_stream
