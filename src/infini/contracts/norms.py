"""Normalisation over the last axis. A weight may have any float dtype."""

import math
from collections.abc import Iterator

from infini.contracts import checks, shapes
from infini.core import dtypes
from infini.core.contract import Tolerance, contract
from infini.core.samples import Case, Draw, case
from infini.core.tensor import Tensor

_TOLERANCE = Tolerance(1e-4, 1e-2, (2e-2, 1e-2))


def _check_rows(input: Tensor, *per_column: Tensor | None) -> None:
    checks.floats(input, *per_column)
    checks.rank(input, 1, math.inf)
    for tensor in per_column:
        checks.shape(tensor, input.shape[-1:], like=input)


@contract(
    "input, weight, out",
    "input, weight, eps: float, out",
    implied={"eps": 1e-6},
    tolerance=_TOLERANCE,
)
def rms_norm(input: Tensor, weight: Tensor, out: Tensor) -> None:
    """`out = input / sqrt(mean(input ** 2) + eps) * weight`, over the last axis, rounded once.

    `eps` is 1e-6 in the short form. `weight` may have another float dtype.
    """
    _check_rows(input, weight)
    checks.output(out, input.shape, input.dtype)


@rms_norm.cases
def _rms_norm_cases(draw: Draw) -> Iterator[Case]:
    for shape in shapes.ROWS:
        yield case(str(shape), input=draw.normal(*shape), weight=draw.normal(shape[-1]))
    for dtype in (dtypes.bfloat16, dtypes.float32):
        weight = draw.normal(150, dtype=dtype)
        yield case(f"{dtype} weight", input=draw.normal(3, 150), weight=weight, eps=0.25)


rms_norm.workloads(
    shapes.row_workloads(
        4096, lambda draw, rows, n: {"input": draw.normal(rows, n), "weight": draw.normal(n)}
    )
)


@contract("input: inout, residual: inout, weight?, epsilon: float", tolerance=_TOLERANCE)
def fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor | None) -> None:
    """Sets `residual += input`, and then `input = rms_norm(residual, weight, epsilon)`.

    The norm sees the sum as rounded to the dtype. No `weight` means 1.
    """
    _check_rows(input, weight)
    checks.same_dtype(input, residual)
    checks.shape(residual, input.shape, like=input)


def _fused_arguments(draw: Draw, *shape: int) -> dict[str, object]:
    tensors = {"input": draw.normal(*shape), "residual": draw.normal(*shape)}
    return {**tensors, "weight": draw.normal(shape[-1]), "epsilon": 1e-5}


@fused_add_rms_norm.cases
def _fused_cases(draw: Draw) -> Iterator[Case]:
    for shape in shapes.ROWS:
        yield Case(str(shape), _fused_arguments(draw, *shape))
    for weight in (None, draw.normal(150, dtype=dtypes.float32)):
        label = "no weight" if weight is None else "float32 weight"
        yield Case(label, {**_fused_arguments(draw, 3, 150), "weight": weight})


fused_add_rms_norm.workloads(shapes.row_workloads(4096, _fused_arguments))
