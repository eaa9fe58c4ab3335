"""`fused_moe`, against sums in float64 and against `quantized_linear` on each expert."""

from unittest import mock

import numpy as np
import pytest

import infini
from infini import conformance, jit, ops
from infini.backends.cpu.drivers.planners import PLANNERS
from infini.backends.cpu.kernels import fused_moe as kernels
from infini.contracts.fused_moe import Sizes
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from infini.formats.table import FORMATS
from infini.jit.targets import TARGETS, host_targets
from infini.samples.fused_moe import moe_arguments
from infini.samples.generators import InputGenerator
from tests.backends.test_packed import rounded
from tests.support.calls import assert_near, assert_refused, normal, on_threads
from tests.support.emulation import running_as
from tests.support.operators import each_cpu_slot

OWN = host_targets()[0].name
SMALL = Sizes(3, 70, 37)


def call(formats=None, tokens=23, top_k=3, sizes=SMALL, dtype=dtypes.float32):
    arguments = moe_arguments(InputGenerator(dtype, "moe"), formats, tokens, top_k, sizes)
    return arguments | {"hidden_states": normal(tokens, sizes.hidden, dtype=dtype.numpy)}


def of_tokens(arguments, rows):
    return arguments | {
        n: arguments[n][rows] for n in ("hidden_states", "topk_weights", "topk_ids")
    }


def in_float32(arguments):
    out = np.empty(arguments["hidden_states"].shape, np.float32)
    ops.fused_moe(**arguments, out=out)
    return out


def as_read(x, weight):
    """Returns the input of a product as slot 0 rounds it."""
    if isinstance(weight, np.ndarray) or FORMATS[weight.format].layout.floats:
        return x.astype(np.float64)
    order = np.arange(weight.columns) if weight.order is None else weight.order
    return rounded(x[:, order])[:, order.argsort()]


def assert_right(actual, sizes, hidden_states, w1, w2, topk_weights, topk_ids):
    """Within a few roundings of the terms, and a step of each input of `w2` that is near a tie."""
    first, second = (
        (w if isinstance(w, np.ndarray) else infini.dequantize(w))
        .astype(np.float64)
        .reshape(sizes.experts, -1, w.shape[-1])
        for w in (w1, w2)
    )
    is_narrow = hidden_states.dtype.name == "bfloat16" and getattr(w2, "format", "bf16") == "bf16"
    x, expected, bound = as_read(hidden_states, w1), *np.zeros((2, *actual.shape))
    for expert in range(sizes.experts):
        gate, up = np.split(x @ first[expert].T, 2, 1)
        gated = gate / (1 + np.exp(-gate)) * up
        nudge = 4e-6 * (abs(gate) + abs(up))
        low, middle, high = (
            as_read((gated + n * nudge).astype(hidden_states.dtype if is_narrow else "f8"), w2)
            for n in (-1, 0, 1)
        )
        factors = (topk_weights * (topk_ids == expert)).sum(1, keepdims=True, dtype=np.float64)
        expected += factors * (middle @ second[expert].T)
        bound += factors * ((abs(high - low) + 1e-6 * abs(middle)) @ abs(second[expert]).T)
    assert (abs(actual - expected) <= bound).all()
    assert np.median(bound) < 1e-3 * expected.std()


@pytest.mark.parametrize(
    ("target", "formats", "sizes", "dtype"),
    [
        (OWN, ("q4_0", "q4_0"), Sizes(5, 288, 160), dtypes.float32),
        (OWN, ("q4_k", "q6_k"), Sizes(5, 256, 256), dtypes.float32),
        (OWN, ("bf16", "bf16"), Sizes(5, 171, 139), dtypes.bfloat16),
        (OWN, ("q4_0", "fp8_g128"), Sizes(5, 64, 133), dtypes.float32),
        (OWN, None, Sizes(5, 300, 133), dtypes.bfloat16),
        (OWN, None, Sizes(5, 133, 37), dtypes.float32),
        (OWN, None, Sizes(5, 1056, 160), dtypes.bfloat16),
        (OWN, None, Sizes(5, 96, 37), dtypes.float32),
        ("avx2", ("q4_0", "q4_0"), Sizes(5, 288, 160), dtypes.float32),
        pytest.param("avx2", None, Sizes(5, 96, 64), dtypes.bfloat16, marks=pytest.mark.slow),
        pytest.param(OWN, None, Sizes(5, 96, 64), dtypes.float16, marks=pytest.mark.slow),
        *(
            pytest.param("neon-bf16", *case, marks=pytest.mark.slow)
            for case in (
                (("q4_0", "q4_1"), Sizes(5, 288, 160), dtypes.float32),
                (None, Sizes(5, 288, 133), dtypes.bfloat16),
            )
        ),
    ],
)
def test_a_token_is_right_and_has_the_same_bits_in_any_batch(target, formats, sizes, dtype):
    arguments = call(formats, 290, 3, sizes, dtype)
    # One expert has several jobs, one a few tokens and one none. Some are chosen twice.
    chances = [0.05, 0.6, 0.3, 0.047, 0.003, 0]
    arguments["topk_ids"][:] = np.random.default_rng(0).choice(6, (290, 3), p=chances) - 1
    with running_as(target):
        whole = in_float32(arguments)
        assert_right(whole, sizes, **arguments)
        for count in (1, 5, 9, 17, 40):
            for rows in (slice(count), slice(-count, None)):
                assert_near(in_float32(of_tokens(arguments, rows)), whole[rows])


@pytest.mark.parametrize("tokens", [1, 3, 30])
def test_the_bits_are_those_of_quantized_linear_on_any_number_of_threads(tokens):
    arguments = call(("q4_0", "q4_0"), tokens, 2, Sizes(4, 512, 256))
    x, w1, w2, factors, ids = arguments.values()
    factors[:] = 0.5, 2
    expected = np.zeros_like(x)
    for (token, choice), expert in np.ndenumerate(ids):
        up = ops.quantized_linear(x[token], w1.narrow(512 * expert + 256, 256))
        gated = ops.quantized_linear(x[token], w1.narrow(512 * expert, 256), None, "silu", up)
        down = ops.quantized_linear(gated, w2.narrow(512 * expert, 512))
        expected[token] += factors[token, choice] * down
    for threads in (1, 2, 7):
        with on_threads(threads):
            assert_near(ops.fused_moe(**arguments), expected)


@pytest.mark.parametrize("hidden", [70, 96])
def test_stacked_experts_give_the_bits_of_plain_ones(hidden):
    arguments = call(sizes=SMALL._replace(hidden=hidden))
    stacked = {name: infini.quantize(arguments[name], "f32") for name in ("w1", "w2")}
    assert stacked["w1"].shape == (3 * 74, hidden)
    assert_near(ops.fused_moe(**arguments | stacked), ops.fused_moe(**arguments))


def test_columns_in_another_order():
    sizes, random = Sizes(3, 64, 96), np.random.default_rng(0)
    arguments = call(("q4_0", "q4_0"), 1, 2, sizes)
    for name in ("w1", "w2"):
        order = random.permutation(arguments[name].columns).astype(np.int32)
        arguments[name] = arguments[name]._replace(order=order)
    assert_right(ops.fused_moe(**arguments), sizes, **arguments)


@each_cpu_slot
def test_a_nan_stays_with_its_token_or_its_expert(slot):
    arguments = call()
    arguments["topk_ids"][arguments["topk_ids"] == 1] = -1
    expected = ops.fused_moe(**arguments, implementation_index=slot)
    arguments["w1"][1] = arguments["w2"][1] = np.nan
    arguments["topk_weights"][arguments["topk_ids"] < 0] = np.nan
    arguments["hidden_states"][7, 3] = expected[7] = np.nan
    assert_near(ops.fused_moe(**arguments, implementation_index=slot), expected)


def test_a_long_input_goes_in_chunks_and_may_be_the_output():
    arguments = call(tokens=61)
    expected = ops.fused_moe(**arguments)
    with mock.patch.object(kernels, "_MOST_SCRATCH_BYTES", 20_000):
        ops.fused_moe(**arguments, out=arguments["hidden_states"])
    assert_near(arguments["hidden_states"], expected)


def test_a_replay_follows_new_ids():
    arguments, out = call(), np.empty((23, 70), np.float32)
    with infini.record() as recording:
        ops.fused_moe(**arguments, out=out)
    arguments["topk_ids"][:] = 2, -1, 2
    recording.replay()
    assert_right(out, SMALL, **arguments)


def planned(target, tokens):
    arguments = call(None, tokens, 8, Sizes(32, 0, 0))
    arguments["hidden_states"] = np.empty((tokens, 1024), np.float32)
    for name, shape in (("w1", (32 * 1024, 1024)), ("w2", (32 * 1024, 512))):
        data = np.empty(FORMATS["q4_0"].layout.data_shape(*shape), np.uint8)
        arguments[name] = infini.PackedWeight(data, None, "q4_0", *shape)
    ops.fused_moe(**call(tokens=0))  # This loads the planners.
    uncompiled = mock.patch.object(jit.Kernel, "compiled", return_value=(0, 0))
    with on_threads(64), jit.using_target(target), uncompiled:
        return PLANNERS["fused_moe"](conformance.bound(CONTRACTS["fused_moe"], arguments))


@pytest.mark.parametrize("tokens", [1, 4, 16, 512])
def test_both_products_have_a_task_for_each_of_64_threads(tokens):
    for target in TARGETS.values():
        *_, gate_and_up, down, _ = planned(target, tokens).steps
        assert min(gate_and_up.tasks, down.tasks) >= 64, target.name


def test_scratch_memory_is_bounded():
    _, shared_bytes, *_ = planned(TARGETS["avx2"], 50_000)
    assert shared_bytes < 50 << 20


def test_bad_calls_are_named():
    plain, packed = call(), call(("f32", "f32"))
    for kind, message, arguments in (
        (IndexError, "at least -1 and less than 3, got 3", {"topk_ids": plain["topk_ids"] + 1}),
        (IndexError, "less than 3, got -2", {"topk_ids": plain["topk_ids"] - 2}),
        (ValueError, "`w1` needs shape (3, 74, 70)", {"w1": plain["w1"][:, 1:]}),
        (ValueError, "`w2` needs shape (any, 70, any)", {"w2": plain["w2"][0]}),
        (ValueError, "`topk_weights` needs shape (23, 3)", {"topk_weights": normal(23, 2)}),
        (ValueError, "`activation` needs one of", {"activation": "tanh"}),
        (TypeError, "needs a", {"w1": packed["w1"]}),
        (ValueError, "`w1` needs 222 rows", packed | {"w1": packed["w1"].narrow(0, 74)}),
        (ValueError, "`w2` needs 70 rows for each", packed | {"w2": packed["w2"].narrow(0, 71)}),
        (ValueError, "`w1` needs 70 columns", packed | {"w1": packed["w2"]}),
    ):
        assert_refused(kind, message, ops.fused_moe, **plain | arguments, out=normal(23, 70))
