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
        4096,
        lambda draw, rows, n: {"input": draw.normal(rows, n), "weight": draw.normal(n)},
        *shapes.AWKWARD,
    )
)


def _check_residual(input: Tensor, residual: Tensor, weight: Tensor | None) -> None:
    _check_rows(input, weight)
    checks.same_dtype(input, residual)
    checks.shape(residual, input.shape, like=input)


@contract("input: inout, residual: inout, weight?, epsilon: float", tolerance=_TOLERANCE)
def fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor | None) -> None:
    """Sets `residual += input`, and then `input = rms_norm(residual, weight, epsilon)`.

    The norm sees the sum as rounded to the dtype. No `weight` means 1.
    """
    _check_residual(input, residual, weight)


def _residual_tensors(draw: Draw, *shape: int) -> dict[str, object]:
    tensors = {"input": draw.normal(*shape), "residual": draw.normal(*shape)}
    return {**tensors, "weight": draw.normal(shape[-1])}


def _fused_arguments(draw: Draw, *shape: int) -> dict[str, object]:
    return {**_residual_tensors(draw, *shape), "epsilon": 1e-5}


@fused_add_rms_norm.cases
def _fused_cases(draw: Draw) -> Iterator[Case]:
    for shape in shapes.ROWS:
        yield Case(str(shape), _fused_arguments(draw, *shape))
    for weight in (None, draw.normal(150, dtype=dtypes.float32)):
        label = "no weight" if weight is None else "float32 weight"
        yield Case(label, {**_fused_arguments(draw, 3, 150), "weight": weight})


fused_add_rms_norm.workloads(shapes.row_workloads(4096, _fused_arguments, *shapes.AWKWARD))


@contract(
    "input, residual, weight, eps: float?, out, residual_out: out",
    "input, residual, weight, out, residual_out: out",
    implied={"eps": 1e-6},
    tolerance=_TOLERANCE,
    replacement="fused_add_rms_norm",
)
def add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, out: Tensor, residual_out: Tensor
) -> None:
    """`residual_out = input + residual`, and then `out = rms_norm(residual_out, weight, eps)`.

    The norm sees the sum as rounded to the dtype. No `eps` means 1e-6.
    """
    _check_residual(input, residual, weight)
    checks.output(out, input.shape, input.dtype)
    checks.output(residual_out, input.shape, input.dtype)


@add_rms_norm.cases
def _add_rms_norm_cases(draw: Draw) -> Iterator[Case]:
    for shape in shapes.ROWS:
        yield Case(str(shape), _residual_tensors(draw, *shape))
    for eps, dtype in ((None, draw.dtype), (0.25, dtypes.float32)):
        changes = {"eps": eps, "weight": draw.normal(150, dtype=dtype)}
        yield Case(f"eps {eps}, {dtype} weight", {**_residual_tensors(draw, 3, 150), **changes})


add_rms_norm.workloads(shapes.row_workloads(4096, _residual_tensors, *shapes.AWKWARD))


@contract("input, weight?, bias?, eps: float, out", tolerance=_TOLERANCE)
def layer_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, out: Tensor) -> None:
    """`out = (input - mean) / sqrt(variance + eps) * weight + bias`, over the last axis.

    The variance is the mean of the squared deviations, as in torch. No `weight` means 1 and no
    `bias` 0; each may have another float dtype.
    """
    _check_rows(input, weight, bias)
    checks.output(out, input.shape, input.dtype)


def _layer_arguments(draw: Draw, *shape: int) -> dict[str, object]:
    per_column = {"weight": draw.normal(shape[-1]), "bias": draw.normal(shape[-1])}
    return {"input": draw.normal(*shape), **per_column, "eps": 1e-5}


@layer_norm.cases
def _layer_norm_cases(draw: Draw) -> Iterator[Case]:
    for shape in shapes.ROWS:
        yield Case(str(shape), _layer_arguments(draw, *shape))
    variants: dict[str, dict[str, object]] = {
        "a large mean": {"input": draw.array(60 + draw.random.standard_normal((3, 150)))},
        "no weight": {"weight": None, "eps": 0.25},
        "float32 weight, no bias": {"weight": draw.normal(150, dtype=dtypes.float32), "bias": None},
    }
    for label, changes in variants.items():
        yield Case(label, {**_layer_arguments(draw, 3, 150), **changes})


layer_norm.workloads(shapes.row_workloads(4096, _layer_arguments, (197, 768), (1500, 1280)))
