"""A stand-in for Cambricon's plugin: a device `mlu` in host memory, which records where work ran.

Importing it renames PrivateUse1 for good, so only a child process may.
"""

import contextlib
import sys

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DEFAULT_HANDLE = 2  # `cnrtQueueLegacy`

work = []
"""The operator, current device and current stream's handle, for each kernel and copy."""


class ExternalStream:
    def __init__(self, handle, device):
        assert handle, "the real plugin would hand out a stream from its pool"
        self.mlu_stream, self.device_index = handle, device


_device = 0
_streams = [ExternalStream(_DEFAULT_HANDLE, number) for number in range(2)]


def is_available():
    return True


def device_count():
    return len(_streams)


def current_device():
    return _device


def default_stream(number):
    return ExternalStream(_DEFAULT_HANDLE, number)


def current_stream(number):
    return _streams[number]


@contextlib.contextmanager
def device(number):
    global _device
    before, _device = _device, number
    try:
        yield
    finally:
        _device = before


@contextlib.contextmanager
def stream(chosen):
    before, _streams[chosen.device_index] = _streams[chosen.device_index], chosen
    try:
        yield
    finally:
        _streams[chosen.device_index] = before


def _set(tensor, storage, offset, shape, strides):
    return aten.set_.source_Storage_storage_offset.redispatch(
        _CPU, tensor, storage, offset, shape, strides
    )


def _alias(tensor, device_name):
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), torch.device(device_name), owner.nbytes()
    )
    storage.owner = owner
    if device_name == "cpu":
        empty = torch.empty(0, dtype=tensor.dtype)
    else:
        empty = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _set(empty, storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _empty_strided(shape, strides, dtype=None, **options):
    return _alias(torch.empty_strided(shape, strides, dtype=dtype), "mlu:0")


def _empty(shape, dtype=None, **options):
    return _alias(torch.empty(shape, dtype=dtype), "mlu:0")


def _on_host(tensor):
    return _alias(tensor, "cpu") if tensor.is_mlu else tensor


def _record(name):
    work.append((name, _device, _streams[_device].mlu_stream))


def _copy_from(source, target, non_blocking=False):
    _record("copy")
    _on_host(target).copy_(_on_host(source))
    return target


def _out_kernel(operator, *arguments, **keywords):
    """torch builds the other forms of an operator from its `out` form."""
    _record(operator.name())
    host_arguments, host_keywords = tree_map_only(torch.Tensor, _on_host, (arguments, keywords))
    operator(*host_arguments, **host_keywords)
    return keywords["out"]


def _as_on_cpu(operator):
    return lambda *arguments: operator.redispatch(_CPU, *arguments)


_setup_privateuseone_for_python_backend("mlu", sys.modules[__name__])
_kernels, _fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_fallback.fallback(_out_kernel, "PrivateUse1")
for _name, _kernel in {
    "empty.memory_format": _empty,
    "empty_strided": _empty_strided,
    "_copy_from": _copy_from,
    "set_.source_Storage_storage_offset": _set,
    "as_strided": _as_on_cpu(aten.as_strided.default),
    "view": _as_on_cpu(aten.view.default),
}.items():
    _kernels.impl(_name, _kernel, "PrivateUse1")
