"""Implements `infini.accelerate` and `infini.restore`."""

import contextlib
from collections import Counter
from typing import Any

from torch import nn

from infini.core import memory
from infini.integrations.acceleration import (
    attention,
    batching,
    bytecode,
    copies,
    devices,
    encoding,
    experts,
    log,
    lookalikes,
    originals,
    products,
    quantizing,
    replacement,
    traced,
)
from infini.integrations.acceleration.catalogue import FORWARDS, Kind
from infini.integrations.acceleration.encoder_layers import family_of
from infini.integrations.acceleration.layers import Activation, Linear
from infini.integrations.acceleration.quantized import QuantizedWeight
from infini.integrations.acceleration.replacement import INSTALLED, Replacement

_NOTHING_TO_GAIN: dict[type, str] = {
    nn.Embedding: "it only copies rows",
    nn.Dropout: "it does nothing in eval mode",
    nn.Identity: "it does nothing",
}


class _Left(Exception):
    """Raised when a module is left unchanged. The message gives the reason."""


def accelerate(model: nn.Module, quantize: str | None, skip_padding: bool = False) -> None:
    _require_module("accelerate", model)
    if not isinstance(skip_padding, bool):
        raise TypeError(f"accelerate: `skip_padding` needs True or False, got {skip_padding!r:.80}")
    if quantize is not None:
        _quantize(model, quantize)
    outcomes: dict[nn.Module, Kind | str] = {}
    # Children come first, since a parent may ask what they have become.
    for module in sorted(model.modules(), key=lambda each: len(list(each.modules()))):
        batching.install(module)
        try:
            if kind := _replace(module, skip_padding):
                outcomes[module] = kind.why_idle(module) or kind
        except _Left as reason:
            outcomes[module] = str(reason)
    memory.keep_some_freed_memory()
    log.report(model, outcomes)
    if skip_padding and encoding.SkippingEncoder not in outcomes.values():
        log.LOG.warning("accelerate: this %s still computes its padding", type(model).__name__)


def _quantize(model: nn.Module, mixture: str) -> None:
    quantizing.check(mixture)
    linears, routed = {}, []
    for module in model.modules():
        with contextlib.suppress(_Left):
            kind = FORWARDS.get(_recognised(type(module)) or "")
            if kind and issubclass(kind, Linear) and not _has_other_forward(module):
                linears[module] = kind
            elif _will_serve_experts(module):
                routed.append(module)
    for module in model.modules():
        # The parent reads this child's weight directly, which would dequantise it in each call.
        for child in bytecode.children_only_read(module):
            linears.pop(child, None)
    made = quantizing.quantized_weights(model, linears, routed, mixture)
    quantizing.install(model, made)
    for format, count in Counter(weight.form[0] for weight in made.values()).items():
        log.LOG.info("accelerate: quantised %d weights to %s", count, format)
    if not any(isinstance(each, QuantizedWeight) for each in model.parameters()):
        log.LOG.warning("accelerate: no weight of this %s was quantised", type(model).__name__)


def _will_serve_experts(module: Any) -> bool:
    """Whether `fused_moe` will run this module. This has to be decided before the module's
    activation is replaced."""
    if not (experts.uses_interface(type(module)) and products.is_available("fused_moe")):
        return False
    if _has_other_forward(module) or originals.objection(module) or experts.unusual_layout(module):
        return False
    kind = FORWARDS.get(_recognised(type(getattr(module, "act_fn", None))) or "")
    return issubclass(kind, Activation) if kind else experts.activation_of(module) is not None


def restore(model: nn.Module) -> None:
    _require_module("restore", model)
    quantizing.restore(model)
    for module in model.modules():
        batching.uninstall(module)
        replacement.uninstall(module)
        state = vars(module)
        if type(state.get("config")) is attention.ConfigView:
            state["config"] = state["config"].viewed


def _require_module(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: `model` needs a torch.nn.Module, got {type(model).__name__}")


def _replace(module: Any, skip_padding: bool = False) -> Kind | None:
    """Accelerates one module and returns the class of its replacement, or `None` for a module that
    only contains others. Raises `_Left` if the module is not served."""
    attends = attention.uses_interface(module)
    kind = _kind_for(module, skip_padding)
    if kind is None and not attends:
        if "attention" in type(module).__name__.lower() and not _holds_attention(module):
            raise _Left("its attention is not recognised")
        if type(module) in _NOTHING_TO_GAIN:
            raise _Left(_NOTHING_TO_GAIN[type(module)])
        has_weights = next(module.parameters(recurse=False), None) is not None
        if has_weights or next(module.children(), None) is None:
            raise _Left("it is not recognised")
        return None
    if _has_other_forward(module):
        raise _Left("other code has replaced its forward")

    # A traced replacement follows patched code by itself, so it needs no check for patches.
    patch = None if kind in (None, traced.Traced) else originals.objection(module)
    if kind is not None and (objection := patch or kind.objection(module)):
        if not attends:
            raise _Left(objection)
        kind = None
    operators = kind.operators if kind else attention.OPERATORS
    if absent := [operator for operator in operators if not products.is_available(operator)]:
        raise _Left(f"INFINI_OPS_OPS leaves out {', '.join(absent)}")
    if kind is not None:
        replacement.install(module, kind)
    if attends:
        _choose_attention(module, ("sdpa", "eager") if kind else ("sdpa",))
    return kind or attention.InterfaceOnly


def _kind_for(module: Any, skip_padding: bool) -> Kind | None:
    """Returns the replacement class for the module, or `None`. The choice goes by the class's name,
    then by the transformers interface that it uses, then by what it computes."""
    cls = type(module)
    if name := _recognised(cls):
        kind = FORWARDS[name]
        is_asked = skip_padding or type(vars(module).get(INSTALLED)) is encoding.SkippingEncoder
        skips = is_asked and kind is encoding.Encoder and family_of(module).is_for_text
        return encoding.SkippingEncoder if skips else kind
    if experts.uses_interface(cls):
        return experts.Experts
    if attention.uses_interface(module):
        return lookalikes.kind_of(cls)
    return traced.Traced if traced.would_gain(module) else None


def _has_other_forward(module: nn.Module) -> bool:
    forward = vars(module).get(devices.forward_attribute(module))
    is_ours = type(forward) is Replacement or INSTALLED in vars(module)
    return not (is_ours or devices.is_original(module, forward))


def _choose_attention(module: Any, served: tuple[str, ...]) -> None:
    """Gives the module a `ConfigView`, even if its implementation is not served: the user may
    switch to one that is."""
    if type(module.config) is not attention.ConfigView:
        module.config = attention.ConfigView(module.config)
    chosen = module.config.viewed._attn_implementation
    if chosen not in served:
        raise _Left(f"the model's attention implementation is {chosen}, not {' or '.join(served)}")
    if chosen == "sdpa" and not attention.is_stock_sdpa():
        raise _Left("other code has replaced the function behind sdpa")


def _recognised(cls: type) -> str | None:
    """Returns the name of the class in the catalogue that computes what `cls` does."""
    for base in cls.__mro__:
        name = f"{base.__module__}.{base.__qualname__}"
        if name in FORWARDS:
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


def _replace_loaded(module: nn.Module, options: dict[str, Any]) -> None:
    with contextlib.suppress(_Left):
        _replace(module, **options)


copies.register(_replace_loaded)
