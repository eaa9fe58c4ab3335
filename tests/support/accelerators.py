"""Stand-ins for the vendors' torch plugins, with the quirks of their streams."""

import contextlib
import importlib
import sys
import textwrap
import time
import types
from importlib.machinery import ModuleSpec
from unittest import mock

import torch

from infini.core import platforms
from tests.support.operators import forget_plans

POOL_STREAM = 999
_SIGNS = {
    "iluvatar": [(torch, "corex", True)],
    "metax": [(torch.version, "maca", "3.8")],
    "hygon": [(torch, "__hcu_version__", "26.04"), (torch.version, "hip", "6.3")],
    "amd": [(torch.version, "hip", "6.3")],
}
_DEFAULT_HANDLES = {"mlu": 2, "npu": 77, "xpu": 88}


class Plugin:
    """`torch.cuda` or one of its imitators, with two devices. It cannot wait for them."""

    def __init__(self, device_type):
        self._type, self._device = device_type, 0
        self._attribute = "sycl_queue" if device_type == "xpu" else f"{device_type}_stream"
        self._current = [self._default(number) for number in range(2)]
        self.capturing = set()
        """The handles of the streams on which a graph is being captured."""
        if device_type == "xpu":  # It has no default stream.
            self.get_stream_from_external = self.wrap
        else:
            self.default_stream, self.ExternalStream = self._default, self.wrap

    def _stream(self, handle, device):
        return types.SimpleNamespace(device=device, **{self._attribute: handle})

    def raw_stream(self, device):
        return getattr(self._current[device], self._attribute)

    def state(self):
        """The current device, and the handle of its current stream."""
        return self._device, self.raw_stream(self._device)

    def is_current_stream_capturing(self):
        return self.raw_stream(self._device) in self.capturing

    def is_available(self):
        return True

    def device_count(self):
        return 2

    def current_device(self):
        return self._device

    def current_stream(self, device):
        return self._current[device]

    def _default(self, device):
        return self._stream(_DEFAULT_HANDLES.get(self._type, 0), device)

    def wrap(self, handle, device):
        return self._stream(handle or POOL_STREAM, device)

    @contextlib.contextmanager
    def device(self, number):
        with mock.patch.object(self, "_device", number):
            yield

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._current[stream.device] = self._current[stream.device], stream
        try:
            yield
        finally:
            self._current[stream.device] = before


@contextlib.contextmanager
def installed(name):
    """Makes torch look like the platform's build, and no other's. Yields its device module."""
    row = platforms.PLATFORMS[name]
    plugin = Plugin(row.device_type)
    with contextlib.ExitStack() as stack:
        stack.callback(forget_plans)
        stack.callback(platforms.forget)
        plain = [(torch, "corex", False), (torch.version, "maca", 0), (torch.version, "hip", None)]
        for owner, sign, value in [*plain, *_SIGNS.get(name, []), (torch, row.device_type, plugin)]:
            stack.enter_context(mock.patch.object(owner, sign, value, create=True))
        if row.device_type in ("cuda", "xpu"):
            getter = f"_{row.device_type}_getCurrentRawStream"
            stack.enter_context(mock.patch.object(torch._C, getter, plugin.raw_stream, create=True))
        if row.plugin and row.plugin not in sys.modules:
            sys.modules[row.plugin] = types.ModuleType(row.plugin)
            sys.modules[row.plugin].__spec__ = ModuleSpec(row.plugin, None)
            stack.callback(sys.modules.pop, row.plugin)
            if name == "ascend":  # `torch_npu.py` has tensors on which to try this.
                sys.modules[row.plugin]._C = mock.Mock(["_construct_storage_from_data_pointer"])
        platforms.forget()
        yield plugin


def add_package(folder, entry_points, **modules):
    """Installs a distribution in `folder`. `entry_points` has each group's lines."""
    info = folder / f"package{len(list(folder.glob('*.dist-info')))}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {info.name.partition('-')[0]}\nVersion: 1\n")
    sections = [f"[{group}]\n{lines}\n" for group, lines in entry_points.items()]
    (info / "entry_points.txt").write_text("".join(sections))
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
    importlib.invalidate_caches()


class OnDevice:
    """An array's memory, passed off as an accelerator's."""

    def __init__(self, array, device_type="cuda", number=0):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype.name
        self.device = types.SimpleNamespace(type=device_type, index=number)

    def data_ptr(self):
        return self.array.ctypes.data

    def stride(self):
        return [step // self.array.itemsize for step in self.array.strides]


class Event:
    """A device timer for work that is done by the time that its call returns."""

    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self._seconds = time.perf_counter()

    def elapsed_time(self, end):
        return 1e3 * (end._seconds - self._seconds)
