"""The ATen operators that run our kernels. Each takes ATen's parameters, with CPU aliases.

A call that our operator would refuse, or compute in other dtypes, is left to ATen, which promotes
types and raises the errors that its callers expect.
"""

from typing import Any

import torch
from torch import Tensor

from infini import ops
from infini.integrations.device.fallback import Kernel

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _call(name: str, tensors: list[Any], *attributes: Any) -> Any:
    present = [tensor for tensor in tensors if tensor is not None]
    if not all(isinstance(t, Tensor) and t.dtype == present[0].dtype in _FLOATS for t in present):
        return NotImplemented
    return _attempt(name, *tensors, *attributes)


def _attempt(name: str, *arguments: Any) -> Any:
    function = getattr(ops, name, None)  # `INFINI_OPS_OPS` may leave the operator out.
    try:
        return NotImplemented if function is None else function._run_directly(*arguments)
    except (TypeError, ValueError, IndexError, NotImplementedError):
        return NotImplemented


def _elementwise(name: str, tensors: list[Any], *attributes: Any) -> Any:
    """Runs an elementwise operator. The result is laid out like the inputs, as in ATen, because a
    later `view` may rely on that."""
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        return NotImplemented
    if all(tensor.is_contiguous() for tensor in tensors):
        return _call(name, tensors, *attributes)
    if 0 in tensors[0].stride():
        return NotImplemented
    # If broadcasting makes the result larger than `out`, our operator refuses and ATen runs.
    out = torch.empty_like(tensors[0])
    return out if _call(name, tensors, *attributes, out) is None else NotImplemented


def _add(input: Tensor, other: Any, alpha: Any = 1) -> Any:
    if type(alpha) not in (int, float):
        return NotImplemented
    return _elementwise("add", [input, other], *([] if alpha == 1 else [alpha]))


def _product(rank: int) -> Kernel:
    def multiply(input: Tensor, other: Tensor) -> Any:
        fits = input.dim() == other.dim() == rank and input.shape[:-2] == other.shape[:-2]
        return _call("matmul", [input, other]) if fits else NotImplemented

    return multiply


def _addmm(addend: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    # An `alpha` of 0 is left to ATen, which then does not read the matrices.
    fits = a.dim() == b.dim() == 2 and alpha != 0
    return _call("gemm", [a, b, addend], alpha, beta, 0, 0) if fits else NotImplemented


def _softmax(input: Tensor, dim: int, half_to_float: bool) -> Any:
    return _call("softmax", [input], dim, torch.float32 if half_to_float else None)


def _rms_norm(
    input: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Any:
    if len(shape) != 1 or input.shape[-1:] != tuple(shape) or input.dtype not in _FLOATS:
        return NotImplemented
    if eps is None:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    return _call("rms_norm", [input, input.new_ones(shape) if weight is None else weight], eps)


def _embedding(weight: Tensor, ids: Tensor, *for_gradients: object) -> Any:
    return _attempt("embedding", ids, weight) if ids.is_signed() else NotImplemented


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if mask is not None and (is_causal or mask.dtype not in (torch.bool, query.dtype)):
        return NotImplemented
    attributes = (dropout_p, is_causal, scale, enable_gqa)
    return _attempt("scaled_dot_product_attention", query, key, value, mask, *attributes)


KERNELS: dict[str, Kernel] = {
    "add.Tensor": _add,
    "mul.Tensor": lambda input, other: _elementwise("mul", [input, other]),
    "mm": _product(2),
    "bmm": _product(3),
    "addmm": _addmm,
    "relu": lambda input: _elementwise("relu", [input]),
    "silu": lambda input: _elementwise("silu", [input]),
    "gelu": lambda input, approximate="none": _elementwise("gelu", [input], approximate),
    "_softmax": _softmax,
    "embedding": _embedding,
}
COMPOSITES: dict[str, Kernel] = {
    "linear": lambda input, weight, bias=None: _call("linear", [input, weight, bias]),
    "rms_norm": _rms_norm,
    "scaled_dot_product_attention": _attention,
    # On a device, torch would decompose these into fused cells that have no CPU kernel.
    "lstm.input": torch.ops.aten.lstm.input,
    "lstm_cell": torch.ops.aten.lstm_cell.default,
    "gru.input": torch.ops.aten.gru.input,
    "gru_cell": torch.ops.aten.gru_cell.default,
}
"""Kernels for composite operators, which torch would decompose before they reach a device."""
