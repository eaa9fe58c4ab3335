"""Finds our operators in a traced graph, by the formula that a node computes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from infini.integrations.acceleration.symbols import Node


class Norm(NamedTuple):
    x: Node
    eps: float
    is_centred: bool
    weight: Node | None = None
    bias: Node | None = None


class Product(NamedTuple):
    linear: Node
    activation: Node | None = None
    gate: Node | None = None
    residual: Node | None = None
    on_the_left: tuple[str, ...] = ()
    """Which of "gate" and "residual" come first in their operation, and so decide its layout."""

    @property
    def extras(self) -> int:
        return sum(map(bool, (self.activation, self.gate, self.residual)))

    def joined(self, role: str, other: Any, node: Node) -> "Product":
        on_the_left = self.on_the_left + (role,) * (other is node.arguments[0])
        return self._replace(on_the_left=on_the_left, **{role: other})


def _is(node: Any, op: str, *constants: object) -> bool:
    """Whether it is the operation, with these constants after its first argument."""
    if type(node) is not Node or node.op != op:
        return False
    return not constants or node.arguments[1:] == constants


def _operands(node: Any, op: str) -> Iterator[tuple[Any, Any]]:
    """Gives the operands of a commutative operation in both orders."""
    if _is(node, op):
        yield node.arguments
        yield node.arguments[::-1]


def _same(first: Any, second: Any) -> bool:
    if first is second or not type(first) is type(second) is Node:
        return bool(first == second)
    return (
        (first.op, first.source, first.keywords) == (second.op, second.source, second.keywords)
        and len(first.arguments) == len(second.arguments)
        and all(map(_same, first.arguments, second.arguments))
    )


class _NormReader:
    """Reads a norm whose result has `dtype`. Casts to that or to float32 change only how often it
    rounds, so they are passed over. A cast to anything narrower is part of its meaning."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def _bare(self, node: Any) -> Any:
        while _is(node, "to") and node.dtype in (self._dtype, torch.float32, torch.float64):
            node = node.arguments[0]
        return node

    def _is_vector(self, node: Any) -> bool:
        """Whether it is a weight, or one plus a weight as in Gemma."""
        node = self._bare(node)
        return _is(node, "vector") or any(
            type(number) is not Node and _is(self._bare(other), "vector")
            for number, other in _operands(node, "add")
        )

    def read(self, node: Node) -> Norm | None:
        node = self._bare(node)
        for scaled, bias in _operands(node, "add"):
            norm = self._scaled(scaled) if self._is_vector(bias) else None
            if norm and norm.is_centred:
                return norm._replace(bias=self._bare(bias))
        return self._scaled(node)

    def _scaled(self, node: Any) -> Norm | None:
        node = self._bare(node)
        for normed, weight in _operands(node, "mul"):
            if self._is_vector(weight) and (norm := self._normed(normed)):
                return norm._replace(weight=self._bare(weight))
        return self._normed(node)

    def _normed(self, node: Any) -> Norm | None:
        node = self._bare(node)
        if _is(node, "div") and _is(root := self._bare(node.arguments[1]), "sqrt"):
            return self._over_root(node.arguments[0], root.arguments[0])
        for x, factor in _operands(node, "mul"):
            factor = self._bare(factor)
            is_inverse_root = _is(factor, "rsqrt") or _is(factor, "pow", -0.5)
            if is_inverse_root and (norm := self._over_root(x, factor.arguments[0])):
                return norm
        return None

    def _over_root(self, x: Any, radicand: Any) -> Norm | None:
        """Reads `x / sqrt(radicand)`."""
        x = self._bare(x)
        for mean, eps in _operands(radicand, "add"):
            if type(eps) is not float or not _is(mean, "mean", -1, True):
                continue
            square = mean.arguments[0]
            is_square = _is(square, "square") or _is(square, "pow", 2)
            is_square = is_square or (_is(square, "mul") and _same(*square.arguments))
            if not (is_square and type(x) is Node and _same(self._bare(square.arguments[0]), x)):
                continue
            is_centred = (
                _is(x, "sub")
                and _is(centre := x.arguments[1], "mean", -1, True)
                and _same(self._bare(centre.arguments[0]), self._bare(x.arguments[0]))
            )
            x = self._bare(x.arguments[0]) if is_centred else x
            return Norm(x, eps, is_centred) if x.dtype is self._dtype else None
        return None


def norm_at(node: Node) -> Norm | None:
    return _NormReader(node.dtype).read(node)


def product_at(node: Node, is_used_once: Callable[[Node], bool]) -> Product | None:
    """Reads `activation(linear) * gate + residual`, of which only `linear` has to be there."""

    def inner(part: Any) -> Product | None:
        is_free = type(part) is Node and part.dtype is node.dtype and is_used_once(part)
        return product_at(part, is_used_once) if is_free else None

    if node.op == "linear":
        return Product(node)
    if node.op == "activation":
        found = inner(node.arguments[0])
        return found._replace(activation=node) if found and not found.extras else None
    candidates = [
        found.joined("residual" if node.op == "add" else "gate", other, node)
        for part, other in (*_operands(node, "add"), *_operands(node, "mul"))
        if type(other) is Node and other.dtype is node.dtype and other.op != "vector"
        if (found := inner(part))
        if not (found.residual or (found.gate and node.op == "mul"))
    ]
    return max(candidates, key=lambda each: each.extras, default=None)
