"""Activations, plain and gated."""

import math
from collections.abc import Callable
from typing import Any

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Arguments, Tolerance, alias, contract
from infini.core.tensor import Tensor

_GELU_TOLERANCE = Tolerance(1e-5, 1e-3, 1e-2)
_SWIGLU_TOLERANCE = Tolerance(1e-7, 1e-3, (1e-2, 5e-3))


@contract("input, out", tested_dtypes=(*dtypes.FLOATS, *dtypes.INTEGERS))
def relu(input: Tensor, out: Tensor) -> None:
    """`out = max(input, 0)`, for floats and integers. NaN and a negative zero stay as they are."""
    checks.dtype_in(input, dtypes.REALS)
    checks.output(out, input.shape, input.dtype)


relu.formula(lambda torch, input: torch.relu(input) if input.is_signed() else input)
alias("relu_infinilm", relu)


@contract("input, out", tolerance=Tolerance(1e-6, 1e-3, (1e-2, 5e-3)))
def sigmoid(input: Tensor, out: Tensor) -> None:
    """`out = 1 / (1 + exp(-input))`."""
    checks.float_like(input, out)


sigmoid.formula(lambda torch, input: torch.sigmoid(input))
alias("sigmoid_infinilm", sigmoid, tolerance=Tolerance(1e-7, 1e-3, 1e-2))


@contract("input, out", tolerance=Tolerance(2e-6, 1e-3, (1e-2, 5e-3)))
def silu(input: Tensor, out: Tensor) -> None:
    """`out = input * sigmoid(input)`."""
    checks.float_like(input, out)


silu.formula(lambda torch, input: torch.nn.functional.silu(input))


@contract("input, approximate: str = 'none', out", tolerance=_GELU_TOLERANCE)
def gelu(input: Tensor, approximate: str, out: Tensor) -> None:
    """`out = x * (1 + erf(x / sqrt(2))) / 2` for `x = input`, if `approximate` is `"none"`.

    With `"tanh"`, `tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))` takes the place of the `erf`.
    """
    checks.one_of("approximate", approximate, ("none", "tanh"))
    checks.float_like(input, out)


@gelu.formula
def _gelu(torch: Any, input: Any, approximate: str) -> Any:
    return torch.nn.functional.gelu(input, approximate=approximate)


@contract("input, approximate: str, out", tolerance=_GELU_TOLERANCE, replacement="gelu")
def gelu_infinilm(input: Tensor, approximate: str, out: Tensor) -> None:
    """`gelu` with `erf`. `approximate` is `"none"` or `""`, which mean the same."""
    checks.one_of("approximate", approximate, ("none", ""))
    checks.float_like(input, out)


@gelu_infinilm.adapts_to(gelu)
def _as_exact_gelu(input: Tensor, out: Tensor) -> Arguments:
    return {"input": input, "approximate": "none", "out": out}


alias(
    "gelutanh_infinilm",
    gelu,
    "input, out",
    implied={"approximate": "tanh"},
    doc='`gelu` with `approximate="tanh"`.',
)


def _check_gated(input: Tensor, out: Tensor) -> None:
    checks.floats(input)
    checks.rank(input, 1, math.inf)
    checks.require(input.shape[-1] % 2 == 0, "input", "an even last axis", f"shape {input.shape}")
    checks.output(out, (*input.shape[:-1], input.shape[-1] // 2), input.dtype)


def _gated(activation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def formula(torch: Any, input: Any) -> Any:
        width = input.shape[-1] // 2
        return activation(torch, input[..., :width]) * input[..., width:]

    return formula


@contract("input, out", tolerance=_SWIGLU_TOLERANCE)
def silu_and_mul(input: Tensor, out: Tensor) -> None:
    """`out = silu(input[..., :d]) * input[..., d:]`, for an input whose last axis is `2 * d`."""
    _check_gated(input, out)


silu_and_mul.formula(_gated(lambda torch, gate: torch.nn.functional.silu(gate)))
alias("silu_and_mul_infinilm", silu_and_mul, tolerance=Tolerance(1e-6, 1e-3, 1e-2))


@contract("input, gate, out", tolerance=_SWIGLU_TOLERANCE, replacement="silu_and_mul")
def swiglu(input: Tensor, gate: Tensor, out: Tensor) -> None:
    """`out = input * silu(gate)`, for tensors of one shape. The gate comes second."""
    checks.float_like(input, out)
    checks.same_dtype(input, gate)
    checks.shape(gate, input.shape, like=input)


swiglu.formula(lambda torch, input, gate: torch.nn.functional.silu(gate) * input)


@contract("input, out", tolerance=_GELU_TOLERANCE)
def gelu_and_mul(input: Tensor, out: Tensor) -> None:
    """`out = gelu(input[..., :d], "none") * input[..., d:]`, as in vLLM.

    The last axis of `input` is `2 * d`.
    """
    _check_gated(input, out)


@contract("input, out", tolerance=_GELU_TOLERANCE)
def gelu_tanh_and_mul(input: Tensor, out: Tensor) -> None:
    """`out = gelu(input[..., :d], "tanh") * input[..., d:]`, as in vLLM.

    The last axis of `input` is `2 * d`.
    """
    _check_gated(input, out)


gelu_and_mul.formula(_gated(lambda torch, gate: _gelu(torch, gate, "none")))
gelu_tanh_and_mul.formula(_gated(lambda torch, gate: _gelu(torch, gate, "tanh")))
