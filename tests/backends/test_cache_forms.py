"""Caches with freed pages, with a narrower dtype than their tokens, and with values inside keys."""

import ml_dtypes
import numpy as np
import pytest
import torch

from infini import ops
from tests.support.attention import attend, flash_biases, rotate
from tests.support.operators import each_cpu_slot

PAGE = 16


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def each_reader(q, keys, values, table, length, slot, **options):
    """Calls of the operators that take a block table and a window, for one sequence."""
    starts, lengths = np.array([0, len(q)]), np.array([length])
    options |= {"block_table": table, "causal": True, "implementation_index": slot}
    totals = starts, np.array([0, length])
    return (
        lambda: ops.paged_attention(q, keys, values, starts, lengths, **options),
        lambda: ops.flash_attn_varlen_func(q, keys, values, *totals, len(q), length, **options),
        lambda: ops.flash_attn_with_kvcache(
            q[None], keys, values, cache_seqlens=lengths, **options
        )[0],
    )


def freed(queries):
    """The first query's window begins with the last key of page 8, and so page 7 is not needed."""
    q, (k, v), length = normal(queries, 4, 64), normal(2, 200, 2, 64), 200
    window = length - queries - (9 * PAGE - 1), -1
    caches = np.full((2, 14 * PAGE, 2, 64), np.nan, np.float32)
    caches[:, 143:length] = k[143:], v[143:]
    table = np.where(np.arange(13) < 8, -1, np.arange(13))[None]
    expected, _ = attend(q, k, v, biases=flash_biases(queries, length, True, window))
    return (q, *caches.reshape(2, 14, PAGE, 2, 64), table, length), window, expected


@each_cpu_slot
@pytest.mark.parametrize("queries", [1, 40])
def test_pages_before_a_window_may_be_freed(queries, slot):
    arguments, window, expected = freed(queries)
    for read in each_reader(*arguments, slot, window_size=window):
        assert abs(read() - expected).max() < 1e-5


@each_cpu_slot
def test_a_freed_page_with_one_key_in_the_window_is_refused(slot):
    (q, keys, values, table, length), window, _ = freed(40)
    table[0, 8] = -1
    for read in each_reader(q, keys, values, table, length, slot, window_size=window):
        with pytest.raises(IndexError, match=r"`block_table` .* page 8 of sequence 0, got -1"):
            read()


@each_cpu_slot
def test_new_tokens_need_pages_even_before_the_window(slot):
    caches, new = np.zeros((2, 3, PAGE, 2, 64), "f"), normal(2, 1, 20, 2, 64)
    options = {
        "cache_seqlens": np.array([PAGE]),
        "window_size": (0, 0),
        "implementation_index": slot,
    }
    arguments = normal(1, 1, 4, 64), *caches, *new
    with pytest.raises(IndexError, match="`block_table` needs values at least 0"):
        ops.flash_attn_with_kvcache(*arguments, block_table=np.array([[0, -1, 2]]), **options)
    assert not caches.any()
    out = ops.flash_attn_with_kvcache(*arguments, block_table=np.array([[-1, 1, 2]]), **options)
    np.testing.assert_allclose(out[0, 0, ::2], new[1, 0, -1], 1e-6)


@each_cpu_slot
@pytest.mark.parametrize("queries", [1, 20])
def test_a_float32_query_is_not_rounded(queries, slot):
    q, caches = normal(queries, 4, 64), normal(2, 9, PAGE, 2, 64).astype(ml_dtypes.bfloat16)
    expected, _ = attend(
        q, *caches.reshape(2, -1, 2, 64)[:, :140], biases=flash_biases(queries, 140, True)
    )
    table, lengths = np.arange(9)[None], np.array([140])
    results = [read() for read in each_reader(q, *caches, table, 140, slot)]
    legacy, options = (q, *caches.swapaxes(2, 3), table, lengths), {"implementation_index": slot}
    if queries == 1:
        results.append(ops.paged_attention_infinilm(*legacy, scale=0.125, **options))
    else:
        starts = np.array([0, queries])
        results.append(
            ops.paged_attention_prefill_infinilm(*legacy, starts, scale=0.125, **options)
        )
    for out in results:
        assert out.dtype == np.float32
        assert abs(out - expected).max() < 1e-5


@each_cpu_slot
def test_float32_tokens_are_rounded_once(slot):
    """Sixty-fourths in the tables and 2^-12ths in the keys keep the rotation exact in float32."""
    q, (k, v) = normal(1, 3, 4, 64), np.round(normal(2, 1, 3, 2, 64) * 4096) / 4096
    cos, sin = np.round(normal(2, 3, 16) * 16) / 64
    caches = np.zeros((2, 1, 8, 2, 64), ml_dtypes.bfloat16)
    options = {"causal": True, "implementation_index": slot}
    out = ops.flash_attn_with_kvcache(q, *caches, k, v, cos, sin, np.array([0]), **options)
    q, k = (np.stack([rotate(x[0, n], cos[n], sin[n], True) for n in range(3)]) for x in (q, k))
    stored = caches[:, 0, :3]
    assert stored.tobytes() == np.stack([k, v[0]]).astype("f").astype(caches.dtype).tobytes()
    assert abs(out[0] - attend(q, *stored, biases=flash_biases(3, 3, True))[0]).max() < 1e-5


@pytest.mark.parametrize(
    ("query", "keys", "values"),
    [("f2", "f4", "f4"), ("f8", "f2", "f2"), ("f4", "f2", "f4"), ("f4", "f2", ml_dtypes.bfloat16)],
)
def test_other_mixtures_are_refused(query, keys, values):
    culprit, like = ("v", r"k\w*") if values is ml_dtypes.bfloat16 else ("k", "(q|key)")
    message = rf"`{culprit}\w*` needs the dtype float\d+ to match `{like}`"
    q, caches = np.ones((1, 1, 8), query), [np.ones((1, PAGE, 1, 8), x) for x in (keys, values)]
    for read in each_reader(q, *caches, np.array([[0]]), 1, None):
        with pytest.raises(TypeError, match=message):
            read()
    with pytest.raises(TypeError, match=message):
        ops.reshape_and_cache_flash(q, q, np.array([0]), key_cache=caches[0], value_cache=caches[1])


@each_cpu_slot
def test_appending_to_a_latent_cache(slot):
    q, k, cache = normal(1, 2, 40, 72), normal(1, 2, 1, 72), normal(10, PAGE, 1, 72)
    keys = cache.reshape(-1, 1, 72).copy()
    keys[143:145] = k[0]
    options = {"cache_seqlens": np.array([143]), "block_table": np.arange(10)[None], "causal": True}
    unread = np.full((1, 2, 1, 64), np.nan, np.float32)
    out = ops.flash_attn_with_kvcache(
        q, cache, cache[..., :64], k, unread, **options, implementation_index=slot
    )
    assert cache.tobytes() == keys.tobytes()
    expected, _ = attend(q[0], keys[:145], keys[:145, :, :64], biases=flash_biases(2, 145, True))
    assert abs(out[0] - expected).max() < 1e-5


def write_flash(k, v, keys, values, **options):
    ops.reshape_and_cache_flash(
        k, v, np.array([1, 2]), key_cache=keys, value_cache=values, **options
    )


def write_split(k, v, keys, values, **options):
    keys = np.moveaxis(keys.reshape(*keys.shape[:3], -1, 8), 1, 3)
    ops.reshape_and_cache(k, v, keys, np.moveaxis(values, 1, 3), np.array([1, 2]), **options)


def write_head_major(k, v, keys, values, **options):
    caches = keys.swapaxes(1, 2), values.swapaxes(1, 2)
    ops.paged_caching_infinilm(k, v, np.array([1, 2]), *caches, **options)


def append(k, v, keys, values, **options):
    tensors = [x.swapaxes(1, 2) for x in (k[None], v[None], keys, values)]
    ops.kv_caching_infinilm(*tensors[:2], np.array([1]), *tensors[2:], **options)


def append_and_attend(k, v, keys, values, **options):
    ops.flash_attn_with_kvcache(k[None], keys, values, k[None], v[None], cache_seqlens=1, **options)


WRITERS = write_flash, write_split, write_head_major, append


@each_cpu_slot
@pytest.mark.parametrize("write", WRITERS)
def test_a_latent_cache_gets_the_keys(write, slot):
    k, v = normal(2, 2, 72), normal(2, 2, 64)
    # The same geometry, apart and then shared and then apart, needs two plans.
    for is_shared in (False, True, False):
        keys, others = np.zeros((2, 1, 4, 2, 72), np.float32)
        write(k, v, keys, (keys if is_shared else others)[..., :64], implementation_index=slot)
        assert (keys[0, 1:3] == k).all()
        assert not keys[0, ::3].any()
        assert (others[0, 1:3, :, :64] == (0 if is_shared else v)).all()


@each_cpu_slot
def test_a_quantized_latent_cache_has_the_scales_of_the_keys(slot):
    k, v, scales = normal(2, 2, 72), normal(2, 2, 64), np.array([[0.5], [0.125]], np.float32)
    codes, options = np.zeros((1, 4, 2, 72), np.uint8), {"implementation_index": slot}
    fp8 = {"k_scale": scales[0], "v_scale": scales[1], "kv_cache_dtype": "fp8"}
    write_flash(k, v, codes, codes[..., :64], **fp8, **options)
    assert codes[0, 1:3].tobytes() == (2 * k).astype(ml_dtypes.float8_e4m3fn).tobytes()

    k[..., -1] = 9
    codes, scales = codes.view(np.int8), np.zeros((2, 1, 4, 2), np.float32)
    ops.quantize_and_cache(k, v, np.array([1, 2]), codes, codes[..., :64], *scales, **options)
    np.testing.assert_allclose(scales[:, 0, 1:3], 9 / 127, 1e-6)
    assert abs(codes[0, 1:3] * (9 / 127) - k).max() < 9 / 253


@pytest.mark.parametrize("write", [*WRITERS, append_and_attend])
def test_other_overlaps_of_the_caches_are_refused(write):
    memory = np.zeros((1, 8, 2, 72), np.float32)
    keys = memory[:, :4]
    views = keys, keys[..., 8:], keys[..., ::2], memory[:, 1:5, :, :64], memory[:, ::2, :, :64]
    for values in views:
        with pytest.raises(ValueError, match="are both written and must not overlap"):
            write(normal(2, 2, 72), normal(2, 2, values.shape[3]), keys, values)
    assert not memory.any()


def test_a_latent_cache_is_not_rotated():
    keys, table = np.zeros((1, 4, 2, 72), np.float32), normal(4, 4)
    tensors = normal(2, 2, 72), normal(2, 2, 64), keys, keys[..., :64]
    with pytest.raises(ValueError, match="`rotary_cos` needs to be None if `v_cache` is part of"):
        append_and_attend(*tensors, rotary_cos=table, rotary_sin=table)


@pytest.mark.slow
@pytest.mark.parametrize("alias", [lambda x: x, torch.detach], ids=["one base", "two bases"])
def test_a_latent_cache_under_torch_compile(alias):
    def step(k, cache):
        caches, unread = (cache, alias(cache)[..., :64]), -k[..., :64]
        return ops.flash_attn_with_kvcache(k, *caches, k, unread, cache_seqlens=1)

    k, caches = torch.from_numpy(normal(1, 2, 1, 72)), torch.zeros(2, 1, 4, 1, 72)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(k, caches[0]), step(k, caches[1]))
    assert torch.equal(caches[0, :, 1:3], k)


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_shared", [True, False])
def test_gradients_through_a_latent_cache(is_shared, is_compiled):
    def step(q, k, v, memory):
        caches = memory[0], memory[0 if is_shared else 1, ..., :64]
        return ops.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0)

    if is_compiled:
        step = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    given = [torch.from_numpy(normal(1, 3, 1, size)).requires_grad_() for size in (72, 72, 64)]
    found = torch.autograd.grad(
        step(*given, torch.zeros(2, 1, 4, 1, 72)).square().sum(), given, materialize_grads=True
    )
    q, k, v = (x[0, :, 0].double() for x in given)
    out = (q @ k.T / 72**0.5).softmax(-1) @ (k[:, :64] if is_shared else v)
    expected = torch.autograd.grad(out.square().sum(), given, materialize_grads=True)
    torch.testing.assert_close(found, expected)
