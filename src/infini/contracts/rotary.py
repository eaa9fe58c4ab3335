"""Rotary position embedding."""

import functools
from collections.abc import Iterator

import numpy as np

from infini.contracts import checks, shapes
from infini.core import dtypes
from infini.core.contract import Rule, Tolerance, contract
from infini.core.samples import Case, Draw, Vary, varies
from infini.core.tensor import Tensor


def rotated_channels(
    tensor: Tensor, positions: Tensor, head_size: int, offset: int, width: int
) -> Tensor:
    """What `rotary_embedding` changes of a query or key, as `[*positions.shape, heads, width]`."""
    if tensor.rank == positions.rank + 1:
        tensor = tensor.unflatten(-1, (tensor.shape[-1] // head_size, head_size))
    return tensor.narrow(-1, offset, width)


@contract(
    "positions, query: inout, key: inout?, cos_sin_cache, head_size: int, is_neox: bool, "
    "rope_dim_offset: int = 0, inverse: bool = False",
    tolerance=Tolerance(1e-5, 1e-3, (2e-2, 1e-2)),
)
def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    cos_sin_cache: Tensor,
    head_size: int,
    rope_dim_offset: int,
) -> list[Rule]:
    """Rotates `query` and `key` in place, each `[*positions.shape, heads * head_size]` or
    `[*positions.shape, heads, head_size]`.

    Row `p` of `cos_sin_cache`, `[max_position, R]`, holds `R / 2` cosines and then `R / 2` sines.
    Only the `R` channels from `rope_dim_offset` change. Among them pair `i` is `(i, i + R / 2)` if
    `is_neox`, else `(2 * i, 2 * i + 1)`, and `(x, y)` becomes
    `(x * cos - y * sin, y * cos + x * sin)`. `inverse` negates the sines.
    """
    checks.floats(query, cos_sin_cache)
    checks.same_dtype(query, key)
    checks.rank(cos_sin_cache, 2)
    checks.require(head_size > 0, "head_size", "to be positive", head_size)
    count, width = cos_sin_cache.shape
    rule = f"an even width of at most `head_size`, {head_size}"
    checks.require(width % 2 == 0 and width <= head_size, "cos_sin_cache", rule, width)
    rule = f"to be from 0 to {head_size - width}"
    checks.require(
        0 <= rope_dim_offset <= head_size - width, "rope_dim_offset", rule, rope_dim_offset
    )
    for tensor in (query, key):
        if tensor is not None and tensor.rank == positions.rank + 2:
            checks.shape(tensor, (*positions.shape, None, head_size), like=positions)
        elif tensor is not None:
            checks.shape(tensor, (*positions.shape, None), like=positions)
            rule = f"a last axis that is a multiple of `head_size`, {head_size}"
            checks.require(tensor.shape[-1] % head_size == 0, tensor.name, rule, tensor.shape)
    return [checks.indices(positions, count)]


def _arguments(
    draw: Draw, tokens: tuple[int, ...], heads: int, head_size: int, width: int, **changes: object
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


@rotary_embedding.cases
def _cases(draw: Draw) -> Iterator[Case]:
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


@varies(rotary_embedding)
def _variation(draw: Vary) -> Case:
    width, spare = draw.option(2, 6, 16, 46, 64, 72, 128), draw.pick(0, 0, 1, 24)
    heads, *tokens = draw.sizes(draw.option(1, 2, 2, 3), room=4 / (width + spare))
    arguments = _arguments(draw, tuple(tokens), heads, width + spare, width)
    arguments |= {name: draw.option(False, True) for name in ("is_neox", "inverse")}
    arguments |= draw.option({}, {"key": None}, {"key": draw.normal(*tokens, 2, width + spare)})
    return Case("", {**arguments, "rope_dim_offset": draw.between(0, spare)})


rotary_embedding.workloads(
    shapes.row_workloads(40 * 128, lambda draw, rows, _: _arguments(draw, (rows,), 32, 128, 128))
)


@contract(
    "input, pos_ids, sin_table, cos_table, is_neox: bool, out",
    tolerance=Tolerance(1e-5, 1e-2, (5e-2, 2e-2)),
    replacement="rotary_embedding",
)
def rotary_embedding_infinilm(
    input: Tensor, pos_ids: Tensor, sin_table: Tensor, cos_table: Tensor, out: Tensor
) -> list[Rule]:
    """Rotates whole heads of `input`, `[S, H, D]` or `[B, S, H, D]`, into `out`.

    `pos_ids`, `[S]` or `[B, S]`, picks rows of the tables, which are `[positions, D / 2]`.
    `is_neox` has the opposite meaning to that in `rotary_embedding`: pair `i` is
    `(2 * i, 2 * i + 1)` if it is true, else `(i, i + D / 2)`.
    """
    checks.floats(sin_table, cos_table)
    checks.rank(input, 3, 4)
    checks.float_like(input, out)
    checks.require(input.shape[-1] % 2 == 0, "input", "an even head size", input.shape[-1])
    checks.shape(sin_table, (None, input.shape[-1] // 2), like=input)
    checks.shape(cos_table, sin_table.shape, like=sin_table)
    checks.rank(pos_ids, 1, 2)
    checks.shape(pos_ids, (1, *input.shape[:-2])[-pos_ids.rank :], like=input)
    return [checks.indices(pos_ids, sin_table.shape[0])]


def _legacy_arguments(
    draw: Draw, shape: tuple[int, ...], is_neox: bool = False
) -> dict[str, object]:
    angles = draw.random.random((64, shape[-1] // 2)) * 7
    return {
        "input": draw.normal(*shape),
        "pos_ids": draw.indices(64, *shape[:-2]),
        "sin_table": draw.array(np.sin(angles)),
        "cos_table": draw.array(np.cos(angles)),
        "is_neox": is_neox,
    }


@rotary_embedding_infinilm.cases
def _legacy_cases(draw: Draw) -> Iterator[Case]:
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


@varies(rotary_embedding_infinilm)
def _legacy_variation(draw: Vary) -> Case:
    size = draw.option(2, 6, 16, 46, 64, 128)
    shape = (*draw.sizes(draw.option(2, 3), room=4 / size), size)
    arguments = _legacy_arguments(draw, shape, draw.option(False, True))
    return Case("", arguments | draw.option({}, {"pos_ids": draw.indices(64, shape[-3])}))


rotary_embedding_infinilm.workloads(
    shapes.row_workloads(32 * 128, lambda draw, rows, _: _legacy_arguments(draw, (rows, 32, 128)))
)
