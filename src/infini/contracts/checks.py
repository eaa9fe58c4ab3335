"""The checks that contracts are made of. Each error names the argument, the rule and the value."""

import math
import sys
from collections.abc import Collection, Sequence
from typing import NamedTuple, NoReturn

from infini.core import dtypes
from infini.core.contract import Contents
from infini.core.dtypes import DType
from infini.core.errors import InvalidArgument
from infini.core.tensor import Number, Shape, Tensor, dense_strides


def refuse(name: str, rule: str, value: object, kind: type[Exception] = ValueError) -> NoReturn:
    raise InvalidArgument(kind, f"`{name}` needs {rule}, got {value}")


def require(condition: object, name: str, rule: str, value: object) -> None:
    if not condition:
        refuse(name, rule, value)


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        refuse(name, f"one of {', '.join(map(repr, choices))}", repr(value))


def within(number: Number, low: float, high: float = math.inf) -> None:
    if not number.is_within(low, high):
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        refuse(number.name, f"to be {bounds}", number)


def finite(number: Number) -> None:
    is_finite = number.is_within(-sys.float_info.max, sys.float_info.max)
    require(is_finite, number.name, "to be finite", number)


def integer_range(dtype: DType) -> tuple[int, int]:
    """Returns the dtype's least and greatest value, capped to be exact in int64 and float64."""
    if dtype is dtypes.bool_:
        return 0, 1
    count = 2 ** (dtype.bits - dtype.is_signed)
    return -count * dtype.is_signed, min(count - 1, 2**63 - 1024)


def whole_for(number: Number, dtype: DType, wraps: bool = True) -> None:
    """Requires a whole number in range if `dtype` is an integer or bool. Other dtypes take any."""
    if dtype in dtypes.INTEGERS or dtype is dtypes.bool_:
        require(number.is_whole(), number.name, f"to be whole for {dtype}", number)
        within(number, *integer_range(dtypes.int64 if wraps else dtype))


def dtype_in(tensor: Tensor, allowed: Sequence[DType]) -> None:
    if tensor.dtype not in allowed:
        refuse(tensor.name, f"the dtype {' or '.join(map(str, allowed))}", tensor.dtype, TypeError)


def floats(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            dtype_in(tensor, dtypes.FLOATS)


def same_dtype(first: Tensor, *others: Tensor | None) -> None:
    for other in others:
        if other is not None and other.dtype is not first.dtype:
            rule = f"the dtype {first.dtype} to match `{first.name}`"
            refuse(other.name, rule, other.dtype, TypeError)


def rank(tensor: Tensor, lowest: int, highest: float | None = None) -> None:
    """Requires `lowest` to `highest` axes, or exactly `lowest` if there is no `highest`."""
    highest = lowest if highest is None else highest
    if not lowest <= tensor.rank <= highest:
        upto = "" if highest == lowest else " or more" if highest == math.inf else f" to {highest}"
        refuse(tensor.name, f"rank {lowest}{upto}", f"shape {tensor.shape}")


def shape(
    tensor: Tensor | None, expected: Sequence[int | None], like: Tensor | None = None
) -> None:
    """Checks the shape of `tensor`, unless it is `None`. `None` in `expected` matches any size."""
    if tensor is None or tensor.shape == expected:
        return
    pairs = zip(tensor.shape, expected, strict=False)
    if tensor.rank != len(expected) or any(size not in (None, got) for got, size in pairs):
        wanted = str(tuple(expected)).replace("None", "any")
        refuse(
            tensor.name, f"shape {wanted}{f' to match `{like.name}`' if like else ''}", tensor.shape
        )


def axis(name: str, value: int, tensor: Tensor) -> int:
    """Checks an axis and returns it counted from the front. Rank 0 counts as one axis."""
    count = max(tensor.rank, 1)
    if not -count <= value < count:
        refuse(name, f"to be from {-count} to {count - 1} for `{tensor.name}`", value, IndexError)
    return value % count


def broadcast(first: Shape, second: Shape) -> Shape | None:
    if first == second:
        return first
    count = max(len(first), len(second))
    first, second = ((1,) * (count - len(sizes)) + sizes for sizes in (first, second))
    pairs = list(zip(first, second, strict=True))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        return None
    return tuple(b if a == 1 else a for a, b in pairs)


def broadcasts_to(tensor: Tensor | None, target: Shape) -> None:
    if tensor is not None and broadcast(tensor.shape, target) != target:
        refuse(tensor.name, f"a shape that broadcasts to {target}", tensor.shape)


def output(out: Tensor, expected: Shape, dtype: DType, also: Sequence[DType] = ()) -> None:
    """Checks an output that the caller passed, or sets the shape and dtype of an omitted one."""
    if out.argument.is_pending:
        out.shape, out.strides, out.dtype = expected, dense_strides(expected), dtype
        return
    if out.dtype is not dtype:
        dtype_in(out, list(dict.fromkeys((dtype, *also))))
    shape(out, expected)


def float_like(input: Tensor, out: Tensor) -> None:
    """Checks that `input` holds floats, and that `out` has the same shape and dtype."""
    dtype_in(input, dtypes.FLOATS)
    output(out, input.shape, input.dtype)


def is_given(out: Tensor | None) -> bool:
    return out is not None and not out.argument.is_pending


def left_unchanged(*tensors: Tensor) -> None:
    """Marks `inout` tensors as only read in this call, although other calls may write them."""
    for tensor in tensors:
        tensor.argument.is_written = False


class IndicesWithin(NamedTuple):
    """The rule that every element of `tensor` is at least `low` and less than `limit`."""

    tensor: Tensor
    low: int
    limit: int

    def verify(self, contents: Contents) -> None:
        values = contents.array(self.tensor)
        outside = values[(values < self.low) | (values >= self.limit)]
        if outside.size:
            lower = "" if self.low == ANY_NEGATIVE else f"at least {self.low} and "
            refuse(
                self.tensor.name, f"values {lower}less than {self.limit}", outside[0], IndexError
            )


ANY_NEGATIVE = -(2**63)


def indices(tensor: Tensor, limit: int, low: int = 0) -> IndicesWithin:
    dtype_in(tensor, dtypes.INDICES)
    return IndicesWithin(tensor, low, limit)
