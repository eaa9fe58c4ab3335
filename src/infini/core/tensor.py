"""Describes a call's tensors and numbers to a planner. The descriptions hold no tensor data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from infini.core.dtypes import DType
from infini.core.errors import InvalidArgument
from infini.core.platforms import Device

Shape = tuple[int, ...]


class Library(IntEnum):
    TORCH = 0
    NUMPY = 1
    OTHER = 2


class Overlap(IntEnum):
    """How an input overlaps in memory with the tensors that its call writes."""

    NONE = 0
    IDENTICAL = 1
    PARTIAL = 2


class Argument:
    """The facts about one tensor argument that all views of it share."""

    __slots__ = (
        "address",
        "device",
        "form",
        "is_pending",
        "is_read",
        "is_writable",
        "is_written",
        "library",
        "name",
        "operand",
        "overlap",
        "private_format",
    )

    def __init__(
        self, operand: int, library: int, device: Device, address: int, is_writable: bool
    ) -> None:
        self.name = ""
        self.operand = operand  # The argument's index among the call's tensors and numbers.
        self.library = library
        self.device = device
        # The address is valid only in the call being planned. Never put it in a plan.
        self.address = address
        self.is_writable = is_writable
        # The dtype and shape of the whole tensor, if the caller passed one.
        self.form: tuple[DType, Shape] | None = None
        self.is_read = True
        self.is_written = False
        self.is_pending = False  # A pending output is one that the call allocates and returns.
        self.overlap = Overlap.NONE
        self.private_format = 0  # A plugin's number for a layout that strides do not describe.

    def require_form(self, dtype: DType | None, shape: Shape) -> None:
        """Raises an error if a running call's tensor no longer has the planned dtype and shape.

        That happens if another thread assigns to the tensor's `data`.
        """
        if self.form and self.form != (dtype, shape):
            message = f"`{self.name}` was given another dtype or shape during the call"
            raise InvalidArgument(RuntimeError, message)


class Tensor:
    """A strided view of an argument. Strides are in elements, the offset in bytes."""

    __slots__ = ("argument", "dtype", "offset", "shape", "strides")

    def __init__(
        self, argument: Argument, dtype: DType, shape: Shape, strides: Shape, offset: int = 0
    ) -> None:
        self.argument = argument
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.offset = offset

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def name(self) -> str:
        return self.argument.name

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def view(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> Tensor:
        """Returns another view of the same memory, starting `skip` elements further on."""
        offset = self.offset + skip * self.dtype.size
        return Tensor(self.argument, self.dtype, tuple(shape), tuple(strides), offset)

    def reinterpret(self, dtype: DType) -> Tensor:
        """Returns a view of the same bits as `dtype`, which must have the same size."""
        return Tensor(self.argument, dtype, self.shape, self.strides, self.offset)

    def permute(self, *axes: int) -> Tensor:
        return self.view([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def transpose(self, first: int, second: int) -> Tensor:
        axes = list(range(self.rank))
        axes[first], axes[second] = axes[second], axes[first]
        return self.permute(*axes)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> Tensor:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = length
        strides[axis] *= step
        return self.view(shape, strides, start * self.strides[axis])

    def select(self, axis: int, index: int) -> Tensor:
        shape, strides = list(self.shape), list(self.strides)
        del shape[axis], strides[axis]
        return self.view(shape, strides, index * self.strides[axis])

    def unsqueeze(self, axis: int) -> Tensor:
        axis %= self.rank + 1
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(axis, 1)
        strides.insert(axis, 0)
        return self.view(shape, strides)

    def unflatten(self, axis: int, sizes: Shape) -> Tensor:
        axis %= self.rank
        shape, strides = list(self.shape), list(self.strides)
        shape[axis : axis + 1] = sizes
        strides[axis : axis + 1] = [step * strides[axis] for step in dense_strides(sizes)]
        return self.view(shape, strides)

    def broadcast_to(self, shape: Shape) -> Tensor:
        # The ranks are compared first because the sizes may be torch's symbolic ints.
        if len(shape) == len(self.shape) and shape == self.shape:
            return self
        kept = [0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, [0] * (len(shape) - self.rank) + kept)

    def unbroadcast(self, axes: int | None = None) -> Tensor:
        """Shrinks each axis of stride 0 to size 1, among the first `axes` axes if given."""
        pairs = zip(self.shape[:axes], self.strides, strict=False)
        sizes = [size if step else min(size, 1) for size, step in pairs]
        return self.view((*sizes, *self.shape[len(sizes) :]), self.strides)

    def reach(self) -> tuple[int, int]:
        """Returns a non-empty view's lowest and highest element offset from its first element."""
        low = high = 0
        for size, stride in zip(self.shape, self.strides):  # noqa: B905
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low, high

    def byte_range(self, address: int) -> tuple[int, int]:
        """Returns the start and end address of a non-empty view, given its argument's address."""
        low, high = self.reach()
        start, item = address + self.offset, self.dtype.size
        return start + low * item, start + (high + 1) * item


def dense_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


class Number:
    """A number that may change from call to call without a new plan.

    Kernels get it at run time. A planner can learn about its value only through these methods,
    each of which narrows the set of values for which the plan is kept.
    """

    __slots__ = ("_value", "high", "low", "must_be_whole", "name", "operand")

    def __init__(self, operand: int | None, value: float) -> None:
        self.name = ""
        self.operand = operand  # This is None for a constant, such as a default.
        self._value = value
        self.low, self.high, self.must_be_whole = -math.inf, math.inf, False

    def __repr__(self) -> str:
        return repr(self._value)

    @property
    def is_narrowed(self) -> bool:
        return self.low > -math.inf or self.high < math.inf or self.must_be_whole

    @property
    def example(self) -> float:
        """The value in the call being planned. Never let a plan depend on it."""
        return self._value

    def pinned(self) -> float:
        """Returns the value, and restricts the plan to calls with the same value."""
        if abs(self._value) < 2**53 or abs(self._value) == math.inf:
            self.low = self.high = self._value
        else:
            # The launcher compares doubles, which cannot match NaN or a huge int exactly. An empty
            # range keeps the plan from being reused.
            self.low, self.high = math.inf, -math.inf
        return self._value

    def is_within(self, low: float, high: float = math.inf) -> bool:
        if low <= self._value <= high:
            self.low, self.high = max(self.low, low), min(self.high, high)
            return True
        if self._value > high:
            self.low = max(self.low, math.nextafter(high, math.inf))
        elif self._value < low:
            self.high = min(self.high, math.nextafter(low, -math.inf))
        else:
            self.pinned()
        return False

    def is_whole(self) -> bool:
        self.must_be_whole = self._value % 1 == 0
        if not self.must_be_whole:
            self.pinned()
        return self.must_be_whole

    def read(self, operands: Sequence[float]) -> float:
        """Returns the number's value in the running call that has these operands."""
        return self._value if self.operand is None else operands[self.operand]


class Integer(Number):
    """A `Number` that the caller passed as an `int`."""

    __slots__ = ()


def constant(value: float) -> Number:
    return (Integer if isinstance(value, int) else Number)(None, value)


class Unreadable(NamedTuple):
    """A placeholder for an argument that no operator accepts, with the error to report."""

    kind: type[Exception]
    reason: str
    is_tensor: bool = True


class Options:
    """A hashable copy of a dict argument. Its hash is part of the key of the call's plan."""

    def __init__(self, given: dict[Any, Any]) -> None:
        self.items = dict(given)

    def __repr__(self) -> str:
        return repr(self.items)

    def __hash__(self) -> int:
        return hash(repr(self))
