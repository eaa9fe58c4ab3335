"""Softmax: plain, scaled and causal."""

import math
from collections.abc import Iterator

from infini.contracts import checks, shapes
from infini.core import dtypes
from infini.core.contract import Tolerance, alias, contract
from infini.core.dtypes import DType
from infini.core.samples import Case, Draw, Workload, case
from infini.core.tensor import Number, Tensor

_TOLERANCE = Tolerance(1e-5, 1e-2, 1e-2)
_VOCABULARIES = ((1, 128256), (16, 128256))
_ATTENTION_SCORES = ((32, 1, 4096), (9, 77, 77), (32, 300, 300), (8, 512, 2048))


@contract(
    "input, dim: int, dtype: dtype?, out", tolerance=Tolerance((1e-5, 3e-5), (1e-2, 1e-3), 1e-2)
)
def softmax(input: Tensor, dim: int, dtype: DType | None, out: Tensor) -> None:
    """`out = exp(input) / sum(exp(input))` along `dim`, without overflow.

    With `dtype`, `input` is converted to it first, and `out` has that dtype. A line that holds NaN
    or `inf`, or nothing but `-inf`, becomes NaN.
    """
    checks.floats(input)
    checks.axis("dim", dim, input)
    if dtype is not None and dtype not in dtypes.FLOATS:
        checks.refuse("dtype", f"to be {' or '.join(map(str, dtypes.FLOATS))}", dtype, TypeError)
    checks.output(out, input.shape, dtype or input.dtype)


@softmax.cases
def _softmax_cases(draw: Draw) -> Iterator[Case]:
    along_rows = [(shape, -1) for shape in ((), *shapes.ROWS, (2, 9001))]
    along_columns = [((5, 77), 0), ((3, 150, 2, 45), 1), ((2, 0, 9), -2), ((300, 3), 0)]
    for shape, dim in along_rows + along_columns:
        yield case(f"{shape} along {dim}", input=draw.normal(*shape, scale=3), dim=dim)
    other = dtypes.bfloat16 if draw.dtype is dtypes.float32 else dtypes.float32
    for dtype in (draw.dtype, other):
        arguments = {"input": draw.normal(3, 50, scale=3), "dim": 1, "dtype": dtype}
        yield Case(f"as {dtype}", arguments, exact_dtypes=True)


@softmax.workloads
def _softmax_workloads(draw: Draw) -> Iterator[Workload]:
    yield from shapes.unary_workloads(dim=-1)(draw)
    for shape in (*_VOCABULARIES, *_ATTENTION_SCORES[1:3]):
        yield shapes.workload(shapes.unary_arguments(dim=-1), draw, *shape)
    # The bins of a detector's boxes, and the classes of a segmentation model's pixels.
    for maps in ((1, 16, 4, 8400), (2, 150, 128, 128)):
        plain = shapes.workload(shapes.unary_arguments(dim=1), draw, *maps)
        yield plain._replace(label=f"{plain.label}, along 1")


alias("softmax_infinilm", softmax)


@contract("input, scale: float, out", tolerance=_TOLERANCE, replacement="softmax")
def scaled_softmax(input: Tensor, scale: Number, out: Tensor) -> None:
    """`out = softmax(scale * input)` along the last axis, for a finite `scale`."""
    checks.float_like(input, out)
    checks.rank(input, 1, math.inf)
    checks.finite(scale)


@scaled_softmax.cases
def _scaled_cases(draw: Draw) -> Iterator[Case]:
    for shape in (*shapes.ROWS, (2, 9001)):
        yield case(str(shape), input=draw.normal(*shape, scale=3), scale=1.25)
    for scale in (0, -0.7):
        yield case(f"scale {scale}", input=draw.normal(3, 37, scale=3), scale=scale)


@scaled_softmax.workloads
def _scaled_workloads(draw: Draw) -> Iterator[Workload]:
    return (shapes.workload(shapes.unary_arguments(scale=1.25), draw, *n) for n in _VOCABULARIES)


alias("scaled_softmax_infinilm", scaled_softmax)


@contract("input, out", tolerance=_TOLERANCE, replacement="softmax")
def causal_softmax(input: Tensor, out: Tensor) -> None:
    """The softmax of attention scores, `[..., Q, K]` with `Q <= K`, under a causal mask.

    Row `i` covers the columns `j <= i + K - Q`, so the diagonal ends at the bottom right. The other
    columns are written as 0, whatever they held.
    """
    checks.float_like(input, out)
    checks.rank(input, 2, math.inf)
    queries, keys = input.shape[-2:]
    checks.require(queries <= keys, "input", "no more rows than columns", f"shape {input.shape}")


@causal_softmax.cases
def _causal_cases(draw: Draw) -> Iterator[Case]:
    for shape in ((1, 1), (0, 3, 3), (70, 70), (3, 5, 77), (2, 2, 3, 5), (4, 4098)):
        yield case(str(shape), input=draw.normal(*shape, scale=3))


@causal_softmax.workloads
def _causal_workloads(draw: Draw) -> Iterator[Workload]:
    return (shapes.workload(shapes.unary_arguments(), draw, *n) for n in _ATTENTION_SCORES)


alias("causal_softmax_infinilm", causal_softmax)
