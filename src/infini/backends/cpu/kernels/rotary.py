"""Rotary position embedding."""

from collections.abc import Sequence

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.mapping import all_bfloat16, rounds_quickly
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.contracts.rotary import rotated_channels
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
) -> None:
    width = cos_sin_cache.shape[1]
    rotated = [
        rotated_channels(tensor, positions, head_size, rope_dim_offset, width)
        for tensor in filter(None, (query, key))
    ]
    cos, sin = (cos_sin_cache.narrow(1, start, width // 2) for start in (0, width // 2))
    _plan(program, positions, rotated, rotated, cos, sin, not is_neox, inverse)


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
    _plan(program, positions, [input], [out], cos_table, sin_table, interleaved=is_neox)


def _plan(
    program: Program,
    positions: Tensor,
    sources: list[Tensor],
    outs: list[Tensor],
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    inverse: bool = False,
) -> None:
    """Sources and outputs are `[*positions.shape, heads, 2 * pairs]`."""
    positions, *merged = layout.merge_axes(
        [positions.unsqueeze(-1), *sources, *outs], positions.rank
    )
    moves = tuple(zip(merged[: len(outs)], merged[len(outs) :], strict=True))
    cost = sum(tensor.size for tensor in outs) * 8 / BYTES_PER_NANOSECOND
    tasks, batches = layout.batches(positions.size, cost)
    program.run(
        _rotate_tokens,
        tasks,
        *(positions, moves, cos, sin, batches),
        cost=cost,
        flush_denormals=rounds_quickly(outs[0]),
        pairs=cos.shape[1],
        interleaved=interleaved,
        inverse=inverse,
    )


@jit.kernel
def _rotate_tokens(
    task: Value,
    positions: Array,
    moves: Sequence[tuple[Array, Array]],
    cos: Array,
    sin: Array,
    tokens: layout.Batches[Value],
    *,
    pairs: Const[int],
    interleaved: Const[bool],
    inverse: Const[bool],
) -> None:
    for token in tokens.of(task):
        position = positions.row(token)[0]
        heads = [(source.row(token, 2), out.row(token, 2)) for source, out in moves]
        rotate(heads, cos.at(position), sin.at(position), pairs, interleaved, inverse)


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
