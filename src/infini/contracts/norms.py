"""Normalisation over the last axis. A weight may have any float dtype."""

import math
from typing import Any

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Tolerance, contract
from infini.core.errors import Declined
from infini.core.tensor import Tensor

_TOLERANCE = Tolerance((1e-5, 2e-5), (2e-3, 1e-3), (1.5e-2, 1e-2))


def _check_rows(input: Tensor, *per_column: Tensor | None) -> None:
    checks.floats(input, *per_column)
    checks.rank(input, 1, math.inf)
    for tensor in per_column:
        checks.shape(tensor, input.shape[-1:], like=input)


def _machine_epsilon(input: Tensor) -> float:
    """Returns the epsilon of the dtype that the norm computes in, which is torch's default."""
    return 2.0**-52 if input.dtype is dtypes.float64 else 2.0**-23


@contract(
    "input, weight, out",
    "input, weight, eps: float, out",
    fallback="input, weight?, eps: float?, out",
    implied={"eps": 1e-6},
    computed={"eps": _machine_epsilon},
    tolerance=_TOLERANCE,
)
def rms_norm(input: Tensor, weight: Tensor | None, out: Tensor) -> None:
    """`out = input / sqrt(mean(input ** 2) + eps) * weight`, over the last axis, rounded once.

    No `weight` means 1, and a `weight` may have another float dtype.

    A call with a `weight` and no `eps` is the first form, where `eps` is 1e-6. So is
    `rms_norm(input, weight, None)`, whose `None` is `out`. In the third form, as in
    `rms_norm(input)` or with `eps=None`, no `eps` means what it does in torch: the machine epsilon
    of float32, or of float64 for such an `input`.
    """
    _check_rows(input, weight)
    checks.output(out, input.shape, input.dtype)


def _check_residual(input: Tensor, residual: Tensor, weight: Tensor | None) -> None:
    _check_rows(input, weight)
    checks.shape(residual, input.shape, like=input)


def _decline_wider_residual(call: Any) -> None:
    """Declines a residual of another dtype than `input`, since providers' adapters assume one."""
    if call.arguments["residual"].dtype is not call.arguments["input"].dtype:
        raise Declined("`residual` has another dtype than `input`")


@contract(
    "input: inout, residual: inout, weight?, epsilon: float",
    tolerance=_TOLERANCE,
    check_for_providers=_decline_wider_residual,
)
def fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor | None) -> None:
    """Sets `residual += input`, and then `input = rms_norm(residual, weight, epsilon)`.

    `residual` has the dtype of `input`, or is float32 beside a 16-bit `input`. The norm sees the
    sum as rounded to the dtype of `residual`. No `weight` means 1.
    """
    _check_residual(input, residual, weight)
    if not (input.dtype in dtypes.HALVES and residual.dtype is dtypes.float32):
        checks.same_dtype(input, residual)


@contract(
    "input, residual, weight, eps: float?, out, residual_out: out",
    "input, residual, weight, out, residual_out: out",
    implied={"eps": 1e-6},
    tolerance=_TOLERANCE,
    replacement="fused_add_rms_norm",
)
def add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, out: Tensor, residual_out: Tensor
) -> None:
    """`residual_out = input + residual`, and then `out = rms_norm(residual_out, weight, eps)`.

    The norm sees the sum as rounded to the dtype. No `eps` means 1e-6.
    """
    _check_residual(input, residual, weight)
    checks.same_dtype(input, residual)
    checks.output(out, input.shape, input.dtype)
    checks.output(residual_out, input.shape, input.dtype)


@contract("input, weight?, bias?, eps: float = 1e-5, out", tolerance=_TOLERANCE)
def layer_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, out: Tensor) -> None:
    """`out = (input - mean) / sqrt(variance + eps) * weight + bias`, over the last axis.

    The variance is the mean of the squared deviations, as in torch. No `weight` means 1 and no
    `bias` 0; each may have another float dtype.
    """
    _check_rows(input, weight, bias)
    checks.output(out, input.shape, input.dtype)
