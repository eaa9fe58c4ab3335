"""Rotary position embedding."""

from infini.contracts import checks
from infini.core.contract import Rule, Tolerance, contract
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
    tolerance=Tolerance(2e-6, 1e-3, (1.5e-2, 1e-2)),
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


@contract(
    "input, pos_ids, sin_table, cos_table, is_neox: bool, out",
    tolerance=Tolerance(2e-6, (2e-3, 1e-3), (1.5e-2, 1e-2)),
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
