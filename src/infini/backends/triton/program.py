"""What a planner builds: launches that run in order on one stream, and their scratch memory."""

import ctypes
import functools
import os
import struct
import warnings
from collections.abc import Callable
from typing import Any

import torch
import triton

from infini.backends.triton import device
from infini.backends.triton.language import INTERPRETED
from infini.backends.triton.launch import Computed, Launch
from infini.core import dtypes, platforms
from infini.core.dtypes import DType
from infini.core.errors import CompileFailed, Declined
from infini.core.integers import as_int64, ceil_div
from infini.core.tensor import Argument, Library, Number, Shape, Tensor, dense_strides
from infini.dispatch import torch_bridge
from infini.dispatch.call import Call
from infini.runtime.plan import Operands, Work

_SCRATCH_ALIGNMENT = 256
_FAILURES: dict[object, str] = {}
"""Triton would try a failed compile again for every new plan."""
_WARNED: set[object] = set()


def exactly(number: Number, dtype: DType) -> Computed:
    """A number as `dtype`, widened. The parameter is a varying `tl.int64`, for `from_bits`."""
    if not dtype.is_float:
        return Computed(number, lambda value: as_int64(int(value)))
    if dtype is dtypes.float64:
        return Computed(number, lambda value: struct.unpack("q", struct.pack("d", value))[0])
    # Unlike the standard format, the native one rounds an overflow to infinity.
    return Computed(number, lambda value: struct.unpack("i", struct.pack("f", value))[0])


class Program:
    def __init__(self, call: Call) -> None:
        self.limits = device.limits(call)
        self.steps: list[Callable[[Operands], None]] = []
        self._device, self._platform = call.device, call.platform
        # A running call appends the scratch memory to its operands.
        self._scratch = Argument(-1, Library.TORCH, call.device, 0, True)
        self._scratch.name = "scratch"
        self._scratch_size = 0

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def launch(
        self,
        kernel: Any,
        tasks: int,
        /,
        *,
        warps: int = 4,
        stages: int = 0,
        fuses: bool = True,
        **arguments: Any,
    ) -> None:
        """Runs `tasks` programs of a `language.kernel`, each of which asks `this_task` which it is.

        A `Tensor` arrives as a pointer, a `Number` as a float32, a `Computed` as its result and a
        `DType` as Triton's. These parameters are filled in:

        - `first_task`, since a platform may need several launches for so many programs;
        - `INDEX`, the integer type in which offsets into these tensors must be computed;
        - each `<tensor>_stride<axis>`, which is `None` if the tensor is.

        Unless it `fuses`, a product is rounded before it is added, as in the interpreter.
        """
        for tensor in arguments.values():
            if isinstance(tensor, Tensor):
                self._check(tensor)
        allowed = self.limits.warps
        warps = max([count for count in allowed if count <= warps], default=allowed[0])
        options = {"num_warps": warps, "enable_fp_fusion": fuses}
        if stages:
            options["num_stages"] = stages
        if tasks:
            self.steps.append(Launch(kernel, tasks, arguments, options, self.limits))

    def _check(self, tensor: Tensor) -> None:
        if tensor.dtype.name in self.limits.lacks or tensor.dtype.name.startswith("complex"):
            raise Declined(f"kernels cannot use `{tensor.name}` as {tensor.dtype} here")
        if tensor.argument.device != self._device:
            raise Declined(f"`{tensor.name}` is on {tensor.argument.device}")

    def through_torch(self, function: Callable[..., object], *arguments: object) -> None:
        """Calls `function` with torch tensors, numbers and dtypes for their descriptions."""
        torch_bridge.require_wrappable(self._platform, arguments)

        def step(operands: Operands) -> None:
            with torch._C._InferenceMode(True), torch._C._DisableAutocast():
                running = torch_bridge.Running(operands)
                function(*map(running.value, arguments))
                running.write_back()

        self.steps.append(step)

    def buffer(self, dtype: DType, shape: Shape) -> Tensor:
        """Dense, uninitialised memory that lasts for one call."""
        tensor = Tensor(self._scratch, dtype, shape, dense_strides(shape), self._scratch_size)
        size = ceil_div(max(tensor.size, 1) * dtype.size, _SCRATCH_ALIGNMENT)
        self._scratch_size += size * _SCRATCH_ALIGNMENT
        return tensor

    def on_device(self, tensor: Tensor) -> Tensor:
        """The tensor, or a copy of it if it is on the host."""
        if tensor.argument.device == self._device:
            return tensor
        copy = self.buffer(tensor.dtype, tensor.shape)
        self.through_torch(functools.partial(_upload, self._device.type), copy, tensor)
        return copy

    def work(self, call: Call) -> Work:
        """Compiles the kernels, so that a failure can still decline the call."""
        if INTERPRETED.value:
            _require_host_memory(call)
        elif self.launches:
            with torch_bridge.on_stream(call.device, None):
                _require_driver(call)
                for launch in self.launches:
                    _compile(launch, call)
        steps, size, verify = self.steps, self._scratch_size, call.verifier()
        guard, place = torch_bridge.stream_guard(call), str(call.device)

        def run(operands: Operands) -> None:
            verify(operands)
            with guard(operands):
                if size:
                    operands = (*operands, torch.empty(size, dtype=torch.uint8, device=place))
                for step in steps:
                    step(operands)

        return Work(function=run)


def _upload(device_type: str, to: torch.Tensor, source: torch.Tensor) -> None:
    """Goes through pinned memory of its own. A copy from pageable memory may wait for the stream,
    and one from the caller's pinned memory would read it after the call has returned."""
    is_capturing = getattr(getattr(torch, device_type), "is_current_stream_capturing", None)
    # A graph would outlive that memory, and the interpreter's device may be unable to pin any.
    if not (INTERPRETED.value or (is_capturing and is_capturing())):
        source = torch.empty(source.shape, dtype=source.dtype, pin_memory=True).copy_(source)
    to.copy_(source, non_blocking=not INTERPRETED.value)


def _require_host_memory(call: Call) -> None:
    """The interpreter would crash on an address that only the device can reach."""
    tensor = next((x for x in call.tensors if x.size and x.argument.device == call.device), None)
    if call.device == platforms.HOST or tensor is None:
        return
    reading, writing = os.pipe()
    try:
        os.write(writing, (ctypes.c_char * 1).from_address(tensor.argument.address))
    except OSError:
        raise Declined(f"Triton's interpreter cannot reach the memory of {call.device}") from None
    finally:
        os.close(reading)
        os.close(writing)


def _require_driver(call: Call) -> None:
    """Triton has one driver in a process, which may be another chip's."""
    try:
        driver = triton.runtime.driver.active
        ask = getattr(driver, "get_active_torch_device", None)  # Older forks lack it.
        served = ask().type if ask else call.device.type
        if served == call.device.type:
            return
        cause = f"its driver is for {served}"
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
    reason = f"Triton has no back end for {call.device.type}: {cause}"
    if platforms.has_limits(call.platform):
        _warn_once(call, call.platform, reason)
    raise Declined(reason)


def _compile(launch: Launch, call: Call) -> None:
    kernel, variant = launch.kernel, (call.device, launch.variant())
    if variant not in _FAILURES:
        try:
            launch.compile()
            return
        except Exception as error:
            while isinstance(error.__cause__, Exception):
                error = error.__cause__
            _FAILURES[variant] = f"{type(error).__name__}: {error}"
    reason = f"Triton cannot compile {kernel.__name__} for {call.device}: {_FAILURES[variant]}"
    _warn_once(call, kernel, reason)
    raise CompileFailed(reason)


def _warn_once(call: Call, subject: object, reason: str) -> None:
    if call.slot is None and subject not in _WARNED:
        _WARNED.add(subject)
        warnings.warn(f"{call.name} falls back to PyTorch. {reason}", RuntimeWarning, stacklevel=1)
