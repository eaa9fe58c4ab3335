"""Which weights `accelerate` quantises, and how they become floats again."""

import re
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from infini import ops, quantization
from infini.formats.mixtures import MIXTURES, format_for
from infini.integrations.acceleration import devices, pickles
from infini.integrations.acceleration.layers import Linear
from infini.integrations.acceleration.quantized import QuantizedWeight

_ROLES = {"v_proj": "v", "qkv_proj": "v", "down_proj": "down", "lm_head": "head"}
_KEPT = ("gate", "router")
"""llama-quantize leaves the routers of experts as they are."""
_SAVED: weakref.WeakValueDictionary[tuple[int, int], Tensor] = weakref.WeakValueDictionary()


def check(mixture: object) -> None:
    if not (isinstance(mixture, str) and mixture in MIXTURES):
        kind = ValueError if isinstance(mixture, str) else TypeError
        choices = ", ".join(map(repr, MIXTURES))
        raise kind(f"accelerate: `quantize` needs None or one of {choices}, got {mixture!r:.80}")
    for operator in ("quantized_linear", "quantized_embedding"):
        if not hasattr(ops, operator):
            raise ValueError(f"accelerate: `quantize` needs {operator}, which INFINI_OPS_OPS omits")


def quantized_weights(
    model: nn.Module, linears: dict[nn.Module, type[Linear]], mixture: str
) -> dict[Tensor, QuantizedWeight]:
    """Returns what is to stand for each weight. It leaves the model as it is."""
    made: dict[Tensor, QuantizedWeight] = {}
    for name, weight, format, is_transposed in _choices(model, linears, mixture):
        if isinstance(weight, QuantizedWeight):
            if weight.form[0] != format:
                problem = f"`quantize` needs float weights, got {weight} as {name}"
                raise ValueError(f"accelerate: {problem}; call infini.restore(model) first")
        elif _can_pack(weight):
            try:
                packed = quantization.quantize(weight.t() if is_transposed else weight, format)
            except (TypeError, ValueError) as error:
                raise type(error)(f"accelerate: {name}: {error}") from None
            made[weight] = QuantizedWeight(packed.data, (*packed[2:], is_transposed), weight.dtype)
    return made


def _can_pack(weight: Tensor) -> bool:
    is_float = type(weight) is nn.Parameter and weight.is_floating_point()
    return is_float and not devices.objection(weight.device)


def _choices(
    model: Any, linears: dict[nn.Module, type[Linear]], mixture: str
) -> Iterator[tuple[str, Tensor, str, bool]]:
    """Gives each weight once, with its format. A tied embedding takes that of the head."""
    head, table = (_embedding(model, f"get_{side}_embeddings") for side in ("output", "input"))
    names = {module: name for name, module in model.named_modules()}
    depths = {module: re.match(r"(.*?)\b(\d+)\.", names[module]) for module in linears}
    layers: Counter[str] = Counter()
    for stack, number in (each.groups() for each in depths.values() if each):
        layers[stack] = max(layers[stack], int(number) + 1)
    seen = set()
    for module in sorted(linears, key=lambda each: each is not head) + [table] * (table in names):
        weight, last = module._parameters.get("weight"), names[module].rpartition(".")[2]
        # `MultiheadAttention` reads the weight of such a layer itself.
        is_kept = last in _KEPT or type(module).__name__ == "NonDynamicallyQuantizableLinear"
        if weight is None or weight.ndim != 2 or weight in seen or is_kept:
            continue
        seen.add(weight)
        is_transposed, found = (
            module in linears and linears[module].is_transposed,
            depths.get(module),
        )
        role = "head" if module is head else _ROLES.get(last, last)
        place = (int(found[2]), layers[found[1]]) if found else (0, 1)
        format = format_for(mixture, role, weight.shape[0 if is_transposed else 1], *place)
        if format != "f16":
            yield f"{names[module]}.weight".lstrip("."), weight, format, is_transposed


def _embedding(model: Any, getter: str) -> Any:
    try:
        module = getattr(model, getter)()
    except (AttributeError, NotImplementedError):  # transformers raises either for "none".
        return None
    is_usable = isinstance(module, nn.Embedding | nn.Linear) and not vars(module).get("max_norm")
    return module if is_usable else None


def install(model: nn.Module, made: dict[Tensor, QuantizedWeight]) -> None:
    """Swaps the weights for their stand-ins. Modules that share a weight get the same one."""
    parameters = {old: nn.Parameter(new, requires_grad=False) for old, new in made.items()}
    for module in model.modules():
        for name, old in module._parameters.items():
            if old in parameters:
                module._parameters[name] = parameters[old]
                if save_floats not in module._state_dict_hooks.values():
                    module._register_state_dict_hook(save_floats)  # type: ignore[no-untyped-call]


class _SaveFloats:
    """The hook that gives `state_dict` plain tensors, and keeps tied ones tied."""

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        for name, weight in module._parameters.items():
            if isinstance(weight, QuantizedWeight) and prefix + name in state:
                floats = _SAVED.get(key := (id(state), id(weight)))
                floats = weight.dequantize().contiguous() if floats is None else floats
                state[prefix + name] = _SAVED[key] = floats

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.rebuild, ("state_dict hook",)


save_floats = _SaveFloats()
"""Older pickles have this name."""
pickles.BUILDERS["state_dict hook"] = lambda: save_floats


def restore(model: nn.Module) -> None:
    floats: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in module._parameters.items():
            if isinstance(weight, QuantizedWeight):
                if weight not in floats:
                    with torch.inference_mode(False):
                        floats[weight] = nn.Parameter(weight.dequantize().contiguous())
                module._parameters[name] = floats[weight]
        hooks = module._state_dict_hooks
        for key in [key for key, hook in hooks.items() if hook is save_floats]:
            del hooks[key]
