"""Elementwise operators, from the formulas of `lang/formulas.py`."""

from typing import Any

import triton
import triton.language as tl

from infini.backends.triton import mapping
from infini.backends.triton.formulas import inlined
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program
from infini.core import dtypes
from infini.core.contract import named_parameters
from infini.core.errors import Declined
from infini.core.tensor import Tensor
from infini.lang import formulas
from infini.lang.graphs import Formula

sigmoid, silu, _relu = map(inlined, (formulas.sigmoid, formulas.silu, formulas.relu))
_exact_gelu, _tanh_gelu = (inlined(formulas.gelu, kind) for kind in ("none", "tanh"))


@triton.jit
def relu(input):
    return _relu(input, False)


@triton.jit
def gelu(input, approximate: tl.constexpr):
    return _tanh_gelu(input, True) if approximate == "tanh" else _exact_gelu(input, True)


def _on_elements(operator: str, formula: Formula) -> None:
    names = named_parameters(formula) or ()

    @implements(operator, in_place=names)
    def plan(program: Program, out: Tensor, **arguments: Any) -> None:
        if out.dtype is dtypes.bool_:
            raise Declined("the tensors are bool")
        operands, config = [arguments[name] for name in names], arguments.get("config")
        mapping.map_elements(program, formula, out, *operands, fast_math=True, config=config)


def _on_halves(operator: str, formula: Formula) -> None:
    @implements(operator)
    def plan(program: Program, input: Tensor, out: Tensor) -> None:
        width = out.shape[-1]
        halves = input.narrow(-1, 0, width), input.narrow(-1, width, width)
        mapping.map_elements(program, formula, out, *halves, fast_math=True)


for _name, _formula in formulas.ELEMENTWISE.items():
    _on_elements(_name, _formula)
for _name, _formula in formulas.GATED.items():
    _on_halves(_name, _formula)
