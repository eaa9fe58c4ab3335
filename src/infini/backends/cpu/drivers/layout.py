"""Simplifies the shapes and strides of tensors that are iterated together, and splits the work into
tasks."""

import math
from collections.abc import Iterator, Sequence
from typing import Generic

from infini import jit
from infini.backends.cpu.drivers.generics import IntT
from infini.backends.cpu.drivers.program import TASK_COST
from infini.core.axes import mergeable_runs
from infini.core.tensor import Tensor
from infini.jit import Struct

_STREAMED_BYTES = 32 << 20
"""Outputs of at least this size bypass the caches, since they would evict everything else before
they are read."""


def merge_axes(tensors: Sequence[Tensor], count: int, minimum: int = 1) -> list[Tensor]:
    """Merges the `count` leading axes, which the tensors share, into as few axes as their strides
    allow without reordering elements.

    Axes of size 1 are added to leave at least `minimum`, so that calls with one token and with many
    use the same compiled kernel.
    """
    sizes, kept = mergeable_runs(tensors, count)
    padding = max(minimum - len(kept), 0)
    if len(kept) == count and not padding:
        return list(tensors)
    leading, merged = (1,) * padding + tuple(sizes), []
    for t in tensors:
        strides = (0,) * padding + tuple(map(t.strides.__getitem__, kept)) + t.strides[count:]
        merged.append(Tensor(t.argument, t.dtype, leading + t.shape[count:], strides, t.offset))
    return merged


def as_rows(*tensors: Tensor) -> list[Tensor]:
    """Merges the axes before the last one, as far as the strides allow."""
    return merge_axes(tensors, tensors[0].rank - 1)


def for_reduction(input: Tensor, axes: Sequence[int], out: Tensor) -> tuple[Tensor, Tensor]:
    """Returns views for a reduction, in which `input` has the axes of `out` and then the reduced
    `axes`. Each of the two groups is merged as far as possible, and has at least one axis.

    The kept axes are sorted by falling stride, and the reduced ones stay in their order. `out` may
    have a size of 1 in the place of each reduced axis.
    """
    kept = [axis for axis in range(input.rank) if axis not in axes]
    if out.rank > len(kept):
        out = out.permute(*kept)
    order = sorted(range(len(kept)), key=lambda place: -abs(input.strides[kept[place]]))
    outer, out = merge_axes([input.permute(*kept).permute(*order), out.permute(*order)], len(kept))
    (inner,) = merge_axes([input.permute(*axes)], len(axes))
    return input.view(outer.shape + inner.shape, outer.strides + inner.strides), out


def is_across(input: Tensor, kept: int) -> bool:
    """Whether to vectorise along the axis `kept` instead of the last axis, which is reduced."""
    is_closer = abs(input.strides[kept]) < abs(input.strides[-1]) or input.shape[-1] == 1
    return is_closer and input.shape[kept] > 1


def should_stream(out: Tensor) -> int:
    """Returns 1 if stores should bypass the caches. A bool would be compiled into the kernel."""
    return int(out.size * out.dtype.size >= _STREAMED_BYTES)


class Batches(Struct, Generic[IntT]):
    """A split of `count` items, such as rows, into tasks of `size` items each."""

    count: IntT
    size: IntT

    def of(self, task: jit.Value) -> Iterator[jit.Value]:
        """In a kernel, loops over the items of one task."""
        first = task * self.size
        return jit.loop(first, jit.minimum(first + self.size, self.count))


def batches(count: int, cost: float) -> tuple[int, Batches[int]]:
    """Returns the number of tasks, and their sizes, for `count` items that cost `cost` in all."""
    size = max(1, math.ceil(count * TASK_COST / max(cost, 1)))
    return jit.ceil_div(count, size), Batches(count, size)
