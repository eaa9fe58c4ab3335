"""What counts as a tensor or a number, and how a bad one is refused."""

import ast
import re
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

from infini import ops
from tests.support.operators import each_cpu_slot
from tests.support.processes import run_python


class Duck:
    def __init__(self, tensor, device="cpu", **changes):
        self._tensor = tensor
        self.data_ptr, self.stride, self.shape = tensor.data_ptr, tensor.stride, tensor.shape
        self.dtype = str(tensor.dtype).replace("torch", "elsewhere")
        self.device = types.SimpleNamespace(type=device, index=None)
        vars(self).update(changes)


class Exported:
    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__


class Subclass(torch.Tensor):
    pass


WRAPPERS = {
    "torch": lambda tensor: tensor,
    "parameter": torch.nn.Parameter,
    "subclass": lambda tensor: tensor.as_subclass(Subclass),
    "numpy": torch.Tensor.numpy,
    "duck": Duck,
    "dlpack": Exported,
}


@pytest.mark.smoke
@each_cpu_slot
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_each_kind_of_tensor_is_read_and_written_in_place(wrap, slot):
    x, whole = torch.arange(12.0).reshape(3, 4).T, torch.zeros(5, 5)
    ops.add(wrap(x), np.ones(3, np.float32), wrap(whole[1:, 2:]), implementation_index=slot)
    assert torch.equal(whole[1:, 2:], x + 1)
    assert whole.sum() == (x + 1).sum()


def test_a_returned_output_is_of_the_first_tensors_library():
    assert type(ops.silu(torch.ones(2))) is torch.Tensor
    returned = ops.silu(np.ones(2, ml_dtypes.bfloat16))
    assert (type(returned), returned.dtype) == (np.ndarray, ml_dtypes.bfloat16)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)], ids=repr
)
def test_each_way_to_name_a_dtype(dtype):
    assert ops.cast(torch.ones(2), dtype).dtype is torch.bfloat16


@pytest.mark.parametrize("alpha", [2, 2.0, np.float32(2), np.int8(2), ml_dtypes.bfloat16(2)])
def test_each_kind_of_number(alpha):
    assert ops.add(np.ones(1), np.ones(1), alpha) == 3


def read_only(array):
    array.flags.writeable = False
    return array


BAD_INPUTS = {
    "list": (lambda: [1.0] * 4, TypeError, "needs a tensor, got"),
    "none": (lambda: None, TypeError, "needs a tensor, got None"),
    "integers": (lambda: np.ones(4, np.int32), TypeError, "got int32"),
    "strings": (lambda: np.array(list("abcd")), TypeError, "is not supported"),
    "byte-swapped": (lambda: np.ones(4, ">f4"), ValueError, "byte-swapped"),
    "odd strides": (lambda: np.ones(4, "f4,u1")["f0"], ValueError, "not multiples of its item"),
    "sparse": (lambda: torch.ones(4).to_sparse(), TypeError, "not strided"),
    "meta": (lambda: torch.ones(4, device="meta"), ValueError, "'meta'; accepted here are cpu"),
    "negated": (lambda: torch._neg_view(torch.ones(4)), ValueError, "lazily negated"),
    "no data": (lambda: Duck(torch.ones(4), data_ptr=lambda: 0), ValueError, "it has no data"),
    "bad shape": (lambda: Duck(torch.ones(4), shape=(-4,)), ValueError, "impossible"),
    "bad span": (lambda: Duck(torch.ones(4), stride=lambda: (2**61,)), ValueError, "impossible"),
    "bad address": (lambda: Duck(torch.ones(4), data_ptr=lambda: -4), ValueError, "impossible"),
    "named bfloat16": (
        lambda: np.zeros(4, (type("bfloat16", (np.void,), {}), 2)),
        TypeError,
        "not",
    ),
    "rank": (lambda: torch.ones([1] * 65), ValueError, "its rank is 65, and the limit is 64"),
    "other device": (lambda: Duck(torch.ones(4), "abacus"), ValueError, "'abacus'; accepted"),
}


@each_cpu_slot
@pytest.mark.parametrize(("make", "error", "message"), BAD_INPUTS.values(), ids=BAD_INPUTS)
def test_a_bad_input_is_named(make, error, message, slot):
    out = torch.zeros(4)
    ops.silu(torch.zeros(4), out, implementation_index=slot)  # A kept plan must not admit it.
    with pytest.raises(error, match=f"^silu: `input` .*{message}"):
        ops.silu(make(), out, implementation_index=slot)
    assert not out.any()


@each_cpu_slot
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: np.zeros(5, "f"), ValueError, r"shape \(4,\).*got \(5,\)"),
        (lambda: np.zeros(4, "d"), TypeError, "float32.*got float64"),
        (lambda: read_only(np.zeros(4, "f")), ValueError, "read-only"),
        (lambda: Exported(read_only(np.zeros(4, "f"))), ValueError, "read-only"),
        (lambda: torch.zeros(1).expand(4), ValueError, r"overlap itself.*strides \(0,\)"),
    ],
)
def test_a_bad_output_is_named(make, error, message, slot):
    ops.silu(np.ones(4, "f"), np.zeros(4, "f"), implementation_index=slot)
    out = make()
    with pytest.raises(error, match=f"^silu: `out` .*{message}"):
        ops.silu(np.ones(4, "f"), out, implementation_index=slot)
    assert not np.from_dlpack(out).any()


@each_cpu_slot
@pytest.mark.parametrize("shape", [(1,), (1, 4), (4, 1), (0, 4), (4, 0)], ids=str)
def test_a_stride_that_is_never_taken_may_be_odd(shape, slot):
    memory = np.zeros((2, 32), np.uint8)
    strides = [4 if size > 1 and all(shape) else 5 for size in shape]
    x, out = (np.ndarray(shape, "f4", row, 1, strides) for row in memory)
    x[...] = np.arange(1, x.size + 1).reshape(shape)
    ops.add(x, x, out, implementation_index=slot)
    np.testing.assert_array_equal(out, 2 * x)
    assert not memory[1, 1 + out.nbytes :].any()


def test_a_field_of_one_packed_record_is_a_tensor():
    record = np.ones(1, [("tag", "u1"), ("row", "f4", 4)])
    ops.softmax(record["row"], -1, None, record["row"])
    ops.neg(record["row"], record["row"])
    assert (record["tag"].tolist(), record["row"].tolist()) == ([1], [[-0.25] * 4])


def test_tensors_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="`other` needs to be on cpu like `input`, got mlu:0"):
        ops.add(torch.ones(4), Duck(torch.ones(4), "mlu"), torch.ones(4))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"epsilon": 1.0}, TypeError, r"no parameter `epsilon`; did you mean 'eps'\? It accepts"),
        ({"eps": "small"}, TypeError, "`eps` needs a float, got 'small'"),
        ({"eps": "\ud800"}, TypeError, "`eps` needs a float"),
        ({"input": np.ones(4)}, TypeError, "got `input` twice"),
        ({"stream": 1.5}, TypeError, "`stream` needs an int, got 1.5"),
        ({"implementation_index": 5}, ValueError, r"one of \[0, 8\] for RmsNorm on cpu, got 5"),
    ],
)
def test_a_bad_keyword_is_named(keywords, error, message):
    with pytest.raises(error, match=f"^rms_norm: .*{message}"):
        ops.rms_norm(np.ones(4), np.ones(4), **keywords)


def test_checks_survive_python_optimisation():
    code = "import numpy, infini; infini.ops.silu(numpy.ones(4), numpy.ones(3))"
    assert "ValueError: silu: `out` needs shape" in run_python(code, "-O", status=1)[1]


def test_no_check_is_an_assertion():
    """`python -O` drops those. One may only tell the type checker that a name is not `None`."""
    for path in Path(ops.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            assert not (isinstance(node, ast.Name) and node.id == "__debug__"), path
            if isinstance(node, ast.Assert):
                assert re.fullmatch(r"assert \w+ is not None", ast.unparse(node)), path


@each_cpu_slot
@pytest.mark.parametrize("kind", ["torch", "parameter", "subclass"])
@pytest.mark.parametrize("size", [0, 16, 47])
def test_a_view_of_a_shrunk_storage_is_refused_until_it_is_restored(size, kind, slot):
    whole, other = torch.ones(12), torch.zeros(4)
    view = WRAPPERS[kind](whole[5::2])
    for arguments in ((view, other), (other, view)):
        ops.relu(*arguments, implementation_index=slot)
    other.zero_()
    whole.untyped_storage().resize_(size)
    for name, arguments in (("input", (view, other)), ("out", (other, view))):
        with pytest.raises(ValueError, match=f"^relu: `{name}` .*48 bytes.*resized to {size}$"):
            ops.relu(*arguments, implementation_index=slot)
    assert not other.any()
    whole.untyped_storage().resize_(48)
    whole.detach().fill_(3)
    ops.relu(view, other, implementation_index=slot)
    assert other.tolist() == [3] * 4


@pytest.mark.parametrize("kind", ["torch", "subclass"])
def test_a_storage_that_is_freed_while_a_later_argument_is_read(kind):
    x, out = torch.ones(4), torch.zeros(4)

    def address():
        x.untyped_storage().resize_(0)
        return out.data_ptr()

    ops.relu(WRAPPERS[kind](x), Duck(out))
    with pytest.raises(ValueError, match=r"`input` cannot be used: it has no data"):
        ops.relu(WRAPPERS[kind](x), Duck(out, data_ptr=address))


@each_cpu_slot
def test_a_producer_may_export_a_new_copy_each_time(slot):
    class Copying:
        exports = 0

        def __dlpack__(self, **options):
            self.exports += 1
            return np.full(1 << 16, 2.0).__dlpack__(**options)

    ops.relu(Copying(), implementation_index=slot)
    producer = Copying()
    assert (ops.relu(producer, implementation_index=slot) == 2).all()
    assert producer.exports == 1


@pytest.mark.parametrize(
    "made",
    [
        torch.ones(3),
        2.0,
        [torch.ones(4)],
        read_only(np.ones(4, "f")),
        Duck(torch.ones(4), "cuda"),
    ],
    ids=["short", "number", "list", "read-only", "elsewhere"],
)
def test_an_output_that_a_mode_replaces_is_not_written(made):
    class Replacing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            return made if function is torch.empty else function(*arguments, **keywords or {})

    x = torch.ones(4)
    with Replacing(), pytest.raises(RuntimeError, match="not a plain tensor"):
        ops.relu(x)


@each_cpu_slot
def test_autograd_learns_of_a_write(slot):
    x = torch.ones(4, requires_grad=True)
    saved = x.exp()
    ops.silu(torch.ones(4), saved, implementation_index=slot)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


@each_cpu_slot
def test_inference_tensors_can_be_written_outside_inference_mode(slot):
    with torch.inference_mode():
        out = torch.zeros(4)
    ops.add(torch.ones(4), torch.ones(4), out, implementation_index=slot)
    assert out.tolist() == [2] * 4


@each_cpu_slot
def test_offsets_beyond_32_bits(slot, tmp_path):
    sparse_file = np.memmap(tmp_path / "rows", np.float16, "w+", shape=(3, 2**30))
    rows = sparse_file[:, :64]
    rows[...] = np.arange(1, 4)[:, None]
    ops.mul(rows, rows, rows, implementation_index=slot)
    assert (rows == np.array([[1], [4], [9]])).all()


@pytest.mark.parametrize("is_found", [True, False])
def test_negation_is_seen_whether_or_not_torchs_layout_is_found(is_found):
    code = f"""
        import torch, infini
        from infini.runtime import torch_layout
        if not {is_found}:
            del torch._C._set_neg
        print(bool(torch_layout.find(torch).mask), infini.ops.relu(torch.ones(2)).tolist())
        infini.ops.relu(torch.ones(2, dtype=torch.cfloat).conj().imag)
    """
    output, errors = run_python(code, status=1)
    assert output == f"{is_found} [1.0, 1.0]"
    assert "lazily negated" in errors
