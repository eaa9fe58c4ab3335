"""Reads the weights and settings of modules whose work is to be done without calling them."""

import contextlib
import operator
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from infini.integrations.acceleration import attention, originals
from infini.integrations.acceleration.layers import PLAIN, Linear
from infini.integrations.acceleration.quantized import QuantizedWeight, packed_form
from infini.integrations.acceleration.replacement import Replacement

Layer = TypeVar("Layer")
State = dict[str, Any]
"""A module's `__dict__`."""
_ASKING_FOR_MORE = ("output_hidden_states", "output_attentions", "output_router_logits", "debug_io")


class Unusual(Exception):
    """Raised when the layers cannot run together, and have to run one by one."""


def asks_for_more(model: Any, keywords: dict[str, Any]) -> bool:
    """Whether this call would make the model's `forward` put hooks on its real layers."""
    config = model.__dict__.get("config")
    return any(keywords.get(name, getattr(config, name, None)) for name in _ASKING_FOR_MORE)


class Inspection(Generic[Layer]):
    """A model's layers as they are now. It holds their weights themselves, and no copies.

    Its methods raise `Unusual` if a call of a module would do more than its stock code does. They
    note each attribute that they read, so that `is_current` can see any later change.
    """

    def __init__(self, modules: list[nn.Module], dtype: torch.dtype) -> None:
        self._modules, self.dtype = modules, dtype
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self._hooks: list[dict[int, Any]] = []
        self._collectors: set[Any] = set()
        self._objects: list[object] = []
        self._classes: dict[originals.Original, type] = {}
        self.layers: list[Layer] = []
        """The layers, or an empty list if they have to run one by one."""
        # Even after `Unusual`, the values read so far tell when the layers need reading again.
        with contextlib.suppress(Unusual):
            self.layers = self.read_layers(modules)
        self._found = self._survey()

    def read_layers(self, modules: list[nn.Module]) -> list[Layer]:
        raise NotImplementedError

    def is_current(self, modules: list[nn.Module], dtype: torch.dtype) -> bool:
        """Whether to read the layers again would find the same. It runs in each call."""
        found = map(dict.get, self._tables, self._names)
        return (
            modules == self._modules
            and dtype is self.dtype
            and all(map(operator.is_, found, self._values))
            and self._survey() == self._found
        )

    def _survey(self) -> tuple[object, ...]:
        """Returns what can change while each attribute stays the same object."""
        code = [original.as_it_is_now(cls) for original, cls in self._classes.items()]
        hook_ids = list(map(tuple, filter(None, self._hooks)))
        return hook_ids, list(map(type, self._objects)), code

    def read(self, table: dict[str, Any], name: str) -> Any:
        self._tables.append(table)
        self._names.append(name)
        self._values.append(value := table.get(name))
        return value

    def is_captured(self) -> bool:
        """Whether transformers' hooks on the layers would collect outputs in the running call."""
        return any(collector.get() for collector in self._collectors)

    def open(self, module: Any, *kinds: type[Replacement] | str) -> State:
        """A kind is the type of the module's replacement, or the full name of its class."""
        if not isinstance(module, nn.Module):
            raise Unusual
        cls, state = type(module), module.__dict__
        self._objects.append(module)
        forward = self.read(state, "forward")
        if forward is not None and not (
            isinstance(forward, Replacement) and forward.module() is module
        ):
            raise Unusual
        if type(forward) in kinds:
            original = forward.original  # type: ignore[union-attr]
        elif f"{cls.__module__}.{cls.__qualname__}" in kinds:
            original = originals.original_of(module)
        else:
            raise Unusual
        self._classes[original] = cls
        self._allow_hooks(self.read(state, "_forward_hooks"))
        self._allow_hooks(self.read(state, "_forward_pre_hooks"))
        for name, _ in original.methods:  # The instance may be given one of its own later.
            self.read(state, name)
        if self.read(state, "_compiled_call_impl") or not original.is_all_of(module):
            raise Unusual
        return state

    def _allow_hooks(self, hooks: dict[int, Any]) -> None:
        """One call with `output_hidden_states` leaves transformers' hooks on the layers for good.
        They do nothing in other calls, so they alone are allowed."""
        self._hooks.append(hooks)
        for hook in list(hooks.values()):
            names = getattr(hook, "__globals__", {})
            is_capturing = names.get("__name__") == "transformers.utils.output_capturing"
            if not (is_capturing and "_active_collector" in names):
                raise Unusual
            self._collectors.add(names["_active_collector"])

    def child(self, parent: State, name: str, *kinds: type[Replacement] | str) -> State:
        return self.open(self.read(parent["_modules"], name), *kinds)

    def parameter(self, state: State, name: str) -> Any:
        """Returns a weight or bias. A pruned or parametrised one is missing, and so unusual."""
        found = self.read(state["_parameters"], name)
        self._objects.append(found)
        if found is None and name == "bias" and name in state["_parameters"]:
            return None
        is_packed = isinstance(found, QuantizedWeight) and not found.form[3]
        if not (is_packed or type(found) in PLAIN) or found.dtype is not self.dtype:
            raise Unusual
        return packed_form(found) if is_packed else found

    def linear(self, parent: State, name: str) -> tuple[Any, Any]:
        """Returns the weight and the bias of a child."""
        state = self.child(parent, name, Linear)
        weight = self.parameter(state, "weight")
        if len(weight.shape) != 2:
            raise Unusual
        return weight, self.parameter(state, "bias")

    def config_of(self, mixer: State) -> Any:
        """Returns the model's own config, from an attention module that reaches our attention."""
        view = self.read(mixer, "config")
        if type(view) is not attention.ConfigView:
            raise Unusual
        return view.viewed
