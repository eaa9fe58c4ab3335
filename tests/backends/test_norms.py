"""The norms, against their definitions in NumPy."""

import numpy as np
import pytest

from infini import ops
from tests.support.calls import BFLOAT16, assert_near, assert_refused, normal, on_threads
from tests.support.operators import each_cpu_slot


def rms(x, eps):
    x = x.astype(np.float64)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def standardised(x, eps):
    x = x.astype(np.float64)
    return rms(x - x.mean(-1, keepdims=True), eps)


def small_rows():
    """An input, a residual and a weight, so small that `eps` shows."""
    return *normal(2, 2, 3, 77, dtype=np.float64, scale=1e-3), normal(77, dtype=np.float64)


@each_cpu_slot
def test_rms_norm_follows_its_definition(slot):
    x, _, weight = small_rows()
    assert_near(ops.rms_norm(x, weight, implementation_index=slot), rms(x, 1e-6) * weight, 1e-14)
    expected = rms(x, 1e-5) * weight
    ops.rms_norm(x, weight, 1e-5, x, implementation_index=slot)
    assert_near(x, expected, 1e-14)


@each_cpu_slot
@pytest.mark.parametrize("has_weight", [True, False])
def test_fused_add_rms_norm_writes_both_tensors(has_weight, slot):
    x, residual, weight = small_rows()
    total = x + residual
    ops.fused_add_rms_norm(
        x, residual, weight if has_weight else None, 1e-5, implementation_index=slot
    )
    assert_near(residual, total)
    assert_near(x, rms(total, 1e-5) * (weight if has_weight else 1), 1e-14)


@each_cpu_slot
@pytest.mark.parametrize(("given", "eps"), [((), 1e-6), ((None,), 1e-6), ((1e-5,), 1e-5)])
@pytest.mark.parametrize("places", [(2, 3), (0, 1), (1, 0)], ids=["apart", "in place", "crossed"])
def test_add_rms_norm_follows_its_definition(places, given, eps, slot):
    x, residual, weight = small_rows()
    total = x + residual
    out, residual_out = ((x, residual, x.copy(), x.copy())[place] for place in places)
    ops.add_rms_norm(x, residual, weight, *given, out, residual_out, implementation_index=slot)
    assert_near(residual_out, total)
    assert_near(out, rms(total, eps) * weight, 1e-14)


def test_the_short_forms_of_an_instance_use_its_eps():
    x, residual, weight = small_rows()
    out, total = np.empty((2, *x.shape))
    ops.RmsNorm(x, weight, 1e-4, out)(x, weight, out)
    assert_near(out, rms(x, 1e-4) * weight, 1e-14)
    ops.AddRmsNorm(x, residual, weight, 1e-4, out, total)(x, residual, weight, out, total)
    assert_near(out, rms(x + residual, 1e-4) * weight, 1e-14)


@each_cpu_slot
def test_float16_squares_do_not_overflow_and_zeros_stay_zeros(slot):
    x = np.array([[300] * 4096, [0] * 4096], np.float16)
    out = ops.rms_norm(x, np.ones(4096, np.float16), implementation_index=slot)
    assert_near(out, np.sign(x))


@each_cpu_slot
def test_eps_may_change_between_calls(slot):
    x, out = np.ones((2, 1, 64), np.float32)
    for eps, expected in ((0.0, 1), (3.0, 0.5)):
        ops.rms_norm(x, x[0], eps, out, implementation_index=slot)
        assert (out == expected).all()


@each_cpu_slot
def test_bfloat16_rows_take_a_float32_weight(slot):
    x, weight = np.ones((2, 64), BFLOAT16), np.full(64, 2, np.float32)
    out = ops.rms_norm(x, weight, implementation_index=slot)
    ops.fused_add_rms_norm(x, np.zeros_like(x), weight, 1e-6, implementation_index=slot)
    assert out.dtype == BFLOAT16
    assert (out == 2).all()
    assert (x == 2).all()


@each_cpu_slot
def test_the_sum_is_rounded_before_it_is_normalised(slot):
    x, residual = np.array([[[1, 1]], [[2**-8, -(2**-9)]]], BFLOAT16)
    weight = np.ones(2, BFLOAT16)
    results = ops.add_rms_norm(x, residual, weight, implementation_index=slot)
    ops.fused_add_rms_norm(x, residual, weight, 1e-6, implementation_index=slot)
    for result in (*results, x, residual):
        assert_near(result, [[1, 1]])


@each_cpu_slot
def test_a_float32_residual_keeps_what_16_bits_would_lose(slot):
    x, residual = normal(3, 150, dtype=BFLOAT16), normal(3, 150, seed=1)
    total = x.astype(np.float32) + residual
    ops.fused_add_rms_norm(x, residual, None, 1e-5, implementation_index=slot)
    assert_near(residual, total)
    assert_near(x, rms(total, 1e-5), 2**-8)


def test_rms_norm_rounds_once():
    x, weight = normal(9, 577, dtype=BFLOAT16), normal(577, dtype=BFLOAT16)
    expected = rms(x, 1e-6) * weight.astype(np.float64)
    assert_near(ops.rms_norm(x, weight), expected, 2.0**-8)


@each_cpu_slot
def test_a_padded_view_and_a_stepped_weight_give_what_dense_ones_do(slot):
    padded, stepped = normal(5, 80)[:, 3:70], normal(134)[::2]
    dense = ops.rms_norm(padded.copy(), stepped.copy(), implementation_index=slot)
    assert_near(ops.rms_norm(padded, stepped.copy(), implementation_index=slot), dense)
    assert_near(ops.rms_norm(padded, stepped, implementation_index=slot), dense)


@each_cpu_slot
def test_a_weight_that_the_output_overlaps_is_read_first(slot):
    x = normal(5, 67)
    expected = rms(x, 1e-6) * x[0]
    ops.rms_norm(x, x[0], x, implementation_index=slot)
    assert_near(x, expected, 1e-6)


@each_cpu_slot
@pytest.mark.parametrize("has_weight", [True, False])
@pytest.mark.parametrize("has_bias", [True, False])
def test_layer_norm_follows_its_definition(has_weight, has_bias, slot):
    x, _, weight = small_rows()
    bias = normal(77, dtype=np.float32, seed=1)
    expected = standardised(x, 1e-5) * (weight if has_weight else 1) + bias * has_bias
    per_column = weight if has_weight else None, bias if has_bias else None
    ops.layer_norm(x, *per_column, 1e-5, x, implementation_index=slot)
    assert_near(x, expected, 1e-13, 1e-14)


@pytest.mark.parametrize("width", [5, 3420])
def test_layer_norm_loses_nothing_to_a_large_mean(width):
    means = np.array([0, 1, 2, 3, 30, -1e3, 1e5, 4e6, -3e7])[:, None]
    x = (means + normal(9, width, dtype=np.float64)).astype(np.float32)
    huge = (1e19 + 1e13 * normal(1, width, dtype=np.float64)).astype(np.float32)
    x = np.concatenate([x, huge])
    assert_near(ops.layer_norm(x, None, None, 1e-5), standardised(x, 1e-5), 3e-6, 1e-6)


def test_layer_norm_of_constant_rows_is_the_bias():
    x = np.array([0, 0.1, 1234.567, -3e30], np.float32)[:, None].repeat(3420, 1)
    weight, bias = normal(2, 3420)
    assert_near(ops.layer_norm(x, weight, bias, 1e-5), np.broadcast_to(bias, x.shape))


@each_cpu_slot
def test_nan_and_infinity_stay_in_their_rows(slot):
    x = normal(3, 67)
    x[0, 66], x[2, 0] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        centred, scaled = standardised(x, 1e-6), rms(x, 1e-6)
    assert_near(ops.layer_norm(x, None, None, 1e-6, implementation_index=slot), centred, 1e-5, 1e-6)
    assert_near(ops.rms_norm(x, np.ones_like(x[0]), implementation_index=slot), scaled, 1e-6)


def test_an_output_too_large_for_the_caches():
    x, weight = np.tile(normal(7, 3421), (351, 1)), normal(3421)
    for norm in (
        lambda rows: ops.rms_norm(rows, weight),
        lambda rows: ops.layer_norm(rows, weight, weight, 1e-5),
        ops.silu,
    ):
        assert (norm(x).reshape(-1, 7, 3421) == norm(x[:7])).all()


def test_no_result_depends_on_the_thread_count():
    x, weight = normal(77, 3420), normal(3420)
    results = set()
    for count in (1, 3):
        with on_threads(count):
            outputs = ops.rms_norm(x, weight), ops.layer_norm(x, weight, weight, 1e-5)
            results.add(np.stack(outputs).tobytes())
    assert len(results) == 1


X, RESIDUAL, OUT, OTHER = np.ones((4, 2, 6), np.float32)
WEIGHT = np.ones(6, np.float32)
HALVES = X.astype(np.float16)


@each_cpu_slot
@pytest.mark.parametrize(
    ("name", "arguments", "kind", "message"),
    [
        (
            "rms_norm",
            (X, WEIGHT[:5], OUT),
            ValueError,
            "needs shape (6,) to match `input`, got (5,)",
        ),
        ("rms_norm", (X, None, OUT), TypeError, "`weight` needs a tensor"),
        ("rms_norm", (X, WEIGHT.astype(np.int32)), TypeError, "`weight` needs the dtype float16"),
        ("rms_norm", (X, WEIGHT, HALVES), TypeError, "`out` needs the dtype float32"),
        ("rms_norm", (X[0, 0, ...], WEIGHT), ValueError, "`input` needs rank 1 or more"),
        ("fused_add_rms_norm", (X, X, None, 0.1), ValueError, "both written and must not overlap"),
        ("fused_add_rms_norm", (X, OUT[0], None, 0.1), ValueError, "`residual` needs shape (2, 6)"),
        ("fused_add_rms_norm", (X, HALVES, None, 0.1), TypeError, "`residual` needs the dtype"),
        ("add_rms_norm", (X, RESIDUAL, WEIGHT, OUT, OUT), ValueError, "must not overlap"),
        ("add_rms_norm", (X, X, WEIGHT, OUT, OTHER[0]), ValueError, "`residual_out` needs shape"),
        ("layer_norm", (X, None, X, 0.1, OUT), ValueError, "`bias` needs shape (6,)"),
        ("layer_norm", (X, WEIGHT, WEIGHT, OUT), TypeError, "`eps` needs a float"),
    ],
)
def test_bad_input(name, arguments, kind, message, slot):
    assert_refused(kind, message, getattr(ops, name), *arguments, implementation_index=slot)
