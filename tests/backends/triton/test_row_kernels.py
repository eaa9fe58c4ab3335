"""What is particular to the row-wise Triton kernels, in the interpreter."""

import contextlib
import io
import mmap
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from infini import conformance, ops
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from tests.backends import test_products as products
from tests.support.attention import rotate
from tests.support.calls import assert_near, normal
from tests.support.layouts import Guarded
from tests.support.operators import check_on_arrays, forget_plans
from tests.support.triton_checks import borrowing, run_borrowed
from tests.support.triton_targets import contents_unchecked
from tests.support.triton_workers import SLOT, interpreted

# One is about PyTorch, and the others take the interpreter long.
LEFT_OUT = ["torchs_float8", "many_members", "one_projection", "random_appends", "8200", "infinilm"]
LEFT_OUT += ["those_of_transformers"]  # Importing it again takes seconds.
BAD_INDICES = [-1, -(2**40), 2**31, 2**32 + 1, 2**63 - 1]


class InPlaceOfSlot8:
    """A pytest plugin that keeps the tests of every slot, and aims them at the interpreter."""

    def pytest_collection_modifyitems(self, items):
        parameters = [item.callspec.params if hasattr(item, "callspec") else {} for item in items]
        items[:] = [
            item for item, given in zip(items, parameters, strict=True) if given.get("slot") == 8
        ]
        for item in items:
            item.callspec.params["slot"] = SLOT


@pytest.mark.parametrize(
    "family", ["elementwise", "movement", "norms", "softmax", "rotary", "kv_cache"]
)
@interpreted
def test_what_holds_for_every_slot(family):
    path = Path(__file__).parent.with_name(f"test_{family}.py")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        flags = ["-q", "-p", "no:cacheprovider", "-k", f"not ({' or '.join(LEFT_OUT)})"]
        status = pytest.main([str(path), *flags], [InPlaceOfSlot8()])
    assert status == 0, output.getvalue()


@borrowing(
    products.test_linear_adds_up_bfloat16_in_float32,
    products.test_gemm_lets_in_neither_the_old_y_nor_a_c_with_a_beta_of_0,
    products.test_gemm_reads_an_operand_before_it_overwrites_it,
)
@interpreted
def test_products(test):
    run_borrowed(test)


@contextlib.contextmanager
def limited(**limits):
    from infini.backends.triton import planners

    class Limited(planners.Program):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.limits = self.limits._replace(**limits)

    forget_plans()
    with mock.patch.object(planners, "Program", Limited):
        yield
    forget_plans()


@pytest.mark.parametrize("name", ["fused_add_rms_norm", "layer_norm", "scaled_softmax"])
@interpreted
def test_rows_longer_than_a_program_in_more_programs_than_a_launch(name):
    with limited(max_row=2048, tile=16384, max_programs=2):
        check_on_arrays(name, dtypes.float64, SLOT, "reversed")


@interpreted
def test_layer_norm_loses_nothing_to_a_large_mean():
    x = (30000 + normal(2, 300)).astype(np.float32)
    wide = x.astype(np.float64) - x.mean(1, np.float64, keepdims=True)
    for max_row in (128, 512):
        with limited(max_row=max_row, tile=64):
            actual = ops.layer_norm(x, None, None, 0.0, implementation_index=SLOT)
        assert_near(actual, wide / wide.std(1, keepdims=True), 1e-5, 1e-5)


@interpreted
def test_a_batched_gemm_with_an_alpha_of_0_still_scales_c():
    a, b, c = (normal(2, 33, 33, dtype=dtypes.bfloat16.numpy) for _ in range(3))
    y = ops.gemm(a, b, c, alpha=0.0, beta=0.25, implementation_index=SLOT)
    assert_near(y, c.astype(np.float32) / 4)


@interpreted
def test_more_axes_than_a_kernel_has():
    x = normal(*[3] * 6)[::2, :2, ::2, :2, ::2, :2]
    assert_near(ops.mul(x, x.T, implementation_index=SLOT), x * x.T)
    weights = np.exp(x.astype(np.float64))
    actual = ops.softmax(x, 2, implementation_index=SLOT)
    assert_near(actual, weights / weights.sum(2, keepdims=True), 1e-5)
    x = normal(*[2] * 11).T
    with pytest.raises(NotImplementedError, match="axes that cannot be merged"):
        ops.relu(x, implementation_index=SLOT)


@interpreted
def test_a_transposing_copy():
    x, guarded = normal(2, 70, 3, 130).transpose(2, 3, 0, 1), Guarded("padded")
    for dtype in (np.float32, np.float16):
        out = guarded(np.zeros(x.shape, dtype))
        ops.cast(x, out, implementation_index=SLOT)
        assert_near(out, x.astype(dtype))
    guarded.check()


@interpreted
def test_offsets_beyond_32_bits_along_either_axis():
    step = 2**30 + 16
    memory = np.frombuffer(mmap.mmap(-1, 4 * step + 64, mmap.MAP_PRIVATE | mmap.MAP_ANON), "f2")
    far = np.lib.stride_tricks.as_strided(memory, (3, 3), (2 * step, 2))
    far[...] = normal(3, 3)
    for x in (far, far.T):
        for call in (
            lambda x, **slot: ops.silu(x, **slot),
            lambda x, **slot: ops.rms_norm(x, x[0], **slot),
            lambda x, **slot: ops.softmax(x, 1, **slot),
            lambda x, **slot: ops.embedding(np.array([2, 0], np.int32), x, **slot),
        ):
            expected = call(x.copy(), implementation_index=SLOT)
            assert_near(call(x, implementation_index=SLOT), expected)


@interpreted
def test_an_id_outside_the_table_gives_zeros():
    guarded, ids = Guarded(), np.array([*BAD_INDICES, 4, 1])
    original = normal(4, 5)
    for max_norm in (None, 0.5):
        weight, out = guarded(original), guarded(normal(7, 5))
        with contents_unchecked():
            ops.embedding(
                ids, weight, None, max_norm, 2.0, False, False, out, implementation_index=SLOT
            )
        assert_near(out, np.vstack([np.zeros((6, 5)), weight[1]]))
        assert_near(weight[[0, 2, 3]], original[[0, 2, 3]])
    guarded.check()


@interpreted
def test_a_position_outside_the_table_leaves_its_token():
    guarded, before = Guarded(), normal(7, 2, 6)
    query, table = guarded(before), guarded(normal(4, 6))
    with contents_unchecked():
        positions = np.array([*BAD_INDICES, 4, 3])
        ops.rotary_embedding(positions, query, None, table, 6, True, implementation_index=SLOT)
    assert_near(query[:6], before[:6])
    assert_near(query[6], rotate(before[6], table[3, :3], table[3, 3:], False), 1e-5, 1e-6)
    guarded.check()


@interpreted
def test_any_of_three_positions_outside_the_table_leaves_its_token():
    guarded, before = Guarded(), normal(4, 2, 6)
    query, table = guarded(before), guarded(normal(4, 6))
    positions = np.array([[-1, 3, 3, 3], [3, 2**32 + 1, 3, 3], [3, 3, 4, 3]])
    with contents_unchecked():
        options = {"mrope_section": [1, 1, 1], "implementation_index": SLOT}
        ops.rotary_embedding(positions, query, None, table, 6, True, **options)
    assert_near(query[:3], before[:3])
    assert_near(query[3], rotate(before[3], table[3, :3], table[3, 3:], False), 1e-5, 1e-6)
    guarded.check()


@interpreted
def test_a_place_outside_the_cache_is_skipped():
    guarded, places = Guarded(), np.array([*BAD_INDICES, 8, 7])
    tokens, caches = normal(7, 1, 4), [guarded(np.zeros((2, 1, 4, 4), "f")) for _ in range(2)]
    pairs, rings = normal(7, 1, 2, 4), [guarded(np.zeros((7, 1, 8, 4), "f")) for _ in range(2)]
    with contents_unchecked():
        ops.paged_caching_infinilm(tokens, tokens, places, *caches, implementation_index=SLOT)
        ops.kv_caching_infinilm(pairs, pairs, places, *rings, implementation_index=SLOT)
    for written, token in ((caches, tokens[6, 0]), (rings, pairs[6, 0, 0])):
        for cache in written:
            assert_near(cache[-1, 0, -1], token)
            assert np.count_nonzero(cache) == 4
    guarded.check()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("float8", [dtypes.float8_e4m3fn, dtypes.float8_e5m2], ids=str)
@interpreted
def test_float8_is_the_nearest_finite_value(float8, dtype):
    exact = np.arange(128, dtype=np.uint8).view(float8.numpy).astype(np.float64)
    exact = exact[np.isfinite(exact)]
    codes, ties = np.arange(len(exact)), ((exact[1:] + exact[:-1]) / 2).astype(dtype)
    values, expected = map(
        np.concatenate,
        zip(
            (exact, codes),
            (np.nextafter(ties, dtype(0)), codes[:-1]),
            (np.nextafter(ties, dtype(np.inf)), codes[1:]),
            (ties, codes[1:] // 2 * 2),
            (
                [1e9, np.inf, np.nan],
                [codes[-1], codes[-1], np.array(np.nan, float8.numpy).view("B")],
            ),
            strict=True,
        ),
    )
    key = values.astype(dtype).reshape(1, 1, -1)
    keys, values = np.zeros((1, 1, key.size, 1, 1), np.uint8), np.zeros((1, 1, key.size, 1), "B")
    ops.reshape_and_cache(
        *(key, -4 * key, keys, values, np.array([0]), np.ones(1, "f"), np.full(1, 4, "f")),
        "fp8_e5m2" if float8 is dtypes.float8_e5m2 else "fp8",
        implementation_index=SLOT,
    )
    assert_near(keys.ravel(), expected)
    assert_near(values.ravel()[:-1], expected[:-1] + 0x80)


@pytest.mark.parametrize("name", ["add", "gelu", "sigmoid_infinilm", "rotary_embedding_infinilm"])
@interpreted
def test_float64_keeps_its_precision(name):
    with limited(tile=65536):
        check_on_arrays(name, dtypes.float64, SLOT)


@interpreted
def test_casts_between_every_two_dtypes():
    for dtype in dtypes.REALS:
        for case in conformance.cases(CONTRACTS["cast"], dtype):
            if case.label.startswith("to "):
                ops.cast(**case.arguments, implementation_index=SLOT)
                source, out = case.arguments.values()
                assert_near(out, source.astype(np.float64).astype(out.dtype))
