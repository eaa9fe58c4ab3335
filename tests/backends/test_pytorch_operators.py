"""Our kernels for ATen's own operators give what ATen gives, and need no torch."""

import textwrap

import numpy as np
import pytest
import torch

import infini
from infini import conformance, ops
from infini.backends.aten import derived
from infini.backends.aten.derived import operators
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from infini.samples.generators import InputGenerator
from tests.support.processes import WITHOUT_TORCH, run_python

DECLARED = sorted(derived.names() & CONTRACTS.keys())
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0]


def drawn(dtype, *shape):
    return InputGenerator(dtypes.BY_NAME[dtype], str(shape)).normal(*shape, scale=3)


def blank(dtype, *shape):
    return InputGenerator(dtypes.BY_NAME[dtype], "").output(*shape)


def assert_like_aten(name, *arguments, rtol=0.0, atol=0.0):
    """The last argument is the output."""
    results = []
    for slot in (0, 8):
        given = [*arguments[:-1], arguments[-1].copy()]
        getattr(ops, name)(*given, implementation_index=slot)
        results.append(given[-1])
    conformance.assert_close(name, *results, rtol, atol)


@pytest.fixture
def threads():
    yield infini.set_num_threads
    infini.set_num_threads(None)


@pytest.mark.parametrize("name", DECLARED)
def test_the_contract_starts_with_the_forms_that_aten_has(name):
    """Their order numbers the overloads in `torch.ops.infini`, which saved programs name."""
    ours, aten = CONTRACTS[name], operators.derive(name)
    assert ours.signatures[: len(aten.signatures)] == aten.signatures
    assert list(ours.deprecated_signatures) == aten.deprecated_signatures
    assert ours.returns_outputs == aten.returns_outputs


def test_log_probabilities_and_a_pooled_embedding_without_torch():
    code = """
        import numpy as np
        from infini import ops
        random = np.random.default_rng(0)

        logits = random.standard_normal((3, 50257), np.float32) * 4
        logprobs, best = np.empty_like(logits), np.empty((3, 5), np.float32)
        tokens, greedy = np.empty((3, 5), np.int64), np.empty(3, np.int64)
        ops.log_softmax(logits, -1, None, logprobs)
        ops.topk(logprobs, 5, -1, True, True, best, tokens)
        ops.argmax(logits, -1, False, greedy)
        wide = logits.astype(np.float64)
        expected = wide - np.log(np.exp(wide).sum(-1, keepdims=True))
        np.testing.assert_allclose(logprobs, expected, rtol=1e-6, atol=1e-6)
        np.testing.assert_array_equal(tokens, np.argsort(-wide)[:, :5])
        np.testing.assert_array_equal(best, np.take_along_axis(logprobs, tokens, -1))
        np.testing.assert_array_equal(greedy, tokens[:, 0])

        hidden = random.standard_normal((2, 150, 96), np.float32)
        mask = (np.arange(150) < np.array([[150], [31]]))[..., None]
        hidden[1, 31:] = np.nan
        kept, pooled = np.empty_like(hidden), np.empty((2, 96), np.float32)
        counts = np.empty((2, 1), np.int64)
        ops.where(mask, hidden, 0, kept)
        ops.sum(kept, [1], False, None, pooled)
        ops.sum(mask, [1], False, None, counts)
        ops.div(pooled, counts, pooled)
        expected = [hidden[0].mean(0, np.float64), hidden[1, :31].mean(0, np.float64)]
        np.testing.assert_allclose(pooled, expected, rtol=1e-5, atol=1e-7)

        try:
            ops.div(pooled, pooled, "floor", pooled)
        except NotImplementedError as error:
            print(error)
    """
    assert "`rounding_mode` is 'floor'" in run_python(WITHOUT_TORCH + textwrap.dedent(code))[0]


@pytest.mark.parametrize(
    ("name", "left", "right", "out"),
    [
        ("sub", "bfloat16", "float16", "float32"),
        ("sub", "bfloat16", "int16", "float32"),
        ("sub", "uint8", "int8", "int64"),
        ("sub", "int64", 2**62 + 1, "int64"),
        ("sub", "int8", 0.5, "float32"),
        ("sub", "bfloat16", 0.1, "bfloat16"),
        ("div", "int32", "int64", "float32"),
        ("div", "bool", 3, "float32"),
        ("div", "float16", 70000, "float16"),
        ("where", "int32", "bfloat16", "bfloat16"),
        ("where", "bool", "bool", "bool"),
        ("where", 2**62 + 1, "int64", "int64"),
        ("where", "float16", -1e9, "float16"),
    ],
)
def test_types_are_promoted_as_in_torch(name, left, right, out):
    pair = [drawn(x, 2, 45)[n] if isinstance(x, str) else x for n, x in enumerate((left, right))]
    arguments = {"sub": [*pair, 1], "div": pair, "where": [drawn("uint8", 45) & 6, *pair]}[name]
    assert_like_aten(name, *arguments, blank(out, 45))


def test_a_tensor_of_rank_0_does_not_widen_the_result():
    assert_like_aten("div", drawn("float32", 45), np.array(0.1), blank("float64", 45))


def test_what_the_kernel_declines_goes_to_aten():
    x, out = np.array([7, -7]), np.zeros(2, np.int64)
    ops.div(x, 2, "floor", out)
    assert out.tolist() == [3, -4]
    with pytest.raises(NotImplementedError, match="`rounding_mode` is 'floor'"):
        ops.div(x, 2, "floor", out, implementation_index=0)
    with pytest.raises(RuntimeError, match="can't be cast"):
        ops.exp(x, out)


@pytest.mark.parametrize(
    ("name", "arguments", "kind", "message"),
    [
        ("exp", [blank("float32", 3)], ValueError, r"`out` needs shape \(2, 3\)"),
        ("sub", [np.ones(2), 1, np.ones((2, 3))], RuntimeError, "`other` needs a shape that"),
        ("div", [np.ones((2, 2, 3))], RuntimeError, r"`other` needs a shape that broadcasts to"),
        ("sum", [[1, -1], False, None, np.ones(2)], RuntimeError, "`dim` needs distinct axes"),
        ("mean", [[2], False, None, np.ones(2)], RuntimeError, "`dim` needs to be from -2 to 1"),
        ("log_softmax", [1, None, np.ones((2, 3))], RuntimeError, "`out` needs the dtype float32"),
        ("argmax", [1, False, blank("int32", 2)], RuntimeError, "`out` needs the dtype int64"),
        ("topk", [4, 1, True, True, np.ones(1), np.ones(1)], RuntimeError, "`k` needs to be from"),
    ],
)
def test_bad_arguments_raise_the_type_that_aten_does(name, arguments, kind, message):
    with pytest.raises(kind, match=f"{name}: {message}"):
        getattr(ops, name)(drawn("float32", 2, 3), *arguments)


@pytest.mark.parametrize(("dtype", "lowest"), [("float32", -104), ("float64", -746)])
def test_exp_underflows_gradually(dtype, lowest):
    x = np.concatenate([np.linspace(lowest, lowest + 50, 200), SPECIAL, [-1e9, 1e3]]).astype(dtype)
    info = np.finfo(dtype)
    assert_like_aten("exp", x, np.ones_like(x), rtol=3 * info.eps, atol=info.smallest_subnormal)


@pytest.mark.parametrize(
    ("name", "dtype", "out"),
    [
        ("sum", "int8", "int64"),
        ("sum", "int64", "int8"),
        ("sum", "bfloat16", "float32"),
        ("mean", "bool", "float32"),
    ],
)
def test_sums_convert_their_terms(name, dtype, out):
    x, tolerance = drawn(dtype, 37, 45), 1e-6 * (out == "float32")
    for dim, size in ((0, 45), (1, 37)):
        arguments = x, [dim], False, dtypes.BY_NAME[out], blank(out, size)
        assert_like_aten(name, *arguments, rtol=tolerance, atol=tolerance)


def test_a_sum_counts_any_true_byte_as_1():
    ops.sum(np.uint8([2, 0, 255]).view(bool), None, False, None, out := np.empty((), np.int64))
    assert out == 2


def test_a_sum_rounds_its_terms_to_16_bits_and_a_mean_does_not():
    x = np.array([257, -256], np.float32)
    for name in ("sum", "mean"):
        assert_like_aten(name, x, None, False, None, blank("bfloat16"))


@pytest.mark.parametrize("dim", [[0], [2], [1, 3], [0, 2, 3], None])
def test_sums_over_any_axes_do_not_depend_on_the_threads(dim, threads):
    x = drawn("float32", 3, 140, 4, 150)[:, ::-1].transpose(1, 0, 2, 3)
    expected = x.sum(dim and tuple(dim), np.float64)
    results = [np.empty(expected.shape, np.float32) for _ in range(2)]
    for count, out in zip((1, 7), results, strict=True):
        threads(count)
        ops.sum(x, dim, False, None, out)
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], expected, rtol=0, atol=1e-6 * abs(expected).max())


@pytest.mark.parametrize("shape", [(1 << 22,), (1 << 20, 2)])
def test_the_error_of_a_mean_does_not_grow_with_its_length(shape):
    out = np.empty(shape[1:], np.float32)
    ops.mean(np.full(shape, 0.1, np.float32), [0], False, None, out)
    np.testing.assert_allclose(out, 0.1, rtol=1e-6)


def hard_rows(width):
    """Rows with ties, zeros of both signs, infinities and NaNs, and rows in order."""
    random = np.random.default_rng(width)
    rows = [random.integers(-3, 4, width), np.arange(width), -np.arange(width)]
    rows += [random.choice(SPECIAL[start:], width) for start in range(4)]
    rows += [np.full(width, value) for value in SPECIAL[:3]]
    rows += [np.where(np.arange(width) == place, -np.nan, rows[0]) for place in (0, width - 1)]
    return np.array(rows, np.float32)


def ranked(rows, largest):
    """NumPy sorts NaN last, and keeps equal values in their order."""
    if largest:
        return rows.shape[1] - 1 - np.argsort(rows[:, ::-1], kind="stable")[:, ::-1]
    return np.argsort(rows, kind="stable")


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("width", [1, 15, 64, 203, 9001])
def test_nan_is_greatest_and_the_first_of_equal_values_wins(width, count, threads):
    threads(count)
    rows = hard_rows(width)
    for x, dim in ((rows, 1), (rows.T.copy(), 0)):
        assert_like_aten("argmax", x, dim, False, blank("int64", len(rows)))
    for largest in (True, False):
        for k in {1, min(7, width), min(width, 203)}:
            values, indices = (blank(dtype, len(rows), k) for dtype in ("float32", "int64"))
            ops.topk(rows, k, 1, largest, True, values, indices)
            np.testing.assert_array_equal(indices, ranked(rows, largest)[:, :k])
            expected = torch.topk(torch.from_numpy(rows), k, 1, largest).values
            np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_integers_are_ranked_exactly(dtype):
    rows = drawn(dtype, 3, 203)
    rows[0] = np.iinfo(dtype).max - rows[0] % 4
    assert_like_aten("argmax", rows, 1, False, blank("int64", 3))
    values, indices = blank(dtype, 3, 9), blank("int64", 3, 9)
    ops.topk(rows, 9, 1, False, True, values, indices)
    np.testing.assert_array_equal(indices, ranked(rows, largest=False)[:, :9])


def test_argmax_counts_a_strided_tensor_row_by_row():
    assert_like_aten("argmax", hard_rows(203)[:3].T, None, True, blank("int64", 1, 1))


@pytest.mark.parametrize(("width", "dim"), [(203, 1), (203, 0), (20001, 1)])
def test_a_line_of_log_softmax_has_the_same_bits_alone(width, dim, threads):
    masked = np.where(np.arange(width) < width - 9, -np.inf, 1).astype(np.float32)
    rows = np.vstack([drawn("float32", 9, width), masked, hard_rows(width)])
    x = np.moveaxis(rows, 1, dim).copy()
    assert_like_aten("log_softmax", x, dim, None, np.ones_like(x), rtol=1e-6, atol=1e-5)
    together = np.empty_like(x)
    threads(1)
    ops.log_softmax(x, dim, None, together)
    threads(3)
    for line in range(len(rows)):
        alone = x.take([line], 1 - dim)
        ops.log_softmax(alone, dim, None, alone)
        np.testing.assert_array_equal(alone, together.take([line], 1 - dim))
