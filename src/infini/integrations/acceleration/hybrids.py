"""Replacements for the modules around the recurrent layers of Qwen3.5 and Granite 4."""

# mypy: disable-error-code="no-any-return"
from typing import Any

from torch import Tensor

from infini import ops
from infini.integrations.acceleration import attention, blocks
from infini.integrations.acceleration.layers import Silu
from infini.integrations.acceleration.replacement import (
    REFUSALS,
    Unary,
    apply,
    can_fuse,
    unhooked,
)


class GatedAttention(blocks.NormedAttention):
    """Qwen3.5's attention, whose `q_proj` gives each head's query and then its output's gate."""

    operators = (*blocks.Attention.operators, "sigmoid", "mul")
    is_gated = True

    @classmethod
    def on_accelerator(cls, module: Any) -> tuple[str, ...]:
        return attention.ON_ACCELERATOR


HybridLayer = blocks.DecoderLayer
"""Older pickles name this class."""


def _lacks_silu(activation: Any) -> str | None:
    is_silu = type(vars(activation).get("forward")) is Silu
    return None if is_silu else "its activation is not SiLU"


class JoinedMlp(Unary):
    """Granite's MLP, whose first projection gives the gate and then what it multiplies."""

    operators = ("silu_and_mul",)

    @classmethod
    def objection(cls, module: Any) -> str | None:
        return _lacks_silu(module.activation)

    @classmethod
    def on_accelerator(cls, module: Any) -> tuple[str, ...]:
        return cls.operators

    @classmethod
    def absorbed(cls, module: Any) -> dict[str, tuple[str, ...]]:
        return {"activation": cls.operators}

    def serve(self, module: Any, x: Tensor) -> Tensor | None:
        return self.compute(module, x) if can_fuse(x) else None

    def compute(self, module: Any, x: Tensor) -> Tensor | None:
        children = module._modules
        if "activation" not in children or type(unhooked(children["activation"])) is not Silu:
            return None
        both = apply(children["input_linear"], x)
        if type(both) is not Tensor:
            return None
        try:
            gated = ops.silu_and_mul(both)
        except REFUSALS:
            return None
        return apply(children["output_linear"], gated)
