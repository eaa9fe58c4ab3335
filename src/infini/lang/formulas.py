"""The formulas of our own elementwise operators, for the CPU and for accelerators alike."""

import math
from typing import TypeVar

from infini.lang import functions
from infini.lang.graphs import Formula
from infini.lang.values import Value

_Formula = TypeVar("_Formula", bound=Formula)
ELEMENTWISE: dict[str, Formula] = {}
"""By operator. A formula takes the operator's parameters that it names."""
GATED: dict[str, Formula] = {}
"""By operator. A formula takes the two halves of the last axis of `input`."""


def elementwise(formula: _Formula) -> _Formula:
    ELEMENTWISE[formula.__name__] = formula
    return formula


def gated(formula: _Formula) -> _Formula:
    GATED[formula.__name__] = formula
    return formula


@elementwise
def add(input: Value, other: Value, alpha: Value | None) -> Value:
    return input + other if alpha is None else functions.fma(other, alpha, input)


@elementwise
def mul(input: Value, other: Value) -> Value:
    return input * other


@elementwise
def relu(input: Value) -> Value:
    return functions.where(input < 0, 0, input)


@elementwise
def sigmoid(input: Value) -> Value:
    return functions.sigmoid(input)


@elementwise
def silu(input: Value) -> Value:
    return input / (1 + functions.exp(-input))


@elementwise
def gelu(input: Value, approximate: str) -> Value:
    if approximate == "none":
        return input * functions.normal_cdf(input)
    slope = -2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u).
    return input / (1 + functions.exp(input * functions.fma(input**2, 0.044715 * slope, slope)))


@elementwise
def swiglu(gate: Value, input: Value) -> Value:
    return silu(gate) * input


@gated
def silu_and_mul(gate: Value, input: Value) -> Value:
    return swiglu(gate, input)


@gated
def gelu_and_mul(gate: Value, input: Value) -> Value:
    return gelu(gate, "none") * input


@gated
def gelu_tanh_and_mul(gate: Value, input: Value) -> Value:
    return gelu(gate, "tanh") * input


# The operators below promote their operands, so each back end has a planner for them.


def sub(input: Value, other: Value, alpha: Value) -> Value:
    return functions.fma(other, -alpha, input)


def div(input: Value, other: Value) -> Value:
    return input / other


def where(condition: Value, input: Value, other: Value) -> Value:
    return functions.where(condition, input, other)
