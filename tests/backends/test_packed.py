"""`quantized_linear`, against values from the `gguf` package and sums in float64."""

import functools
import math
from unittest import mock

import numpy as np
import pytest

import infini
from infini import conformance, jit, ops, quantization
from infini.backends.cpu.drivers.planners import PLANNERS
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from infini.formats.table import FORMATS
from infini.jit.targets import TARGETS, host_targets
from infini.samples.generators import InputGenerator
from infini.samples.packed import KINDS, random_weight
from tests.support.calls import BFLOAT16, assert_near, assert_refused, normal, on_threads
from tests.support.emulation import running_as
from tests.support.operators import each_cpu_slot
from tests.support.packed import BLOCK_TYPES, packed_from, random_blocks, values_of

OWN = host_targets()[0].name
OTHERS = [name for name in TARGETS if name != OWN and name not in ("avx512-bf16", "neon-bf16")]
# These differ in each thing that a microkernel looks at.
TELLING = ("q4_0", "q5_k", "q6_k", "q8_0", "iq4_nl")


def rounded(x):
    """Each 32 values as int8 times a scale."""
    blocks = x.astype(np.float32).reshape(len(x), -1, 32)
    largest = abs(blocks).max(-1, keepdims=True)
    with np.errstate(all="ignore"):
        codes = np.nan_to_num(np.rint(blocks * (np.float32(127) / largest)))
    return (codes * largest.astype(np.float64) / 127).reshape(x.shape)


def assert_product(actual, x, values):
    """Within a few roundings of the terms."""
    x, values = x.astype(np.float64), values.astype(np.float64)
    error = abs(actual - x @ values.T) / (abs(x) @ abs(values).T + 1e-30)
    assert error.max() < 4e-7


def assert_rows_are_alike(x, packed):
    whole = ops.quantized_linear(x, packed)
    for count in (*range(1, 11), 12, 32):
        assert_near(ops.quantized_linear(x[-count:], packed), whole[-count:])
    return whole


def extreme_blocks(name):
    """Rows whose codes are all alike, for every code and every sign of their scales."""
    row, blocks = FORMATS[name], random_blocks(name, 256, 256)
    fields = blocks.reshape(256, -1, row.block_bytes)
    kept = [row.scale_at + 1, (row.minimum_at or row.scale_at) + 1, *[0] * (name == "mxfp4")]
    fields[..., np.setdiff1d(np.arange(row.block_bytes), kept)] = np.arange(256)[:, None, None]
    return blocks


@pytest.mark.parametrize(
    ("target", "name"),
    [(OWN, name) for name in BLOCK_TYPES]
    + [pytest.param(t, name, marks=pytest.mark.slow) for t in OTHERS for name in TELLING],
)
def test_each_microkernel_is_exact_and_gives_a_row_the_same_bits_in_any_batch(target, name):
    with running_as(target):
        # The sizes pass one task's tokens and channels, and one cache block's depths.
        blocks, x = random_blocks(name, 139, 2304), normal(269, 2304)
        x[:, ::97] *= 30
        whole = assert_rows_are_alike(x, packed_from(name, blocks))
        assert_product(whole, rounded(x), values_of(name, blocks))

        # Sums in int16 saturate or wrap first where all terms are as large as can be.
        blocks, signs = (
            extreme_blocks(name),
            [[1], [-1], [1, -1], [1, 1, -1, -1], [-1] * 16 + [1] * 16],
        )
        x = np.float32([np.resize(pattern, 256) for pattern in signs])
        for count in (1, 2, 5):
            actual = ops.quantized_linear(x[:count], packed_from(name, blocks))
            assert_product(actual, x[:count], values_of(name, blocks))


@pytest.mark.parametrize(
    ("target", "name"),
    [(OWN, name) for name in KINDS if name not in BLOCK_TYPES]
    + [
        (target, name)
        for target in ("avx512-bf16", "neon-bf16", "x86-64")
        for name in ("bf16", "fp8_g128")
        if target != OWN
    ]
    + [("neon-i8mm", name) for name in KINDS if name.startswith("uint") and OWN != "neon-i8mm"],
)
def test_floats_and_the_formats_of_checkpoints(target, name):
    floats = FORMATS[name].layout.floats
    packed = random_weight(InputGenerator(dtypes.float32, name), name, 75, 1211 if floats else 1280)
    values = ops.quantized_embedding(np.arange(75), packed, implementation_index=8)
    x = normal(13, packed.columns, dtype=BFLOAT16)
    with running_as(target):
        for count in (1, 3, 13):
            out = np.empty((count, 75), np.float32)
            ops.quantized_linear(x[:count], packed, None, out)
            assert_product(out, x[:count] if floats else rounded(x[:count]), values)
            first = out[0] if count == 1 else first  # noqa: F821
            assert_near(out[0], first)


@pytest.mark.parametrize(
    ("name", "columns"), [("bf16", 0), ("bf16", 5), ("bf16", 4500), ("q4_0", 32), ("q4_0", 4512)]
)
def test_matrix_registers_at_each_edge_of_their_tiles_and_passes(name, columns):
    packed = random_weight(InputGenerator(dtypes.float32, name), name, 139, columns)
    values = ops.quantized_embedding(np.arange(139), packed, implementation_index=8)
    x, whole = normal(81, columns, dtype=BFLOAT16), np.empty((81, 139), np.float32)
    with running_as("avx512-amx", checked=True):
        ops.quantized_linear(x, packed, None, whole)
        assert_product(whole, x if name == "bf16" else rounded(x), values)
        for count in (1, 8, 9, 16, 17, 32, 33, 65):
            out = np.empty((count, 139), np.float32)
            ops.quantized_linear(x[-count:], packed, None, out)
            assert_near(out, whole[-count:])


@pytest.mark.parametrize("name", ["q4_0", "q4_k", "q6_k"])
def test_products_of_integers_have_the_same_bits_with_every_fused_multiply_add(name):
    packed, x, results = weight(name), normal(21, 512), []
    for target in ("avx512-amx", "avx512-vnni", "avx2", "neon-i8mm"):
        with running_as(target):
            results.append(ops.quantized_linear(x, packed))
    for result in results[1:]:
        assert_near(result, results[0])


@functools.cache
def weight(name="q4_k", rows=200, columns=512):
    return infini.quantize(normal(rows, columns, scale=columns**-0.5), name)


@pytest.mark.parametrize("tokens", [1, 3, 150])
def test_no_bit_depends_on_the_number_of_threads(tokens):
    x, results = normal(tokens, 512), []
    for threads in (1, 2, 7):
        with on_threads(threads):
            results.append(ops.quantized_linear(x, weight(rows=1000)))
    assert_near(results[1], results[0])
    assert_near(results[2], results[0])


@pytest.mark.parametrize("tokens", [1, 4, 8, 16, 512])
@pytest.mark.parametrize(("rows", "columns"), [(1024, 4096), (4096, 14336), (28672, 4096)])
def test_a_product_of_a_7b_model_has_a_task_for_each_of_64_threads(tokens, rows, columns):
    for target in TARGETS.values():
        assert tasks_of(target, tokens, rows, columns) >= 64, target.name


def tasks_of(target, tokens, rows, columns):
    data = np.empty(FORMATS["q4_k"].layout.data_shape(rows, columns), np.uint8)
    packed = infini.PackedWeight(data, None, "q4_k", rows, columns)
    arguments = {"input": np.empty((tokens, columns), np.float32), "weight": packed}
    ops.quantized_linear(normal(1, 512), weight())  # This loads the planners.
    uncompiled = mock.patch.object(jit.Kernel, "compiled", return_value=(0, 0))
    with on_threads(64), jit.using_target(target), uncompiled:
        work = PLANNERS["quantized_linear"](
            conformance.bound(CONTRACTS["quantized_linear"], arguments)
        )
    return work.steps[-1].tasks


@pytest.mark.parametrize("tokens", [3, 9])
@pytest.mark.parametrize("name", ["q4_0", "q4_k", "q8_0"])
def test_large_tiny_and_non_finite_activations_keep_to_their_rows(name, tokens):
    packed, x = weight(name), normal(tokens, 512)
    x[0], x[2, :64], x[2, 64:96] = 60_000, 0, 1e-42
    clean = ops.quantized_linear(x, packed)
    assert_product(clean, rounded(x), infini.dequantize(packed))
    for value in (np.nan, np.inf, -np.inf):
        for place in (0, 13, 511):
            spoiled, expected = x.copy(), clean.copy()
            spoiled[1, place], expected[1] = value, np.nan
            assert_near(ops.quantized_linear(spoiled, packed), expected)


@each_cpu_slot
@pytest.mark.parametrize("tokens", [1, 20])
def test_codes_at_their_zero_point_give_exactly_0(tokens, slot):
    packed, zeros = quantization.empty("uint8_g64_float32", 16, 128), np.full((16, 2), 201, "u1")
    quantization.pack_codes(zeros.repeat(64, 1), normal(16, 2) * 1e6, zeros, packed)
    assert not ops.quantized_linear(normal(tokens, 128), packed, implementation_index=slot).any()


def test_an_outlier_coarsens_only_its_own_block():
    x, identity = normal(1, 64), infini.quantize(np.eye(64) * 127, "q8_0")
    x[0, 0] = 1e4
    assert_near(ops.quantized_linear(x, identity)[0, 32:] / 127, x[0, 32:], atol=0.02)


ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "silu": lambda y: y / (1 + np.exp(-y)),
    "gelu": lambda y: y * (1 + np.vectorize(math.erf)(y / 2**0.5)) / 2,
    "gelu_tanh": lambda y: y * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))) / 2,
}


@each_cpu_slot
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_epilogue_works_in_place(activation, slot):
    packed, x, bias = weight("f32"), normal(2, 512), normal(200)
    gate, residual = normal(2, 200, seed=1), normal(2, 200, seed=2)
    sums = x.astype(np.float64) @ infini.dequantize(packed).T + bias
    expected = ACTIVATIONS[activation](sums) * gate + residual
    for place in range(2):
        both = [gate.copy(), residual.copy()]
        ops.quantized_linear(
            x, packed, bias, activation, *both, both[place], implementation_index=slot
        )
        assert_near(both[place], expected, 1e-5, 1e-5)


def test_the_pytorch_slot_does_not_round_activations():
    packed, x = weight(), normal(3, 512)
    exact = x.astype(np.float64) @ infini.dequantize(packed).T
    assert_near(ops.quantized_linear(x, packed, implementation_index=8), exact, atol=1e-5)
    assert 1e-3 < abs(ops.quantized_linear(x, packed) - exact).max() < 0.03


@each_cpu_slot
def test_columns_in_another_order(slot):
    order = np.random.default_rng(0).permutation(512).astype(np.int32)
    packed, x = weight()._replace(order=order), normal(5, 512)
    assert_near(infini.dequantize(packed)[:, order], infini.dequantize(weight()))
    results = [
        ops.quantized_linear(*pair, implementation_index=slot)
        for pair in ((x, packed), (x[:, order], weight()))
    ]
    assert_near(*results, atol=1e-5)


def test_bad_calls_are_named():
    packed, x, out = weight(), normal(2, 512), normal(2, 200)
    wild = np.full(512, 512, np.int32)
    for kind, message, given in (
        (TypeError, "`weight` needs a packed weight, from `infini.quantize`", normal(200, 512)),
        (TypeError, "`weight` needs a packed weight", packed._replace(rows=200.0)),
        (ValueError, "`input` needs a last axis of 256", weight(columns=256)),
        (ValueError, "`weight.data` needs shape (13, 4608)", packed._replace(format="q4_0")),
        (ValueError, "did you mean 'q4_k'", packed._replace(format="Q4_K")),
        (ValueError, "a shape that q4_k can hold, got (200, 500)", packed._replace(columns=500)),
        (
            IndexError,
            "`weight.order` needs values at least 0 and less than 512",
            packed._replace(order=wild),
        ),
    ):
        assert_refused(kind, message, ops.quantized_linear, x, given, None, out)
    assert_refused(
        ValueError, "`activation` needs one of", ops.quantized_linear, x, packed, None, "tanh"
    )
    assert_refused(
        IndexError, "less than 200, got 200", ops.quantized_embedding, np.array([200]), packed
    )
