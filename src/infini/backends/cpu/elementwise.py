"""Elementwise operators: one formula each."""

from infini import jit
from infini.backends.cpu.mapping import Formula, map_elements
from infini.backends.cpu.planners import elementwise, implements
from infini.backends.cpu.program import Program
from infini.core.tensor import Tensor
from infini.jit import Value

EXP_EFFORT = 0.4


@elementwise("add")
def add(input: Value, other: Value, alpha: Value | None) -> Value:
    if alpha is None:
        return input + other
    return jit.fma(other, alpha, input) if input.dtype.is_float else input + alpha * other


@elementwise("mul")
def mul(input: Value, other: Value) -> Value:
    return input * other


@elementwise("silu", EXP_EFFORT)
def silu(input: Value, rough: bool) -> Value:
    return input / (1 + jit.exp(-input, rough))


def _gated(operator: str, activation: Formula) -> None:
    def formula(gate: Value, up: Value, rough: bool) -> Value:
        return activation(gate, rough=rough) * up

    @implements(operator)
    def plan(program: Program, input: Tensor, out: Tensor) -> None:
        width = out.shape[-1]
        gate, up = input.narrow(-1, 0, width), input.narrow(-1, width, width)
        map_elements(program, formula, out, gate, up, effort=EXP_EFFORT)


_gated("silu_and_mul", silu)
