"""Stand-ins for tensors, which build a graph of what is done to them.

They have a dtype, and neither values nor a shape. So code that runs to its end on them does the
same for all tensors of those dtypes. Whatever they do not know raises `Untraceable`.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional


class Untraceable(Exception):
    pass


@dataclass(eq=False)
class Node:
    op: str
    """One of `LEAVES`, a method of tensors, or "item", "linear", "activation" or "module"."""
    dtype: torch.dtype
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    source: str = ""
    """The variable that holds a leaf, or the module that computes the node."""


LEAVES = ("input", "weight", "vector")
"""A vector is a weight of rank 1."""
_ARITHMETIC = ("add", "sub", "mul", "div", "pow")
_ELEMENTWISE = ("rsqrt", "sqrt", "square", "sigmoid", "tanh")
_METHODS = (*_ARITHMETIC, *_ELEMENTWISE, "mean", "sum", "softmax", "topk")
_COMPILED = {
    **{getattr(torch._C._VariableFunctions, name): name for name in (*_METHODS, "relu")},
    torch._C._nn.linear: "linear",
    torch._C._nn.gelu: "gelu",
}
_WRITTEN_IN_PYTHON = ("dropout", "relu", "silu", "softmax", "sigmoid")


def name_of(function: Any) -> str | None:
    """Returns the name of a function of torch that symbols know. A patch has none."""
    if getattr(function, "__globals__", None) is vars(functional):
        return function.__name__ if function.__name__ in _WRITTEN_IN_PYTHON else None
    return _COMPILED.get(function) if type(function) is type(len) else None


def is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(map(is_constant, value))
    return value is None or type(value) in (bool, int, float, str, torch.dtype)


def refuse(*arguments: object) -> NoReturn:
    raise Untraceable


def _operator(op: str, is_reflected: bool = False) -> Any:
    def method(self: "Symbol", other: Any) -> "Symbol":
        return _arithmetic(op, other, self) if is_reflected else _arithmetic(op, self, other)

    return method


def _in_place(op: str) -> Any:
    def method(self: "Symbol", other: Any) -> "Symbol":
        """Traces an in-place operation as one that makes a new tensor. The two are equivalent if
        only this symbol refers to the memory."""
        node = _arithmetic(op, self, other).node
        if self.is_shared or node.dtype is not self.dtype:
            raise Untraceable
        self.node = node
        return self

    return method


def is_instance(value: object, cls: Any) -> bool:
    """The `isinstance` of traced code. A symbol may not claim to be a tensor by its `__class__`,
    because torch's argument parser would then read its memory as a tensor's."""
    return cls is Tensor if type(value) is Symbol else isinstance(value, cls)


class Symbol:
    def __init__(self, node: Node, is_shared: bool = False) -> None:
        self.node, self.is_shared = node, is_shared

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype

    __bool__ = __eq__ = __ne__ = __hash__ = __format__ = __repr__ = refuse
    __add__, __radd__, __iadd__ = _operator("add"), _operator("add", True), _in_place("add")
    __sub__, __rsub__, __isub__ = _operator("sub"), _operator("sub", True), _in_place("sub")
    __mul__, __rmul__, __imul__ = _operator("mul"), _operator("mul", True), _in_place("mul")
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __itruediv__, __pow__, __ipow__ = _in_place("div"), _operator("pow"), _in_place("pow")

    def to(self, dtype: torch.dtype) -> "Symbol":
        if type(dtype) is not torch.dtype or not dtype.is_floating_point:
            raise Untraceable
        return self if dtype is self.dtype else Symbol(Node("to", dtype, (self.node, dtype)))

    def type_as(self, other: "Symbol") -> "Symbol":
        return self.to(other.dtype)

    def float(self) -> "Symbol":
        return self.to(torch.float32)

    def reshape(self, *shape: int) -> "Symbol":
        if not (shape and all(type(size) is int for size in shape)):
            raise Untraceable
        self.is_shared = True
        return Symbol(Node("reshape", self.dtype, (self.node, *shape)), is_shared=True)

    def __getattr__(self, name: str) -> Any:
        if name not in (*_METHODS, "relu"):
            raise Untraceable
        return functools.partial(_call, name, self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        return _call(name_of(function) or refuse(), *arguments, **keywords or {})


def _call(name: str, x: Symbol, /, *arguments: Any, **keywords: Any) -> Any:
    if type(x) is not Symbol or not x.dtype.is_floating_point:
        raise Untraceable
    if name in _ARITHMETIC:
        return _arithmetic(name, x, *arguments, **keywords)
    if name == "linear":
        return linear(x, *arguments, **keywords)
    if not all(map(is_constant, (*arguments, *keywords.values()))):
        raise Untraceable
    if name in _ELEMENTWISE and not (arguments or keywords):
        return Symbol(Node(name, x.dtype, (x.node,)))
    return _OTHERS.get(name, refuse)(name, x, *arguments, **keywords)


def _arithmetic(op: str, *operands: Any) -> Symbol:
    """No symbol stands for a tensor of rank 0, which would be promoted as a number is."""
    if len(operands) != 2 or any(type(each) not in (Symbol, int, float) for each in operands):
        raise Untraceable
    dtypes = [each.dtype for each in operands if type(each) is Symbol]
    if not all(dtype.is_floating_point for dtype in dtypes):
        raise Untraceable
    nodes = tuple(each.node if type(each) is Symbol else each for each in operands)
    return Symbol(Node(op, dtypes[0] if len(set(dtypes)) == 1 else _promoted(*dtypes), nodes))


def _promoted(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in (first, second) else torch.float32


def linear(
    x: Symbol, weight: Symbol, bias: Symbol | None = None, *, is_transposed: bool = False
) -> Symbol:
    given = (x, weight) if bias is None else (x, weight, bias)
    if any(type(each) is not Symbol or each.dtype is not x.dtype for each in given):
        raise Untraceable
    arguments = x.node, weight.node, None if bias is None else bias.node, is_transposed
    return Symbol(Node("linear", x.dtype, arguments))


def _activation(name: str, x: Symbol, approximate: str = "none", inplace: bool = False) -> Symbol:
    if inplace or approximate not in ("none", "tanh"):
        raise Untraceable
    return Symbol(Node("activation", x.dtype, (x.node, name + "_tanh" * (approximate == "tanh"))))


def _dropout(
    name: str, x: Symbol, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Symbol:
    return x if p == 0 or (not training and 0 <= p <= 1) else refuse()


def _reduction(name: str, x: Symbol, dim: Any, keepdim: bool = False) -> Symbol:
    dim = dim[0] if type(dim) is tuple and len(dim) == 1 else dim
    return Symbol(Node(name, x.dtype, (x.node, dim, True))) if keepdim else refuse()


def _softmax(name: str, x: Symbol, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Symbol:
    if type(dim) is not int:
        raise Untraceable
    x = x if dtype is None else x.to(dtype)
    return Symbol(Node(name, x.dtype, (x.node, dim)))


def _topk(name: str, x: Symbol, *arguments: Any, **keywords: Any) -> tuple[Symbol, ...]:
    both = Node(name, x.dtype, (x.node, *arguments), keywords)
    dtypes = x.dtype, torch.int64
    return tuple(Symbol(Node("item", dtype, (both, place))) for place, dtype in enumerate(dtypes))


_OTHERS: dict[str, Any] = {
    **dict.fromkeys(("gelu", "relu", "silu"), _activation),
    **dict.fromkeys(("mean", "sum"), _reduction),
    "dropout": _dropout,
    "softmax": _softmax,
    "topk": _topk,
}
