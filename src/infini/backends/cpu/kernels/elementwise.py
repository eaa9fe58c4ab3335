"""Elementwise operators: one formula each."""

import math

from infini import jit
from infini.backends.cpu.drivers import mapping
from infini.backends.cpu.drivers.planners import elementwise, implements
from infini.backends.cpu.drivers.program import Program
from infini.core import dtypes
from infini.core.tensor import Tensor
from infini.jit import Value
from infini.jit.math import polynomial

EXP_EFFORT = 0.4

# The logarithm of the normal distribution's tail beyond x >= 0: minimax fits, weighted by about the
# root of the tail. Both fall for ever, so x needs no clamp. GELU is then within 7e-8, or 5e-6.
# fmt: off
_LOG_TAIL = (-math.log(2), -0.797891899, -0.318235646, -0.0365855543, 0.00517993394,
             -0.000306024671, -4.52002663e-05, 1.04740695e-05, -6.30414505e-07)
_LOG_TAIL_FAST = (-math.log(2), -0.797592766, -0.319487722, -0.0350390806, 0.00449581951,
                   -0.000265909684)
# fmt: on

_NEGATIVE_INFINITY_BITS = {
    dtypes.float16: -1 << 10,
    dtypes.bfloat16: -1 << 7,
    dtypes.float32: -1 << 23,
    dtypes.float64: -1 << 52,
}


@elementwise("add")
def add(input: Value, other: Value, alpha: Value | None) -> Value:
    if alpha is None:
        return input + other
    return jit.fma(other, alpha, input) if input.dtype.is_float else input + alpha * other


@elementwise("mul")
def mul(input: Value, other: Value) -> Value:
    return input * other


@implements("relu", in_place=["input"])
def relu(program: Program, input: Tensor, out: Tensor) -> None:
    infinity = _NEGATIVE_INFINITY_BITS.get(input.dtype)
    if infinity is not None:
        input, out = (x.reinterpret(dtypes.SIGNED_OF_BITS[x.dtype.bits]) for x in (input, out))
    if input.dtype.is_signed:
        mapping.map_elements(program, _relu_of_bits, out, input, infinity)
    else:
        mapping.copy(program, input, out)


def _relu_of_bits(bits: Value, negative_infinity: int | None) -> Value:
    """As signed integers, the negative floats follow -0, which is the least, and end at -inf."""
    is_negative = bits < 0 if negative_infinity is None else bits - 1 < negative_infinity
    return jit.select(is_negative, 0, bits)


@elementwise("sigmoid", EXP_EFFORT)
def sigmoid(input: Value, fast_math: bool) -> Value:
    return jit.sigmoid(input, fast_math)


@elementwise("silu", EXP_EFFORT)
def silu(input: Value, fast_math: bool) -> Value:
    return input / (1 + jit.exp(-input, fast_math))


@elementwise("gelu", EXP_EFFORT)
def gelu(input: Value, approximate: str, fast_math: bool) -> Value:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u).
        slope = -2 * math.sqrt(2 / math.pi)
        exponent = input * jit.fma(input * input, 0.044715 * slope, slope)
        return input / (1 + jit.exp(exponent, fast_math))
    if input.dtype is dtypes.float64:
        return 0.5 * input * jit.erfc(input * -math.sqrt(0.5))
    log_tail = polynomial(abs(input), _LOG_TAIL_FAST if fast_math else _LOG_TAIL)
    tail = jit.exp(log_tail, fast_math, never_positive=True)
    return input * jit.select(input < 0, tail, 1 - tail)


@elementwise("swiglu", EXP_EFFORT)
def swiglu(gate: Value, input: Value, fast_math: bool) -> Value:
    return silu(gate, fast_math) * input


def _geglu(gate: Value, input: Value, approximate: str, fast_math: bool) -> Value:
    return gelu(gate, approximate, fast_math) * input


def _on_halves(operator: str, formula: mapping.Formula, *options: str) -> None:
    @implements(operator)
    def plan(program: Program, input: Tensor, out: Tensor) -> None:
        width = out.shape[-1]
        halves = input.narrow(-1, 0, width), input.narrow(-1, width, width)
        mapping.map_elements(program, formula, out, *halves, *options, effort=EXP_EFFORT)


_on_halves("silu_and_mul", swiglu)
_on_halves("gelu_and_mul", _geglu, "none")
_on_halves("gelu_tanh_and_mul", _geglu, "tanh")
