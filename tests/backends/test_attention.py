"""`scaled_dot_product_attention`, against plain NumPy and against torch's function."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from infini import ops
from infini.core.dtypes import bfloat16, bool_, float16, float32, float64, uint8
from infini.samples.generators import InputGenerator
from tests.support.attention import attend
from tests.support.by_name import (
    assert_refused,
    assert_same_on_any_thread_count,
    assert_within_tolerance,
    run_guarded,
)
from tests.support.operators import each_cpu_slot
from tests.support.processes import WITHOUT_TORCH, run_python

NAME = "scaled_dot_product_attention"


def expected_of(query, key, value, attn_mask=None, is_causal=False, scale=None, **others):
    batch, lengths = others["out"].shape[:-2], (query.shape[-2], key.shape[-2])
    if others.get("enable_gqa"):
        key, value = (x.repeat(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    biases = np.zeros((*batch, *lengths))
    if attn_mask is not None and attn_mask.dtype in (bool, np.uint8):
        biases += np.where(attn_mask, 0, -np.inf)
    elif attn_mask is not None:
        biases += attn_mask.astype(np.float64)
    if is_causal:
        biases[..., np.arange(lengths[1]) > np.arange(lengths[0])[:, None]] = -np.inf
    inputs = [np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (query, key, value)]
    expected = np.empty(others["out"].shape)
    for at in np.ndindex(batch):
        expected[at] = attend(*(x[at][:, None] for x in inputs), scale, biases[at])[0][:, 0]
    return expected


def check(arguments, layout="dense", slots=(0, 1, 8)):
    expected = expected_of(**arguments)
    for slot in slots:
        assert_within_tolerance(NAME, run_guarded(NAME, arguments, slot, layout)["out"], expected)


def plain(draw, query, key, value, out, **others):
    """Takes shapes."""
    tensors = {"query": query, "key": key, "value": value}
    return {n: draw.normal(*s) for n, s in tensors.items()} | {"out": draw.output(*out), **others}


@pytest.mark.parametrize(
    ("dtype", "group", "sizes", "mask_dtype", "layout"),
    [
        (float32, 1, (8, 8), None, "dense"),
        (bfloat16, 4, (40, 40), bool_, "padded"),
        (float16, 1, (46, 9), float32, "reversed"),
        (float64, 2, (3, 3), bfloat16, "dense"),
    ],
    ids=str,
)
def test_random_calls(dtype, group, sizes, mask_dtype, layout):
    draw = InputGenerator(dtype, NAME)

    def pick(*choices):
        return choices[draw.random.integers(len(choices))]

    for _ in range(10):
        batch, kv_heads = pick(1, 2), pick(1, 2)
        queries, keys = pick(1, 2, 4, 17, 25, 100), pick(2, 7, 64, 65, 97, 193, 530)
        heads, key_batch = group * kv_heads, pick(1, batch)
        mask = None
        if mask_dtype is not None:
            shape = (pick(1, batch), pick(1, heads), pick(1, queries), keys)[pick(0, 0, 1, 2, 3) :]
            keep = draw.random.random(shape) < pick(0.05, 0.8)
            biases = np.where(keep, draw.random.normal(size=shape), -np.inf)
            mask = draw.array(keep if mask_dtype is bool_ else biases, mask_dtype)
        arguments = plain(
            draw,
            (batch, heads, queries, sizes[0]),
            *((key_batch, kv_heads, keys, size) for size in sizes),
            (batch, heads, queries, sizes[1]),
            attn_mask=mask,
            is_causal=pick(True, False),
            scale=pick(None, None, 0.1, -0.1, 0.0),
            enable_gqa=group > 1,
        )
        check(arguments, layout)


@pytest.mark.parametrize("queries", [3, 30])
@pytest.mark.parametrize(
    ("query", "key", "value"),
    [
        ((), (), ()),
        ((3,), (), (3,)),
        ((), (2, 1), (3,)),
        ((2, 3), (1, 3), (2, 1)),
        ((2, 1, 3), (4, 3), (2, 4, 3)),
        ((2, 3, 1, 2, 1), (2, 3, 1, 2, 1), (2, 3, 1, 2, 1)),
        ((0, 3), (1, 3), (3,)),
    ],
    ids=str,
)
def test_leading_axes_broadcast_as_in_torch(queries, query, key, value):
    out = (*np.broadcast_shapes(query, key, value), queries, 8)
    shapes = (*query, queries, 8), (*key, 70, 8), (*value, 70, 8)
    arguments = plain(InputGenerator(float32, NAME), *shapes, out)
    check(arguments)
    inputs = [torch.from_numpy(arguments[name]) for name in ("query", "key", "value")]
    torch.testing.assert_close(
        ops.scaled_dot_product_attention(*inputs), functional.scaled_dot_product_attention(*inputs)
    )


@pytest.mark.parametrize("shape", [(), (20, 1)])
def test_a_uint8_mask_keeps_what_is_not_zero_and_broadcasts_over_keys(shape):
    draw = InputGenerator(float32, NAME)
    mask = draw.array(np.arange(2, 22)[: np.prod(shape, dtype=int)].reshape(shape) % 3, uint8)
    check(plain(draw, (20, 8), (11, 8), (11, 8), (20, 8), attn_mask=mask))


@each_cpu_slot
@pytest.mark.parametrize(("queries", "keys"), [(2, 1), (2, 3), (2, 70), (40, 5), (40, 600)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_nan_in_a_query_gives_nan_for_that_query_alone(slot, queries, keys, is_causal):
    query, key = np.ones((1, 1, queries, 8), np.float32), np.ones((1, 1, keys, 8), np.float32)
    query[..., 0, 5] = np.nan
    out = ops.scaled_dot_product_attention(
        query, key, key, is_causal=is_causal, implementation_index=slot
    )
    assert np.isnan(out[..., 0, :]).all()
    np.testing.assert_allclose(out[..., 1:, :], 1, rtol=1e-6)


@each_cpu_slot
@pytest.mark.parametrize("queries", [2, 40])
def test_no_keys_give_zeros(slot, queries):
    shapes = (2, queries, 8), (2, 0, 8), (2, 0, 8), (2, queries, 8)
    check(plain(InputGenerator(float32, NAME), *shapes), slots=[slot])


@each_cpu_slot
@pytest.mark.parametrize("shared", ["query", "key", "value"])
def test_out_may_be_an_input(slot, shared):
    arguments = plain(InputGenerator(float32, NAME), *[(330, 8)] * 4)
    expected = expected_of(**arguments)
    ops.scaled_dot_product_attention(
        **{**arguments, "out": arguments[shared]}, implementation_index=slot
    )
    assert_within_tolerance(NAME, arguments[shared], expected)


@pytest.mark.parametrize("slot", [None, 0, 1, 8])
@pytest.mark.parametrize("keys", [9, 80])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dropout_matches_torch_under_one_seed(slot, keys, dtype):
    torch.manual_seed(0)
    query, (key, value) = (
        torch.randn(2, 4, 7, 8, dtype=dtype),
        torch.randn(2, 2, 2, keys, 8, dtype=dtype),
    )
    options = {"dropout_p": 0.4, "is_causal": True, "enable_gqa": True}
    torch.manual_seed(1)
    expected = functional.scaled_dot_product_attention(query, key, value, **options)
    state = torch.get_rng_state()
    torch.manual_seed(1)
    out = ops.scaled_dot_product_attention(query, key, value, **options, implementation_index=slot)
    assert torch.equal(out, expected)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("slot", [None, 0])
def test_dropout_after_a_call_without_it_is_not_ignored(slot):
    query = np.ones((2, 8), np.float32)
    for dropout_p, value in ((0.0, 1), (1.0, 0), (0.0, 1)):
        out = ops.scaled_dot_product_attention(
            query, query, query, dropout_p=dropout_p, implementation_index=slot
        )
        np.testing.assert_array_equal(out, value)


def test_dropout_without_torch_is_refused():
    code = "import numpy, infini; x = numpy.ones((2, 8))\n"
    code += (
        "infini.ops.scaled_dot_product_attention(x, x, x, dropout_p=0.5, implementation_index=0)"
    )
    _, errors = run_python(WITHOUT_TORCH + code, status=1)
    assert "NotImplementedError" in errors
    assert "dropout draws on torch's generator" in errors


@pytest.mark.parametrize(
    ("shapes", "options", "reason"),
    [
        (((6, 3, 8), (2, 5, 8), (3, 5, 8), (6, 3, 8)), {"enable_gqa": True}, "numbers of heads"),
        (((3, 1025), (5, 1025), (5, 8), (3, 8)), {}, "head size"),
        (((3, 0), (5, 0), (5, 8), (3, 8)), {"scale": 1.0}, "head size"),
    ],
)
def test_what_the_kernel_cannot_hold_goes_to_torch(shapes, options, reason):
    arguments = plain(InputGenerator(float32, NAME), *shapes, **options)
    check(arguments, slots=[None])
    assert_refused(NAME, arguments, 0, NotImplementedError, reason)


@pytest.mark.parametrize(("queries", "keys"), [(1, 3000), (400, 450)])
def test_results_do_not_depend_on_the_thread_count(queries, keys):
    shapes = (2, queries, 8), (2, keys, 8), (2, keys, 8), (2, queries, 8)
    assert_same_on_any_thread_count(
        NAME, plain(InputGenerator(float32, NAME), *shapes, is_causal=queries > 1)
    )


@pytest.mark.parametrize(
    ("argument", "value", "kind", "options"),
    [
        ("query", np.ones(8, np.float32), ValueError, {}),
        ("query", np.ones((4, 3, 8), np.int32), TypeError, {}),
        ("key", np.ones((4, 5, 8), np.float16), TypeError, {}),
        ("key", np.ones((4, 5, 7), np.float32), ValueError, {}),
        ("key", np.ones((2, 5, 8), np.float32), ValueError, {}),
        ("key", np.ones((3, 5, 8), np.float32), ValueError, {"enable_gqa": True}),
        ("key", np.ones((0, 5, 8), np.float32), ValueError, {"enable_gqa": True}),
        ("key", np.ones((5, 8), np.float32), ValueError, {"enable_gqa": True}),
        ("value", np.ones((4, 6, 8), np.float32), ValueError, {}),
        ("attn_mask", np.ones((5, 3), bool), ValueError, {}),
        ("attn_mask", np.ones((2, 4, 3, 5), bool), ValueError, {}),
        ("attn_mask", np.ones((3, 5), np.int32), TypeError, {}),
        ("dropout_p", 1.5, ValueError, {}),
        ("out", np.ones((4, 5, 8), np.float32), ValueError, {}),
    ],
)
def test_a_bad_argument_is_refused(argument, value, kind, options):
    arguments = plain(
        InputGenerator(float32, NAME), (4, 3, 8), (4, 5, 8), (4, 5, 8), (4, 3, 8), **options
    )
    assert_refused(NAME, {**arguments, argument: value}, None, kind, f"`{argument}` needs")
