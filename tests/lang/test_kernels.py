"""Full kernels: tasks, loops, state, and the checks of their indices."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

import infini
from infini import lang


def row_sums(spelling=None, **options):
    @infini.operator(tasks=lambda x: x.shape[0], **options)
    def sums(row, x, out):
        total = lang.Sum(x.dtype if spelling is None else spelling)
        for span in lang.spans(x.shape[1], unroll=4):
            total.add(lang.exp(x[row, span]))
        out[row] = total.total()

    return sums


SUMS = row_sums(shapes="rows width -> rows")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_a_sum_leaves_out_the_lanes_beyond_a_row(dtype):
    for width in (0, 3, 16, 67, 200):
        out = SUMS(np.zeros((2, width), dtype))
        assert (out.dtype, out.tolist()) == (dtype, [width] * 2)


@pytest.mark.parametrize(
    "spelling", ["float32", np.float32, np.dtype("f2"), torch.bfloat16, float, ml_dtypes.bfloat16]
)
def test_any_usual_spelling_of_a_dtype(spelling):
    sums = row_sums(spelling, shapes="m n -> m")
    assert sums(np.zeros((1, 83), np.float32)).tolist() == [83]


def test_a_float32_sum_in_a_float64_kernel():
    assert row_sums("float32", shapes="m n -> m")(np.zeros((1, 83))).tolist() == [83]


def test_reductions_and_variables_leave_them_out_too():
    @infini.operator(tasks=1, shapes="n -> 3")
    def reductions(task, x, out):
        largest, means, squares = lang.Variable(-99.0), lang.Variable(0.0), lang.Sum()
        for span in lang.spans(x.shape[0]):
            largest.value = lang.maximum(largest.value, lang.max(x[span]))
            means.value = lang.mean(x[span] + 1)
            squares.add((x[span] + 1) * (x[span] + 1))
        squares.add(0.5)
        out[0], out[1], out[-1] = largest.value, means.value, squares.total()

    assert reductions(np.full(19, -3, np.float32)).tolist() == [-3, -2, 76.5]


def test_ints_divide_as_in_python_and_never_trap():
    @infini.operator(tasks=lambda n: n, shapes="n, n -> n, n")
    def divide(n, a, b, out, rest_out):
        out[n], rest_out[n] = a[n] // b[n], a[n] % b[n]

    pairs = np.array(list(itertools.product([-(2**63), -7, -1, 0, 2, 7, 2**63 - 1], repeat=2))).T
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(divide(*pairs), np.divmod(*pairs))
    assert [x.tolist() for x in divide(np.int8([-7]), np.int8([2]))] == [[-4], [1]]


def test_loops_branches_and_numbers():
    @infini.operator(tasks=lambda count: count)
    def walk(task, count: int, step: float, out, kind="odd", is_doubled=False):
        total = lang.Variable(0.0)
        for n in lang.loop(task, -1, -1):
            with lang.when(n % 2 == (kind == "odd")):
                total.value += n / 2 * step
        out[task] = total.value * (2 if is_doubled else 1)

    out = np.zeros(5)
    walk(4, 0.5, out)
    assert out.tolist() == [0, 0.25, 0.25, 1, 0]
    walk(5, 1, out, "even", True)
    assert out.tolist() == [0, 0, 2, 2, 6]


def test_every_task_runs_once_however_many_there_are():
    @infini.operator(tasks=lambda out: out.shape[0])
    def count(task, out):
        out[task] += task

    for size in (1, 4097, 100_003):
        count(out := np.ones(size, np.int32))
        assert (out == np.arange(1, size + 1)).all()


def test_an_input_that_is_also_the_output_is_read_first():
    @infini.operator(tasks=1, shapes="n -> n")
    def reverse(task, x, out):
        for n in lang.loop(x.shape[0]):
            out[n] = x[x.shape[0] - 1 - n]

    reverse(x := np.arange(5.0), x)
    assert x.tolist() == [4, 3, 2, 1, 0]


def test_an_output_with_too_few_rows():
    x, memory = np.zeros((3, 5), np.float32), np.zeros(3, np.float32)
    with pytest.raises(
        IndexError, match=r"sums: `out` needs .* 2 on axis 0.* line 20 of .*kernels"
    ):
        row_sums()(x, memory[:2])
    assert memory[2] == 0
    with pytest.raises(ValueError, match=r"`out` needs shape \(rows = 3\), got \(2,\)"):
        SUMS(x, memory[:2])
    with pytest.raises(ValueError, match=r"`x` needs shape \(rows, width\), got \(5,\)"):
        SUMS(x[0])
    with pytest.raises(TypeError, match="`out` is missing"):
        row_sums()(x)
    row_sums(check_bounds=False)(x, memory[:2])
    assert memory[2] == 5


@pytest.mark.parametrize("shift", [-1, 1, 2**62, -(2**63)])
def test_a_span_may_not_reach_into_the_next_row(shift):
    @infini.operator(tasks=1, shapes="m n -> n")
    def shifted(task, x, shift: int, out):
        for span in lang.spans(x.shape[1]):
            out[span] = x[1, span + shift]

    x = np.arange(3 * 35.0).reshape(3, 35)
    assert shifted(x, 0).tolist() == x[1].tolist()
    with pytest.raises(IndexError, match=r"`x` needs indices from 0 to less than 35 on axis 1"):
        shifted(x, shift)


def test_declared_shapes_still_check_the_indices_in_a_tensor():
    @infini.operator(tasks=lambda n: n, shapes="rows, n -> n")
    def gather(n, table, ids, out):
        out[n] = table[ids[n]]

    table = np.float32([5, 6, 7])
    assert gather(table, np.int32([2, 0])).tolist() == [7, 5]
    for wild in (3, -1, 2**31 - 1):
        with pytest.raises(IndexError, match="`table` needs indices"):
            gather(table, np.int32([0, wild]))


def test_declared_shapes_do_not_cover_a_count_of_tasks_or_an_empty_axis():
    @infini.operator(tasks=lambda count: count, shapes="m n -> m")
    def firsts(task, x, count: int, out):
        out[task] = x[task, 0]

    x, memory = np.ones((3, 2)), np.zeros(3)
    with pytest.raises(IndexError, match="on axis 0"):
        firsts(x[:2], 3, memory[:2])
    assert memory[2] == 0
    with pytest.raises(IndexError, match="on axis 1"):
        firsts(x[:, :0], 3)


@pytest.mark.parametrize("step", [3, -1])
def test_a_loop_is_a_range_even_at_the_ends_of_int64(step):
    @infini.operator(tasks=1)
    def walk(task, bounds, out):
        for n in lang.loop(bounds[0], bounds[1], step):
            out[0], out[1] = out[0] + 1, n

    for least in (-(2**63), -2, 2**63 - 5):
        for start, stop in itertools.product(range(least, least + 5), repeat=2):
            walk(np.int64([start, stop]), out := np.zeros(2, np.int64))
            expected = range(start, stop, step)
            assert out.tolist() == [len(expected), expected[-1] if expected else 0]


def test_python_may_leave_its_own_loop_within_a_block():
    @infini.operator(tasks=1, shapes="n -> n")
    def shifted(task, x, out):
        for span in lang.spans(x.shape[0]):
            with lang.when(task == 0):
                for power in range(3):
                    if power == 1:
                        break
                    out[span] = x[span + 1 - 1] + lang.sum(x[span] ** power)

    assert shifted(np.float32([1, 2, 3])).tolist() == [4, 5, 6]


def rebinding(x, out):
    total = 0.0
    for n in lang.loop(3):
        total = total + x[0, n]
    out[0] = total


def running_total(x, out):
    total = 0.0
    for n in lang.loop(3):
        total = total + x[0, n]
        out[0] = total


def counting(x, out):
    for _ in lang.loop(3):
        place = 0
        for _ in lang.loop(3):
            out[0] = x[0, place]
            place += 2


def returning(x, out):
    with lang.when(x[0, 0] < 0):
        return
    out[0] = 2


def skipping(x, out):
    for n in lang.loop(3):
        with lang.when(x[0, n] < 0):
            continue
        out[0] = 2


def choosing(x, out):
    sign = 1
    with lang.when(x[0, 0] < 0):
        sign = -1
    out[0] = sign


def crossing(x, out):
    for first in lang.spans(3):
        for second in lang.spans(3):
            out[first] = x[0, second]


def late_sum(x, out):
    for span in lang.spans(3):
        total = lang.Sum()
        total.add(x[0, span])
    out[0] = total.total()


def late_variable(x, out):
    with lang.when(x[0, 0] < 0):
        place = lang.Variable(0)
    out[place.value] = 2


def widening(x, out):
    total = lang.Variable(0.0)
    for span in lang.spans(3):
        total.value += x[0, span]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (rebinding, "carry it out in a `Variable`"),
        (running_total, "carry it out in a `Variable`"),
        (counting, "cannot change Python's own values"),
        (returning, "cannot leave a `when` block"),
        (skipping, "cannot leave a `when` block"),
        (choosing, "`sign` is assigned in a `when` block"),
        (crossing, "spans of two loops"),
        (late_sum, "`Sum` is used outside"),
        (late_variable, "`Variable` is used outside"),
        (lambda x, out: setattr(lang.Variable(False), "value", 2), "start it with 0"),
        (widening, "lang.zeros"),
        (lambda x, out: x.__setitem__((0, 0), 1), "`x` is an input"),
        (lambda x, out: x[0], "an index for each of its 2 axes, got 1"),
        (lambda x, out: x[0, :], "use `lang.spans`"),
        (lambda x, out: x[0, x.shape[1] / 2], "needs to be one int"),
        (lambda x, out: x + x.shape[0], "a whole array"),
        (lambda x, out: range(x.shape[0]), "use `lang.loop`"),
        (lambda x, out: list(x), "cannot loop over an array"),
        (lambda x, out: [x[span, 0] for span in lang.spans(1)], "only the last"),
        (lambda x, out: [out.__setitem__(0, x[0, s]) for s in lang.spans(3)], "reduce them"),
        (lambda x, out: [lang.when(x[0, s] > 0) for s in lang.spans(3)], "use `where`"),
        (lambda x, out: list(lang.loop(0, 3, 0)), "other than 0"),
        (lambda x, out: setattr(lang.Variable(0), "value", 0.5), "start it with 0.0"),
        (lambda x, out: lang.Sum(int).add(x[0, 0]), "cannot take a float"),
    ],
)
def test_a_mistake_shows_its_line(body, message):
    made = infini.operator(tasks=1)(lambda task, x, out: body(x, out))
    with pytest.raises(lang.TraceError, match=f"(?s){message}.*test_kernels.py"):
        made(np.ones((1, 3)), np.ones(1))


@pytest.mark.parametrize("count", [-1, 1.5, None, 2**60])
def test_a_bad_count_of_tasks(count):
    made = infini.operator(tasks=lambda: count)(lambda task, out: None)
    with pytest.raises(ValueError, match=f"`tasks` needs to return an int .* got {count}"):
        made(np.ones(1))
