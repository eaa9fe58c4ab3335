"""Traced scalars and vectors, and arithmetic on them."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import NoReturn, overload

import numpy as np

from infini.core import dtypes
from infini.core.dtypes import DType, bool_, float32, float64, int64
from infini.jit.trace import TraceError, current

_ELEMENT_TYPES = {float32: "float", float64: "double", dtypes.float16: "half", bool_: "i1"}


@functools.cache
def ir_type(dtype: DType, lanes: int) -> str:
    element = _ELEMENT_TYPES.get(dtype, f"i{dtype.bits}")
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_suffix(dtype: DType, lanes: int) -> str:
    """Returns the type as it is spelled in the name of an intrinsic, such as `v8f32`."""
    return ("" if lanes == 1 else f"v{lanes}") + ("f" if dtype.is_float else "i") + str(dtype.bits)


def _operator(
    real: str, signed: str, unsigned: str = "", *, swapped: bool = False
) -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        left, right = unify(other, self) if swapped else unify(self, other)
        dtype = left.dtype
        name = real if dtype.is_float else signed if dtype.is_signed else unsigned or signed
        if not name:
            raise TraceError(f"this operation is not defined on {dtype}")
        result = bool_ if "cmp" in name else dtype
        return emit(result, left.lanes, f"{name} {left.type} {left.ref}, {right.ref}")

    return apply


class Value:
    """A scalar (one lane) or a vector. Comparisons give masks, whose dtype is `bool`.

    Python numbers take the dtype of the other operand, and scalars broadcast to a vector's lanes.
    Two values of different dtypes never mix: convert one with `to`. Integer `//` and `%` truncate.
    """

    __slots__ = ("_ref", "_scope", "dtype", "lanes")

    def __init__(self, dtype: DType, lanes: int, ref: str, scope: int = 0) -> None:
        self.dtype = dtype
        self.lanes = lanes
        self._ref = ref
        self._scope = scope

    @property
    def ref(self) -> str:
        if self._scope not in current().scopes:
            raise TraceError(
                "a value is used outside the traced iteration or branch that made it; "
                "carry it out in a `Variable`"
            )
        return self._ref

    @property
    def type(self) -> str:
        return ir_type(self.dtype, self.lanes)

    @property
    def typed(self) -> tuple[str, str]:
        return self.type, self.ref

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "Python cannot branch on a traced value; use `when`, `select`, `minimum` or `&`"
        )

    def __index__(self) -> NoReturn:
        raise TraceError("Python cannot count with a traced value; use `loop`")

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__ = _operator("fsub", "sub")
    __rsub__ = _operator("fsub", "sub", swapped=True)
    __truediv__ = _operator("fdiv", "")
    __rtruediv__ = _operator("fdiv", "", swapped=True)
    __floordiv__ = _operator("", "sdiv", "udiv")
    __rfloordiv__ = _operator("", "sdiv", "udiv", swapped=True)
    __mod__ = _operator("", "srem", "urem")
    __and__ = __rand__ = _operator("", "and")
    __or__ = __ror__ = _operator("", "or")
    __xor__ = _operator("", "xor")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "ashr", "lshr")
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge")
    equals = _operator("fcmp oeq", "icmp eq")
    differs = _operator("fcmp une", "icmp ne")

    def __eq__(self, other: object) -> NoReturn:
        raise TraceError("compare traced values with `equals` or `differs`")

    def __neg__(self) -> Value:
        if self.dtype.is_float:
            return emit(self.dtype, self.lanes, f"fneg {self.type} {self.ref}")
        return 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return intrinsic("fabs", self) if self.dtype.is_float else maximum(self, -self)

    def is_nan(self) -> Value:
        return self.differs(self)

    def to(self, dtype: DType) -> Value:
        """Converts to `dtype`. A float is truncated when it becomes an integer, and the result is
        unspecified if the float is out of range."""
        source = self.dtype
        if dtype is source:
            return self
        if dtype is bool_:
            return self.differs(0)
        if source.is_float and dtype.is_float:
            return self.cast("fpext" if dtype.bits > source.bits else "fptrunc", dtype)
        if source.is_float:
            # Converting through a wide signed integer makes -1.0 become 255 as a uint8, as in
            # torch.
            whole = self._truncated("fptosi", dtypes.int32 if dtype.bits < 32 else int64).to(dtype)
            if dtype is dtypes.uint64:
                return select(self < 2.0**63, whole, self._truncated("fptoui", dtype))
            return self._truncated("fptosi", dtype) if dtype is dtypes.int32 else whole
        if dtype.is_float:
            return self.cast("sitofp" if source.is_signed else "uitofp", dtype)
        if dtype.bits > source.bits or source is bool_:
            return self.cast("sext" if source.is_signed else "zext", dtype)
        return self.cast("trunc", dtype) if dtype.bits < source.bits else self.view(dtype)

    def _truncated(self, instruction: str, dtype: DType) -> Value:
        whole = self.cast(instruction, dtype)
        return emit(dtype, self.lanes, f"freeze {whole.type} {whole.ref}")

    def view(self, dtype: DType) -> Value:
        """Reinterprets the bits as `dtype`. The number of lanes changes with the element size."""
        return self.cast("bitcast", dtype, self.lanes * self.dtype.bits // dtype.bits)

    def cast(self, instruction: str, dtype: DType, lanes: int = 0) -> Value:
        lanes = lanes or self.lanes
        return emit(
            dtype, lanes, f"{instruction} {self.type} {self.ref} to {ir_type(dtype, lanes)}"
        )

    def broadcast(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise TraceError(f"vectors of {self.lanes} and {lanes} lanes do not mix")
        kind = ir_type(self.dtype, lanes)
        first = current().assign(f"insertelement {kind} poison, {self.type} {self.ref}, i64 0")
        zeros = f"<{lanes} x i32> zeroinitializer"
        return emit(self.dtype, lanes, f"shufflevector {kind} {first}, {kind} poison, {zeros}")


Index = Value | int
"""A size or position, known at trace time or only at run time."""


def emit(dtype: DType, lanes: int, instruction: str) -> Value:
    trace = current()
    return Value(dtype, lanes, trace.assign(instruction), trace.scopes[-1])


def constant(number: float, dtype: DType, lanes: int = 1) -> Value:
    if dtype.is_float:
        exact = float(np.float32(number)) if dtype is float32 else float(number)
        text = "0x" + struct.pack(">d", exact).hex()
    elif isinstance(number, float):
        raise TraceError(f"the float {number} does not mix with {dtype}")
    elif dtype is bool_:
        text = "true" if number else "false"
    else:
        half = 1 << dtype.bits - 1
        text = str((number + half) % (2 * half) - half)
    return Value(dtype, lanes, text if lanes == 1 else f"splat ({ir_type(dtype, 1)} {text})")


def index(number: Index) -> Value:
    """Converts a Python or traced integer to an int64 `Value`."""
    return number.to(int64) if isinstance(number, Value) else constant(number, int64)


def unify(*operands: Value | float, lanes: int = 1) -> list[Value]:
    dtype = None
    for operand in operands:
        if isinstance(operand, Value):
            if dtype not in (None, operand.dtype):
                raise TraceError(f"{dtype} and {operand.dtype} do not mix; convert one with `to`")
            dtype, lanes = operand.dtype, max(lanes, operand.lanes)
    dtype = dtype or (float32 if any(isinstance(x, float) for x in operands) else int64)
    return [
        x.broadcast(lanes) if isinstance(x, Value) else constant(x, dtype, lanes) for x in operands
    ]


def intrinsic(
    name: str, *operands: Value | float, flags: tuple[tuple[str, str], ...] = ()
) -> Value:
    """Calls an intrinsic whose operands and result have one type."""
    values = unify(*operands)
    dtype, lanes, trace = values[0].dtype, values[0].lanes, current()
    name = f"{name}.{type_suffix(dtype, lanes)}"
    ref = trace.call(values[0].type, name, *(value.typed for value in values), *flags)
    return Value(dtype, lanes, ref, trace.scopes[-1])


def select(mask: Value, if_true: Value | float, if_false: Value | float) -> Value:
    yes, no = unify(if_true, if_false, lanes=mask.lanes)
    operands = ", ".join(" ".join(value.typed) for value in (mask, yes, no))
    return emit(yes.dtype, yes.lanes, f"select {operands}")


def fma(left: Value | float, right: Value | float, addend: Value | float) -> Value:
    """Returns `left * right + addend`, with a single rounding if the target has FMA."""
    return intrinsic("fmuladd", left, right, addend)


def maximum(first: Value | float, second: Value | float) -> Value:
    """Returns the greater operand, or `first` if either is NaN."""
    first, second = unify(first, second)
    return select(second > first, second, first)


def minimum(first: Value | float, second: Value | float) -> Value:
    """Returns the lesser operand, or `first` if either is NaN."""
    first, second = unify(first, second)
    return select(second < first, second, first)


def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)


def round_to_even(x: Value) -> Value:
    """Rounds a float32 of a magnitude below 2^22 to an integer. SSE2 has no such instruction."""
    return x + 1.5 * 2**23 - 1.5 * 2**23


def trailing_zeros(x: Value) -> Value:
    return intrinsic("cttz", x, flags=(("i1", "false"),))


@overload
def ceil_div(count: int, group: int) -> int: ...
@overload
def ceil_div(count: Value, group: Index) -> Value: ...
@overload
def ceil_div(count: Index, group: Index) -> Index: ...
def ceil_div(count: Index, group: Index) -> Index:
    return (count + (group - 1)) // group
