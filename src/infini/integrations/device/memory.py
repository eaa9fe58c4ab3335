"""The device's memory. Each device storage is an alias of a CPU storage."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from infini.core.platforms import OWN_DEVICE

CPU = torch.device("cpu")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
"""The key set for redispatching to a CPU kernel. A CPU kernel that only edits metadata also works
on the device's tensors."""

_SET = torch.ops.aten.set_.source_Storage_storage_offset
_from_pointer = torch._C._construct_storage_from_data_pointer


def is_ours(device: torch.device) -> bool:
    return device.type == OWN_DEVICE


def is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


def check_index(index: int | None) -> None:
    if index not in (None, 0):
        raise ValueError(f"there is only the device {OWN_DEVICE}:0, got {OWN_DEVICE}:{index}")


def device_storage(host: UntypedStorage) -> UntypedStorage:
    storage: Any = _from_pointer(host.data_ptr(), torch.device(OWN_DEVICE, 0), host.nbytes())
    # torch keeps this attribute as long as the storage, which keeps the memory alive.
    storage.host = host
    return storage  # type: ignore[no-any-return]


def host_storage(storage: UntypedStorage) -> UntypedStorage:
    attributes = vars(storage)
    if "host" not in attributes:  # A slice of a storage does not have the attribute yet.
        attributes["host"] = _from_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return attributes["host"]  # type: ignore[no-any-return]


def follow_host(storage: UntypedStorage) -> None:
    """Points the storage, and so all its views, at its host memory, which a resize may move."""
    host = host_storage(storage)
    if (host.data_ptr(), host.nbytes()) != (storage.data_ptr(), storage.nbytes()):
        # torch swaps storages of different sizes only if one is empty, so this takes two swaps.
        for other in (_from_pointer(0, storage.device, 0), device_storage(host)):
            storage._swap_data_ptr_(other)  # type: ignore[attr-defined]


def point(tensor: Tensor, storage: UntypedStorage, like: Tensor) -> Tensor:
    _SET.redispatch(CPU_KERNEL, tensor, storage, like.storage_offset(), like.shape, like.stride())
    return tensor


def to_host(tensor: Tensor, may_grow: bool = False) -> Tensor:
    """Returns a CPU tensor that shares the device tensor's memory."""
    storage = tensor.untyped_storage()
    host = host_storage(storage)
    size = host.nbytes()
    alias = point(torch.empty(0, dtype=tensor.dtype, device=CPU), host, tensor)
    # `set_` enlarges a storage that is too small for the tensor.
    if (needed := host.nbytes()) != size and not may_grow:
        host.resize_(size)
        follow_host(storage)
        rule = f"needs {needed} bytes of its storage, which was resized to {size}"
        raise ValueError(f"a tensor on {OWN_DEVICE} {rule}")
    return _with_lazy_bits(alias, tensor)


def to_device(tensor: Tensor) -> Tensor:
    """Returns a device tensor over a CPU tensor's memory, which nothing else may refer to."""
    if not is_plain(tensor):
        raise NotImplementedError(f"the device {OWN_DEVICE} has only plain strided tensors")
    alias = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _with_lazy_bits(point(alias, device_storage(tensor.untyped_storage()), tensor), tensor)


def _with_lazy_bits(alias: Tensor, source: Tensor) -> Tensor:
    if source.is_conj():
        torch._C._set_conj(alias, True)
    if source.is_neg():
        torch._C._set_neg(alias, True)
    return alias


def on_host(value: Any, may_grow: bool = False) -> Any:
    """Converts an argument, or a list of arguments, from the device to the CPU without copying."""
    if isinstance(value, Tensor):
        return to_host(value, may_grow) if is_ours(value.device) else value
    if isinstance(value, list | tuple):
        return [on_host(item, may_grow) for item in value]
    if isinstance(value, torch.device) and is_ours(value):
        check_index(value.index)
        return CPU
    return value


def on_device(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(map(on_device, result))
    return to_device(result) if isinstance(result, Tensor) else result
