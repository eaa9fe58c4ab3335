"""Overloads that ATen lacks, each translated into the arguments of an overload that ATen has.

A translation returns only the arguments that differ, and sees tensors' metadata but not their data.
"""

from collections.abc import Callable
from typing import NamedTuple

from infini.contracts import checks
from infini.core.axes import is_contiguous
from infini.core.contract import Arguments
from infini.core.tensor import Shape, Tensor, dense_strides

Function = Callable[..., Arguments]
REDUCTIONS = ("none", "mean", "sum")
"""The names of the loss reductions, indexed by ATen's number for each."""


class Translation(NamedTuple):
    overload: str
    signature: str
    function: Function | None
    supersedes: bool
    """Whether the overload's own signature is deprecated in favour of this one."""


def _elu() -> Arguments:
    return {"scale": 1, "input_scale": 1}


def _special_round() -> Arguments:
    return {"decimals": 0}


def _tensordot(a: Tensor, b: Tensor, dims: int | tuple[Shape, ...]) -> Arguments:
    if isinstance(dims, int):
        limit = min(a.rank, b.rank)
        checks.require(0 <= dims <= limit, "dims", f"to be from 0 to {limit}", dims)
        dims = (tuple(range(-dims, 0)), tuple(range(dims)))
    checks.require(len(dims) == 2, "dims", "two lists of axes", dims)
    return {"input": a, "other": b, "dims_self": dims[0], "dims_other": dims[1]}


def _max_unpool(axes: int) -> Function:
    def translate(
        input: Tensor,
        kernel_size: Shape,
        stride: Shape | None,
        padding: Shape,
        output_size: Shape | None,
    ) -> Arguments:
        checks.rank(input, axes + 1, axes + 2)
        stride = kernel_size if stride is None else stride
        for name, sizes, low in (
            ("kernel_size", kernel_size, 1),
            ("stride", stride, 1),
            ("padding", padding, 0),
        ):
            is_valid = len(sizes) == axes and min(sizes) >= low
            checks.require(is_valid, name, f"{axes} ints of at least {low}", sizes)
        windows = zip(input.shape[-axes:], stride, kernel_size, padding, strict=True)
        usual = tuple((count - 1) * step + width - 2 * pad for count, step, width, pad in windows)
        size = usual if output_size is None else output_size
        size = size[2:] if len(size) == axes + 2 else size
        is_near = len(size) == axes and all(
            abs(given - default) < step
            for given, default, step in zip(size, usual, stride, strict=True)
        )
        rule = f"to be less than one stride away from {usual}"
        checks.require(is_near, "output_size", rule, output_size)
        return {"output_size": size, "stride": stride}

    return translate


def _loss(size_average: bool | None, reduce: bool | None, reduction: str) -> Arguments:
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    checks.one_of("reduction", reduction, REDUCTIONS)
    return {"reduction": REDUCTIONS.index(reduction)}


def _unweighted_loss(weight: Tensor | None, reduction: str) -> Arguments:
    checks.require(weight is None, "weight", "to be None", weight)
    return _loss(None, None, reduction)


def _mse_loss(
    weight: Tensor | None, size_average: bool | None, reduce: bool | None, reduction: str
) -> Arguments:
    checks.require(weight is None, "weight", "to be None", weight)
    return _loss(size_average, reduce, reduction)


def _set(source: Tensor, storage_offset: int, size: Shape, stride: Shape) -> Arguments:
    """Builds and bounds-checks the view of `source` that `set` asks for.

    ATen would let the view reach past `source`, or even grow its storage.
    """
    checks.require(is_contiguous(source), "source", "to be contiguous", f"strides {source.strides}")
    checks.require(storage_offset >= 0, "storage_offset", "to be at least 0", storage_offset)
    checks.require(min(size, default=0) >= 0, "size", "ints of at least 0", size)
    stride = stride or dense_strides(size)
    is_valid = len(stride) == len(size) and min(stride, default=0) >= 0
    checks.require(is_valid, "stride", f"{len(size)} ints of at least 0", stride)
    view = source.view(size, stride, storage_offset)
    if view.size and (needed := storage_offset + view.reach()[1] + 1) > source.size:
        checks.refuse("source", f"at least {needed} elements for this view", source.size)
    return {"source": view}


_LEGACY = "size_average: bool?, reduce: bool?, reduction: str"
_UNPOOL = (
    "input, indices, kernel_size: [int], stride: [int]?, padding: [int], output_size: [int]?, out"
)
_SEARCH = "sorter?, out_int32: bool, right: bool, side: str?, out"

# These overloads have the parameter order and types of torch's public Python functions.
_PUBLIC: list[tuple[str, str, Function | None]] = [
    ("argsort.stable_out", "input, dim: int, descending: bool, stable: bool, out", None),
    ("elu.out", "input, alpha: float, out", _elu),
    ("special_round.out", "input, out", _special_round),
    ("searchsorted.Tensor_out", f"sorted_sequence, input, {_SEARCH}", None),
    ("searchsorted.Scalar_out", f"sorted_sequence, input: float, {_SEARCH}", None),
    ("tensordot.out", "a, b, dims: int, out", _tensordot),
    ("tensordot.out", "a, b, dims: [[int]], out", _tensordot),
    ("max_unpool2d.out", _UNPOOL, _max_unpool(2)),
    ("max_unpool3d.out", _UNPOOL, _max_unpool(3)),
    ("binary_cross_entropy.out", f"input, target, weight?, {_LEGACY}, out", _loss),
    ("mse_loss.out", f"input, target, weight?, {_LEGACY}, out", _mse_loss),
    (
        "huber_loss.out",
        "input, target, weight?, reduction: str, delta: float, out",
        _unweighted_loss,
    ),
    ("smooth_l1_loss.out", f"input, target, {_LEGACY}, beta: float, out", _loss),
    ("soft_margin_loss.out", f"input, target, {_LEGACY}, out", _loss),
    ("multilabel_margin_loss.out", f"input, target, {_LEGACY}, out", _loss),
    (
        "multi_margin_loss.out",
        f"input, target, weight?, p: int, margin: float, {_LEGACY}, out",
        _loss,
    ),
    (
        "nll_loss.out",
        "input, target, weight?, size_average: bool?, ignore_index: int, reduce: bool?, "
        "reduction: str, out",
        _loss,
    ),
]

TRANSLATIONS = {
    "set": [
        Translation(
            "set.source_Tensor_out",
            "input, source, storage_offset: int, size: [int], stride: [int], out",
            _set,
            supersedes=False,
        )
    ]
}
for _row in _PUBLIC:
    TRANSLATIONS.setdefault(_row[0].partition(".")[0], []).append(Translation(*_row, True))
