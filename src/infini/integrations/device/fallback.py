"""Registers a kernel for each ATen operator on the device: ours, or else torch's CPU kernel."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from infini.integrations.device import memory
from infini.runtime import readers

Kernel = Callable[..., Any]
"""A kernel takes CPU tensors, and returns a new tensor or `NotImplemented` to decline."""

_KEY = "PrivateUse1"
_COMPOSITE_KEYS = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_RESHAPE_IN_PLACE = ("as_strided_", "detach_", "set_", "squeeze_", "t_", "transpose_", "unsqueeze_")
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
# torch unregisters a library's kernels when the library is freed, so keep a reference.
_libraries: list[Any] = []


def install(kernels: Mapping[str, Kernel], composites: Mapping[str, Kernel]) -> None:
    _libraries.extend(torch.library.Library(name, "IMPL") for name in ("aten", "_"))  # type: ignore[no-untyped-call]
    aten, everything = _libraries
    everything.fallback(_run, _KEY)
    for name, kernel in composites.items():
        run = functools.partial(_run_composite, kernel, _operator(name))
        aten.impl(name, run, _KEY)
        aten.impl(name, run, f"Autograd{_KEY}")
    for name, kernel in kernels.items():
        aten.impl(name, functools.partial(_run_kernel, kernel, _operator(name)), _KEY)
    for key in (_KEY, f"Autograd{_KEY}"):
        aten.impl("_has_compatible_shallow_copy_type", _can_share_data, key)
    aten.impl("set_", _set_empty, _KEY)
    aten.impl("_pin_memory", _pin_memory, "CPU")
    aten.impl("is_pinned", _is_pinned, "CPU")
    # torch prefers a composite kernel to the fallback, so override those too. A composite kernel
    # would make many calls through Python, and some need an allocator or a generator on the device.
    for qualified in torch._C._dispatch_get_all_op_names():
        is_composite = any(_has_kernel(qualified, key) for key in _COMPOSITE_KEYS)
        if is_composite and qualified.startswith("aten::") and not _has_kernel(qualified, _KEY):
            name, _, overload = qualified.partition(".")
            if not _edits_metadata(torch._C._get_schema(name, overload)):
                aten.impl(qualified, functools.partial(_run_named, qualified), _KEY)


@functools.cache
def _operator(name: str) -> Any:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _edits_metadata(schema: torch.FunctionSchema) -> bool:
    """Whether the operator returns a view, or changes its tensor's view of memory in place."""
    name = schema.name.removeprefix("aten::")
    is_view = any(a.alias_info is not None and not a.is_write for a in schema.arguments)
    return is_view or name in _RESHAPE_IN_PLACE or name == "_unsafe_view"


def _run_named(name: str, /, *arguments: Any, **keywords: Any) -> Any:
    return _run(_operator(name), *arguments, **keywords)


def _run_kernel(kernel: Kernel, operator: Any, /, *arguments: Any, **keywords: Any) -> Any:
    result = kernel(*memory.on_host(arguments), **keywords)
    if result is NotImplemented:
        return _run(operator, *arguments, **keywords)
    return memory.to_device(result)


def _run_composite(kernel: Kernel, operator: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Runs a composite operator with `kernel`, or else through torch's decomposition. The operator
    has no derivative of its own, so a call that autograd records has to be decomposed."""
    is_recorded = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
    is_watched = (
        torch._C._len_torch_dispatch_stack()
        or torch.autograd.forward_ad._current_level >= 0
        or any(isinstance(value, Tensor) and readers.is_wrapper(value) for value in arguments)
    )
    if not is_recorded and not is_watched:
        result = kernel(*memory.on_host(arguments), **keywords)
        if result is not NotImplemented:
            return memory.on_device(result)
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments, **keywords)


def _run(operator: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return _runner(operator)(*arguments, **keywords)


@functools.cache
def _runner(operator: Any) -> Callable[..., Any]:
    if _edits_metadata(operator._schema):
        return functools.partial(operator.redispatch, memory.CPU_KERNEL)
    return _OnHost(operator)


class _OnHost:
    """Runs an operator on CPU aliases of its tensors."""

    def __init__(self, operator: Any) -> None:
        schema = operator._schema
        self._operator = operator
        self._is_resize = schema.name in ("aten::resize_", "aten::resize_as_")
        self._names = [parameter.name for parameter in schema.arguments]
        self._written = [parameter.name for parameter in schema.arguments if parameter.is_write]
        self._returns_written = [result.alias_info is not None for result in schema.returns]
        takes_numbers = torch._C._should_allow_numbers_as_tensors(schema.name.partition("::")[2])
        self._tensors = [
            place
            for place, parameter in enumerate(schema.arguments)
            if str(parameter.type) == "Tensor" and not parameter.kwarg_only and not takes_numbers
        ]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        values = memory.on_host(arguments, self._is_resize)
        options = {name: memory.on_host(value) for name, value in keywords.items()}
        if options.get("pin_memory"):
            options["pin_memory"] = False
        # torch passes Python a plain number for a wrapped scalar tensor, so wrap it again.
        for place in self._tensors:
            if isinstance(number := values[place], int | float | complex):
                first = next(value for value in values if isinstance(value, Tensor))
                values[place] = torch.tensor(
                    number, dtype=torch.result_type(first, number), device="cpu"
                )
        written = []
        if self._written:
            ours = dict(zip(self._names, arguments, strict=False), **keywords)
            aliases = dict(zip(self._names, values, strict=False), **options)
            written = [(ours.get(name), aliases.get(name)) for name in self._written]
        try:
            results = self._operator(*values, **options)
        finally:
            for tensor, alias in written:
                _follow(tensor, alias)
        if keywords.get("device") is not None and not memory.is_ours(keywords["device"]):
            return results
        if not any(self._returns_written):
            return memory.on_device(results)
        originals = {id(alias): tensor for tensor, alias in written}
        if len(self._returns_written) == 1:
            return originals[id(results)]
        return tuple(
            originals[id(r)] if id(r) in originals else memory.on_device(r) for r in results
        )


def _follow(tensor: Any, alias: Any) -> None:
    """Updates a written device tensor to match its CPU alias, which may have been resized."""
    if isinstance(tensor, list):
        for pair in zip(tensor, alias, strict=True):
            _follow(*pair)
    elif tensor is not alias:
        storage = tensor.untyped_storage()
        memory.follow_host(storage)
        if (tensor.shape, tensor.stride()) != (alias.shape, alias.stride()):
            memory.point(tensor, storage, alias)


def _can_share_data(*tensors: Tensor) -> bool:
    """Whether the tensors can take each other's data. `Module.to` then moves a parameter in place,
    which keeps tied weights tied."""
    return all(
        (tensor.is_cpu or memory.is_ours(tensor.device))
        and memory.is_plain(tensor)
        and not readers.is_wrapper(tensor)
        for tensor in tensors
    )


def _set_empty(tensor: Tensor) -> Tensor:
    empty = tensor.new_empty(0)
    return memory.point(tensor, empty.untyped_storage(), empty)


def _pin_memory(tensor: Tensor, device: object = None) -> Tensor:
    """Returns a copy that is only marked as pinned, since the device can access all host memory."""
    pinned = tensor.clone()
    vars(pinned.untyped_storage())["is_marked_pinned"] = True
    return pinned


def _is_pinned(tensor: Tensor, device: object = None) -> bool:
    return hasattr(tensor.untyped_storage(), "is_marked_pinned")
