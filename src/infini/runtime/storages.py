"""Makes torch storages over memory that another library owns.

torch's own constructor makes a plain `StorageImpl`. A plugin with a larger class of its own casts
every storage on its device to that class, and so would write beyond a plain one.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

from infini.core.platforms import Platform

Constructor = Callable[[int, Any, int], Any]
"""A function that makes a storage from an address, a torch device and a size in bytes."""

_USUAL_NAME = "_C._construct_storage_from_data_pointer"
_PLAIN_CLASS = b"N3c1011StorageImplE"


def constructor(platform: Platform) -> Constructor | None:
    """Returns the function that wraps foreign memory in a storage, or `None` if none is safe."""
    torch = sys.modules["torch"]
    if platform.storage_constructor:
        return _look_up(platform.plugin, platform.storage_constructor)
    is_plugins = platform.device_type == torch._C._get_privateuse1_backend_name()
    if is_plugins and _has_own_class(platform.device_type):
        return _look_up(platform.plugin, _USUAL_NAME)
    return torch._C._construct_storage_from_data_pointer  # type: ignore[no-any-return]


def _look_up(module: str | None, path: str) -> Constructor | None:
    found: Any = sys.modules.get(module or "")
    for name in path.split("."):
        found = getattr(found, name, None)
    return found if callable(found) else None


@functools.cache
def _has_own_class(device_type: str) -> bool:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        storage = torch.empty(1, device=device_type).untyped_storage()
    return class_name(storage._cdata) != _PLAIN_CLASS


def class_name(address: int) -> bytes | None:
    """Returns the mangled class name of a polymorphic C++ object, or `None` if it has no RTTI.

    In the Itanium ABI, the word before a vtable points to the class's `type_info`.
    """
    table = ctypes.c_size_t.from_address(address).value
    type_info = ctypes.c_size_t.from_address(table - 8).value
    return ctypes.c_char_p.from_address(type_info + 8).value if type_info else None
