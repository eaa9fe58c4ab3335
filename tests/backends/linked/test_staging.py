"""What C and Python providers are handed on the CPU, whichever kind of tensor the caller has."""

import types
import weakref

import numpy as np
import pytest
import torch

import infini
from infini import ops
from infini.core import dtypes
from tests.backends.linked.support import TEST_SLOT
from tests.support.layouts import LAYOUTS
from tests.support.operators import check_on_arrays

SLOT = {"implementation_index": TEST_SLOT}
each_kind = pytest.mark.parametrize("tensors", ["numpy", "torch"])
each_caller = pytest.mark.parametrize("given", [np.asarray, torch.from_numpy])


def link(operator, **others):
    return infini.link(operator, platform="cpu", slot=TEST_SLOT, **others)


def spy(**others):
    seen = []

    @link("relu", **others)
    def relu(input, out):
        seen[:] = input, out
        out[...] = input.clip(0)

    return seen


def address(tensor):
    return np.asarray(tensor).ctypes.data


def foreign(array):
    return types.SimpleNamespace(__dlpack__=array.__dlpack__)


@pytest.mark.parametrize("tensors", [None, "numpy", "torch"])
@pytest.mark.parametrize(
    ("input", "out", "usual"),
    [
        (np.asarray, np.asarray, "numpy"),
        (np.ma.asarray, foreign, "numpy"),
        (np.ma.asarray, np.ma.asarray, "numpy"),
        (torch.from_numpy, torch.from_numpy, "torch"),
        (np.asarray, torch.from_numpy, "torch"),
    ],
)
def test_an_adapter_gets_the_callers_kind_unless_it_asks_for_one(tensors, input, out, usual):
    planned = []
    seen = spy(tensors=tensors, declines=lambda input, device: planned.append((input, device)))
    x, y = np.array([[-1, 2]], np.float32), np.full((1, 2), 7, np.float32)
    ops.relu(input(x), out(y), **SLOT)
    kind = {"numpy": np.ndarray, "torch": torch.Tensor}[tensors or usual]
    ((described, device),) = planned
    assert list(map(type, [*seen, described])) == [kind] * 3
    assert (described.shape, described.dtype, str(device)) == ((1, 2), seen[0].dtype, "cpu")
    assert list(map(address, seen)) == [address(x), address(y)]
    assert y.tolist() == [[0, 2]]


@each_caller
@pytest.mark.parametrize("step", [1, 2])
def test_an_input_array_is_read_only(given, step):
    seen = spy(tensors="numpy")
    ops.relu(given(np.ones(4))[::step], **SLOT)
    assert [array.flags.writeable for array in seen] == [False, True]


@pytest.mark.parametrize("step", [1, 2])
def test_an_array_that_an_adapter_keeps_has_its_memory(step):
    seen, x = spy(any_strides=["input"]), np.ones(4)
    ops.relu(x[::step], foreign(np.ones(4 // step)) if step > 1 else None, **SLOT)
    x = weakref.ref(x)
    assert x() is not None
    seen.clear()
    assert x() is None


def test_such_an_array_outlives_its_tensors_use_of_the_memory():
    seen, x = spy(tensors="numpy"), np.ones(4)
    ops.relu(tensor := torch.from_numpy(x), **SLOT)
    x, tensor.data = weakref.ref(x), torch.ones(1).double()
    assert x() is not None
    seen.clear()
    assert x() is None


@each_kind
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_c_function_gets_every_layout_right(plain, tensors, layout):
    symbol = "plainSilu(float const*, float*, long, void*)"
    library = infini.Library("plain", path=plain)

    @link("silu", library=library, symbol=symbol, returns="status", tensors=tensors)
    def silu(function, input, out, stream):
        function(input, out, int(np.prod(input.shape)), stream)

    check_on_arrays("silu", dtypes.float32, TEST_SLOT, layout, misalignment=1)


@each_kind
@each_caller
@pytest.mark.parametrize(
    ("keyword", "kept"), [(None, [0, 0, 0]), ("strided", [1, 0, 0]), ("any_strides", [1, 1, 1])]
)
def test_only_what_the_adapter_cannot_take_is_copied(tensors, given, keyword, kept):
    seen = spy(tensors=tensors, **{keyword: ["input", "out"]} if keyword else {})
    views = (lambda a: a[:, :3], lambda a: a[:, ::2], lambda a: a.T)
    for view, is_kept in zip(views, kept, strict=True):
        x, memory, expected = np.arange(-9.0, 9).reshape(3, 6), *np.full((2, 3, 6), 7.0)
        view(expected)[...] = np.maximum(view(x), 0)
        ops.relu(given(view(x)), given(view(memory)), **SLOT)
        assert (memory == expected).all()
        assert [address(seen[0]) == address(x), address(seen[1]) == address(memory)] == [
            is_kept
        ] * 2


@each_kind
@each_caller
def test_misaligned_tensors_are_copied_even_under_a_known_plan(tensors, given):
    seen = spy(tensors=tensors, any_strides=["input", "out"])
    for shift in (0, 1, 0):
        x, y = (np.zeros(17, np.uint8)[shift:][:16].view(np.float64) for _ in range(2))
        x[...] = -1, 2
        ops.relu(given(x), given(y), **SLOT)
        assert y.tolist() == [0, 2]
        assert [address(tensor) % 8 for tensor in seen] == [0, 0]
        assert (address(seen[0]) == address(x)) == (not shift)


@each_kind
@each_caller
@pytest.mark.parametrize("shift", [0, 1])
def test_an_input_that_the_output_overlaps_is_read_first(tensors, given, shift):
    @link("relu", tensors=tensors)
    def relu(input, out):
        out[...] = 9
        out[...] = input

    memory = np.arange(5.0)
    ops.relu(given(memory[:4]), given(memory[shift:][:4]), **SLOT)
    assert memory[shift:][:4].tolist() == [0, 1, 2, 3]


@each_kind
def test_a_lazy_conjugate_is_in_memory_when_the_adapter_looks(tensors):
    @link("matmul", tensors=tensors)
    def matmul(input, other, out):
        np.matmul(np.asarray(input), np.asarray(other), out=np.asarray(out))

    x, out = torch.tensor([[1 + 2j]]), torch.zeros(1, 1, dtype=torch.complex64)
    for input, target in ((x, out), (x.conj(), out), (x, out.conj())):
        ops.matmul(input, x, target, **SLOT)
        assert target.item() == input.item() * (1 + 2j)


@each_kind
@each_caller
def test_lists_numbers_and_the_contracts_checks(tensors, given):
    seen = []

    @link("cat", tensors=tensors)
    def cat(tensors, dim, out):
        np.concatenate(list(map(np.asarray, tensors)), dim, out=np.asarray(out))

    @link("rms_norm", tensors=tensors)
    def rms_norm(weight, eps, stream, out):
        seen.append((weight, eps, stream))

    @link("embedding", tensors=tensors)
    def embedding(out):
        out[...] = 1

    x, out = given(np.ones((1, 2))), given(np.zeros((1, 2)))
    assert ops.cat([x, given(np.zeros((1, 4)))[:, ::2]], 0, **SLOT).tolist() == [[1, 1], [0, 0]]
    for eps, stream in ((0.5, 4), (2.0, 5), (2.0, None)):
        ops.rms_norm(x, None, eps, out, stream=stream, **SLOT)
    assert seen == [(None, 0.5, 4), (None, 2.0, 5), (None, 2.0, 0)]
    for target in (out, given(np.zeros((1, 4)))[:, ::2]):
        with pytest.raises(IndexError, match="embedding: `input`"):
            ops.embedding(given(np.array([1])), x, target, **SLOT)
        assert not target.any()
    with pytest.raises(ValueError, match="rms_norm: `out` needs shape"):
        ops.rms_norm(x, None, 1.0, out[:, :1], **SLOT)


def test_bfloat16_parameters_arrive_as_arrays_and_autograd_sees_the_write():
    seen, x = spy(tensors="numpy"), torch.nn.Parameter(torch.tensor([-1, 2]).bfloat16())
    out = torch.zeros(2).bfloat16()
    ops.relu(x, out, **SLOT)
    assert (seen[0].dtype.name, out.tolist(), out._version) == ("bfloat16", [0, 2], 1)


def test_a_parameter_whose_name_is_a_keyword():
    @link("random", declines=lambda from_: "it is negative" if from_ < 0 else None)
    def random(from_, out):
        out[...] = from_

    ops.random(torch.zeros(2), 3, 4, x := torch.zeros(2), **SLOT)
    assert x.tolist() == [3, 3]
    with pytest.raises(NotImplementedError, match="it is negative"):
        ops.random(x, -1, 4, x, **SLOT)


def test_a_recording_replays_a_provider():
    spy()
    x, y = np.zeros(2), np.zeros(2)
    with infini.record() as step:
        ops.relu(x, y, **SLOT)
    x[...] = -1, 3
    step.replay()
    assert y.tolist() == [0, 3]


def test_a_tensor_that_shrinks_during_the_call_is_refused():
    x, out = torch.ones(64), torch.ones(64)

    def shrink():
        out.data = torch.ones(1)

    seen = spy(tensors="numpy", declines=shrink)
    with pytest.raises((RuntimeError, ValueError), match=r"relu: .*`out`"):
        ops.relu(x, out, **SLOT)
    assert not seen
