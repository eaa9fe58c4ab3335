"""A call being planned: its arguments bound to a contract and checked."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from numpy.typing import NDArray

from infini.core import platforms
from infini.core.contract import Arguments, Contract, Rule, call_by_name
from infini.core.errors import InvalidArgument
from infini.core.signatures import Match, Parameter
from infini.core.tensor import Argument, Integer, Library, Number, Tensor, Unreadable, constant
from infini.dispatch import overlap
from infini.runtime import readers

_MAX_ELEMENTS = 2**48
"""The limit on a tensor's size, which is more than an address space holds. A broadcast view can be
larger, and reading it would never finish."""
_SMALL_OUTPUT = 2**20
"""An output with up to this many elements is allocated directly, without a Python wrapper."""


class Call:
    """A call that is bound to its contract and checked.

    `arguments` maps each parameter's name to a `Tensor`, a `Number`, a tuple or a plain value. It
    also holds the parameters of the operator's other overloads, with their implied values.
    """

    def __init__(
        self, contract: Contract, match: Match, values: Sequence[Any], operand_count: int
    ) -> None:
        self.name = contract.name
        self.contract = contract
        self.signature = match.signature
        self.tensors: list[Tensor] = []
        self.numbers: list[Number] = []
        self.pending: list[Tensor] = []
        self.arguments: Arguments = dict.fromkeys(contract.parameter_names)
        for name, value in contract.implied.items():
            self.arguments[name] = constant(value) if isinstance(value, float) else value

        omitted = []
        for parameter, place in match.places:
            if place is None and parameter.type == "out":
                omitted.append(parameter)
            else:
                value = parameter.default if place is None else values[place]
                if value is not None:
                    self.arguments[parameter.name] = self._bind(parameter, value)
                elif compute := contract.computed.get(parameter.name):
                    self.arguments[parameter.name] = constant(call_by_name(compute, self.arguments))
                else:
                    self.arguments.setdefault(parameter.name)
        self.stream: Number | None = self.arguments.pop("stream")
        self.slot: int | None = self.arguments.pop("implementation_index")

        self._place(match)
        if omitted and any(not parameter.is_optional for parameter in omitted):
            self._add_pending_outputs(omitted)
        self.rules: list[Rule] = list(call_by_name(contract.check, self.arguments) or ())
        if self.pending:
            self._number_pending_outputs(operand_count)
        self.written = [tensor for tensor in self.tensors if tensor.argument.is_written]
        for tensor in (*self.pending, *self.tensors):
            size = math.prod(tensor.shape)
            # Comparing torch's symbolic sizes would add guards, so they are checked only when the
            # call runs.
            if type(size) is int and size > _MAX_ELEMENTS:
                _refuse_size(tensor)
        self._judge_overlap()

    def _judge_overlap(self) -> None:
        find = self.contract.find_sharing
        sharing = find and call_by_name(find, self.arguments)
        if sharing:
            self.arguments |= sharing.arguments
        overlap.judge(self.written, self.tensors, sharing.tensors if sharing else ())

    def _bind(self, parameter: Parameter, value: Any) -> Any:
        name, kind = parameter.name, parameter.type
        if type(value) is Tensor:
            argument = value.argument
            argument.name = name
            argument.is_written = kind in ("out", "inout")
            argument.is_read = kind != "out"
            self.tensors.append(value)
        elif type(value) is Unreadable:
            raise InvalidArgument(value.kind, f"`{name}` cannot be used: {value.reason}")
        elif value is None or kind in ("str", "dtype"):
            pass
        elif kind in ("[T]", "[T?]"):
            for index, item in enumerate(value):
                self._bind(Parameter(f"{name}[{index}]", "tensor"), item)
        elif kind == "packed":
            for part, item in zip(("data", "order"), value, strict=False):
                self._bind(Parameter(f"{name}.{part}", "tensor"), item)
        elif kind in ("int", "~int", "float", "bool"):
            return self._bind_number(name, kind, value)
        elif kind == "int | [int]" and type(value) is Integer:
            self._bind_number(name, "int", value)
            return (int(value.pinned()),) * len(parameter.default)
        elif kind in ("[int]", "int | [int]") and any(abs(item) >= 2**63 for item in value):
            raise InvalidArgument(ValueError, f"`{name}` needs ints that fit 64 bits, got {value}")
        return value

    def _bind_number(self, name: str, kind: str, value: Number | float) -> object:
        if not isinstance(value, Number):
            if kind == "bool":
                return value
            value = constant(int(value) if type(value) is bool and kind != "float" else value)
        value.name = name
        self.numbers.append(value)
        if kind == "int":
            if not -(2**63) <= value.pinned() < 2**63:
                raise InvalidArgument(ValueError, f"`{name}` needs to fit 64 bits, got {value}")
            return value.pinned()
        if kind == "float" and type(value) is Integer and not value.is_within(-1e308, 1e308):
            raise InvalidArgument(ValueError, f"`{name}` needs to fit a float, got a larger int")
        return bool(value.pinned()) if kind == "bool" else value

    def _place(self, match: Match) -> None:
        if not self.tensors:
            raise InvalidArgument(
                ValueError, f"`{match.signature[0].name}` needs a tensor, got none"
            )
        first = self.tensors[0]
        self.device = first.argument.device
        for tensor in self.tensors:
            device = tensor.argument.device
            if device is not self.device and device != self.device:
                if device == platforms.HOST and self.contract.allows_on_host(tensor):
                    continue
                message = f"needs to be on {self.device} like `{first.name}`, got {device}"
                raise InvalidArgument(ValueError, f"`{tensor.name}` {message}")
        platform = platforms.find(self.device.type)
        if platform is None:
            accepted = ", ".join(platforms.accepted_names())
            message = f"`{first.name}` is on {self.device}; accepted here are {accepted}"
            raise InvalidArgument(ValueError, message)
        self.platform = platform

    def _add_pending_outputs(self, omitted: list[Parameter]) -> None:
        first = self.tensors[0]
        is_torch = first.argument.library == Library.TORCH or self.device != platforms.HOST
        for parameter in omitted:
            argument = Argument(
                -1, Library.TORCH if is_torch else Library.NUMPY, self.device, 0, True
            )
            argument.name = parameter.name
            argument.is_pending = argument.is_written = True
            argument.is_read = False
            output = self.arguments[parameter.name] = Tensor(argument, first.dtype, UNDEFINED, ())
            self.pending.append(output)

    def _number_pending_outputs(self, operand_count: int) -> None:
        optional = {parameter.name for parameter in self.signature if parameter.is_optional}
        for output in self.pending:
            if output.shape is UNDEFINED:
                if output.name not in optional:
                    raise InvalidArgument(TypeError, f"`{output.name}` is missing")
                self.arguments[output.name] = None
        self.pending = [output for output in self.pending if output.shape is not UNDEFINED]
        for operand, output in enumerate(self.pending, operand_count):
            output.argument.operand = operand

    def redirected(self) -> Call:
        """Returns the equivalent call of the contract's `target`, or this call if it has none."""
        contract, adapt = self.contract.target, self.contract.adapt
        if contract is None or adapt is None:
            return self
        arguments = call_by_name(adapt, self.arguments)
        call = object.__new__(Call)
        vars(call).update(vars(self))
        implied = {n: constant(v) if type(v) is float else v for n, v in contract.implied.items()}
        call.contract = contract
        call.arguments = {**dict.fromkeys(contract.parameter_names), **implied, **arguments}
        return call

    def allocator(self, output: Tensor) -> Callable[[], object]:
        """Returns a function that allocates a pending output.

        If a large output on the CPU cannot be allocated, the error names the operator.
        """
        allocate = readers.allocator(output)
        # Zero sizes are left out, since NumPy and torch also refuse an empty shape whose other
        # sizes overflow.
        if math.prod(filter(None, output.shape)) <= _SMALL_OUTPUT or self.device != platforms.HOST:
            return allocate
        message = f"{self.name}: cannot allocate `{output.name}`, which is {output}"

        def allocate_or_explain() -> object:
            try:
                return allocate()
            except (MemoryError, RuntimeError, ValueError) as error:
                raise MemoryError(message) from error

        return allocate_or_explain

    def verifier(self) -> Verifier:
        return Verifier(self.name, self.rules if self.device == platforms.HOST else [])


UNDEFINED = (-1,)
"""The shape of a pending output until the contract's check sets its real shape."""


def _refuse_size(tensor: Tensor) -> NoReturn:
    got = "would have" if tensor.argument.is_pending else "got"
    message = f"`{tensor.name}` needs at most 2^48 elements, {got} shape {tensor.shape}"
    raise InvalidArgument(ValueError, message)


class Verifier:
    """Checks a call's rules in NumPy. Every error message about a broken rule comes from here."""

    def __init__(self, operator: str, rules: list[Rule]) -> None:
        self.operator = operator
        self.rules = rules

    def __call__(self, operands: Sequence[Any]) -> None:
        try:
            for rule in self.rules:
                rule.verify(RunningContents(operands))
        except InvalidArgument as refusal:
            raise refusal.for_operator(self.operator) from None


class RunningContents:
    """The `Contents` of a call, given its operands."""

    def __init__(self, operands: Sequence[Any]) -> None:
        self._operands = operands

    def array(self, tensor: Tensor) -> NDArray[Any]:
        return readers.contents(tensor, self._operands[tensor.argument.operand])

    def number(self, number: Number) -> float:
        return number.read(self._operands)
