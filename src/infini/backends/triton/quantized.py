"""Matrix products of quantised operands."""

import torch
import triton
import triton.language as tl

from infini.backends.triton.language import dot, kernel, load, narrow, store, this_task
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.errors import Declined
from infini.core.integers import ceil_div, power_of_two
from infini.core.tensor import Tensor

_EXACT_DEPTH = 131072
"""A sum of fewer than this many products of int8 values cannot overflow int32."""
_SCALED_TILES = (
    # Each entry is (most rows of `a`, tile rows, tile columns, tile depth, warps).
    (16, 16, 32, 256, 2),
    (256, 64, 64, 128, 4),
    (float("inf"), 128, 128, 128, 8),
)
_BAND = tl.constexpr(8)
"""How many rows of tiles advance through the columns together, to share `b` in the cache."""


@implements("cutlass_scaled_mm")
def cutlass_scaled_mm(
    program: Program,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: DType,
    out: Tensor,
) -> None:
    (height, depth), width = a.shape, b.shape[1]
    if depth >= _EXACT_DEPTH:
        raise Declined(f"sums of {depth} products may overflow int32")
    rows, columns, step, warps = next(tile[1:] for tile in _SCALED_TILES if height <= tile[0])
    program.launch(
        _scaled_product,
        ceil_div(height, rows) * ceil_div(width, columns),
        warps=warps,
        stages=min(program.limits.shared_memory // ((rows + columns) * step), 4),
        a=a,
        b=b,
        scale_a=scale_a.view((height,), (scale_a.strides[0] if scale_a.size > 1 else 0,)),
        scale_b=scale_b.view((width,), (scale_b.strides[1] if scale_b.size > 1 else 0,)),
        bias=bias,
        out=out,
        height=height,
        width=width,
        depth=depth,
        WORK=dtypes.working_float(out_dtype),
        ROWS=rows,
        COLUMNS=columns,
        STEP=step,
        HAS_TAIL=depth % step != 0,
    )


# fmt: off
@kernel("height", "scale_a", "scale_a_stride0")
def _scaled_product(
    first_task, height, width, depth,
    a, a_stride0, a_stride1,
    b, b_stride0, b_stride1,
    scale_a, scale_a_stride0,
    scale_b, scale_b_stride0,
    bias, bias_stride0,
    out, out_stride0, out_stride1,
    WORK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    HAS_TAIL: tl.constexpr, INDEX: tl.constexpr,
):
    task, band_tiles = this_task(first_task, INDEX), _BAND * tl.cdiv(width, COLUMNS)
    band_start, within = task // band_tiles * _BAND, task % band_tiles
    band_height = tl.minimum(tl.cdiv(height, ROWS) - band_start, _BAND)
    row = (band_start + within % band_height) * ROWS + tl.arange(0, ROWS)[:, None]
    column = within // band_height * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_row, is_column = row < height, column < width

    sums = tl.zeros((ROWS, COLUMNS), tl.int32)
    for first in range(0, depth, STEP):
        inner = first + tl.arange(0, STEP).to(INDEX)
        is_inner = inner < depth if HAS_TAIL else tl.full((STEP,), 1, tl.int1)
        lefts = a + row * a_stride0 + inner[None, :] * a_stride1
        rights = b + column * b_stride1 + inner[:, None] * b_stride0
        left = tl.load(lefts, is_row & is_inner[None, :], other=0)
        right = tl.load(rights, is_column & is_inner[:, None], other=0)
        sums = tl.dot(left, right, sums, out_dtype=tl.int32)

    result = sums.to(WORK) * load(scale_a + row * scale_a_stride0, is_row).to(WORK)
    result *= load(scale_b + column * scale_b_stride0, is_column).to(WORK)
    if bias is not None:
        result += load(bias + column * bias_stride0, is_column).to(WORK)
    store(out + row * out_stride0 + column * out_stride1, result, is_row & is_column)
# fmt: on


@implements("moe_wna16_gemm")
def moe_wna16_gemm(
    program: Program,
    input: Tensor,
    b_qweight: Tensor,
    b_scales: Tensor,
    b_qzeros: Tensor | None,
    topk_weights: Tensor | None,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_pad: Tensor,
    top_k: int,
    block_size_m: int,
    bit: int,
    output: Tensor,
) -> None:
    if input.dtype is dtypes.float64:
        raise Declined("the kernel has no float64")
    (tokens, depth), (experts, width, groups) = input.shape, b_scales.shape
    group = depth // groups
    routes, columns, step = (64, 64, 128) if input.dtype.size == 2 else (16, 32, 32)
    routes = min(max(power_of_two(block_size_m), 16), routes)
    if (divisor := group & -group) >= 32:
        step = min(step, divisor)
    blocks = min(expert_ids.size, ceil_div(sorted_token_ids.size, block_size_m))
    pieces = ceil_div(min(block_size_m, sorted_token_ids.size), routes)
    program.through_torch(torch.Tensor.zero_, output)
    program.launch(
        _expert_product,
        blocks * pieces * ceil_div(width, columns),
        stages=3 if program.limits.shared_memory > 64 << 10 else 2,
        input=input,
        packed=b_qweight,
        scales=b_scales,
        zeros=b_qzeros,
        factors=topk_weights,
        entries=sorted_token_ids,
        owners=expert_ids,
        length=num_tokens_post_pad,
        out=output,
        entry_count=sorted_token_ids.size,
        route_count=tokens * top_k,
        pieces=pieces,
        block_size=block_size_m,
        top_k=top_k,
        experts=experts,
        width=width,
        depth=depth,
        BITS=bit,
        GROUP=group,
        ROUTES=routes,
        COLUMNS=columns,
        STEP=step,
    )


# fmt: off
@kernel("entry_count", "route_count", "pieces", "factors", "entries", "owners")
def _expert_product(
    first_task, entry_count, route_count, pieces, block_size, top_k, experts, width, depth, length,
    input, input_stride0, input_stride1,
    packed, packed_stride0, packed_stride1, packed_stride2,
    scales, scales_stride0, scales_stride1, scales_stride2,
    zeros, zeros_stride0, zeros_stride1, zeros_stride2,
    factors, factors_stride0, factors_stride1,
    entries, entries_stride0,
    owners, owners_stride0,
    out, out_stride0, out_stride1, out_stride2,
    BITS: tl.constexpr, GROUP: tl.constexpr, ROUTES: tl.constexpr, COLUMNS: tl.constexpr,
    STEP: tl.constexpr, INDEX: tl.constexpr,
):
    """Multiplies the tokens of each block of routes by the weights of the block's expert.

    Each program computes `COLUMNS` outputs for `ROUTES` routes of one block. The weights are the
    left operand, which matrix instructions read straight from the registers where it is unpacked.
    """
    task, column_tiles = this_task(first_task, INDEX), tl.cdiv(width, COLUMNS)
    block, piece = task // column_tiles // pieces, task // column_tiles % pieces
    start = block * block_size
    expert = tl.load(owners + block * owners_stride0)
    if (start.to(tl.int64) >= tl.load(length).to(tl.int64)) | (expert < 0) | (expert >= experts):
        return
    entries += start * entries_stride0
    # `live` counts the block's entries before the first padding entry.
    live = tl.minimum(entry_count - start, block_size)
    for first in range(0, (piece + 1) * ROUTES, ROUTES):
        earlier = first + tl.arange(0, ROUTES).to(INDEX)
        entry = tl.load(entries + earlier * entries_stride0, earlier < live, other=0)
        live = tl.min(tl.where((earlier < live) & (entry >= route_count), earlier, live), 0)
    if live <= piece * ROUTES:
        return
    place = piece * ROUTES + tl.arange(0, ROUTES)[None, :]
    route = tl.load(entries + place * entries_stride0, place < live, other=0)
    is_route = (place < live) & (route >= 0)
    token, choice = route.to(INDEX) // top_k, route.to(INDEX) % top_k

    PER_BYTE: tl.constexpr = 8 // BITS
    IN_ONE_GROUP: tl.constexpr = GROUP % STEP == 0
    column = task % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    is_column = column < width
    input += token * input_stride0
    packed += expert.to(INDEX) * packed_stride0 + column * packed_stride1
    scales += expert.to(INDEX) * scales_stride0 + column * scales_stride1
    if zeros is not None:
        zeros += expert.to(INDEX) * zeros_stride0 + column // PER_BYTE * zeros_stride1
    sums = tl.zeros((COLUMNS, ROUTES), tl.float32)
    for step in range(tl.cdiv(depth, STEP)):
        inner = step * STEP + tl.arange(0, STEP).to(INDEX)
        byte = step * (STEP // PER_BYTE) + tl.arange(0, STEP // PER_BYTE).to(INDEX)[None, :]
        if IN_ONE_GROUP:
            group = (tl.zeros((), INDEX) + step) // (GROUP // STEP)
            has_input, has_byte, has_group = is_route, is_column, is_column
        else:
            group = inner[None, :] // GROUP
            has_input = is_route & (inner[:, None] < depth)
            has_byte = is_column & (byte < depth // PER_BYTE)
            has_group = is_column & (inner[None, :] < depth)
        x = tl.load(input + inner[:, None] * input_stride1, has_input, other=0.0)
        levels = tl.load(packed + byte * packed_stride2, has_byte, other=0)
        if BITS == 4:
            levels = tl.interleave(levels & 15, levels >> 4)
        scale = load(scales + group * scales_stride2, has_group)
        if zeros is None:
            zero = tl.full((1, 1), 1 << (BITS - 1), tl.int32)
        else:
            zero = tl.load(zeros + group * zeros_stride2, has_group, other=0).to(tl.int32)
            zero = (zero >> (column % PER_BYTE * BITS).to(tl.int32)) & ((1 << BITS) - 1)
        weights = _plus_two_to_the_23(levels) - _plus_two_to_the_23(zero)
        if IN_ONE_GROUP:
            # Unscaled weights are small integers, which every float dtype holds exactly.
            sums += scale * dot(narrow(weights, x.dtype), x, tl.zeros_like(sums))
        else:
            sums = dot(narrow(weights * scale, x.dtype), x, sums)

    if factors is not None:
        factor = load(factors + token * factors_stride0 + choice * factors_stride1, is_route)
        sums *= factor.to(tl.float32)
    places = out + token * out_stride0 + choice * out_stride1 + column * out_stride2
    store(places, sums, is_column & is_route)
# fmt: on


@triton.jit
def _plus_two_to_the_23(level):
    """Returns `2^23 + level` as float32, without the slow int-to-float instruction."""
    return (level.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
