"""The example's `acme` as a platform in Triton's interpreter, which notes each wait for it.

Importing this takes PrivateUse1, so it needs its own process. `torch.acme` gains autocast, and
`set_sync_debug_mode`, which warns as `torch.cuda`'s does.
"""

import functools
import gc
import importlib.util
import sys
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from infini.core import platforms
from tests.support import triton_workers

_SOURCES = Path(__file__).parents[2] / "examples/vendor/src"
_READS = ("_local_scalar_dense", "equal", "is_nonzero", "allclose", "nonzero", "masked_select")
_PLAIN = {torch.Tensor, torch.nn.Parameter}
_warns = False


def _set_sync_debug_mode(mode):
    global _warns
    _warns = mode == "warn"


def _run(operator, /, *arguments, **keywords):
    name = operator._schema.name.removeprefix("aten::")
    crosses = name == "copy_" and any(getattr(x, "is_cpu", False) for x in arguments[:2])
    if _warns and (crosses or name in _READS):
        warnings.warn(f"called a synchronizing operation, {name}", stacklevel=1)
    with torch._C._DisableAutocast():
        return _run_unwatched(operator, *arguments, **keywords)


def _autocast(operator, /, *arguments, **keywords):
    def cast(x):
        return x.to(torch.get_autocast_dtype("acme")) if x.is_floating_point() else x

    with torch._C._DisableAutocast():
        return operator(*tree_map_only(torch.Tensor, cast, arguments), **keywords)


def _load(storage, location):
    """torch would crash, for want of an allocator."""
    if not location.startswith("acme"):
        return None
    return _operators._device_storage(torch.empty(0, dtype=torch.uint8).set_(storage))


triton_workers._start(True, gc.get_threshold())
sys.path.append(str(_SOURCES))
_spec = importlib.util.spec_from_file_location(
    "torch_acme.operators", _SOURCES / "torch_acme/operators.py"
)
_operators = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_operators)
_run_unwatched, _operators._run = _operators._run, _run
platforms._add(importlib.import_module("acme_infini").PLATFORM)
importlib.import_module("torch_acme")

torch.acme.set_sync_debug_mode = _set_sync_debug_mode
torch.accelerator.empty_cache = lambda: None  # There is no allocator to ask.
torch.acme.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
_aten, _everything = (torch.library.Library(name, "IMPL") for name in ("aten", "_"))
for _name in ("linear", "scaled_dot_product_attention"):
    _kernel = functools.partial(_autocast, getattr(torch.ops.aten, _name))
    _aten.impl(_name, _kernel, "AutocastPrivateUse1")
for _key in ("PrivateUse1", "AutogradPrivateUse1"):  # `Module.to` then keeps tied weights tied.
    _aten.impl(
        "_has_compatible_shallow_copy_type", lambda *pair: {*map(type, pair)} <= _PLAIN, _key
    )
torch.serialization.register_package(0, lambda storage: None, _load)
_everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
