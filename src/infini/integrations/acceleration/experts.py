"""Replaces the experts of any model that is on transformers' `ExpertsInterface`.

The interface fixes what such a module computes, and its flags say how the weights are laid out.
"""

# mypy: disable-error-code="no-any-return"
from typing import Any

from torch import Tensor, nn

from infini import ops
from infini.integrations.acceleration import symbols
from infini.integrations.acceleration.layers import PLAIN, Activation
from infini.integrations.acceleration.quantized import QuantizedExperts, packed_form
from infini.integrations.acceleration.replacement import (
    REFUSALS,
    Whole,
    can_fuse,
    is_inference,
    unhooked,
)

_HOME = "transformers.integrations.moe"
_IMPLEMENTATIONS = (None, "auto", "eager", "batched_mm", "grouped_mm")
"""The experts implementations that transformers has for the CPU. A user may register others."""
_FLAGS = {
    "has_gate": (True, "its experts have no gate"),
    "has_bias": (False, "its experts have biases"),
    "is_transposed": (False, "its weights are stored transposed"),
    "is_concatenated": (True, "its gate and up rows are interleaved"),
    "has_post_expert_norm": (False, "each expert ends in a norm"),
}
"""What `fused_moe` needs of each flag, and what the other value means."""
SETTINGS = (*_FLAGS, "_apply_gate", "config")
"""The attributes that decide whether a module can be served."""
WEIGHTS = ("gate_up_proj", "down_proj")


def _is_from_interface(function: object) -> bool:
    return getattr(function, "__globals__", {}).get("__name__") == _HOME


def uses_interface(cls: Any) -> bool:
    return hasattr(cls, "_apply_gate") and _is_from_interface(cls.forward)


def activation_of(module: Any) -> str | None:
    function = getattr(module, "act_fn", None)
    if not isinstance(function, nn.Module):
        name = symbols.name_of(function)
        return name if name in ("silu", "gelu", "relu") else None
    forward = unhooked(function)
    return forward.name(function) if isinstance(forward, Activation) else None


def unusual_layout(module: Any) -> str | None:
    """Returns why `fused_moe` could not stand for the module, its activation apart."""
    state = vars(module)
    for flag, (needed, otherwise) in _FLAGS.items():
        if state.get(flag, needed) != needed:
            return otherwise
    if not hasattr(module, "gate_up_proj"):
        return "its weights in this version of transformers are not known"
    gating = state.get("_apply_gate", getattr(type(module), "_apply_gate", None))
    if gating is not None and not _is_from_interface(gating):
        return "it gates in a way of its own"
    name = getattr(state.get("config"), "_experts_implementation", None)
    if name not in _IMPLEMENTATIONS:
        return f"the model's experts implementation is {name}"
    return None


class Experts(Whole):
    operators = ("fused_moe",)

    @classmethod
    def objection(cls, module: Any) -> str | None:
        is_known = activation_of(module) is not None
        return unusual_layout(module) or (
            None if is_known else "its activation is not SiLU or GELU"
        )

    @classmethod
    def absorbed(cls, module: Any) -> dict[str, tuple[str, ...]]:
        return {"act_fn": cls.operators}

    def run(
        self, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor | None:
        x = hidden_states
        if not (is_inference(module, x, top_k_index, top_k_weights) and can_fuse(x)):
            return None
        activation = activation_of(module)
        # float64 is left to the original code, because `fused_moe` sums in float32.
        if x.itemsize > 4 or not activation or unusual_layout(module):
            return None
        weights = module.gate_up_proj, module.down_proj
        if any(each.dtype is not x.dtype for each in weights):
            return None
        if all(type(each) is QuantizedExperts for each in weights):
            weights = packed_form(weights[0]), packed_form(weights[1])
        elif any(type(each) not in PLAIN for each in weights):
            return None
        try:
            return ops.fused_moe(x, *weights, top_k_weights, top_k_index, activation)
        except REFUSALS:  # Expert parallelism gives absent experts an index too.
            return None
