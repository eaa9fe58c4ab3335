"""Finds the axes that a back end can merge into one, given the tensors' strides."""

from collections.abc import Sequence

from infini.core.tensor import Tensor, dense_strides


def mergeable_runs(
    tensors: Sequence[Tensor], count: int, keep: int | None = None
) -> tuple[list[int], list[int]]:
    """Merges the `count` leading axes, which the tensors share, into as few runs as possible.

    The axes keep their order. Returns each run's size, and its innermost axis, whose stride steps
    through the whole run. Axes of size 1 are left out, except for the axis `keep`.
    """
    shape = tensors[0].shape
    sizes: list[int] = []
    innermost: list[int] = []
    for axis in range(count):
        size = shape[axis]
        if size == 1 and axis != keep:
            continue
        for tensor in tensors:
            if not innermost or tensor.strides[innermost[-1]] != size * tensor.strides[axis]:
                sizes.append(size)
                innermost.append(axis)
                break
        else:
            sizes[-1] *= size
            innermost[-1] = axis
    return sizes, innermost


def is_contiguous(tensor: Tensor) -> bool:
    """Whether the tensor is contiguous. As in torch, strides that no element uses are ignored."""
    axes = zip(tensor.shape, tensor.strides, dense_strides(tensor.shape), strict=True)
    return not tensor.size or all(size == 1 or step == dense for size, step, dense in axes)
