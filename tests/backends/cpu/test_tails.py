"""Every length up to two of the widest spans, misaligned, between guard bytes, at each width."""

import numpy as np
import pytest

from infini import ops
from infini.conformance import assert_close
from infini.core import dtypes
from infini.samples.generators import InputGenerator
from tests.support.layouts import Guarded
from tests.support.matrices import beside_protected_page
from tests.support.operators import compiled_for, target_with_lanes

TOLERANCES = {dtypes.float32: 1e-5, dtypes.bfloat16: 2e-2, dtypes.float16: 4e-3}


def silu(x):
    return x / (1 + np.exp(-x))


def normalised(x):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) / max(x.shape[-1], 1) + 1e-6)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def attention(q, k, v):
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1])
    return np.einsum("bhqk,bkhd->bqhd", softmax(scores), v)


def linear(x, weight, out):
    ops.linear(x, weight, None, out)


def rotate(x, table, out):
    ops.copy(x, False, out)
    ops.rotary_embedding(np.arange(len(x)), out, None, table, x.shape[1], True)


def rotated(x, table):
    (a, b), (cos, sin) = np.split(x, 2, 1), np.split(table, 2, 1)
    return np.hstack([a * cos - b * sin, b * cos + a * sin])


# For a length n: the inputs' shapes, the call, and the definition.
KERNELS = {
    "add": (lambda n: [(2, n), (n,)], ops.add, np.add),
    "silu": (lambda n: [(n,)], ops.silu, silu),
    "silu_and_mul": (
        lambda n: [(2, 2 * n)],
        ops.silu_and_mul,
        lambda x: silu(np.split(x, 2, 1)[0]) * np.split(x, 2, 1)[1],
    ),
    "rms_norm": (lambda n: [(2, n), (n,)], ops.rms_norm, lambda x, w: normalised(x) * w),
    "softmax": (lambda n: [(2, n)], lambda x, out: ops.softmax(x, -1, None, out), softmax),
    "rotary": (lambda n: [(2, 2 * n)] * 2, rotate, rotated),
    "linear-depth": (lambda n: [(2, n), (5, n)], linear, np.inner),
    "linear-blocked": (lambda n: [(n + 20, n), (n, n)], linear, np.inner),
    "decode-keys": (
        lambda n: [(1, 1, 2, 20), *[(1, n, 2, 20)] * 2],
        ops.flash_attn_with_kvcache,
        attention,
    ),
    "prefill-keys": (
        lambda n: [(1, n + 20, 1, 20), *[(1, n, 1, 20)] * 2],
        ops.flash_attn_with_kvcache,
        attention,
    ),
}


def check(name, length, dtype, place):
    shapes, call, definition = KERNELS[name]
    draw = InputGenerator(dtype, name)
    inputs = [draw.normal(*shape, scale=0.5) for shape in shapes(length)]
    expected = definition(*[x.astype(np.float64) for x in inputs])
    out = place(draw.output(*expected.shape))
    call(*map(place, inputs), out)
    assert_close(f"{name} of {length}", out, expected, TOLERANCES[dtype], TOLERANCES[dtype])


def lengths(name, lanes):
    # A head's size is compiled in, so each of the rotation's lengths costs a compile.
    return (1, lanes - 1, lanes + 1, 2 * lanes) if name == "rotary" else range(1, 4 * lanes + 2)


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16], ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_tails_between_guard_bytes(name, dtype, lanes):
    with compiled_for(target_with_lanes(lanes)):
        for length in lengths(name, lanes):
            for misalignment in (0, 1, lanes - 1):
                guarded = Guarded(misalignment=misalignment)
                check(name, length, dtype, guarded)
                guarded.check()


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_nothing_is_read_past_the_end(name, dtype):
    for length in (1, 7, 9, 46):
        check(name, length, dtype, lambda array: beside_protected_page(array, at_end=True))
