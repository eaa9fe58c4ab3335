"""Finds the code that a replacement goes around, and whether other code has patched any of it.

That code is the `forward` of a class, the methods and functions that it names, and in turn those
that they name in their own file or in `torch.nn.functional`. So a patch of `apply_rotary_pos_emb`
is seen, and so is one of `rotate_half` or of `F.linear`.
"""

import dis
import functools
import inspect
import re
import sys
import weakref
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from infini.integrations.acceleration import bytecode

INTERFACE = "ALL_ATTENTION_FUNCTIONS"
"""transformers' table of attention functions. A model's file may be given a table of its own."""
_LIBRARIES = frozenset({"torch", "transformers", "kernels"})
"""A decorator from one of these packages is part of the stock code, and not a patch."""
_FUNCTIONAL = "torch.nn.functional"
_ARITHMETIC = ("torch", "torch.linalg", "torch.special", _FUNCTIONAL)
_QUESTION = re.compile(r"^_?(is|are|has)_|torch_function")
"""Matches functions such as `is_tracing`. Tracers patch them, but they compute no result."""


class Original:
    """A snapshot of one module class's code, against which later patches are detected."""

    def __init__(self, cls: type[nn.Module]) -> None:
        self.forward = cls.forward
        self.undecorated = unwrapped(cls.forward)[-1]
        calls: tuple[object, object] = cls.__call__, cls._call_impl
        is_stock = all(_home(each).partition(".")[0] in _LIBRARIES for each in calls)
        self.call: object = calls[0] if is_stock else None
        self.call_impl = calls[1]
        """A parent may skip the class's `__call__` and `_call_impl` only while they are these."""
        self.patched: str | None = None
        """The name of something that was already patched when the snapshot was taken, if any."""
        self._links: dict[tuple[ModuleType, str], object] = {}
        self._methods: dict[str, object] = {}
        self._add_method(cls, "forward")
        del self._methods["forward"]
        self.links = tuple((owner, name, value) for (owner, name), value in self._links.items())
        self.methods = tuple(self._methods.items())

    def is_run_by(self, module: nn.Module) -> bool:
        """Whether the module's class would run this code now, and all of it is stock."""
        cls = type(module)
        if cls.forward is not self.forward or self.patched:
            return False
        for owner, name, value in self.links:
            if getattr(owner, name, None) is not value:
                return False
        for name, value in self.methods:
            if getattr(cls, name, None) is not value or name in module.__dict__:
                return False
        return True

    def is_all_of(self, module: nn.Module) -> bool:
        """Whether neither the module's code nor the `__call__` of its class has been patched."""
        cls = type(module)
        is_called = cls.__call__ is self.call and cls._call_impl is self.call_impl
        return is_called and self.is_run_by(module)

    def as_it_is_now(self, cls: Any) -> list[object]:
        """Returns what now stands in the place of each part, which a patch or its end changes."""
        links = (getattr(owner, name, None) for owner, name, _ in self.links)
        methods = (getattr(cls, name, None) for name, _ in self.methods)
        return [cls.forward, cls.__call__, cls._call_impl, *links, *methods]

    def _add_method(self, cls: type, name: str) -> None:
        self._methods[name] = value = getattr(cls, name)
        *wrappers, function = unwrapped(value)
        home = _home(function)
        owner = getattr(getattr(function, "__code__", None), "co_qualname", "")
        owner = (owner or getattr(function, "__qualname__", "")).rpartition(".")[0]
        is_its_own = any(
            (base.__module__, base.__qualname__) == (home, owner) for base in cls.__mro__
        )
        if is_its_own and _are_from(wrappers, home):
            self._follow(function, cls)
        else:
            self.patched = f"{cls.__name__}.{name}"

    def _follow(self, function: FunctionType, cls: type | None) -> None:
        """Adds the functions that this one names and, if it is a method of `cls`, the methods."""
        home = _home(function)
        for code in bytecode.nested_codes(function.__code__):
            for first, *attributes in bytecode.attributes_after(code, ("LOAD_GLOBAL",)):
                owner, name = sys.modules.get(home), first
                while attributes and isinstance(inner := _look_up(owner, name), ModuleType):
                    owner, name = inner, attributes.pop(0)
                if owner and owner.__name__ in (home, *_ARITHMETIC) and not _QUESTION.search(name):
                    self._add_function(owner, name, home)
            for name in code.co_names if cls else ():
                if cls and name not in self._methods and _is_method(cls, name):
                    self._add_method(cls, name)

    def _add_function(self, owner: ModuleType, name: str, caller: str) -> None:
        value = _look_up(owner, name)
        if name == INTERFACE and value is not None:
            self._links[owner, name] = value
            if not is_shared_interface(value):
                self.patched = f"{owner.__name__.rpartition('.')[2]}.{name}"
        if (owner, name) in self._links or not callable(value) or isinstance(value, type):
            return
        self._links[owner, name] = value
        *wrappers, function = unwrapped(value)
        is_defined_there = _home(function) == owner.__name__ and isinstance(function, FunctionType)
        if name in _top_level(owner.__name__)[0]:
            is_stock = is_defined_there and function.__code__.co_name == name
        else:
            is_stock = _are_from([function], owner.__name__)
        if not (is_stock and _are_from(wrappers, owner.__name__)):
            self.patched = f"{owner.__name__.rpartition('.')[2]}.{name}"
        elif is_defined_there and owner.__name__ in (caller, _FUNCTIONAL):
            self._follow(function, None)


_KNOWN: weakref.WeakKeyDictionary[type, Original] = weakref.WeakKeyDictionary()


def original_of(module: nn.Module) -> Original:
    """Returns the code of the module's class, which is read again only if it has changed."""
    known = _KNOWN.get(type(module))
    if known is None or not known.is_all_of(module):
        known = _KNOWN[type(module)] = Original(type(module))
    return known


def objection(module: nn.Module) -> str | None:
    """Returns which patch keeps us from replacing the module, or `None` if it has no patch."""
    original = original_of(module)
    own = (f"its {name}" for name, _ in original.methods if name in vars(module))
    patched = original.patched or next(own, None)
    return patched and f"other code has replaced {patched}"


def is_shared_interface(table: object) -> bool:
    return table is _look_up(sys.modules.get("transformers.modeling_utils"), INTERFACE)


def _look_up(owner: ModuleType | None, name: str) -> Any:
    """Returns an attribute of a Python module, without the lazy import that `getattr` may start."""
    return getattr(owner, "__dict__", {}).get(name)


def _is_method(cls: type, name: str) -> bool:
    found = inspect.getattr_static(cls, name, None)
    return callable(found) and not (isinstance(found, type) or hasattr(nn.Module, name))


def unwrapped(value: Any) -> list[Any]:
    """Returns a callable's decorators, outermost first, and then what they decorate."""
    chain = [value]
    forward = type(value).forward if isinstance(value, nn.Module) else None
    if forward and _home(forward).startswith("kernels."):
        # The package `kernels` turns a function into a module, whose `forward` closes over it.
        chain = [forward, inspect.getclosurevars(forward).nonlocals.get("func")]
    while (inner := getattr(chain[-1], "__wrapped__", None)) is not None and inner not in chain:
        chain.append(inner)
    return chain


def _home(value: object) -> str:
    """Returns the name of the Python module that defines the value. A function is judged by its
    globals, since `functools.wraps` gives a patch the `__module__` of what it wraps."""
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__"))
    if inspect.isbuiltin(value):
        return "torch"
    return type(value).__module__


def _are_from(values: list[Any], home: str) -> bool:
    """Whether all come from the libraries, or from a package that `home` is in or imports."""
    packages = _LIBRARIES | {home.partition(".")[0]}
    return all(
        (package := _home(value).partition(".")[0]) in packages
        or (package in _top_level(home)[1] and not isinstance(value, functools.partial))
        for value in values
    )


@functools.cache
def _top_level(home: str) -> tuple[frozenset[str], frozenset[str]]:
    """Returns what a module's source defines and the packages that it imports, if it can be read.
    The module's own dictionary cannot tell, since that is what a patch changes."""
    try:
        code = sys.modules[home].__spec__.loader.get_code(home)  # type: ignore[union-attr]
        instructions = list(dis.get_instructions(code))
    except (KeyError, AttributeError, ImportError, OSError, TypeError):
        return frozenset(), frozenset()
    imported = {each.argval for each in instructions if each.opname == "IMPORT_NAME"}
    # A name that is also imported is defined only as a fallback.
    defined = {each.co_name for each in code.co_consts if isinstance(each, CodeType)}
    defined -= {each.argval for each in instructions if each.opname == "IMPORT_FROM"}
    return frozenset(defined), frozenset(name.partition(".")[0] for name in imported)
