"""The operators of recurrent layers: their meaning, their states, and the bits that they keep."""

import functools

import numpy as np
import pytest

import infini
from infini import conformance, jit, ops
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from infini.samples import recurrent
from infini.samples.generators import InputGenerator
from tests.support.calls import BFLOAT16, assert_near, assert_refused, normal, on_threads
from tests.support.layouts import Guarded
from tests.support.operators import compiled_for, each_cpu_slot, target_with_lanes

DELTA, SCAN, CONV = "gated_delta_rule", "selective_scan", "causal_conv1d"
# How to make a call, and sizes with whole tiles and squares, and a rest of each.
CALLS = {
    DELTA: (recurrent.delta_arguments, (2, 4, 32, 101)),
    SCAN: (recurrent.scan_arguments, (2, 4, 32, 101)),
    CONV: (recurrent.conv_arguments, (601,)),
}
PER_TOKEN = {"q", "k", "v", "g", "beta", "x", "dt", "B", "C"}
VALUES = {DELTA: "v", SCAN: "x", CONV: "x"}
each_stateful = pytest.mark.parametrize("name", CALLS)


def call_of(name, lengths, dtype=dtypes.float32, sizes=None):
    make, usual = CALLS[name]
    return make(InputGenerator(dtype, name), lengths, *(sizes or usual))


def int32(*values):
    return np.array(values, np.int32)


def swapped(array):
    """A copy whose last two axes lie the other way round in memory."""
    return array.swapaxes(-1, -2).copy().swapaxes(-1, -2)


def widened(arguments):
    return {
        key: x.astype(np.float64) if isinstance(x, np.ndarray) and x.dtype.kind != "i" else x
        for key, x in arguments.items()
    }


def silu(x):
    return x / (1 + np.exp(-x))


def delta_by_matrices(first, q, k, v, g, beta, A_log, dt_bias, **_):
    """The paper's form, `S = decay * S @ (I - beta k k^T) + beta v k^T`."""
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    decay, beta = np.exp(-np.exp(A_log) * np.logaddexp(0, g + dt_bias)), 1 / (1 + np.exp(-beta))
    state, out, size = first.copy(), np.empty_like(v), k.shape[2]
    for t, h in np.ndindex(v.shape[:2]):
        key, query = (x[t, h * k.shape[1] // v.shape[1]] for x in (k, q))
        kept = decay[t, h] * (np.eye(size) - beta[t, h] * np.outer(key, key))
        state[h] = state[h] @ kept + beta[t, h] * np.outer(v[t, h], key)
        out[t, h] = state[h] @ query / np.sqrt(size)
    return out, state


def scan_as_attention(first, x, dt, A, B, C, D, dt_bias, **_):
    """The dual form, in which each token attends to the earlier ones through their decays."""
    dt = np.logaddexp(0, dt + dt_bias)
    B, C = (np.repeat(each, x.shape[1] // B.shape[1], 1) for each in (B, C))
    logs = np.cumsum(dt * A, 0).T
    weights = np.tril(np.exp(np.minimum(logs[:, :, None] - logs[:, None], 0))) * dt.T[:, None]
    scores = np.einsum("thn,shn->hts", C, B) * weights
    out = np.einsum("hts,shp->thp", scores, x) + D[:, None] * x
    out += np.einsum("hpn,thn,ht->thp", first, C, np.exp(logs))
    state = np.einsum("hs,shp,shn->hpn", weights[:, -1], x, B)
    return out, state + first * np.exp(logs[:, -1, None, None])


def conv_by_correlation(first, x, weight, bias, **_):
    inputs = np.hstack([first, x.T])
    out = np.array([np.correlate(line, taps) for line, taps in zip(inputs, weight, strict=True)])
    return silu(out.T[-len(x) :] + bias), inputs[:, len(x) :]


DEFINITIONS = {DELTA: delta_by_matrices, SCAN: scan_as_attention, CONV: conv_by_correlation}


def assert_as_defined(name, arguments, slot=0):
    """For a call with one sequence. The state is float32, so it is held to that in any dtype."""
    wide, (index,) = widened(arguments), arguments["state_indices"]
    expected, state = DEFINITIONS[name](wide["state"][index], **wide)
    out = getattr(ops, name)(**arguments, implementation_index=slot)
    rtol = 2**-8 if out.dtype == BFLOAT16 else 1e-5
    assert_near(out, expected, rtol, 1e-5 * abs(expected).max())
    assert_near(arguments["state"][index], state, 1e-5, 1e-5 * abs(state).max(initial=0))


@each_cpu_slot
@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16], ids=str)
@each_stateful
def test_a_long_sequence_agrees_with_another_form_of_the_rule(name, dtype, slot):
    assert_as_defined(name, call_of(name, [300], dtype), slot)


@pytest.mark.parametrize(("width", "length"), [(1, 0), (2, 5), (11, 10)])
def test_a_convolution_of_any_width_and_length_of_state(width, length):
    arguments = call_of(CONV, [3], sizes=(37, width))
    assert_as_defined(CONV, arguments | {"state": normal(2, 37, length)})


def step(name, whole, state, rows, slots, resumes):
    """Runs the rows of several sequences as one batch, and returns the output of each."""
    picked, totals = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    arguments = {key: x[picked] if key in PER_TOKEN else x for key, x in whole.items()} | {
        "state": state,
        "cu_seqlens": int32(*totals),
        "state_indices": int32(*slots),
        "has_initial_state": int32(*resumes),
    }
    return np.split(getattr(ops, name)(**arguments), totals[1:-1])


def assert_any_schedule_gives_the_same_bits(name, dtype, seed, sizes=None):
    random, lengths = np.random.default_rng(seed), (70, 33, 1, 18)
    whole = call_of(name, lengths, dtype, sizes)
    rows = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    slots, resumes = whole["state_indices"], int32(0, 1, 0, 1)
    whole["state"][slots[resumes == 0]] = np.nan
    expected_state = whole["state"].copy()
    with on_threads(1):
        expected = [
            step(name, whole, expected_state, [each], [slot], [resume])[0]
            for each, slot, resume in zip(rows, slots, resumes, strict=True)
        ]
    assert np.isfinite(expected_state).all()

    for threads, counts in ((1, [1]), (2, [0, 1, 1, 2, 15, 17, 40]), (7, [0, 1, 1, 3, 16, 33])):
        for state in (whole["state"].copy(), swapped(whole["state"])):
            done = np.zeros(len(lengths), int)
            with on_threads(threads):
                while (done < lengths).any():
                    order = random.permutation(len(lengths))
                    chunks = [rows[i][done[i] :][: random.choice(counts)] for i in order]
                    flags = (resumes | (done > 0))[order]
                    outputs = step(name, whole, state, chunks, slots[order], flags)
                    for i, out in zip(order, outputs, strict=True):
                        assert out.tobytes() == expected[i][done[i] :][: len(out)].tobytes()
                        done[i] += len(out)
            assert state.tobytes() == expected_state.tobytes()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(DELTA, dtypes.bfloat16), *((name, dtypes.float32) for name in CALLS)],
    ids=str,
)
def test_no_bit_depends_on_chunks_batches_threads_or_the_layout_of_the_pool(name, dtype):
    assert_any_schedule_gives_the_same_bits(name, dtype, seed=0)
    assert_any_schedule_gives_the_same_bits(
        name, dtype, 1, None if name == CONV else (1, 3, 21, 64)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "lanes"), [(DELTA, 4), (SCAN, 8), (CONV, 8)])
def test_narrower_vectors_keep_their_bits_and_stay_inside_their_arrays(name, lanes):
    with compiled_for(target_with_lanes(lanes, checked=True)):
        assert_as_defined(name, call_of(name, [40]))
        assert_any_schedule_gives_the_same_bits(name, dtypes.float32, seed=lanes)


@pytest.mark.parametrize("order", [np.copy, swapped], ids=["usual", "swapped"])
@each_stateful
def test_every_tail_between_guard_bytes(name, order):
    lanes = jit.current_target().lanes(dtypes.float32)
    for size in range(2, 4 * lanes + 2):
        sizes = (size,) if name == CONV else (1, 2, lanes + size % 3, size)
        for tokens in (1, 2):
            arguments, guarded = call_of(name, [tokens], sizes=sizes), Guarded(misalignment=1)
            placed = conformance.map_tensors(guarded, arguments)
            if order is swapped:
                placed["state"] = guarded(arguments["state"].swapaxes(-1, -2)).swapaxes(-1, -2)
            assert_as_defined(name, placed)
            guarded.check()


@each_cpu_slot
@each_stateful
def test_slots_that_no_token_names_are_untouched_and_padding_gets_zeros(name, slot):
    operator = functools.partial(getattr(ops, name), implementation_index=slot)
    arguments = call_of(name, [2, 2, 2])
    state = arguments["state"]
    state[...] = np.nan
    out = np.full_like(arguments[VALUES[name]], np.nan)
    batch = {"cu_seqlens": int32(0, 0, 4, 4), "state_indices": int32(1, -1, 2)}
    operator(**arguments | batch | {"has_initial_state": int32(0, 1, 0)}, out=out)
    assert np.isnan(state).all()
    assert not out[4:].any()

    fresh = {"state_indices": int32(-1, 3, 3), "has_initial_state": int32(0, 0, 0)}
    assert_near(out, operator(**arguments | batch | fresh))
    assert np.isfinite(state).all((*range(1, state.ndim),)).tolist() == [False, False, False, True]


@each_stateful
def test_the_output_may_be_the_input(name):
    arguments = call_of(name, [40, 1, 2])
    state, values = arguments["state"].copy(), arguments[VALUES[name]]
    expected = getattr(ops, name)(**arguments | {"state": state})
    getattr(ops, name)(**arguments, out=values)
    assert_near(values, expected)
    assert_near(arguments["state"], state)


@pytest.mark.parametrize("name", [DELTA, SCAN])
def test_a_fading_state_never_becomes_subnormal(name):
    arguments = call_of(name, [1])
    arguments[VALUES[name]][...] = 0
    state, tiny = arguments["state"], np.finfo(np.float32).tiny
    state[...] = np.copysign(1.5 * tiny, state)
    for _ in range(30):
        getattr(ops, name)(**arguments)
    assert (state == 0).any()
    assert ((state == 0) | (abs(state) >= tiny)).all()


def test_step_sizes_are_accurate_at_both_ends_of_softplus():
    dt = np.array([[-60, -20, -9, -1, 0, 3, 20, 100]], np.float32)
    arguments = call_of(SCAN, [1], sizes=(1, dt.size, 2, 2)) | {"dt": dt}
    for key, value in {"x": 1, "B": 1, "C": 0.5, "D": 0, "dt_bias": 0, "state": 0}.items():
        arguments[key][...] = value
    assert_near(ops.selective_scan(**arguments)[..., 0], np.logaddexp(0, dt.astype(float)), 1e-6)


@each_stateful
def test_a_recording_follows_the_batch_in_its_tensors(name):
    arguments, operator = call_of(name, [3, 2]), getattr(ops, name)
    out = np.empty_like(arguments[VALUES[name]])
    with infini.record() as recording:
        operator(**arguments, out=out)
    arguments["cu_seqlens"][1:] = 1, 4
    arguments["has_initial_state"][0] = 0
    expected = operator(**arguments | {"state": arguments["state"].copy()})
    recording.replay()
    assert_near(out, expected)


@each_stateful
def test_a_profile_counts_the_states_in_use_and_not_the_pool(name):
    arguments = call_of(name, [3, 1])
    with infini.profile() as timings:
        out = getattr(ops, name)(**arguments)
    state = arguments.pop("state")
    others = sum(x.nbytes for x in arguments.values() if isinstance(x, np.ndarray))
    assert timings.rows[0].bytes == 2 * state[:2].nbytes + others + out.nbytes


@each_cpu_slot
@pytest.mark.parametrize(
    ("key", "values", "kind", "message"),
    [
        ("cu_seqlens", (1, 2, 4, 6), ValueError, "to start at 0, got 1"),
        ("cu_seqlens", (0, 4, 2, 6), ValueError, "never decrease, got 4 and then 2"),
        ("cu_seqlens", (0, 2, 4, 7), IndexError, "less than 7, got 7"),
        ("cu_seqlens", (0, 2, 4), ValueError, "`cu_seqlens` needs shape (4,)"),
        ("state_indices", (0, 1, 4), IndexError, "`state_indices` needs values less than 4, got 4"),
        ("state_indices", (2, 0, 2), ValueError, "each sequence with tokens, got 2 more than once"),
        ("has_initial_state", (1, 1), ValueError, "`has_initial_state` needs shape (3,)"),
    ],
)
@each_stateful
def test_a_bad_batch_is_refused_before_any_write(name, key, values, kind, message, slot):
    arguments = call_of(name, [2, 2, 2]) | {key: int32(*values), "implementation_index": slot}
    out = np.zeros_like(arguments[VALUES[name]])
    assert_refused(kind, message, getattr(ops, name), **arguments, out=out)


@pytest.mark.parametrize(
    ("name", "changes", "kind", "message"),
    [
        (DELTA, {"state": normal(2, 4, 101, 32, dtype=BFLOAT16)}, TypeError, "dtype float32"),
        (DELTA, {"state": normal(2, 4, 32, 101)}, ValueError, "shape (any, 4, 101, 32)"),
        (DELTA, dict.fromkeys("qk", normal(2, 3, 32)), ValueError, "divides the 4 heads"),
        (DELTA, dict.fromkeys("qk", normal(2, 0, 32)), ValueError, "divides the 4 heads"),
        (DELTA, {"A_log": None}, TypeError, "`A_log` needs to be given with `dt_bias`"),
        (SCAN, {"A": normal(4, 32)}, ValueError, "`A` needs shape (4,)"),
        (SCAN, {"D": normal(4, 100)}, ValueError, "`D` needs shape (4, 101)"),
        (SCAN, {"dt_max": np.nan}, ValueError, "`dt_max` needs to be a number, got nan"),
        (CONV, {"state": normal(2, 601, 2)}, ValueError, "a length of 3 or more"),
        (CONV, {"weight": normal(601, 0)}, ValueError, "a width of 1 or more"),
        (CONV, {"activation": "gelu"}, ValueError, "one of None, 'silu', 'swish', got 'gelu'"),
    ],
)
def test_bad_arguments_are_refused(name, changes, kind, message):
    assert_refused(kind, message, getattr(ops, name), **call_of(name, [2]) | changes)


@each_cpu_slot
@pytest.mark.parametrize("before", [True, False], ids=["norm first", "gate first"])
def test_the_gated_norm_takes_groups_and_views_of_a_projection(before, slot):
    projected, weight = normal(5, 2, 3, 160), normal(150)
    x, z = projected[:, 0, :, :150], projected[:, 1, :, 10:]
    gate = silu(z.astype(np.float64))
    groups = (x * (1 if before else gate)).astype(np.float64).reshape(5, 3, 2, 75)
    normalised = groups / np.sqrt((groups**2).mean(-1, keepdims=True) + 0.01)
    expected = normalised.reshape(x.shape) * weight * (gate if before else 1)
    ops.rms_norm_gated(x, weight, z, 0.01, 75, before, "silu", x, implementation_index=slot)
    assert_near(x, expected, *CONTRACTS["rms_norm_gated"].tolerance.of(dtypes.float32))


@pytest.mark.parametrize("group_size", [0, -4, 3])
def test_the_gated_norm_refuses_groups_that_do_not_divide_a_row(group_size):
    message = f"to divide the last axis of `x`, 8, got {group_size}"
    x = normal(2, 8)
    assert_refused(ValueError, message, ops.rms_norm_gated, x, None, x, group_size=group_size)
