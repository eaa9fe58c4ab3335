"""Checks that ATen makes as it runs, which must be made in advance when a provider runs instead."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from infini.backends.aten.derived.guards import Guards
from infini.contracts import checks
from infini.contracts.checks import IndicesWithin
from infini.core import dtypes
from infini.core.contract import Contents, Rule
from infini.core.errors import InvalidArgument
from infini.core.tensor import Shape, Tensor

on_contents = Guards()
"""The guards that give rules on tensor contents, once shapes and dtypes are known to be right."""
without_rehearsal = Guards()
"""All the checks of a call that cannot be rehearsed, since the shape of its result depends on its
data or the CPU has no kernel for it."""

_MASK_DTYPES = (dtypes.bool_, dtypes.uint8)


def can_be_rehearsed(operator: str, arguments: dict[str, Any]) -> bool:
    if operator == "index":
        return not any(index and index.dtype in _MASK_DTYPES for index in arguments["indices"])
    if "half_to_float" in arguments:
        return not arguments["half_to_float"]
    return not without_rehearsal.of(operator)


@on_contents("gather scatter{,_add,_reduce} index_{add,copy,fill,reduce,select}")
def _along_an_axis(operator: str, input: Tensor, index: Tensor, dim: int) -> Iterator[Rule]:
    if index.size:
        size = (input.shape or (1,))[checks.axis("dim", dim, input)]
        yield IndicesWithin(index, -size if operator == "index_fill" else 0, size)


@on_contents("take")
def _take(input: Tensor, index: Tensor) -> Iterator[Rule]:
    yield IndicesWithin(index, -input.size, input.size)


@on_contents("take_along_dim")
def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None) -> Iterator[Rule]:
    if dim is None:  # Along an axis, ATen wraps any index.
        yield IndicesWithin(indices, 0, input.size)


@on_contents("index")
def _index(input: Tensor, indices: tuple[Tensor | None, ...]) -> Iterator[Rule]:
    axis = 0
    for index in indices:
        if index and index.dtype in _MASK_DTYPES:
            axis += index.rank
            continue
        if index:
            yield IndicesWithin(index, -input.shape[axis], input.shape[axis])
        axis += 1


@on_contents("max_unpool?d")
def _unpooled_positions(indices: Tensor, output_size: Shape) -> Iterator[Rule]:
    yield IndicesWithin(indices, 0, math.prod(output_size))


@on_contents("searchsorted")
def _sorter(sorter: Tensor | None) -> Iterator[Rule]:
    if sorter and sorter.rank:
        yield IndicesWithin(sorter, 0, sorter.shape[-1])


class _Classes(NamedTuple):
    target: Tensor
    limit: int
    ignored: int

    def verify(self, contents: Contents) -> None:
        values = contents.array(self.target).astype(np.int64, copy=False)
        outside = values[((values < 0) | (values >= self.limit)) & (values != self.ignored)]
        if outside.size:
            rule = f"values at least 0 and less than {self.limit}, or `ignore_index`"
            checks.refuse("target", rule, outside[0], IndexError)


@on_contents("nll_loss*")
def _classes(input: Tensor, target: Tensor, ignore_index: int) -> Iterator[Rule]:
    yield _Classes(target, input.shape[min(input.rank - 1, 1)], ignore_index)


@on_contents("multi{,label}_margin_loss*")
def _labels(operator: str, input: Tensor, target: Tensor) -> Iterator[Rule]:
    if input.size:
        yield IndicesWithin(target, -1 if "label" in operator else 0, (1, *input.shape)[-1])


@on_contents("lu_solve linalg_lu_solve lu_unpack")
def _pivots(**arguments: Any) -> Iterator[Rule]:
    if arguments.get("unpack_pivots", True):
        rows = (arguments.get("LU") or arguments["LU_data"]).shape[-2]
        yield IndicesWithin(arguments.get("pivots") or arguments["LU_pivots"], 1, rows + 1)


class _BlockPivots(NamedTuple):
    pivots: Tensor

    def verify(self, contents: Contents) -> None:
        values, rows = contents.array(self.pivots), self.pivots.shape[-1]
        if (outside := values[(values == 0) | (values < -rows) | (values > rows)]).size:
            checks.refuse("pivots", f"magnitudes from 1 to {rows}", outside[0], IndexError)


@on_contents("linalg_ldl_solve")
def _block_pivots(pivots: Tensor) -> Iterator[Rule]:
    yield _BlockPivots(pivots)


class _OnePerTrueElement(NamedTuple):
    """`out` has an entry for each true element of `mask`."""

    mask: Tensor
    out: Tensor

    def verify(self, contents: Contents) -> None:
        count = int(np.count_nonzero(contents.array(self.mask)))
        checks.shape(self.out, (count, *self.out.shape[1:]))


@without_rehearsal("nonzero")
def _nonzero(input: Tensor, out: Tensor) -> Iterator[Rule]:
    checks.dtype_in(out, [dtypes.int64])
    checks.shape(out, (None, input.rank))
    yield _OnePerTrueElement(input, out)


@without_rehearsal("masked_select")
def _masked_select(input: Tensor, mask: Tensor, out: Tensor) -> Iterator[Rule]:
    checks.dtype_in(mask, _MASK_DTYPES)
    checks.same_dtype(input, out)
    shape = checks.broadcast(input.shape, mask.shape)
    if shape is None:
        checks.refuse("mask", f"a shape that broadcasts with {input.shape}", mask.shape)
    checks.shape(out, (None,))
    yield _OnePerTrueElement(mask.broadcast_to(shape), out)


def _indexed_shape(input: Tensor, indices: list[Any]) -> Shape:
    """Returns the shape of `input[indices]`.

    NumPy indexes as ATen does, and an array whose dtype has no fields takes no memory.
    """
    try:
        where = tuple(slice(None) if index is None else index for index in indices)
        return np.empty(input.shape, [])[where].shape
    except IndexError as error:
        raise InvalidArgument(IndexError, f"`indices` do not fit `input`: {error}") from None


class _MaskedShape(NamedTuple):
    input: Tensor
    indices: tuple[Tensor | None, ...]
    out: Tensor

    def verify(self, contents: Contents) -> None:
        def values(index: Tensor) -> Any:
            return (
                contents.array(index) != 0 if index.dtype in _MASK_DTYPES else contents.array(index)
            )

        indices = [index and values(index) for index in self.indices]
        checks.shape(self.out, _indexed_shape(self.input, indices))


@without_rehearsal("index")
def _masked_index(input: Tensor, indices: tuple[Tensor | None, ...], out: Tensor) -> Iterator[Rule]:
    def blank(index: Tensor) -> Any:
        """Returns a dummy index. A mask gets one true element, which broadcasts with any count."""
        checks.dtype_in(index, (dtypes.int64, dtypes.int32, *_MASK_DTYPES))
        values = np.zeros(index.shape, bool if index.dtype in _MASK_DTYPES else np.intp)
        values.reshape(-1)[:1] = index.dtype in _MASK_DTYPES
        return values

    checks.same_dtype(input, out)
    shape = _indexed_shape(input, [index and blank(index) for index in indices])
    checks.shape(out, [None if size == 1 else size for size in shape])
    yield _MaskedShape(input, indices, out)


@without_rehearsal("internal_{,log_}softmax")
def _half_to_float(input: Tensor, dim: int, out: Tensor) -> None:
    checks.dtype_in(input, dtypes.HALVES)
    checks.axis("dim", dim, input)
    checks.output(out, input.shape, dtypes.float32)


@without_rehearsal("batch_norm_elemt")
def _batch_norm_elemt(input: Tensor, out: Tensor) -> None:
    checks.float_like(input, out)


@without_rehearsal("cudnn_convolution internal_conv_depthwise2d")
def _convolution(**arguments: Any) -> None:
    input, weight, bias = arguments["input"], arguments["weight"], arguments.get("bias")
    axes = 2 if "2d" in arguments["operator"] else max(input.rank - 2, 1)
    checks.rank(input, axes + 2)
    checks.rank(weight, axes + 2)
    checks.floats(input)
    checks.same_dtype(input, weight, bias)
    (batch, channels), filters = input.shape[:2], weight.shape[0]
    groups = arguments.get("groups", channels)
    is_even = groups > 0 and filters % groups == 0 and weight.shape[1] * groups == channels
    checks.require(is_even, "weight", f"{groups} equal groups over {channels} channels", weight)
    checks.shape(bias, (filters,), like=weight)
    settings = []
    for name, low in (("stride", 1), ("padding", 0), ("dilation", 1)):
        sizes = arguments[name] * (axes if len(arguments[name]) == 1 else 1)
        is_valid = len(sizes) == axes and min(sizes) >= low
        checks.require(is_valid, name, f"{axes} ints of at least {low}", sizes)
        settings.append(sizes)
    windows = zip(input.shape[2:], weight.shape[2:], *settings, strict=True)
    sizes = [
        (n + 2 * pad - gap * (width - 1) - 1) // step + 1 for n, width, step, pad, gap in windows
    ]
    checks.output(arguments["out"], (batch, filters, *sizes), input.dtype)
