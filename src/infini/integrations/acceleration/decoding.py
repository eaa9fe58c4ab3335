"""Joins the layers of a model that is given one token for each sequence, or a continuous batch.

Reading a layer's weights empties the processor's caches, which makes the Python that follows
several times slower. So while the model's own `forward` runs, its layers only note their arguments,
and the last of them has them all run together. Layers on an accelerator run one by one.
"""

import contextlib
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from infini.integrations.acceleration import blocks, paging, queueing, rotation
from infini.integrations.acceleration.replacement import REFUSALS, can_fuse, unhooked

_Call = tuple["JoinedLayer", dict[str, Any]]
_PASS: ContextVar[tuple[list[Any], list[_Call]]] = ContextVar("pass")
"""The layers that the running model is going to call in turn, and its calls so far."""


class Model(rotation.Model):
    """For a model that does nothing to the hidden states between its layers."""

    operators = queueing.OPERATORS

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._cache_keyword = blocks.cache_keyword(module)

    @classmethod
    def objection(cls, module: Any) -> str | None:
        return blocks.Block.objection(module)

    def run(self, model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        forward = type(model).forward
        if keywords.get(self._cache_keyword) is None:
            return forward(model, *arguments, **keywords)
        outer = _PASS.set((list(model.layers)[: model.config.num_hidden_layers], []))
        try:
            return forward(model, *arguments, **keywords)
        finally:
            _PASS.reset(outer)


def _can_wait(layer: Any) -> bool:
    forward = unhooked(layer)
    return (
        type(forward) is JoinedLayer
        and forward._module() is layer  # A shallow copy shares the `forward` of its original.
        and not vars(layer).get("_compiled_call_impl")
    )


class JoinedLayer(blocks.DecoderLayer):
    alone = blocks.DecoderLayer.__call__

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        layers, calls = ([], []) if torch.compiler.is_compiling() else _PASS.get(([], []))
        is_next = len(calls) < len(layers) and layers[len(calls)] is self._module()
        # The first layer decides, as the model's `forward` may have hooked the layers just now.
        if not (is_next and (calls or _can_join(layers, arguments, keywords))):
            return self.alone(*arguments, **keywords)
        calls.append((self, keywords))
        return arguments[0] if len(calls) < len(layers) else _run_together(calls, arguments[0])


def _can_join(layers: list[Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    if len(arguments) != 1 or type(x := arguments[0]) is not Tensor:
        return False
    if not (x.is_cpu and x.ndim == 3 and can_fuse(x)):
        return False
    is_paged = type(keywords.get("cache")) is paging.Step
    return (is_paged or x.shape[1] == 1) and all(map(_can_wait, layers))


def _run_together(calls: list[_Call], x: Tensor) -> Tensor:
    while calls:
        queue, count = queueing.Queue(x), 0
        for forward, keywords in calls:
            if not queue.add(forward.module(), keywords):
                break
            count += 1
        group, calls = calls[: count or 1], calls[count or 1 :]
        if count:
            with contextlib.suppress(*REFUSALS):
                x = queue.run()
                continue
        for forward, keywords in group:
            x = forward.alone(x, **keywords)
    return x
