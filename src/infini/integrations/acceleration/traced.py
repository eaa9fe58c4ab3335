"""Replaces a module of any class by what its `forward` computes: a norm, an MLP or a router.

The traced graph is written out as a Python function. It checks the trace's guards, calls our
operators where a pattern was found, and leaves the other nodes to torch.
"""

# mypy: disable-error-code="no-any-return"
import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from infini import ops
from infini.integrations.acceleration import patterns, products
from infini.integrations.acceleration.quantized import QuantizedWeight
from infini.integrations.acceleration.replacement import (
    REFUSALS,
    apply,
    has_global_hooks,
    is_inference,
    is_unobserved,
    likely_dtype,
)
from infini.integrations.acceleration.symbols import LEAVES, Node
from infini.integrations.acceleration.tracing import Inlined, Trace

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**"}


class Traced(Inlined):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.kept = {}
        """A function for each tuple of the inputs' dtypes."""

    @classmethod
    def operators_of(cls, module: Any) -> tuple[str, ...]:
        return tuple(_survey(module).operators)

    @classmethod
    def absorbed(cls, module: Any) -> dict[str, tuple[str, ...]]:
        fused = _survey(module).fused
        return {name: (fused[each],) for name, each in module.named_modules() if each in fused}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module = self.module()
        is_served = arguments and is_unobserved() and not (keywords or has_global_hooks())
        if is_served and is_inference(module, *arguments):
            result = self._run(module, arguments)
            if result is not None:
                return result
        return type(module).forward(module, *arguments, **keywords)

    def _run(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
        """Runs the generated function for these inputs, or returns `None`. The function has no side
        effects, so the original code can still run if it stops halfway."""
        for x in inputs:
            if x.is_nested or not x.ndim:
                return None
        dtypes = tuple([x.dtype for x in inputs])
        try:
            function = self.kept.get(dtypes)
            result = NotImplemented if function is None else function(module, *inputs)
            if result is NotImplemented:
                function = self.kept[dtypes] = _Writer(Trace(module), dtypes).function()
                result = function(module, *inputs)
        except REFUSALS:
            return None
        return None if result is NotImplemented else result


def would_gain(module: nn.Module) -> bool:
    return bool(_survey(module).operators)


def _survey(module: Any) -> "_Writer":
    """Traces the module as it will most likely be called: in eval mode, in its weights' dtype."""
    forward: Any = getattr(type(module), "forward", None)  # A scripted module's class has none.
    is_plain = inspect.isfunction(forward)
    count = forward.__code__.co_argcount - 1 - len(forward.__defaults__ or ()) if is_plain else 0
    return _Writer(Trace(module, assumes_eval=True), [likely_dtype(module)] * count)


class _Writer:
    def __init__(self, trace: Trace, dtypes: Sequence[torch.dtype]) -> None:
        self.operators: dict[str, None] = {}
        """The operators that the module's children would not have called by themselves."""
        self.fused: dict[nn.Module, str] = {}
        """The modules whose work is part of such a call, each with its operator."""
        self._trace, self._names = trace, dict[Node, str]()
        self._lines: list[str] = []
        self._uses: Counter[Node] = Counter()
        results = trace.run(dtypes)
        self._inputs = [f"x{place}" for place in range(len(dtypes))]
        try:
            self._count(results)
            self._lines.append(f"return {self._write(results)}")
        except RecursionError:  # The graph is hundreds of operations deep.
            self.operators.clear()
        if not all(map(products.is_available, self.operators)):
            self.operators.clear()

    def function(self) -> Callable[..., Any]:
        """Returns the generated function, which returns `NotImplemented` if a guard fails and
        `None` to ask for the original code."""
        body = _freeing(self._lines) if self.operators else []
        lines = [
            f"def run({', '.join(['module', *self._inputs])}):",
            "  try:",
            *(f"    {guard}" for guard in self._trace.guards),
            "  except (AttributeError, KeyError): return NotImplemented",
            *(f"  {line}" for line in body),
        ]
        made: dict[str, Any] = {}
        exec(_compiled("\n".join(lines)), dict(self._trace.constants), made)
        return made["run"]

    def _count(self, value: object) -> None:
        if type(value) is tuple:
            for each in value:
                self._count(each)
        elif type(value) is Node:
            self._uses[value] += 1
            if self._uses[value] == 1:
                self._count(value.arguments)

    def _write(self, value: Any) -> str:
        """Returns an expression for the value, after adding the lines that compute it."""
        if type(value) is tuple:
            return f"({''.join(f'{self._write(each)}, ' for each in value)})"
        if type(value) is not Node:
            return self._trace.constant(value)
        if value.op in LEAVES:
            return value.source
        if value not in self._names:
            expression = self._expression(value)
            self._names[value] = f"t{len(self._names)}"
            self._lines.append(f"{self._names[value]} = {expression}")
        return self._names[value]

    def _call(self, function: Any, *arguments: Any) -> str:
        return self._write(function) + self._write(arguments)

    def _expression(self, node: Node) -> str:
        if norm := patterns.norm_at(node):
            self.operators["layer_norm" if norm.is_centred else "rms_norm"] = None
            return self._call(_normalize, *norm)
        if found := patterns.product_at(node, lambda each: self._uses[each] == 1):
            return self._product(found)
        if node.source:
            return f"{self._write(apply)}({node.source}, {self._write(node.arguments[0])})"
        if node.op == "activation":
            return self._call(_activate, *node.arguments)
        first, *rest = map(self._write, node.arguments)
        if node.op in _SIGNS:
            return f"{first} {_SIGNS[node.op]} {rest[0]}"
        if node.op == "item":
            return f"{first}[{rest[0]}]"
        rest += [f"{name}={self._write(value)}" for name, value in node.keywords.items()]
        return f"{first}.{node.op}({', '.join(rest)})"

    def _product(self, found: patterns.Product) -> str:
        linear, activation, gate, residual, on_the_left = found
        values, is_fused = self._trace.values, found.extras > 0
        operator = products.FUSED if is_fused else "linear"
        if type(values.get(linear.arguments[1].source)) is QuantizedWeight:
            operator = "quantized_linear"
        if is_fused or not linear.source:
            self.operators[operator] = None
            parts = [part for part in (linear, activation) if part and part.source]
            self.fused.update((values[part.source], operator) for part in parts)
        name = activation.arguments[1] if activation else None
        return self._call(products.product, *linear.arguments, name, gate, residual, on_the_left)


def _freeing(lines: list[str]) -> list[str]:
    """Deletes each temporary after its last use, so that a deep model holds few at a time."""
    needed_later: set[str] = set()
    freeing: list[str] = []
    for line in reversed(lines):
        dead = sorted(set(re.findall(r"\bt\d+\b", line)) - needed_later)
        freeing.append(f"{line}; del {', '.join(dead)}" if dead and freeing else line)
        needed_later.update(dead)
    return freeing[::-1]


@functools.lru_cache(256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<traced forward>", "exec")


def _normalize(
    x: Tensor, eps: float, is_centred: bool, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    # torch gives the result the layout of `x`, on which a later `view` may count.
    out = torch.empty_like(x)
    if is_centred:
        ops.layer_norm(x, weight, bias, eps, out)
    else:
        ops.rms_norm(x, weight, eps, out)
    return out


def _activate(x: Tensor, name: str) -> Tensor:
    if name == "gelu_tanh":
        return functional.gelu(x, approximate="tanh")
    return getattr(functional, name)(x)
