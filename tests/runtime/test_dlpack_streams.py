"""A DLPack producer on a GPU is told the stream of each call that uses it."""

import contextlib
import ctypes
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch

import infini
from infini import ops
from infini.core import platforms
from infini.core.contract import CONTRACTS
from infini.dispatch import torch_bridge
from infini.integrations.dispatcher.binding import Binding
from infini.runtime import readers
from tests.support.accelerators import OnDevice, installed
from tests.support.operators import providers_restored

CPU, CUDA, PINNED, ROCM, MANAGED, ONEAPI = 1, 2, 3, 10, 13, 14
SLOT = {"implementation_index": 20}
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Unplaced:
    """Exports an array as a device's memory, and notes each stream and the current device."""

    def __init__(self, device_type=CUDA, number=0):
        self.array, self.device = np.arange(4, dtype="f"), (device_type, number)
        self.streams, self.devices = [], set()

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        self.devices.add(torch.cuda.current_device())
        capsule = self.array.__dlpack__()
        (ctypes.c_int32 * 2).from_address(_address_in(capsule, b"dltensor") + 8)[:] = self.device
        return capsule

    def told(self):
        streams, self.streams = self.streams, []
        return streams


class Producer(Unplaced):
    def __dlpack_device__(self):
        return self.device


class Unversioned(Producer):
    def __dlpack__(self, *, stream=None):
        return super().__dlpack__(stream=stream)


class Streamless(Producer):
    def __dlpack__(self):
        return super().__dlpack__()


class Refusing(Producer):
    def __dlpack__(self, *, stream=None, max_version=None):
        if stream is not None:
            raise RuntimeError("no streams")
        return super().__dlpack__()


class Jax(Producer):
    """Stands for `jax.Array`."""


@pytest.fixture
def with_jax(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", types.SimpleNamespace(Array=Jax))


@contextlib.contextmanager
def gpu(platform="nvidia"):
    """Yields the plugin, whose `used` has the stream on which each call of `relu` has run."""
    with installed(platform) as plugin, providers_restored():
        plugin.used = []
        libc = infini.Library("libc", path="libc.so.6")
        link = infini.link("relu", platform=platform, slot=20, library=libc, symbol="int getpid()")
        link(lambda unused, stream: plugin.used.append(stream))
        yield plugin


def output(number=0, device_type="cuda"):
    return OnDevice(np.zeros(4, "f"), device_type, number)


@pytest.mark.parametrize("kind", [Producer, Unversioned])
@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize(
    ("name", "device_type", "default"),
    [("nvidia", CUDA, 1), ("nvidia", MANAGED, 1), ("amd", ROCM, 0)],
)
def test_each_call_tells_its_stream(name, device_type, default, number, kind):
    x, out = kind(device_type, number), output(number)
    with gpu(name) as plugin:
        ops.relu(x, out, **SLOT)
        assert set(x.told()) == {default}  # Planning reads it again.
        with plugin.stream(plugin.ExternalStream(40, number)):
            ops.relu(x, out, **SLOT)
            for stream in (None, 0, 2**47, np.int64(50)):
                ops.relu(x, out, stream=stream, **SLOT)
        assert plugin.used == [0, 40, 40, 0, 2**47, 50]
        assert list(dict.fromkeys(x.told())) == [40, default, 2**47, 50]
        for stream in (60, 70):
            ops.relu(out=out, **SLOT, **{"".join(["str", "eam"]): stream}, input=x)
        assert x.told()[-2:] == [60, 70]
        assert (x.devices, plugin.current_device()) == ({number}, 0)


@pytest.mark.parametrize(
    ("name", "device_type", "told"), [("nvidia", CUDA, [1, 2]), ("amd", ROCM, [0, 0])]
)
def test_the_legacy_and_per_thread_streams(name, device_type, told):
    x = Producer(device_type)
    with gpu(name):
        for stream in (1, 2):
            ops.relu(x, output(), stream=stream, **SLOT)
    assert x.told()[-2:] == told


@pytest.mark.parametrize("device_type", [CPU, PINNED])
def test_the_hosts_memory_has_no_stream(device_type):
    x = Producer(device_type)
    with gpu():
        assert ops.relu(x, stream=40).tolist() == [0, 1, 2, 3]
    assert set(x.told()) == {None}


def test_nor_has_a_device_for_which_the_standard_names_none():
    x = Producer(ONEAPI)
    with gpu("intel"), mock.patch.object(torch.cuda, "current_device", int):
        ops.relu(x, output(0, "xpu"), stream=40, **SLOT)
    assert set(x.told()) == {None}


def test_an_output_is_told_too():
    out = Producer()
    with gpu():
        ops.relu(output(), out, stream=40, **SLOT)
    assert set(out.told()) == {40}


def test_a_producer_that_names_no_device_is_asked_again():
    x = Unplaced()
    with gpu():
        ops.relu(x, output(), stream=40, **SLOT)
    assert x.told()[-2:] == [None, 40]


@pytest.mark.parametrize("kind", [Streamless, Refusing])
def test_the_call_follows_the_default_stream_for_a_producer_that_takes_none(kind):
    x, waits = kind(), set()
    with gpu() as plugin:

        def wrap(handle, device):
            stream = plugin.wrap(handle, device)
            stream.wait_stream = lambda other: waits.add((handle, other.cuda_stream))
            return stream

        plugin.ExternalStream = wrap
        for stream in (None, 0, 40):
            ops.relu(x, output(), stream=stream, **SLOT)
    assert (waits, plugin.used) == ({(40, 0)}, [0, 0, 40])


@pytest.mark.parametrize(
    ("kind", "told"), [(Producer, -1), (Streamless, None), (Refusing, None), (Jax, None)]
)
def test_a_stream_that_is_being_captured_waits_for_nothing(kind, told, with_jax):
    """The stand-in's streams cannot wait, so to ask that of one would raise."""
    x = kind()
    with gpu() as plugin:
        plugin.capturing.add(40)
        ops.relu(x, output(), stream=40, **SLOT)
        with plugin.stream(plugin.ExternalStream(40, 0)):
            ops.relu(x, output(), **SLOT)
            assert set(x.told()) == {told}
            if kind in (Producer, Jax):
                ops.relu(x, output(), stream=50, **SLOT)
                assert set(x.told()) == {50}


@pytest.mark.parametrize(("kind", "told"), [(Producer, -1), (Streamless, None), (Jax, 1)])
def test_reading_the_address_again_makes_no_other_stream_wait(kind, told, with_jax):
    """JAX is told the current stream, since with none it would make the host wait."""
    x = kind()
    with gpu():
        assert readers.address_of(x) == x.array.ctypes.data
    assert x.told() == [told]


@pytest.mark.parametrize("stream", ["40", 40.5, [40]])
def test_a_bad_stream_does_not_reach_the_producer(stream):
    x = Producer()
    with gpu(), pytest.raises((TypeError, ValueError), match=r"(?s)^relu: .*stream"):
        ops.relu(x, output(), stream=stream, **SLOT)
    assert set(x.told()) == {1}


def test_each_replay_tells_the_streams_of_its_calls():
    x, out = Producer(), output()
    with gpu() as plugin:
        with infini.record() as inner:
            for stream in (None, 50, None, 60):
                ops.relu(x, out, stream=stream, **SLOT)
        with infini.record() as outer:
            ops.relu(output(), out, stream=70, **SLOT)
            inner.replay()
        for recording in (inner, outer):
            for current in (30, 40):
                x.told()
                with plugin.stream(plugin.ExternalStream(current, 0)):
                    recording.replay()
                assert set(x.told()) == {current, 50, 60}
                assert plugin.used[-4:] == [current, 50, current, 60]


def test_run_calls_and_instances_tell_the_current_stream():
    x, out = Producer(), output()
    with gpu() as plugin:
        infini.prefer(20)
        try:
            instance = ops.Relu(x, out)
            for current in (30, 40):
                x.told()
                with plugin.stream(plugin.ExternalStream(current, 0)):
                    infini.run_calls([(ops.relu, x, out), (instance, x, out)])
                assert (set(x.told()), plugin.used[-2:]) == ({current}, [current] * 2)
        finally:
            infini.prefer()


def test_a_call_through_torch_copies_the_array_on_its_stream():
    x, copied_on = Producer(), []
    with gpu() as plugin:

        def wrap(running, view):
            copied_on.append(plugin.state()[1])
            return torch.ones(4)

        with mock.patch.object(torch_bridge.Running, "tensor", wrap):
            Binding(CONTRACTS["relu"], [x], {"stream": 40})
    assert x.told() == copied_on == [40]


@pytest.mark.on_device
@pytest.mark.parametrize("how", ["default", "current", "named", "replayed"])
@pytest.mark.parametrize("library", ["cupy", "jax"])
def test_a_call_follows_the_slow_work_of_another_library(platform, library, how, monkeypatch):
    if platform is platforms.CPU or platform.device_type != "cuda":
        pytest.skip("needs CUDA or ROCm")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip(library)
    if library == "jax" and (how == "replayed" or module.default_backend() != "gpu"):
        pytest.skip("a replay needs an array that changes, and JAX needs its GPU plugin")
    arrays = module.numpy if library == "jax" else module
    out, side = torch.zeros(4096, device="cuda"), torch.cuda.Stream()
    named = {"stream": side.cuda_stream} if how in ("named", "replayed") else {}

    with module.cuda.Stream(non_blocking=True) if library == "cupy" else contextlib.nullcontext():
        x, mean = arrays.zeros(4096, "float32"), arrays.full((4096, 4096), 2.0**-12, "float32")
        if how == "replayed":
            with infini.record() as recording:
                ops.relu(x, out, **named)
        for value in (1, 2, 3):  # The first round waits for compilers.
            torch.cuda.synchronize()
            slow = mean * value
            for _ in range(30):
                slow = slow @ mean
            if how == "replayed":
                x[:] = slow[0]
                recording.replay()
            else:
                x = slow[0] * 1
                with torch.cuda.stream(side if how == "current" else None):
                    ops.relu(x, out, **named)
            torch.cuda.synchronize()
            assert out.tolist() == [value * 2.0**-12] * 4096


@pytest.mark.on_device
def test_a_call_on_another_librarys_array_can_be_captured(platform):
    if platform is platforms.CPU or platform.device_type != "cuda":
        pytest.skip("needs CUDA or ROCm")
    x, out = pytest.importorskip("cupy").zeros(4096, "float32"), torch.zeros(4096, device="cuda")
    ops.relu(x, out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ops.relu(x, out)
    x.fill(3)
    torch.cuda.synchronize()
    graph.replay()
    assert out.tolist() == [3] * 4096
