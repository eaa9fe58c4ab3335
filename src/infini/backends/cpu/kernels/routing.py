"""Chooses the experts for each token.

Each lane of a vector holds a different token. So nothing is reduced across lanes, no branch depends
on the scores, and a token's result depends neither on its batch nor on the vector width.
"""

import math
from collections.abc import Callable, Iterator
from typing import Generic

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.generics import TensorT
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import Program
from infini.backends.cpu.kernels.movement import copy_row
from infini.contracts.routing import SMALLEST_ROUNDED
from infini.core import dtypes
from infini.core.tensor import Number, Tensor
from infini.jit import Array, Const, Span, Struct, Value, Variable

# These costs are in nanoseconds, for one vector of one expert's scores.
_SCORING_COST = 4
_SCAN_COST = 0.5
_STRETCH = 16
"""The most float32 scores that are added in sequence. More could miss the tolerance of 1e-6."""
_FLOAT64_STRETCH = 1024
_SOFTMAX_SHIFT = 64
"""Softmax scores are stored multiplied by 2 to this power. A bias can select experts whose scores
would otherwise be subnormal, and renormalising needs their full precision."""


class Buffers(Struct, Generic[TensorT]):
    """One thread's scratch buffers. Each buffer holds one vector per expert."""

    rows: TensorT
    scores: TensorT
    keys: TensorT
    group_keys: TensorT
    picks: TensorT


@implements("topk_softmax")
def topk_softmax(
    program: Program,
    gating_output: Tensor,
    bias: Tensor | None,
    is_padding: Tensor | None,
    renormalize: bool,
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor | None,
) -> None:
    options = (bias, is_padding, int(renormalize), 1.0, token_expert_indices)
    _plan(program, _topk, gating_output, topk_weights, topk_indices, *options, is_softmax=True)


@implements("topk_sigmoid")
def topk_sigmoid(
    program: Program,
    gating_output: Tensor,
    e_score_correction_bias: Tensor | None,
    is_padding: Tensor | None,
    renormalize: bool,
    routed_scaling_factor: Number,
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
) -> None:
    bias, factor = e_score_correction_bias, routed_scaling_factor
    options = (bias, is_padding, int(renormalize), factor, token_expert_indices)
    _plan(program, _topk, gating_output, topk_weights, topk_ids, *options, is_softmax=False)


@implements("grouped_topk")
def grouped_topk(
    program: Program,
    scores: Tensor,
    bias: Tensor,
    num_expert_group: int,
    topk_group: int,
    renormalize: bool,
    routed_scaling_factor: Number,
    scoring_func: int,
    topk_values: Tensor,
    topk_indices: Tensor,
) -> None:
    options = (bias, num_expert_group, topk_group, int(renormalize), routed_scaling_factor)
    is_sigmoid = scoring_func == 1
    _plan(
        program, _grouped_topk, scores, topk_values, topk_indices, *options, is_sigmoid=is_sigmoid
    )


def _plan(
    program: Program,
    kernel: jit.Kernel,
    input: Tensor,
    weights: Tensor,
    indices: Tensor,
    *options: object,
    **constants: bool,
) -> None:
    compute_dtype = dtypes.working_float(input.dtype)
    lanes, key_dtype = (
        program.target.lanes(compute_dtype),
        dtypes.SIGNED_OF_BITS[compute_dtype.bits],
    )
    (tokens, experts), k = input.shape, weights.shape[1]
    size = (jit.ceil_div(experts, lanes) * lanes * lanes,)
    kinds = compute_dtype, compute_dtype, key_dtype, key_dtype, key_dtype
    buffers = Buffers(*[program.thread_buffer(dtype, size) for dtype in kinds])
    count = jit.ceil_div(tokens, lanes)
    cost = count * (experts + lanes) * (_SCORING_COST + k * _SCAN_COST)
    tasks, tiles = layout.batches(count, cost)
    program.run(
        kernel, tasks, tiles, buffers, input, weights, indices, *options, cost=cost, **constants
    )


class Tile:
    """A group of tokens, one per lane. `scores` starts as their input, as `[experts, lanes]`."""

    def __init__(self, number: Value, input: Array, buffers: Buffers[Array]) -> None:
        self.compute_dtype = buffers.scores.dtype
        self.lanes = lanes = jit.lanes_of(self.compute_dtype)
        self.all = Span(0, lanes)
        self.experts = input.shape[1]
        self.first = number * lanes
        self.count = jit.minimum(input.shape[0] - self.first, lanes)
        self.scores, self.keys, self.group_keys, self.picks = (
            buffer.restrided((self.experts, lanes), (lanes, 1))
            for buffer in (buffers.scores, buffers.keys, buffers.group_keys, buffers.picks)
        )
        self.taken = -(1 << self.compute_dtype.bits - 1)
        """The lowest key, which marks a picked entry. `taken + 1` is still below any score's
        key."""

        rows = buffers.rows.restrided((lanes, self.experts), (buffers.rows.shape[0] // lanes, 1))
        for lane in jit.loop(lanes):  # Spare lanes repeat the last token.
            token = self.first + jit.minimum(lane, self.count - 1)
            copy_row(input.at(token), rows.at(lane), self.experts)
        for start in jit.loop(0, self.experts, lanes):
            square = [rows[lane, Span(start, lanes)] for lane in range(lanes)]
            for offset, column in enumerate(jit.transpose(square)):
                self.scores[start + offset, self.all] = column

    def filled(self, number: float, dtype: dtypes.DType | None = None) -> Variable:
        return Variable(jit.constant(number, dtype or self.compute_dtype, self.lanes))

    def tokens(self) -> Iterator[tuple[Value, Value]]:
        """Loops over the lanes in use, and yields each with its token's index."""
        return ((lane, self.first + lane) for lane in jit.loop(self.count))

    def key(self, score: Value) -> Value:
        """Returns an integer that sorts like the score, with NaN treated as `-inf` and -0 as 0."""
        bits = (_nan_lowest(score) + 0.0).view(self.keys.dtype)
        return bits ^ (bits >> self.compute_dtype.bits - 1 & ~self.taken)

    def pick(self, keys: Array, count: jit.Index, wanted: jit.Index) -> None:
        """Writes to `picks` the indices of the `wanted` largest of `count` keys, and overwrites
        those keys with `taken`."""
        for rank in jit.loop(wanted):
            best = self.filled(self.taken, keys.dtype)
            found, place = self.filled(0, keys.dtype), self.filled(0, keys.dtype)
            for number in jit.loop(count):
                key = keys[number, self.all]
                found.value = jit.select(key > best.value, place.value, found.value)
                best.value = jit.maximum(best.value, key)
                place.value += 1
            self.picks[rank, self.all] = found.value
            for lane in jit.loop(self.count):
                keys[self.picks[rank, lane], lane] = self.taken

    def choices(self, lane: Value, k: jit.Index) -> Iterator[tuple[Value, Value, Value]]:
        """Loops over the rank, expert and score of one token's picks."""
        for rank in jit.loop(k):
            expert = self.picks[rank, lane]
            yield rank, expert, self.scores[expert, lane]

    def total(self, lane: Value, k: jit.Index) -> Value:
        total = Variable(jit.constant(0, self.compute_dtype))
        for stretch in jit.summing([total], k, _STRETCH):
            for rank in jit.loop(stretch.start, stretch.stop):
                total.value += self.scores[self.picks[rank, lane], lane]
        return total.value


def _nan_lowest(score: Value) -> Value:
    return jit.maximum(-math.inf, score)


def _prepare_softmax(tile: Tile) -> Callable[[Value], Value]:
    """Replaces `scores` by the softmax's numerators. Returns a function that turns a numerator into
    its probability times `2**_SOFTMAX_SHIFT`."""
    row_max = tile.filled(-math.inf)
    for expert in jit.loop(tile.experts):
        row_max.value = jit.maximum(row_max.value, tile.scores[expert, tile.all])
    # A sequential float32 sum would lose too much precision.
    total = tile.filled(0, dtypes.float64)
    for stretch in jit.summing([total], tile.experts, _FLOAT64_STRETCH):
        for expert in jit.loop(stretch.start, stretch.stop):
            gap = tile.scores[expert, tile.all] - row_max.value
            numerator = jit.exp(gap, never_positive=True, shift=_SOFTMAX_SHIFT)
            tile.scores[expert, tile.all] = numerator
            total.value += numerator.to(dtypes.float64)
    scale = 2.0**_SOFTMAX_SHIFT / total.value.to(tile.compute_dtype)
    return lambda numerator: numerator * scale


@jit.kernel
def _topk(
    task: Value,
    tiles: layout.Batches[Value],
    buffers: Buffers[Array],
    input: Array,
    weights: Array,
    indices: Array,
    bias: Array | None,
    is_padding: Array | None,
    renormalize: Value,
    factor: Value,
    sources: Array | None,
    *,
    is_softmax: Const[bool],
) -> None:
    tokens, k = weights.shape
    unit = 2.0**_SOFTMAX_SHIFT if is_softmax else 1.0
    for number in tiles.of(task):
        tile = Tile(number, input, buffers)
        finish = _prepare_softmax(tile) if is_softmax else jit.sigmoid
        for expert in jit.loop(tile.experts):
            score = jit.maximum(0, finish(tile.scores[expert, tile.all]))  # NaN becomes 0.
            tile.scores[expert, tile.all] = score
            score *= 1 / unit
            biased = score if bias is None else score + bias[expert].to(tile.compute_dtype)
            tile.keys[expert, tile.all] = tile.key(biased)
        tile.pick(tile.keys, tile.experts, k)

        for lane, token in tile.tokens():
            total = tile.total(lane, k)
            divisor = jit.select((renormalize > 0) & (total > 0), total, unit)
            for rank, expert, score in tile.choices(lane, k):
                weights[token, rank] = score / divisor * factor.to(tile.compute_dtype)
                if is_padding is not None:
                    expert = jit.select(is_padding[token].differs(0), -1, expert)
                indices[token, rank] = expert
                if sources is not None:
                    sources[token, rank] = rank * tokens + token


@jit.kernel
def _grouped_topk(
    task: Value,
    tiles: layout.Batches[Value],
    buffers: Buffers[Array],
    input: Array,
    values: Array,
    indices: Array,
    bias: Array,
    groups: Value,
    wanted_groups: Value,
    renormalize: Value,
    factor: Value,
    *,
    is_sigmoid: Const[bool],
) -> None:
    k, size = jit.index(values.shape[1]), input.shape[1] // groups
    for number in tiles.of(task):
        tile = Tile(number, input, buffers)
        usable = _score_groups(tile, bias, groups, size, input.dtype, is_sigmoid)
        has_groups = usable >= wanted_groups.to(usable.dtype)
        tile.pick(tile.group_keys, groups, wanted_groups)
        for group in jit.loop(groups):
            is_kept = tile.group_keys[group, tile.all].equals(tile.taken)
            for expert in jit.loop(group * size, (group + 1) * size):
                key = jit.select(is_kept, tile.keys[expert, tile.all], tile.taken)
                # With too few usable groups, all keys become 0, so the first experts are picked.
                tile.keys[expert, tile.all] = jit.select(has_groups, key, 0)
        tile.pick(tile.keys, tile.experts, k)

        for lane, token in tile.tokens():
            total = tile.total(lane, k)
            divisor = jit.select((renormalize > 0) & total.differs(0), total, 1)
            is_routed, even_share = jit.lane(has_groups, lane), 1 / k.to(tile.compute_dtype)
            for rank, expert, score in tile.choices(lane, k):
                value = score / divisor * factor.to(tile.compute_dtype)
                values[token, rank] = jit.select(is_routed, value, even_share)
                indices[token, rank] = expert


def _rounded(score: Value, dtype: dtypes.DType) -> Value:
    if dtype not in SMALLEST_ROUNDED:
        return score
    return jit.select(abs(score) < SMALLEST_ROUNDED[dtype], score, jit.rounded(score, dtype))


def _score_groups(
    tile: Tile, bias: Array, groups: Value, size: Value, dtype: dtypes.DType, is_sigmoid: bool
) -> Value:
    """Fills the tile's `scores`, `keys` and `group_keys`. Returns how many groups score above
    `-inf`."""
    usable = tile.filled(0, tile.keys.dtype)
    for group in jit.loop(groups):
        first, second = tile.filled(-math.inf), tile.filled(-math.inf)
        for expert in jit.loop(group * size, (group + 1) * size):
            raw = tile.scores[expert, tile.all]
            score = _rounded(jit.sigmoid(raw), dtype) if is_sigmoid else raw
            offset = bias[expert] if bias.dtype is dtype else jit.rounded(bias[expert], dtype)
            biased = _nan_lowest(_rounded(score + offset.to(tile.compute_dtype), dtype))
            second.value = jit.maximum(second.value, jit.minimum(first.value, biased))
            first.value = jit.maximum(first.value, biased)
            is_finite = abs(raw) < math.inf
            tile.scores[expert, tile.all] = jit.select(is_finite, score, 0)
            tile.keys[expert, tile.all] = jit.select(is_finite, tile.key(biased), tile.taken + 1)
        group_score = _rounded(first.value + second.value, dtype)
        tile.group_keys[group, tile.all] = tile.key(group_score)
        usable.value += (group_score > -math.inf).to(tile.keys.dtype)
    return usable.value
