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
from infini.integrations.acceleration import devices, experts, pickles
from infini.integrations.acceleration.layers import Linear
from infini.integrations.acceleration.quantized import QuantizedExperts, QuantizedWeight

_ROLES = {"k_proj": "k", "v_proj": "v", "qkv_proj": "v", "o_proj": "o"}
_ROLES |= {"down_proj": "down", "lm_head": "head"}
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
    model: nn.Module, linears: dict[nn.Module, type[Linear]], routed: list[nn.Module], mixture: str
) -> dict[Tensor, QuantizedWeight]:
    """Returns what is to stand for each weight. It leaves the model as it is.

    `routed` has the modules that hold experts.
    """
    made: dict[Tensor, QuantizedWeight] = {}
    for name, weight, format, is_transposed in _choices(model, linears, routed, mixture):
        if isinstance(weight, QuantizedWeight):
            if weight.form[0] != format:
                problem = f"`quantize` needs float weights, got {weight} as {name}"
                raise ValueError(f"accelerate: {problem}; call infini.restore(model) first")
        elif _can_pack(weight):
            try:
                packed = quantization.quantize(weight.t() if is_transposed else weight, format)
            except (TypeError, ValueError) as error:
                raise type(error)(f"accelerate: {name}: {error}") from None
            parts = packed.data, (*packed[2:], is_transposed), weight.dtype
            is_matrix = weight.ndim == 2
            made[weight] = (
                QuantizedWeight(*parts) if is_matrix else QuantizedExperts(*parts, len(weight))
            )
    return made


def _can_pack(weight: Tensor) -> bool:
    is_float = type(weight) is nn.Parameter and weight.is_floating_point()
    return is_float and not devices.objection(weight.device)


def _choices(
    model: Any, linears: dict[nn.Module, type[Linear]], routed: list[nn.Module], mixture: str
) -> Iterator[tuple[str, Tensor, str, bool]]:
    """Gives each weight once, with its format. A tied embedding takes that of the head."""
    head, table = (_embedding(model, f"get_{side}_embeddings") for side in ("output", "input"))
    names = {module: name for name, module in model.named_modules()}
    depths = {module: re.match(r"(.*?)\b(\d+)\.", names[module]) for module in (*linears, *routed)}
    layers: Counter[str] = Counter()
    for stack, number in (each.groups() for each in depths.values() if each):
        layers[stack] = max(layers[stack], int(number) + 1)
    stacks = {module: found for module in routed if (found := _stacks_of(module))}
    count = max((len(found[0]) for found in stacks.values()), default=0)

    def format_of(module: nn.Module, role: str, columns: int) -> str:
        found = depths.get(module)
        layer, depth = (int(found[2]), layers[found[1]]) if found else (0, 1)
        return format_for(mixture, _ROLES.get(role, role), columns, layer, depth, count)

    seen = set()
    for module in sorted(linears, key=lambda each: each is not head) + [table] * (table in names):
        weight, last = module._parameters.get("weight"), names[module].rpartition(".")[2]
        # `MultiheadAttention` reads the weight of such a layer itself.
        is_kept = last in _KEPT or type(module).__name__ == "NonDynamicallyQuantizableLinear"
        if weight is None or weight.ndim != 2 or weight in seen or is_kept:
            continue
        seen.add(weight)
        is_transposed = module in linears and linears[module].is_transposed
        columns = weight.shape[0 if is_transposed else 1]
        if (format := format_of(module, "head" if module is head else last, columns)) != "f16":
            yield f"{names[module]}.weight".lstrip("."), weight, format, is_transposed
    for module, weights in stacks.items():
        pairs = dict(zip(experts.WEIGHTS, weights, strict=True))
        formats = {name: format_of(module, name, each.shape[2]) for name, each in pairs.items()}
        # Either both of the experts' weights are packed, or neither is.
        if "f16" not in formats.values() and seen.isdisjoint(weights):
            seen.update(weights)
            for name, weight in pairs.items():
                yield f"{names[module]}.{name}".lstrip("."), weight, formats[name], False


def _stacks_of(module: nn.Module) -> list[Any]:
    """Returns the experts' two weights, or nothing if our kernel could not run them."""
    weights: list[Any] = [module._parameters.get(name) for name in experts.WEIGHTS]
    for each in weights:
        is_ours = isinstance(each, QuantizedExperts) or _can_pack(each)
        if not (is_ours and each.is_cpu and each.ndim == 3 and each.numel() and each.itemsize <= 4):
            return []
    return weights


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
