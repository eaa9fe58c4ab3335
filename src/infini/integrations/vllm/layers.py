"""Norms, activations and rotations in sections. Importing this module registers them with vLLM."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm import ir
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers import activation, layernorm
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding

from infini import ops
from infini.integrations.vllm.steps import run


def _is_whole_row(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return variance_size is None and (weight is None or weight.shape == x.shape[-1:])


def _is_like_residual(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    is_alike = x.dtype == x_residual.dtype and x.shape == x_residual.shape
    return is_alike and _is_whole_row(x, weight, epsilon, variance_size)


def _like(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="cpu")


@ir.ops.rms_norm.register_impl("infini", supports_args=_is_whole_row)
def _rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    run(ops.rms_norm, x, weight, epsilon, out=(out := _like(x)))
    return out


@ir.ops.fused_add_rms_norm.register_impl("infini", supports_args=_is_like_residual, inplace=True)
def _fused_add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    run(ops.fused_add_rms_norm, x, x_residual, weight, epsilon)
    return x, x_residual


def elementwise(
    operator: Callable[..., object], x: Tensor, *options: object, **named: object
) -> Tensor:
    """Calls an operator whose result is like `x`."""
    run(operator, x, *options, **named, out=(out := _like(x)))
    return out


def _gated(operator: Callable[..., object], x: Tensor) -> Tensor:
    out = torch.empty((*x.shape[:-1], x.shape[-1] // 2), dtype=x.dtype, device="cpu")
    run(operator, x, out=out)
    return out


def _gelu_and_mul(layer: Any, x: Tensor) -> Tensor:
    return _gated(ops.gelu_tanh_and_mul if layer.approximate == "tanh" else ops.gelu_and_mul, x)


def _layer_norm(layer: Any, x: Tensor) -> Tensor:
    return elementwise(ops.layer_norm, x, layer.weight, layer.bias, layer.eps)


def _linear(layer: Any, x: Tensor) -> Tensor:
    out = torch.empty((*x.shape[:-1], layer.weight.shape[0]), dtype=x.dtype, device="cpu")
    run(ops.linear, x, layer.weight, layer.bias, out=out)
    return out


def _rotate_in_sections(
    layer: Any, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Any = None
) -> Any:
    """Applies multimodal RoPE. As on a GPU, the kernel works in place and ignores `offsets`."""
    if layer.mrope_section and len(layer.mrope_section) != 3:
        return layer.forward_native(positions, query, key)
    run(
        ops.rotary_embedding,
        *(positions, query, key, layer.cos_sin_cache, layer.head_size, layer.is_neox_style),
        mrope_section=layer.mrope_section or None,
        mrope_interleaved=bool(layer.mrope_section and layer.mrope_interleaved),
    )
    return query, key


_Forward = Callable[..., Any]
_CUSTOM_OPS: dict[Any, _Forward] = {
    activation.SiluAndMul: lambda _, x: _gated(ops.silu_and_mul, x),
    activation.GeluAndMul: _gelu_and_mul,
    activation.GELU: lambda _, x: elementwise(ops.gelu, x, "none"),
    activation.GELUTanh: lambda _, x: elementwise(ops.gelu, x, "tanh"),
    activation.NewGELU: lambda _, x: elementwise(ops.gelu, x, "tanh"),
    activation.FastGELU: lambda _, x: elementwise(ops.gelu, x, "tanh"),
    layernorm.LayerNorm: _layer_norm,
    MRotaryEmbedding: _rotate_in_sections,
}
_TORCH_MODULES: dict[type, _Forward] = {
    nn.GELU: lambda layer, x: elementwise(ops.gelu, x, layer.approximate),
    nn.SiLU: lambda _, x: elementwise(ops.silu, x),
    nn.LayerNorm: _layer_norm,
    nn.Linear: _linear,
}

for _original, _forward in _CUSTOM_OPS.items():
    _ours = type(_original.__name__, (_original,), {"forward_cpu": _forward})
    CustomOp.register_oot(_ours, name=_original.__name__)
    _ours.name = _original.name  # type: ignore[attr-defined]  # `custom_ops` goes by this.


def replace_torch_modules(model: nn.Module) -> None:
    """Gives torch's own modules in the model our `forward`. Many of vLLM's models use such modules,
    for which vLLM has no extension point."""
    for module in model.modules():
        forward = _TORCH_MODULES.get(type(module))
        is_plain = len(getattr(module, "normalized_shape", (1,))) == 1
        if forward and is_plain and not getattr(module, "inplace", False):
            vars(module).setdefault("forward", functools.partial(forward, module))
