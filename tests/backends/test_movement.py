"""Copying, converting, filling, joining and looking up, against NumPy."""

import math
import mmap

import numpy as np
import pytest
import torch

from infini import ops
from infini.conformance import to_numpy
from infini.core import dtypes
from tests.support.calls import BFLOAT16, assert_near, assert_refused, each_float, normal
from tests.support.layouts import Guarded
from tests.support.operators import compiled_for, each_cpu_slot, target_with_lanes

FLOAT8 = dtypes.float8_e4m3fn.numpy


@each_cpu_slot
@pytest.mark.parametrize("dtype", [np.float16, FLOAT8], ids=["float16", "float8"])
def test_copies_keep_every_bit(dtype, slot):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(64, -1)
    assert ops.copy(x, True, implementation_index=slot).tobytes() == x.tobytes()
    assert ops.cat([x[:5], x[5:]], 0, implementation_index=slot).tobytes() == x.tobytes()


@each_cpu_slot
def test_copy_broadcasts(slot):
    x, out = normal(3, 1), np.zeros((2, 3, 70), np.float32)
    ops.copy(x, False, out, implementation_index=slot)
    assert_near(out, np.broadcast_to(x, out.shape))


@each_cpu_slot
def test_rearrange_moves_elements_between_layouts(slot):
    x, out = normal(4, 5, 19), np.zeros((5, 4, 19), np.float32)
    ops.rearrange_infinilm(x, out.transpose(1, 0, 2), implementation_index=slot)
    assert_near(out, x.transpose(1, 0, 2))


@pytest.mark.parametrize("lanes", [4, 16])
@pytest.mark.parametrize(
    ("source", "target"),
    [(np.uint8,) * 2, (np.float16,) * 2, (np.float32,) * 2, (np.int64,) * 2, (BFLOAT16, np.int32)],
)
def test_transposing_copies_stay_inside_their_tensors(source, target, lanes):
    guarded = Guarded("padded", misalignment=1)
    with compiled_for(target_with_lanes(lanes, checked=True)):
        for shape in ((8, 1, 8), (9, 3, 65), (131, 2, 77)):
            x = np.random.default_rng(0).integers(0, 256, shape).astype(source)
            out = guarded(np.zeros(shape[::-1], target))
            ops.cast(guarded(x).T, out)
            assert_near(out, x.T)
    guarded.check()


@each_cpu_slot
def test_rows_more_than_32_bits_of_bytes_apart(slot):
    step = 2**30
    memory = np.frombuffer(mmap.mmap(-1, 2 * (2 * step + 64), flags=mmap.MAP_PRIVATE), np.float16)
    far = np.lib.stride_tricks.as_strided(memory, (3, 64), (2 * step, 2))
    x, weight = normal(3, 64, dtype=np.float16), normal(64, dtype=np.float16)
    ops.copy(x, False, far, implementation_index=slot)
    assert_near(memory[2 * step :], x[2])
    for call in (
        lambda rows: ops.silu(rows, implementation_index=slot),
        lambda rows: ops.softmax(rows, 0, implementation_index=slot),
        lambda rows: ops.rms_norm(rows, weight, implementation_index=slot),
        lambda rows: ops.embedding(np.array([2, 0]), rows, implementation_index=slot),
    ):
        assert_near(call(far), call(x))


@each_cpu_slot
@pytest.mark.parametrize(
    ("values", "source", "target", "expected"),
    [
        ([-2.9, -0.5, 0.99, 126.5], np.float32, np.int8, [-2, 0, 0, 126]),
        ([0.5, 2.0**63 + 2048], np.float64, np.uint64, [0, 2**63 + 2048]),
        ([-1, 256, 257], np.int32, np.uint8, [255, 0, 1]),
        ([2**64 - 1, 2**24 + 1], np.uint64, np.float32, [2.0**64, 2.0**24]),
        ([2049, 2051, 65519, 65520], np.float32, np.float16, [2048, 2052, 65504, math.inf]),
        ([257, 259, math.nan], np.float32, BFLOAT16, [256, 260, math.nan]),
        ([0.0, -0.0, 0.25, math.nan], np.float32, np.bool_, [False, False, True, True]),
    ],
)
def test_cast_truncates_to_integers_and_rounds_to_even(values, source, target, expected, slot):
    out = np.empty(len(values), target)
    ops.cast(np.array(values, source), out, implementation_index=slot)
    assert_near(out, np.array(expected, target))


@each_cpu_slot
def test_cast_pairs_elements_in_row_major_order(slot):
    x, out = normal(6, 10).T, np.empty((4, 15), np.float64)
    ops.cast(x, out, implementation_index=slot)
    assert_near(out, x.reshape(4, 15))


def test_float8_conversions_fall_to_the_torch_slot():
    x = np.array([0.5, -3.0], np.float32)
    narrow = ops.cast(x, FLOAT8.type)
    assert_near(ops.cast(narrow, np.float32), x)
    assert_near(ops.fill(narrow, 1.5), [1.5, 1.5])


@each_cpu_slot
@each_float
def test_fill_converts_each_new_value(dtype, slot):
    x = normal(3, 67, dtype=dtype.numpy)
    for value in (0.1, -0.0, 1e30, -math.inf, math.nan, 7, True):
        ops.fill(x, value, x, implementation_index=slot)
        expected = to_numpy(torch.tensor(value, dtype=torch.float64).to(getattr(torch, dtype.name)))
        assert_near(x, np.broadcast_to(expected, x.shape))
        assert math.isnan(value) or (np.signbit(x) == np.signbit(expected)).all()


@each_cpu_slot
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (np.int8, [-128, 127, -2.9, 127.5]),
        (np.int64, [1, 2**53 + 1, 2**63 - 1, -(2**63), 1.0, -(2.0**63)]),
        (np.uint64, [1, 2**64 - 1, 1.0, 2.0**63, -0.5]),
        (np.bool_, [0, 256, 0.5, 0.0]),
    ],
)
def test_fill_is_exact_for_integers(dtype, values, slot):
    x = np.ones(70, dtype)
    for value in values:
        expected = bool(value) if dtype is np.bool_ else int(value)
        assert ops.fill(x, value, implementation_index=slot).tolist() == [expected] * 70


def test_a_kept_plan_does_not_let_a_value_overflow():
    x = np.ones(3, np.int64)
    ops.fill(x, 2**63 - 1, x)
    assert_refused(ValueError, f"got {2**63}", ops.fill, x, 2**63, x)


@each_cpu_slot
def test_fill_reads_a_tensor_value_first(slot):
    x = normal(300, 300)
    value = float(x[7, 7])
    ops.fill(x, x[7, 7, ...], x, implementation_index=slot)
    assert (x == value).all()
    assert (ops.fill(x, np.array(3, np.int64), implementation_index=slot) == 3).all()


@each_cpu_slot
@pytest.mark.parametrize("dtype", [np.float32, np.uint16])
def test_zeros_leaves_its_input_alone(dtype, slot):
    x, out = np.full((2, 3, 67), 5, dtype)
    ops.zeros_infinilm(x, out, implementation_index=slot)
    assert out.tobytes() == bytes(out.nbytes)
    assert (x == 5).all()


@each_cpu_slot
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_cat_of_many_members(dim, slot):
    whole = normal(60, 60, 60)
    members = np.split(whole, [0, 1, *range(3, 60), 60], dim)
    assert_near(ops.cat(members, dim, implementation_index=slot), whole)


@each_cpu_slot
def test_cat_may_write_over_its_members(slot):
    x = normal(9, 70)
    expected = np.roll(x, 2, 0)
    ops.cat((x[-2:], x[:-2]), 0, x, implementation_index=slot)
    assert_near(x, expected)


@each_cpu_slot
def test_each_form_of_embedding_reads_the_padding_row_as_it_is(slot):
    weight, ids = normal(9, 37), np.array([[3, 8], [0, 3]], np.int32)
    weight.flags.writeable = False
    for attributes in ((), (3, True, True), (-6, None, 2.0, True, True), (None, None, 2, 0, 0)):
        out = np.full((2, 2, 37), np.nan, np.float32)
        ops.embedding(ids, weight, *attributes, out, implementation_index=slot)
        assert_near(out, weight[ids])


@each_cpu_slot
@pytest.mark.parametrize("order", [2, 1, 0, 0.5, 3.5, -2, math.inf, -math.inf])
def test_max_norm_scales_the_rows_looked_up_once(order, slot):
    weight, ids = normal(12, 37), np.array([1, 5, 1, 7, 2, 1, 9, 11, 7])
    weight[5, :20] = 0
    weight[9, 3] = np.nan
    with np.errstate(divide="ignore"):
        norms = np.linalg.norm(weight.astype(np.float64), order, axis=1)
    limit = 0.9 * float(np.nanmedian(norms[ids]))
    expected = weight.astype(np.float64)
    scaled = [row for row in set(ids) if norms[row] > limit]
    expected[scaled] *= (limit / (norms[scaled] + 1e-7))[:, None]
    assert scaled
    out = ops.embedding(ids, weight, None, limit, order, False, False, implementation_index=slot)
    assert_near(weight, expected, 1e-6)
    assert_near(out, weight[ids])


@each_cpu_slot
@pytest.mark.parametrize("scale", [30, 1e-25, 1e25])
@pytest.mark.parametrize("order", [2, 30, 500, -30, -500, 1e300])
def test_no_power_in_a_norm_overflows_or_vanishes(order, scale, slot):
    weight = normal(2, 37, scale=scale)
    logarithms = order * np.log(abs(weight.astype(np.float64)))
    norms = np.exp(np.logaddexp.reduce(logarithms, 1) / order)
    limit = float(norms.min()) / 2
    expected = weight * (limit / (norms + 1e-7))[:, None]
    ops.embedding(np.arange(2), weight, None, limit, order, False, False, implementation_index=slot)
    assert_near(weight, expected, 2e-5, 1e-44)


@each_cpu_slot
@pytest.mark.parametrize("bad", [-1, 9, 2**40])
def test_an_id_outside_the_table_changes_nothing(bad, slot):
    weight, ids, out = normal(9, 37), np.array([0, 1, 2]), np.zeros((3, 37), np.float32)
    for attributes in ((), (None, 0.5, 2.0, False, False)):
        ops.embedding(ids % 9, weight.copy(), *attributes, out.copy(), implementation_index=slot)
        ids[2] = bad
        message = f"`input` needs values at least 0 and less than 9, got {bad}"
        arguments = (ids, weight, *attributes, out)
        assert_refused(IndexError, message, ops.embedding, *arguments, implementation_index=slot)


X = np.ones((2, 6), np.float32)
OUT = np.zeros((2, 6), np.float32)
BYTES = np.ones((2, 6), np.uint8)
IDS = np.array([0, 1])
LIMITED = (None, 0.5, 2.0, False, False)


@each_cpu_slot
@pytest.mark.parametrize(
    ("name", "arguments", "kind", "message"),
    [
        ("copy", (X, False, OUT[0]), ValueError, "`src` needs a shape that broadcasts to (6,)"),
        ("copy", (X, False, BYTES), TypeError, "`out` needs the dtype float32, got uint8"),
        ("rearrange_infinilm", (X[0], OUT), ValueError, "`out` needs shape (6,), got (2, 6)"),
        ("cast", (X, BYTES[0]), ValueError, "`out` needs 12 elements to match `input`"),
        ("cast", (X, np.int8, BYTES), TypeError, "`out` needs the dtype int8, got uint8"),
        ("cast", (X,), TypeError, "`out` is missing"),
        ("fill", (X, 1.0, OUT[0]), ValueError, "`out` needs shape (2, 6), got (6,)"),
        ("fill", (X, X[0], OUT), ValueError, "`value` needs rank 0, got shape (6,)"),
        ("fill", (BYTES, 256, BYTES), ValueError, "needs to be from 0 to 255 for uint8, got 256"),
        ("fill", (BYTES, -1.0, BYTES), ValueError, "needs to be from 0 to 255 for uint8, got -1.0"),
        ("fill", (BYTES, math.nan, BYTES), ValueError, "for uint8, got nan"),
        ("zeros_infinilm", (X, BYTES), TypeError, "`out` needs the dtype float32"),
        ("cat", ([], 0, OUT), ValueError, "`tensors` needs at least one tensor"),
        ("cat", ([], 0), ValueError, "`tensors` needs a tensor"),
        ("cat", ([X, X], 2, OUT), IndexError, "`dim` needs to be from -2 to 1"),
        ("cat", ([X, X[:, :5]], 0), ValueError, "`tensors[1]` needs shape (any, 6)"),
        ("cat", ([X, X[0]], 0), ValueError, "`tensors[1]` needs shape (any, 6)"),
        ("cat", ([X, BYTES], 0), TypeError, "`tensors[1]` needs the dtype float32"),
        ("cat", ([X, X], 0, OUT), ValueError, "`out` needs shape (4, 6), got (2, 6)"),
        ("cat", ([X[0, 0, ...]], 0), ValueError, "`tensors[0]` needs rank 1 or more"),
        ("embedding", (X, X), TypeError, "`input` needs the dtype int32 or int64"),
        ("embedding", (IDS, X[0]), ValueError, "`weight` needs rank 2"),
        ("embedding", (IDS, X, OUT[:1]), ValueError, "`out` needs shape (2, 6)"),
        ("embedding", (IDS, X, 2, False, False, OUT), IndexError, "`padding_idx` needs to be from"),
        ("embedding", (IDS, BYTES, *LIMITED), TypeError, "`weight` needs the dtype float16 or"),
        ("embedding", (IDS, X, *LIMITED, X), ValueError, "both written and must not overlap"),
        ("embedding", (IDS, np.broadcast_to(X, X.shape), *LIMITED), ValueError, "to be writable"),
    ],
)
def test_bad_input(name, arguments, kind, message, slot):
    assert_refused(kind, message, getattr(ops, name), *arguments, implementation_index=slot)
