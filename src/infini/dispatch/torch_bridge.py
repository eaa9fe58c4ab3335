"""Helps torch-based back ends wrap a call's memory in tensors and run on the caller's stream."""

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from infini.core import dtypes, platforms
from infini.core.errors import Declined, InvalidArgument
from infini.core.tensor import Argument, Library, Number, Overlap, Tensor
from infini.dispatch.call import Call
from infini.runtime import readers, storages
from infini.runtime.plan import Operands, Work


def torch_dtype(dtype: dtypes.DType) -> torch.dtype:
    result: torch.dtype = getattr(torch, dtype.name)
    return result


def require_plain_memory(call: Call) -> None:
    """Declines a call with a tensor whose address and strides do not describe its elements."""
    for tensor in call.tensors:
        if number := tensor.argument.private_format:
            raise Declined(
                f"`{tensor.name}` is in {call.platform.name}'s private format {number}, "
                "which its strides do not describe"
            )


def require_wrappable(platform: platforms.Platform, values: Iterable[object]) -> None:
    """Declines tensors of another library if torch cannot wrap their memory."""
    for value in values:
        if not isinstance(value, Tensor) or value.argument.library == Library.TORCH:
            continue
        is_on_device = value.size and value.argument.device != platforms.HOST
        if is_on_device and not storages.constructor(platform):
            raise Declined(_cannot_wrap(value))


def _cannot_wrap(view: Tensor) -> str:
    name = f"`{view.name}`" if view.name else "an argument"
    return (
        f"{name} needs to be a torch tensor, since the plugin of {view.argument.device} has "
        "its own class of storage and no known way to make one from a pointer"
    )


def _plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor in a private format to plain strided memory, with the same strides.

    A view of the original tensor may itself be a copy, so writes through it would be lost.
    """
    plain = torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )
    if 0 not in tensor.stride():
        return plain.copy_(tensor)
    once = tuple(slice(None if step else 1) for step in tensor.stride())
    plain[once].copy_(tensor[once])  # torch refuses to write to a broadcast tensor.
    return plain


def in_plain_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a plain copy of a tensor in a private format, and any other tensor unchanged."""
    return _plain_copy(tensor) if readers.private_format(tensor) else tensor


class Running:
    """Turns planned arguments into the torch tensors and Python values of one running call."""

    def __init__(self, operands: Operands) -> None:
        self.operands = operands
        self._copies: list[tuple[torch.Tensor, torch.Tensor, list[int]]] = []
        self._untiled: dict[Argument, tuple[torch.Tensor, torch.Tensor]] = {}

    def value(self, planned: Any) -> Any:
        if isinstance(planned, Tensor):
            return self.tensor(planned)
        if isinstance(planned, Number):
            return planned.read(self.operands)
        if isinstance(planned, dtypes.DType):
            return torch_dtype(planned)
        return [self.value(item) for item in planned] if isinstance(planned, tuple) else planned

    def tensor(self, view: Tensor) -> torch.Tensor:
        """Returns a new tensor over the caller's memory. Resizing it leaves the caller's intact.

        The result is a copy if an output overlaps the view, or if torch cannot use the memory
        directly: torch lacks negative strides, and crashes on complex128 that is not aligned to its
        size.
        """
        backward = [axis for axis, step in enumerate(view.strides) if step < 0 and view.size]
        for axis in backward:
            view = view.narrow(axis, view.shape[axis] - 1, view.shape[axis], step=-1)
        tensor = self._wrap(view)
        is_misaligned = view.dtype is dtypes.complex128 and tensor.data_ptr() % view.dtype.size
        if not backward and not is_misaligned:
            return tensor.clone() if view.argument.overlap > Overlap.NONE else tensor
        copy = torch.empty_like(tensor)
        _copy_flipped(copy, tensor, backward)
        if view.argument.is_written:
            self._copies.append((tensor, copy, backward))
        return copy

    def _wrap(self, view: Tensor) -> torch.Tensor:
        argument, dtype = view.argument, torch_dtype(view.dtype)
        source, device = self.operands[argument.operand], torch.device(str(argument.device))
        if not view.size:
            return torch.empty(view.shape, dtype=dtype, device=device)
        if argument.library == Library.TORCH:
            source = source.data  # No other thread can change this alias.
            argument.require_form(dtypes.from_torch(source.dtype), source.shape)
            if argument.private_format:
                if argument not in self._untiled:
                    self._untiled[argument] = source, _plain_copy(source)
                source = self._untiled[argument][1]
            if source.element_size() != view.dtype.size:  # Scratch memory is allocated as bytes.
                source = source.view(dtype)
            start = source.storage_offset() + view.offset // view.dtype.size
            tensor: torch.Tensor = source.as_strided(view.shape, view.strides, start)
            return tensor if tensor.dtype is dtype else tensor.view(dtype)
        address, size = (
            readers.address_of(source) + view.offset,
            (view.reach()[1] + 1) * view.dtype.size,
        )
        construct = storages.constructor(platforms.find(argument.device.type) or platforms.CPU)
        if construct is None:
            raise InvalidArgument(NotImplementedError, _cannot_wrap(view))
        storage = construct(address, device, size)
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, view.shape, view.strides)

    def write_back(self) -> None:
        for tensor, copy, axes in self._copies:
            _copy_flipped(tensor, copy, axes)
        for argument, (source, plain) in self._untiled.items():
            if argument.is_written:
                source.copy_(plain)


def reader(view: Tensor) -> Callable[[Running], torch.Tensor]:
    """Returns a faster form of `Running.tensor`, for a view that covers a whole argument.

    The function returns the caller's own torch tensor where it can, so the back end must not resize
    that tensor or change its storage.
    """
    argument = view.argument
    is_plain = argument.library == Library.TORCH and argument.overlap == Overlap.NONE
    # A direct write would be undone when the copy that `Running` may hold is written back.
    is_staged = argument.private_format and argument.is_written
    if is_plain and not is_staged and view.dtype is not dtypes.complex128:
        operand = argument.operand
        return lambda running: running.operands[operand]
    return lambda running: running.tensor(view)


def _copy_flipped(target: torch.Tensor, source: torch.Tensor, axes: list[int]) -> None:
    if source.is_complex():
        target.real.copy_(source.real.flip(axes))
        target.imag.copy_(source.imag.flip(axes))
    else:  # torch cannot flip every dtype, so this flips integers of the same size.
        bits = torch_dtype(dtypes.SIGNED_OF_BITS[8 * source.element_size()])
        target.view(bits).copy_(source.view(bits).flip(axes))


_UNGUARDED = contextlib.nullcontext()


def on_stream(device: platforms.Device, handle: int | None) -> AbstractContextManager[None]:
    """Returns a context that makes the device current, and the stream `handle` if one is given.

    `handle` is a raw stream handle. A device's module may have only part of `torch.cuda`'s
    interface.
    """
    if device == platforms.HOST:
        return _UNGUARDED
    module = getattr(torch, device.type)
    stream = None if handle is None else _wrapped_stream(module, device, handle)
    ask = getattr(module, "current_device", None)
    if stream is None and (ask is None or ask() == device.number):
        return _UNGUARDED
    return _switched(module, device, stream)


@contextlib.contextmanager
def _switched(module: Any, device: platforms.Device, stream: Any) -> Iterator[None]:
    with (
        module.device(device.number) if hasattr(module, "device") else _UNGUARDED,
        _UNGUARDED if stream is None else module.stream(stream),
    ):
        yield


_RAW_STREAM_GETTERS = {"cuda": "_cuda_getCurrentRawStream", "xpu": "_xpu_getCurrentRawStream"}
"""The functions in `torch._C` that return the current stream's raw handle. They create no `Stream`
object, which is why Inductor's generated code calls them too."""


def stream_reader(device: platforms.Device) -> Callable[[], int]:
    """Returns a function that gives the raw handle of the device's current stream, or else 0."""
    name, number = _RAW_STREAM_GETTERS.get(device.type), device.number
    if name and (get_raw := getattr(torch._C, name, None)):
        return functools.partial(get_raw, number)
    get = getattr(getattr(torch, device.type), "current_stream", None)
    if get is None or device == platforms.HOST:
        return lambda: 0
    handle_of = _handle_reader(device.type)
    return lambda: int(handle_of(get(number)))


def _handle_reader(device_type: str) -> Callable[[Any], int]:
    platform = platforms.find(device_type)
    if platform and platform.stream_attribute:
        return operator.attrgetter(platform.stream_attribute)
    usual = f"{device_type}_stream"

    def handle_of(stream: Any) -> Any:
        if (handle := getattr(stream, usual, None)) is not None:
            return handle
        try:
            return stream.native_handle
        except (AttributeError, RuntimeError):
            # Every `torch.Stream` has the attribute, but a plugin may not implement it.
            return 0

    return handle_of


def _wrapped_stream(module: Any, device: platforms.Device, handle: int) -> Any:
    """Returns the stream with this raw handle, or `None` if that stream is already current."""
    if handle == stream_reader(device)():
        return None
    can_switch = hasattr(module, "stream")
    if can_switch and hasattr(module, "default_stream"):
        default = module.default_stream(device.number)
        # Handle 0 cannot be wrapped, because `ExternalStream(0)` returns a stream from the pool.
        if handle in (0, int(_handle_reader(device.type)(default))):
            return default
    elif handle == 0:
        return None
    wrap = getattr(module, "ExternalStream", None) or getattr(
        module, "get_stream_from_external", None
    )
    if wrap is None or not can_switch:
        rule = f"to be the current or default one, since this torch.{device.type} can wrap no other"
        raise InvalidArgument(ValueError, f"`stream` needs {rule}, got {handle}")
    return wrap(handle, device.number)


def stream_guard(call: Call) -> Callable[[Operands], AbstractContextManager[None]]:
    """Returns a function that gives a running call the context for its device and `stream`."""
    name, device, stream = call.name, call.device, call.stream

    def guard(operands: Operands) -> AbstractContextManager[None]:
        try:
            return on_stream(device, None if stream is None else int(stream.read(operands)))
        except InvalidArgument as refusal:
            raise refusal.for_operator(name) from None

    return guard


_NO_HOST_MEMORY = re.compile(r"DefaultCPUAllocator: .* allocate (\d+) bytes")
"""Matches torch's message for a failed CPU allocation. torch has an exception type only for a lack
of device memory."""


def work(call: Call, function: Callable[[Running], None]) -> Work:
    """Returns work that checks the call's rules and then runs `function`, on the caller's stream
    and outside autograd.

    Raises `Declined` if torch cannot be given the call's tensors.
    """
    require_wrappable(call.platform, call.tensors)
    name, verify, guard = call.name, call.verifier(), stream_guard(call)

    def run(operands: Operands) -> None:
        if verify.rules:
            verify(operands)
        # `torch.inference_mode()` wraps the same guard, but costs several times as much.
        with torch._C._InferenceMode(True), torch._C._DisableAutocast():
            running = Running(operands)
            try:
                function(running)
            except InvalidArgument as refusal:
                raise refusal.for_operator(name) from None
            except RuntimeError as error:
                if wanted := _NO_HOST_MEMORY.search(str(error)):
                    message = f"{name}: cannot allocate {wanted[1]} bytes of scratch memory"
                    raise MemoryError(message) from None
                raise
            running.write_back()

    def run_on_stream(operands: Operands) -> None:
        with guard(operands):
            run(operands)

    return Work(function=run if call.device == platforms.HOST else run_on_stream)
