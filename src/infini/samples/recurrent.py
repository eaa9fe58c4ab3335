"""Sample calls of the operators of recurrent layers."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from infini.core import dtypes
from infini.core.dtypes import DType
from infini.samples import shapes
from infini.samples.generators import Array, FuzzGenerator, InputGenerator
from infini.samples.registry import Case, Workload, cases_of, variation_of, workloads_of

Arguments = dict[str, Any]
# Sequences, and the tokens of each. The states of the third are far larger than any cache.
_TIMED_BATCHES = ((1, 1), (16, 1), (256, 1), (1, 128), (1, 512))


def _batch(draw: InputGenerator, lengths: Sequence[int], *state_shape: int) -> Arguments:
    """Every sequence goes on from a slot of its own, and one slot is spare."""
    slots, dtype = len(lengths) + 1, dtypes.working_float(draw.dtype)
    return {
        "state": draw.normal(slots, *state_shape, scale=0.3, dtype=dtype),
        "cu_seqlens": draw.array(np.cumsum([0, *lengths]), dtypes.int32),
        "state_indices": draw.distinct(slots, len(lengths), dtype=dtypes.int32),
        "has_initial_state": draw.array([1] * len(lengths), dtypes.int32),
    }


def _step_biases(draw: InputGenerator, heads: int) -> Array:
    """Returns time-step biases whose softplus is from 0.001 to 0.1, as in a new model."""
    steps = np.exp(draw.random.uniform(math.log(1e-3), math.log(0.1), heads))
    return draw.array(np.log(np.expm1(steps)), dtypes.working_float(draw.dtype))


def _rates(draw: InputGenerator, heads: int) -> Array:
    return draw.array(draw.random.uniform(1, 16, heads), dtypes.working_float(draw.dtype))


def delta_arguments(draw: InputGenerator, lengths: Sequence[int], *sizes: int) -> Arguments:
    """Returns a call as Qwen3.5 makes it. `sizes` are the key heads, the heads, K and V."""
    (key_heads, heads, key_size, size), tokens = sizes, sum(lengths)
    return {
        "q": draw.normal(tokens, key_heads, key_size),
        "k": draw.normal(tokens, key_heads, key_size),
        "v": draw.normal(tokens, heads, size),
        "g": draw.normal(tokens, heads),
        "beta": draw.normal(tokens, heads),
        **_batch(draw, lengths, heads, size, key_size),
        "A_log": np.log(_rates(draw, heads)),
        "dt_bias": _step_biases(draw, heads),
        "use_qk_l2norm_in_kernel": True,
        "beta_is_logit": True,
    }


def _plain_delta(draw: InputGenerator, lengths: Sequence[int], *sizes: int) -> Arguments:
    """Returns arguments of the delta rule with precomputed gates, and with keys of a norm small
    enough to keep the state bounded."""
    arguments = delta_arguments(draw, lengths, *sizes)
    return arguments | {
        "k": draw.normal(*arguments["k"].shape, scale=0.5 / math.sqrt(sizes[2])),
        "g": draw.array(-draw.random.exponential(0.2, arguments["g"].shape)),
        "beta": draw.uniform(*arguments["beta"].shape),
        "A_log": None,
        "dt_bias": None,
        "scale": 0.1,
        "use_qk_l2norm_in_kernel": False,
        "beta_is_logit": False,
    }


def scan_arguments(draw: InputGenerator, lengths: Sequence[int], *sizes: int) -> Arguments:
    """Returns a call as Granite 4 makes it. `sizes` are the groups, the heads, N and P."""
    (groups, heads, state_size, size), tokens = sizes, sum(lengths)
    return {
        "x": draw.normal(tokens, heads, size),
        "dt": draw.normal(tokens, heads),
        "A": -_rates(draw, heads),
        "B": draw.normal(tokens, groups, state_size),
        "C": draw.normal(tokens, groups, state_size, scale=1 / math.sqrt(state_size)),
        **_batch(draw, lengths, heads, size, state_size),
        "D": draw.normal(heads, dtype=dtypes.working_float(draw.dtype)),
        "dt_bias": _step_biases(draw, heads),
        "dt_softplus": True,
    }


def _gated_scan(draw: InputGenerator, lengths: Sequence[int], *sizes: int) -> Arguments:
    arguments = scan_arguments(draw, lengths, *sizes)
    return arguments | {
        "D": draw.normal(sizes[1], sizes[3]),
        "z": draw.normal(*arguments["x"].shape),
        "dt_bias": None,
        "dt_softplus": False,
        "dt_min": 0.01,
        "dt_max": 0.5,
    }


def conv_arguments(
    draw: InputGenerator, lengths: Sequence[int], channels: int, width: int = 4
) -> Arguments:
    return {
        "x": draw.normal(sum(lengths), channels),
        "weight": draw.normal(channels, width, scale=1 / math.sqrt(width)),
        "bias": draw.normal(channels),
        **_batch(draw, lengths, channels, width - 1),
        "activation": "silu",
    }


def _plain_conv(
    draw: InputGenerator, lengths: Sequence[int], channels: int, width: int
) -> Arguments:
    """The state is that of transformers: of the inputs' dtype, and as long as the weight."""
    state = draw.normal(len(lengths) + 1, channels, width)
    changes = {"bias": None, "activation": None, "state": state}
    return conv_arguments(draw, lengths, channels, width) | changes


def _batch_cases(draw: InputGenerator, make: Callable[[list[int]], Arguments]) -> Iterator[Case]:
    def int32(*values: int) -> Array:
        return draw.array(values, dtypes.int32)

    yield Case("a prompt", make([37]) | {"has_initial_state": int32(0)})
    yield Case("decode", make([1, 1, 1]) | {"has_initial_state": None})
    ragged = {
        "cu_seqlens": int32(0, 5, 5, 6, 8, 8, 11, 12),
        "state_indices": int32(4, 4, 0, 7, -1, -1, 2),
        "has_initial_state": draw.array([1, 0, 0, 1, 1, 1, 1], dtypes.bool_),
    }
    yield Case("ragged, with padding", make([2] * 7) | ragged)
    yield Case("no tokens", make([0, 0]))
    yield Case("no sequences", make([]))


@cases_of("gated_delta_rule")
def _delta_cases(draw: InputGenerator) -> Iterator[Case]:
    yield from _batch_cases(draw, lambda lengths: delta_arguments(draw, lengths, 2, 4, 19, 37))
    yield Case("heads of 128", delta_arguments(draw, [1, 3], 1, 1, 128, 128))
    yield Case("ready gates", _plain_delta(draw, [9, 1], 3, 3, 32, 16))


@cases_of("selective_scan")
def _scan_cases(draw: InputGenerator) -> Iterator[Case]:
    yield from _batch_cases(draw, lambda lengths: scan_arguments(draw, lengths, 2, 4, 19, 37))
    yield Case("heads of 64", scan_arguments(draw, [1, 3], 1, 2, 128, 64))
    yield Case("a gate, and limits", _gated_scan(draw, [9, 1], 3, 3, 32, 16))


@cases_of("causal_conv1d")
def _conv_cases(draw: InputGenerator) -> Iterator[Case]:
    yield from _batch_cases(draw, lambda lengths: conv_arguments(draw, lengths, 77))
    yield Case("many channels", conv_arguments(draw, [1, 9], 1100))
    yield Case("a longer state, no bias", _plain_conv(draw, [9, 1, 2], 40, 3))


def _norm_arguments(draw: InputGenerator, *shape: int) -> Arguments:
    return {"x": draw.normal(*shape), "weight": draw.normal(shape[-1]), "z": draw.normal(*shape)}


@cases_of("rms_norm_gated")
def _norm_cases(draw: InputGenerator) -> Iterator[Case]:
    for shape in ((7,), (0, 8), (5, 3, 128), (21, 3420)):
        yield Case(str(shape), _norm_arguments(draw, *shape))
    weight = draw.normal(150, dtype=dtypes.float32)
    grouped = {"weight": weight, "eps": 0.25, "group_size": 50, "norm_before_gate": False}
    yield Case("groups, after the gate", _norm_arguments(draw, 3, 150) | grouped)
    plain = {"weight": None, "activation": "sigmoid"}
    yield Case("sigmoid, no weight", _norm_arguments(draw, 3, 150) | plain)


def _varied_batch(draw: FuzzGenerator, make: Callable[..., Arguments], *sizes: int) -> Case:
    sequences, longest = draw.between(0, 4), draw.pick(1, 1, 3, 20, 70)
    lengths = [draw.between(0, longest) for _ in range(sequences)]
    arguments = make(draw, lengths, *sizes)
    index_dtype: DType = draw.option(dtypes.int32, dtypes.int64)
    totals, slots = arguments["cu_seqlens"], arguments["state_indices"]
    slots[draw.random.random(sequences) < draw.pick(0, 0, 0.4)] = draw.pick(-1, -7)
    totals = np.minimum(totals, max(totals[-1] - draw.pick(0, 0, 3), 0))
    flag_dtype = draw.option(None, dtypes.bool_, dtypes.int32)
    changes = {
        "cu_seqlens": draw.array(totals, index_dtype),
        "state_indices": draw.array(slots, index_dtype),
        "has_initial_state": flag_dtype and draw.indices(2, sequences, dtype=flag_dtype),
    }
    return Case("", arguments | changes)


def _varied_heads(draw: FuzzGenerator, *makers: Callable[..., Arguments]) -> Case:
    groups, (key_size, size) = draw.between(1, 3), draw.sizes(2, room=1 / 8)
    sizes = groups, groups * draw.between(1, 3), min(max(key_size, 1), 300), min(size, 300)
    return _varied_batch(draw, draw.option(*makers), *sizes)


variation_of("gated_delta_rule")(lambda draw: _varied_heads(draw, delta_arguments, _plain_delta))
variation_of("selective_scan")(lambda draw: _varied_heads(draw, scan_arguments, _gated_scan))


@variation_of("causal_conv1d")
def _conv_variation(draw: FuzzGenerator) -> Case:
    make, width = draw.option(conv_arguments, _plain_conv), draw.option(1, 2, 3, 4, 4, 9)
    return _varied_batch(draw, make, *draw.sizes(1, room=1 / 32), width)


@variation_of("rms_norm_gated")
def _norm_variation(draw: FuzzGenerator) -> Case:
    rows, groups, size = draw.sizes(3)
    options = {
        "group_size": draw.option(None, max(size, 1)),
        "norm_before_gate": draw.option(True, False),
        "activation": draw.option("swish", "silu", "sigmoid"),
    }
    return Case("", _norm_arguments(draw, rows, groups * size) | options)


def _transposed_state(make: Callable[[], Arguments]) -> Arguments:
    """The same call, with the state's last two axes the other way round in memory."""
    arguments = make()
    return arguments | {"state": arguments["state"].swapaxes(-1, -2).copy().swapaxes(-1, -2)}


def _timed_batches(
    draw: InputGenerator,
    make: Callable[..., Arguments],
    sizes: Sequence[int],
    state_elements: int,
    row_elements: int,
    flops_per_token: int,
) -> Iterator[Workload]:
    """A call reads and writes the states of its sequences once, and moves a row for each token."""
    state_bytes = state_elements * dtypes.working_float(draw.dtype).size
    for sequences, length in _TIMED_BATCHES:
        label, tokens = f"{sequences} x {length} tokens", sequences * length
        moved = 2 * sequences * state_bytes + tokens * row_elements * draw.dtype.size
        usual = functools.partial(make, draw, [length] * sequences, *sizes)
        work = tokens * flops_per_token, moved, ("state",)
        yield Workload(label, usual, *work)
        if length == 1:
            transposed = functools.partial(_transposed_state, usual)
            yield Workload(f"{label}, transposed state", transposed, *work)


@workloads_of("gated_delta_rule")
def _delta_workloads(draw: InputGenerator) -> Iterator[Workload]:
    heads, size = 16, 128  # Of Qwen3.5-0.8B.
    state, row = heads * size * size, heads * (4 * size + 2)
    return _timed_batches(draw, delta_arguments, (heads, heads, size, size), state, row, 7 * state)


@workloads_of("selective_scan")
def _scan_workloads(draw: InputGenerator) -> Iterator[Workload]:
    heads, size, state_size = 48, 64, 128  # Of Granite 4.0 H Tiny.
    state, row = heads * size * state_size, heads * (2 * size + 1) + 2 * state_size
    return _timed_batches(draw, scan_arguments, (1, heads, state_size, size), state, row, 5 * state)


@workloads_of("causal_conv1d")
def _conv_workloads(draw: InputGenerator) -> Iterator[Workload]:
    channels = 6144
    return _timed_batches(draw, conv_arguments, (channels,), 3 * channels, 2 * channels, 0)


@workloads_of("rms_norm_gated")
def _norm_workloads(draw: InputGenerator) -> Iterator[Workload]:
    def after_the_gate(draw: InputGenerator, *shape: int) -> Arguments:
        return _norm_arguments(draw, *shape) | {"norm_before_gate": False}

    for rows in shapes.timed_rows(draw):
        yield shapes.workload(_norm_arguments, draw, rows, 16, 128)
        yield shapes.workload(after_the_gate, draw, rows, 3072)
