"""Sample calls of rotary position embedding."""

import functools
from collections.abc import Iterator

import numpy as np

from infini.core import dtypes
from infini.samples import shapes
from infini.samples.generators import FuzzGenerator, InputGenerator
from infini.samples.registry import Case, Workload, cases_of, variation_of, workloads_of


def _arguments(
    draw: InputGenerator,
    tokens: tuple[int, ...],
    heads: int,
    head_size: int,
    width: int,
    **changes: object,
) -> dict[str, object]:
    angles = draw.random.random((64, width // 2)) * 7
    return {
        "positions": draw.indices(64, *tokens),
        "query": draw.normal(*tokens, heads, head_size),
        "key": draw.normal(*tokens, heads // 4 * head_size),
        "cos_sin_cache": draw.array(np.hstack([np.cos(angles), np.sin(angles)])),
        "head_size": head_size,
        "is_neox": True,
        **changes,
    }


def _in_sections(
    draw: InputGenerator, tokens: tuple[int, ...], section: list[int], interleaved: bool
) -> dict[str, object]:
    positions = draw.indices(64, 3, *tokens)
    return {"positions": positions, "mrope_section": section, "mrope_interleaved": interleaved}


@cases_of("rotary_embedding")
def _cases(draw: InputGenerator) -> Iterator[Case]:
    make = functools.partial(_arguments, draw)
    for is_neox in (True, False):
        style = "halves" if is_neox else "adjacent"
        yield Case(f"{style}, 128", make((70,), 8, 128, 128, is_neox=is_neox))
        yield Case(f"{style}, 46, batched", make((2, 3), 4, 46, 46, is_neox=is_neox))
        partial = {"rope_dim_offset": 5, "inverse": True, "is_neox": is_neox}
        yield Case(f"{style}, partial", make((3,), 4, 96, 72, **partial))
    yield Case("no tokens", make((0,), 4, 16, 16))
    yield Case("one token, int32", make((), 4, 16, 16, positions=draw.array(9, dtypes.int32)))
    table = draw.uniform(64, 32, dtype=dtypes.float32)
    yield Case("no key, float32 table", make((5,), 3, 32, 32, key=None, cos_sin_cache=table))
    yield Case("sections", make((5,), 4, 46, 46, **_in_sections(draw, (5,), [5, 10, 8], False)))
    mixed = _in_sections(draw, (2, 3), [11, 11, 10], True)
    yield Case("interleaved sections, batched", make((2, 3), 4, 96, 64, **mixed))


@variation_of("rotary_embedding")
def _variation(draw: FuzzGenerator) -> Case:
    width, spare = draw.option(2, 6, 16, 46, 64, 72, 128), draw.pick(0, 0, 1, 24)
    heads, *tokens = draw.sizes(draw.option(1, 2, 2, 3), room=4 / (width + spare))
    arguments = _arguments(draw, tuple(tokens), heads, width + spare, width)
    arguments |= {name: draw.option(False, True) for name in ("is_neox", "inverse")}
    arguments |= draw.option({}, {"key": None}, {"key": draw.normal(*tokens, 2, width + spare)})
    pairs = width // 2
    height, breadth = draw.option((pairs // 3,) * 2, (pairs // 2, 0), (0, pairs))
    section = [pairs - height - breadth, height, breadth]
    sections = _in_sections(draw, tuple(tokens), section, draw.option(False, True))
    arguments |= draw.option({}, {}, sections if tokens else {})
    return Case("", {**arguments, "rope_dim_offset": draw.between(0, spare)})


@workloads_of("rotary_embedding")
def _workloads(draw: InputGenerator) -> Iterator[Workload]:
    def plain(draw: InputGenerator, rows: int, _: int) -> dict[str, object]:
        return _arguments(draw, (rows,), 32, 128, 128)

    def as_qwen3_vl(draw: InputGenerator, rows: int, width: int) -> dict[str, object]:
        return plain(draw, rows, width) | _in_sections(draw, (rows,), [24, 20, 20], True)

    yield from shapes.row_workloads(40 * 128, plain)(draw)
    for workload in shapes.row_workloads(40 * 128, as_qwen3_vl)(draw):
        yield workload._replace(label=f"{workload.label}, in sections")


def _legacy_arguments(
    draw: InputGenerator, shape: tuple[int, ...], is_neox: bool = False
) -> dict[str, object]:
    angles = draw.random.random((64, shape[-1] // 2)) * 7
    return {
        "input": draw.normal(*shape),
        "pos_ids": draw.indices(64, *shape[:-2]),
        "sin_table": draw.array(np.sin(angles)),
        "cos_table": draw.array(np.cos(angles)),
        "is_neox": is_neox,
    }


@cases_of("rotary_embedding_infinilm")
def _legacy_cases(draw: InputGenerator) -> Iterator[Case]:
    make = functools.partial(_legacy_arguments, draw)
    for is_neox in (True, False):
        yield Case(f"is_neox={is_neox}", make((40, 8, 46), is_neox))
        yield Case(f"is_neox={is_neox}, batched", make((2, 3, 4, 46), is_neox))
    yield Case("no tokens", make((0, 4, 16)))
    shared = {
        "pos_ids": draw.indices(64, 5, dtype=dtypes.int32),
        "sin_table": draw.uniform(64, 32, dtype=dtypes.float32),
        "cos_table": draw.uniform(64, 32, dtype=dtypes.float32),
    }
    yield Case("shared positions, float32 tables", {**make((3, 5, 2, 64)), **shared})


@variation_of("rotary_embedding_infinilm")
def _legacy_variation(draw: FuzzGenerator) -> Case:
    size = draw.option(2, 6, 16, 46, 64, 128)
    shape = (*draw.sizes(draw.option(2, 3), room=4 / size), size)
    arguments = _legacy_arguments(draw, shape, draw.option(False, True))
    return Case("", arguments | draw.option({}, {"pos_ids": draw.indices(64, shape[-3])}))


workloads_of("rotary_embedding_infinilm")(
    shapes.row_workloads(32 * 128, lambda draw, rows, _: _legacy_arguments(draw, (rows, 32, 128)))
)
