"""What the derived operators add to ATen: the caller's storage, scalars, and translated forms."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from infini import ops
from tests.backends.aten import samples
from tests.support.calls import BFLOAT16, assert_refused
from tests.support.layouts import LAYOUTS, Guarded

# A plan's first call and its later ones take different paths.
TWICE = range(2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.int32, np.complex64])
def test_arrays_of_any_layout_are_written_in_place(layout, dtype):
    x = np.arange(12).reshape(3, 4).astype(dtype)
    for _ in TWICE:
        guarded = Guarded(layout, misalignment=1)
        ops.neg(guarded(x), out := guarded(np.zeros_like(x)))
        assert (out == -x).all()
        guarded.check()


def test_an_array_is_not_copied_on_the_way_in():
    huge = np.broadcast_to(np.float32(3), (2**20, 2**20))
    out = np.zeros((1, 1), np.float32)
    ops.gather(huge, np.array([[5]]), 1, False, out)
    assert out == 3


def test_complex128_need_not_be_aligned_to_its_size():
    memory = np.zeros(40)
    start = 1 + memory.ctypes.data // 8 % 2
    x, out = memory[start : start + 32].view(np.complex128).reshape(2, 8)
    x[:] = 1 + 2j
    for _ in TWICE:
        ops.square(x, out)
        assert (out == -3 + 4j).all()


def test_outputs_keep_their_storage_shape_and_strides():
    x, buffer = torch.eye(3) * 2, torch.zeros(4, 5)
    out = buffer[1:, 1:4]
    before = (out.data_ptr(), out.shape, out.stride())
    for operator, arguments, result in [
        (ops.linalg_inv, (x,), x / 4),
        (ops.set, (x, x + 1), x + 1),
        (ops.abs, (-x,), x),
    ]:
        for _ in TWICE:
            operator(*arguments, out)
            assert (out.data_ptr(), out.shape, out.stride()) == before
            assert torch.equal(buffer, F.pad(result, (1, 1, 1, 0)))


def test_an_empty_output_is_not_grown():
    out = torch.empty(0)
    with pytest.raises(ValueError, match=r"^abs: `out` needs shape \(3,\), got \(0,\)"):
        ops.abs(torch.ones(3), out)
    assert out.shape == (0,)


def test_a_shape_that_depends_on_data_is_checked_on_every_call():
    x, out = np.arange(4.0), np.zeros(2)
    for _ in TWICE:
        ops.masked_select(x, x > 1, out)
    assert out.tolist() == [2, 3]
    assert_refused(ValueError, "`out` needs shape (3,)", ops.masked_select, x, x > 0, out)


def test_a_later_call_that_fails_midway_writes_nothing():
    x, out = np.arange(1, 9), np.zeros(8, int)
    for _ in TWICE:
        ops.remainder(x, x + 1, out)
        ops.index_select(x, x - 1, 0, out)
    assert_refused(RuntimeError, "ZeroDivisionError", ops.remainder, x + 9, 8 - x, out)
    assert_refused(RuntimeError, "index out of range", ops.index_select, x, x, 0, out)


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_an_output_may_overlap_an_input(make):
    for _ in TWICE:
        x = make([1.0, 2, 3, 4])
        ops.cumsum(x[:3], 0, None, x[1:])
        assert x.tolist() == [1, 1, 3, 6]
        ops.sub(x, x, 3)
        assert x.tolist() == [-2, -2, -6, -12]


def test_tensors_that_require_gradients_are_plain_data():
    x, out = torch.nn.Parameter(-torch.ones(2)), torch.zeros(2)
    for _ in TWICE:
        version = out._version
        ops.abs(x, out)
        assert out.tolist() == [1, 1]
        assert out._version > version
        assert not out.requires_grad


def test_a_lazily_conjugated_tensor_is_read_as_its_values():
    x, out = torch.tensor([1 + 2j]), torch.zeros(1, dtype=torch.complex64)
    for input in (x, x, x.conj(), x.conj(), x):
        ops.neg(input, out)
        assert out == -input


@pytest.mark.parametrize(
    ("name", "input", "scalars", "expected"),
    [
        ("bitwise_and", np.int64([2**62 + 3]), [2**62 + 1], np.int64([2**62 + 1])),
        ("bitwise_left_shift", np.int8([3]), [2.0], np.int8([12])),
        ("sub", np.int32([10]), [2, 3.0], np.int32([4])),
        ("pow", np.int32([3]), [2.0], np.int32([9])),
        ("pow", np.int32([2]), [-1], np.float32([0.5])),
        ("clamp", np.int16([-5, 5]), [0.0, None], np.int16([0, 5])),
        ("eq", np.int64([2**53, 2**53 + 1]), [2**53 + 1], np.array([False, True])),
        ("lt", np.int8([100]), [300], np.array([True])),
        ("ge", np.int8([2]), [2.5], np.uint8([0])),
        ("isin", np.int8([44]), [300, False, False], np.array([False])),
        ("true_divide", np.int32([3]), [2], np.float32([1.5])),
    ],
)
def test_scalars_suit_integer_tensors(name, input, scalars, expected):
    for _ in TWICE:
        out = np.ones_like(expected)
        getattr(ops, name)(input, *scalars, out)
        assert out.tolist() == expected.tolist()


def test_a_scalar_may_change_between_calls():
    out = np.zeros(1)
    for exponent in (2.0, 3.0, 4.0, 0.5):
        ops.pow(np.full(1, 4.0), exponent, out)
        assert out == 4**exponent


@pytest.mark.parametrize(
    ("size_average", "reduce", "reduction", "expected"),
    [
        (None, None, "none", [1, 9]),
        (None, None, "mean", 5),
        (None, None, "sum", 10),
        (True, False, "sum", [1, 9]),
        (False, None, "ignored", 10),
        (None, True, "none", 5),
    ],
)
def test_a_loss_takes_its_reduction_either_way(size_average, reduce, reduction, expected):
    out = np.zeros(np.shape(expected))
    ops.mse_loss(np.array([1.0, 3]), np.zeros(2), None, size_average, reduce, reduction, out)
    assert out.tolist() == expected


LOSSES = [n for n in samples.RUNNABLE if re.search(r"(loss|loss2d|entropy)(_forward)?$", n)]


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("reduction", [1, 2], ids=["mean", "sum"])
def test_a_reduced_loss_goes_into_the_first_element_of_a_larger_output(name, reduction):
    for _, arguments, _ in samples.overloads(name):
        key, loss = "out" if "out" in arguments else "output", getattr(ops, name)
        arguments = {**samples.copied(arguments), key: torch.zeros(())}
        if isinstance(arguments["reduction"], str):
            arguments |= dict.fromkeys(arguments.keys() & {"size_average", "reduce"})
            arguments["reduction"] = ("none", "mean", "sum")[reduction]
        else:
            arguments["reduction"] = reduction
        loss(**arguments)
        for shape in (arguments["input"].shape, arguments["target"].shape):
            expected = [arguments[key].item()] + [7] * (shape.numel() - 1)
            for out in (torch.empty(shape), np.flip(np.empty(shape, np.float32))):
                for _ in TWICE:
                    out[...] = 7
                    loss(**{**arguments, key: out})
                    assert out.flatten().tolist() == expected


def test_a_reduced_loss_needs_an_element_to_go_into():
    x, y, out = np.array([[1.0], [3]]), np.zeros(3), np.zeros((2, 3))
    ops.huber_loss(x, y, None, "sum", 1.0, out)
    assert out.tolist() == [[3 * (0.5 + 2.5), 0, 0], [0, 0, 0]]
    empty = np.zeros(0)
    assert_refused(ValueError, "`out` needs shape ()", ops.huber_loss, empty, empty, 2, 1.0, empty)


def test_a_loss_refuses_what_it_would_ignore():
    x, out = np.ones(2), np.zeros(())
    assert_refused(ValueError, "`weight` needs to be None", ops.huber_loss, x, x, x, "sum", 1, out)
    assert_refused(ValueError, "`reduction` needs one of", ops.huber_loss, x, x, None, "", 1, out)
    assert_refused(ValueError, "`reduction` needs one of 0, 1, 2", ops.mse_loss, x, x, 3, out)


def test_argsort_tells_its_forms_apart_by_type():
    x, out = np.array([[1.0, 2], [4, 3]]), np.zeros((2, 2), int)
    for attributes in ((1, True, False), (False, 1, True)):
        ops.argsort(x, *attributes, out)
        assert out.tolist() == [[1, 0], [0, 1]]


def test_unpooling_has_a_default_stride_and_size():
    x, indices = F.max_pool2d(torch.arange(25.0).view(1, 1, 5, 5), 2, return_indices=True)
    for size in ([5, 5], [1, 1, 5, 5]):
        ops.max_unpool2d(x, indices, [2, 2], None, [0, 0], size, out := torch.ones(1, 1, 5, 5))
        assert torch.equal(out, F.max_unpool2d(x, indices, 2, output_size=size))
    ops.max_unpool2d(x, indices // 2, [2, 2], None, [0, 0], None, out := torch.ones(1, 1, 4, 4))
    assert torch.equal(out, F.max_unpool2d(x, indices // 2, 2))
    with pytest.raises(ValueError, match="`output_size` needs to be less than one stride away"):
        ops.max_unpool2d(x, indices, [2, 2], None, [0, 0], [6, 6], torch.ones(1, 1, 6, 6))


def test_outside_training_batch_norm_only_reads_the_running_statistics():
    statistic, out, spare = np.broadcast_to(4.0, 3), np.zeros((2, 3)), np.zeros((2, 3))
    x = np.full((2, 3), 10.0)
    ops.native_batch_norm(x, None, None, statistic, statistic, False, 0.1, 0, out, *spare)
    assert (out == 3).all()


def test_aten_errors_keep_their_message_and_kind():
    x, out = np.zeros((2, 2)), np.ones((2, 2))
    assert_refused(torch.linalg.LinAlgError, "singular", ops.linalg_inv, x, out)
    assert_refused(RuntimeError, "Dimension out of range", ops.cumsum, x, 2, None, out)
