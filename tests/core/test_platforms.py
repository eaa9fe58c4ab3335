"""Detection and streams of every platform, against stand-in plugins."""

import types

import numpy as np
import pytest
import torch

from infini import conformance
from infini.core import platforms
from infini.core.contract import CONTRACTS
from infini.dispatch import torch_bridge
from infini.runtime import storages
from tests.support.accelerators import OnDevice, installed

ACCELERATORS = [name for name in platforms.PLATFORMS if name != "cpu"]
each_accelerator = pytest.mark.parametrize("name", ACCELERATORS)


@each_accelerator
def test_a_build_is_its_platform_and_no_other(name):
    row = platforms.PLATFORMS[name]
    rivals = [x for x in platforms.PLATFORMS.values() if x.device_type == row.device_type]
    with installed(name):
        assert platforms.find(row.device_type) is row
        assert [rival for rival in rivals if platforms.find(rival.name)] == [row]
        assert {name, row.device_type} < set(platforms.accepted_names())


@each_accelerator
def test_a_plugin_without_a_device_is_no_platform(name):
    with installed(name) as plugin:
        plugin.is_available = lambda: False
        assert platforms.find(name) is None


def test_the_variable_overrides_detection(monkeypatch):
    monkeypatch.setenv("INFINI_OPS_PLATFORM", "MetaX")
    with installed("nvidia"):
        assert platforms.find("cuda").name == "metax"
        assert platforms.find("nvidia") is None
    monkeypatch.setenv("INFINI_OPS_PLATFORM", "nvida")
    with installed("nvidia"), pytest.raises(ValueError, match=r"PLATFORM needs one of.*'nvida'"):
        platforms.find("cuda")


def state_during_call(plugin, name, device, fails=False, **stream):
    """Where the work of a call on that device would be queued."""
    device_type, seen = platforms.PLATFORMS[name].device_type, []
    x, out = (OnDevice(np.zeros(4, np.float32), device_type, device) for _ in range(2))
    arguments = {"input": x, "out": out, **stream}

    def run(running):
        seen.append(plugin.state())
        if fails:
            raise MemoryError

    work = torch_bridge.work(conformance.bound(CONTRACTS["relu"], arguments), run)
    work.function(tuple(arguments.values()))
    return seen[0]


@each_accelerator
@pytest.mark.parametrize("device", [0, 1])
def test_a_call_runs_on_its_tensors_device_and_its_stream(name, device):
    with installed(name) as plugin:
        default = plugin.state()[1] if hasattr(plugin, "default_stream") else 40
        with plugin.stream(plugin.wrap(40, device)):
            place = platforms.Device(platforms.PLATFORMS[name].device_type, device)
            assert torch_bridge.stream_reader(place)() == 40
            before = plugin.state()
            for stream, expected in ((None, 40), (0, default), (40, 40), (2**47, 2**47)):
                assert state_during_call(plugin, name, device, stream=stream) == (device, expected)
                assert plugin.state() == before
            with pytest.raises(MemoryError):
                state_during_call(plugin, name, device, fails=True, stream=41)
            assert plugin.state() == before
            assert state_during_call(plugin, name, device) == (device, 40)


def test_a_plugin_that_cannot_wrap_streams_serves_those_that_it_knows():
    with installed("ascend") as plugin, plugin.stream(plugin.ExternalStream(40, 0)):
        plugin.ExternalStream = None
        assert state_during_call(plugin, "ascend", 0, stream=40) == (0, 40)
        assert state_during_call(plugin, "ascend", 0, stream=77) == (0, 77)
        with pytest.raises(ValueError, match=r"^relu: `stream` needs .* torch\.npu .* got 41"):
            state_during_call(plugin, "ascend", 0, stream=41)


def test_tensors_on_two_devices_are_refused():
    from infini import ops

    x, out = (OnDevice(np.zeros(4, np.float32), "mlu", number) for number in range(2))
    with installed("cambricon"), pytest.raises(ValueError, match="`out` needs to be on mlu:0"):
        ops.relu(x, out)


@pytest.mark.parametrize(
    "lacking",
    [("current_stream", "default_stream"), ("stream",), ("device", "current_device", "stream")],
)
def test_a_module_with_part_of_the_interface_serves_its_current_stream(lacking, monkeypatch):
    with installed("moore") as plugin:
        kept = {name: getattr(plugin, name) for name in dir(plugin) if name not in lacking}
        if "current_stream" in lacking:
            del kept["stream"], kept["ExternalStream"]
        with monkeypatch.context() as patch:
            patch.setattr(torch, "musa", types.SimpleNamespace(**kept))
            assert torch_bridge.stream_reader(platforms.Device("musa", 0))() == 0
            assert state_during_call(plugin, "moore", 0) == (0, 0)
            assert state_during_call(plugin, "moore", 0, stream=0) == (0, 0)
            with pytest.raises(ValueError, match=r"^relu: `stream` needs .* got 41"):
                state_during_call(plugin, "moore", 0, stream=41)


def test_a_stream_with_no_attribute_of_its_own_is_asked_for_its_native_handle():
    with installed("moore") as plugin:
        plugin.current_stream = lambda device: types.SimpleNamespace(native_handle=5)
        assert torch_bridge.stream_reader(platforms.Device("musa", 0))() == 5
        plugin.current_stream = lambda device: torch.Stream("cpu")
        assert torch_bridge.stream_reader(platforms.Device("musa", 0))() == 0
    assert torch_bridge.stream_reader(platforms.HOST)() == 0


def test_a_plugins_own_class_of_storage_is_told_from_torchs():
    x = torch.ones(3)
    plain, derived = x.untyped_storage(), torch._to_functional_tensor(x).untyped_storage()
    assert storages.class_name(plain._cdata) == storages._PLAIN_CLASS
    assert b"FunctionalStorageImpl" in storages.class_name(derived._cdata)
