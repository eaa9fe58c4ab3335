"""What reaches NVIDIA's driver, through Triton's own launcher and a library that runs nothing."""

import contextlib
import itertools
import re
import struct
from unittest import mock

import numpy as np
import pytest
import torch

from infini import conformance, ops
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from tests.support.accelerators import OnDevice
from tests.support.null_gpu import empty, gpu, on_gpu
from tests.support.operators import forget_plans, usual_dtype
from tests.support.triton_targets import launches, served_operators
from tests.support.triton_workers import launching


def through_triton():
    """Counts the calls of `JITFunction.run`, by which a kernel is also compiled."""
    from triton.runtime import JITFunction

    return mock.patch.object(JITFunction, "run", autospec=True, side_effect=JITFunction.run)


def as_an_unknown_triton():
    return mock.patch("triton.__version__", "3.0.0")


def bits(number):
    return struct.unpack("i", struct.pack("f", number))[0]


def widths(launch):
    return set(re.findall(r"\b(?:ld|st)\.global(\S+)", launch.code.asm["ptx"]))


@launching
def test_the_driver_gets_each_calls_addresses_and_numbers():
    with gpu().watching() as seen:
        ops.add(empty(5000), empty(5000), 0.0, empty(5000))
        with through_triton() as run:
            for alpha in (1.0, -2.5, 16.0):
                x, y, out = empty(5000), empty(5000), empty(5000)
                ops.add(x, y, alpha, out)
                launch = seen[-1]
                assert (launch.grid, launch.threads) == ((3, 1, 1), 128)
                assert {name: word for name, word in launch.arguments.items() if word} == {
                    "x2": bits(alpha),
                    "count": 5000,
                    "out": out.data_ptr(),
                    "x0": x.data_ptr(),
                    "x1": y.data_ptr(),
                }
    assert len(seen) == 4
    assert not run.called


@launching
def test_a_tensor_of_another_library_and_a_new_output():
    x, y = empty(5000), OnDevice(torch.empty(5000).numpy())
    with gpu().watching() as seen:
        out = ops.add(x, y, 2.0)
    addresses = [seen[0].arguments[name] for name in ("x0", "x1", "out")]
    assert addresses == [x.data_ptr(), y.data_ptr(), out.data_ptr()]


@pytest.mark.parametrize("number", [0, 1])
@launching
def test_a_launch_is_on_its_tensors_device_and_the_stream_asked_for(number):
    plugin, x = gpu().plugin, empty(5000, number=number)
    with gpu().watching() as seen:
        ops.add(x, x, 2.0, x)
        with plugin.stream(plugin.wrap(77, number)):
            before = plugin.state()
            for stream in ({}, {"stream": 0}, {"stream": 77}, {"stream": 2**47}):
                ops.add(x, x, 2.0, x, **stream)
            assert plugin.state() == before
    assert [launch.stream for launch in seen] == [0, 77, 0, 77, 2**47]
    assert {launch.device for launch in seen} == {number}


@launching
def test_scratch_memory_is_allocated_on_the_stream_that_uses_it():
    memory, streams, allocate = torch.empty(5004), [], torch.empty

    def noting(*shape, **keywords):
        streams.append(gpu().plugin.raw_stream(0))
        return allocate(*shape, **keywords)

    x, out = on_gpu(memory[:5000]), on_gpu(memory[4:])  # They overlap, so `x` is copied.
    with gpu().watching() as seen, mock.patch.object(torch, "empty", noting):
        for stream in (0, 40):
            ops.add(x, x, 2.0, out, stream=stream)
    assert streams == [0, 40]
    assert [launch.stream for launch in seen] == [0] * 3 + [40] * 3
    copy, _, add = seen[3:]
    assert copy.arguments["out"] == add.arguments["x0"] != x.data_ptr()


@pytest.mark.parametrize("setting", [contextlib.nullcontext, as_an_unknown_triton])
@launching
def test_a_slice_of_ids_runs_the_same_code(setting):
    table, out = empty(9, 1024), empty(1, 1024)
    with setting(), gpu().watching() as seen:
        ops.embedding(empty(1, dtype=torch.int64), table, out)
        loaded = gpu().loaded_kernels
        ops.embedding(empty(1, dtype=torch.int64, skip=1), table, out)
    assert gpu().loaded_kernels == loaded
    assert seen[0].code is seen[1].code
    assert widths(seen[1]) == {".b64", ".v4.b32"}


@pytest.mark.parametrize("first", [(0, 0, 0), (0, 1, 0), (1, 1, 1)])
@pytest.mark.parametrize("setting", [contextlib.nullcontext, as_an_unknown_triton])
@launching
def test_a_known_shape_compiles_nothing_wherever_its_tensors_lie(first, setting):
    def aligned_in_the_code(skips):
        x, y, out = (empty(5000, skip=skip) for skip in skips)
        ops.add(x, y, 2.0, out)  # `watching` fails if the code assumes too much.
        assert [seen[-1].arguments[n] for n in ("x0", "x1")] == [x.data_ptr(), y.data_ptr()]
        return [name in seen[-1].assumed_aligned for name in ("x0", "x1", "out")]

    with setting(), gpu().watching() as seen:
        assert aligned_in_the_code(first) == [skip == 0 for skip in first]
        loaded = gpu().loaded_kernels
        for skips in itertools.product((0, 1, 2), repeat=3):
            aligned_in_the_code(skips)
        assert aligned_in_the_code((4, 4, 4)) == [True] * 3
        assert ".v4.b32" in widths(seen[-1])
    assert gpu().loaded_kernels == loaded


@launching
def test_a_view_at_an_odd_offset_within_its_argument():
    with gpu().watching() as seen:
        for skip in (0, 3):  # The second half is aligned only if the whole is not.
            x = empty(1, 2 * 17, skip=skip)
            ops.silu_and_mul(x, empty(1, 17))
            assert seen[-1].arguments["x1"] == x.data_ptr() + 4 * 17
    assert seen[0].assumed_aligned >= {"x0", "out"}


@launching
def test_a_shape_that_is_planned_again_during_capture_loads_nothing():
    with gpu().watching() as seen:
        ops.add(empty(5000), empty(5000), 2.0, empty(5000))
        loaded = gpu().loaded_kernels
        forget_plans()
        with mock.patch.object(gpu().plugin, "is_current_stream_capturing", create=True):
            ops.add(empty(5000), empty(5000), 2.0, empty(5000, skip=1))
    assert (len(seen), gpu().loaded_kernels) == (2, loaded)


@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
@launching
def test_a_profilers_hooks_are_called(name):
    from triton.knobs import runtime

    x, told = empty(5000), []

    def hook(metadata):
        told.append((metadata.get()["name"], metadata.get()["stream"]))

    with gpu().watching() as seen:
        ops.add(x, x, 2.0, x, stream=39)
        getattr(runtime, name).add(hook)
        try:
            ops.add(x, x, 2.0, x, stream=40)
        finally:
            getattr(runtime, name).remove(hook)
        for stream, replacement in ((41, hook), (42, None)):
            with mock.patch.object(runtime, name, replacement):
                ops.add(x, x, 2.0, x, stream=stream)
    assert told == [("_map_elements", 40), ("_map_elements", 41)]
    assert [launch.stream for launch in seen] == [39, 40, 41, 42]
    assert len({tuple(launch.words) for launch in seen}) == 1


@launching
def test_the_drivers_refusal_is_raised():
    x = empty(5000)
    gpu().status.value = 1
    try:
        with pytest.raises(RuntimeError, match="the stand-in refused"):
            ops.add(x, x, 2.0, x)
    finally:
        gpu().status.value = 0


def _store(first_task, out, varying, specialised, INDEX):
    pass


@pytest.mark.parametrize("name", ["varying", "specialised"])
@launching
def test_an_int_that_triton_would_compile_for_arrives_whole(name):
    import triton.language as tl

    from infini.backends.triton.language import kernel
    from infini.backends.triton.launch import Computed
    from infini.backends.triton.program import Program

    x = empty(8)
    with gpu().watching() as seen:
        call = conformance.bound(CONTRACTS["add"], {"input": x, "other": x, "alpha": 1, "out": x})
        values = {"varying": 2, "specialised": 2, name: Computed(call.arguments["alpha"], int)}
        _store.__annotations__["INDEX"] = tl.constexpr
        program = Program(call)
        program.launch(kernel("varying")(_store), 1, out=call.arguments["out"], **values)
        run = program.work(call).function
        for value in (7, 2**40 + 3):
            run((x, x, value, x))
            assert seen[-1].arguments[name] == value


@launching
def test_every_kernel_can_be_launched_directly():
    from infini.backends.triton.compiled import has_fixed_signature

    gpu()
    for name in served_operators():
        case = next(conformance.cases(CONTRACTS[name], usual_dtype(name, dtypes.bfloat16)))
        assert all(map(has_fixed_signature, launches(name, case.arguments))), name


def check_against_tritons_own_launch(name, arguments):
    given = conformance.map_tensors(lambda array: on_gpu(np.array(array)), arguments)
    scratch = on_gpu(torch.empty(1 << 20))
    routes = []
    for setting in (contextlib.nullcontext, as_an_unknown_triton):
        with (
            setting(),
            gpu().watching() as seen,
            mock.patch.object(torch, "empty", return_value=scratch),
            mock.patch("os.urandom", lambda count: b"\xf1" * count),
        ):
            getattr(ops, name)(**given, implementation_index=0)
        routes.append(seen)
    assert routes[0] == routes[1]
    return routes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["rms_norm", "rotary_embedding", "random_sample_infinilm", "flash_attn_with_kvcache"]
)
@launching
def test_the_driver_gets_the_bytes_that_triton_would_send(name):
    from infini.samples.generators import InputGenerator

    contract = CONTRACTS[name]
    case = next(conformance.cases(contract, dtypes.bfloat16))
    arguments = conformance.with_outputs(
        contract, case.arguments, InputGenerator(dtypes.bfloat16, "")
    )
    assert check_against_tritons_own_launch(name, arguments)
