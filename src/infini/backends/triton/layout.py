"""Fits tensors of any rank to kernels that take a fixed number of axes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import triton
import triton.language as tl

from infini.core.axes import mergeable_runs
from infini.core.errors import Declined
from infini.core.tensor import Tensor

_MAX_PIECES = 64


def pieces(tensors: Sequence[Tensor], count: int, kept: int) -> Iterator[list[Tensor]]:
    """Yields lists of views, one view per tensor, that together cover the tensors.

    The tensors share their `count` leading axes, which the views replace with 1 to `kept` axes.
    Nearly always those axes merge well enough that one list is enough.
    """
    first = tensors[0]
    # A single token keeps its axis of size 1, so it uses the same compiled kernel as many tokens.
    tokens = first.rank - 2 if math.prod(first.shape[:-1]) == 1 else None
    runs = list(zip(*mergeable_runs(tensors, count, keep=tokens), strict=True))
    looped = sorted(runs[:-1])[: max(len(runs) - kept, 0)]
    if math.prod([size for size, _ in looped]) > _MAX_PIECES:
        raise Declined(f"the strides leave more than {kept} axes that cannot be merged")
    runs = [run for run in runs if run not in looped]
    sizes = [size for size, _ in runs] or [1]

    def piece(tensor: Tensor, index: tuple[int, ...]) -> Tensor:
        strides = [tensor.strides[axis] for _, axis in runs] or [0]
        skip = sum([i * tensor.strides[axis] for i, (_, axis) in zip(index, looped, strict=True)])
        return tensor.view(
            [*sizes, *tensor.shape[count:]], [*strides, *tensor.strides[count:]], skip
        )

    for index in itertools.product(*[range(size) for size, _ in looped]):
        yield [piece(tensor, index) for tensor in tensors]


def padded(tensor: Tensor, rank: int) -> Tensor:
    """Returns a view of the tensor with leading axes of size 1 added, up to `rank` axes."""
    missing = rank - tensor.rank
    return tensor.view((1,) * missing + tensor.shape, (0,) * missing + tensor.strides)


def inner_sizes(tensor: Tensor) -> dict[str, Any]:
    """Returns the `size1` and `size2` arguments of `offsets`, for a tensor of up to three axes."""
    return {
        "size1": tensor.shape[1] if tensor.rank == 3 else None,
        "size2": tensor.shape[-1] if tensor.rank > 1 else None,
    }


@triton.jit
def offsets(index, size1, size2, stride0, stride1, stride2, INDEX: tl.constexpr):
    """Converts flat indices over up to three axes into element offsets."""
    index = index.to(INDEX)
    if size2 is None:
        result = index * stride2
    elif size1 is None:
        result = index // size2 * stride1 + index % size2 * stride2
    else:
        outer = index // size2
        result = outer // size1 * stride0 + outer % size1 * stride1 + index % size2 * stride2
    return result
