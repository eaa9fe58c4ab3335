"""Rotary position embedding."""

import functools
from collections.abc import Iterator

import numpy as np

from infini.contracts import checks, shapes
from infini.core import dtypes
from infini.core.contract import Rule, Tolerance, contract
from infini.core.samples import Case, Draw
from infini.core.tensor import Tensor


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
    table = draw.uniform(64, 32, dtype=dtypes.float32)
    yield Case("no key, float32 table", make((5,), 3, 32, 32, key=None, cos_sin_cache=table))


rotary_embedding.workloads(
    shapes.row_workloads(40 * 128, lambda draw, rows, _: _arguments(draw, (rows,), 32, 128, 128))
)
