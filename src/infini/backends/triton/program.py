"""Defines `Program`, which a planner builds: launches in order on a stream, with scratch memory."""

import functools
import struct
import warnings
from collections.abc import Callable
from typing import Any

import torch

from infini.backends.triton import device
from infini.backends.triton.compiled import CompiledLaunch, DirectLaunch, compile_launch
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

WORD = 4
_SCRATCH_ALIGNMENT = 256
_FAILURES: dict[object, str] = {}
"""The error of each kernel variant that failed to compile.

Without this record, Triton would retry the compile for every new plan.
"""
_WARNED: set[object] = set()


def exactly(number: Number, dtype: DType) -> Computed:
    """Returns a kernel argument that passes `number` as an integer, for `from_bits` to decode.

    A float is passed as the bits of a float64 if `dtype` is float64, and otherwise of a float32.
    The kernel must declare the parameter as a varying `tl.int64`.
    """
    if not dtype.is_float:
        return Computed(number, lambda value: as_int64(int(value)))
    # `struct`'s native format rounds an overflow to infinity, where its standard format raises.
    real, whole = ("d", "q") if dtype is dtypes.float64 else ("f", "i")
    pack, unpack = struct.Struct(real).pack, struct.Struct(whole).unpack
    return Computed(number, lambda value: unpack(pack(value))[0])


class Program:
    def __init__(self, call: Call, realigns: bool = False) -> None:
        self.limits = device.limits(call)
        self.read_by_words: list[Tensor] = []
        """The byte tensors whose address must be a multiple of `WORD`, or else a GPU faults."""
        self.realigns = realigns
        """Whether to copy those tensors first, for the calls in which they are misaligned."""
        self.steps: list[Callable[[Operands], None]] = []
        self._device, self._platform = call.device, call.platform
        # The scratch memory is operand -1, because each call appends it to its operands.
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
        """Plans `tasks` programs of a `language.kernel`. Each gets its index from `this_task`.

        The kernel receives a `Tensor` as a pointer, a `Number` as a float32, a `Computed` as its
        result, and a `DType` as Triton's dtype. These parameters are filled in automatically:

        - `first_task`, since a platform may need several launches for so many programs;
        - `INDEX`, the integer type in which offsets into these tensors must be computed;
        - each `<tensor>_stride<axis>`, which is `None` if the tensor is.

        If `fuses` is false, the compiler forms no FMAs, so a product is rounded before it is added,
        as in the interpreter.
        """
        for tensor in arguments.values():
            if isinstance(tensor, Tensor):
                self._check(tensor)
        options = {"num_warps": self.limits.fitting_warps(warps), "enable_fp_fusion": fuses}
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
        """Plans a call of `function`, with each argument turned into its torch tensor or value."""
        torch_bridge.require_wrappable(self._platform, arguments)

        def step(operands: Operands) -> None:
            with torch._C._InferenceMode(True), torch._C._DisableAutocast():
                running = torch_bridge.Running(operands)
                function(*map(running.value, arguments))
                running.write_back()

        self.steps.append(step)

    def buffer(self, dtype: DType, shape: Shape) -> Tensor:
        """Reserves a dense, uninitialised scratch tensor that lasts for one call."""
        tensor = Tensor(self._scratch, dtype, shape, dense_strides(shape), self._scratch_size)
        size = ceil_div(max(tensor.size, 1) * dtype.size, _SCRATCH_ALIGNMENT)
        self._scratch_size += size * _SCRATCH_ALIGNMENT
        return tensor

    def on_device(self, tensor: Tensor) -> Tensor:
        """Returns the tensor if it is on the call's device, and otherwise a copy on that device."""
        if tensor.argument.device == self._device:
            return tensor
        copy = self.buffer(tensor.dtype, tensor.shape)
        self.through_torch(functools.partial(_upload, self._device.type), copy, tensor)
        return copy

    def work(self, call: Call, warns: bool = True) -> Work:
        """Compiles the kernels, and returns the work that runs the steps.

        Compiling happens now so that a failure can still decline the call. If `warns` is true, a
        failure also warns that the call falls back to PyTorch.
        """
        steps = self.steps
        if INTERPRETED.value:
            device.require_host_memory(call)
        elif self.launches:
            with torch_bridge.on_stream(call.device, None):
                require_driver(call)
                steps = [_compile(x, call, warns) if isinstance(x, Launch) else x for x in steps]
        size, verify, guard = self._scratch_size, call.verifier(), torch_bridge.stream_guard(call)
        scratch = device.allocator(call.device, size) if size else None

        def run(operands: Operands) -> None:
            verify(operands)
            with guard(operands):
                if scratch:
                    operands = (*operands, scratch())
                for step in steps:
                    step(operands)

        direct = [step for step in steps if isinstance(step, DirectLaunch)]
        is_direct = bool(steps) and len(direct) == len(steps)
        return Work(function=_unguarded(call, direct, scratch, run) if is_direct else run)


def _unguarded(
    call: Call,
    launches: list[DirectLaunch],
    scratch: Callable[[], torch.Tensor] | None,
    guarded: Callable[[Operands], None],
) -> Callable[[Operands], None]:
    """Returns a function that starts the launches without switching torch's current stream.

    Switching costs more than a launch, and only torch's allocator needs it. Calls that do need a
    switch of stream or device go through `guarded`.
    """
    current_device, number = getattr(torch, call.device.type).current_device, call.device.number
    current_stream, named = torch_bridge.stream_reader(call.device), call.stream
    starts = [launch.start for launch in launches]

    def run(operands: Operands) -> None:
        if current_device() != number:
            return guarded(operands)
        if named is None:
            stream = current_stream()
        else:
            stream = int(named.read(operands))
            if not 0 <= stream < 2**63 or (scratch and stream != current_stream()):
                return guarded(operands)
        if scratch:
            operands = (*operands, scratch())
        for start in starts:
            start(operands, stream)
        return None

    return run


def _upload(device_type: str, to: torch.Tensor, source: torch.Tensor) -> None:
    """Copies a host tensor to the device through a new pinned buffer.

    A copy from pageable memory may wait for the stream, and a copy from the caller's pinned memory
    would read that memory after the call has returned.
    """
    # A captured graph would outlive the buffer, and the interpreter's device may be unable to pin.
    if not (INTERPRETED.value or device.is_capturing(device_type)):
        pinned = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
        source = pinned.copy_(source)
    to.copy_(source, non_blocking=not INTERPRETED.value)


def require_driver(call: Call) -> None:
    if cause := device.why_unserved(call.device.type):
        reason = f"Triton has no working back end for {call.device.type}: {cause}"
        if platforms.has_limits(call.platform):
            _warn_once(call, call.platform, reason)
        raise Declined(reason)


def _compile(launch: Launch, call: Call, warns: bool) -> CompiledLaunch:
    kernel, variant = launch.kernel, (call.device, launch.variant())
    if (failure := _FAILURES.get(variant)) is None:
        is_capturing = device.is_capturing(call.device.type)
        try:
            return compile_launch(launch, call, is_capturing)
        except Exception as error:
            while isinstance(error.__cause__, Exception):
                error = error.__cause__
            failure = f"{type(error).__name__}: {error}"
        if not is_capturing:  # A driver may refuse to load code only while the capture lasts.
            _FAILURES[variant] = failure
    reason = f"Triton cannot compile {kernel.__name__} for {call.device}: {failure}"
    if warns:
        _warn_once(call, kernel, reason)
    raise CompileFailed(reason)


def _warn_once(call: Call, subject: object, reason: str) -> None:
    if call.slot is None and subject not in _WARNED:
        _WARNED.add(subject)
        warnings.warn(f"{call.name} falls back to PyTorch. {reason}", RuntimeWarning, stacklevel=1)
