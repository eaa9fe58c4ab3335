"""Kernel launches on a device, compiled at planning time for any addresses and quick to start."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import triton

from infini.backends.triton.launch import ALIGNMENT, Launch, Pointer
from infini.core.tensor import Library
from infini.dispatch import torch_bridge
from infini.dispatch.call import Call
from infini.runtime import readers
from infini.runtime.plan import Operands

_KNOWN_VERSIONS = ("3.6.", "3.7.", "3.8.", "3.9.")
"""The Triton versions whose `JITFunction.run` calls a launcher as `DirectLaunch.start` does."""
_KNOWN_LAUNCHERS = {
    "nvidia": "triton.backends.nvidia.driver",
    "amd": "triton.backends.amd.driver",
}
"""The modules of upstream Triton's launchers, which accept an int as a pointer.

A vendor's fork of Triton runs under another platform name.
"""
_STREAM, _CODE, _OWN = 3, slice(4, 6), 9
"""Where a launcher takes the stream, the compiled code and the kernel's first argument."""


class Form(NamedTuple):
    """A kernel compiled on the assumption that the tensors at positions `aligned` are aligned."""

    aligned: frozenset[int]
    kernel: Any
    compiled: Any


def compile_launch(launch: Launch, call: Call, is_capturing: bool) -> "CompiledLaunch":
    """Compiles every form of the kernel that calls of this plan can need.

    A plan serves any addresses, and a later call must not compile. So one form assumes aligned
    tensors and one assumes nothing. If the planned call has both aligned and unaligned tensors, a
    third form matches that call.
    """
    usual = launch.aligned_places()
    # Graph capture skips the third form. That form only adds speed, and has not been compiled if
    # the shape was warmed up with other addresses.
    own = usual if is_capturing else launch.aligned_places(as_planned=True)
    forms = [
        Form(aligned, launch.assuming(aligned), launch.compile(aligned))
        for aligned in dict.fromkeys([usual, own, frozenset[int]()])
    ]
    is_direct = (
        triton.__version__.startswith(_KNOWN_VERSIONS)
        and type(forms[0].compiled.run).__module__ == _KNOWN_LAUNCHERS.get(call.platform.name)
        and has_fixed_signature(launch)
    )
    return DirectLaunch(launch, forms, call) if is_direct else CompiledLaunch(launch, forms)


def has_fixed_signature(launch: Launch) -> bool:
    """Whether the launch fits one grid, and Triton specialises on none of its per-call numbers."""
    for place, computed in launch.numbers:
        parameter = launch.kernel.params[place]
        is_specialised = not (parameter.do_not_specialize or isinstance(computed.example, float))
        if parameter.is_constexpr or is_specialised:
            return False
    return launch.tasks <= launch.max_programs


class CompiledLaunch:
    """Launches through `JITFunction.run`, which looks the compiled code up in Triton's cache."""

    def __init__(self, launch: Launch, forms: list[Form]) -> None:
        self._launch, self._forms = launch, forms

    def _form_for(self, addresses: Mapping[int, int] | Sequence[Any]) -> Form:
        for form in self._forms[:-1]:
            if not any(addresses[place] % ALIGNMENT for place in form.aligned):
                return form
        return self._forms[-1]

    def __call__(self, operands: Operands) -> None:
        values = self._launch.filled_in(operands, Pointer)
        form = self._form_for({at: values[at].address for at in self._forms[0].aligned})
        self._launch.run(form.kernel, values, self._launch.options)


class DirectLaunch(CompiledLaunch):
    """Calls the compiled kernel's launcher directly, with an argument list built in advance."""

    def __init__(self, launch: Launch, forms: list[Form], call: Call) -> None:
        super().__init__(launch, forms)
        self._device, self._current_stream = call.device, torch_bridge.stream_reader(call.device)
        self._knobs, usual = triton.knobs.runtime, forms[0].compiled
        self._launcher = usual.run
        # The kernel's own arguments follow the grid, the stream, the code, and `None`s for hooks.
        self._values = [launch.tasks, 1, 1, 0, usual.function, usual.packed_metadata, *[None] * 3]
        self._values += [0 if isinstance(value, Pointer) else value for value in launch.values]
        self._addresses = [
            (
                _OWN + place,
                tensor.argument.operand,
                tensor.argument.library == Library.TORCH,
                tensor.offset,
                place in forms[0].aligned,
            )
            for place, tensor, _ in launch.addresses
        ]
        # Triton types an unannotated int as 32 bits if the example fits, and the launcher may then
        # truncate a larger value.
        self._numbers = [
            (
                _OWN + place,
                computed.number.read,
                computed.convert,
                isinstance(computed.example, int) and not launch.kernel.params[place].annotation,
            )
            for place, computed in launch.numbers
        ]

    def __call__(self, operands: Operands) -> None:
        self.start(operands, self._current_stream())

    def start(self, operands: Operands, stream: int) -> None:
        """Launches the kernel on the stream with this raw handle. The device must be current."""
        # Each hook is a chain of calls, unless a profiler replaced it with a function or `None`.
        before, after = self._knobs.launch_enter_hook, self._knobs.launch_exit_hook
        if getattr(before, "calls", before) or getattr(after, "calls", after):
            return self._leave_to_triton(operands, stream)
        values, launcher, is_usual = self._values.copy(), self._launcher, True
        values[_STREAM] = stream
        for place, operand, is_torch, offset, needs_alignment in self._addresses:
            source = operands[operand]
            address = source.data_ptr() if is_torch else readers.address_of(source)
            values[place] = address + offset if offset else address
            if needs_alignment and address % ALIGNMENT:
                is_usual = False
        for place, read, convert, is_narrow in self._numbers:
            values[place] = number = convert(read(operands))
            if is_narrow and not -(2**31) <= number < 2**31:
                return self._leave_to_triton(operands, stream)
        if not is_usual:
            code = self._form_for(values[_OWN:]).compiled
            launcher, values[_CODE] = code.run, (code.function, code.packed_metadata)
        launcher(*values)
        return None

    def _leave_to_triton(self, operands: Operands, stream: int) -> None:
        with torch_bridge.on_stream(self._device, stream):
            super().__call__(operands)
