"""Patches torch's storage classes so that they can create and resize storages on the device.

Python cannot give torch an allocator, and without one torch crashes when it makes a storage itself.
So `__new__`, `new` and `resize_` are replaced, with no change for other devices.
"""

import ctypes
import gc
from typing import Any

import torch
from torch import UntypedStorage

from infini.integrations.device import memory

_BASE: Any = torch._C.StorageBase
_BASE_CREATE, _BASE_NEW = _BASE.__new__, _BASE.new


def install() -> None:
    for name, method in (("__new__", staticmethod(_create)), ("resize_", _resize)):
        setattr(UntypedStorage, name, method)
    # The base class is written in C and refuses `setattr`, so edit its dictionary directly and then
    # call `PyType_Modified`.
    (members,) = gc.get_referents(vars(_BASE))
    members.update(__new__=staticmethod(_create), new=_new)
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))(_BASE)


def _create(cls: type, *arguments: Any, **keywords: Any) -> Any:
    device = keywords.get("device")
    if device is None or not memory.is_ours(device := torch.device(device)):
        return _BASE_CREATE(cls, *arguments, **keywords)
    keywords["device"] = memory.on_host(device)
    return memory.device_storage(_BASE_CREATE(UntypedStorage, *arguments, **keywords))


def _new(storage: UntypedStorage) -> Any:
    if not memory.is_ours(storage.device):
        return _BASE_NEW(storage)
    return _create(UntypedStorage, device=storage.device)


def _resize(storage: UntypedStorage, size: int) -> Any:
    if not memory.is_ours(storage.device):
        return _BASE.resize_(storage, size)
    memory.host_storage(storage).resize_(size)
    memory.follow_host(storage)
    return storage
