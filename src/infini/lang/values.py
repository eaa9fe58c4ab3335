"""Traced values, with Python's arithmetic.

Every operation is reduced to a few primitives, which a `Builder` records or compiles. The table in
`vectors.py` lists them, and each back end has such a table.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

import numpy as np

from infini.core import dtypes
from infini.core.dtypes import DType, bool_, int64
from infini.jit.trace import TraceError

_LONGEST_POWER = 64
"""Whole powers up to this one are products. Others go through `exp` and `log`."""


class Builder(Protocol):
    float_dtype: DType
    """That of a float which takes its dtype from no operand."""

    def emit(self, primitive: str, dtype: DType, operands: list[Any], detail: Any) -> Any:
        """Returns its own kind of handle for the result. The operands are such handles."""


_active: contextvars.ContextVar[Builder | None] = contextvars.ContextVar("builder", default=None)


@contextlib.contextmanager
def building(builder: Builder) -> Iterator[None]:
    token = _active.set(builder)
    try:
        yield
    finally:
        _active.reset(token)


def builder() -> Builder:
    if (active := _active.get()) is None:
        raise TraceError("`infini.lang` works only within a function that `infini.operator` traces")
    return active


def _binary(
    function: Callable[[Value, Value], Value], swapped: bool = False
) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return function(*(promoted(other, self) if swapped else promoted(self, other)))

    return method


def _arithmetic(primitive: str) -> Callable[[Value, Value], Value]:
    return lambda left, right: apply(primitive, _numeric(left), _numeric(right))


def _comparison(primitive: str) -> Callable[[Value, Value], Value]:
    return lambda left, right: apply(primitive, _numeric(left), _numeric(right), dtype=bool_)


def _bitwise(primitive: str) -> Callable[[Value, Value], Value]:
    def function(left: Value, right: Value) -> Value:
        if left.dtype.is_float:
            raise TraceError(
                f"`&`, `|`, `^` and `~` need comparisons or ints, got {left.dtype}; "
                "put each comparison in parentheses"
            )
        return apply(primitive, left, right)

    return function


def _shift(primitive: str) -> Callable[[Value, Value], Value]:
    def function(left: Value, count: Value) -> Value:
        if left.dtype.is_float:
            raise TraceError(f"`<<` and `>>` need ints, got {left.dtype}")
        return apply(primitive, _numeric(left), where((count < 0) | (count > 63), 63, count + 0))

    return function


def _divided(left: Value, right: Value) -> Value:
    return apply("divide", floating(left), floating(right))


def _floor_divided(left: Value, right: Value) -> tuple[Value, Value]:
    """`divmod`. An int that is divided by 0 gives zeros, as in NumPy, where a processor traps."""
    left, right = _numeric(left), _numeric(right)
    if left.dtype.is_float:
        quotient = apply("floor", left / right)
        rest = where(quotient == 0, left, apply("fma", -quotient, right, left))
    else:
        is_special = (right == 0) | (right == -1)
        quotient = apply("truncated_divide", left, where(is_special, 1, right))
        quotient = where(is_special, left * right, quotient)
        rest = where(is_special, 0, left - quotient * right)
    is_over = (rest != 0) & ((rest < 0) ^ (right < 0))
    return where(is_over, quotient - 1, quotient), where(is_over, rest + right, rest)


def _power(base: Value, exponent: Value) -> Value:
    if not exponent.dtype.is_float:
        raise TraceError("an int needs a power that is a Python number; convert it with `to`")
    size = apply("exp", exponent * apply("log", abs(base)))
    is_whole = apply("floor", exponent) == exponent
    signed = where(is_whole, where(exponent % 2 == 1, -size, size), math.nan)
    is_one = (exponent == 0) | (base == 1)
    return where(is_one, 1, where(base < 0, signed, size))


class Value:
    """A number that is known only when the kernel runs, or a vector of such numbers.

    Floats of 16 bits have become float32, and a user's ints are int64. Operators work as in Python,
    and a comparison gives a value for `where`, `when`, `&`, `|` and `~`.
    """

    __slots__ = ("_builder", "_handle", "dtype")
    __array_ufunc__ = None  # A NumPy scalar on the left then leaves the operation to this class.

    def __init__(self, dtype: DType, handle: object) -> None:
        self.dtype = dtype
        self._handle, self._builder = handle, builder()

    def __repr__(self) -> str:
        return f"<a traced {self.dtype}>"

    def to(self, dtype: object) -> Value:
        """The value as a tensor of this dtype would hold it. A float loses its fraction."""
        stored = dtype_of(dtype)
        if stored in dtypes.HALVES:
            return apply("round", converted(self, dtypes.float32), detail=stored)
        return converted(converted(self, stored), held_as(stored))

    __add__ = __radd__ = _binary(_arithmetic("add"))
    __mul__ = __rmul__ = _binary(_arithmetic("multiply"))
    __sub__ = _binary(_arithmetic("subtract"))
    __rsub__ = _binary(_arithmetic("subtract"), swapped=True)
    __truediv__ = _binary(_divided)
    __rtruediv__ = _binary(_divided, swapped=True)
    __floordiv__ = _binary(lambda left, right: _floor_divided(left, right)[0])
    __rfloordiv__ = _binary(lambda left, right: _floor_divided(left, right)[0], swapped=True)
    __mod__ = _binary(lambda left, right: _floor_divided(left, right)[1])
    __rmod__ = _binary(lambda left, right: _floor_divided(left, right)[1], swapped=True)
    __rpow__ = _binary(_power, swapped=True)
    __and__ = __rand__ = _binary(_bitwise("and"))
    __or__ = __ror__ = _binary(_bitwise("or"))
    __xor__ = __rxor__ = _binary(_bitwise("xor"))
    __lshift__ = _binary(_shift("shift_left"))
    __rlshift__ = _binary(_shift("shift_left"), swapped=True)
    __rshift__ = _binary(_shift("shift_right"))
    __rrshift__ = _binary(_shift("shift_right"), swapped=True)
    __lt__ = _binary(_comparison("less"))
    __gt__ = _binary(_comparison("less"), swapped=True)
    __le__ = _binary(_comparison("less_equal"))
    __ge__ = _binary(_comparison("less_equal"), swapped=True)
    __eq__ = _binary(_comparison("equal"))  # type: ignore[assignment]
    __ne__ = _binary(_comparison("not_equal"))  # type: ignore[assignment]

    def __divmod__(self, other: Operand) -> tuple[Value, Value]:
        return _floor_divided(*promoted(self, other))

    def __pow__(self, exponent: Operand) -> Value:
        if not isinstance(exponent, numbers.Real):
            return _power(*promoted(self, exponent))
        base = _numeric(self) if isinstance(exponent, numbers.Integral) else floating(self)
        if abs(exponent) == 0.5:
            return apply("sqrt", base) ** int(2 * exponent)
        if exponent % 1 or not abs(exponent) <= _LONGEST_POWER:
            return _power(*promoted(floating(base), exponent))
        if exponent < 0:
            return 1 / floating(base) ** -exponent
        if exponent < 2:
            one = constant(1, base.dtype)  # It takes the base's width, for a sum to count it.
            return base if exponent else where(base == 0, one, one)
        half = base ** (int(exponent) // 2)
        return half * half * base if exponent % 2 else half * half

    def __neg__(self) -> Value:
        return apply("negative", _numeric(self))

    def __pos__(self) -> Value:
        return _numeric(self)

    def __abs__(self) -> Value:
        return apply("absolute", _numeric(self))

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype is bool_ else -1)

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "Python cannot branch on a traced value; use `lang.where`, `lang.when` or "
            "`lang.maximum`, and `&` and `|` for `and` and `or`"
        )

    def __index__(self) -> NoReturn:
        raise TraceError("Python cannot count with a traced value; use `lang.loop`")

    def __float__(self) -> NoReturn:
        raise TraceError("`math` cannot take a traced value; use the functions of `infini.lang`")

    @classmethod
    def __torch_function__(cls, *arguments: object, **keywords: object) -> NoReturn:
        raise TraceError("torch cannot take a traced value; use the functions of `infini.lang`")


Operand = Value | float


def handle_of(value: Value) -> Any:
    if value._builder is not builder():
        raise TraceError("a traced value was kept from another call of the function")
    return value._handle


def apply(
    primitive: str, *operands: Value, dtype: DType | None = None, detail: object = None
) -> Value:
    """The result has the last operand's dtype, unless it is given one."""
    dtype = dtype or operands[-1].dtype
    return Value(dtype, builder().emit(primitive, dtype, list(map(handle_of, operands)), detail))


def constant(number: float, dtype: DType) -> Value:
    if not dtype.is_float and not -(2**63) <= number < 2**63:
        raise TraceError(f"an int needs to fit 64 bits, got {number}")
    if dtype is dtypes.float32:
        with np.errstate(over="ignore"):
            number = float(np.float32(number))
    return apply("constant", dtype=dtype, detail=float(number) if dtype.is_float else int(number))


def converted(operand: Operand, dtype: DType) -> Value:
    if not isinstance(operand, Value):
        return constant(operand, dtype)
    return operand if operand.dtype is dtype else apply("convert", operand, dtype=dtype)


def promoted(*operands: Operand) -> list[Value]:
    """In one dtype. A Python number takes that of the others, unless it is of a higher kind."""
    found = [x.dtype for x in operands if isinstance(x, Value)]
    for number in (x for x in operands if not isinstance(x, Value)):
        if not isinstance(number, numbers.Real):
            raise TraceError(
                f"an operand needs to be a traced value or a number, got {_described(number)}"
            )
        if not isinstance(number, numbers.Integral):
            found += [] if any(x.is_float for x in found) else [builder().float_dtype]
        elif not set(found) - {bool_}:
            found.append(bool_ if isinstance(number, bool) else int64)
    dtype = functools.reduce(_wider, found)
    return [converted(x, dtype) for x in operands]


def _described(operand: object) -> str:
    name = type(operand).__name__
    return "a whole array; index it" if name == "Array" else f"an object of type {name}"


def _wider(first: DType, second: DType) -> DType:
    return max(first, second, key=lambda x: (x.is_float, x is not bool_, x.bits))


def _numeric(value: Value) -> Value:
    return converted(value, int64) if value.dtype is bool_ else value


def floating(operand: Operand) -> Value:
    (value,) = promoted(operand)
    return value if value.dtype.is_float else converted(value, builder().float_dtype)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """`if_true` where the condition holds, and `if_false` elsewhere. Both are computed."""
    return apply("where", truth(condition), *promoted(if_true, if_false))


def truth(condition: Operand) -> Value:
    (value,) = promoted(condition)
    return converted(value, bool_)


def held_as(dtype: DType) -> DType:
    """The dtype of a value that a user's kernel loads from a tensor of this one."""
    return dtypes.working_float(dtype) if dtype.is_float else dtype if dtype is bool_ else int64


def dtype_of(spelling: Any) -> DType:
    """From ours, torch's or NumPy's, a name, or one of Python's types."""
    found = spelling if isinstance(spelling, DType) else None
    if found is None and spelling is not None:
        name = str(spelling).removeprefix("torch.")
        with contextlib.suppress(TypeError):
            found = dtypes.BY_NAME.get(name) or dtypes.BY_NAME.get(np.dtype(spelling).name)
    if found is None or found not in dtypes.REALS:
        raise TraceError(f'a dtype such as "float32" or `x.dtype` is needed, got {spelling!r:.80}')
    return found
