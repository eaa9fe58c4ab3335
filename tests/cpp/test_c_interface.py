"""ops_c.h in a process that runs Python."""

import ctypes
import math
import re
import struct
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import infini
from infini import conformance, ops
from infini.core import dtypes, platforms
from infini.cpp import answers, requests
from infini.dispatch.planner import Planner
from infini.runtime import readers
from tests.support import c_interface as c
from tests.support import cpp
from tests.support.accelerators import installed
from tests.support.operators import TESTED, cases_with_references, usual_dtype
from tests.support.triton_targets import Driver, driving
from tests.support.triton_workers import compiling

DEVICES = {name: number for number, name in requests.DEVICE_NAMES.items()}


def positional(contract, arguments):
    for parameter in conformance.bound(contract, arguments).signature:
        value = arguments.get(parameter.name, parameter.default)
        is_dtype = parameter.type == "dtype" and value is not None
        yield readers.describe(value, 0).numpy if is_dtype else value


@pytest.mark.parametrize("name", TESTED)
def test_an_operators_cases_match_the_reference(name):
    contract, dtype = TESTED[name], usual_dtype(name, dtypes.float32)
    cases = cases_with_references(name, dtype)
    for case, expected in cases[:: math.ceil(len(cases) / 3)]:
        for _ in ("planned", "known"):
            arguments = conformance.map_tensors(np.copy, case.arguments)
            c.call(name, *positional(contract, arguments))
            conformance.compare(contract, case, dtype, arguments, expected)


def test_a_tensor_has_the_layout_of_dlpacks(tmp_path):
    pairs = {name: name for name in ("data", "ndim", "shape", "strides", "byte_offset")}
    pairs |= {name: f"device.{name}" for name in ("device_type", "device_id")}
    pairs |= {f"dtype.{name}": f"dtype.{name}" for name in ("code", "bits", "lanes")}
    claims = [
        f"offsetof(InfiniOpsTensor, {a}) == offsetof(DLTensor, {b})" for a, b in pairs.items()
    ]
    claims += ["sizeof(InfiniOpsTensor) == sizeof(DLTensor)", "(int)kDLROCM == INFINI_OPS_ROCM"]
    source = tmp_path / "layout.c"
    source.write_text(
        "#include <ATen/dlpack.h>\n#include <infini/ops_c.h>\n"
        + "".join(f'_Static_assert({claim}, "");\n' for claim in claims)
    )
    flags = ["-std=c11", "-pedantic", "-fsyntax-only", *cpp.WARNINGS, *cpp.INCLUDE]
    cpp.run("cc", *flags, f"-isystem{torch.__path__[0]}/include", source)


def test_python_knows_each_device_by_the_headers_number():
    header = (c.PREFIX / "include/infini/ops_c.h").read_text()
    numbers = re.findall(r"INFINI_OPS_(\w+) = (2\d\d)", header)
    assert {int(n): name.lower() for name, n in numbers}.items() < requests.DEVICE_NAMES.items()
    assert len(numbers) == 9


def test_absent_strides_mean_rows_and_an_offset_counts():
    memory, out = np.arange(-4, 4, dtype="f4"), np.empty((2, 3), "f4")
    input = c.tensor(memory[:6].reshape(2, 3), strides=None, byte_offset=8)
    c.call("relu", input, c.tensor(out, strides=None))
    assert out.tolist() == [[0, 0, 0], [1, 2, 3]]


def test_a_long_list_outgrows_the_stack():
    rows, out = [np.full((1, 2), n, "f4") for n in range(700)], np.empty((700, 2), "f4")
    for _ in ("planned", "known"):
        out[:] = -1
        c.call("cat", rows, 0, out)
        assert np.array_equal(out, np.concatenate(rows))


@pytest.fixture
def planned(monkeypatch):
    """The operators that Python has planned, and the requests with which C has entered it."""
    plans, entries, assemble, decode = [], [], Planner.assemble, answers.Request

    def note_plan(self, call):
        plans.append(call.name)
        return assemble(self, call)

    monkeypatch.setattr(Planner, "assemble", note_plan)
    monkeypatch.setattr(answers, "Request", lambda data: entries.append(data) or decode(data))
    return plans, entries


def test_plans_are_shared_with_python_both_ways(planned):
    plans, entries = planned
    ops.Softmax.clear_cache()
    x, y = np.ones((3, 5), "f4"), np.ones((4, 5), "f4")
    c.call("softmax", x, -1, x.dtype, x)
    ops.softmax(x, -1, np.float32, x)
    ops.softmax(torch.from_numpy(x), -1, torch.float32, torch.from_numpy(x))
    assert (len(plans), len(entries)) == (1, 1)
    ops.softmax(y, 0, None, y, implementation_index=0)
    c.call("softmax", y, 0, None, y, slot=0)
    assert (len(plans), len(entries)) == (2, 1)
    assert np.array_equal(y, np.full((4, 5), 0.25))

    ops.Softmax.clear_cache()
    c.call("softmax", y, 0, None, y, slot=0)
    c.check(c.LIBRARY.infini_ops_clear_cache(c.find("softmax")))
    ops.softmax(y, 0, None, y, implementation_index=0)
    assert (len(plans), len(entries)) == (4, 2)


def test_another_slot_is_planned_once_and_never_gets_the_plan_of_torch_tensors(planned):
    plans, entries = planned
    ops.Abs.clear_cache()
    x, out = np.array([-1, 2], "f4"), np.empty(2, "f4")
    ops.abs(torch.from_numpy(x), torch.from_numpy(out))
    for _ in range(2):
        out[:] = 0
        c.call("abs", x, out)
        assert out.tolist() == [1, 2]
    assert (len(plans), len(entries)) == (2, 3)


def set_openmp_threads(count):
    """For this thread alone, unknown to torch."""
    ctypes.CDLL(None).omp_set_num_threads(count)


@pytest.mark.parametrize(
    "setter", [infini.set_num_threads, torch.set_num_threads, set_openmp_threads]
)
def test_a_plan_is_cut_for_the_callers_threads(setter, planned):
    x, weight, out = np.ones((64, 256), "f4"), np.ones((256, 256), "f4"), np.empty((64, 256), "f4")
    c.call("relu", x, x)
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        for count in (1, 2):
            setter(count)
            c.call("linear", x, weight, None, out)
            planned[1].clear()
            c.call("linear", x, weight, None, out)
            assert not planned[1]
    finally:
        infini.set_num_threads(None)
        torch.set_num_threads(before)
    assert (out == 256).all()


def test_a_recording_leaves_calls_from_c_alone():
    x = np.full(4, 2, "f4")
    with infini.record() as step:
        c.call("mul", x, x, x)
        c.call("neg", x, x)
    step.replay()
    assert x.tolist() == [-4] * 4


X, TABLE = np.ones((2, 4), "f4"), np.ones((3, 4), "f4")
MISTAKES = {
    "shape": ("silu", [np.ones((2, 5), "f4")], {}),
    "dtype": ("silu", [np.ones((2, 4), "i4")], {}),
    "type": ("gelu", [X, 1.5], {}),
    "option": ("gelu", [X, "tänh"], {}),
    "number": ("scaled_softmax", [X, math.nan], {}),
    "slot": ("silu", [X], {"slot": 3}),
    "huge slot": ("silu", [X], {"slot": 2**64 - 1}),
    "index": ("embedding", [np.array([0, 3]), TABLE], {}),
    "index on slot 8": ("embedding", [np.array([0, 3]), TABLE], {"slot": 8}),
    "ATen's": ("mm", [X, X], {}),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_gets_pythons_message_and_writes_nothing(mistake):
    name, inputs, options = MISTAKES[mistake]
    out = np.full((2, 4), 7, "f4")
    with pytest.raises(Exception, match=f"^{name}: ") as expected:
        getattr(ops, name)(*inputs, out, implementation_index=options.get("slot"))
    for _ in range(2):
        with pytest.raises(Exception, match=f"^{name}: ") as refusal:
            c.call(name, *inputs, out, **options)
        assert refusal.type is expected.type or refusal.type in expected.type.__bases__
        assert str(refusal.value) == str(expected.value)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("input", "message"),
    [
        (c.tensor(X, data=None), "`input` cannot be used: it has no data"),
        (c.tensor(X, data=None, byte_offset=64), "`input` cannot be used: it has no data"),
        (c.tensor(X, shape=None), "`input` cannot be used: it has rank 2 and no shape"),
        (c.tensor(X, ndim=-1), "`input` cannot be used: it has rank -1"),
        (c.tensor(X, ndim=2**31 - 1), "`input` .* rank is 2147483647, and the limit is 64"),
        (c.tensor(X, shape=c.words([2, -4])), r"`input` .* shape \(2, -4\) .* impossible"),
        (c.tensor(X, strides=c.words([2**62, 1])), "`input` .* impossible"),
        (c.tensor(X, dtype=c.DataType(255, 255, 1)), "`input` .* code 255 with 255 bits"),
        (c.tensor(X, dtype=c.DataType(2, 32, 4)), "`input` .* vector"),
        (c.tensor(X, device_type=-7), "`input` .* 'DLPack device -7'; accepted here are cpu"),
        (c.tensor(X, device_type=DEVICES["thead"]), "`input` .* 'thead'; accepted here are cpu"),
        (c.DataType(9, 9, 1), "`input` needs a tensor"),
        (c.Value(c.TENSOR), r"`arguments\[0\]` needs a pointer that is not NULL, got kind 7"),
        (c.Value(c.STRING, 3), r"`arguments\[0\]` needs a pointer that is not NULL, got kind 5"),
        (c.Value(c.LIST, 2**60), rf"`arguments\[0\]` needs a size of at most 2\^20.* {2**60}"),
        (c.Value(9), r"`arguments\[0\]` needs a kind from 0 to 8, got kind 9"),
        ([[[X]]], r"`arguments\[0\]` needs lists two deep at most"),
    ],
)
def test_a_malformed_argument_is_refused(input, message):
    out = np.empty_like(X)
    c.call("silu", X, out)
    with pytest.raises((ValueError, TypeError), match=f"^silu: {message}"):
        c.call("silu", input, out)


def test_an_output_cannot_be_left_out():
    ops.silu(X)
    for arguments, message in (([X], "`out` is missing"), ([X, None], "`out` needs a tensor")):
        with pytest.raises(TypeError, match=f"^silu: {message}"):
            c.call("silu", *arguments)


@pytest.mark.parametrize("name", ["sliu", "Silu", "__doc__", "", "_REGISTRY"])
def test_an_unknown_operator_is_refused(name):
    with pytest.raises(NotImplementedError, match=f"^{name}: "):
        c.call(name, X, X)
    with pytest.raises(NotImplementedError, match=f"^{name}: "):
        c.slots(name, 1)


def test_null_pointers_and_long_names_are_refused():
    library, silu, place = c.LIBRARY, c.find("silu"), ctypes.byref(ctypes.c_void_p())
    one, many = ctypes.c_size_t(1), ctypes.c_size_t(2**40)
    for parameter, function, *arguments in [
        ("name", library.infini_ops_find, None, place),
        ("name", library.infini_ops_find, b"x" * 256, place),
        ("op", library.infini_ops_find, b"silu", None),
        ("op", library.infini_ops_call, None, place, one, None),
        ("arguments", library.infini_ops_call, silu, None, one, None),
        ("arguments", library.infini_ops_call, silu, place, many, None),
        ("op", library.infini_ops_prepare, None, place, one, None, None),
        ("op", library.infini_ops_clear_cache, None),
        ("slots", library.infini_ops_slots, silu, 1, None),
        ("weight", library.infini_ops_quantize, None, b"q4_0", place),
        ("format", library.infini_ops_quantize, place, None, place),
    ]:
        with pytest.raises(ValueError, match=f"`{parameter}` needs"):
            c.check(function(*arguments))


def test_preparing_needs_no_data_and_runs_nothing(planned):
    ops.Sigmoid.clear_cache()
    out, empty = np.zeros_like(X), c.tensor(X, data=None)
    assert c.prepare("sigmoid", empty, empty) == c.prepare("sigmoid", X, out) == 0
    assert not out.any()
    c.call("sigmoid", X, out)
    assert (planned[0], len(planned[1])) == (["sigmoid"], 1)
    assert c.prepare("abs", X, out) == c.prepare("sigmoid", X, out, slot=8) == 8
    with pytest.raises(ValueError, match="`out` needs shape"):
        c.prepare("sigmoid", empty, TABLE)


def test_slots_are_pythons():
    for name in ("gemm", "abs"):
        expected = getattr(ops, name.title()).active_implementation_indices("cpu")
        assert c.slots(name, 1) == expected
        assert c.slots(name, DEVICES["mars"]) == c.slots(name, 77) == []


def test_a_weight_is_packed_as_python_packs_it():
    weight, data = np.random.default_rng(0).normal(size=(20, 64)), ctypes.POINTER(c.Tensor)()

    def quantize(format):
        given = ctypes.byref(c.tensor(weight))
        c.check(c.LIBRARY.infini_ops_quantize(given, format, ctypes.byref(data)))

    quantize(b"q4_0")
    expected = infini.quantize(weight, "q4_0").data
    assert tuple(data.contents.shape[:2]) == expected.shape
    assert ctypes.string_at(data.contents.data, expected.size) == expected.tobytes()
    c.LIBRARY.infini_ops_free_tensor(data)
    with pytest.raises(ValueError, match=r"^quantize: `weight` needs a last axis .* 256 for q4_k"):
        quantize(b"q4_k")
    weight[3, 5] = np.inf
    with pytest.raises(ValueError, match=r"^quantize: `weight` needs finite .* inf at \(3, 5\)"):
        quantize(b"q4_0")


@pytest.mark.parametrize("name", sorted(platforms.PLATFORMS.keys() - {"cpu"}))
@compiling
def test_a_call_on_an_accelerator_gets_its_slot_device_and_stream(name):
    seen = []

    def on_launch(programs, *others):
        seen.append((plugin.state(), [x.data_ptr() for x in others if hasattr(x, "data_ptr")]))

    device = {"device_type": DEVICES.get(name, 14 if name == "intel" else 10), "device_id": 1}
    spy = mock.patch.object(answers._launcher, "share_plan", wraps=answers._launcher.share_plan)
    with installed(name) as plugin, driving(Driver("sm_80", on_launch)), spy as planning:
        before = plugin.state()
        assert c.slots("mul", device["device_type"]) == [0, 8]
        for stream, slot in ((40, 0), (2**47, 0), (None, 0), (41, None)):
            x, y, out = (c.tensor(np.zeros(8192, "f4"), **device) for _ in range(3))
            c.call("mul", x, y, out, stream=stream, slot=slot)
            assert seen.pop() == ((1, stream or before[1]), [out.data, x.data, y.data])
        assert plugin.state() == before
        assert planning.call_count == 2
        other = c.tensor(X, device_type=DEVICES["ascend" if name == "metax" else "metax"])
        with pytest.raises(ValueError, match=f"accepted here are cpu, {name}"):
            c.call("relu", other, other)


_INT64 = st.integers(-(2**63), 2**63 - 1)
_SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.text(st.characters(codec="utf-8"), max_size=20),
    st.sampled_from([np.dtype("f4"), np.dtype("u1")]),
    st.builds(
        lambda axes, data: c.Tensor(
            data, 1, 0, len(axes), c.DataType(0, 16, 1), *map(c.words, zip(*axes, strict=True))
        ),
        st.lists(st.tuples(_INT64, _INT64), min_size=1, max_size=64),
        st.integers(1, 2**64 - 1),
    ),
)


def outline(value):
    if isinstance(value, list | tuple):
        return list(map(outline, value))
    if isinstance(value, c.Tensor):
        return value.data, value.shape[: value.ndim], value.strides[: value.ndim]
    if isinstance(value, requests.Memory):
        return value.data_ptr(), list(value.shape), list(value.stride())
    return (
        struct.pack("d", value) if isinstance(value, float) else getattr(value, "name", repr(value))
    )


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(_SCALARS | st.lists(_SCALARS | st.lists(_SCALARS, max_size=3), max_size=3)))
def test_python_reads_back_whatever_c_was_given(arguments):
    def refuse(request):
        raise ValueError(outline(request.values) == outline(arguments))

    with (
        mock.patch.dict(answers._HANDLERS, {requests.Command.PLAN: refuse}),
        pytest.raises(ValueError, match=r"^anything: True$"),
    ):
        c.call("anything", *arguments)
