"""Linear layers and embeddings on packed weights."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from infini import ops
from infini.formats.packed import PackedWeight
from infini.integrations.acceleration.quantized import QuantizedWeight
from infini.integrations.vllm.steps import run
from infini.quantization import quantize

FLOAT_FORMATS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


def multiply(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    out = torch.empty((*x.shape[:-1], weight.rows), dtype=x.dtype)
    run(ops.quantized_linear, x, weight, bias, out=out)
    return out


def stand_in(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """Returns a parameter with the packed weight's values, for models that read `layer.weight`."""
    tensor = QuantizedWeight(weight.data, (weight.format, *weight.shape, False), dtype)
    return torch.nn.Parameter(tensor, requires_grad=False)


def pack_floats(layer: torch.nn.Module, remove_weight: bool) -> None:
    """Gives an unquantised layer the `cpu_linear` that vLLM calls for its product."""
    weight: Tensor = layer.weight  # type: ignore[assignment]
    product: Callable[..., Tensor] = torch.nn.functional.linear
    if weight.ndim == 2 and weight.dtype in FLOAT_FORMATS and not weight.is_meta:
        packed = quantize(weight.detach(), FLOAT_FORMATS[weight.dtype])
        product = functools.partial(_multiply_packed, packed)
        if remove_weight:
            layer.weight = stand_in(packed, weight.dtype)
    layer.cpu_linear = product  # type: ignore[assignment]


def _multiply_packed(packed: PackedWeight, x: Tensor, _: Tensor, bias: Tensor | None) -> Tensor:
    return multiply(x, packed, bias)
