"""Rotary position embedding. A token whose position is outside the table is not written."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl

from infini.backends.triton import layout
from infini.backends.triton.language import kernel, load, store, this_task
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program
from infini.contracts.rotary import Sections, positions_by_axis, rotated_channels, sections_of
from infini.core.errors import Declined
from infini.core.integers import ceil_div, power_of_two
from infini.core.tensor import Tensor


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
    pairs = cos_sin_cache.shape[1] // 2
    tensors = [
        rotated_channels(tensor, axes[0], head_size, rope_dim_offset, 2 * pairs)
        for tensor in (query, query, key)
        if tensor is not None
    ]
    cos, sin = cos_sin_cache.narrow(1, 0, pairs), cos_sin_cache.narrow(1, pairs, pairs)
    _plan(program, axes, tensors, cos, sin, not is_neox, inverse, sections)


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
    tensors = [layout.padded(input, 4), layout.padded(out, 4)]
    positions = pos_ids.broadcast_to((1, *input.shape[:-2])[-2:])
    _plan(program, [positions], tensors, cos_table, sin_table, is_neox, inverse=False)


def _plan(
    program: Program,
    axes: list[Tensor],
    tensors: list[Tensor],
    cos: Tensor,
    sin: Tensor,
    adjacent: bool,
    inverse: bool,
    sections: Sections = (),
) -> None:
    """Plans the rotation of `tensors`.

    `axes` holds the tokens' positions, followed by their positions for each of `sections`.
    `tensors` holds a source, its output, and optionally a key that is rotated in place. Each of
    those has shape `[*tokens, heads, 2 * pairs]`.
    """
    count, pairs = cos.shape
    lanes = power_of_two(pairs)
    if 2 * lanes > program.limits.max_row:
        raise Declined(f"a head has {2 * pairs} rotated channels")
    heads, key_heads = tensors[0].shape[-2], tensors[2].shape[-2] if len(tensors) > 2 else 0
    group = max(min(program.limits.tile // (2 * lanes), power_of_two(max(heads, key_heads))), 1)
    (*heights, step), (*widths, _) = sections or ((0, 0, 1),) * 2
    tokens = [*(axis.unsqueeze(-1).unsqueeze(-1) for axis in axes), *tensors]
    for piece in layout.pieces(tokens, axes[0].rank, kept=2) if pairs else ():
        views = [layout.padded(view, 4) for view in piece]
        ids, (x, out, *key) = views[0], views[len(axes) :]
        program.launch(
            _rotate,
            math.prod(ids.shape) * (ceil_div(heads, group) + ceil_div(key_heads, group)),
            warps=max(group * lanes // 256, 1),
            x=x,
            out=out,
            key=key[0] if key else None,
            positions=ids,
            heights=views[1] if sections else None,
            widths=views[2] if sections else None,
            length=ids.shape[1],
            cos=cos,
            sin=sin,
            count=count,
            HEADS=heads,
            KEY_HEADS=key_heads,
            GROUP=group,
            PAIRS=pairs,
            LANES=lanes,
            ADJACENT=adjacent,
            INVERSE=inverse,
            STEP=step,
            HEIGHTS_START=heights[0],
            HEIGHTS_STOP=heights[1],
            WIDTHS_START=widths[0],
            WIDTHS_STOP=widths[1],
        )


# fmt: off
@kernel(
    "length", "count", "positions", "heights", "widths", "positions_stride0", "positions_stride1"
)
def _rotate(
    first_task, length, count, positions, heights, widths, positions_stride0, positions_stride1,
    x, x_stride0, x_stride1, x_stride2, x_stride3,
    out, out_stride0, out_stride1, out_stride2, out_stride3,
    key, key_stride0, key_stride1, key_stride2, key_stride3,
    cos, cos_stride0, cos_stride1, sin, sin_stride0, sin_stride1,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, PAIRS: tl.constexpr,
    LANES: tl.constexpr, ADJACENT: tl.constexpr, INVERSE: tl.constexpr, INDEX: tl.constexpr,
    HEIGHTS_START: tl.constexpr, HEIGHTS_STOP: tl.constexpr,
    WIDTHS_START: tl.constexpr, WIDTHS_STOP: tl.constexpr, STEP: tl.constexpr,
):
    """Each program rotates `GROUP` heads of one token. The groups of `x` precede those of `key`."""
    X_GROUPS: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    GROUPS: tl.constexpr = X_GROUPS + (KEY_HEADS + GROUP - 1) // GROUP
    task = this_task(first_task, INDEX)
    i, j, group = task // GROUPS // length, task // GROUPS % length, task % GROUPS
    token, pair = i * positions_stride0 + j * positions_stride1, tl.arange(0, LANES)[None, :]
    position = tl.load(positions + token).to(tl.int64)
    is_known = (position >= 0) & (position < count)
    if heights is not None:
        height, width = tl.load(heights + token).to(tl.int64), tl.load(widths + token).to(tl.int64)
        is_known &= (tl.minimum(height, width) >= 0) & (tl.maximum(height, width) < count)
        position = tl.where(_is_in(pair, HEIGHTS_START, HEIGHTS_STOP, STEP), height, position)
        position = tl.where(_is_in(pair, WIDTHS_START, WIDTHS_STOP, STEP), width, position)
    if is_known:
        row, column = position.to(INDEX), pair.to(INDEX)
        cosines = load(cos + row * cos_stride0 + column * cos_stride1, pair < PAIRS)
        sines = load(sin + row * sin_stride0 + column * sin_stride1, pair < PAIRS)
        if INVERSE:
            sines = -sines
        head = group * GROUP + tl.arange(0, GROUP)[:, None]
        if group < X_GROUPS:
            _rotate_heads(
                x + i * x_stride0 + j * x_stride1 + head * x_stride2, x_stride3,
                out + i * out_stride0 + j * out_stride1 + head * out_stride2, out_stride3,
                head < HEADS, cosines, sines, PAIRS, LANES, ADJACENT, INDEX,
            )
        elif key is not None:
            key_head = head - X_GROUPS * GROUP
            keys = key + i * key_stride0 + j * key_stride1 + key_head * key_stride2
            _rotate_heads(
                keys, key_stride3, keys, key_stride3,
                key_head < KEY_HEADS, cosines, sines, PAIRS, LANES, ADJACENT, INDEX,
            )


@triton.jit
def _is_in(pair, START: tl.constexpr, STOP: tl.constexpr, STEP: tl.constexpr):
    return (pair >= START) & (pair < STOP) & (pair % STEP == START % STEP)


@triton.jit
def _rotate_heads(
    source, source_stride, out, out_stride, is_head, cos, sin,
    PAIRS: tl.constexpr, LANES: tl.constexpr, ADJACENT: tl.constexpr, INDEX: tl.constexpr,
):
    if ADJACENT:  # Whole heads are loaded and then split, since strided loads do not vectorise.
        channel = tl.arange(0, 2 * LANES)[None, :].to(INDEX)
        mask = is_head & (channel < 2 * PAIRS)
        both = load(source + channel * source_stride, mask)
        x, y = tl.split(tl.reshape(both, (both.shape[0], LANES, 2)))
    else:
        channel = tl.arange(0, LANES)[None, :].to(INDEX)
        mask = is_head & (channel < PAIRS)
        x = load(source + channel * source_stride, mask)
        y = load(source + (channel + PAIRS) * source_stride, mask)
    cos, sin = cos.to(x.dtype), sin.to(x.dtype)
    x, y = x * cos - y * sin, y * cos + x * sin
    if ADJACENT:
        store(out + channel * out_stride, tl.reshape(tl.join(x, y), both.shape), mask)
    else:
        store(out + channel * out_stride, x, mask)
        store(out + (channel + PAIRS) * out_stride, y, mask)
# fmt: on
