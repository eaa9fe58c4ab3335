"""Our operators for those of torch's that models call between layers, such as a residual's sum.

A recorded step that has none of torch's left is one run in C. Each gives the same bits as torch's.
"""

from typing import Any

import torch
from torch import Tensor

from infini import ops

_ATEN: Any = torch.ops.aten
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_PAIRS = {
    _ATEN.add.Tensor: ops.add,
    _ATEN.add_.Tensor: ops.add,
    _ATEN.mul.Tensor: ops.mul,
    _ATEN.mul_.Tensor: ops.mul,
}
_COPIES = (_ATEN.clone.default, _ATEN._to_copy.default)


def operator_call(
    function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], results: dict[int, Tensor]
) -> tuple[Any, ...] | None:
    """Returns an operator and its arguments, which do what the call does and fill its `results`."""
    if not (arguments and _is_float(first := arguments[0])):
        return None
    out = results.get(0, first)
    if function in _COPIES and _is_float(out):
        return ops.cast, first, out
    if function is _ATEN.embedding.default:
        return ops.embedding, arguments[1], first, out
    if function not in _PAIRS or keywords:
        return None
    operator, other = _PAIRS[function], arguments[1]
    if _is_float(other) and first.dtype == other.dtype and (results or _are_apart(first, other)):
        return operator, first, other, out
    # torch rounds a number to 16 bits before it adds it, and our operator does not.
    rounds_alike = operator is ops.mul or first.dtype is torch.float32
    return (operator, first, other, out) if type(other) is float and rounds_alike else None


def _is_float(value: object) -> bool:
    is_plain = type(value) is Tensor or type(value) is torch.nn.Parameter
    return is_plain and isinstance(value, Tensor) and value.dtype in _FLOATS


def _are_apart(first: Tensor, other: Tensor) -> bool:
    return first.untyped_storage().data_ptr() != other.untyped_storage().data_ptr()
