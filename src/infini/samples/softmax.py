"""Sample calls of the softmax operators."""

from collections.abc import Iterator

from infini.core import dtypes
from infini.samples import shapes
from infini.samples.generators import InputGenerator
from infini.samples.registry import Case, Workload, case, cases_of, workloads_of

_VOCABULARIES = ((1, 128256), (16, 128256))
_ATTENTION_SCORES = ((32, 1, 4096), (9, 77, 77), (32, 300, 300), (8, 512, 2048))


@cases_of("softmax")
def _softmax_cases(draw: InputGenerator) -> Iterator[Case]:
    along_rows = [(shape, -1) for shape in ((), *shapes.ROWS, (2, 9001))]
    along_columns = [((5, 77), 0), ((3, 150, 2, 45), 1), ((2, 0, 9), -2), ((300, 3), 0)]
    for shape, dim in along_rows + along_columns:
        yield case(f"{shape} along {dim}", input=draw.normal(*shape, scale=3), dim=dim)
    yield case("large values", input=draw.normal(3, 37, scale=300), dim=-1)
    other = dtypes.bfloat16 if draw.dtype is dtypes.float32 else dtypes.float32
    for dtype in (draw.dtype, other):
        arguments = {"input": draw.normal(3, 50, scale=3), "dim": 1, "dtype": dtype}
        yield Case(f"as {dtype}", arguments, exact_dtypes=True)


@workloads_of("softmax")
def _softmax_workloads(draw: InputGenerator) -> Iterator[Workload]:
    yield from shapes.unary_workloads(dim=-1)(draw)
    for shape in (*_VOCABULARIES, *_ATTENTION_SCORES[1:3]):
        yield shapes.workload(shapes.unary_arguments(dim=-1), draw, *shape)
    # These shapes are an object detector's box bins and a segmentation model's classes per pixel.
    for maps in ((1, 16, 4, 8400), (2, 150, 128, 128)):
        plain = shapes.workload(shapes.unary_arguments(dim=1), draw, *maps)
        yield plain._replace(label=f"{plain.label}, along 1")


@cases_of("scaled_softmax")
def _scaled_cases(draw: InputGenerator) -> Iterator[Case]:
    for shape in (*shapes.ROWS, (2, 9001)):
        yield case(str(shape), input=draw.normal(*shape, scale=3), scale=1.25)
    yield case("large values", input=draw.normal(3, 37, scale=300), scale=2.0)
    for scale in (0, -0.7):
        yield case(f"scale {scale}", input=draw.normal(3, 37, scale=3), scale=scale)


@workloads_of("scaled_softmax")
def _scaled_workloads(draw: InputGenerator) -> Iterator[Workload]:
    return (shapes.workload(shapes.unary_arguments(scale=1.25), draw, *n) for n in _VOCABULARIES)


@cases_of("causal_softmax")
def _causal_cases(draw: InputGenerator) -> Iterator[Case]:
    for shape in ((1, 1), (0, 3, 3), (70, 70), (3, 5, 77), (2, 2, 3, 5), (4, 4098)):
        yield case(str(shape), input=draw.normal(*shape, scale=3))
    yield case("large values", input=draw.normal(5, 37, scale=300))


@workloads_of("causal_softmax")
def _causal_workloads(draw: InputGenerator) -> Iterator[Workload]:
    return (shapes.workload(shapes.unary_arguments(), draw, *n) for n in _ATTENTION_SCORES)
