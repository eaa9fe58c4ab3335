"""Finds the modules whose parents use their weights without calling them."""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Iterator

from torch import nn

from infini.integrations.acceleration import encoders

_FIELDS = {"weight", "bias", "in_features", "out_features", "normalized_shape", "eps"}
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def bypassed(parent: nn.Module) -> dict[nn.Module, str]:
    """Returns the modules that the parent's original `forward` does not call, each with why."""
    cls: type = type(parent)
    if _is_torchs_encoder_layer(cls) and encoders.may_fuse(parent):
        inner = (each for each in parent.modules() if each is not parent)
        return dict.fromkeys(inner, "torch's fused encoder layer does not call it")
    return {
        child: "its parent uses its weights and does not call it"
        for name, child in parent.named_children()
        if _only_reads(cls, name)
    }


def _is_torchs_encoder_layer(cls: type) -> bool:
    """Whether its `forward` is torch's, or may call that."""
    if not issubclass(cls, nn.TransformerEncoderLayer):
        return False
    code = getattr(inspect.unwrap(cls.forward), "__code__", None)
    is_inherited = cls.forward is nn.TransformerEncoderLayer.forward
    return is_inherited or code is None or "forward" in code.co_names


@functools.lru_cache(1024)
def _only_reads(cls: type, child: str) -> bool:
    """Whether the class reads the child's weight, and names the child only for such fields."""
    uses = {
        after.argval if after.opname in _LOADS else None
        for code in _code_of(cls)
        if child in code.co_names
        for load, after in itertools.pairwise(_instructions(code))
        if load.opname in _LOADS and load.argval == child
    }
    return "weight" in uses and uses <= _FIELDS


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    return (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")


def _code_of(cls: type) -> Iterator[types.CodeType]:
    """Yields the code of the methods, and of the functions in them, but not of initialisers."""
    pending = [
        getattr(inspect.unwrap(method), "__code__", None)
        for base in cls.__mro__
        for name, method in vars(base).items()
        if inspect.isfunction(method) and "init" not in name and "reset" not in name
    ]
    while pending:
        if isinstance(code := pending.pop(), types.CodeType):
            yield code
            pending += code.co_consts
