"""The Marlin repacks against the layout's definition, and the checks of the Marlin product."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from infini import conformance, ops
from infini.core.contract import CONTRACTS
from infini.core.errors import InvalidArgument
from tests.support.operators import cpu_slots, each_cpu_slot

K, N = 64, 192
NO_PERM = np.empty(0, np.int32)
each_width = pytest.mark.parametrize("bits", [4, 8])
each_block = pytest.mark.parametrize("is_a_8bit", [False, True])


def matrix(bits):
    return np.random.default_rng(bits).integers(0, 2**bits, (K, N), np.uint32)


def packed(values, bits, fields=None):
    """Along the last axis. Value `i` of a word goes to field `fields[i]`."""
    count = 32 // bits
    words = sum(values[..., i::count] << bits * f for i, f in enumerate(fields or range(count)))
    return np.ascontiguousarray(words).view(np.int32)


def in_marlin_layout(values, bits, is_a_8bit):
    if is_a_8bit:
        height, width, order = 32, 32, "04152637" if bits == 4 else "01234567"
    else:
        height, width, order = 16, 64, "02461357" if bits == 4 else "02134657"
    stream = []
    for top, left in itertools.product(range(0, K, height), range(0, N, width)):
        for a, b, m in itertools.product(range(32), range(4), map(int, order)):
            if is_a_8bit:
                row, column = 4 * (a % 4) + m % 4 + 16 * (m // 4), a // 4 + 8 * b
            else:
                row = 2 * (a % 4) + m % 2 + 8 * (m // 2 % 2)
                column = a // 4 + 8 * (m // 4) + 16 * b
            stream.append(values[top + row, left + column])
    return packed(np.array(stream), bits).reshape(K // 16, -1)


@each_cpu_slot
@each_block
@each_width
def test_gptq(bits, is_a_8bit, slot):
    words = packed(matrix(bits).T, bits).T.copy()
    out = ops.gptq_marlin_repack(words, NO_PERM, K, N, bits, is_a_8bit, implementation_index=slot)
    np.testing.assert_array_equal(out, in_marlin_layout(matrix(bits), bits, is_a_8bit))


@each_cpu_slot
@each_width
def test_gptq_with_reordered_rows(bits, slot):
    words = packed(matrix(bits).T, bits).T.copy()
    perm = np.random.default_rng(0).permutation(K).astype(np.int32)
    out = ops.gptq_marlin_repack(words, perm, K, N, bits, False, implementation_index=slot)
    np.testing.assert_array_equal(out, in_marlin_layout(matrix(bits)[perm], bits, False))


@each_cpu_slot
@each_block
@each_width
def test_awq(bits, is_a_8bit, slot):
    words = packed(matrix(bits), bits, (0, 4, 1, 5, 2, 6, 3, 7) if bits == 4 else (0, 2, 1, 3))
    out = ops.awq_marlin_repack(words, K, N, bits, is_a_8bit, implementation_index=slot)
    np.testing.assert_array_equal(out, in_marlin_layout(matrix(bits), bits, is_a_8bit))


def zeros(*shape, dtype=np.int32):
    return np.zeros(shape, dtype)


@each_cpu_slot
@pytest.mark.parametrize("bad", [-1, 16])
def test_a_row_outside_the_matrix_is_refused_before_any_write(bad, slot):
    perm, out = np.array([*range(15), bad], np.int32), zeros(1, 128) + 91
    with pytest.raises(IndexError, match=f"`perm` needs values .* less than 16, got {bad}"):
        ops.gptq_marlin_repack(zeros(2, 64), perm, 16, 64, 4, False, out, implementation_index=slot)
    assert (out == 91).all()


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("gptq", {"num_bits": 3}, ValueError, "one of 4, 8, got 3"),
        ("gptq", {"size_k": 24}, ValueError, "to be a multiple of 16"),
        ("gptq", {"size_k": -32}, ValueError, "to be a multiple of 16 that is not negative"),
        ("gptq", {"b_q_weight": zeros(32, 8)}, ValueError, r"shape \(4, 64\)"),
        ("gptq", {"perm": zeros(31)}, ValueError, r"shape \(32,\)"),
        ("gptq", {"perm": zeros(32), "is_a_8bit": True}, ValueError, "to be empty"),
        ("gptq", {"out": zeros(4, 64)}, ValueError, r"shape \(2, 128\)"),
        ("awq", {"num_bits": 0}, ValueError, "one of 4, 8, got 0"),
        ("awq", {"size_k": 16, "is_a_8bit": True}, ValueError, "to be a multiple of 32"),
        ("awq", {"size_n": 32, "is_a_8bit": True}, ValueError, "to be a multiple of 64"),
        ("awq", {"b_q_weight": zeros(32, 8, dtype=np.uint8)}, TypeError, "the dtype int32"),
        ("awq", {"b_q_weight": zeros(4, 64)}, ValueError, r"shape \(32, 8\)"),
    ],
)
def test_bad_input_to_a_repack(name, changes, error, message):
    arguments = {"size_k": 32, "size_n": 64, "num_bits": 4, "is_a_8bit": False}
    inputs = {
        "gptq": {"b_q_weight": zeros(4, 64), "perm": NO_PERM},
        "awq": {"b_q_weight": zeros(32, 8)},
    }
    with pytest.raises(error, match=f"`{next(iter(changes))}` needs {message}"):
        getattr(ops, f"{name}_marlin_repack")(**{**arguments, **inputs[name], **changes})


def halves(*shape):
    return zeros(*shape, dtype=np.float16)


def bfloats(*shape):
    return zeros(*shape, dtype=ml_dtypes.bfloat16)


UINT4, UINT8 = 1125899906843648, 1125899906844672
BYTE_WEIGHTS = {"b_q_weight": zeros(4, 8, 256)}
INT8_INPUT = {"a": zeros(3, 128, dtype=np.int8), "a_scales": zeros(3, 1, dtype=np.float32)}
BFLOAT_INPUT = {"b_scales": bfloats(4, 2, 64), "a": bfloats(3, 128)}
FLOAT_ZEROS = {"b_zeros_or_none": halves(4, 2, 64), "b_type_id": UINT4, "is_zp_float": True}
REORDERED = {"g_idx_or_none": zeros(4, 128), "perm_or_none": zeros(4, 128)}
PRODUCT = {
    "a": halves(3, 128),
    "b_q_weight": zeros(4, 8, 128),
    "b_scales": halves(4, 2, 64),
    "workspace": zeros(16),
    "sorted_token_ids": zeros(34),
    "expert_ids": zeros(5),
    "num_tokens_past_padded": zeros(1),
    "topk_weights": zeros(3, 2, dtype=np.float32),
    "moe_block_size": 8,
    "top_k": 2,
    "mul_topk_weights": True,
    "b_type_id": 1125899907892224,
    "size_m": 3,
    "size_n": 64,
    "size_k": 128,
    "is_full_k": True,
    "use_atomic_add": False,
    "use_fp32_reduce": True,
    "is_zp_float": False,
    "thread_k": -1,
    "thread_n": -1,
    "blocks_per_sm": -1,
}


def check_product(changes):
    return conformance.bound(CONTRACTS["moe_wna16_marlin_gemm"], {**PRODUCT, **changes})


def test_the_product_has_no_slot_of_ours():
    assert cpu_slots("moe_wna16_marlin_gemm") == []


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"b_type_id": 1125899906908928},
        {"b_type_id": 562949953487106, "global_scale": halves(4)},
        {"b_type_id": 1125899923621888, **BYTE_WEIGHTS},
        {"b_type_id": 1125899906909952, **BYTE_WEIGHTS},
        {"b_type_id": 2814749767172868, **BYTE_WEIGHTS},
        {"b_type_id": UINT4, "b_zeros_or_none": zeros(4, 2, 8)},
        {"b_type_id": UINT8, "b_zeros_or_none": zeros(4, 2, 16), **BYTE_WEIGHTS},
        FLOAT_ZEROS,
        {**BFLOAT_INPUT, "b_bias_or_none": bfloats(4, 64)},
        {**BFLOAT_INPUT, **INT8_INPUT},
        REORDERED,
        {**REORDERED, "is_full_k": False, "b_scales": halves(4, 3, 64)},
        {"g_idx_or_none": zeros(4, 0), "perm_or_none": zeros(0)},
        {"mul_topk_weights": False, "topk_weights": halves(6)},
    ],
)
def test_the_product_accepts(changes):
    call = check_product(changes)
    (out,) = call.pending
    assert (out.shape, out.dtype) == ((6, 64), call.arguments["b_scales"].dtype)
    assert [tensor.name for tensor in call.written] == ["workspace"]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b_type_id": 4}, ValueError, "one of"),
        ({"a": zeros(3, 128, dtype=np.float32)}, TypeError, "the dtype"),
        ({"a": halves(4, 128)}, ValueError, r"shape \(3, 128\)"),
        ({"a_scales": INT8_INPUT["a_scales"]}, ValueError, "to be None when `a` is float16"),
        ({"a_scales": None, "a": INT8_INPUT["a"]}, ValueError, "to be passed when `a` is int8"),
        ({"a_scales": halves(3, 1), "a": INT8_INPUT["a"]}, TypeError, "the dtype float32"),
        ({"size_n": 96}, ValueError, "to be a multiple of 64"),
        (BYTE_WEIGHTS, ValueError, r"shape \(any, 8, 128\)"),
        ({"b_scales": bfloats(4, 2, 64)}, TypeError, "the dtype float16"),
        ({"b_scales": halves(3, 2, 64)}, ValueError, r"shape \(4, any, 64\)"),
        ({"b_scales": halves(4, 3, 64)}, ValueError, "a number of groups that divides"),
        ({"b_scales": halves(4, 0, 64)}, ValueError, "a number of groups that divides"),
        ({**BFLOAT_INPUT, **FLOAT_ZEROS}, TypeError, "the dtype float16"),
        ({"b_bias_or_none": halves(64)}, ValueError, r"shape \(4, 64\)"),
        ({"b_zeros_or_none": zeros(4, 2, 8)}, ValueError, "to be None for this `b_type_id`"),
        ({"b_zeros_or_none": None, "b_type_id": UINT4}, ValueError, "to be passed"),
        ({"b_zeros_or_none": zeros(4, 2, 16), "b_type_id": UINT4}, ValueError, "shape"),
        ({**FLOAT_ZEROS, "is_zp_float": False}, TypeError, "the dtype int32"),
        ({"perm_or_none": zeros(4, 128)}, ValueError, "to be None like `g_idx_or_none`"),
        ({**REORDERED, "g_idx_or_none": zeros(4, 64)}, ValueError, "a last axis of 128 or 0"),
        ({"perm_or_none": zeros(4, 0), "g_idx_or_none": zeros(4, 128)}, ValueError, "shape"),
        ({"workspace": zeros(0)}, ValueError, "at least one element"),
        ({"expert_ids": zeros(5, dtype=np.int64)}, TypeError, "the dtype int32"),
        ({"num_tokens_past_padded": zeros(2)}, ValueError, "a size of 1, got 2"),
        ({"topk_weights": halves(3, 2)}, TypeError, "the dtype float32"),
        ({"topk_weights": zeros(3, dtype=np.float32)}, ValueError, "a size of 6, got 3"),
        ({"moe_block_size": 24}, ValueError, "one of 8, 16, 32, 48, 64"),
        ({"top_k": 0}, ValueError, "to be at least 1"),
        ({"thread_n": -2}, ValueError, "to be at least -1"),
        ({"out": halves(3, 64)}, ValueError, r"shape \(6, 64\)"),
    ],
)
def test_the_product_refuses(changes, error, message):
    with pytest.raises(
        InvalidArgument, match=f"`{next(iter(changes))}` needs {message}"
    ) as refusal:
        check_product(changes)
    assert refusal.value.kind is error
