"""Wraps symbolic shapes so that the contracts' checks add no needless `torch.compile` guards."""

from typing import Any

import torch


class _Shape(tuple[Any, ...]):
    """A shape that compares lengths first. A plain tuple compares its items first, and each
    comparison of a symbolic size adds a guard."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple) and len(self) == len(other) and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _Shape(found) if isinstance(index, slice) else found


class _UnknownSize(torch.SymInt):
    """A size that depends on data. As in torch's own rules, it is not treated as 0 or 1."""

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> Any:
        return False if type(other) is int and other in (0, 1) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def for_checks(shape: torch.Size) -> tuple[Any, ...]:
    return _Shape(
        _UnknownSize(size.node)
        if isinstance(size, torch.SymInt) and size.node.hint is None
        else size
        for size in shape
    )


def for_torch(shape: tuple[Any, ...]) -> list[Any]:
    return [torch.SymInt(size.node) if type(size) is _UnknownSize else size for size in shape]  # type: ignore[no-untyped-call]
