"""Reads a function's bytecode, to learn which globals and attributes it uses, and how."""

import builtins
import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from torch import nn

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CALLS = ("CALL_FUNCTION", "PRECALL", "CALL")
_IMPURE = {
    *("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME"),
    *("MAKE_FUNCTION", "PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH", "YIELD_VALUE"),
}


@functools.lru_cache(1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def is_self_contained(code: CodeType) -> bool:
    """Whether it has no closure, assigns only to its locals, and catches no exception.

    It may not name an attribute such as `__class__`, which leads to objects that nothing guards.
    """
    if code.co_freevars or any(name.startswith("__") for name in code.co_names):
        return False
    instructions = _instructions(code)
    # `is` cannot be intercepted, so it may only compare with a literal such as `None`.
    return not any(each.opname in _IMPURE for each in instructions) and all(
        before.opname == "LOAD_CONST" and not each.is_jump_target
        for before, each in itertools.pairwise(instructions)
        if each.opname == "IS_OP"
    )


def only_passes(code: CodeType, name: str) -> bool:
    """Whether each use of the name ends a call of two arguments, as in `isinstance(x, name)`."""
    return all(
        after.opname in _CALLS and after.arg == 2
        for each, after in itertools.pairwise(_instructions(code))
        if each.opname in ("LOAD_GLOBAL", *_ATTRIBUTES) and each.argval == name
    )


def attributes_after(code: CodeType, opnames: tuple[str, ...]) -> Iterator[list[str]]:
    """Gives each name that such an instruction loads, with the attributes that are taken of it."""
    instructions = _instructions(code)
    for place, instruction in enumerate(instructions, 1):
        if instruction.opname in opnames:
            rest = itertools.islice(instructions, place, None)
            chain = itertools.takewhile(lambda each: each.opname in _ATTRIBUTES, rest)
            yield [instruction.argval, *(each.argval for each in chain)]


def globals_read(function: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Gives the namespaces and names behind each global: three for `nn.functional.gelu`."""
    for first, *attributes in attributes_after(function.__code__, ("LOAD_GLOBAL",)):
        namespace = function.__globals__ if first in function.__globals__ else vars(builtins)
        name = first
        for attribute in attributes:
            if not isinstance(namespace[name], ModuleType):
                break
            yield namespace, name
            namespace, name = vars(namespace[name]), attribute
        if isinstance(namespace[name], ModuleType):
            raise KeyError(name)  # Anything could be taken of it later.
        yield namespace, name


def children_only_read(parent: nn.Module) -> list[nn.Module]:
    """Returns the children whose weights the parent's methods take, and use in no other way."""
    cls: Any = type(parent)
    return [child for name, child in parent.named_children() if _only_reads(cls, name)]


@functools.lru_cache(1024)
def _only_reads(cls: type, child: str) -> bool:
    methods = (
        inspect.unwrap(method)
        for base in cls.__mro__[: cls.__mro__.index(nn.Module)]
        for name, method in vars(base).items()
        if inspect.isfunction(method) and name != "__init__"
    )
    outermost = [method.__code__ for method in methods if inspect.isfunction(method)]
    codes = (code for each in outermost for code in nested_codes(each))
    loads = (load for code in codes for load in attributes_after(code, _ATTRIBUTES))
    uses = [rest for name, *rest in loads if name == child]
    return ["weight"] in uses and all(use[:1] in (["weight"], ["bias"]) for use in uses)


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    """Gives the code, and that of each function and comprehension within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)
