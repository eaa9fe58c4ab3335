"""The providers that have been declared. Nothing here looks at a library."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from infini.backends.linked.c_prototypes import Interface
from infini.backends.linked.library import Library
from infini.backends.linked.prototypes import Prototype
from infini.core import memory, platforms, plugins
from infini.core.errors import is_installed
from infini.dispatch import registry

ENTRY_POINTS = "infini.providers"
_SHIPPED = "infini.backends.linked.shipped"


class Inactive(Exception):
    """Raised when a provider cannot be used on this machine. The message gives the reason."""


class Form(NamedTuple):
    """Where and how some versions of a library export a function. Each field has the same meaning
    as in `Provider`."""

    library: Library
    symbol: str | None = None
    prototype: Prototype | None = None
    schema: str | None = None
    dispatch_key: str | None = None
    convert: Callable[[Any], Any] | None = None
    limits: tuple[Callable[..., str | None], ...] = ()


@dataclass(frozen=True, eq=False)
class Provider:
    """An implementation of an operator, as declared by the arguments of one call of `link`."""

    operator: str
    platform: str
    slot: int
    library: Library | None
    adapter: Callable[..., object]
    symbol: str | tuple[str, ...] | None = None
    prototype: Prototype | None = None
    """The symbol parsed as C++, if it is valid C++. If it is also valid C, the library's file
    decides."""
    interface: Interface | None = None
    """The symbols parsed as C, if they are valid C."""
    schema: str | None = None
    dispatch_key: str | None = None
    strided: tuple[str, ...] = ()
    any_strides: tuple[str, ...] = ()
    tensors: str | None = None
    declines: Callable[..., str | None] | None = None
    handle: Callable[..., Any] | None = None
    convert: Callable[[Any], Any] | None = None
    """Wraps the library's function, so that it takes the arguments that the adapter passes."""
    limits: tuple[Callable[..., str | None], ...] = ()
    """More functions like `declines`, for what only this form cannot do."""
    forms: tuple[Form, ...] = ()
    """Every form, if the function differs between versions. The fields above describe the first."""

    def in_each_form(self) -> list["Provider"]:
        return [replace(self, forms=(), **form._asdict()) for form in self.forms] or [self]

    def converted(self, function: Any) -> Any:
        return self.convert(function) if self.convert else function

    @property
    def name(self) -> str:
        """The name that is shown for the provider's slot."""
        return self.library.name if self.library else str(self.adapter.__module__).partition(".")[0]

    @property
    def function_name(self) -> str:
        if self.prototype:
            return self.prototype.name
        if self.interface:
            return ", ".join(function.name for function in self.interface.functions)
        if self.schema:
            return self.schema.partition("(")[0]
        return f"{self.adapter.__module__}.{self.adapter.__qualname__}"

    @property
    def is_shipped(self) -> bool:
        return str(self.adapter.__module__).startswith(_SHIPPED)


PROVIDERS: dict[tuple[str, str, int], Provider] = {}
CALLED: set[Provider] = set()
"""The providers that have been loaded, to which plans may therefore refer."""


def add(provider: Provider) -> None:
    """Registers a provider. A user's provider takes the slot of a shipped one, whichever is
    declared first, unless the shipped one has already been loaded."""
    place = (provider.operator, provider.platform, provider.slot)
    if holder := PROVIDERS.get(place):
        if provider.is_shipped:
            return
        if not holder.is_shipped or holder in CALLED:
            where = f"slot {provider.slot} of {provider.operator} on {provider.platform}"
            raise ValueError(f"link: {where} is already in use, by {holder.function_name}")
    PROVIDERS[place] = provider
    registry.forget_offers(provider.operator)


def declared(platform: str | None = None) -> list[Provider]:
    """Returns the declared providers of one platform, or of all."""
    load_modules()
    if platform != platforms.CPU.name:
        _load_for_accelerators()
    return [each for each in list(PROVIDERS.values()) if platform in (None, each.platform)]


@functools.cache
def _load_for_accelerators() -> None:
    if is_installed("torch"):
        memory.require_for_torch()
        registry.import_modules(f"{_SHIPPED}.accelerators")


@functools.cache
def load_modules() -> dict[str, str]:
    """Imports the modules that declare providers. Returns the entry points that fail, and why."""
    registry.import_modules(f"{_SHIPPED}.cpu")
    failures = {}
    for point in plugins.entry_points(ENTRY_POINTS):
        try:
            point.load()
        except (Exception, SystemExit) as error:  # One broken package must not break the others.
            name = f"{point.name} = {point.value}"
            failures[name] = f"{type(error).__name__}: {error}"
            warnings.warn(f"the providers of `{name}` are left out: {failures[name]}", stacklevel=2)
    return failures
