"""Triton's own NVIDIA driver and launchers, above a `libcuda.so.1` that runs nothing.

`python -m tests.support.null_gpu` prints the host's time for some calls on it.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import re
import subprocess
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from infini import conformance, ops
from tests.support.accelerators import installed
from tests.support.operators import forget_plans

_CUDA = torch.cuda
_PARAMETER_TYPES = {"32": ctypes.c_int32, "64": ctypes.c_int64}


class _Launch(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint64 * 3),
        *((name, ctypes.c_uint64) for name in ("threads", "shared_memory", "stream", "function")),
        ("parameters", ctypes.POINTER(ctypes.c_void_p)),
    )


class Launched(NamedTuple):
    """What reached the driver."""

    code: Any
    """Triton's compiled kernel."""
    grid: tuple[int, ...]
    threads: int
    shared_memory: int
    device: int
    stream: int
    words: list[int]
    """The bits of each parameter that the PTX declares, as a signed integer."""

    @property
    def arguments(self):
        return {
            name: word for (name, _), word in zip(_declared(self.code), self.words, strict=False)
        }

    @property
    def assumed_aligned(self):
        return {name for name, is_aligned in _declared(self.code) if is_aligned}


@functools.cache
def _declared(code):
    """Each parameter's name in the kernel's IR, and whether it is taken for a multiple of 16."""
    line = re.search(r"tt\.func public .*", code.asm["ttir"])[0]
    return [(text.partition(":")[0], "divisibility = 16" in text) for text in line.split("%")[1:]]


@functools.cache
def _parameter_types(code):
    header = re.search(r"\.entry [^)]*", code.asm["ptx"])[0]
    return [_PARAMETER_TYPES[bits] for bits in re.findall(r"\.param \.[a-z](\d+)", header)]


def on_gpu(tensor, number=0):
    """A torch tensor that is on `cuda`, over an array's or a CPU tensor's memory."""
    tensor = conformance.to_torch(tensor) if isinstance(tensor, np.ndarray) else tensor
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    described = address_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(described + 8)[:] = 2, number
    with mock.patch.object(_CUDA, "_lazy_init"):
        return torch.utils.dlpack.from_dlpack(capsule)


def empty(*shape, dtype=torch.float32, skip=0, number=0):
    """It starts so many elements past an aligned address."""
    memory = torch.empty(int(np.prod(shape)) + skip, dtype=dtype)
    return on_gpu(memory[skip:].view(shape), number)


class Gpu:
    def __init__(self):
        import triton
        from triton.backends.nvidia import driver

        self._kept = contextlib.ExitStack()
        folder = self._kept.enter_context(tempfile.TemporaryDirectory())
        path, source = f"{folder}/libcuda.so.1", Path(__file__).with_name("libcuda.c")
        headers = Path(driver.__file__).with_name("include")
        flags = ["-shared", "-fPIC", "-O1", "-Wl,-soname,libcuda.so.1", f"-I{headers}"]
        subprocess.run(["cc", *flags, source, "-o", path], check=True)
        os.symlink(path, f"{folder}/libcuda.so")
        os.environ["TRITON_LIBCUDA_PATH"] = folder
        self._library = ctypes.CDLL(path)
        assert ctypes.CDLL("libcuda.so.1")._handle == self._library._handle, "a real one is loaded"
        self.status = ctypes.c_int.in_dll(self._library, "launch_status")

        self.plugin = self._kept.enter_context(installed("nvidia"))
        self.plugin.get_device_capability = lambda device: (9, 0)
        self.plugin.set_device = None
        self._kept.enter_context(mock.patch.object(torch, "empty", self._empty(torch.empty)))
        triton.runtime.driver.set_active(driver.CudaDriver())

        self._code, load = {}, triton.compiler.CompiledKernel._init_handles

        def load_and_note(code):
            load(code)
            self._code[code.function] = code

        triton.compiler.CompiledKernel._init_handles = load_and_note

    @staticmethod
    def _empty(real):
        def empty(*shape, device=None, **keywords):
            if str(device).startswith("cuda"):
                return on_gpu(
                    real(*shape, device="cpu", **keywords), torch.device(device).index or 0
                )
            return real(*shape, device=device, **keywords)

        return empty

    @property
    def loaded_kernels(self):
        return ctypes.c_uint64.in_dll(self._library, "loaded_kernels").value

    @contextlib.contextmanager
    def watching(self, on_launch=lambda launch: None):
        """Yields the list of launches, and checks that each got what its code assumes."""
        seen = []

        @ctypes.CFUNCTYPE(None, ctypes.POINTER(_Launch))
        def note(pointer):
            given = pointer.contents
            code = self._code[given.function]
            kinds = enumerate(_parameter_types(code))
            words = [kind.from_address(given.parameters[place]).value for place, kind in kinds]
            sizes = tuple(given.grid), given.threads, given.shared_memory
            seen.append(Launched(code, *sizes, self.plugin.current_device(), given.stream, words))
            on_launch(seen[-1])

        hook = ctypes.c_void_p.in_dll(self._library, "on_launch")
        hook.value = ctypes.cast(note, ctypes.c_void_p).value
        forget_plans()
        try:
            yield seen
        finally:
            hook.value = None
        for launch in seen:
            assert not [name for name in launch.assumed_aligned if launch.arguments[name] % 16]


gpu = functools.cache(Gpu)
"""Lasts as long as the process."""


def _timed_calls():
    x, y, out = (empty(1, 4096, dtype=torch.bfloat16) for _ in range(3))
    weight, table = empty(4096, dtype=x.dtype), empty(512, 4096, dtype=x.dtype)
    ids, wide = empty(1, dtype=torch.int64), empty(1, 8192, dtype=x.dtype)
    q, attended = (empty(1, 32, 1, 128, dtype=x.dtype) for _ in range(2))
    k = empty(1, 32, 4096, 128, dtype=x.dtype)
    angles = empty(512, 128, dtype=x.dtype)
    return {
        "add": lambda: ops.add(x, y, out),
        "add, with a stream": lambda: ops.add(x, y, out, stream=40),
        "silu_and_mul": lambda: ops.silu_and_mul(wide, out),
        "rms_norm": lambda: ops.rms_norm(x, weight, 1e-6, out),
        "embedding": lambda: ops.embedding(ids, table, out),
        "rotary_embedding": lambda: ops.rotary_embedding(ids, x, y, angles, 128, True),
        "attention, decode": lambda: ops.scaled_dot_product_attention(q, k, k, out=attended),
    }


def main():
    import triton

    null = gpu()
    # torch's own function is several deep. What it calls in C is replaced by other C.
    null.plugin.current_device = _CUDA.current_device
    _CUDA._initialized, _CUDA._is_in_bad_fork, torch._C._cuda_getDevice = True, bool, int
    torch._C._cuda_getCurrentRawStream = [0].__getitem__
    # So is the allocator, by the CPU's.
    scratch = functools.partial(torch.ones(1).new_empty, dtype=torch.uint8)
    from infini.backends.triton import device

    device.allocator = lambda place, size: functools.partial(scratch, size)
    print(f"torch {torch.__version__}, triton {triton.__version__}")
    print(f"{'':<20}{'launches':>9}{'µs a call':>11}{'µs a launch':>13}")
    calls, counts, best = _timed_calls(), {}, {}
    for label, call in calls.items():
        with null.watching() as seen:
            call()
        counts[label] = len(seen)
    for _, (label, call) in itertools.product(range(50), calls.items()):
        microseconds = 1e3 * timeit.timeit(call, number=1000, timer=time.thread_time)
        best[label] = min(best.get(label, microseconds), microseconds)
    for label, count in counts.items():
        print(f"{label:<20}{count:>9}{best[label]:>11.1f}{best[label] / count:>13.1f}")


if __name__ == "__main__":
    main()
