"""Causal conv1d with a state. Each sequence is tiled over tokens and channels among programs."""

import triton
import triton.language as tl

from infini.backends.triton.elementwise import silu
from infini.backends.triton.language import fma, kernel, load, store, this_task
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program
from infini.backends.triton.recurrent.batch import VARYING, batch_arguments, rows_of, slot_of
from infini.contracts.recurrent import RaggedBatch
from infini.core import dtypes
from infini.core.errors import Declined
from infini.core.integers import ceil_div, power_of_two
from infini.core.tensor import Tensor

_TOKENS, _COLUMNS = 4, 256
"""The size of a tile.

One warp holds a tile, so moving the state to the inputs' layout needs no barrier.
"""
_WIDEST = 33
"""The widest filter that is supported, since the loop over the taps is unrolled."""


@implements("causal_conv1d")
def causal_conv1d(
    program: Program,
    rules: tuple[RaggedBatch],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    activation: str | None,
    out: Tensor,
) -> None:
    (batch,), (channels, width) = rules, weight.shape
    if width > _WIDEST:
        raise Declined(f"`weight` has a width of {width}")
    # A tile has at least `width - 1` tokens, so only a sequence's first tile reads the state. The
    # program with that tile also updates the state.
    tokens = max(power_of_two(width - 1), _TOKENS)
    columns = _TOKENS * _COLUMNS // tokens
    splits = max(ceil_div(batch.tokens, batch.cu_seqlens.size * tokens), 1)
    program.launch(
        _convolve,
        batch.cu_seqlens.size * splits * ceil_div(channels, columns),
        warps=1,
        fuses=False,
        **batch_arguments(batch),
        x=x,
        weight=weight,
        bias=bias,
        state=state,
        out=out,
        splits=splits,
        channels=channels,
        length=state.shape[2],
        WIDTH=width,
        ACTIVATES=activation is not None,
        TOKENS=tokens,
        COLUMNS=columns,
        WORK=dtypes.working_float(x.dtype),
    )


# fmt: off
@kernel(*VARYING, "splits")
def _convolve(
    first_task, sequences, tokens, slots, splits, channels, length,
    totals, totals_stride0, indices, indices_stride0, resumes, resumes_stride0,
    state, state_stride0, state_stride1, state_stride2,
    x, x_stride0, x_stride1, out, out_stride0, out_stride1,
    weight, weight_stride0, weight_stride1, bias, bias_stride0,
    WIDTH: tl.constexpr, ACTIVATES: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
    WORK: tl.constexpr, INDEX: tl.constexpr,
):
    task, blocks = this_task(first_task, INDEX), (channels + COLUMNS - 1) // COLUMNS
    sequence, split = task // blocks // splits, task // blocks % splits
    channel = task % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, stop = rows_of(sequence, sequences, tokens, totals, totals_stride0, INDEX)
    count, is_channel, places = stop - start, channel < channels, tl.arange(0, TOKENS)[:, None]
    outs = out + start * out_stride0 + channel * out_stride1
    if sequence == sequences:
        for first in range(split * TOKENS, count, splits * TOKENS):
            spare, zeros = (first + places).to(INDEX), tl.zeros((TOKENS, COLUMNS), WORK)
            store(outs + spare * out_stride0, zeros, is_channel & (spare < count))
    elif split * TOKENS < count:
        slot, read, written = slot_of(
            sequence, slots, channels, indices, indices_stride0, resumes, resumes_stride0, INDEX
        )
        inputs = x + start * x_stride0 + channel * x_stride1
        earlier = state + slot * state_stride0 + channel * state_stride1
        for first in range(split * TOKENS, count, splits * TOKENS):
            token = (first + places).to(INDEX)
            mask = is_channel & (token < count)
            total = tl.zeros((TOKENS, COLUMNS), WORK)
            if bias is not None:
                total += load(bias + channel * bias_stride0, is_channel).to(WORK)
            for tap in tl.static_range(WIDTH):
                source = token + (tap - WIDTH + 1)
                value = load(inputs + source * x_stride0, mask & (source >= 0))
                if first < WIDTH - 1 - tap:
                    is_read = mask & (channel < read)
                    value = _or_earlier(value, source, earlier, state_stride2, length, is_read)
                taps = weight + channel * weight_stride0 + tl.full((), tap, INDEX) * weight_stride1
                factor = tl.broadcast_to(load(taps, is_channel).to(WORK), (TOKENS, COLUMNS))
                total = fma(factor, value, total)
            store(outs + token * out_stride0, silu(total, True) if ACTIVATES else total, mask)

        if (split == 0) & (written > 0):
            # Entries move towards the front, so a tile overwrites none that a later one reads.
            for front in range(0, length, TOKENS):
                entry = (front + places).to(INDEX)
                origin, is_entry = entry + count - length, is_channel & (entry < length)
                latest = load(inputs + origin * x_stride0, is_entry & (origin >= 0))
                is_kept = is_entry & (channel < read)
                latest = _or_earlier(latest, origin, earlier, state_stride2, length, is_kept)
                tl.debug_barrier()
                store(earlier + entry * state_stride2, latest, is_entry)
# fmt: on


@triton.jit
def _or_earlier(value, token, earlier, stride, length, mask):
    """Replaces the values of negative tokens, which count back from the end of the state."""
    return tl.where(token < 0, load(earlier + (length + token) * stride, mask & (token < 0)), value)
