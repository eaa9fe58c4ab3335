"""A linear layer fused with the activation, gate and residual that follow it, as an epilogue."""

# mypy: disable-error-code="no-any-return"
import functools
from typing import Any

from torch import Tensor

from infini import ops
from infini.backends import REGISTRY
from infini.contracts import checks, products
from infini.contracts.packed import ACTIVATIONS
from infini.core import signatures, tensor
from infini.core.contract import Contract
from infini.dispatch import surface
from infini.formats.packed import PackedWeight
from infini.integrations.acceleration.quantized import QuantizedWeight, packed_form

FUSED = "fused_linear"
"""`quantized_linear`'s long form for float weights. It has only a CPU kernel, and is not public."""


def _check(
    input: tensor.Tensor,
    weight: tensor.Tensor,
    bias: tensor.Tensor | None,
    activation: str | None,
    gate: tensor.Tensor | None,
    residual: tensor.Tensor | None,
    out: tensor.Tensor,
) -> None:
    checks.floats(input, gate, residual)
    checks.one_of("activation", activation, (None, *ACTIVATIONS))
    products.linear.check(input, weight, bias, out)
    for each in (gate, residual):
        checks.shape(each, (*input.shape[:-1], weight.shape[0]))


@functools.cache
def fused_linear() -> Any:
    signature = signatures.parse("input, weight, bias?, activation: str?, gate?, residual?, out")
    return surface.make_function(REGISTRY, Contract(FUSED, [signature], _check))


def is_available(operator: str) -> bool:
    return REGISTRY.selects(FUSED, 0) if operator == FUSED else hasattr(ops, operator)


def product(
    x: Tensor,
    weight: Any,
    bias: Tensor | None,
    is_transposed: bool,
    activation: str | None,
    gate: Tensor | None,
    residual: Tensor | None,
    on_the_left: tuple[str, ...] = (),
) -> Tensor:
    """Returns `activation(x @ weight.T + bias) * gate + residual`."""
    for other in (gate, residual):
        # torch would broadcast the other tensor, or may give the result its layout.
        if other is not None and not (
            other.shape == (*x.shape[:-1], weight.shape[is_transposed]) and other.is_contiguous()
        ):
            out = product(x, weight, bias, is_transposed, activation, None, None)
            if gate is not None:
                out = gate * out if "gate" in on_the_left else out * gate
            if residual is not None:
                out = residual + out if "residual" in on_the_left else out + residual
            return out
    if type(weight) is QuantizedWeight and weight.form[3] == is_transposed:
        weight = packed_form(weight)
    else:
        weight = weight.dequantize() if type(weight) is QuantizedWeight else weight
        weight = weight.t() if is_transposed else weight
    operator, *arguments = call_of(x, weight, bias, activation, gate, residual)
    return operator(*arguments)


def call_of(
    x: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None,
    activation: str | None,
    gate: Tensor | None,
    residual: Tensor | None,
) -> tuple[Any, ...]:
    """Returns the operator for such a product and its arguments, which `out` may follow."""
    if type(weight) is PackedWeight:
        return ops.quantized_linear, x, weight, bias, activation, gate, residual
    if activation is None and gate is None and residual is None:
        return ops.linear, x, weight, bias
    return fused_linear(), x, weight, bias, activation, gate, residual
