"""Turns transformers' cosines and sines into the positions and table of `rotary_embedding`.

transformers hands over each token's angles twice, once for each half of a head, and the table holds
them once. On the CPU the halves are compared. On an accelerator that would wait for the device, so
there the angles have to come straight from the model's own rotary embedding.
"""

import functools
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from infini.integrations.acceleration import devices
from infini.integrations.acceleration.per_pass import PerPass
from infini.integrations.acceleration.replacement import Replacement, is_plain, is_unobserved

Angles = tuple[NDArray[np.int64] | Tensor, Tensor]


def angles_of(
    module: Any, angles: tuple[Tensor, Tensor], x: Tensor, may_be_partial: bool = False
) -> Angles | None:
    """Returns the positions and table with which `rotary_embedding` rotates the tokens of `x`."""
    if not x.is_cpu:
        running = _PASS.get(None)
        return running.angles_of(module, *angles, x) if running else None
    found = _table_of(module, *angles)
    if found is None or not (may_be_partial or found[1].shape[1] == module.head_dim):
        return None
    (positions, table), (batch, length, _) = found, x.shape
    if positions.shape == (1, length) and batch > 1:
        positions = positions.repeat(batch, 0)
    return positions, table


def _checked_table(cos: Tensor, sin: Tensor) -> tuple[NDArray[np.int64], Tensor] | None:
    if not (_are_usual(cos, sin) and cos.is_cpu):
        return None
    batch, length, size = cos.shape
    table, repeat = torch.stack((cos, sin), 2).view(batch * length, 2, 2, size // 2).unbind(2)
    if not torch.equal(table, repeat):
        return None
    return np.arange(batch * length).reshape(batch, length), table.reshape(-1, size)


_table_of = PerPass(_checked_table)


def _are_usual(cos: Tensor, sin: Tensor) -> bool:
    if not (is_plain(cos) and is_plain(sin) and cos.ndim == 3 and cos.shape == sin.shape):
        return False
    return cos.shape[2] % 2 == 0 and cos.numel() > 0


class _Pass:
    """The tables of one call of a model on an accelerator. None outlives the call, so a captured
    CUDA graph computes its own."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @functools.cached_property
    def _attentions(self) -> set[Any]:
        """The model's attention modules, or none if other code could change their angles."""
        children = self._model._modules
        if not _is_stock_embedding(children.get("rotary_emb"), self._model):
            return set()
        found = {layer._modules.get("self_attn") for layer in children["layers"]}
        return found if all(map(_keeps_keywords, (*children["layers"], *found))) else set()

    @functools.cached_property
    def _tables(self) -> Any:
        """Maps cosines to their table. Gemma 3 has two sets of them, and a `device_map` makes a
        copy for each layer."""
        return WeakIdKeyDictionary()

    def angles_of(self, module: Any, cos: Tensor, sin: Tensor, x: Tensor) -> Angles | None:
        if module not in self._attentions:
            return None
        found: Angles | None = self._tables.get(cos)
        if found is None and _are_usual(cos, sin) and cos.shape[2] == module.head_dim:
            batch, length, size = cos.shape
            table = torch.cat((cos[..., : size // 2], sin[..., : size // 2]), 2).view(-1, size)
            positions = torch.arange(batch * length, device=cos.device).view(batch, length)
            found = positions.expand(len(x), -1) if batch == 1 else positions, table
            self._tables[cos] = found
        return found


_PASS: ContextVar[_Pass] = ContextVar("pass")


def _is_stock_embedding(embedding: Any, model: Any) -> bool:
    home = type(model).__module__
    return (
        getattr(getattr(type(embedding), "forward", None), "__module__", None) == home
        and not embedding._forward_hooks
        and devices.is_original(embedding, devices.beneath_device_map(embedding))
    )


def _keeps_keywords(module: Any) -> bool:
    """Whether no other code sees the keywords of a call, which the angles are among."""
    return (
        module is not None
        and not (module._forward_pre_hooks_with_kwargs or module._forward_hooks_with_kwargs)
        and isinstance(devices.beneath_device_map(module), Replacement)
    )


class Model(Replacement):
    """Replaces a model that hands the angles of its `rotary_emb` to its `layers` as they are."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        model = self.module()
        forward = type(model).forward
        if not (is_unobserved() and self.can_bypass(model)):
            return forward(model, *arguments, **keywords)
        outer = _PASS.set(_Pass(model))
        try:
            return self.run(model, arguments, keywords)
        finally:
            _PASS.reset(outer)

    def run(self, model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return type(model).forward(model, *arguments, **keywords)
