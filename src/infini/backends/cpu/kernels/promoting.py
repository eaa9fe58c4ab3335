"""Elementwise operators whose operands may differ in dtype, and are promoted as torch does it."""

import functools
import math
from collections.abc import Sequence

from infini import jit
from infini.backends.cpu.drivers import mapping
from infini.backends.cpu.drivers.formulas import EXP_EFFORT
from infini.backends.cpu.drivers.planners import implements, require_dtype
from infini.backends.cpu.drivers.program import Program
from infini.contracts import checks, promotion
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.errors import Declined
from infini.core.tensor import Number, Tensor
from infini.jit import Value
from infini.lang import formulas
from infini.lang.vectors import inlined

Operand = Tensor | Number
_TINY_EXPONENTS = {dtypes.float32: -80, dtypes.float64: -700}
_LARGEST_HALF = 65504
# This is added to a tiny argument of `exp`. The addition is exact, and turns any result that would
# be subnormal into a normal number.
_LIFT = 40
_sub, _div, _where = (
    functools.partial(inlined, formula) for formula in (formulas.sub, formulas.div, formulas.where)
)


@implements("exp", in_place=["input"])
def exp(program: Program, input: Tensor, out: Tensor) -> None:
    dtype = _float_result(out, input)
    _map(program, _exp, dtype, out, input, dtype.size < 4, effort=EXP_EFFORT)


def _exp(input: Value, fast_math: bool) -> Value:
    """Returns `e^input`, including subnormal results, for which `jit.exp` alone would give 0."""
    is_tiny = input < _TINY_EXPONENTS[input.dtype]
    result = jit.exp(jit.select(is_tiny, input + _LIFT, input), fast_math)
    return result * jit.select(is_tiny, jit.constant(math.exp(-_LIFT), input.dtype), 1)


@implements("tanh", in_place=["input"])
def tanh(program: Program, input: Tensor, out: Tensor) -> None:
    dtype = _float_result(out, input)
    _map(program, jit.tanh, dtype, out, input, dtype.size < 4, effort=EXP_EFFORT)


@implements("sub", in_place=["input", "other"])
def sub(program: Program, input: Tensor, other: Operand, alpha: Number, out: Tensor | None) -> None:
    out, dtype = out or input, _result_type(input, other)
    for tensor in (input, other, out):
        if isinstance(tensor, Tensor):
            require_dtype(tensor, (*dtypes.FLOATS, *dtypes.ATEN_INTEGERS))
    if dtype.is_float or (isinstance(other, Number) and out.dtype.is_float):
        dtype = _float_result(out, input, other)
        if dtype is dtypes.float16 and not alpha.is_within(-_LARGEST_HALF, _LARGEST_HALF):
            raise Declined(f"`alpha` is {alpha}, which {dtype} does not hold")
    else:
        _require_whole(alpha, dtype)
        if isinstance(other, Number):
            require_dtype(out, [dtype])
            _require_whole(other, dtypes.int64)
    _map(program, _sub, dtype, out, input, other, alpha)


def _require_whole(number: Number, dtype: DType) -> None:
    if not (number.is_whole() and number.is_within(*checks.integer_range(dtype))):
        raise Declined(f"`{number.name}` is {number}, which {dtype} does not hold")


@implements("div", in_place=["input", "other"])
def div(
    program: Program, input: Tensor, other: Operand, rounding_mode: str | None, out: Tensor | None
) -> None:
    if rounding_mode is not None:
        raise Declined(f"`rounding_mode` is {rounding_mode!r}")
    out = out or input
    dtype = _float_result(out, input, other)
    # torch does not round a single divisor to 16 bits.
    unrounded = other if isinstance(other, Number) or other.unbroadcast().size == 1 else None
    _map(program, _div, dtype, out, input, other, unrounded=unrounded)


@implements("where", in_place=["condition", "input", "other"])
def where(program: Program, condition: Tensor, input: Operand, other: Operand, out: Tensor) -> None:
    dtype = _result_type(input, other)
    require_dtype(condition, (dtypes.bool_, dtypes.uint8))
    tensors = [x for x in (input, other, out) if isinstance(x, Tensor) and x.dtype is dtype]
    if len(tensors) == 3:
        *choices, out = map(mapping.as_bits, tensors)
        mapping.map_elements(program, _where, out, condition, *choices)
    else:
        _map(program, _where, dtype, out, condition, input, other, unrounded=condition)


def _result_type(first: Operand, second: Operand) -> DType:
    if dtype := promotion.result_type(first, second):
        return dtype
    tensors = [x for x in (first, second) if isinstance(x, Tensor)]
    raise Declined(" and ".join(dict.fromkeys(f"`{x.name}` is {x.dtype}" for x in tensors)))


def _float_result(out: Tensor, *operands: Operand) -> DType:
    """Returns the type of a result that is a float even if the operands are not."""
    dtype = _result_type(operands[0], operands[-1])
    # torch promotes integers to its default dtype, which need not be float32. So outputs of other
    # dtypes are declined, since they could show the difference.
    require_dtype(out, dtypes.FLOATS if dtype.is_float else [dtypes.float32])
    return dtype if dtype.is_float else dtypes.float32


def _map(
    program: Program,
    formula: mapping.Formula,
    dtype: DType,
    out: Tensor,
    *operands: Operand | bool,
    effort: float = 0,
    unrounded: Operand | None = None,
) -> None:
    """Runs a formula in `dtype`. The operands are converted to `dtype`, and the result is rounded
    to `dtype` before it is converted to the output's dtype."""
    is_exact = [x is unrounded or (isinstance(x, Tensor) and x.dtype is dtype) for x in operands]
    leading = formula, dtype, tuple(is_exact), out.dtype is dtype
    mapping.map_elements(
        program, _in_dtype, out, *leading, *operands, effort=effort, number_dtype=dtype
    )


def _in_dtype(
    formula: mapping.Formula,
    dtype: DType,
    is_exact: Sequence[bool],
    is_stored_so: bool,
    *operands: Value | bool,
) -> Value:
    def converted(value: Value, needs_no_rounding: bool) -> Value:
        value = value.to(mapping.register_type(dtype))
        return value if needs_no_rounding else jit.rounded(value, dtype)

    pairs = zip(operands, is_exact, strict=True)
    values = [converted(x, exact) if isinstance(x, Value) else x for x, exact in pairs]
    return converted(formula(*values), is_stored_so)
