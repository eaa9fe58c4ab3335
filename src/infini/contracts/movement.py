"""Copying, converting, filling and joining."""

import math

import numpy as np

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Arguments, Tolerance, alias, contract
from infini.core.dtypes import DType
from infini.core.tensor import Number, Tensor


@contract("src, non_blocking: bool = False, out", tested_dtypes=dtypes.REALS)
def copy(src: Tensor, out: Tensor) -> None:
    """`out = src`, broadcast to the shape of `out`. `non_blocking` has no effect."""
    checks.output(out, out.shape if checks.is_given(out) else src.shape, src.dtype)
    checks.broadcasts_to(src, out.shape)


@contract("input, out", tested_dtypes=dtypes.REALS, replacement="copy")
def rearrange_infinilm(input: Tensor, out: Tensor) -> None:
    """`copy`, between tensors of one shape."""
    checks.output(out, input.shape, input.dtype)


@rearrange_infinilm.adapts_to(copy)
def _as_copy(input: Tensor, out: Tensor) -> Arguments:
    return {"src": input, "non_blocking": False, "out": out}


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
        # A cached plan's range is compared in float64, which cannot hold the limits of 64-bit
        # integers exactly. A value beyond 2^53 is therefore checked on its own.
        fits = value.is_within(max(low, -(2**53)), min(high, 2**53))
        rule = f"to be from {low} to {high} for {out.dtype}"
        checks.require(fits or low - 1 < value.pinned() < high + 1, "value", rule, value)


alias("zeros_infinilm", fill, "input, out", implied={"value": 0.0}, doc="`fill` with 0.")


@contract("tensors: [T], dim: int = 0, out", tested_dtypes=dtypes.REALS)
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
