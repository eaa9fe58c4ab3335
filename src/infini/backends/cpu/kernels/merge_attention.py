"""Merging the results of attention over two sets of keys, which is bound by memory."""

import math

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.mapping import all_bfloat16
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Int64Arg, Program
from infini.backends.cpu.kernels.attention.softmax import reference_point
from infini.core import dtypes
from infini.core.tensor import Number, Tensor
from infini.jit import Array, Span, Value


@implements(
    "merge_attn_states", in_place=("prefix_output", "prefix_lse", "suffix_output", "suffix_lse")
)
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
    tokens, heads, size = output.shape
    cost = tokens * heads * (3 * size * output.dtype.size / BYTES_PER_NANOSECOND + 3)
    tasks, batches = layout.batches(tokens, cost)
    with_prefix = Int64Arg(prefill_tokens_with_context) if prefill_tokens_with_context else tokens
    parts = (prefix_output, prefix_lse), (suffix_output, suffix_lse)
    arguments = *parts, output, output_lse, with_prefix, batches, layout.should_stream(output)
    program.run(_merge, tasks, *arguments, cost=cost, flush_denormals=True)


@jit.kernel
def _merge(
    task: Value,
    prefix: tuple[Array, Array],
    suffix: tuple[Array, Array],
    out: Array,
    out_lse: Array | None,
    with_prefix: Value,
    tokens: layout.Batches[Value],
    streaming: Value,
) -> None:
    dtype, results = dtypes.working_float(out.dtype), (prefix[0], suffix[0])
    lanes, heads = jit.lanes_of(dtype), out.shape[1]
    lses, shares = jit.scratch(dtype, 2, lanes), jit.scratch(dtype, 2, lanes)
    is_paired, every = all_bfloat16(*results, out), Span(0, lanes)
    for token in tokens.of(task):
        for first in jit.loop(0, heads, lanes):
            own = Span(first, lanes, heads - first)
            a, b = (part[1].transposed[token, own].to(dtype) for part in (prefix, suffix))
            a = jit.select(token < with_prefix, a, -math.inf)
            a, b = (jit.select(x.equals(math.inf), -math.inf, x) for x in (a, b))
            point = reference_point(jit.maximum(a, b))
            weights = [jit.exp(x - point) for x in (a, b)]
            total = weights[0] + weights[1]
            for n, (lse, weight) in enumerate(zip((a, b), weights, strict=True)):
                lses[n, every] = lse
                shares[n, every] = jit.select(total.equals(0), 0, weight / total)
            if out_lse is not None:
                out_lse.transposed[token, own] = point + jit.log(total)
            for lane in jit.loop(jit.minimum(heads - first, lanes)):
                lines = [x.at(token, first + lane) for x in (*results, out)]
                has_keys = [lses[n, lane].differs(-math.inf) for n in range(2)]
                factors = [shares[n, lane] for n in range(2)]
                for span in jit.spans(out.shape[2], lanes, 2 if is_paired else 1, is_paired):
                    x, y = (jit.select(has_keys[n], lines[n][span], 0) for n in range(2))
                    lines[2].store(span, jit.fma(x, factors[0], y * factors[1]), streaming > 0)
