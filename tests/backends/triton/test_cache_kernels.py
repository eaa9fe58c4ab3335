"""The Triton kernels that write 8-bit caches give the bytes that the CPU's give."""

import re

import numpy as np
import pytest

from infini import ops
from infini.core.dtypes import bfloat16, float16, float32, float64
from tests.backends import test_kv_cache as writes
from tests.backends.triton.test_bandwidth import empty
from tests.backends.triton.test_row_kernels import BAD_INDICES, limited
from tests.support.by_name import run_guarded
from tests.support.triton_checks import as_on_a_device
from tests.support.triton_targets import compile_call
from tests.support.triton_workers import SLOT, compiling, interpreted

QUANTIZE = "quantize_and_cache"


def int8_write(key, value, slots, make=np.ones):
    heads = key.shape[1]
    return {
        "key": key,
        "value": value,
        "slot_mapping": slots,
        "key_cache": make((2, 16, heads, key.shape[2]), dtype=np.int8),
        "value_cache": make((2, 16, heads, value.shape[2]), dtype=np.int8),
        **{name: make((2, 16, heads), dtype=np.float32) for name in ("k_scale", "v_scale")},
    }


def awkward_heads(dtype, heads, size):
    """Tokens of every magnitude, with ties, with zeros, and with what is not finite."""
    random = np.random.default_rng(size)
    x = random.standard_normal((12, heads, size))
    x[:4] *= 2.0 ** random.integers(-140, 130, (4, heads, 1))
    x[4] = random.integers(-127, 127, (heads, size)) + 0.5
    x[5], x[6] = x[4] * 3, 0
    x[7] *= 2.0**-121
    x[4:6, :, :1] = [[[127]], [[-381]]]
    x[8:11, 0, -1:] = [[np.inf], [-np.inf], [np.nan]]
    with np.errstate(over="ignore"):
        return x.astype(dtype.numpy)


@pytest.mark.parametrize(
    ("dtype", "heads", "sizes", "layout"),
    [
        (bfloat16, 11, (128, 128), "dense"),
        (float16, 3, (46, 7), "reversed"),
        (float32, 5, (1, 600), "padded"),
        (float64, 2, (520, 0), "stepped"),
    ],
    ids=str,
)
@interpreted
def test_int8_codes_and_scales(dtype, heads, sizes, layout):
    key, value = (awkward_heads(dtype, heads, size) for size in sizes)
    arguments = int8_write(key, value, np.array([31, 0, 5, 6, 7, 16, 15, 9, 20, 21, 22, -1]))
    expected = run_guarded(QUANTIZE, arguments, 0, layout)
    with limited(max_row=256), as_on_a_device():
        actual = run_guarded(QUANTIZE, arguments, SLOT, layout)
    for name in ("key_cache", "value_cache", "k_scale", "v_scale"):
        np.testing.assert_array_equal(actual[name], expected[name], name)


@interpreted
def test_int8_skips_a_slot_outside_the_cache():
    key = np.full((7, 1, 4), -254, np.float32)
    arguments = int8_write(key, key, np.array([*BAD_INDICES, 32, 31]), np.zeros)
    with as_on_a_device():
        ops.quantize_and_cache(**arguments, implementation_index=SLOT)
    for cache, scales in (("key_cache", "k_scale"), ("value_cache", "v_scale")):
        assert arguments[cache].ravel().tolist() == [0] * 124 + [-127] * 4
        assert arguments[scales].ravel().tolist() == [0] * 31 + [2]


@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["fp8_e4m3", "fp8_e5m2"])
@interpreted
def test_float8_of_every_16_bit_value(dtype, kind):
    tokens, written = writes.every_value(dtype).reshape(1, 1, -1), []
    scales = np.array([[1], [-0.37]], np.float32)
    with limited(tile=2**17):
        for slot in (0, SLOT):
            written.append(np.zeros((2, 1, *tokens.shape), np.uint8))
            ops.reshape_and_cache_flash(
                *(tokens, tokens, np.array([0]), *scales, kind, *written[-1]),
                implementation_index=slot,
            )
    np.testing.assert_array_equal(*written)


@compiling
def test_int8_is_written_128_bits_at_a_time_and_divided_exactly():
    def compiled(tokens):
        key, slots = empty(tokens, 8, 128), empty(tokens, dtype=np.int64)
        arguments = int8_write(key, key, slots, lambda shape, dtype: empty(*shape, dtype=dtype))
        return compile_call(QUANTIZE, arguments, "sm_90")[0]

    ptx = compiled(16).asm["ptx"]
    assert set(re.findall(r"\bld\.global(\S+)", ptx)) == {".b64", ".v4.b32"}  # `.b64` is the slot.
    assert set(re.findall(r"\bst\.global(\S+)", ptx)) == {".b32", ".v4.b32"}  # `.b32` is a scale.
    assert set(re.findall(r"\b(?:div|mul|add|fma)\S*\.f32", ptx)) == {
        f"{name}.rn.f32" for name in ("div", "mul", "add")
    }
    assert compiled(1).hash == compiled(16).hash == compiled(77).hash
