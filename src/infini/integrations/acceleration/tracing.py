"""Runs a module's `forward` on symbols, to learn what it computes.

The code sees stand-ins for the module and its children, and cannot change anything. Whatever it
reads, be it an attribute, a hook or a function of torch, becomes a guard: a line of Python that
tells in a later call whether the graph still holds.
"""

import builtins
import functools
import inspect
import math
from collections.abc import Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from infini.integrations.acceleration import bytecode, layers, symbols
from infini.integrations.acceleration.replacement import Replacement, unhooked
from infini.integrations.acceleration.symbols import Node, Symbol, Untraceable

_MODULE_GLOBALS = vars(nn.modules.module)
_NORMS = (layers.LayerNorm, layers.TorchRmsNorm, layers.RmsNorm, layers.GemmaRmsNorm)


class Inlined(Replacement):
    """A replacement that computes what its module's class's `forward` does, so that a trace can
    follow that `forward` instead."""


def _kind_of(child: nn.Module) -> type | None:
    """Returns the type of the instance's `forward`, or `None` if other code would run too."""
    if child._forward_hooks or child._forward_pre_hooks:
        return None
    for call in (type(child).__call__, type(child)._call_impl):
        if getattr(call, "__globals__", None) is not _MODULE_GLOBALS:
            return None
    return type(unhooked(child))


def _intercepts(cls: Any) -> bool:
    """Whether the class has its own way to look attributes up."""
    is_stock = cls.__getattr__ is nn.Module.__getattr__
    return not (is_stock and cls.__getattribute__ is object.__getattribute__)


class Trace:
    """`guards` are the first lines of a function of `module`, whose globals are `constants`."""

    def __init__(self, module: nn.Module, assumes_eval: bool = False) -> None:
        self.guards: list[str] = []
        self.constants: dict[str, Any] = {"kind_of": _kind_of}
        self.values: dict[str, Any] = {"module": module}
        """What the function's variables hold now."""
        self._known: dict[str, str] = {}
        self._assumes_eval = assumes_eval

    def run(self, dtypes: Sequence[torch.dtype]) -> Node | tuple[Node, ...] | None:
        """Returns the results for inputs named `x0`, `x1` and so on, or `None` if it fails."""
        inputs = [
            Symbol(Node("input", dtype, source=f"x{place}"), is_shared=True)
            for place, dtype in enumerate(dtypes)
        ]
        try:
            result = self._inline("module", *inputs)
        except Exception:  # If the model's code is at fault, it raises again when it is run.
            return None
        if type(result) is tuple and all(type(each) is Symbol for each in result):
            return tuple(each.node for each in result)
        return result.node if type(result) is Symbol else None

    def constant(self, value: object) -> str:
        for name, known in self.constants.items():
            if known is value:
                return name
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def _evaluate(self, expression: str) -> Any:
        return eval(expression, dict(self.constants), self.values)

    def _bind(self, expression: str) -> str:
        """Returns a variable that holds the expression's value anew in each call."""
        if expression not in self._known:
            name = f"v{len(self.values)}"
            self.values[name], self._known[expression] = self._evaluate(expression), name
            self.guards.append(f"{name} = {expression}")
        return self._known[expression]

    def _expect(self, expression: str) -> Any:
        value = self._evaluate(expression)
        guard = f"if ({expression}) is not {self.constant(value)}: return NotImplemented"
        if guard not in self.guards:
            self.guards.append(guard)
        return value

    def _inline(self, module: str, /, *arguments: Any, **keywords: Any) -> Any:
        self._expect(f"type({module})")
        return self._method(module, "forward")(*arguments, **keywords)

    def _method(self, module: str, name: str) -> Any:
        function = self._expect(f"type({module}).{name}")
        if type(inspect.getattr_static(type(self.values[module]), name)) is not FunctionType:
            raise Untraceable
        # A notebook that reloads a file gives the old function its new code.
        code = self._expect(f"{self.constant(function)}.__code__")
        if not bytecode.is_self_contained(code):
            raise Untraceable
        if function.__defaults__:
            self._expect(f"{self.constant(function)}.__defaults__")
        for key in function.__kwdefaults__ or ():
            self._expect(f"{self.constant(function)}.__kwdefaults__[{key!r}]")
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        if not symbols.is_constant(defaults):
            raise Untraceable
        for namespace, key in bytecode.globals_read(function):
            value = self._expect(f"{self.constant(namespace)}[{key!r}]")
            if value is builtins.isinstance and not _is_bare(code, key):
                raise Untraceable
            # `Tensor(1).uniform_()` would draw its number once, in the trace.
            if not (bytecode.only_passes(code, key) if value is Tensor else _is_harmless(value)):
                raise Untraceable
        return functools.partial(_with_our_isinstance(function), _StandIn(self, module))

    def attribute(self, module: str, name: str) -> Any:
        if name == "training" and self._assumes_eval:
            return False
        owner, state = self.values[module], self._bind(f"{module}.__dict__")
        if inspect.isdatadescriptor(getattr(type(owner), name, None)) or _intercepts(type(owner)):
            raise Untraceable
        if hasattr(type(owner), name) and name not in vars(owner):
            self._expect(f"{name!r} in {state}")
            if callable(getattr(type(owner), name)):
                return self._method(module, name)
            return self._plain(f"type({module}).{name}")
        if name in vars(owner):
            place = f"{state}[{name!r}]"
        else:
            tables = ("_parameters", "_buffers", "_modules")
            table = next((each for each in tables if name in vars(owner)[each]), None)
            place = f"{state}[{table or symbols.refuse()!r}][{name!r}]"
        value = self._evaluate(place)
        if isinstance(value, nn.Module):
            child = self._bind(place)
            self._expect(f"type({child})")
            return _StandIn(self, child)
        if not isinstance(value, Tensor):
            return self._plain(place)
        weight = self._bind(place)
        kind = self._expect(f"type({weight})")
        if kind not in layers.WEIGHTS or not self._expect(f"{weight}.ndim"):
            raise Untraceable
        # Parameters and buffers have been asked already whether they need gradients.
        if name in vars(owner) and self._expect(f"{weight}.requires_grad"):
            raise Untraceable
        op = "vector" if value.ndim == 1 else "weight"
        node = Node(op, self._expect(f"{weight}.dtype"), source=weight)
        return Symbol(node, is_shared=True)

    def _plain(self, expression: str) -> Any:
        """Returns and guards the value of a constant or a known function. Any other object is
        untraceable: a guard would keep it alive, and it may refer back to the module."""
        value = self._evaluate(expression)
        if symbols.is_constant(value) or symbols.name_of(value):
            return self._expect(expression)
        self._expect(f"type({expression})")
        raise Untraceable

    def call(self, child: str, /, *arguments: Any, **keywords: Any) -> Any:
        if (kind := self._expect(f"kind_of({child})")) is None:
            raise Untraceable
        if kind is type(None) or issubclass(kind, Inlined):
            return self._inline(child, *arguments, **keywords)
        if keywords or [type(each) for each in arguments] != [Symbol]:
            raise Untraceable
        (x,), read = arguments, functools.partial(self.attribute, child)
        if issubclass(kind, layers.Linear):
            result = symbols.linear(
                x, read("weight"), read("bias"), is_transposed=kind.is_transposed
            )
            result.node.source = child
            return result
        if issubclass(kind, layers.Activation):
            name = self._expect(f"{self.constant(kind.name)}({child})") or symbols.refuse()
            return Symbol(Node("activation", x.dtype, (x.node, name), source=child))
        if kind in _NORMS and ((weight := read("weight")) is None or weight.dtype is x.dtype):
            return Symbol(Node("module", x.dtype, (x.node,), source=child))
        raise Untraceable


class _StandIn:
    """Takes the place of the module that a variable of the trace holds."""

    __bool__ = __eq__ = __ne__ = symbols.refuse

    def __init__(self, trace: Trace, module: str) -> None:
        self.place = trace, module

    def __getattribute__(self, name: str) -> Any:
        trace, module = object.__getattribute__(self, "place")
        # `isinstance` asks for the class.
        return type(trace.values[module]) if name == "__class__" else trace.attribute(module, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        trace, module = object.__getattribute__(self, "place")
        return trace.call(module, *arguments, **keywords)


def _is_bare(code: CodeType, name: str) -> bool:
    """Whether the name is `isinstance`, and is never taken of a module."""
    loads = bytecode.attributes_after(code, ("LOAD_GLOBAL",))
    return name == "isinstance" and not any(name in attributes for _, *attributes in loads)


def _with_our_isinstance(function: FunctionType) -> FunctionType:
    names = function.__globals__
    if names.get("isinstance", isinstance) is not isinstance:
        return function
    names = names | {"isinstance": symbols.is_instance}
    twin = FunctionType(function.__code__, names, argdefs=function.__defaults__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _is_harmless(value: Any) -> bool:
    """Whether code that is given this global can neither change nor learn anything with it."""
    if isinstance(value, type):
        return issubclass(value, Exception) and value.__module__ == "builtins"
    return bool(
        isinstance(value, ModuleType)
        or symbols.is_constant(value)
        or symbols.name_of(value)
        or value is builtins.isinstance
        or (inspect.isbuiltin(value) and value.__self__ is math)
    )
