"""Reads the arguments that the launcher has no fast path for, and allocates outputs."""

import functools
import itertools
import math
import numbers
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from infini.core import dtypes, memory, platforms
from infini.core.errors import InvalidArgument
from infini.core.tensor import (
    Argument,
    Integer,
    Library,
    Number,
    Options,
    Shape,
    Tensor,
    Unreadable,
    dense_strides,
)
from infini.runtime import _launcher, dlpack, torch_layout
from infini.runtime.forking import delays_fork

_HUGE_PAGES_FROM = 32 * memory.MIB
"""The size from which an output is given huge pages. glibc maps such a block afresh and unmaps it
when it is freed. A smaller one comes from the heap, where the `madvise` setting would outlive the
output and apply to the rest of the program."""

MAX_RANK = 64
_TO_TENSOR, _TO_PLAIN, _TO_OPAQUE, _TO_STAND_IN, _TO_DTYPE = range(5)
_KEY_TEST = "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE"
"""The symbol of torch's C++ function that tests a thread's dispatch key. Calling it directly saves
each operator call a call into Python."""
_adopted_torch: Any = None

# The launcher identifies each kind of memory, a pair of device type and private format, by a
# number. That number is part of a plan's key, and a recording checks it for changes. The first two
# numbers are the same as DLPack's.
_KINDS = dict(enumerate({(row.device_type, 0): 0 for row in platforms.PLATFORMS.values()}, 1))
_CODES = {kind: code for code, kind in _KINDS.items()}
_NEW_CODES = itertools.count(len(_KINDS) + 1)
_find_platform = delays_fork(platforms.find)


class _Reading(NamedTuple):
    library: int
    dtype: int
    device_type: int
    device_number: int
    address: int
    shape: Shape
    strides: Shape
    is_writable: bool
    owner: object = None


def _convert(value: Any, stream: object = None) -> tuple[int, object]:
    if reader := _tensor_reader(value):
        if reader is _read_torch and is_stand_in(value):
            reason = f"only torch can reach the data of this {type(value).__name__}"
            return _TO_STAND_IN, Unreadable(ValueError, reason)
        try:
            reading = _read_dlpack(value, stream) if reader is _read_dlpack else reader(value)
            return _TO_TENSOR, reading
        except (MemoryError, RecursionError):
            raise
        except Exception as error:
            kind = ValueError if isinstance(error, ValueError) else TypeError
            return _TO_OPAQUE, Unreadable(kind, str(error).partition("\n")[0])
    if isinstance(value, np.bool_):
        return _TO_PLAIN, bool(value)
    if isinstance(value, numbers.Integral):
        return _TO_PLAIN, int(value)
    is_bfloat16 = isinstance(value, np.generic) and value.dtype.name == "bfloat16"
    if isinstance(value, numbers.Real) or is_bfloat16:
        return _TO_PLAIN, float(value)
    if isinstance(value, range):
        return _TO_PLAIN, tuple(value[: MAX_RANK + 1])
    if isinstance(value, dict):
        return _TO_OPAQUE, Options(value)
    if dtype := dtypes.BY_NAME.get(_dtype_name(value)):
        return _TO_DTYPE, dtype
    return _TO_OPAQUE, Unreadable(TypeError, type(value).__name__, is_tensor=False)


def _dtype_name(value: object) -> str:
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, np.dtype):
        return value.name
    return str(value).rpartition(".")[2] if "type" in type(value).__name__.lower() else ""


def _loaded_torch() -> Any:
    """Returns torch if it is loaded. Python empties `sys.modules` before the last finalisers."""
    return _adopted_torch or sys.modules.get("torch")


def _tensor_reader(value: object) -> Callable[[Any], _Reading] | None:
    if isinstance(value, type):
        return None
    if isinstance(value, getattr(_loaded_torch(), "Tensor", ())):
        return _read_torch
    if isinstance(value, np.ndarray):
        return _read_numpy
    if hasattr(value, "data_ptr"):
        return _read_duck
    return _read_dlpack if hasattr(value, "__dlpack__") else None


def _dtype_code(dtype: object) -> int:
    name = str(dtype).rpartition(".")[2]
    if name not in dtypes.BY_NAME:
        raise TypeError(f"its dtype, {name}, is not supported")
    return dtypes.BY_NAME[name].code


def _device_code(name: str) -> int:
    return _CODES.get((name, 0)) or _code_of(_platform(name).device_type, 0)


def _platform(name: str) -> platforms.Platform:
    if platform := _find_platform(name):
        return platform
    accepted = ", ".join(delays_fork(platforms.accepted_names)())
    raise ValueError(f"it is on the device {name!r}; accepted here are {accepted}")


def _code_of(device_type: str, private_format: int) -> int:
    kind = device_type, private_format
    if kind not in _CODES:
        code = next(_NEW_CODES)
        _KINDS[code] = kind
        _CODES.setdefault(kind, code)
    return _CODES[kind]


def _checked_layout(shape: Any, strides: Any) -> tuple[Shape, Shape]:
    shape, strides = tuple(map(operator.index, shape)), tuple(map(operator.index, strides))
    if len(shape) > MAX_RANK:
        raise ValueError(f"its rank is {len(shape)}, and the limit is {MAX_RANK}")
    fits = all(0 <= n < 2**62 for n in shape) and all(abs(n) < 2**62 for n in strides)
    if len(shape) != len(strides) or not fits or _is_too_large(shape, strides):
        raise ValueError(f"its shape {shape} and strides {strides} are impossible")
    return shape, strides


def _is_too_large(shape: Shape, strides: Shape) -> bool:
    """Whether the tensor's count of elements, or a distance in bytes, could overflow."""
    return 0 not in shape and (math.prod(shape) >= 2**63 or _span(shape, strides) >= 2**58)


def _span(shape: Shape, strides: Shape) -> int:
    """Returns the number of elements from a non-empty tensor's lowest address to its highest."""
    return 1 + sum((size - 1) * abs(step) for size, step in zip(shape, strides, strict=True))


def _read_duck(tensor: Any, library: Library = Library.OTHER) -> _Reading:
    device = _device_code(tensor.device.type)
    number = 0 if tensor.device.type == "cpu" else operator.index(tensor.device.index or 0)
    shape, strides = _checked_layout(tensor.shape, tensor.stride())
    address = operator.index(tensor.data_ptr())
    if not (0 <= address < 2**64 and 0 <= number < 2**31):
        raise ValueError(f"its address {address} on device number {number} is impossible")
    return _Reading(
        library, _dtype_code(tensor.dtype), device, number, address, shape, strides, True
    )


def is_stand_in(tensor: Any) -> bool:
    """Whether the data of this torch tensor must be accessed through torch's dispatcher."""
    return is_wrapper(tensor) or tensor.device.type == platforms.OWN_DEVICE


def is_wrapper(tensor: Any) -> bool:
    """Whether the tensor is a functorch wrapper or a subclass with its own `__torch_dispatch__`.

    Fake, functional and zero tensors, which have no memory, count as wrappers too.
    """
    torch = _loaded_torch()
    return bool(
        type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._is_functional_tensor(tensor)
        or tensor._is_zerotensor()
    )


def _read_torch(tensor: Any) -> _Reading:
    torch = _loaded_torch()
    if _adopted_torch is None:
        _adopt_torch(torch)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"it is {'nested' if tensor.is_nested else tensor.layout}, not strided")
    if tensor.is_neg():
        raise ValueError("it is lazily negated; call resolve_neg() first")
    # Read through an alias, because another thread may assign to the tensor's `data` between two
    # attribute reads. The alias is made with torch's modes disabled, so that none traces it.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        alias = torch.Tensor.data.__get__(tensor)
    reading = _read_duck(alias, Library.TORCH)
    if not reading.address or 0 in reading.shape:
        return reading
    if reading.device_type > 2:
        if number := private_format(alias):
            reading = reading._replace(device_type=_code_of(alias.device.type, number))
        elif (platform := _find_platform(alias.device.type)) and not platform.private_format:
            _launcher.adopt_plugin(alias, reading.address, reading.device_type)
    storage, start = alias.untyped_storage(), alias.storage_offset() * alias.element_size()
    end = start + _span(reading.shape, reading.strides) * alias.element_size()
    size = storage.nbytes() if reading.address != start else 0
    if size < end:
        raise ValueError(f"it needs {end} bytes of its storage, which was resized to {size}")
    return reading._replace(owner=storage)


def private_format(tensor: Any) -> int:
    """Returns the plugin's number for a torch tensor's private format, or 0 for plain strides."""
    platform = _find_platform(tensor.device.type)
    if platform is None or platform.private_format is None or is_wrapper(tensor):
        return 0
    return operator.index(platform.private_format(tensor))


def _adopt_torch(torch: Any) -> None:
    global _adopted_torch
    # This comes first, so that if it fails no later call can take the fast path without the checks
    # for torch's modes and tracing.
    _launcher.watch_torch(
        torch._C._len_torch_dispatch_stack,
        torch._C._is_tracing,
        torch.is_grad_enabled,
        torch.autograd.forward_ad,
        torch_layout.address_of(torch, _KEY_TEST),
        int(torch._C._dispatch_key_parse("Tracer")),
    )
    _launcher.adopt_torch(
        torch.Tensor,
        torch.nn.Parameter,
        torch.UntypedStorage,
        getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        torch._C._increment_version,
        torch._C.TensorBase.untyped_storage,
        torch_layout.find(torch),
    )
    _adopted_torch = torch


def _read_numpy(array: NDArray[Any]) -> _Reading:
    if not array.dtype.isnative:
        raise ValueError(f"it is byte-swapped ({array.dtype.str})")
    dtype = _dtype_code(array.dtype)
    used = (step for size, step in zip(array.shape, array.strides, strict=True) if size > 1)
    if array.size and any(step % array.itemsize for step in used):
        raise ValueError(f"its strides {array.strides} are not multiples of its item size")
    strides = tuple(step // array.itemsize for step in array.strides)
    address, is_writable = array.ctypes.data, array.flags.writeable
    return _Reading(Library.NUMPY, dtype, 1, 0, address, array.shape, strides, is_writable)


def _read_dlpack(producer: Any, stream: object = dlpack.ALREADY_TOLD) -> _Reading:
    capsule = dlpack.export(producer, stream)
    dtype, device, number, address, shape, strides, is_writable = _launcher.read_capsule(capsule)
    if dtype not in dtypes.BY_CODE:
        raise TypeError(
            f"its DLPack dtype (code {dtype & 255}, {dtype >> 8} bits) is not supported"
        )
    device = _device_code(dlpack.DEVICES.get(device, f"DLPack device {device}"))
    shape, strides = _checked_layout(shape, dense_strides(shape) if strides is None else strides)
    number = 0 if device == 1 else number
    # JAX's arrays are immutable, but its capsules have no flag that says so.
    is_writable = bool(is_writable) and not dlpack.is_jax(producer)
    return _Reading(
        Library.OTHER, dtype, device, number, address, shape, strides, is_writable, capsule
    )


def _describe_tensor(
    operand: int,
    library: int,
    dtype: int,
    device_type: int,
    device_number: int,
    address: int,
    shape: Shape,
    strides: Shape,
    is_writable: bool,
) -> Tensor | Unreadable:
    if dtype not in dtypes.BY_CODE:
        return Unreadable(TypeError, f"its dtype (DLPack code {dtype & 255}) is not supported")
    if not address and 0 not in shape:
        return Unreadable(ValueError, "it has no data")
    argument = Argument(operand, library, platforms.HOST, address, is_writable)
    if device_type != 1:
        name, argument.private_format = _KINDS[device_type]
        argument.device = platforms.Device(name, device_number)
    argument.form = dtypes.BY_CODE[dtype], shape
    return Tensor(argument, *argument.form, strides)


def _describe_number(operand: int, value: float) -> Number:
    return (Integer if type(value) is int else Number)(operand, value)


def _read(tensor: object) -> _Reading:
    if isinstance(tensor, _Reading):
        return tensor
    return (_tensor_reader(tensor) or _read_duck)(tensor)


def exported(value: object, stream: object) -> object:
    """Returns the object to use for `value` in a call on this stream.

    A DLPack producer is exported once, to a `_Reading` that keeps its memory alive. Any other value
    is returned unchanged.
    """
    if _tensor_reader(value) is not _read_dlpack:
        return value
    _, result = _convert(value, stream)
    return result if isinstance(result, _Reading) else value


def describe(value: object, operand: int) -> object:
    """Describes `value` as the launcher would for a planner. This is slow, so it is not for the
    path of a planned call."""
    if isinstance(value, _Reading):
        return _describe_tensor(operand, *value[:-1])
    if type(value) in (int, float):
        return _describe_number(operand, value)  # type: ignore[arg-type]
    if isinstance(value, list | tuple):
        return tuple(v if type(v) in (int, float) else describe(v, operand) for v in value)
    if value is None or isinstance(value, bool | str):
        return value
    conversion, result = _convert(value)
    return describe(result, operand) if conversion in (_TO_TENSOR, _TO_PLAIN) else result


def address_of(tensor: object) -> int:
    return _read(tensor).address


class _Memory:
    def __init__(self, interface: dict[str, object], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def contents(view: Tensor, tensor: object, is_written: bool = False) -> NDArray[Any]:
    """Returns `view` of a running call's tensor as a NumPy array.

    The tensor is read and checked again, since another thread may have given it new memory.
    """
    reading = _read(tensor)
    now = Tensor(view.argument, dtypes.BY_CODE[reading.dtype], reading.shape, reading.strides)
    view.argument.require_form(now.dtype, now.shape)
    (low, high), (first, last) = now.byte_range(0), view.byte_range(0)
    if view.size and not (now.size and low <= first and last <= high):
        raise InvalidArgument(
            RuntimeError, f"`{view.name}` was given other strides during the call"
        )
    return numpy_view(view, reading.address, (tensor, reading.owner), is_written)


def as_array(tensor: object) -> NDArray[Any]:
    """Returns any CPU tensor as a read-only array that keeps the tensor's memory alive."""
    reading = _read(tensor)
    described: Any = _describe_tensor(0, *reading[:-1])
    return numpy_view(described, reading.address, (tensor, reading.owner))


def numpy_view(
    view: Tensor, address: int, owner: object = None, is_written: bool = False
) -> NDArray[Any]:
    """Returns `view` as an array, given its argument's address. It is writable if `is_written`."""
    size = view.dtype.size
    interface = {
        "version": 3,
        "data": (address + view.offset, not is_written),
        "typestr": f"|V{size}",
        "shape": view.shape,
        "strides": tuple(step * size for step in view.strides),
    }
    if view.size == 0:
        return np.empty(view.shape, view.dtype.numpy)
    return np.asarray(_Memory(interface, owner)).view(view.dtype.numpy)


def allocator(output: Tensor) -> Callable[[], object]:
    """Returns a function that allocates `output`.

    The output is a torch tensor if the caller passes torch tensors or uses an accelerator, and
    otherwise a NumPy array.
    """
    device = output.argument.device
    if output.argument.library == Library.NUMPY:
        return functools.partial(np.empty, output.shape, output.dtype.numpy)
    torch = _loaded_torch()
    dtype = getattr(torch, output.dtype.name)
    sizes = output.shape or [()]  # torch parses separate sizes faster than a tuple.
    empty = functools.partial(torch.empty, *sizes, dtype=dtype, device=torch.device(str(device)))
    size = output.size * output.dtype.size
    if size < _HUGE_PAGES_FROM or device != platforms.HOST:
        return empty

    def allocate() -> object:
        tensor = empty()
        if type(tensor) is torch.Tensor:
            memory.prefer_huge_pages(tensor.data_ptr(), size)
        return tensor

    return allocate


_launcher.set_hooks(_convert, _describe_tensor, _describe_number)
