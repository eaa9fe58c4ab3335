"""Sample calls of `embedding`."""

import math
from collections.abc import Iterator

from infini.core import dtypes
from infini.samples import shapes
from infini.samples.generators import InputGenerator
from infini.samples.registry import Case, Workload, case, cases_of, workloads_of


@cases_of("embedding")
def _embedding_cases(draw: InputGenerator) -> Iterator[Case]:
    flags = {"scale_grad_by_freq": False, "sparse": False}
    for shape, dtype in (((), dtypes.int64), ((0,), dtypes.int64), ((3, 70), dtypes.int32)):
        ids = draw.indices(50, *shape, dtype=dtype)
        yield case(str(shape), input=ids, weight=draw.normal(50, 577))
    ids = draw.indices(9, 30)
    yield case("padding", input=ids, weight=draw.normal(12, 8), padding_idx=-12, **flags)
    unlimited = {"padding_idx": 3, "max_norm": None, "norm_type": 2.0, **flags}
    yield case("no norm", input=ids, weight=draw.normal(12, 8), **unlimited)
    for norm_type, max_norm in ((2.0, 6.0), (1.0, 29.0), (3.5, 3.5), (math.inf, 2.2)):
        renorm = {"padding_idx": None, "max_norm": max_norm, "norm_type": norm_type, **flags}
        yield case(f"{norm_type}-norm", input=ids, weight=draw.normal(12, 37), **renorm)


@workloads_of("embedding")
def _embedding_workloads(draw: InputGenerator) -> Iterator[Workload]:
    def make(draw: InputGenerator, rows: int, width: int) -> dict[str, object]:
        return {"input": draw.indices(8192, rows), "weight": draw.normal(8192, width)}

    for rows in shapes.timed_rows(draw):
        workload = shapes.workload(make, draw, rows, 4096)
        yield workload._replace(moved_bytes=2 * rows * 4096 * draw.dtype.size)
