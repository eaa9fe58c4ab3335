"""`linear`, `gemm` and `matmul`, and through them the matrix core."""

import itertools
import mmap

import numpy as np
import pytest

from infini import jit, ops
from infini.backends.cpu import microkernels
from infini.backends.cpu.gemm import tuning
from infini.core.dtypes import bfloat16, float16, float32, float64, int32
from infini.samples.generators import InputGenerator
from tests.support.by_name import assert_refused, assert_same_on_any_thread_count
from tests.support.matrices import (
    assert_rounds_from,
    assert_stays_between_protected_pages,
    result,
    whole,
    wide,
    with_output,
)
from tests.support.operators import compiled_for, cpu_slots, each_cpu_slot, target_with_lanes

FEW = tuning.largest_gemv_m(jit.current_target())
each_algorithm = pytest.mark.parametrize("rows", [2, 40], ids=["few rows", "many rows"])
each_transposition = pytest.mark.parametrize(
    ("trans_a", "trans_b"), list(itertools.product((False, True), repeat=2))
)


def around(*sizes):
    return sorted({size + offset for size in sizes for offset in (-1, 0, 1)})


def edge_sizes(target, compute_dtype=float32):
    """Each of the height, the width and the depth across its edges, with the others awkward."""
    tile, rows, columns, depth = tuning.blocking(
        target, microkernels.widening(target, compute_dtype)
    )
    few, lanes = tuning.largest_gemv_m(target), tile.lanes
    lines = [*range(1, few + 2), *around(lanes, tile.nr, 2 * tile.mr, columns, rows, 128)]
    depths = [*range(2 * lanes + 2), *around(4 * lanes, 64, depth, 2 * depth)]
    for other in (3, few + 13):
        yield from ((size, other, 37) for size in lines)
        yield from ((other, size, 37) for size in lines)
        yield from ((other, few + 15, size) for size in depths)
    yield rows + 7, rows + 5, depth + 3


def gemm_operands(draw, sizes, trans_a, trans_b, make=whole):
    height, width, depth = sizes
    a, b = make(draw, height, depth), make(draw, depth, width)
    stored = {"a": a.T.copy() if trans_a else a, "b": b.T.copy() if trans_b else b}
    return {**stored, "trans_a": trans_a, "trans_b": trans_b}, wide(a) @ wide(b)


def check_gemm_at_edges(target, dtype, trans_a, trans_b):
    draw = InputGenerator(dtype, "edges")
    for sizes in edge_sizes(target, float64 if dtype is float64 else float32):
        arguments, expected = gemm_operands(draw, sizes, trans_a, trans_b)
        assert_rounds_from(result("gemm", arguments), expected, sizes)


@each_transposition
def test_gemm_around_every_edge(trans_a, trans_b):
    check_gemm_at_edges(jit.current_target(), float32, trans_a, trans_b)


@pytest.mark.parametrize("dtype", [bfloat16, float16, float64], ids=str)
def test_linear_around_every_edge(dtype):
    draw = InputGenerator(dtype, "edges")
    for sizes in edge_sizes(jit.current_target(), float64 if dtype is float64 else float32):
        height, width, depth = sizes
        input, weight = whole(draw, height, depth), whole(draw, width, depth)
        bias = whole(draw, width)
        actual = result("linear", {"input": input, "weight": weight, "bias": bias})
        assert_rounds_from(actual, wide(input) @ wide(weight).T + wide(bias), sizes)


@pytest.mark.parametrize("dtype", [bfloat16, float16, float32, float64], ids=str)
@pytest.mark.parametrize("sizes", [(770, 259, 37), (771, 389, 802)], ids=str)
def test_linear_with_so_many_tokens_that_it_packs_the_weights(dtype, sizes):
    (height, width, depth), draw = sizes, InputGenerator(dtype, "many")
    assert tuning.packs_weights(height, width)
    input, weight = whole(draw, height, depth), whole(draw, width, depth)
    arguments = {"input": input, "weight": weight, "bias": (bias := whole(draw, width))}
    assert_rounds_from(result("linear", arguments), wide(input) @ wide(weight).T + wide(bias))
    assert_stays_between_protected_pages("linear", arguments)
    drawn = {"input": draw.normal(height, depth), "weight": draw.normal(width, depth)}
    assert_same_on_any_thread_count("linear", with_output("linear", drawn))


@pytest.mark.parametrize(("lanes", "registers", "trans_b"), [(4, 32, False), (16, 32, True)])
def test_the_tiles_of_other_processors_with_every_access_checked(lanes, registers, trans_b):
    target = target_with_lanes(lanes, checked=True)._replace(registers=registers)
    draw, few = InputGenerator(float32, "tiles"), tuning.largest_gemv_m(target)
    with compiled_for(target):
        for sizes in edge_sizes(target):
            if sizes[1] > few:  # Narrower ones swap the operands, which is one more compile.
                arguments, expected = gemm_operands(draw, sizes, not trans_b, trans_b)
                assert_rounds_from(result("gemm", arguments), expected, sizes)


@each_transposition
@pytest.mark.parametrize("sizes", [(3, 1500, 700), (130, 410, 1000)], ids=str)
def test_gemm_is_bit_identical_on_any_thread_count(sizes, trans_a, trans_b):
    arguments, _ = gemm_operands(
        InputGenerator(float32, "threads"), sizes, trans_a, trans_b, InputGenerator.normal
    )
    assert_same_on_any_thread_count("gemm", with_output("gemm", arguments))


@each_algorithm
def test_linear_is_bit_identical_on_any_thread_count(rows):
    draw = InputGenerator(bfloat16, "threads")
    tensors = {"input": draw.normal(rows, 1100), "weight": draw.normal(901, 1100)}
    arguments = with_output("linear", {**tensors, "bias": draw.normal(901)})
    assert_same_on_any_thread_count("linear", arguments)


@each_transposition
@each_algorithm
def test_gemm_reads_nothing_beyond_its_tensors(rows, trans_a, trans_b):
    arguments, _ = gemm_operands(
        InputGenerator(float32, "pages"), (rows, 3420, 46), trans_a, trans_b
    )
    assert_stays_between_protected_pages("gemm", arguments)


@each_algorithm
def test_linear_reads_nothing_beyond_its_tensors(rows):
    draw = InputGenerator(bfloat16, "pages")
    tensors = {"input": draw.normal(rows, 3420), "weight": draw.normal(46, 3420)}
    assert_stays_between_protected_pages("linear", {**tensors, "bias": draw.normal(46)})


def test_gemm_has_the_slots_of_the_contract():
    assert cpu_slots("gemm") == [0, 2, 8]


@each_cpu_slot
@pytest.mark.parametrize("c_shape", [(), (21,), (19, 1), (19, 21), (2, 19, 21)], ids=str)
def test_gemm_scales_and_adds_a_broadcast_c(slot, c_shape):
    draw = InputGenerator(float32, "c")
    a, b, c = whole(draw, 2, 19, 30), whole(draw, 2, 30, 21), whole(draw, *c_shape)
    for alpha, beta in [(0.5, -2.0), (3, 1), (None, None), (0.0, 0.25)]:
        actual = result("gemm", {"a": a, "b": b, "c": c, "alpha": alpha, "beta": beta}, slot)
        expected = (1 if alpha is None else alpha) * a @ b + (1 if beta is None else beta) * c
        assert_rounds_from(actual, expected, (alpha, beta))


@each_cpu_slot
@each_algorithm
@pytest.mark.parametrize("depth", [0, 9])
def test_gemm_lets_in_neither_the_old_y_nor_a_c_with_a_beta_of_0(slot, rows, depth):
    draw = InputGenerator(float32, "nan")
    a, b = whole(draw, rows, depth), whole(draw, depth, 21)
    for c, beta in [(None, 1.0), (None, None), (draw.output(rows, 21), 0.0)]:
        y = draw.output(rows, 21)
        ops.gemm(a, b, c, 2.0, beta, None, None, y, implementation_index=slot)
        assert_rounds_from(y, 2 * a @ b, beta)


@each_cpu_slot
@each_algorithm
def test_gemm_accumulates_into_a_y_that_is_c(slot, rows):
    draw = InputGenerator(float32, "in place")
    a, b, y = whole(draw, rows, 1000), whole(draw, 1000, 21), whole(draw, rows, 21)
    expected = a @ b + 3 * y
    ops.gemm(a, b, y, None, 3.0, 0, 0, y, implementation_index=slot)
    assert_rounds_from(y, expected)


@each_cpu_slot
@pytest.mark.parametrize("written", [0, 1], ids=["a", "b"])
def test_gemm_reads_an_operand_before_it_overwrites_it(slot, written):
    operands = [whole(InputGenerator(float32, name), 500, 500) for name in "ab"]
    expected = operands[0] @ operands[1]
    ops.gemm(*operands, operands[written], implementation_index=slot)
    assert_rounds_from(operands[written], expected)


@each_cpu_slot
@pytest.mark.parametrize(("left", "right"), [((3,), ()), ((), (3,)), ((1,), (3,)), ((), ())])
def test_gemm_shares_an_operand_across_the_batch(slot, left, right):
    draw = InputGenerator(float32, "batch")
    a, b, y = whole(draw, *left, 30, 20), whole(draw, *right, 30, 17), draw.output(3, 20, 17)
    ops.gemm(a, b, alpha=2.0, trans_a=1, y=y, implementation_index=slot)
    assert_rounds_from(y, np.broadcast_to(2 * a.swapaxes(-1, -2) @ b, y.shape))


@each_cpu_slot
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((9,), (9,)),
        ((0,), (0,)),
        ((9,), (9, 20)),
        ((2, 20, 9), (9,)),
        ((9,), (2, 9, 20)),
        ((5, 1, 9), (1, 9, 20)),
        ((2, 3, 7, 9), (2, 1, 9, 20)),
        ((2, 1, 14, 9), (3, 9, 20)),
        ((0, 4, 9), (1, 9, 2)),
        ((4, 9), (9, 0)),
    ],
    ids=str,
)
def test_matmul_broadcasts_as_numpy_does(slot, left, right):
    draw = InputGenerator(float32, "matmul")
    input, other = whole(draw, *left), whole(draw, *right)
    assert_rounds_from(result("matmul", {"input": input, "other": other}, slot), input @ other)


def test_integer_products_go_to_the_pytorch_slot():
    draw = InputGenerator(int32, "integers")
    input, other = whole(draw, 3, 5), whole(draw, 5, 4)
    assert_rounds_from(ops.matmul(input, other), input @ other)
    assert_rounds_from(ops.linear(input, other.T), input @ other)
    with pytest.raises(NotImplementedError, match="`input` is int32"):
        ops.matmul(input, other, implementation_index=0)


@each_cpu_slot
@each_algorithm
def test_linear_adds_up_bfloat16_in_float32(slot, rows):
    draw = InputGenerator(bfloat16, "ones")
    input, weight = draw.array(np.ones((rows, 1024))), draw.array(np.ones((20, 1024)))
    out = ops.linear(input, weight, draw.array(np.zeros(20)), implementation_index=slot)
    assert_rounds_from(out, np.full((rows, 20), 1024))


@each_algorithm
def test_linear_adds_up_float64_in_float64(rows):
    input = np.tile([1.0, 2.0**-40], (rows, 4))
    out = ops.linear(input, np.ones((20, 8)), np.zeros(20))
    assert_rounds_from(out, np.full((rows, 20), 4 + 2.0**-38))


@each_cpu_slot
@each_algorithm
@pytest.mark.parametrize("trans_b", [False, True])
def test_nan_and_infinity_reach_only_their_own_row_and_column(slot, rows, trans_b):
    a, b = np.ones((rows, 37), np.float32), np.ones((37, 21), np.float32)
    a[-1, -1], b[-1, -1] = np.inf, np.nan
    expected = np.full((rows, 21), 37.0)
    expected[-1], expected[:, -1] = np.inf, np.nan
    arguments = {"a": a, "b": b.T.copy() if trans_b else b, "trans_b": trans_b}
    assert_rounds_from(result("gemm", arguments, slot), expected)


@each_cpu_slot
@each_algorithm
def test_linear_takes_any_strides(slot, rows):
    draw = InputGenerator(float32, "strides")
    input, weight, bias = whole(draw, 2, rows, 40), whole(draw, 23, 40), whole(draw, 23)
    for layout in ("padded", "stepped"):
        actual = result("linear", {"input": input, "weight": weight, "bias": bias}, slot, layout)
        assert_rounds_from(actual, input @ weight.T + bias, layout)
    repeated = np.broadcast_to(weight[0], weight.shape)
    actual = ops.linear(input, repeated, bias, implementation_index=slot)
    assert_rounds_from(actual, input @ repeated.T + bias)


def test_linear_reaches_rows_beyond_32_bits_of_offset():
    draw, step = InputGenerator(float16, "far"), 2**30 * 2
    memory = mmap.mmap(
        -1, 2 * step + 128, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
    )
    far = np.ndarray((3, 64), np.float16, memory, strides=(step, 2))
    far[...], near = whole(draw, 3, 64), whole(draw, 3, 64)
    bias = whole(draw, 3)
    assert_rounds_from(ops.linear(far, near, bias), wide(far) @ wide(near).T + bias)
    assert_rounds_from(ops.linear(near, far, bias), wide(near) @ wide(far).T + bias)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


VALID = {
    "linear": {"input": ones(2, 4), "weight": ones(3, 4), "bias": ones(3), "out": ones(2, 3)},
    "gemm": {"a": ones(2, 2, 4), "b": ones(2, 4, 3), "c": ones(3), "y": ones(2, 2, 3)},
    "matmul": {"input": ones(2, 2, 4), "other": ones(2, 4, 3), "out": ones(2, 2, 3)},
}


@pytest.mark.parametrize(
    ("name", "argument", "value", "kind", "message"),
    [
        ("linear", "input", ones(), ValueError, "rank 1 or more"),
        ("linear", "weight", ones(3, 5), ValueError, r"\(any, 4\).*\(3, 5\)"),
        ("linear", "weight", ones(3, 4, dtype=np.int8), TypeError, "got int8"),
        ("linear", "bias", ones(4), ValueError, r"\(3,\).*\(4,\)"),
        ("linear", "out", ones(3, 2), ValueError, r"\(2, 3\).*\(3, 2\)"),
        ("gemm", "a", ones(4), ValueError, "rank 2 or more"),
        ("gemm", "a", ones(2, 2, 4, dtype=np.int32), TypeError, "got int32"),
        ("gemm", "b", ones(2, 3, 4), ValueError, "a size of 4 on axis -2"),
        ("gemm", "b", ones(3, 4, 3), ValueError, r"broadcast with \(2,\)"),
        ("gemm", "c", ones(2), ValueError, r"broadcasts to \(2, 2, 3\)"),
        ("gemm", "y", ones(2, 3), ValueError, r"\(2, 2, 3\).*\(2, 3\)"),
        ("gemm", "y", np.broadcast_to(ones(3), (2, 2, 3)), ValueError, "writable"),
        ("matmul", "other", ones(), ValueError, "rank 1 or more"),
        ("matmul", "other", ones(5), ValueError, "a size of 4 on axis -1"),
        ("matmul", "input", ones(2, 2, 4, dtype=bool), TypeError, "got bool"),
        ("matmul", "out", ones(2, 2, 3, dtype=np.int32), TypeError, "got int32"),
    ],
)
def test_bad_arguments_are_refused(name, argument, value, kind, message):
    assert_refused(name, {**VALID[name], argument: value}, None, kind, f"`{argument}`.*{message}")
