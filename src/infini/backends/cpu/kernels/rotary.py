"""Rotary position embedding."""

from collections.abc import Sequence

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.mapping import all_bfloat16, rounds_quickly
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.contracts.rotary import Sections, positions_by_axis, rotated_channels, sections_of
from infini.core import dtypes
from infini.core.tensor import Tensor
from infini.jit import Array, Const, Span, Value


@implements("rotary_embedding")
def rotary_embedding(
    program: Program,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    cos_sin_cache: Tensor,
    head_size: int,
    is_neox: bool,
    rope_dim_offset: int,
    inverse: bool,
    mrope_section: Sequence[int] | None,
    mrope_interleaved: bool,
) -> None:
    sections = sections_of(mrope_section, mrope_interleaved, positions.rank)
    axes = positions_by_axis(positions, sections)
    width = cos_sin_cache.shape[1]
    rotated = [
        rotated_channels(tensor, axes[0], head_size, rope_dim_offset, width)
        for tensor in filter(None, (query, key))
    ]
    cos, sin = (cos_sin_cache.narrow(1, start, width // 2) for start in (0, width // 2))
    _plan(program, axes, rotated, rotated, cos, sin, not is_neox, inverse, sections)


@implements("rotary_embedding_infinilm", in_place=["input"])
def rotary_embedding_infinilm(
    program: Program,
    input: Tensor,
    pos_ids: Tensor,
    sin_table: Tensor,
    cos_table: Tensor,
    is_neox: bool,
    out: Tensor,
) -> None:
    if input.rank == 3:
        input, out = input.unsqueeze(0), out.unsqueeze(0)
    positions = pos_ids.broadcast_to(input.shape[:2])
    _plan(program, [positions], [input], [out], cos_table, sin_table, interleaved=is_neox)


def _plan(
    program: Program,
    axes: list[Tensor],
    sources: list[Tensor],
    outs: list[Tensor],
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    inverse: bool = False,
    sections: Sections = (),
) -> None:
    """Plans the rotation. `axes` holds the tokens' positions, followed by the positions for each of
    `sections`. Sources and outputs have the shape `[*tokens, heads, 2 * pairs]`."""
    merged = layout.merge_axes([*(x.unsqueeze(-1) for x in axes), *sources, *outs], axes[0].rank)
    positions, merged = tuple(merged[: len(axes)]), merged[len(axes) :]
    moves = tuple(zip(merged[: len(outs)], merged[len(outs) :], strict=True))
    cost = sum(tensor.size for tensor in outs) * 8 / BYTES_PER_NANOSECOND
    tasks, batches = layout.batches(axes[0].size, cost)
    program.run(
        _rotate_tokens,
        tasks,
        *(positions, moves, cos, sin, batches),
        cost=cost,
        flush_denormals=rounds_quickly(outs[0]),
        pairs=cos.shape[1],
        interleaved=interleaved,
        inverse=inverse,
        sections=sections,
    )


@jit.kernel
def _rotate_tokens(
    task: Value,
    positions: Sequence[Array],
    moves: Sequence[tuple[Array, Array]],
    cos: Array,
    sin: Array,
    tokens: layout.Batches[Value],
    *,
    pairs: Const[int],
    interleaved: Const[bool],
    inverse: Const[bool],
    sections: Const[Sections],
) -> None:
    for token in tokens.of(task):
        rows = [axis.row(token)[0] for axis in positions]
        angles = [_angles(table, rows, pairs, sections) for table in (cos, sin)]
        heads = [(source.row(token, 2), out.row(token, 2)) for source, out in moves]
        rotate(heads, angles[0], angles[1], pairs, interleaved, inverse)


def _angles(table: Array, rows: list[Value], pairs: int, sections: Sections) -> Array:
    """Returns a token's cosines or sines. Sections are put together once, for all its heads."""
    if not sections:
        return table.at(rows[0])
    mixed = jit.scratch(table.dtype, pairs)
    for span in jit.spans(pairs, jit.lanes_of(dtypes.working_float(table.dtype))):
        values, pair = table[rows[0], span], span.positions()
        for row, (start, stop, step) in zip(rows[1:], sections, strict=True):
            is_inside = (pair >= start) & (pair < stop) & (pair % step).equals(start % step)
            values = jit.select(is_inside, table[row, span], values)
        mixed[span] = values
    return mixed


def rotate(
    moves: Sequence[tuple[Array, Array]],
    cos: Array,
    sin: Array,
    pairs: int,
    interleaved: bool,
    inverse: bool = False,
) -> None:
    """Rotates the first `2 * pairs` channels of each `[heads, channels]` source into its output."""
    compute_dtype = dtypes.working_float(moves[0][0].dtype)
    lanes = jit.lanes_of(compute_dtype)
    paired = not interleaved and all_bfloat16(cos, sin, *moves[0])
    for source, out in moves:
        for head in jit.loop(source.shape[0]):
            for span in jit.spans(pairs, lanes, 2 if paired else 1, paired):
                c, s = cos[span].to(compute_dtype), sin[span].to(compute_dtype)
                s = -s if inverse else s
                length = None if span.length is None else 2 * span.length
                both = Span(2 * span.start, 2 * span.lanes, length, paired=True)
                if interleaved:
                    x, y = jit.split(source[head, both], span.lanes)
                else:
                    x, y = source[head, span], source[head, span.moved(pairs)]
                x, y = jit.fma(x, c, -(y * s)), jit.fma(y, c, x * s)
                if interleaved:
                    out[head, both] = jit.concatenate([x, y])
                else:
                    out[head, span], out[head, span.moved(pairs)] = x, y
