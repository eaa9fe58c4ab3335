"""A view, as numbers that place it in its base wherever that base lies in memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infini.integrations.dispatcher import TWINS


def _start(tensor: Tensor) -> Any:
    return tensor.storage_offset() * tensor.element_size()


def _byte_offset(view: Tensor, base: Tensor) -> Any:
    return _start(view) - _start(base)


# As plain arithmetic, a graph would read the view's offset at run time and compile in the base's.
_LIBRARY: Any = torch.library.Library(TWINS, "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define("byte_offset(Tensor view, Tensor base) -> SymInt")
_LIBRARY.impl("byte_offset", _byte_offset, "CompositeExplicitAutograd")
torch.library.register_fake(f"{TWINS}::byte_offset", _byte_offset, lib=_LIBRARY)
byte_offset = getattr(torch.ops, TWINS).byte_offset.default


class Geometry(NamedTuple):
    base: int
    """An index in the call's list of bases."""
    offset: Any
    """The view's offset from the base's first element, in bytes."""
    shape: Sequence[Any]
    strides: Sequence[Any]

    @classmethod
    def of(cls, view: Tensor, base: Tensor, index: int) -> "Geometry":
        return cls(index, byte_offset(view, base), view.shape, view.stride())

    @classmethod
    def from_list(cls, numbers: Sequence[Any]) -> "Geometry":
        base, offset, *axes = numbers
        rank = len(axes) // 2
        return cls(base, offset, axes[:rank], axes[rank:])

    def to_list(self) -> list[Any]:
        return [self.base, self.offset, *self.shape, *self.strides]

    def view(self, bases: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        base = bases[self.base]
        start = _start(base) + self.offset
        if dtype is base.dtype:
            return base.as_strided(self.shape, self.strides, start // dtype.itemsize)
        if start % dtype.itemsize:
            raise ValueError(f"needs to start at a multiple of {dtype.itemsize} bytes, got {start}")
        empty: Any = base.new_empty(0, dtype=dtype)
        view: Tensor = empty.set_(
            base.untyped_storage(), start // dtype.itemsize, self.shape, self.strides
        )
        return view


def leaves_base(view: Tensor, base: Tensor) -> bool:
    """Whether the view reaches memory that is not the base's, as only `as_strided` can. It is
    judged on the example's sizes, so that it adds no guard."""
    offset = _example(_byte_offset(view, base))
    axes, base_axes = _byte_axes(view), _byte_axes(base)
    if offset is None or axes is None or base_axes is None or any(size == 0 for _, size in axes):
        return False
    runs: list[tuple[int, int]] = []
    for stride, size in base_axes:
        if runs and stride <= runs[-1][0] * runs[-1][1] and stride % runs[-1][0] == 0:
            step, count = runs.pop()
            runs.append((step, count + (size - 1) * (stride // step)))
        else:
            runs.append((stride, size))
    last = [0] * len(runs)
    for distance, times in [(offset, 1), *((stride, size - 1) for stride, size in axes)]:
        for index, (step, _) in reversed(list(enumerate(runs))):
            last[index] += distance // step * times
            distance %= step
    return offset < 0 or any(index >= count for index, (_, count) in zip(last, runs, strict=True))


def _byte_axes(tensor: Tensor) -> list[tuple[int, int]] | None:
    """Strides and sizes, the smallest stride first, or None if one of them depends on data."""
    width = tensor.element_size()
    axes = [(1, width)]
    for stride, size in zip(
        map(_example, tensor.stride()), map(_example, tensor.shape), strict=True
    ):
        if stride is None or size is None:
            return None
        if size == 0 or (size > 1 and stride):
            axes.append((max(stride * width, 1), size))
    return sorted(axes)


def _example(number: Any) -> int | None:
    hint: int | None = number.node.hint if isinstance(number, torch.SymInt) else number
    return hint


def first_at_each_start(tensors: list[Tensor]) -> list[int]:
    """For each tensor, the index of the first that starts at its place. Fake tensors will do."""

    def start_together(a: Tensor, b: Tensor) -> bool:
        is_alias = a.untyped_storage() is b.untyped_storage() and a.dtype is b.dtype
        return is_alias and bool(a.storage_offset() == b.storage_offset())

    return [[start_together(a, b) for b in tensors].index(True) for a in tensors]
