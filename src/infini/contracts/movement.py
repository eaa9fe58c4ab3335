"""Copying, converting, filling and joining."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from infini.contracts import checks, shapes
from infini.core import dtypes
from infini.core.contract import Arguments, Tolerance, alias, contract
from infini.core.dtypes import DType
from infini.core.samples import Case, Draw, Workload, case
from infini.core.tensor import Number, Tensor


@contract("src, non_blocking: bool, out", tested_dtypes=dtypes.REALS)
def copy(src: Tensor, out: Tensor) -> None:
    """`out = src`, broadcast to the shape of `out`. `non_blocking` has no effect."""
    checks.output(out, out.shape if checks.is_given(out) else src.shape, src.dtype)
    checks.broadcasts_to(src, out.shape)


@copy.cases
def _copy_cases(draw: Draw) -> Iterator[Case]:
    for shape in shapes.ELEMENTWISE:
        yield case(str(shape), src=draw.normal(*shape), non_blocking=False)
    yield case("broadcast", src=draw.normal(3, 1), non_blocking=True, out=draw.output(2, 3, 70))


copy.workloads(
    shapes.row_workloads(4096, lambda draw, *n: {"src": draw.normal(*n), "non_blocking": False})
)


@contract("input, out", tested_dtypes=dtypes.REALS, replacement="copy")
def rearrange_infinilm(input: Tensor, out: Tensor) -> None:
    """`copy`, between tensors of one shape."""
    checks.output(out, input.shape, input.dtype)


@rearrange_infinilm.adapts_to(copy)
def _as_copy(input: Tensor, out: Tensor) -> Arguments:
    return {"src": input, "non_blocking": False, "out": out}


rearrange_infinilm.cases(shapes.unary_cases())


@contract(
    "input, out",
    "input, dtype: dtype, out",
    tolerance=Tolerance(0.0, 1e-3, (1e-2, 5e-3), 0.0),
    tested_dtypes=dtypes.REALS,
)
def cast(input: Tensor, dtype: DType | None, out: Tensor) -> None:
    """Converts each element to the dtype of `out`. `cast(input, dtype)` returns the result.

    The two need the same number of elements, which are paired in row-major order. A float loses
    its fraction on becoming an integer; one that is out of range or NaN gives an unspecified value.
    """
    if checks.is_given(out):
        checks.output(out, out.shape, dtype or out.dtype)
        rule = f"{input.size} elements to match `input`"
        checks.require(out.size == input.size, "out", rule, f"shape {out.shape}")
    elif dtype is not None:
        checks.output(out, input.shape, dtype)


@cast.cases
def _cast_cases(draw: Draw) -> Iterator[Case]:
    values = draw.array(draw.random.random((3, 45)) * 100)
    for dtype in dtypes.REALS:
        yield Case(f"to {dtype}", {"input": values, "out": draw.output(3, 45, dtype=dtype)}, True)
    for shape in shapes.ELEMENTWISE:
        yield Case(str(shape), {"input": draw.normal(*shape), "dtype": dtypes.float64}, True)
    yield Case("reshaped", {"input": values, "out": draw.output(9, 15, dtype=dtypes.float32)}, True)


@cast.workloads
def _cast_workloads(draw: Draw) -> Iterator[Workload]:
    dtype = dtypes.bfloat16 if draw.dtype is dtypes.float32 else dtypes.float32
    return shapes.unary_workloads(dtype=dtype)(draw)


@contract(
    "input, value: float, out", "input, value, out", tested_dtypes=dtypes.REALS, on_host=("value",)
)
def fill(input: Tensor, value: Tensor | Number, out: Tensor) -> None:
    """Sets every element of `out` to `value`. Of `input`, only the shape and dtype are used.

    For an integer dtype a number loses its fraction and needs to fit. A tensor `value` has rank 0
    and any dtype, may be on the CPU, and is converted as by `cast`.
    """
    checks.output(out, input.shape, input.dtype)
    if isinstance(value, Tensor):
        checks.rank(value, 0)
    elif out.dtype in dtypes.INTEGERS:
        limits = np.iinfo(out.dtype.numpy)
        low, high = int(limits.min), int(limits.max)
        # A kept plan's range is compared in float64, which blurs the limits of 64-bit integers.
        fits = value.is_within(max(low, -(2**53)), min(high, 2**53))
        rule = f"to be from {low} to {high} for {out.dtype}"
        checks.require(fits or low - 1 < value.pinned() < high + 1, "value", rule, value)


@fill.cases
def _fill_cases(draw: Draw) -> Iterator[Case]:
    def exact(label: str, shape: tuple[int, ...], value: object) -> Case:
        return Case(label, {"input": draw.normal(*shape), "value": value}, exact_dtypes=True)

    for shape in shapes.ELEMENTWISE:
        yield exact(str(shape), shape, 2.7)
    yield exact("an int", (3, 67), -100 if draw.dtype.is_signed else 200)
    yield exact("a tensor", (3, 67), draw.normal())
    yield exact("a float32 tensor", (3, 67), draw.array(5.3, dtypes.float32))


@fill.workloads
def _fill_workloads(draw: Draw) -> Iterator[Workload]:
    for rows in shapes.timed_rows(draw):
        workload = shapes.workload(shapes.unary_arguments(value=1.5), draw, rows, 4096)
        yield workload._replace(moved_bytes=rows * 4096 * draw.dtype.size)


alias(
    "zeros_infinilm",
    fill,
    "input, out",
    implied={"value": 0.0},
    doc="`fill` with 0.",
    make_cases=shapes.unary_cases(),
)


@contract("tensors: [T], dim: int, out", tested_dtypes=dtypes.REALS)
def cat(tensors: tuple[Tensor, ...], dim: int, out: Tensor) -> None:
    """Joins one or more `tensors` along `dim`. They agree in dtype and in every other axis."""
    if not tensors:
        checks.refuse("tensors", "at least one tensor", "none")
    first = tensors[0]
    checks.rank(first, 1, math.inf)
    checks.same_dtype(*tensors)
    axis = checks.axis("dim", dim, first)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for tensor in tensors:
        checks.shape(tensor, (*before, None, *after), like=first)
    checks.output(out, (*before, sum(t.shape[axis] for t in tensors), *after), first.dtype)


def _cat_arguments(draw: Draw, dim: int, *members: tuple[int, ...]) -> dict[str, object]:
    return {"tensors": [draw.normal(*shape) for shape in members], "dim": dim}


@cat.cases
def _cat_cases(draw: Draw) -> Iterator[Case]:
    for dim, *members in (
        (0, (13,)),
        (0, (2, 67), (0, 67), (5, 67)),
        (-1, (37, 3000), (37, 0), (37, 420)),
        (-2, (2, 3, 9, 16), (2, 3, 1, 16)),
        (1, (0, 2), (0, 3)),
    ):
        yield Case(f"{members} along {dim}", _cat_arguments(draw, dim, *members))


@cat.workloads
def _cat_workloads(draw: Draw) -> Iterator[Workload]:
    # Rotated and plain channels of heads; a cache that grows by a token; image and text tokens.
    for dim, *members in (
        (-1, (1, 16, 128), (1, 16, 64)),
        (-1, (300, 16, 128), (300, 16, 64)),
        (1, (8, 2047, 128), (8, 1, 128)),
        (0, (576, 4096), (77, 4096)),
    ):
        label = " and ".join(" x ".join(map(str, shape)) for shape in members)
        yield Workload(label, functools.partial(_cat_arguments, draw, dim, *members))
