"""Long sums keep the contracts' tolerances.

Equal terms are a hard case, since each addition then rounds the same way. Most lengths end in
a part of a stretch and a part of a vector.
"""

import numpy as np
import pytest

import infini
from infini import ops
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from tests.support.operators import compiled_for, target_with_lanes

LENGTH = 2**20 - 37
TERMS = np.array([1.1, 0.7, 1.3, 1.9, 0.1, 2.3, 1.7, 0.9])

each_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def run(name, *arguments, **keywords):
    return getattr(ops, name)(*arguments, **keywords, implementation_index=0)


def assert_within_tolerance(name, actual, expected):
    rtol, atol = CONTRACTS[name].tolerance.of(dtypes.BY_NAME[actual.dtype.name])
    expected = np.broadcast_to(expected, actual.shape)
    assert (abs(actual - expected) / (atol + rtol * abs(expected))).max() <= 1


def rows_of(terms, length, dtype):
    """A dense row for each term, and the terms as they are stored."""
    stored = np.asarray(terms, dtype)
    return np.repeat(stored[:, None], length, 1), stored.astype(np.float64)


def repeated(array, *shape):
    return np.broadcast_to(array, shape)


# The rows of a KV head choose the kernel, and more KV heads leave decode longer splits.
each_attention = pytest.mark.parametrize(("queries", "heads"), [(17, 1), (1, 8)])


@each_float
@each_attention
def test_attention_to_equal_keys(queries, heads, dtype):
    q, values = np.ones((1, heads, queries, 8), dtype), TERMS.astype(dtype)
    k, v = (repeated(values, 1, heads, LENGTH, 8) for _ in range(2))
    out = run("scaled_dot_product_attention", q, k, v)
    assert_within_tolerance("scaled_dot_product_attention", out, values)


@each_attention
def test_attention_whose_largest_score_rises_with_each_key(queries, heads):
    ramp = np.linspace(0, 1, LENGTH, dtype=np.float32)
    k, v = (repeated(x[:, None, None], 1, LENGTH, heads, 1) for x in (3 * ramp, 1 + 9 * ramp))
    options = None, False, (-1, -1), 0.0, False, 0, True
    q = np.ones((1, queries, heads, 1), np.float32)
    out, lse = run("flash_attn_with_kvcache", q, k, v, *[None] * 9, *options)
    weights = np.exp(k[0, :, 0, 0].astype(np.float64))
    assert_within_tolerance("flash_attn_with_kvcache", out, weights @ v[0, :, 0, 0] / weights.sum())
    assert_within_tolerance("flash_attn_with_kvcache", lse, np.log(weights.sum()))


def test_a_row_of_long_attention_does_not_depend_on_the_rows_beside_it():
    """Its task then begins and ends at other keys."""
    draw, keys = np.random.default_rng(0), 36_900
    q, k, v = (draw.normal(1, 1, (1, n, 1, 8)).astype("f") for n in (700, keys, keys))
    options = *[None] * 10, True, (24_400, 0), 0.0, False, 0, False
    whole = run("flash_attn_with_kvcache", q, k, v, *options)
    for first, count in ((0, 20), (150, 41), (650, 50)):
        end = keys - 700 + first + count
        part = q[:, first : first + count], k[:, :end], v[:, :end]
        assert (
            run("flash_attn_with_kvcache", *part, *options) == whole[:, first:][:, :count]
        ).all()


@each_float
@pytest.mark.parametrize(("m", "is_dense"), [(3, True), (3, False), (13, True)])
def test_products(m, is_dense, dtype):
    """As dot products, by rows of `[k, n]`, and blocked."""
    terms, factor = np.resize(TERMS, (m, 1)).astype(dtype), dtype(1.1)
    stored = np.full(LENGTH if is_dense else (16, 1), factor)
    out = run("linear", repeated(terms, m, LENGTH), repeated(stored, 16, LENGTH), None)
    assert_within_tolerance("linear", out, LENGTH * terms.astype(np.float64) * factor)


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize("k", [2**17 - 1, LENGTH])
def test_int8_products_that_do_not_sum_in_integers(rows, k):
    a, b, one = repeated(np.int8(123), rows, k), np.full(k, 111, np.int8), np.ones(1, np.float32)
    out = run("cutlass_scaled_mm", a, repeated(b, 13, k).T, one, one, None, np.float32)
    assert_within_tolerance("cutlass_scaled_mm", out, 123.0 * 111 * k)


@pytest.mark.parametrize(("filters", "channels"), [(16, 760), (16, LENGTH), (8, 30_001)])
def test_convolutions(filters, channels):
    weight, factors = rows_of(np.resize(TERMS, filters), channels, np.float32)
    x = np.full((1, channels, 1), 1.1, np.float32)
    out = run("convolution", x, weight[:, :, None], None, [1], [0], [1], False, [0], 1)
    assert_within_tolerance("convolution", out[0, :, 0], channels * factors * x[0, 0, 0])


@pytest.mark.parametrize("taps", [12, 190])
def test_convolutions_with_many_outputs(taps):
    weight, factors = rows_of(np.resize(TERMS, 32), 64 * taps, np.float32)
    x = np.full((1, 64, 400 + taps), 1.1, np.float32)
    out = run("convolution", x, weight.reshape(32, 64, taps), None, [1], [0], [1], False, [0], 1)
    assert_within_tolerance("convolution", out[0, :, -1], 64 * taps * factors * x[0, 0, 0])


@pytest.mark.parametrize("format", ["f32", "q8_0", "q4_k", "q6_k"])
def test_packed_products_have_the_same_bits_in_any_batch(format):
    block = infini.quantize(rows_of(TERMS, 256, np.float32)[0], format)
    count = LENGTH // 256
    weight = block._replace(data=np.tile(block.data, count), columns=256 * count)
    x, terms = rows_of(TERMS[:5], weight.columns, np.float32)
    out = run("quantized_linear", x, weight)
    sums = count * np.asarray(infini.dequantize(block), np.float64).sum(1)
    assert_within_tolerance("quantized_linear", out, terms[:, None] * sums)
    for rows in (1, 3):
        assert (run("quantized_linear", x[:rows], weight) == out[:rows]).all()


def test_experts_have_the_same_bits_in_any_batch():
    k, groups = 2**20 - 96, 2**15 - 3
    x, terms = rows_of(TERMS[:5], k, np.float32)
    weights = np.full((1, 2, k // 2), 0xBB, np.uint8), np.ones((1, 2, groups), np.float32)

    def multiply(rows):
        routes = (np.array(x, np.int32) for x in (range(8), [0], [8]))
        return run("moe_wna16_gemm", x[:rows], *weights, None, None, *routes, 1, 8, 8, 8, 4)

    out = multiply(5)
    assert_within_tolerance("moe_wna16_gemm", out, 3 * k * terms[:, None, None])
    for rows in (1, 3):
        assert (multiply(rows) == out[:rows]).all()


@each_float
@pytest.mark.parametrize("step", [1, -1], ids=["dense", "strided"])
def test_norms(step, dtype):
    x = np.resize(TERMS, LENGTH).astype(dtype)[None, ::step]
    exact, ones = x.astype(np.float64), np.ones(LENGTH, dtype)
    expected = exact / np.sqrt(np.mean(exact**2))
    assert_within_tolerance("rms_norm", run("rms_norm", x, ones, 0.0), expected)
    expected = (exact - exact.mean()) / exact.std()
    out = run("layer_norm", x, None, None, 0.0)
    assert_within_tolerance("layer_norm", out, expected)


def test_the_norm_of_an_embedding():
    table, _ = rows_of([1.1], LENGTH, np.float64)
    expected = 1.1 * 1e6 / (1.1 * LENGTH + 1e-7)
    out = run("embedding", np.zeros(1, np.int64), table, None, 1e6, 1.0, False, False)
    assert_within_tolerance("embedding", out, expected)


@each_float
@pytest.mark.parametrize("shape", [(LENGTH, 1), (2**14, 8)])
def test_softmax_with_a_long_tail(shape, dtype):
    x = np.zeros(shape, dtype)
    x[0] = np.log(shape[0]) + TERMS[: shape[1]]
    weights = np.exp(x[0].astype(np.float64))
    out = run("softmax", x, 0)
    assert_within_tolerance("softmax", out[0], weights / (weights + shape[0] - 1))


@each_float
@pytest.mark.parametrize("k", [200, LENGTH])
def test_moe_sum(k, dtype):
    terms = TERMS.astype(dtype)
    out = run("moe_sum", repeated(terms, 1, k, 8))
    assert_within_tolerance("moe_sum", out, k * terms.astype(np.float64))


@pytest.mark.parametrize("name", ["topk_softmax", "topk_sigmoid"])
def test_routers_renormalise_many_choices(name):
    k, logits = 1000, np.repeat(-7 - TERMS[:, None], 1000, 1).astype(np.float32)
    logits[:, 0] = 0
    scores = np.exp(logits.astype(np.float64))
    scores, factor = (scores, ()) if name == "topk_softmax" else (scores / (1 + scores), (1.0,))
    out, *ids = (np.empty((8, k), dtype) for dtype in (np.float32, np.int32, np.int32))
    run(name, logits, None, None, True, *factor, out, *ids)
    assert_within_tolerance(name, out, scores / scores.sum(1, keepdims=True))


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_a_term_that_is_not_finite_outlasts_later_stretches(special):
    x = np.ones((1, 100, 8), np.float32)
    x[0, 3] = special
    np.testing.assert_array_equal(run("moe_sum", x), special)


def test_the_narrowest_vectors_have_the_longest_chains():
    with compiled_for(target_with_lanes(4)):
        test_products(3, True, np.float32)
        test_norms(-1, np.float32)
        test_softmax_with_a_long_tail((LENGTH, 1), np.float32)
