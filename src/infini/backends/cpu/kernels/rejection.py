"""Chain rejection sampling. A sequence reads one row of each distribution, once."""

from collections.abc import Callable, Sequence

from infini import jit
from infini.backends.cpu.drivers.mapping import all_bfloat16
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Entropy, Int64Arg, Program
from infini.backends.cpu.kernels.candidates import place_of
from infini.backends.cpu.kernels.penalties import setting
from infini.backends.cpu.kernels.renorm import weight_of
from infini.backends.cpu.kernels.sampling import uniform
from infini.contracts.speculative import ACCEPTING, DRAWING
from infini.core import dtypes
from infini.core.dtypes import float64
from infini.core.tensor import Number, Tensor
from infini.jit import Array, Span, Value, Variable

_BLOCK = 512
"""A draw finds a block of this many tokens by the blocks' sums, and then a token in it."""


@implements("chain_speculative_sampling")
def chain_speculative_sampling(
    program: Program,
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None,
    maybe_output_emitted_draft_token_num: Tensor | None,
    seed: Tensor | Number | None,
    offset: Tensor | Number | None,
    out: Tensor,
    accepted_token_num: Tensor | None,
    emitted_draft_token_num: Tensor | None,
) -> None:
    rows, _, size = target_probs.shape
    compute_dtype = (
        float64 if float64 in (draft_probs.dtype, target_probs.dtype) else dtypes.float32
    )
    seeds, offsets = (Int64Arg(x) if isinstance(x, Number) else x for x in (seed, offset))
    counts = (
        (maybe_output_accepted_token_num, accepted_token_num),
        (maybe_output_emitted_draft_token_num, emitted_draft_token_num),
    )
    program.run(
        _verify,
        rows,
        *(draft_probs, draft_token_ids, target_probs, seeds or Entropy()),
        *(offsets if isinstance(seed, Tensor) else offsets or 0, out, counts),
        program.thread_buffer(compute_dtype, (jit.ceil_div(size, _BLOCK) + 64,)),
        cost=rows * size * 2 * target_probs.dtype.size / BYTES_PER_NANOSECOND,
        flush_denormals=True,
    )


@jit.kernel
def _verify(
    row: Value,
    draft_probs: Array,
    ids: Array,
    target_probs: Array,
    seeds: Array | Value,
    offsets: Array | Value | None,
    out: Array,
    counts: Sequence[tuple[Array | None, Array | None]],
    sums: Array,
) -> None:
    drafts, size = ids.shape[1], jit.index(target_probs.shape[2])
    seed = jit.index(seeds[row]) if isinstance(seeds, Array) else seeds
    first = offsets + row * (drafts + 1) if isinstance(offsets, Value) else setting(offsets, row, 0)

    accepted, emitted, end = Variable(0), Variable(0), Variable(jit.index(drafts))
    for place in jit.loop(drafts):
        token = jit.index(ids[row, place])
        end.value = jit.select(token < 0, jit.minimum(end.value, place), end.value)
        with jit.when(place < end.value):
            draft, target = (
                weight_of(probs[row, place, token]).to(float64)
                for probs in (draft_probs, target_probs)
            )
            passes = uniform(seed, first + place + ACCEPTING) * draft < target
            accepted.value += jit.index(passes)
            emitted.value += jit.index(passes & emitted.value.equals(place))

    last = emitted.value
    is_rejection = Variable(last < end.value)

    def weights(span: Span) -> Value:
        result = Variable(weight_of(target_probs[row, last, span]).to(sums.dtype))
        with jit.when(is_rejection.value):
            rejected = weight_of(draft_probs[row, last, span]).to(sums.dtype)
            result.value = jit.maximum(result.value - rejected, 0)
        return result.value

    total, is_done = Variable(jit.constant(0, float64)), Variable(jit.constant(False, dtypes.bool_))
    for _ in jit.loop_while(lambda: ~is_done.value):
        total.value = _sum_blocks(weights, size, sums, all_bfloat16(draft_probs, target_probs))
        is_done.value = (total.value > 0) | ~is_rejection.value
        is_rejection.value &= total.value > 0
    drawn = _token_at(uniform(seed, first + last + DRAWING) * total.value, weights, size, sums)

    for place in jit.loop(last):
        out[row, place] = ids[row, place].to(out.dtype)
    out[row, last] = drawn.to(out.dtype)
    for place in jit.loop(last + 1, drafts + 1):
        out[row, place] = jit.constant(-1, out.dtype)
    for count, (running, output) in zip((accepted.value, last), counts, strict=True):
        count += setting(running, row, 0)
        for array in filter(None, (running, output)):
            array[row] = count.to(array.dtype)


def _sum_blocks(weights: Callable[[Span], Value], size: Value, sums: Array, paired: bool) -> Value:
    """Fills `sums`, with zeros after the last block, and returns their total."""
    lanes, total = jit.lanes_of(sums.dtype), Variable(jit.constant(0, float64))
    for start in jit.loop(0, size, _BLOCK):
        part = Variable(jit.constant(0, sums.dtype, lanes))
        for span in jit.spans(jit.minimum(size - start, _BLOCK), lanes, 4, paired):
            pieces = jit.split(weights(span.moved(start)), lanes)
            part.value += sum(pieces[1:], pieces[0])
        sums[start // _BLOCK] = amount = jit.reduce_sum(part.value)
        total.value += amount.to(float64)
    sums[Span(jit.ceil_div(size, _BLOCK), lanes)] = 0.0
    return total.value


def _token_at(point: Value, weights: Callable[[Span], Value], size: Value, sums: Array) -> Value:
    block, rest = place_of(point, sums, jit.ceil_div(size, _BLOCK))
    start, lanes = block * _BLOCK, jit.lanes_of(sums.dtype)
    listed, count = jit.scratch(sums.dtype, _BLOCK), jit.minimum(size - start, _BLOCK)
    for place in jit.loop(0, count, lanes):
        listed[Span(place, lanes)] = weights(Span(start + place, lanes, count - place))
    return start + place_of(rest, listed, count)[0]
