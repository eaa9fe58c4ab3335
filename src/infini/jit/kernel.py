"""Kernels: Python functions that are traced and compiled once for each set of types."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from infini.core import dtypes
from infini.core.dtypes import DType
from infini.jit import compiler
from infini.jit.memory import Array
from infini.jit.parameters import check_arguments
from infini.jit.targets import Target
from infini.jit.trace import current, tracing
from infini.jit.values import Index, Value, emit, index, maximum, minimum, select
from infini.runtime import profiler


class ArrayType(NamedTuple):
    """The type of an array argument, which is passed as 64-bit words: address, shape and
    strides."""

    dtype: DType
    rank: int
    last_stride: int | None = 1
    """The stride of the last axis if it is compiled in (0 or 1), and otherwise `None`."""
    is_column_major: bool = False
    """Whether a stride of 1 on the axis before the last is compiled in."""
    in_thread_scratch: bool = False
    """Whether the address is an offset from the end of the kernel's own scratch memory."""


class GroupType(NamedTuple):
    """A tuple or a `Struct` of arguments."""

    make: Callable[..., object]
    members: tuple[Type, ...]


Type = ArrayType | GroupType | DType | bool | Callable[..., object] | None
"""The type of a kernel argument. A `DType` stands for an int64 or float64 scalar, passed in one
word. Bools, functions and `None` are compiled in and take no word."""

Constants = tuple[tuple[str, Hashable], ...]


class Variant(NamedTuple):
    """Everything that is compiled into a kernel, apart from the target."""

    types: tuple[Type, ...]
    constants: Constants
    flushes_denormals: bool


class Compiled(NamedTuple):
    address: int
    scratch_bytes: int


class Kernel:
    """A Python function that is compiled on first use, once for each variant and target.

    The function takes the task's number and then the run-time arguments. Its keyword-only
    parameters are compile-time constants, and are annotated with `Const`.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self.name = f"{Path(function.__code__.co_filename).stem}.{function.__name__}"
        self._compiled: dict[object, Compiled] = {}

    def compiled(self, variant: Variant, target: Target) -> Compiled:
        key = (variant, target)
        found = self._compiled.get(key)
        if found is None:
            with profiler.span("compiling", self.name):
                module, scratch_bytes = self.trace(variant, target)
                address = compiler.load(self.name, module, target)
            found = self._compiled[key] = Compiled(address, scratch_bytes)
        return found

    def trace(self, variant: Variant, target: Target) -> tuple[str, int]:
        """Returns the kernel's LLVM IR, and the number of bytes of scratch memory that it
        declares."""
        types, constants, flushes_denormals = variant
        with tracing(target, flushes_denormals) as trace:
            words = count()
            arguments = [Value(dtypes.int64, 1, "%task"), *[_unpack(kind, words) for kind in types]]
            check_arguments(self._function, arguments, dict(constants))
            self._function(*arguments, **dict(constants))
            trace.variables.append(
                f"  %rest = getelementptr i8, ptr %scratch, i64 {trace.scratch_bytes}"
            )
            return trace.module(), trace.scratch_bytes


kernel = Kernel


def _word(dtype: DType, words: Iterator[int]) -> Value:
    place = current().assign(f"getelementptr i64, ptr %words, i64 {next(words)}")
    return emit(dtypes.int64, 1, f"load i64, ptr {place}").view(dtype)


def _unpack(kind: Type, words: Iterator[int]) -> Any:
    if isinstance(kind, GroupType):
        return kind.make(*[_unpack(member, words) for member in kind.members])
    if isinstance(kind, DType):
        return _word(kind, words)
    if not isinstance(kind, ArrayType):
        return kind
    address = _word(dtypes.int64, words).ref
    relative = f"getelementptr i8, ptr %rest, i64 {address}"
    base = current().assign(
        relative if kind.in_thread_scratch else f"inttoptr i64 {address} to ptr"
    )
    shape = tuple(_word(dtypes.int64, words) for _ in range(kind.rank))
    strides: list[Index] = [_word(dtypes.int64, words) for _ in range(kind.rank)]
    if kind.last_stride is not None:
        strides[-1] = kind.last_stride
    if kind.is_column_major:
        strides[-2] = 1
    bounds = _bounds(shape, strides) if current().target.checked else None
    return Array(base, kind.dtype, shape, tuple(strides), bounds)


def _bounds(shape: tuple[Value, ...], strides: list[Index]) -> tuple[Value, Value]:
    low, high, smallest = index(0), index(0), index(1)
    for size, stride in zip(shape, strides, strict=True):
        low += minimum((size - 1) * stride, 0)
        high += maximum((size - 1) * stride, 0)
        smallest = minimum(smallest, size)
    return low, select(smallest > 0, high, low - 1)
