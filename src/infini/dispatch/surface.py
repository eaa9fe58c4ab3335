"""Makes an operator's public function and class from its contract."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from infini.core import platforms, signatures
from infini.core.contract import Contract
from infini.core.errors import InvalidArgument
from infini.core.tensor import Number, Tensor
from infini.dispatch.call import Call
from infini.dispatch.planner import Planner
from infini.dispatch.registry import Registry
from infini.runtime import _launcher, recording
from infini.runtime.forking import delays_fork
from infini.runtime.plan import Plan, Work

MODULE = "infini.ops"
USERS_FUNCTIONS: dict[str, _launcher.Operator] = {}
"""The functions that `infini.operator` has made, by their contracts' keys."""
_contracts: dict[_launcher.Operator, Contract] = {}
_observers: list[Callable[[_launcher.Operator], object]] = []


def for_each_function(observer: Callable[[_launcher.Operator], object]) -> None:
    """Calls `observer` at least once with each operator function, whether made already or later."""
    _observers.append(observer)
    for function in list(_contracts):
        observer(function)


def make_function(registry: Registry, contract: Contract) -> _launcher.Operator:
    function = _launcher.Operator(Planner(registry, contract))
    vars(function).update(
        __name__=contract.name,
        __qualname__=contract.name,
        __module__=MODULE,
        __doc__=documentation(contract),
        __signature__=_python_signature(contract),
    )
    _contracts[function] = contract
    if contract.definition:
        USERS_FUNCTIONS[contract.key] = function
    for observer in _observers:
        observer(function)
    return function


def contract_of(function: object) -> Contract | None:
    return _contracts.get(function) if isinstance(function, _launcher.Operator) else None


def documentation(contract: Contract) -> str:
    forms = [f"{contract.name}({signatures.show(form)})" for form in contract.signatures]
    note = f"Deprecated: use `{contract.replacement}`." if contract.replacement else ""
    return "\n\n".join(filter(None, ["\n".join(forms), contract.doc, note]))


def _python_signature(contract: Contract) -> inspect.Signature:
    """Returns the signature that Python shows, which is the longest overload.

    A tie goes to the one with the most optional parameters. The docstring lists all overloads.
    """
    shown_form = max(contract.signatures, key=lambda s: (len(s), sum(p.is_optional for p in s)))
    kind = inspect.Parameter
    parameters = []
    for name, type_name, _, default in shown_form:
        if type_name == "out" and contract.returns_outputs:
            default = None
        shown = kind.empty if default is signatures.REQUIRED else default
        parameters.append(
            kind(signatures.python_name(name), kind.POSITIONAL_OR_KEYWORD, default=shown)
        )
    parameters += [kind(p.name, kind.KEYWORD_ONLY, default=None) for p in contract.keyword_only]
    # Here a default may precede a required parameter, which Python itself would not allow.
    return inspect.Signature(parameters, __validate_parameters__=False)


class _InstancePlanner(Planner):
    """Plans the calls of an instance of an operator's class.

    The first call builds the instance. It is checked and its metadata is stored, but it is not run.
    """

    recorded: dict[str, object] | None = None

    def bind(self, values: tuple[Any, ...], keywords: tuple[str, ...], operand_count: int) -> Call:
        call = super().bind(values, keywords, operand_count)
        if (
            len(values) != len(call.signature)
            and call.signature[: len(values)] in self.contract.signatures
        ):
            # The match was a longer overload that only adds optional parameters. Match again with
            # the overload that has exactly these arguments.
            forms = [call.signature[: len(values)]]
            match = signatures.match(forms, values, keywords, False, self.contract.keyword_only)
            call = Call(self.contract, match, values, operand_count)
        if len(values) != len(call.signature):
            wanted = f"({signatures.show(call.signature)})"
            raise InvalidArgument(
                TypeError, f"an instance needs all of {wanted}, got {len(values)} arguments"
            )
        if self.recorded is not None and self.contract.has_strict_instances:
            for name, value in _metadata(call).items():
                if value != self.recorded[name]:
                    message = f"needs to be {self.recorded[name]} as when the instance was built"
                    raise InvalidArgument(ValueError, f"`{name}` {message}, got {value}")
        return call

    def choose(self, call: Call) -> tuple[int, Work]:
        slot, work = super().choose(call)
        if self.recorded is not None:
            return slot, work
        self.recorded = _metadata(call)
        if isinstance(eps := call.arguments.get("eps"), Number):
            # Later calls of a norm that omit `eps` use the value that the instance was built with.
            implied = {**self.contract.implied, "eps": float(eps.pinned())}
            self.contract = dataclasses.replace(self.contract, implied=implied)
        call.written.clear()
        return slot, Work()

    def assemble(self, call: Call) -> Plan:
        is_first = self.recorded is None
        plan = super().assemble(call)
        return plan._replace(summarize=None) if is_first else plan

    def trace_line(self, call: Call, slot: int) -> None:
        return None


def _metadata(call: Call) -> dict[str, object]:
    def of(value: object) -> object:
        if isinstance(value, Tensor):
            return f"{value} with strides {value.strides} on {value.argument.device}"
        return value.pinned() if isinstance(value, Number) else value

    return {name: of(value) for name, value in call.arguments.items()}


class Prepared:
    """The base of the classes in `infini.ops`."""

    _registry: ClassVar[Registry]
    _contract: ClassVar[Contract]
    _function: ClassVar[_launcher.Operator]

    def __init__(self, *arguments: object) -> None:
        contract = dataclasses.replace(self._contract, returns_outputs=False)
        self._run = _launcher.Operator(_InstancePlanner(self._registry, contract))
        with recording.paused():
            self._run(*arguments)
        _launcher.clear_plans(self._run)

    def __call__(self, *arguments: object) -> None:
        self._run(*arguments)

    @classmethod
    @delays_fork
    def active_implementation_indices(cls, device: str, /) -> list[int]:
        """Returns the active slots on a platform or torch device type, in ascending order."""
        if not isinstance(device, str):
            raise TypeError(f"{cls.__name__}: `device` needs a str, got {device!r}")
        platform = platforms.find(device)
        return cls._registry.slots(cls._contract, platform) if platform else []

    @classmethod
    def clear_cache(cls) -> None:
        """Discards the cached plans of the operator's function."""
        _launcher.clear_plans(cls._function)


def make_class(registry: Registry, contract: Contract, function: _launcher.Operator) -> type:
    doc = f"`{contract.name}`, checked when built and run when called, with positional arguments."
    members = {"_registry": registry, "_contract": contract, "_function": function}
    return type(contract.class_name, (Prepared,), {"__module__": MODULE, "__doc__": doc, **members})
