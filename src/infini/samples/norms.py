"""Sample calls of the norms."""

from collections.abc import Iterator

from infini.core import dtypes
from infini.samples import shapes
from infini.samples.generators import InputGenerator
from infini.samples.registry import Case, case, cases_of, workloads_of


@cases_of("rms_norm")
def _rms_norm_cases(draw: InputGenerator) -> Iterator[Case]:
    for shape in shapes.ROWS:
        yield case(str(shape), input=draw.normal(*shape), weight=draw.normal(shape[-1]))
    for dtype in (dtypes.bfloat16, dtypes.float32):
        weight = draw.normal(150, dtype=dtype)
        yield case(f"{dtype} weight", input=draw.normal(3, 150), weight=weight, eps=0.25)
    yield case("no weight", input=draw.normal(3, 150), weight=None, eps=0.25)


workloads_of("rms_norm")(
    shapes.row_workloads(
        4096,
        lambda draw, rows, n: {"input": draw.normal(rows, n), "weight": draw.normal(n)},
        *shapes.AWKWARD,
    )
)


def _residual_tensors(draw: InputGenerator, *shape: int) -> dict[str, object]:
    tensors = {"input": draw.normal(*shape), "residual": draw.normal(*shape)}
    return {**tensors, "weight": draw.normal(shape[-1])}


def _fused_arguments(draw: InputGenerator, *shape: int) -> dict[str, object]:
    return {**_residual_tensors(draw, *shape), "epsilon": 1e-5}


@cases_of("fused_add_rms_norm")
def _fused_cases(draw: InputGenerator) -> Iterator[Case]:
    for shape in shapes.ROWS:
        yield Case(str(shape), _fused_arguments(draw, *shape))
    for weight in (None, draw.normal(150, dtype=dtypes.float32)):
        label = "no weight" if weight is None else "float32 weight"
        yield Case(label, {**_fused_arguments(draw, 3, 150), "weight": weight})
    if draw.dtype in dtypes.HALVES:
        residual = draw.normal(3, 150, dtype=dtypes.float32)
        yield Case("float32 residual", {**_fused_arguments(draw, 3, 150), "residual": residual})


workloads_of("fused_add_rms_norm")(shapes.row_workloads(4096, _fused_arguments, *shapes.AWKWARD))


@cases_of("add_rms_norm")
def _add_rms_norm_cases(draw: InputGenerator) -> Iterator[Case]:
    for shape in shapes.ROWS:
        yield Case(str(shape), _residual_tensors(draw, *shape))
    for eps, dtype in ((None, draw.dtype), (0.25, dtypes.float32)):
        changes = {"eps": eps, "weight": draw.normal(150, dtype=dtype)}
        yield Case(f"eps {eps}, {dtype} weight", {**_residual_tensors(draw, 3, 150), **changes})


workloads_of("add_rms_norm")(shapes.row_workloads(4096, _residual_tensors, *shapes.AWKWARD))


def _layer_arguments(draw: InputGenerator, *shape: int) -> dict[str, object]:
    per_column = {"weight": draw.normal(shape[-1]), "bias": draw.normal(shape[-1])}
    return {"input": draw.normal(*shape), **per_column, "eps": 1e-5}


@cases_of("layer_norm")
def _layer_norm_cases(draw: InputGenerator) -> Iterator[Case]:
    for shape in shapes.ROWS:
        yield Case(str(shape), _layer_arguments(draw, *shape))
    variants: dict[str, dict[str, object]] = {
        "a large mean": {"input": draw.array(60 + draw.random.standard_normal((3, 150)))},
        "no weight": {"weight": None, "eps": 0.25},
        "float32 weight, no bias": {"weight": draw.normal(150, dtype=dtypes.float32), "bias": None},
    }
    for label, changes in variants.items():
        yield Case(label, {**_layer_arguments(draw, 3, 150), **changes})


workloads_of("layer_norm")(shapes.row_workloads(4096, _layer_arguments, (197, 768), (1500, 1280)))
