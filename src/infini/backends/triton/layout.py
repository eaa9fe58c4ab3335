"""Fits tensors of any rank to kernels that take a fixed number of axes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import triton
import triton.language as tl

from infini.core.errors import Declined
from infini.core.tensor import Tensor

_MAX_PIECES = 64


def pieces(tensors: Sequence[Tensor], count: int, kept: int) -> Iterator[list[Tensor]]:
    """Views that together cover the tensors, with the `count` leading axes, which the tensors
    share, replaced by 1 to `kept` axes. Nearly always one set of views is enough."""
    axes = _merged_axes(tensors, count)
    excess = sorted(range(len(axes) - 1), key=lambda n: axes[n][0])[: max(len(axes) - kept, 0)]
    looped = [axes[n] for n in excess]
    axes = [axis for n, axis in enumerate(axes) if n not in excess]
    if math.prod([size for size, _ in looped]) > _MAX_PIECES:
        raise Declined(f"the strides leave more than {kept} axes that cannot be merged")
    for index in itertools.product(*[range(size) for size, _ in looped]):
        yield [
            tensor.view(
                [*[size for size, _ in axes], *tensor.shape[count:]],
                [*[steps[n] for _, steps in axes], *tensor.strides[count:]],
                sum([i * steps[n] for i, (_, steps) in zip(index, looped, strict=True)]),
            )
            for n, tensor in enumerate(tensors)
        ]


def _merged_axes(tensors: Sequence[Tensor], count: int) -> list[tuple[int, list[int]]]:
    """Each axis as its size and its stride in each tensor."""
    shape = tensors[0].shape
    # One token keeps its axis, and so the compiled kernel that many tokens use.
    tokens = tensors[0].rank - 2 if math.prod(shape[:-1]) == 1 else None
    axes: list[tuple[int, list[int]]] = []
    for axis in range(count):
        size, steps = shape[axis], [tensor.strides[axis] for tensor in tensors]
        if size == 1 and axis != tokens:
            continue
        if axes and axes[-1][1] == [size * step for step in steps]:
            size *= axes.pop()[0]
        axes.append((size, steps))
    return axes or [(1, [0] * len(tensors))]


def padded(tensor: Tensor, rank: int) -> Tensor:
    """With leading axes of size 1."""
    missing = rank - tensor.rank
    return tensor.view((1,) * missing + tensor.shape, (0,) * missing + tensor.strides)


def inner_sizes(tensor: Tensor) -> dict[str, Any]:
    """The sizes that `offsets` needs, for a tensor of up to three axes."""
    return {
        "size1": tensor.shape[1] if tensor.rank == 3 else None,
        "size2": tensor.shape[-1] if tensor.rank > 1 else None,
    }


@triton.jit
def offsets(index, size1, size2, stride0, stride1, stride2, INDEX: tl.constexpr):
    """Where the items with these numbers lie, counted along up to three axes."""
    index = index.to(INDEX)
    if size2 is None:
        result = index * stride2
    elif size1 is None:
        result = index // size2 * stride1 + index % size2 * stride2
    else:
        outer = index // size2
        result = outer // size1 * stride0 + outer % size1 * stride1 + index % size2 * stride2
    return result
