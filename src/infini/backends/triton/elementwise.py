"""Elementwise operators: one formula each."""

from typing import Any

import triton
import triton.language as tl

from infini.backends.triton import mapping
from infini.backends.triton.language import divide, fma
from infini.backends.triton.planners import elementwise, implements
from infini.backends.triton.program import Program
from infini.core.tensor import Tensor


@elementwise("add")
@triton.jit
def add(input, other, alpha):
    if alpha is None:
        total = input + other
    elif input.dtype.is_floating():
        total = fma(other, alpha, input)
    else:
        total = input + alpha * other
    return total


@elementwise("mul")
@triton.jit
def mul(input, other):
    return input * other


@elementwise("relu")
@triton.jit
def relu(input):
    return tl.where(input < 0, 0, input)


@triton.jit
def _times_sigmoid(factor, x, fast_math: tl.constexpr):
    denominator = 1 + tl.exp(-x)
    return factor / denominator if fast_math else divide(factor, denominator)


@elementwise("sigmoid")
@triton.jit
def sigmoid(input, fast_math: tl.constexpr):
    return _times_sigmoid(tl.full(input.shape, 1, input.dtype), input, fast_math)


@elementwise("silu")
@triton.jit
def silu(input, fast_math: tl.constexpr):
    return _times_sigmoid(input, input, fast_math)


@elementwise("gelu")
@triton.jit
def gelu(input, approximate: tl.constexpr):
    # A bare literal would be rounded to float32 by older Tritons.
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u).
        slope = tl.full((), 1.5957691216057308, input.dtype)
        cubic = tl.full((), 0.044715, input.dtype)
        result = _times_sigmoid(input, slope * input * (1 + cubic * input * input), True)
    else:
        result = 0.5 * input * (1 + tl.erf(input * tl.full((), 0.7071067811865476, input.dtype)))
    return result


@elementwise("swiglu")
@triton.jit
def swiglu(gate, input, fast_math: tl.constexpr):
    return silu(gate, fast_math) * input


@triton.jit
def _geglu(gate, input, approximate: tl.constexpr):
    return gelu(gate, approximate) * input


def _on_halves(operator: str, formula: Any, *options: str) -> None:
    @implements(operator)
    def plan(program: Program, input: Tensor, out: Tensor) -> None:
        width = out.shape[-1]
        halves = input.narrow(-1, 0, width), input.narrow(-1, width, width)
        mapping.map_elements(program, formula, out, *halves, *options)


_on_halves("silu_and_mul", swiglu)
_on_halves("gelu_and_mul", _geglu, "none")
_on_halves("gelu_tanh_and_mul", _geglu, "tanh")
