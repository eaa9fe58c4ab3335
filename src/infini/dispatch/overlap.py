"""Decides whether the tensors of a call share memory."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from infini.core.errors import InvalidArgument
from infini.core.tensor import Overlap, Tensor
from infini.runtime.readers import numpy_view

# If NumPy's search needs more work than this, two views count as overlapping.
_MAX_SEARCH = 100_000


def judge(written: list[Tensor], tensors: list[Tensor], sharing: Collection[Tensor] = ()) -> None:
    """Rejects outputs that are read-only or overlap, and marks the inputs that an output overlaps.

    The outputs in `sharing` may overlap each other.
    """
    for output in written:
        if 0 in output.shape:
            continue
        if not output.argument.is_writable:
            raise InvalidArgument(
                ValueError, f"`{output.name}` needs to be writable, got a read-only array"
            )
        if _overlaps_itself(output):
            got = f"shape {output.shape} with strides {output.strides}"
            raise InvalidArgument(ValueError, f"`{output.name}` must not overlap itself, got {got}")
        low, high = output.byte_range(output.argument.address)
        for other in tensors:
            if other is output or 0 in other.shape or (output in sharing and other in sharing):
                continue
            other_low, other_high = other.byte_range(other.argument.address)
            if other_low >= high or low >= other_high:
                continue
            relation = _relation(output, other)
            if relation and other.argument.is_written:
                message = (
                    f"`{output.name}` and `{other.name}` are both written and must not overlap"
                )
                raise InvalidArgument(ValueError, message)
            other.argument.overlap = max(other.argument.overlap, relation)


def read_first(value: Any, may_be_output: bool, copied: Callable[[Tensor], Tensor]) -> Any:
    """Returns `value`, with a copy in place of each input that an output overlaps.

    If `may_be_output`, an input that is exactly the output is not copied.
    """
    if isinstance(value, tuple):
        members = [read_first(member, may_be_output, copied) for member in value]
        return tuple(members) if type(value) is tuple else type(value)(*members)
    harmless = Overlap.IDENTICAL if may_be_output else Overlap.NONE
    if not isinstance(value, Tensor) or value.argument.overlap <= harmless:
        return value
    return copied(value.unbroadcast()).broadcast_to(value.shape)


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    return [(step, n) for n, step in zip(tensor.shape, tensor.strides, strict=True) if n > 1]


def _relation(first: Tensor, second: Tensor) -> Overlap:
    if first.argument.device != second.argument.device:
        return Overlap.NONE
    # Views of one storage share its private format, which rearranges their elements in the same
    # way. Strides therefore still show whether two views overlap, but only if their formats are
    # equal.
    if first.argument.private_format != second.argument.private_format:
        return Overlap.PARTIAL
    if (
        first.argument.address == second.argument.address
        and first.dtype.size == second.dtype.size
        and first.shape == second.shape
        and _steps(first) == _steps(second)
    ):
        return Overlap.IDENTICAL
    return Overlap.PARTIAL if _share_memory(first, second) else Overlap.NONE


def _share_memory(first: Tensor, second: Tensor) -> bool:
    """Whether two views overlap. NumPy uses only addresses and strides, and reads no memory."""
    left, right = (numpy_view(tensor, tensor.argument.address) for tensor in (first, second))
    try:
        return np.shares_memory(left, right, max_work=_MAX_SEARCH)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def _overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for step, size in sorted(zip(map(abs, tensor.strides), tensor.shape)):  # noqa: B905
        if size > 1 and step <= reach:
            return step == 0 or _two_indices_meet(tensor)
        reach += step * (size - 1)
    return False


def _two_indices_meet(tensor: Tensor) -> bool:
    # Two indices with the same address differ first on some axis, and can be shifted so that one of
    # them is 0 there. So it is enough to compare each axis's first slice with its other slices.
    while tensor.rank:
        rest = tensor.narrow(0, 1, tensor.shape[0] - 1)
        tensor = tensor.select(0, 0)
        if _share_memory(tensor, rest):
            return True
    return False
