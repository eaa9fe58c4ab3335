"""Runs an ATen overload so that it cannot resize the caller's tensors or replace their storage.

ATen resizes an output of the wrong shape, and some kernels use outputs as scratch space or assume
that they are contiguous. So results go into new tensors, and are copied out once every shape has
been checked. If the first call shows that a plan's outputs have exactly the layout that ATen would
allocate, later calls of a well-behaved operator skip the copy.
"""

from collections.abc import Callable
from typing import Any

import torch

from infini.backends.aten.derived import exceptions, scalars
from infini.backends.aten.derived.forms import Form, Style, public_name, visible_arguments
from infini.contracts import checks
from infini.core.contract import Arguments
from infini.core.errors import InvalidArgument
from infini.core.tensor import Number, Tensor
from infini.dispatch import torch_bridge
from infini.dispatch.call import Call
from infini.dispatch.torch_bridge import Running

Reader = Callable[[Running], Any]
_ATEN_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, OverflowError)


class Execution:
    def __init__(
        self, call: Call, form: Form, arguments: Arguments, device: str, may_write_directly: bool
    ) -> None:
        self._name = call.name
        self._overload = form.overload
        self._whole_tensors = call.tensors
        self._device = torch.device(device)
        self._constants = {argument.name: None for argument in form.overload._schema.arguments}
        self._inputs: list[tuple[str, Reader]] = []
        self._stand_ins: list[tuple[str, Tensor, Reader]] = []
        """Each entry is (ATen's name, written tensor, function that makes its substitute)."""
        self._returned: list[Tensor] = []
        if form.style is Style.FUNCTIONAL:
            self._returned = [arguments[p.name] for p in form.signature if p.type == "out"]

        for argument in visible_arguments(form.overload):
            name, value = argument.name, arguments[public_name(argument)]
            if form.style is Style.ON_A_COPY and name == "self":
                self._stand_ins.append((name, arguments["out"], _copy_of_input(arguments)))
            elif isinstance(value, Tensor) and value.argument.is_written:
                self._stand_ins.append((name, value, self._stand_in(value)))
            elif isinstance(value, Number):
                convert = scalars.converter(call, name) if "number" in str(argument.type) else float
                self._inputs.append((name, _number(value, convert)))
            elif isinstance(value, Tensor) and value not in call.tensors:
                # This tensor is a view that a translation made, not one of the caller's own.
                self._inputs.append((name, self._reader(value)))
            elif reader := _tensors(value):
                if name == exceptions.MASKS.get(call.name):
                    reader = _bytes_as_bool(reader)
                is_dense = call.name in exceptions.NEED_DENSE_INPUTS
                self._inputs.append((name, _dense(reader) if is_dense else reader))
            else:
                self._constants[name] = Running(()).value(value)

        self._may_write_directly = may_write_directly and form.style in (Style.OUT, Style.IN_PLACE)
        self._outputs: list[tuple[str, Reader]] | None = None
        """The caller's own outputs, once it is known that ATen can safely write into them."""

    def _reader(self, tensor: Tensor) -> Reader:
        if tensor in self._whole_tensors:
            return torch_bridge.reader(tensor)
        return lambda running: running.tensor(tensor)

    def _stand_in(self, written: Tensor) -> Reader:
        if written.argument.is_read:
            dense = torch.contiguous_format
            return lambda running: running.tensor(written).clone(memory_format=dense)
        dtype, device = torch_bridge.torch_dtype(written.dtype), self._device
        if dtype is torch.uint8 and self._name in exceptions.NEED_BOOL_OUTPUTS:
            dtype = torch.bool
        return lambda running: torch.empty(0, dtype=dtype, device=device)

    def __call__(self, running: Running) -> None:
        arguments = self._constants.copy()
        try:
            for name, read in self._inputs:
                arguments[name] = read(running)
            if self._outputs is None:
                self._run_and_copy(running, arguments)
            else:
                for name, read in self._outputs:
                    arguments[name] = read(running)
                self._overload(**arguments)
        except InvalidArgument as refusal:
            raise refusal.for_operator(self._name) from None
        except _ATEN_ERRORS as error:
            kind = type(error) if isinstance(error, RuntimeError) else RuntimeError
            raise kind(f"{self._name}: {error}") from None

    def rehearse(self, running: Running) -> None:
        """Runs ATen and checks its results without copying them out. Errors propagate unchanged."""
        arguments = self._constants | {name: read(running) for name, read in self._inputs}
        if "generator" in arguments and self._device.type == "cpu":
            arguments["generator"] = torch.Generator()  # The global generator must not advance.
        self._results(running, arguments)

    def _results(self, running: Running, arguments: Arguments) -> list[tuple[Tensor, torch.Tensor]]:
        results = []
        for name, output, make in self._stand_ins:
            arguments[name] = stand_in = make(running)
            results.append((output, stand_in))
        returned = self._overload(**arguments)
        if self._returned:
            returned = returned if isinstance(returned, tuple) else (returned,)
            results += zip(self._returned, returned, strict=True)
        return [pair for pair in results if self._is_delivered(*pair)]

    def _run_and_copy(self, running: Running, arguments: Arguments) -> None:
        results = self._results(running, arguments)
        for output, result in results:
            self._reader(output)(running).copy_(result)
        if self._may_write_directly:
            self._may_write_directly = False
            if all(_has_same_layout(*pair) for pair in results):
                self._outputs = [(n, self._reader(out)) for n, out, _ in self._stand_ins]

    def _is_delivered(self, output: Tensor, result: torch.Tensor) -> bool:
        """Whether `result` should be copied to `output`. Raises if the output cannot hold it."""
        if result.shape == (0,) and output.name in exceptions.SPARE_OUTPUTS.get(self._name, ()):
            return False
        if result.shape != output.shape:
            checks.refuse(output.name, f"shape {tuple(result.shape)}", output.shape)
        if self._returned and not torch.can_cast(
            result.dtype, torch_bridge.torch_dtype(output.dtype)
        ):
            wanted = str(result.dtype).removeprefix("torch.")
            checks.refuse(output.name, f"the dtype {wanted}", output.dtype, TypeError)
        return True


def _has_same_layout(output: Tensor, result: torch.Tensor) -> bool:
    if result.dtype is not torch_bridge.torch_dtype(output.dtype):
        return False
    steps = zip(output.shape, output.strides, result.stride(), strict=True)
    return all(count == 1 or first == second for count, first, second in steps)


def _copy_of_input(arguments: Arguments) -> Reader:
    input, out, mask = arguments["input"], arguments["out"], arguments.get("mask")
    shape = (mask and checks.broadcast(input.shape, mask.shape)) or input.shape
    checks.shape(out, shape)
    read, dtype = torch_bridge.reader(input), torch_bridge.torch_dtype(out.dtype)
    dense = torch.contiguous_format
    return lambda running: read(running).expand(shape).to(dtype, copy=True, memory_format=dense)


def _tensors(value: object) -> Reader | None:
    if isinstance(value, Tensor):
        return torch_bridge.reader(value)
    if isinstance(value, tuple) and any(isinstance(item, Tensor) for item in value):
        readers = [item and torch_bridge.reader(item) for item in value]
        return lambda running: [read and read(running) for read in readers]
    return None


def _dense(read: Reader) -> Reader:
    return lambda running: read(running).contiguous()


def _bytes_as_bool(read: Reader) -> Reader:
    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(convert, value))
        return value.bool() if value is not None and value.dtype is torch.uint8 else value

    return lambda running: convert(read(running))


def _number(number: Number, convert: Callable[[float], float]) -> Reader:
    return lambda running: convert(number.read(running.operands))
