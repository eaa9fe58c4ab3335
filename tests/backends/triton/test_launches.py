"""The accelerator's path, from the call to the driver, with stand-ins for plugin and driver."""

import contextlib
import warnings
from unittest import mock

import numpy as np
import pytest

from infini import conformance, ops
from infini.backends import REGISTRY
from infini.core import platforms
from infini.core.contract import CONTRACTS
from infini.dispatch.planner import Planner
from tests.support.accelerators import OnDevice, installed
from tests.support.processes import run_python
from tests.support.triton_targets import (
    Driver,
    driving,
    launches,
)
from tests.support.triton_workers import compiling, needs_triton

ACCELERATORS = [name for name in platforms.PLATFORMS if name != "cpu"]


@contextlib.contextmanager
def accelerator(name):
    """Yields the plugin, and a list of each launch's grid, device and stream, and pointers."""
    seen = []

    def on_launch(programs, *others):
        pointers = [x.data_ptr() for x in others if hasattr(x, "data_ptr")]
        seen.append((programs, plugin.state(), pointers))

    with installed(name) as plugin, driving(Driver("sm_80", on_launch)):
        yield plugin, seen


def zeros(*shape, dtype=np.float32, device_type="cuda", number=0):
    return OnDevice(np.zeros(shape, dtype), device_type, number)


def chosen_slot(name, **arguments):
    contract = CONTRACTS[name]
    return Planner(REGISTRY, contract).choose(conformance.bound(contract, arguments))[0]


@pytest.mark.parametrize("name", ACCELERATORS)
@compiling
def test_kernels_are_slot_0_and_get_each_calls_memory_and_stream(name):
    row = platforms.PLATFORMS[name]
    with accelerator(name) as (plugin, seen):
        assert ops.Mul.active_implementation_indices(name) == [0, 8]
        assert (10 in ops.Add.active_implementation_indices(name)) == (name == "nvidia")
        assert ops.Linear.active_implementation_indices(name) == [0, 8]
        before = plugin.state()
        for stream in (40, 41):
            x, y, out = (zeros(8192, device_type=row.device_type, number=1) for _ in range(3))
            ops.mul(x, y, out, stream=stream)
            pointers = [tensor.data_ptr() for tensor in (out, x, y)]
            assert seen.pop() == (8192 // row.limits.tile, (1, stream), pointers)
        assert not seen
        assert plugin.state() == before


@compiling
def test_on_cpu_there_is_no_triton_slot_without_the_interpreter():
    assert ops.Mul.active_implementation_indices("cpu") == [0, 8]


@pytest.mark.parametrize("name", ACCELERATORS)
@compiling
def test_launches_keep_to_the_platforms_limits(name):
    limits = platforms.PLATFORMS[name].limits
    for width in (3, 4096, 16384, 100_000):
        arguments = {"input": np.empty((2, width), np.float32), "weight": np.empty(width, "f")}
        (launch,) = launches("rms_norm", arguments, name)
        assert launch.options["num_warps"] in limits.warps
        assert launch.arguments["ROWS"] * launch.arguments["COLUMNS"] <= limits.max_row


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ([{"max_shared_mem": 227 << 10}, {"max_shared_mem": 48 << 10}], [227 << 10, 48 << 10]),
        ([{"max_shared_mem": 1}, {}], [99 << 10] * 2),
    ],
)
@compiling
def test_shared_memory_is_that_of_the_calls_own_device_if_it_can_say(properties, expected):
    from infini.backends.triton.program import Program

    driver = Driver("sm_80")
    with installed("nvidia") as plugin, driving(driver):
        driver.get_current_device = plugin.current_device
        driver.utils.get_device_properties = properties.__getitem__
        for number in range(2):
            x = zeros(8, number=number)
            call = conformance.bound(CONTRACTS["relu"], {"input": x, "out": x})
            assert Program(call).limits.shared_memory == expected[number]


@compiling
def test_a_dtype_that_the_platform_lacks_goes_to_pytorch_silently():
    with accelerator("iluvatar"), warnings.catch_warnings():
        warnings.simplefilter("error")
        arguments = {"input": zeros(8, dtype=np.float64), "out": zeros(8, dtype=np.float64)}
        assert chosen_slot("silu", **arguments) == 8
        with pytest.raises(NotImplementedError, match=r"silu: .*slot 0 .* as float64"):
            ops.silu(**arguments, implementation_index=0)


@compiling
def test_a_failed_compile_goes_to_pytorch_with_one_warning():
    from triton import JITFunction

    from infini.backends.triton import program

    def arguments(size):
        return {"input": zeros(size), "out": zeros(size)}

    with (
        accelerator("metax"),
        mock.patch.dict(program._FAILURES),
        mock.patch.object(program, "_WARNED", set()),
        mock.patch.object(JITFunction, "run", side_effect=RuntimeError("no erf")) as run,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        with pytest.raises(NotImplementedError, match=r"sigmoid: .*cannot compile.*no erf"):
            ops.sigmoid(**arguments(8), implementation_index=0)
        assert not caught
        assert [chosen_slot("sigmoid", **arguments(size)) for size in (8, 9, 10)] == [8] * 3
        assert run.call_count == 1
    (warning,) = caught
    assert "sigmoid falls back to PyTorch" in str(warning.message)
    assert "no erf" in str(warning.message)


@compiling
def test_a_failed_compile_leaves_the_kernels_other_forms_alone():
    from infini.backends.triton import norms, program

    def slot(x, weight):
        return chosen_slot("layer_norm", input=x, weight=weight, bias=None, eps=0.1, out=x)

    x, stepped = zeros(2, 64), OnDevice(np.zeros((2, 128), np.float32)[:, ::2])
    with (
        accelerator("nvidia"),
        mock.patch.dict(program._FAILURES),
        mock.patch.object(program, "_WARNED", {norms._normalise}),
        mock.patch.object(norms._normalise, "run", side_effect=RuntimeError("odd")) as run,
    ):
        assert slot(stepped, zeros(64)) == 8
        run.side_effect = None
        assert [slot(x, zeros(64)), slot(stepped, zeros(64))] == [0, 8]


@pytest.mark.parametrize("is_capturing", [False, True])
@compiling
def test_a_host_tensor_is_read_during_the_call_unless_a_graph_is_to_read_it(is_capturing):
    import torch

    from infini.backends.triton import program

    source, to, empty = torch.arange(3), mock.Mock(), torch.empty
    with (
        installed("nvidia") as plugin,
        mock.patch.object(torch, "empty", lambda *a, pin_memory, **k: empty(*a, **k)),
    ):
        plugin.is_current_stream_capturing = lambda: is_capturing
        with torch.device("meta"):  # A program's default device is not the buffer's.
            program._upload("cuda", to, source)
    source += 10  # Before the device gets to the copy.
    (queued,), flags = to.copy_.call_args
    assert queued.tolist() == ([10, 11, 12] if is_capturing else [0, 1, 2])
    assert flags == {"non_blocking": True}


@compiling
def test_a_kernel_beyond_the_devices_shared_memory_declines():
    from infini.backends.triton import program

    driver = Driver("sm_80")
    driver.get_current_device = lambda: "a small one"
    driver.utils.get_device_properties = lambda device: {"max_shared_mem": 0}
    with (
        installed("nvidia"),
        driving(driver),
        mock.patch.dict(program._FAILURES),
        pytest.raises(NotImplementedError, match="shared memory"),
    ):
        ops.rms_norm(zeros(2, 4096), zeros(4096), zeros(2, 4096), implementation_index=0)


@needs_triton
def test_a_triton_that_cannot_be_imported_leaves_pytorch(tmp_path):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / "__init__.py").write_text("raise OSError('no driver')")
    code = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        from infini.backends import triton
        from infini.core import contract, platforms
        for name in ("mul", "relu"):
            print(list(triton.implementations(contract.CONTRACTS[name], platforms.CPU)))
    """
    output, errors = run_python(code)
    assert output.split() == ["[]", "[]"]
    assert errors.count("Triton cannot be imported, so InfiniOps uses PyTorch instead: no d") == 1


@compiling
def test_the_config_of_add_sets_its_launch():
    x, out, config = zeros(8192), zeros(8192), {"num_warps": 2, "constexprs": {"BLOCK_SIZE": 256}}
    with accelerator("nvidia") as (_, seen):
        for block in (256, 1024):
            config["constexprs"]["BLOCK_SIZE"] = block
            ops.add(x, x, out, implementation_index=10, config=config)
        ops.add(x, x, out)
    assert [programs for programs, *_ in seen] == [32, 8, 4]
    (launch,) = launches("add", {"input": x.array, "other": x.array, "config": config})
    assert launch.options["num_warps"] == 2


@pytest.mark.parametrize(
    ("config", "kind", "message"),
    [
        ({"warps": 4}, ValueError, "keys among num_warps, .* got 'warps'"),
        ({"num_warps": 3}, ValueError, "num_warps to be a power of two up to 32, got 3"),
        ({"num_warps": 4, "auto_tuning": {}}, ValueError, "no key beside auto_tuning"),
        ({"auto_tuning": {"rounds": 1}}, ValueError, "got 'rounds'"),
        ({"constexprs": {"BLOCK_SIZE": [1]}}, ValueError, "BLOCK_SIZE to be a power of two"),
        ({"constexprs": 256}, TypeError, "needs a dict, got 256"),
        (4, TypeError, "needs a dict, got 4"),
    ],
)
def test_a_bad_config_is_refused(config, kind, message):
    x = np.ones(3, np.float32)
    assert ops.add(x, x, config={"num_warps": 8}).tolist() == [2] * 3
    with pytest.raises(kind, match=f"^add: `config.*{message}"):
        ops.add(x, x, config=config)
