"""Activations, plain and gated."""

import math
from collections.abc import Iterator

from infini.contracts import checks, shapes
from infini.core.contract import Tolerance, contract
from infini.core.samples import Case, Draw, case
from infini.core.tensor import Tensor


@contract("input, out", tolerance=Tolerance(1e-5, 1e-3, (1e-2, 5e-3)))
def silu(input: Tensor, out: Tensor) -> None:
    """`out = input * sigmoid(input)`."""
    checks.float_like(input, out)


silu.cases(shapes.unary_cases())
silu.workloads(shapes.unary_workloads())


def _check_gated(input: Tensor, out: Tensor) -> None:
    checks.floats(input)
    checks.rank(input, 1, math.inf)
    checks.require(input.shape[-1] % 2 == 0, "input", "an even last axis", f"shape {input.shape}")
    checks.output(out, (*input.shape[:-1], input.shape[-1] // 2), input.dtype)


def _gated_cases(draw: Draw) -> Iterator[Case]:
    for *rows, width in shapes.ROWS:
        yield case(str((*rows, 2 * width)), input=draw.uniform(*rows, 2 * width))


@contract("input, out", tolerance=Tolerance(1e-7, 1e-3, (1e-2, 5e-3)))
def silu_and_mul(input: Tensor, out: Tensor) -> None:
    """`out = silu(input[..., :d]) * input[..., d:]`, for an input whose last axis is `2 * d`."""
    _check_gated(input, out)


silu_and_mul.cases(_gated_cases)
silu_and_mul.workloads(shapes.unary_workloads(2 * 14336))
