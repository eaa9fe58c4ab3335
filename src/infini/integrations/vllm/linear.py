"""Linear layers and embeddings on packed weights. This module needs torch and not vLLM."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from infini import ops
from infini.formats.packed import PackedWeight
from infini.integrations.acceleration.quantized import QuantizedWeight, _ReadOnly
from infini.integrations.vllm.steps import run
from infini.quantization import dequantize, quantize

FLOAT_FORMATS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


def multiply(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    out = torch.empty((*x.shape[:-1], weight.rows), dtype=x.dtype, device="cpu")
    run(ops.quantized_linear, x, weight, bias, out=out)
    return out


def multiply_parts(parts: Sequence[PackedWeight], x: Tensor, bias: Tensor | None) -> Tensor:
    """Multiplies `x` by a weight whose `parts` are stacked along the rows. Any columns of a part
    that `x` lacks are padding."""
    if len(parts) == 1:
        return multiply(_padded(x, parts[0]), parts[0], bias)
    sizes = [part.rows for part in parts]
    out = torch.empty((*x.shape[:-1], sum(sizes)), dtype=x.dtype, device="cpu")
    biases = [None] * len(parts) if bias is None else bias.split_with_sizes(sizes)
    for part, own_bias, own_out in zip(parts, biases, out.split_with_sizes(sizes, -1), strict=True):
        run(ops.quantized_linear, _padded(x, part), part, own_bias, out=own_out)
    return out


def _padded(x: Tensor, weight: PackedWeight) -> Tensor:
    missing = weight.columns - x.shape[-1]
    return torch.nn.functional.pad(x, (0, missing)) if missing > 0 else x


def _product(parts: Sequence[PackedWeight], x: Tensor, _: Tensor, bias: Tensor | None) -> Tensor:
    return multiply_parts(parts, x, bias)


def look_up(table: PackedWeight, ids: Tensor, dtype: torch.dtype) -> Tensor:
    out = torch.empty((*ids.shape, table.columns), dtype=dtype, device="cpu")
    run(ops.quantized_embedding, ids, table, out)
    return out


def install(layer: Any, parts: Sequence[PackedWeight]) -> None:
    """Puts packed weights in the place of the layer's own."""
    shape, dtype = layer.weight.shape, layer.weight.dtype
    layer.packed = parts
    layer.cpu_linear = functools.partial(_product, parts)
    if parts[0].shape == shape and parts[0].order is None:
        layer.weight = stand_in(parts[0], dtype)
    else:
        layer.weight = torch.nn.Parameter(_Stacked(parts[0].data, parts, shape, dtype), False)


def stand_in(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """Returns a parameter with the packed weight's values, for models that read `layer.weight`."""
    tensor = QuantizedWeight(weight.data, (weight.format, *weight.shape, False), dtype)
    return torch.nn.Parameter(tensor, requires_grad=False)


class _Stacked(_ReadOnly):
    """A stand-in for a weight whose parts differ in format, or have their own column order."""

    parts: Sequence[PackedWeight]

    def __new__(
        cls, held: Tensor, parts: Sequence[PackedWeight], shape: Any, dtype: torch.dtype
    ) -> Any:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=held.device)
        self.held, self.parts = held, parts
        return self

    def _arguments(self) -> tuple[Any, ...]:
        return self.parts, self.shape, self.dtype

    def dequantize(self) -> Tensor:
        return torch.cat([dequantize(part)[:, : self.shape[1]] for part in self.parts]).to(
            self.dtype
        )

    def _shortcut(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        is_same = function is torch.ops.aten.detach.default
        return _Stacked(self.held, *self._arguments()) if is_same else None


def pack_floats(layer: Any, remove_weight: bool) -> None:
    """Gives an unquantised layer the `cpu_linear` that vLLM calls for its product."""
    weight = layer.weight
    if isinstance(weight, _ReadOnly) and hasattr(layer, "packed"):
        layer.cpu_linear = functools.partial(_product, layer.packed)
    elif weight.ndim != 2 or weight.dtype not in FLOAT_FORMATS or weight.is_meta:
        layer.cpu_linear = torch.nn.functional.linear
    else:
        parts = [quantize(weight.detach(), FLOAT_FORMATS[weight.dtype])]
        layer.cpu_linear = functools.partial(_product, parts)
        if remove_weight:
            install(layer, parts)
