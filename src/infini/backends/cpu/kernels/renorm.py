"""Probabilities after top-k or top-p. Only the tokens that may be kept are listed and ranked."""

import math

from infini import jit
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.backends.cpu.kernels.candidates import (
    BLOCK,
    Buffers,
    Candidates,
    blocks_reaching,
    candidate_buffers,
    find_maxima,
    list_all,
    list_from,
)
from infini.contracts.sampling import Filter
from infini.contracts.speculative import WEIGHTS
from infini.core import dtypes
from infini.core.dtypes import float64
from infini.core.tensor import Tensor
from infini.jit import Array, Const, Span, Value, Variable

_RUNGS = (8, 64, 512, 4096)
"""The multiples of a safe lower threshold that top-p tries as its threshold. Listing a token costs
far more than summing it, so a higher threshold is worth the search."""


def weight_of(probs: Value) -> Value:
    least, most = WEIGHTS
    return jit.select(probs >= least, jit.minimum(probs, most), 0)


class _Probabilities(Candidates):
    """Candidates whose `logits` are their own weights, or `-inf` for a weight of 0."""

    def __init__(self, buffers: Buffers[Array], count: Value) -> None:
        lanes = jit.lanes_of(buffers.logits.dtype)
        for start in jit.loop(0, count, lanes):
            weight = weight_of(buffers.logits[Span(start, lanes)])
            buffers.logits[Span(start, lanes)] = jit.select(weight > 0, weight, -math.inf)
        super().__init__(buffers, count)

    def _weight(self, logits: Value) -> Value:
        return jit.maximum(logits, 0)

    def _middle(self, low: Value, high: Value) -> Value:
        return jit.sqrt(low) * jit.sqrt(high)


@implements("top_k_renorm_probs", in_place=["probs"])
def top_k_renorm_probs(program: Program, probs: Tensor, top_k: Filter, out: Tensor) -> None:
    _plan(program, probs, top_k, out, weighted=False)


@implements("top_p_renorm_probs", in_place=["probs"])
def top_p_renorm_probs(program: Program, probs: Tensor, top_p: Filter, out: Tensor) -> None:
    _plan(program, probs, top_p, out, weighted=True)


def _plan(program: Program, probs: Tensor, limit: Filter, out: Tensor, weighted: bool) -> None:
    program.run(
        _renormalize,
        probs.shape[0],
        *(probs, limit, out, candidate_buffers(program, probs)),
        cost=probs.size * 8 / BYTES_PER_NANOSECOND,
        flush_denormals=True,
        weighted=weighted,
    )


@jit.kernel
def _renormalize(
    task: Value,
    probs: Array,
    limits: Array | Value,
    outs: Array,
    buffers: Buffers[Array],
    *,
    weighted: Const[bool],
) -> None:
    """Filters and renormalises one row. A limit is a fraction of the total weight if `weighted`,
    and otherwise a number of tokens."""
    row, out, compute_dtype = probs.at(task), outs.at(task), buffers.logits.dtype
    size, lanes = jit.index(row.shape[0]), jit.lanes_of(compute_dtype)
    limit = (limits[task] if isinstance(limits, Array) else limits).to(float64)
    with jit.when(~(limit < 1 if weighted else (limit > 0) & (limit < size.to(float64)))):
        scale = _reciprocal(_sum(row)).to(compute_dtype)
        for span in jit.spans(size, lanes):
            out[span] = weight_of(row[span]) * scale
        jit.stop()

    find_maxima(row, buffers.maxima)
    if weighted:
        total = _sum(row)
        wanted = jit.maximum(limit, 0) * total
        floor = _floor_of_weight(row, buffers.maxima, wanted, total)
    else:
        wanted, floor = limit, _floor_of_count(buffers, jit.index(limit))
    kept = _Probabilities(buffers, list_from(row, buffers, floor))
    with jit.when(kept.has_softmax):
        if weighted:
            kept.weigh()
        kept.keep_largest(wanted, weighted)
    scale = _reciprocal(kept.weigh()).to(compute_dtype)
    for span in jit.spans(size, lanes):
        out[span] = jit.constant(0, compute_dtype)
    for place in jit.loop(kept.count.value):
        out[kept.ids[place]] = kept.weights[place] * scale


def _sum(row: Array) -> Value:
    total = jit.Sum(dtypes.working_float(row.dtype))
    for span in jit.summed_spans([total], row.shape[0], unroll=4):
        total.add(weight_of(row[span]))
    return total.total().to(float64)


def _reciprocal(total: Value) -> Value:
    return 1 / jit.maximum(total, WEIGHTS[0])


def _floor_of_count(buffers: Buffers[Array], k: Value) -> Value:
    """Returns a lower bound on the `k` largest probabilities. If the maxima of `k` blocks reach a
    value, then at least `k` tokens do."""
    floor = Variable(jit.constant(-math.inf, buffers.logits.dtype))
    with jit.when(k <= buffers.maxima.shape[0]):
        blocks = _Probabilities(buffers, list_all(buffers.maxima, buffers))
        floor.value = jit.maximum(blocks.kth_largest(k), WEIGHTS[0])
    return floor.value


def _floor_of_weight(row: Array, maxima: Array, wanted: Value, total: Value) -> Value:
    """Returns a probability such that the tokens which reach it weigh `wanted` or more."""
    compute_dtype, lanes = maxima.dtype, jit.lanes_of(maxima.dtype)
    # All the tokens below this make up half of what is cut off, at most.
    safe = (total - wanted) / (2 * jit.index(row.shape[0])).to(float64)
    floor = jit.maximum(safe.to(compute_dtype), WEIGHTS[0])
    rungs = [floor * factor for factor in _RUNGS]
    amounts = [Variable(jit.constant(0, compute_dtype, lanes)) for _ in rungs]
    for block in blocks_reaching(maxima, rungs[0]):
        parts = [Variable(jit.constant(0, compute_dtype, lanes)) for _ in rungs]
        for span in jit.spans(jit.minimum(row.shape[0] - block * BLOCK, BLOCK), lanes):
            weights = jit.minimum(row[span.moved(block * BLOCK)], WEIGHTS[1])
            for part, rung in zip(parts, rungs, strict=True):
                part.value = jit.select(weights >= rung, part.value + weights, part.value)
        for amount, part in zip(amounts, parts, strict=True):
            amount.value += part.value
    # The margin is for the rounding of these sums, which have a term for each block.
    margin = 1 + jit.index(maxima.shape[0] + BLOCK).to(float64) * 2.0**-23
    for amount, rung in zip(amounts, rungs, strict=True):
        floor = jit.select(jit.reduce_sum(amount.value).to(float64) > wanted * margin, rung, floor)
    return floor
