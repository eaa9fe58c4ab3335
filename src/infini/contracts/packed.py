"""Operators on packed weights."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Arguments, Rule, Tolerance, contract
from infini.core.errors import suggestion
from infini.core.tensor import Tensor
from infini.formats.layout import RECORD
from infini.formats.packed import MOST_ROWS, PackedWeight
from infini.formats.table import FORMATS

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")
LARGEST_ACTIVATION_CODE = 127
SMALLEST_ROUNDED = 2.0**-119
"""A block of activations below this rounds to zeros, as its scale would be subnormal."""


def check_weight(weight: PackedWeight, name: str = "weight") -> list[Rule]:
    data, order, format, rows, columns = weight
    if format not in FORMATS:
        got = f"{format[:80]!r}{suggestion(format[:80], FORMATS)}"
        checks.refuse(f"{name}.format", "the name of a weight format", got)
    layout = FORMATS[format].layout
    is_possible = 0 <= rows < MOST_ROWS and 0 <= columns < MOST_ROWS and layout.fits(columns)
    checks.require(is_possible, name, f"a shape that {format} can hold", (rows, columns))
    checks.dtype_in(data, (dtypes.uint8,))
    checks.shape(data, layout.data_shape(rows, columns))
    checks.shape(order, (columns,))
    return [] if order is None else [checks.indices(order, columns)]


@contract(
    "input, weight: packed, bias?, out",
    "input, weight: packed, bias?, activation: str?, gate?, residual?, out",
    tolerance=Tolerance(1e-5, (6e-4, 2e-5), (4e-3, 2e-5), float64=1e-5),
)
def quantized_linear(
    input: Tensor,
    weight: tuple[Any, ...],
    bias: Tensor | None,
    activation: str | None,
    gate: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
) -> list[Rule]:
    """`out = activation(input @ weight.T + bias) * gate + residual`, for `input` of `[..., K]` and
    a weight of `[N, K]` from `infini.quantize`.

    `activation` is "silu", "gelu", "gelu_tanh" or "relu". `gate` and `residual` have the shape of
    `out`, and may be `out` itself. Each tensor may have another float dtype than `input`.

    Slot 0 sums in float32. For a weight of integer codes it first rounds each 32 values of a row
    of `input` to int8, with a float32 scale, and a NaN or an infinity there makes that row of the
    product NaN. On CPU, a row's bits do not depend on the other rows, or on the number of threads.
    The PyTorch slot does not round `input`.
    """
    packed = PackedWeight(*weight)
    rules = check_weight(packed)
    checks.floats(input, bias, gate, residual)
    checks.rank(input, 1, math.inf)
    rule = f"a last axis of {packed.columns} to match `weight`"
    checks.require(input.shape[-1] == packed.columns, "input", rule, f"shape {input.shape}")
    checks.shape(bias, (packed.rows,))
    checks.one_of("activation", activation, (None, *ACTIVATIONS))
    shape = (*input.shape[:-1], packed.rows)
    checks.shape(gate, shape)
    checks.shape(residual, shape)
    checks.output(out, shape, input.dtype, also=dtypes.FLOATS)
    return rules


@quantized_linear.rounds
def with_rounded_input(input: NDArray[Any], weight: PackedWeight) -> Arguments:
    """Models slot 0's rounding in NumPy. As in the kernel, steps that decide ties use float32."""
    with np.errstate(all="ignore"):
        values = input.astype(np.float32)
        if FORMATS[weight.format].layout.floats or not input.size:
            return {"input": values.astype(np.float64)}
        values = values if weight.order is None else values[..., weight.order]
        blocks = values.reshape(*input.shape[:-1], -1, RECORD)
        largest, top = abs(blocks).max(-1, keepdims=True), np.float32(LARGEST_ACTIVATION_CODE)
        codes = np.rint(blocks * np.where(largest < SMALLEST_ROUNDED, 0, top / largest))
        rounded = (codes.astype(np.float64) * (largest / top)).reshape(input.shape)
        rounded[~np.isfinite(values).all(-1)] = np.nan
    return {"input": rounded, "weight": weight._replace(order=None)}


@contract(
    "input, weight: packed, out", tolerance=Tolerance((2e-7, 0), (6e-4, 1e-7), (4e-3, 0), (2e-7, 0))
)
def quantized_embedding(input: Tensor, weight: tuple[Any, ...], out: Tensor) -> list[Rule]:
    """`out = weight[input]`, for int32 or int64 `input` of any shape and a weight of `[V, D]` from
    `infini.quantize`.

    The values are those of float32. A given `out` may have any float dtype.
    """
    packed = PackedWeight(*weight)
    rules = check_weight(packed)
    checks.output(out, (*input.shape, packed.columns), dtypes.float32, also=dtypes.FLOATS)
    return [*rules, checks.indices(input, packed.rows)]
