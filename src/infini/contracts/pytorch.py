"""ATen operators for which we also have our own kernels.

They are declared here so that they exist without torch. Their signatures, in this order, are those
that `backends/aten/derived` derives from the schemas, and slot 8 runs ATen's overload. So the
checks reject only what ATen rejects, with the same type of exception, and a kernel declines the
dtypes that it does not cover. The formulas are the baselines in `infini bench`.
"""

import functools
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from infini.contracts import checks, promotion
from infini.contracts.arithmetic import decline_numbers
from infini.core import dtypes, signatures
from infini.core.contract import EXACT, Arguments, Tolerance, contract
from infini.core.dtypes import DType
from infini.core.errors import InvalidArgument
from infini.core.tensor import Number, Shape, Tensor

_contract = functools.partial(contract, returns_outputs=False)
_ELEMENTWISE = Tolerance(1e-6, 1e-3, 1e-2)
_SUMS = Tolerance(1e-5, (2e-3, 1e-3), 1e-2)
_SUB_IN_PLACE = ("input: inout, other, alpha: float",)
_DIV_IN_PLACE = ("input: inout, other", "input: inout, other, rounding_mode: str?")


def _axis(dim: int, input: Tensor) -> int:
    try:
        return checks.axis("dim", dim, input)
    except InvalidArgument as refusal:
        raise InvalidArgument(RuntimeError, str(refusal)) from None


def _check_dtype(out: Tensor, dtype: DType | None) -> None:
    if dtype not in (None, out.dtype):
        checks.refuse(out.name, f"the dtype {dtype}", out.dtype, RuntimeError)


def reduced_axes(input: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    """Returns the axes that `dim` names, in order. None, or an empty list, names them all."""
    named = [_axis(each, input) for each in ([dim] if isinstance(dim, int) else dim or ())]
    if len(set(named)) < len(named):
        checks.refuse("dim", "distinct axes", dim, RuntimeError)
    return [axis for axis in range(input.rank) if axis in named or not named]


def _check_reduction(
    input: Tensor, dim: int | Sequence[int] | None, keepdim: bool | None, out: Tensor
) -> None:
    axes = reduced_axes(input, dim)
    kept = [axis for axis in range(input.rank) if keepdim or axis not in axes]
    checks.shape(out, tuple(1 if axis in axes else input.shape[axis] for axis in kept))


def _broadcast(*operands: Tensor | Number) -> Shape:
    shape: Shape = ()
    for tensor in operands:
        if isinstance(tensor, Tensor):
            if (wider := checks.broadcast(shape, tensor.shape)) is None:
                rule = f"a shape that broadcasts with {shape}"
                checks.refuse(tensor.name, rule, tensor.shape, RuntimeError)
            shape = wider
    return shape


def _check_pair(input: Tensor, other: Tensor | Number, out: Tensor | None) -> None:
    shape = _broadcast(input, other)
    checks.shape(out, shape)
    if out and isinstance(other, Number) and input.dtype in dtypes.FLOATS:
        _check_dtype(out, input.dtype)
    if out is None and isinstance(other, Tensor) and shape != input.shape:
        rule = f"a shape that broadcasts to {input.shape}"
        checks.refuse("other", rule, other.shape, RuntimeError)


@_contract("input, out", tolerance=_ELEMENTWISE)
def exp(input: Tensor, out: Tensor) -> None:
    """`out = e ** input`."""
    checks.shape(out, input.shape)


@_contract("input, out", tolerance=_ELEMENTWISE)
def tanh(input: Tensor, out: Tensor) -> None:
    """`out = tanh(input)`."""
    checks.shape(out, input.shape)


@_contract(
    "input, other, alpha: float, out",
    "input, other: float, alpha: float, out",
    *_SUB_IN_PLACE,
    deprecated_signatures=[*map(signatures.parse, _SUB_IN_PLACE)],
    tolerance=_ELEMENTWISE,
)
def sub(input: Tensor, other: Tensor | Number, out: Tensor | None) -> None:
    """`out = input - alpha * other`, with broadcasting and torch's type promotion.

    The form without `out` changes `input`, and is deprecated.
    """
    _check_pair(input, other, out)


@_contract(
    "input, other, out",
    "input, other, rounding_mode: str?, out",
    "input, other: float, out",
    "input, other: float, rounding_mode: str?, out",
    *_DIV_IN_PLACE,
    deprecated_signatures=[*map(signatures.parse, _DIV_IN_PLACE)],
    tolerance=_ELEMENTWISE,
)
def div(input: Tensor, other: Tensor | Number, out: Tensor | None) -> None:
    """`out = input / other`, with broadcasting and torch's type promotion.

    A `rounding_mode`, which is `"trunc"` or `"floor"`, needs torch. The forms without `out` change
    `input`, and are deprecated.
    """
    _check_pair(input, other, out)


@_contract(
    "condition, input, other, out",
    "condition, input, other: float, out",
    "condition, input: float, other, out",
    tolerance=EXACT,
    check_for_providers=decline_numbers,
)
def where(condition: Tensor, input: Tensor | Number, other: Tensor | Number, out: Tensor) -> None:
    """`out = input if condition else other`, with broadcasting and torch's type promotion.

    `condition` is bool or uint8. A number takes the dtype of the other choice, as does `out`, and
    for integers has to be one of that dtype's values.
    """
    checks.shape(out, _broadcast(condition, input, other))
    _check_dtype(out, promotion.result_type(input, other))
    for number, tensor in ((input, other), (other, input)):
        if isinstance(number, Number) and isinstance(tensor, Tensor):
            checks.dtype_in(condition, (dtypes.bool_, dtypes.uint8))
            _check_dtype(out, tensor.dtype)
            checks.whole_for(number, tensor.dtype, wraps=False)


@_contract("input, dim: int, dtype: dtype?, out", tolerance=_SUMS)
def log_softmax(input: Tensor, dim: int, dtype: DType | None, out: Tensor) -> None:
    """`out = input - log(sum(exp(input)))` along `dim`, without overflow.

    With `dtype`, `input` is converted to it first, and `out` has that dtype. A line that holds NaN
    or `inf`, or nothing but `-inf`, becomes NaN. In CPU slot 0, a line's bits do not depend on the
    other lines or on their number.
    """
    _axis(dim, input)
    _check_dtype(out, dtype or input.dtype)
    checks.shape(out, input.shape)


@_contract("input, dim: [int]?, keepdim: bool, dtype: dtype?, out", tolerance=_SUMS)
def sum(input: Tensor, dim: Shape | None, keepdim: bool, dtype: DType | None, out: Tensor) -> None:
    """The sum over the axes in `dim`, or over all if it is `None` or empty.

    `input` is first converted to the dtype of `out`, which `dtype` may repeat. The sum of nothing
    is 0, and integers wrap.
    """
    _check_dtype(out, dtype)
    _check_reduction(input, dim, keepdim, out)


@_contract(
    "input, dim: [int]?, keepdim: bool, dtype: dtype?, out",
    "input, dtype: dtype?, out",
    tolerance=_SUMS,
)
def mean(
    input: Tensor, dim: Shape | None, keepdim: bool | None, dtype: DType | None, out: Tensor
) -> None:
    """The mean over the axes in `dim`, or over all if it is `None` or empty.

    `out` holds floats. `dtype` may repeat its dtype, and has to if `input` holds none. The mean of
    nothing is NaN.
    """
    _check_dtype(out, dtype)
    _check_reduction(input, dim, keepdim, out)


@_contract("input, dim: int?, keepdim: bool, out", tolerance=EXACT)
def argmax(input: Tensor, dim: int | None, keepdim: bool, out: Tensor) -> None:
    """The int64 index of the greatest value along `dim`, or in the flattened `input` with no `dim`.

    NaN is greater than any number, and the first of equal values is taken.
    """
    if any(input.shape[axis] == 0 for axis in reduced_axes(input, dim)):
        checks.refuse("input", "an element to choose", f"shape {input.shape}", RuntimeError)
    _check_dtype(out, dtypes.int64)
    _check_reduction(input, dim, keepdim, out)


@_contract(
    "input, k: int, dim: int, largest: bool, sorted: bool, values: out, indices: out",
    tolerance=EXACT,
)
def topk(input: Tensor, k: int, dim: int, values: Tensor, indices: Tensor) -> None:
    """The `k` greatest values along `dim`, or the least if not `largest`, and their int64 indices.

    NaN is greater than any number. CPU slot 0 gives the best first even if not `sorted`, and of
    equal values the one with the lowest index first. torch leaves the order of those open.
    """
    axis = _axis(dim, input)
    length = input.shape[axis] if input.rank else 1
    if not 0 <= k <= length:
        checks.refuse("k", f"to be from 0 to {length}", k, RuntimeError)
    for out, dtype in ((values, input.dtype), (indices, dtypes.int64)):
        _check_dtype(out, dtype)
        checks.shape(out, tuple(k if n == axis else size for n, size in enumerate(input.shape)))


@sub.rounds
@div.rounds
def _integers_beside_a_number(**given: NDArray[Any]) -> Arguments:
    """Converts an integer `input` that meets a number to the output's dtype, since ATen would
    otherwise refuse the reference's float64 output."""
    is_promoted = given["input"].dtype.kind in "biu" and not hasattr(given["other"], "shape")
    return {"input": given["input"].astype(given["out"].dtype)} if is_promoted else {}


exp.formula(lambda torch, input: torch.exp(input))
tanh.formula(lambda torch, input: torch.tanh(input))
sub.formula(lambda torch, input, other, alpha: torch.sub(input, other, alpha=alpha))
div.formula(
    lambda torch, input, other, rounding_mode: torch.div(input, other, rounding_mode=rounding_mode)
)
log_softmax.formula(lambda torch, input, dim, dtype: torch.log_softmax(input, dim, dtype))
sum.formula(lambda torch, input, dim, keepdim, dtype: torch.sum(input, dim, keepdim, dtype=dtype))
mean.formula(
    lambda torch, input, dim, keepdim, dtype: torch.mean(input, dim, bool(keepdim), dtype=dtype)
)
argmax.formula(lambda torch, input, dim, keepdim: torch.argmax(input, dim, keepdim))
topk.formula(
    lambda torch, input, k, dim, largest, sorted: torch.topk(input, k, dim, largest, sorted)
)
