"""`infini.accelerate` and `infini.restore`."""

import contextlib
import types
from collections import Counter
from typing import Any

from torch import nn

from infini import ops
from infini.integrations.acceleration import attention, batching, devices, log, quantizing
from infini.integrations.acceleration.catalogue import ATTENTIONS, FORWARDS, Kind
from infini.integrations.acceleration.layers import Linear
from infini.integrations.acceleration.quantized import QuantizedWeight
from infini.integrations.acceleration.replacement import Replacement

_INSTALLED = "_infini_forward"
"""Finds a replacement again after other code has wrapped `forward`."""


class _Left(Exception):
    """The message says why a module stays as it is."""


def accelerate(model: nn.Module, quantize: str | None) -> None:
    _require_module("accelerate", model)
    if quantize is not None:
        _quantize(model, quantize)
    outcomes: dict[nn.Module, Kind | str] = {}
    # Children come first, since a parent may ask what they have become.
    for module in sorted(model.modules(), key=lambda each: len(list(each.modules()))):
        batching.install(module)
        try:
            if kind := _replace(module):
                outcomes[module] = kind
        except _Left as reason:
            outcomes[module] = str(reason)
    log.report(model, outcomes)


def _quantize(model: nn.Module, mixture: str) -> None:
    quantizing.check(mixture)
    linears = {}
    for module in model.modules():
        with contextlib.suppress(_Left):
            kind = FORWARDS.get(_recognised(type(module)) or "")
            if kind and issubclass(kind, Linear) and not _has_other_forward(module):
                linears[module] = kind
    made = quantizing.quantized_weights(model, linears, mixture)
    quantizing.install(model, made)
    for format, count in Counter(weight.form[0] for weight in made.values()).items():
        log.LOG.info("accelerate: quantised %d weights to %s", count, format)
    if not any(isinstance(each, QuantizedWeight) for each in model.parameters()):
        log.LOG.warning("accelerate: no weight of this %s was quantised", type(model).__name__)


def restore(model: nn.Module) -> None:
    _require_module("restore", model)
    quantizing.restore(model)
    for module in model.modules():
        batching.uninstall(module)
        state = vars(module)
        if (forward := state.pop(_INSTALLED, None)) is not None:
            forward.__class__ = Replacement  # For whoever has wrapped it.
            if state.get("forward") is forward:
                del state["forward"]
            elif state.get(attribute := devices.forward_attribute(module)) is forward:
                state[attribute] = types.MethodType(type(module).forward, module)
        if type(state.get("config")) is attention.ConfigView:
            state["config"] = state["config"].viewed


def _require_module(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: `model` needs a torch.nn.Module, got {type(model).__name__}")


def _replace(module: Any) -> Kind | None:
    """Returns what now serves the module, or `None` for one that only holds others."""
    name, state = _recognised(type(module)), vars(module)
    if name is None:
        if next(module.children(), None) is None:
            raise _Left("it is not recognised")
        if "attention" in type(module).__name__.lower() and not _holds_attention(module):
            raise _Left("its attention is not recognised")
        return None
    if _has_other_forward(module):
        raise _Left("other code has replaced its forward")

    kind = FORWARDS.get(name)
    if kind is not None and (objection := kind.objection(module)):
        if name not in ATTENTIONS:
            raise _Left(objection)
        kind = None
    operators = kind.operators if kind else attention.OPERATORS
    if absent := [operator for operator in operators if not hasattr(ops, operator)]:
        raise _Left(f"INFINI_OPS_OPS leaves out {', '.join(absent)}")
    if kind is not None and _INSTALLED not in state:
        state[devices.forward_attribute(module)] = state[_INSTALLED] = kind(module)
    if name in ATTENTIONS:
        _choose_attention(module, ("sdpa", "eager") if kind else ("sdpa",))
    return kind or attention.InterfaceOnly


def _has_other_forward(module: nn.Module) -> bool:
    forward = vars(module).get(devices.forward_attribute(module))
    is_ours = type(forward) is Replacement or _INSTALLED in vars(module)
    return not (is_ours or devices.is_original(module, forward))


def _choose_attention(module: Any, served: tuple[str, ...]) -> None:
    """Whatever the model's implementation is now, as it may be changed later."""
    if type(module.config) is not attention.ConfigView:
        module.config = attention.ConfigView(module.config)
    chosen = module.config.viewed._attn_implementation
    if chosen not in served:
        raise _Left(f"the model's attention implementation is {chosen}, not {' or '.join(served)}")


def _recognised(cls: type) -> str | None:
    """The name of the class in the catalogue that `cls` computes as."""
    for base in cls.__mro__:
        name = f"{base.__module__}.{base.__qualname__}"
        if name in FORWARDS or name in ATTENTIONS:
            break
    else:
        return None
    subclasses = cls.__mro__[: cls.__mro__.index(base)]
    if any("forward" in vars(subclass) for subclass in subclasses):
        raise _Left(f"it is a subclass of {base.__name__} with its own forward")
    # The forwards of transformers call other methods. In torch only the encoder layer's does, and
    # its replacement checks them.
    if subclasses and not name.startswith("torch."):
        raise _Left(f"it is a subclass of {base.__name__}")
    if getattr(vars(base).get("forward"), "__module__", None) != base.__module__:
        raise _Left("other code has replaced the forward of its class")
    return name


def _holds_attention(module: nn.Module) -> bool:
    return any("attention" in type(child).__name__.lower() for child in module.children())
