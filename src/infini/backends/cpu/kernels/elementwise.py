"""Elementwise operators, from the formulas of `lang/formulas.py`."""

import functools

from infini import jit
from infini.backends.cpu.drivers import mapping
from infini.backends.cpu.drivers.formulas import map_formula
from infini.backends.cpu.drivers.planners import implements, register
from infini.backends.cpu.drivers.program import Program
from infini.core import dtypes
from infini.core.contract import named_parameters
from infini.core.tensor import Tensor
from infini.jit import Value
from infini.lang import formulas
from infini.lang.graphs import Formula

_NEGATIVE_INFINITY_BITS = {
    dtypes.float16: -1 << 10,
    dtypes.bfloat16: -1 << 7,
    dtypes.float32: -1 << 23,
    dtypes.float64: -1 << 52,
}


def _map_halves(formula: Formula, program: Program, input: Tensor, out: Tensor) -> None:
    width = out.shape[-1]
    map_formula(formula, program, out, input.narrow(-1, 0, width), input.narrow(-1, width, width))


for _name, _formula in formulas.ELEMENTWISE.items():
    _names = named_parameters(_formula) or ()
    register(_name, functools.partial(map_formula, _formula), ("out", *_names), in_place=_names)
for _name, _formula in formulas.GATED.items():
    register(_name, functools.partial(_map_halves, _formula), ("input", "out"))


@implements("relu", in_place=["input"])
def relu(program: Program, input: Tensor, out: Tensor) -> None:
    """Computes ReLU on the raw bits instead of by formula, so 16-bit floats need no conversion."""
    infinity = _NEGATIVE_INFINITY_BITS.get(input.dtype)
    if infinity is not None:
        input, out = (x.reinterpret(dtypes.SIGNED_OF_BITS[x.dtype.bits]) for x in (input, out))
    if input.dtype.is_signed:
        mapping.map_elements(program, _relu_of_bits, out, input, infinity)
    else:
        mapping.copy(program, input, out)


def _relu_of_bits(bits: Value, negative_infinity: int | None) -> Value:
    """Applies ReLU to integers, or to floats that are viewed as signed integers. In that view -0 is
    the smallest value, and the negative floats follow it up to -inf. So -0 and NaN are kept."""
    is_negative = bits < 0 if negative_infinity is None else bits - 1 < negative_infinity
    return jit.select(is_negative, 0, bits)
