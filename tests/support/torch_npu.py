"""Stands in for torch_npu, with real tensors. It takes PrivateUse1, so it needs its own process.

It has the plugin's two quirks. `set_` needs a storage of the plugin's own making. And a storage
may be in a private format, which here holds its bytes in reverse order.
"""

import importlib.util
import sys
import types
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.support.accelerators import Plugin

ND, FRACTAL_NZ = 2, 29
_SOURCE = Path(__file__).parents[2] / "examples/vendor/src/torch_acme/operators.py"
_spec = importlib.util.spec_from_file_location("npu_operators", _SOURCE)
_operators = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_operators)
_run_plainly = _operators._run


def _own_storage(address, device, size):
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    storage.is_npu_storage = True
    return storage


def get_npu_format(tensor):
    return getattr(tensor.untyped_storage(), "format", ND)


def npu_format_cast_(tensor, format):
    """In place, for every view of the storage."""
    if get_npu_format(tensor) != format:
        _reverse(tensor.untyped_storage())
        tensor.untyped_storage().format = format
    return tensor


def _reverse(storage):
    memory = torch.empty(0, dtype=torch.uint8).set_(storage.host)
    memory.copy_(memory.flip(0))


def _run(operator, /, *arguments, **keywords):
    tensors = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, torch.Tensor)]
    tiled = {x.untyped_storage() for x in tensors if get_npu_format(x) != ND}
    if operator._schema.name == "aten::set_":
        storage = arguments[1]
        assert vars(storage).keys() & {"host", "is_npu_storage"}, "written beyond a StorageImpl"
    elif tiled and operator._schema.name in ("aten::as_strided", "aten::view"):
        # The plugin may answer with a view of a plain copy.
        tensor, whole = arguments[0], arguments[0].untyped_storage()
        memory = torch.empty(0, dtype=torch.uint8).set_(whole.host).flip(0)
        with torch.inference_mode(tensor.is_inference()):
            copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            _operators._point(copy, _operators._device_storage(memory), tensor)
        return operator(copy, *arguments[1:], **keywords)
    for storage in tiled:
        _reverse(storage)
    try:
        return _run_plainly(operator, *arguments, **keywords)
    finally:
        for storage in tiled:
            _reverse(storage)


_C = types.SimpleNamespace(_construct_storage_from_data_pointer=_own_storage)
_module = Plugin("npu")
_module.is_initialized, _module._is_in_bad_fork = lambda: True, lambda: False
_module.manual_seed_all = lambda seed: None
_setup_privateuseone_for_python_backend("npu", _module)
_operators._run = _run
_operators.register()
sys.modules["torch_npu"] = sys.modules[__name__]
