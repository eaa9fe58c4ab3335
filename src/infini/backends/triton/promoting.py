"""Elementwise operators that promote dtypes. Calls whose operands differ in dtype go to ATen."""

from infini.backends.triton import mapping
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program
from infini.core import dtypes
from infini.core.errors import Declined
from infini.core.tensor import Number, Tensor
from infini.lang import formulas, functions
from infini.lang.graphs import Formula

Operand = Tensor | Number


def _map_floats(
    program: Program, formula: Formula, out: Tensor, input: Tensor, *others: Operand
) -> None:
    """Plans the formula for float operands of one dtype, and declines other calls.

    If the input has 16 bits, `out` must have the same dtype, because ATen would round the result to
    that dtype first.
    """
    is_covered = input.dtype in dtypes.FLOATS and out.dtype in dtypes.FLOATS
    if not is_covered or (input.dtype in dtypes.HALVES and out.dtype is not input.dtype):
        raise Declined(f"`input` is {input.dtype}, and `{out.name}` is {out.dtype}")
    _require_one_dtype(input, *others)
    mapping.map_elements(program, formula, out, input, *others)


def _require_one_dtype(first: Tensor, *others: Operand) -> None:
    for other in others:
        if isinstance(other, Tensor) and other.dtype is not first.dtype:
            raise Declined(f"`{first.name}` is {first.dtype}, and `{other.name}` is {other.dtype}")


@implements("exp", in_place=["input"])
def exp(program: Program, input: Tensor, out: Tensor) -> None:
    _map_floats(program, functions.exp, out, input)


@implements("tanh", in_place=["input"])
def tanh(program: Program, input: Tensor, out: Tensor) -> None:
    _map_floats(program, functions.tanh, out, input)


@implements("sub", in_place=["input", "other"])
def sub(program: Program, input: Tensor, other: Operand, alpha: Number, out: Tensor | None) -> None:
    _map_floats(program, formulas.sub, out or input, input, other, alpha)


@implements("div", in_place=["input", "other"])
def div(
    program: Program, input: Tensor, other: Operand, rounding_mode: str | None, out: Tensor | None
) -> None:
    if rounding_mode is not None:
        raise Declined(f"`rounding_mode` is {rounding_mode!r}")
    _map_floats(program, formulas.div, out or input, input, other)


@implements("where", in_place=["condition", "input", "other"])
def where(program: Program, condition: Tensor, input: Operand, other: Operand, out: Tensor) -> None:
    if condition.dtype not in (dtypes.bool_, dtypes.uint8):
        raise Declined(f"`condition` is {condition.dtype}")
    if out.dtype not in (*dtypes.FLOATS, *dtypes.INTEGERS):
        raise Declined(f"`out` is {out.dtype}")
    _require_one_dtype(out, input, other)
    mapping.map_elements(program, formulas.where, out, mapping.as_bits(condition), input, other)
