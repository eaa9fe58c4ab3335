"""Sample calls of the operators that copy, convert, fill and join."""

import functools
from collections.abc import Iterator

from infini.core import dtypes
from infini.samples import shapes
from infini.samples.generators import InputGenerator
from infini.samples.registry import Case, Workload, case, cases_of, workloads_of


@cases_of("copy")
def _copy_cases(draw: InputGenerator) -> Iterator[Case]:
    for shape in shapes.ELEMENTWISE:
        yield case(str(shape), src=draw.normal(*shape), non_blocking=False)
    yield case("broadcast", src=draw.normal(3, 1), non_blocking=True, out=draw.output(2, 3, 70))


workloads_of("copy")(
    shapes.row_workloads(4096, lambda draw, *n: {"src": draw.normal(*n), "non_blocking": False})
)


cases_of("rearrange_infinilm")(shapes.unary_cases())


@cases_of("cast")
def _cast_cases(draw: InputGenerator) -> Iterator[Case]:
    values = draw.array(draw.random.random((3, 45)) * 100)
    for dtype in dtypes.REALS:
        yield Case(f"to {dtype}", {"input": values, "out": draw.output(3, 45, dtype=dtype)}, True)
    for shape in shapes.ELEMENTWISE:
        yield Case(str(shape), {"input": draw.normal(*shape), "dtype": dtypes.float64}, True)
    yield Case("reshaped", {"input": values, "out": draw.output(9, 15, dtype=dtypes.float32)}, True)


@workloads_of("cast")
def _cast_workloads(draw: InputGenerator) -> Iterator[Workload]:
    dtype = dtypes.bfloat16 if draw.dtype is dtypes.float32 else dtypes.float32
    return shapes.unary_workloads(dtype=dtype)(draw)


@cases_of("fill")
def _fill_cases(draw: InputGenerator) -> Iterator[Case]:
    def exact(label: str, shape: tuple[int, ...], value: object) -> Case:
        return Case(label, {"input": draw.normal(*shape), "value": value}, exact_dtypes=True)

    for shape in shapes.ELEMENTWISE:
        yield exact(str(shape), shape, 2.7)
    yield exact("an int", (3, 67), -100 if draw.dtype.is_signed else 200)
    yield exact("a tensor", (3, 67), draw.normal())
    yield exact("a float32 tensor", (3, 67), draw.array(5.3, dtypes.float32))


@workloads_of("fill")
def _fill_workloads(draw: InputGenerator) -> Iterator[Workload]:
    for rows in shapes.timed_rows(draw):
        workload = shapes.workload(shapes.unary_arguments(value=1.5), draw, rows, 4096)
        yield workload._replace(moved_bytes=rows * 4096 * draw.dtype.size)


cases_of("zeros_infinilm")(shapes.unary_cases())


def _cat_arguments(draw: InputGenerator, dim: int, *members: tuple[int, ...]) -> dict[str, object]:
    return {"tensors": [draw.normal(*shape) for shape in members], "dim": dim}


@cases_of("cat")
def _cat_cases(draw: InputGenerator) -> Iterator[Case]:
    for dim, *members in (
        (0, (13,)),
        (0, (2, 67), (0, 67), (5, 67)),
        (-1, (37, 3000), (37, 0), (37, 420)),
        (-2, (2, 3, 9, 16), (2, 3, 1, 16)),
        (1, (0, 2), (0, 3)),
    ):
        yield Case(f"{members} along {dim}", _cat_arguments(draw, dim, *members))


@workloads_of("cat")
def _cat_workloads(draw: InputGenerator) -> Iterator[Workload]:
    # These join the rotated and plain channels of heads (twice), a cache and its next token, and
    # image and text tokens.
    for dim, *members in (
        (-1, (1, 16, 128), (1, 16, 64)),
        (-1, (300, 16, 128), (300, 16, 64)),
        (1, (8, 2047, 128), (8, 1, 128)),
        (0, (576, 4096), (77, 4096)),
    ):
        label = " and ".join(" x ".join(map(str, shape)) for shape in members)
        yield Workload(label, functools.partial(_cat_arguments, draw, dim, *members))
