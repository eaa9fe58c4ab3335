"""Merging the results of attention over two sets of keys."""

import triton.language as tl

from infini.backends.triton.language import kernel, load, store, this_task
from infini.backends.triton.launch import Computed
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program
from infini.core import dtypes
from infini.core.integers import ceil_div, power_of_two
from infini.core.tensor import Number, Tensor


# Several programs may read the same lse, so the lse inputs cannot be overwritten in place.
@implements("merge_attn_states", in_place=("prefix_output", "suffix_output"))
def merge_attn_states(
    program: Program,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    prefill_tokens_with_context: Number | None,
    output: Tensor,
    output_lse: Tensor | None,
) -> None:
    (tokens, heads, size), limit = output.shape, prefill_tokens_with_context
    channels = min(power_of_two(max(size, 1)), program.limits.tile // 2)
    rows, pieces = program.limits.tile // 2 // channels, max(ceil_div(size, channels), 1)
    program.launch(
        _merge,
        ceil_div(tokens * heads, rows) * pieces,
        tokens=tokens,
        heads=heads,
        size=size,
        pieces=pieces,
        with_prefix=Computed(limit, int) if limit else tokens,
        prefix=prefix_output,
        prefix_lse=prefix_lse,
        suffix=suffix_output,
        suffix_lse=suffix_lse,
        out=output,
        out_lse=output_lse,
        ROWS=rows,
        CHANNELS=channels,
        WORK=dtypes.working_float(output.dtype),
    )


# fmt: off
@kernel("tokens", "with_prefix", "prefix_lse_stride0", "suffix_lse_stride0", "out_lse_stride0")
def _merge(
    first_task, tokens, heads, size, pieces, with_prefix,
    prefix, prefix_stride0, prefix_stride1, prefix_stride2,
    prefix_lse, prefix_lse_stride0, prefix_lse_stride1,
    suffix, suffix_stride0, suffix_stride1, suffix_stride2,
    suffix_lse, suffix_lse_stride0, suffix_lse_stride1,
    out, out_stride0, out_stride1, out_stride2,
    out_lse, out_lse_stride0, out_lse_stride1,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, WORK: tl.constexpr, INDEX: tl.constexpr,
):
    """Each program merges `CHANNELS` channels of `ROWS` heads, which may span several tokens."""
    task = this_task(first_task, INDEX)
    row = task // pieces * ROWS + tl.arange(0, ROWS)[:, None]
    channel = task % pieces * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    token, head = row // heads, row % heads
    is_row, is_channel = token < tokens, channel < size
    a = load(prefix_lse + head * prefix_lse_stride0 + token * prefix_lse_stride1, is_row).to(WORK)
    b = load(suffix_lse + head * suffix_lse_stride0 + token * suffix_lse_stride1, is_row).to(WORK)
    no_prefix = (tl.abs(a) == float("inf")) | (token >= with_prefix)
    no_suffix = tl.abs(b) == float("inf")
    a, b = tl.where(no_prefix, float("-inf"), a), tl.where(no_suffix, float("-inf"), b)
    point = tl.where(no_prefix & no_suffix, 0.0, tl.maximum(a, b))
    a, b = tl.exp(a - point), tl.exp(b - point)
    total = a + b
    if out_lse is not None:
        out_lse += head * out_lse_stride0 + token * out_lse_stride1
        if task % pieces == 0:
            store(out_lse, point + tl.log(total), is_row)

    total = tl.where(no_prefix & no_suffix, 1.0, total)
    prefix += token * prefix_stride0 + head * prefix_stride1 + channel * prefix_stride2
    suffix += token * suffix_stride0 + head * suffix_stride1 + channel * suffix_stride2
    x = load(prefix, is_row & ~no_prefix & is_channel)
    y = load(suffix, is_row & ~no_suffix & is_channel)
    out += token * out_stride0 + head * out_stride1 + channel * out_stride2
    store(out, x * (a / total) + y * (b / total), is_row & is_channel)
# fmt: on
