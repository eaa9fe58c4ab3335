"""Drawing tokens from logits."""

import math

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.planners import Copies, check_rule, implements
from infini.backends.cpu.drivers.program import Entropy, Int64Arg, Program
from infini.backends.cpu.kernels.candidates import (
    Buffers,
    Candidates,
    candidate_buffers,
    list_all,
    list_largest,
)
from infini.backends.cpu.kernels.penalties import Penalties, RowPenalties, setting
from infini.contracts.sampling import (
    MAX_VOCABULARY,
    SMALLEST_P,
    TEMPERATURES,
    Filter,
    HasNoNan,
    HasTokens,
    SettingWithin,
)
from infini.core import dtypes
from infini.core.tensor import Number, Tensor
from infini.jit import Array, Const, Value, Variable


@implements("top_k_top_p_sampling_from_logits")
def top_k_top_p_sampling_from_logits(
    program: Program,
    logits: Tensor,
    top_k: Filter,
    top_p: Filter,
    indices: Tensor | None,
    filter_apply_order: str,
    seed: Number | None,
    offset: Number | None,
    out: Tensor,
) -> None:
    stream = (
        Entropy() if seed is None else Int64Arg(seed),
        0 if offset is None else Int64Arg(offset),
    )
    program.run(
        _sample,
        out.size,
        *(logits, top_k, top_p, indices, *stream, out, candidate_buffers(program, logits)),
        cost=out.size * logits.shape[1],
        flush_denormals=True,
        joint=filter_apply_order == "joint",
    )


@jit.kernel
def _sample(
    row: Value,
    logits: Array,
    top_k: Array | Value | None,
    top_p: Array | Value | None,
    indices: Array | None,
    seed: Value,
    offset: Value,
    out: Array,
    buffers: Buffers[Array],
    *,
    joint: Const[bool],
) -> None:
    line = logits.at(row if indices is None else indices[row])
    # A plain `top_k` arrives as a float, so that an int of any size keeps its meaning.
    k = jit.index(jit.minimum(jit.maximum(_filter_of(row, top_k), 0), MAX_VOCABULARY))
    p = _still_positive(_filter_of(row, top_p))
    count = list_all(line, buffers) if joint else list_largest(line, buffers, k)
    out[row] = _draw(Candidates(buffers, count), k, p, uniform(seed, offset + row), joint)


def _draw(candidates: Candidates, k: Value, p: Value, share: Value, joint: bool = False) -> Value:
    token = Variable(jit.constant(0, dtypes.int32))
    with jit.when(k.equals(1) | ~candidates.has_softmax):
        token.value = candidates.first_largest()
    with jit.otherwise():
        whole_row = candidates.weigh() if joint else None
        with jit.when((k > 0) & (k < candidates.count.value)):
            candidates.keep_largest(k.to(dtypes.float64), weighted=False)
        total = Variable(candidates.weigh())
        wanted = p * (total.value if whole_row is None else whole_row)
        with jit.when((p > 0) & (p < 1) & (wanted < total.value)):
            candidates.keep_largest(wanted, weighted=True)
            total.value = candidates.weigh()
        token.value = candidates.pick(share * total.value)
    return token.value


def _filter_of(row: Value, given: Array | Value | None) -> Value:
    """Returns the row's `k` or `p`. A value of 0 turns that filter off."""
    if given is None:
        return jit.constant(0, dtypes.float64)
    return given[row] if isinstance(given, Array) else given


def _still_positive(p: Value) -> Value:
    """Returns `p` as float64, with a tiny positive value raised to `SMALLEST_P`. A subnormal `p`
    would be flushed to 0, which keeps every token."""
    bits = p.view(dtypes.SIGNED_OF_BITS[p.dtype.bits])
    return jit.select((bits > 0) & (p < SMALLEST_P), SMALLEST_P, p).to(dtypes.float64)


def uniform(seed: Value, counter: Value) -> Value:
    """Returns a random number in [0, 1): output number `counter` of a SplitMix64 stream whose
    initial state is a hash of `seed`."""

    def mix(x: Value) -> Value:
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
        x = (x ^ x >> 27) * 0x94D049BB133111EB
        return x ^ x >> 31

    state = mix(seed.to(dtypes.uint64)) + (counter.to(dtypes.uint64) + 1) * 0x9E3779B97F4A7C15
    return (mix(state) >> 11).to(dtypes.float64) * 2.0**-53


@implements("sample_tokens")
def sample_tokens(
    program: Program,
    logits: Tensor,
    temperature: Tensor | None,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    repetition_penalty: Tensor | None,
    presence_penalty: Tensor | None,
    frequency_penalty: Tensor | None,
    seed: Tensor | None,
    offset: Tensor | None,
    token_ids: Tensor | None,
    cu_seqlens: Tensor | None,
    prompt_lens: Tensor | None,
    out: Tensor,
) -> None:
    buffers, penalties = candidate_buffers(program, logits), None
    if token_ids and cu_seqlens:
        penalties = Penalties(
            *(repetition_penalty, presence_penalty, frequency_penalty),
            *(token_ids, cu_seqlens, prompt_lens),
            program.thread_buffer(buffers.logits.dtype, logits.shape[1:]),
        )
    program.run(
        _sample_each,
        out.size,
        *(logits, temperature, top_k, top_p, min_p, penalties, seed or Entropy(), offset),
        *(out, buffers),
        cost=logits.size / 8,
        flush_denormals=True,
    )


@jit.kernel
def _sample_each(
    row: Value,
    logits: Array,
    temperatures: Array | None,
    top_k: Array | None,
    top_p: Array | None,
    min_p: Array | None,
    penalties: Penalties[Array] | None,
    seeds: Array | Value,
    offsets: Array | None,
    out: Array,
    buffers: Buffers[Array],
) -> None:
    temperature, p = setting(temperatures, row, 1.0), setting(top_p, row, 1.0)
    is_greedy = (temperature < TEMPERATURES[0]) | (p < SMALLEST_P)
    k = jit.select(is_greedy, 1, setting(top_k, row, 0))
    least = setting(min_p, row, 0.0)
    gap = jit.select(least > 0, temperature * -jit.log(least), math.inf)

    if penalties is None:
        count = Variable(list_largest(logits.at(row), buffers, k, gap))
    else:
        count, of_row = Variable(0), RowPenalties(penalties, row)
        with jit.when(of_row.has_effect):
            penalized = of_row.apply(logits.at(row), counts=buffers.ids)
            count.value = list_largest(penalized, buffers, k, gap)
        with jit.otherwise():
            count.value = list_largest(logits.at(row), buffers, k, gap)

    seed = seeds[row] if isinstance(seeds, Array) else seeds + row
    share = uniform(seed, setting(offsets, row, 0))
    out[row] = _draw(Candidates(buffers, count.value, 1 / temperature), k, p, share)


@implements("random_sample_infinilm")
def random_sample_infinilm(
    program: Program,
    logits: Tensor,
    random_val: Number,
    topp: Number,
    topk: Number,
    temperature: Number,
    out: Tensor,
) -> None:
    program.run(
        _sample_by_rank,
        1,
        *(logits, random_val, topp, Int64Arg(topk), temperature, out.view((), ())),
        candidate_buffers(program, logits),
        cost=logits.size,
        flush_denormals=True,
    )


@jit.kernel
def _sample_by_rank(
    task: Value,
    logits: Array,
    point: Value,
    p: Value,
    k: Value,
    temperature: Value,
    out: Array,
    buffers: Buffers[Array],
) -> None:
    coldest, hottest = TEMPERATURES
    inv_temperature = 1 / jit.minimum(jit.maximum(temperature, coldest), hottest)
    candidates = Candidates(buffers, list_all(logits, buffers), inv_temperature)
    is_greedy = k.equals(1) | point.equals(0) | p.equals(0) | temperature.equals(0)
    with jit.when(is_greedy | ~candidates.has_softmax):
        out[0] = candidates.first_largest()
        jit.stop()
    whole_row = candidates.weigh()
    kept = Variable(whole_row)
    with jit.when(k < candidates.count.value):
        candidates.keep_largest(k.to(dtypes.float64), weighted=False)
        kept.value = candidates.weigh()
    # Keep the fewest top tokens whose weight reaches the point. The last of them is the token at
    # which the running total in sorted order reaches it.
    candidates.keep_largest(point * jit.minimum(kept.value, p * whole_row), weighted=True)
    out[0] = candidates.last_smallest()


@check_rule.register
def _check_setting(rule: SettingWithin, program: Program) -> Copies:
    tensor, bounds = rule.tensor, rule.bounds
    # The copies are always float64 or int64, so one sampling kernel serves settings of any dtype.
    copy = program.buffer(dtypes.float64 if tensor.dtype.is_float else dtypes.int64, tensor.shape)
    program.run(_setting_within, min(tensor.size, 1), tensor, copy, *bounds, cost=tensor.size)
    return {id(tensor): copy}


@jit.kernel
def _setting_within(task: Value, values: Array, copy: Array, low: Value, high: Value) -> None:
    for row in jit.loop(values.shape[0]):
        copy[row] = values[row].to(copy.dtype)
        value = copy[row].to(dtypes.float64)
        with jit.when(~((value >= low) & (value <= high))):
            jit.fail()


@check_rule.register
def _check_no_nan(rule: HasNoNan, program: Program) -> None:
    tasks, rows = layout.batches(rule.tensor.shape[0], rule.tensor.size / 8)
    program.run(_has_no_nan, tasks, rule.tensor, rows, cost=rule.tensor.size / 8)


@jit.kernel
def _has_no_nan(task: Value, logits: Array, rows: layout.Batches[Value]) -> None:
    for row in rows.of(task):
        for span in jit.spans(logits.shape[1], jit.lanes_of(dtypes.float32), unroll=4):
            with jit.when(jit.bits_of(logits[row, span].is_nan()).differs(0)):
                jit.fail()


@check_rule.register
def _check_tokens(rule: HasTokens, program: Program) -> None:
    count = (rule.indices or rule.logits).shape[0]
    # The search usually ends in a row's first vector.
    program.run(_has_token, count, rule.logits, rule.indices, cost=count * 10)


@jit.kernel
def _has_token(task: Value, logits: Array, indices: Array | None) -> None:
    row = task if indices is None else jit.index(indices.load_once(task))
    # Another thread may have changed the index since it was checked.
    with jit.when((row < 0) | (row >= logits.shape[0])):
        jit.fail()
    for span in jit.spans(logits.shape[1], jit.lanes_of(dtypes.float32)):
        values = logits.at(row).load(span, fill=-math.inf)
        with jit.when(jit.bits_of(values > -math.inf).differs(0)):
            jit.stop()
    jit.fail()
