"""`paged_attention` over the caches that the operators write, against float64 NumPy."""

import ml_dtypes
import numpy as np
import pytest

from infini import ops
from tests.support.attention import attend, flash_biases, rotate
from tests.support.operators import each_cpu_slot

HEADS, KV_HEADS, SIZE, PAGE, PAGES = 4, 2, 64, 16, 20
KEYS = 300


def tokens(queries, seed=0):
    draw = np.random.default_rng(seed)
    shapes = (queries, HEADS, SIZE), *[(KEYS, KV_HEADS, SIZE)] * 2
    return [draw.standard_normal(shape, np.float32) for shape in shapes]


TABLE = np.random.default_rng(1).permutation(PAGES)[None]
SLOTS = TABLE[0, np.arange(KEYS) // PAGE] * PAGE + np.arange(KEYS) % PAGE


def paged(q, keys, values, slot=0, length=KEYS, **options):
    tables = np.array([0, len(q)]), np.array([length]), TABLE
    return ops.paged_attention(q, keys, values, *tables, **options, implementation_index=slot)


def assert_attends(out, q, k, v, bound=1e-5):
    assert abs(out - attend(q, k, v, biases=flash_biases(len(q), len(k), True))[0]).max() < bound


def in_int8(k, v, slot=0):
    caches = np.zeros((2, PAGES, PAGE, KV_HEADS, SIZE), np.int8)
    scales = np.full(caches.shape[:-1], np.nan, np.float32)
    ops.quantize_and_cache(k, v, SLOTS, *caches, *scales, implementation_index=slot)
    options = {"k_scale": scales[0], "v_scale": scales[1], "kv_cache_dtype": "int8"}
    stored = (caches * scales[..., None].astype(float)).reshape(2, -1, KV_HEADS, SIZE)[:, SLOTS]
    return caches, options, stored


each_kernel = pytest.mark.parametrize("queries", [1, 30])


@each_cpu_slot
@each_kernel
def test_int8(queries, slot):
    q, k, v = tokens(queries)
    k *= np.geomspace(1e-6, 3, KEYS, dtype=np.float32)[:, None, None]
    caches, options, stored = in_int8(k, v, slot)
    for exact, rounded in zip((k, v), stored, strict=True):
        assert (abs(exact - rounded) <= abs(exact).max(-1, keepdims=True) / 253.99).all()
    assert_attends(paged(q, *caches, slot, **options), q, *stored)


@each_cpu_slot
def test_a_value_that_is_not_finite_shows_in_its_own_scale(slot):
    _, k, v = tokens(1)
    k[5, 0, 3], k[6, 1, 0], k[7] = np.inf, np.nan, 0
    stored = in_int8(k, v, slot)[2]
    assert np.argwhere(np.isnan(stored).any(-1)).tolist() == [[0, 5, 0], [0, 6, 1]]
    assert not stored[0, 7].any()


@each_cpu_slot
@each_kernel
def test_a_large_bias_of_the_keys_stays_out_of_the_cache(queries, slot):
    q, k, v = tokens(queries)
    bias = np.random.default_rng(2).normal(0, 40, (KV_HEADS, SIZE)).astype(np.float32)
    angles = np.outer(np.arange(KEYS), np.geomspace(1e-3, 1e-6, SIZE // 2))
    table = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    turned = np.stack([rotate(bias, *np.split(row, 2), adjacent=False) for row in table])
    caches, options, (keys, values) = in_int8(k, v)
    out = paged(q, *caches, slot, **options, k_bias=bias, cos_sin_cache=table)
    assert_attends(out, q, keys + turned, values, 1e-4)
    with pytest.raises(IndexError, match=r"`seq_lens` needs a value from 0 to 299 .* got 300"):
        paged(q, *caches, slot, **options, k_bias=bias, cos_sin_cache=table[:-1])


FLOAT8 = {"fp8": ml_dtypes.float8_e4m3fn, "fp8_e5m2": ml_dtypes.float8_e5m2}


@each_cpu_slot
@pytest.mark.parametrize(("kind", "width"), [("fp8", 0), ("fp8_e5m2", 16), ("auto", 4)])
def test_the_caches_of_both_writers(kind, width, slot):
    q, k, v = tokens(30)
    scales = np.array([[0.03], [0.5]], np.float32)
    options = {} if kind == "auto" else {"k_scale": scales[0], "v_scale": scales[1]}
    options["kv_cache_dtype"], dtype = kind, np.float32 if kind == "auto" else np.uint8
    if width:
        keys = np.zeros((PAGES, KV_HEADS, SIZE // width, PAGE, width), dtype)
        values = np.zeros((PAGES, KV_HEADS, SIZE, PAGE), dtype)
        ops.reshape_and_cache(k, v, keys, values, SLOTS, **options)
    else:
        keys, values = np.zeros((2, PAGES, PAGE, KV_HEADS, SIZE), dtype)
        ops.reshape_and_cache_flash(k, v, SLOTS, **options, key_cache=keys, value_cache=values)
    if kind != "auto":
        k, v = (
            (x / s).astype(FLOAT8[kind]).astype(float) * s
            for x, s in zip((k, v), scales, strict=True)
        )
    for queries in (q, q[-1:]):
        assert_attends(paged(queries, keys, values, slot, **options), queries, k, v)


@pytest.mark.parametrize("kind", FLOAT8)
def test_every_float8_code_is_read(kind):
    values = np.zeros((PAGES, PAGE, 4, SIZE), np.uint8)
    values[:] = codes = np.arange(256, dtype=np.uint8).reshape(4, SIZE)
    one, q = np.ones(1, np.float32), np.ones((1, 4, SIZE), np.float32)
    options = {"k_scale": one, "v_scale": one, "kv_cache_dtype": kind}
    expected = codes.view(FLOAT8[kind]).astype(np.float32)
    out = paged(q, np.zeros_like(values), values, length=1, **options)[0]
    is_specified = ~np.isinf(expected)
    np.testing.assert_array_equal(out[is_specified], expected[is_specified])


@each_cpu_slot
@each_kernel
def test_a_sink_is_a_key_with_no_value(queries, slot):
    q, k, v = tokens(queries)
    keys, values = np.zeros((2, PAGES, PAGE, KV_HEADS, SIZE), np.float32)
    ops.reshape_and_cache_flash(k, v, SLOTS, key_cache=keys, value_cache=values)
    sinks = np.array([6, -np.inf, 200, -3], np.float32)
    biases = np.zeros((HEADS, queries, KEYS + 1))
    biases[..., 1:], biases[..., 0] = flash_biases(queries, KEYS, True), sinks[:, None]
    k, v = (np.concatenate([0 * x[:1], x]) for x in (k, v))
    out = paged(q, keys, values, slot, sinks=sinks)
    assert abs(out - attend(q, k, v, biases=biases)[0]).max() < 1e-5
    assert not paged(q, keys, values, slot, length=0, sinks=sinks).any()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k_scale": None}, TypeError, "`k_scale` needs to be given with the `kv_cache_dtype`"),
        ({"kv_cache_dtype": "int4"}, ValueError, "`kv_cache_dtype` needs one of .* got 'int4'"),
        ({"kv_cache_dtype": "fp8"}, TypeError, "`key_cache` needs .* got int8"),
        ({"v_scale": np.ones(3, "f")}, ValueError, r"`v_scale` needs one element, or shape \(20,"),
        ({"k_bias": np.ones((2, 64), "f")}, ValueError, "`cos_sin_cache` needs to be given"),
        ({"sinks": np.ones(2, "f")}, ValueError, r"`sinks` needs shape \(4,\)"),
        ({"length": 321}, IndexError, "`seq_lens` needs a value from 0 to 320"),
    ],
)
def test_refusals(changes, error, message):
    q, k, v = tokens(1)
    caches, options, _ = in_int8(k, v)
    with pytest.raises(error, match=f"paged_attention: {message}"):
        paged(q, *caches, **options | changes)


def test_split_keys_of_another_head_size_are_refused_with_their_own_shape():
    keys, values = np.zeros((PAGES, 2, 3, PAGE, 8), "f"), np.zeros((PAGES, 2, SIZE, PAGE), "f")
    with pytest.raises(ValueError, match=r"head size of `q`, 64, got shape \(20, 2, 3, 16, 8\)"):
        paged(tokens(1)[0], keys, values)
