"""Storages on the device.

Python cannot give torch an allocator, and without one torch crashes when it makes a storage
itself. So these methods of `torch.UntypedStorage` are replaced, with no change for other devices.
"""

from typing import Any

import torch
from torch import UntypedStorage

from infini.integrations.device import memory

_BASE: Any = torch._C.StorageBase


def install() -> None:
    for name, method in (("__new__", staticmethod(_create)), ("new", _new), ("resize_", _resize)):
        setattr(UntypedStorage, name, method)


def _create(cls: type, *arguments: Any, **keywords: Any) -> Any:
    device = keywords.get("device")
    if device is None or not memory.is_ours(device := torch.device(device)):
        return _BASE.__new__(cls, *arguments, **keywords)
    keywords["device"] = memory.on_host(device)
    return memory.device_storage(_BASE.__new__(UntypedStorage, *arguments, **keywords))


def _new(storage: UntypedStorage) -> Any:
    if not memory.is_ours(storage.device):
        return _BASE.new(storage)
    return _create(UntypedStorage, device=storage.device)


def _resize(storage: UntypedStorage, size: int) -> Any:
    if not memory.is_ours(storage.device):
        return _BASE.resize_(storage, size)
    memory.host_storage(storage).resize_(size)
    memory.follow_host(storage)
    return storage
