"""Rotary position embedding."""

from collections.abc import Sequence

from infini.contracts import checks
from infini.core.contract import Rule, Tolerance, contract
from infini.core.tensor import Tensor

Sections = tuple[tuple[int, int, int], ...]
"""The `range` arguments of the channel pairs that use M-RoPE's height, and those for its width."""

_PLAIN = (
    "positions, query: inout, key: inout?, cos_sin_cache, head_size: int, is_neox: bool, "
    "rope_dim_offset: int = 0, inverse: bool = False"
)


def sections_of(mrope_section: Sequence[int] | None, interleaved: bool, rank: int) -> Sections:
    """Returns the M-RoPE sections, or `()` if each token has one position.

    `rank` is the rank of `positions`.
    """
    if mrope_section is None or rank < 2:
        return ()
    time, height, width = mrope_section
    if interleaved:
        return (1, 3 * height, 3), (2, 3 * width, 3)
    return (time, time + height, 1), (time + height, time + height + width, 1)


def positions_by_axis(positions: Tensor, sections: Sections) -> list[Tensor]:
    return [positions.select(0, axis) for axis in range(3)] if sections else [positions]


def _needed_for_sections(mrope_section: Sequence[int] | None) -> tuple[str, ...]:
    return () if mrope_section is None else ("mrope_section", "mrope_interleaved")


def rotated_channels(
    tensor: Tensor, positions: Tensor, head_size: int, offset: int, width: int
) -> Tensor:
    """Returns the rotated channels of a query or key, as `[*positions.shape, heads, width]`."""
    if tensor.rank == positions.rank + 1:
        tensor = tensor.unflatten(-1, (tensor.shape[-1] // head_size, head_size))
    return tensor.narrow(-1, offset, width)


@contract(
    _PLAIN,
    fallback=f"{_PLAIN}, mrope_section: [int]?, mrope_interleaved: bool = False",
    implied={"mrope_interleaved": False},
    adapter_must_name=_needed_for_sections,
    tolerance=Tolerance(2e-6, 1e-3, (1.5e-2, 1e-2)),
)
def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    cos_sin_cache: Tensor,
    head_size: int,
    rope_dim_offset: int,
    mrope_section: Sequence[int] | None,
    mrope_interleaved: bool,
) -> list[Rule]:
    """Rotates `query` and `key` in place, each `[*positions.shape, heads * head_size]` or
    `[*positions.shape, heads, head_size]`.

    Row `p` of `cos_sin_cache`, `[max_position, R]`, holds `R / 2` cosines and then `R / 2` sines.
    Only the `R` channels from `rope_dim_offset` change. Among them pair `i` is `(i, i + R / 2)` if
    `is_neox`, else `(2 * i, 2 * i + 1)`, and `(x, y)` becomes
    `(x * cos - y * sin, y * cos + x * sin)`. `inverse` negates the sines.

    With `mrope_section`, `(t, h, w)` with a sum of `R / 2`, each token has a time, a height and a
    width, as in Qwen-VL. `positions` is then `[3, *tokens]`, and `query` and `key` lack its first
    axis. The first `t` pairs take the time, the next `h` the height and the rest the width. If
    `mrope_interleaved`, as in Qwen3-VL and Qwen3.5, the first `h` of the pairs 1, 4, 7, ... take
    the height, the first `w` of 2, 5, 8, ... the width, and the others the time. As in vLLM,
    `positions` of one axis are those of text, and serve all three.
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
    tokens = positions.shape
    if mrope_section is not None:
        rule = f"three sizes whose sum is {width // 2}, half the width of `cos_sin_cache`"
        is_split = len(mrope_section) == 3 and min(mrope_section) >= 0
        is_whole = sum(mrope_section) == width // 2
        checks.require(is_split and is_whole, "mrope_section", rule, mrope_section)
        if positions.rank > 1:
            rule = "a first axis of 3, as `mrope_section` is given"
            checks.require(tokens[0] == 3, "positions", rule, f"shape {tokens}")
            tokens = tokens[1:]
    elif mrope_interleaved:
        checks.refuse("mrope_section", "to be given with `mrope_interleaved`", None, TypeError)
    for tensor in (query, key):
        if tensor is not None and tensor.rank == len(tokens) + 2:
            checks.shape(tensor, (*tokens, None, head_size), like=positions)
        elif tensor is not None:
            checks.shape(tensor, (*tokens, None), like=positions)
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
