"""Takes a call that writes to views through torch's functionalization.

torch would hand the compiler each view's base, with the view's offset in the example's storage.
That is wrong when the base lies elsewhere at run time, and for a slice of any base that has an
offset itself. So such a call becomes one of the overload's twin, which takes the bases and each
view's `Geometry`. torch then sees no view, and writes to the bases in place wherever it can.
"""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import PythonFunctionalizeAPI

from infini.core.contract import Arguments
from infini.integrations.dispatcher import views
from infini.integrations.dispatcher.schemas import Overload
from infini.integrations.dispatcher.views import Geometry


def call(
    mode: Any, overload: Overload, operator: Any, twin: Any, named: Arguments, keywords: Arguments
) -> Any:
    written = {name: named[name] for name in overload.written if named[name] is not None}
    bases = {name: _base_of(view) for name, view in written.items()}
    if overload.contract.find_sharing:  # A cache that is part of another takes that one's base.
        firsts = views.first_at_each_start(list(written.values()))
        bases = dict(zip(written, map(list(bases.values()).__getitem__, firsts), strict=True))
    if entangled := [name for name in bases if _has_alias(bases[name], list(bases.values()))]:
        # torch writes each base back whole, so the last would undo what the others were given.
        with mode:
            copies = {name: written[name].clone() for name in entangled}
            results = operator(*{**named, **copies}.values(), **keywords)
            for name, copy in copies.items():
                written[name].copy_(copy)
        return results
    if all(bases[name] is view for name, view in written.items()):
        return mode.__torch_dispatch__(operator, (), tuple(named.values()), keywords)

    distinct = {id(base): base for base in bases.values()}
    placed = dict(named)
    for name, view in written.items():
        # After an earlier write, only the traced values have the strides that the compiler sees.
        traced: Any = PythonFunctionalizeAPI(mode).unwrap_tensors((view, bases[name]))
        if views.leaves_base(*traced):
            rule = "needs to lie within the tensor that it is a view of, which is all that torch"
            got = f"{_layout(traced[0])}, in {_layout(traced[1])}"
            raise ValueError(f"{overload.contract.name}: `{name}` {rule} writes back, got {got}")
        index = list(distinct).index(id(bases[name]))
        placed[name] = Geometry.of(traced[0], traced[1], index).to_list()
    dtypes = [getattr(named[name], "dtype", None) for name in overload.written]
    arguments = (list(distinct.values()), *dtypes, *placed.values())
    return mode.__torch_dispatch__(twin, (), arguments, keywords)


def _base_of(tensor: Tensor) -> Tensor:
    for base in (tensor._base, getattr(tensor, "_inference_mode_base", None)):
        if base is not None and base is not tensor:
            return _base_of(base)
    return tensor


def _has_alias(base: Any, bases: list[Any]) -> bool:
    """Whether another of the bases shares this one's memory. That can happen because `detach` and
    `view(dtype)` give a tensor that shares memory but has no base."""
    is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
    return any(other is not base and is_alias(other.elem, base.elem) for other in bases)


def _layout(tensor: Tensor) -> str:
    start = tensor.storage_offset()
    return f"shape {tuple(tensor.shape)} with strides {tensor.stride()} at offset {start}"
