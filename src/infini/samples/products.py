"""Sample calls of the matrix products."""

import functools
import math
from collections.abc import Iterator

from infini.core import dtypes
from infini.core.tensor import Shape
from infini.samples.generators import Array, InputGenerator
from infini.samples.registry import Case, Workload, case, cases_of, workloads_of


def _linear_arguments(
    draw: InputGenerator, rows: tuple[int, ...], width: int, depth: int
) -> dict[str, object]:
    weight = draw.normal(width, depth, scale=max(depth, 1) ** -0.5)
    return {"input": draw.normal(*rows, depth), "weight": weight}


@cases_of("linear")
def _linear_cases(draw: InputGenerator) -> Iterator[Case]:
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


@workloads_of("linear")
def _linear_workloads(draw: InputGenerator) -> Iterator[Workload]:
    sizes = [(rows, 4096, 4096) for rows in (1, 4, 16, 77, 128, 512)]
    for rows, width, depth in [*sizes, (1, 3072, 576), (512, 3072, 576), (300, 3420, 1280)]:
        make = functools.partial(_linear_arguments, draw, (rows,), width, depth)
        flops = 2 * rows * width * depth
        yield Workload(f"{rows} x {width} x {depth}", make, flops, cold=("weight",))


def _operands(draw: InputGenerator, left: Shape, right: Shape, depth: int) -> list[Array]:
    return [draw.normal(*left), draw.normal(*right, scale=max(depth, 1) ** -0.5)]


def _gemm_arguments(
    draw: InputGenerator, height: int, width: int, depth: int, trans_a: int = 0, trans_b: int = 0
) -> dict[str, object]:
    left = (depth, height) if trans_a else (height, depth)
    a, b = _operands(draw, left, (width, depth) if trans_b else (depth, width), depth)
    return {"a": a, "b": b, "trans_a": trans_a, "trans_b": trans_b}


@cases_of("gemm")
def _gemm_cases(draw: InputGenerator) -> Iterator[Case]:
    shapes = [((0, 5), (5, 3)), ((20, 0), (0, 17)), ((2, 50), (50, 37)), ((3, 19, 40), (40, 23))]
    for left, right in shapes:
        a, b = _operands(draw, left, right, left[-1])
        yield case(f"{left} by {right}", a=a, b=b)
    yield case("`a` swapped", **_gemm_arguments(draw, 29, 45, 70, trans_a=True), alpha=0.5, beta=2)
    for label, c in (("a row", draw.normal(21)), ("a matrix", draw.normal(33, 21))):
        arguments = _gemm_arguments(draw, 33, 21, 500, trans_b=1)
        yield case(f"`b` swapped, plus {label}", **arguments, c=c, alpha=-1.5, beta=0.25)
    yield case("`alpha` of 0", **arguments, c=c, alpha=0, beta=0.25)


@workloads_of("gemm")
def _gemm_workloads(draw: InputGenerator) -> Iterator[Workload]:
    sizes = [(1024, 1024, 1024, trans_a, trans_b) for trans_a in (0, 1) for trans_b in (0, 1)]
    for height, width, depth, trans_a, trans_b in [
        *sizes,
        (1, 4096, 4096, 0, 0),
        (64, 4096, 4096, 0, 0),
        (300, 3420, 1280, 0, 0),
    ]:
        make = functools.partial(_gemm_arguments, draw, height, width, depth, trans_a, trans_b)
        label = f"{height} x {width} x {depth}, {'NT'[trans_a]}{'NT'[trans_b]}"
        yield Workload(label, make, 2 * height * width * depth, cold=("b",))


def _matmul_arguments(draw: InputGenerator, left: Shape, right: Shape) -> dict[str, object]:
    return dict(zip(("input", "other"), _operands(draw, left, right, left[-1]), strict=True))


@cases_of("matmul")
def _matmul_cases(draw: InputGenerator) -> Iterator[Case]:
    shapes: list[tuple[Shape, Shape]] = [((37,), (37,)), ((3, 30), (30,)), ((30,), (2, 30, 41))]
    shapes += [((0, 4, 3), (3, 2)), ((2, 9, 35), (35, 18)), ((3, 1, 17, 20), (2, 20, 26))]
    for left, right in shapes:
        yield Case(f"{left} by {right}", _matmul_arguments(draw, left, right))


@workloads_of("matmul")
def _matmul_workloads(draw: InputGenerator) -> Iterator[Workload]:
    shapes: list[tuple[Shape, Shape]] = [((4, 77, 1280), (1280, 3420)), ((512, 4096), (4096, 4096))]
    shapes += [((32, 512, 128), (32, 128, 512)), ((32, 512, 512), (32, 512, 128))]
    for left, right in shapes:
        make = functools.partial(_matmul_arguments, draw, left, right)
        yield Workload(f"{left} by {right}", make, 2 * math.prod(left) * right[-1])
