"""Matrix products. They accumulate in float32, or in float64 if an operand is."""

import functools
import math
from collections.abc import Iterator

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Tolerance, contract
from infini.core.samples import Case, Draw, Workload, case
from infini.core.tensor import Tensor


@contract("input, weight, bias?, out", tolerance=Tolerance(1e-4, 1e-2, 1e-2))
def linear(input: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """`out = input @ weight.T + bias`, for `input` of `[..., K]` and `weight` of `[N, K]`.

    `weight`, `bias` and a given `out` may each have another float dtype than `input`.
    """
    checks.floats(input, weight, bias)
    checks.rank(input, 1, math.inf)
    checks.shape(weight, (None, input.shape[-1]), like=input)
    checks.shape(bias, weight.shape[:1], like=weight)
    checks.output(out, (*input.shape[:-1], weight.shape[0]), input.dtype, also=dtypes.FLOATS)


def _linear_arguments(
    draw: Draw, rows: tuple[int, ...], width: int, depth: int
) -> dict[str, object]:
    weight = draw.normal(width, depth, scale=max(depth, 1) ** -0.5)
    return {"input": draw.normal(*rows, depth), "weight": weight}


@linear.cases
def _linear_cases(draw: Draw) -> Iterator[Case]:
    sizes = [
        ((), 5, 7),
        ((0,), 4, 8),
        ((3,), 9, 0),
        ((40,), 9, 0),
        ((1,), 1001, 576),
        ((2, 3), 33, 70),
    ]
    sizes += [((7,), 6, 131), ((17,), 50, 33), ((77,), 301, 1100), ((3, 150), 19, 64)]
    for rows, width, depth in sizes:
        arguments = _linear_arguments(draw, rows, width, depth)
        yield case(f"{rows} x {width} x {depth}", **arguments, bias=draw.normal(width))
    for count in (2, 50):
        yield Case(f"{count} rows, no bias", _linear_arguments(draw, (count,), 21, 100))
        weight = draw.normal(21, 100, scale=0.1, dtype=dtypes.bfloat16)
        yield case(f"{count} rows, bfloat16 weight", input=draw.normal(count, 100), weight=weight)


@linear.workloads
def _linear_workloads(draw: Draw) -> Iterator[Workload]:
    sizes = [(rows, 4096, 4096) for rows in (1, 4, 16, 77, 128, 512)]
    for rows, width, depth in [*sizes, (1, 3072, 576), (512, 3072, 576), (300, 3420, 1280)]:
        make = functools.partial(_linear_arguments, draw, (rows,), width, depth)
        flops = 2 * rows * width * depth
        yield Workload(f"{rows} x {width} x {depth}", make, flops, cold=("weight",))
