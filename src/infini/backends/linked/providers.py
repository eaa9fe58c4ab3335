"""Declaring providers. Nothing here looks at a library."""

import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

from infini.backends import REGISTRY
from infini.backends.linked import prototypes
from infini.backends.linked.slots import SLOTS
from infini.core import platforms
from infini.core.contract import Contract
from infini.core.errors import suggestion
from infini.core.signatures import TENSOR_TYPES
from infini.dispatch import registry

ENTRY_POINTS = "infini.providers"
_SHIPPED = "infini.backends.linked.shipped"

Adapter = TypeVar("Adapter", bound=Callable[..., None])


class Inactive(Exception):
    """Why a provider cannot be used on this machine."""


@dataclass(frozen=True)
class Library:
    """A shared object in an installed Python distribution.

    `glob` must match exactly one file. It is relative to the folder that the distribution is
    installed in, or to the project's folder if the install is editable.
    """

    name: str
    _: KW_ONLY
    distribution: str
    glob: str

    def __post_init__(self) -> None:
        for name, text in vars(self).items():
            _check_text("Library", name, text)
        if {"", ".", ".."} & set(self.glob.split("/")) or "**" in self.glob:
            rule = "a relative path to a file, without `.`, `..` or `**`"
            raise ValueError(f"Library: `glob` needs {rule}, got {self.glob!r}")


@dataclass(frozen=True, eq=False)
class Provider:
    """The arguments of one `link`. Exactly one of `prototype` and `schema` is there."""

    operator: str
    platform: str
    slot: int
    library: Library
    adapter: Callable[..., None]
    prototype: prototypes.Prototype | None
    schema: str | None
    dispatch_key: str | None
    strided: tuple[str, ...]
    declines: Callable[..., str | None] | None

    @property
    def function_name(self) -> str:
        return self.prototype.name if self.prototype else str(self.schema).partition("(")[0]

    @property
    def is_shipped(self) -> bool:
        return str(self.adapter.__module__).startswith(_SHIPPED)


PROVIDERS: dict[tuple[str, str, int], Provider] = {}
CALLED: set[Provider] = set()
"""Those that plans may refer to."""


def link(
    operator: str,
    *,
    platform: str,
    slot: int,
    library: Library,
    symbol: str | None = None,
    returns: str | None = None,
    headers: Sequence[str] = (),
    schema: str | None = None,
    dispatch_key: str | None = None,
    strided: Sequence[str] = (),
    declines: Callable[..., str | None] | None = None,
) -> Callable[[Adapter], Adapter]:
    """Makes a function of `library` the operator's implementation in `slot`, from 16 to 31.

    Name the function either by its demangled C++ `symbol`, with the type that it `returns` and any
    `headers` that those need, or by its torch dispatcher `schema`, with the `dispatch_key` that
    must have a kernel.

    The decorated adapter is passed that function, and then the operator's arguments that it names.
    It writes the outputs. Tensors arrive as contiguous torch tensors, except that those listed in
    `strided` need only a last stride of 1.

    `declines` also names arguments, or `device`, and is passed tensors without data. It returns
    the reason why the library cannot serve such a call, or `None`.
    """
    contract = _contract(operator)
    _check_place(platform, slot, library)
    headers, strided = _texts("headers", headers), _texts("strided", strided)
    if (symbol is None) == (schema is None):
        raise TypeError("link: needs exactly one of `symbol` and `schema`")
    prototype = None
    if symbol is not None:
        _check_absent("symbol", dispatch_key=dispatch_key)
        _check_text("link", "symbol", symbol)
        prototype = prototypes.parse(symbol, _check_text("link", "returns", returns), headers)
    else:
        _check_absent("schema", returns=returns, headers=headers)
        _check_text("link", "schema", schema)
        _check_text("link", "dispatch_key", dispatch_key)
    tensors = [p.name for form in contract.signatures for p in form if p.type in TENSOR_TYPES]
    _check_names("`strided`", strided, tensors, f"a tensor of {operator}")
    if declines is not None:
        _check_function("`declines`", declines, 0, contract, "device")

    def declare(adapter: Adapter) -> Adapter:
        _check_function("the adapter", adapter, 1, contract)
        function = (prototype, schema, dispatch_key)
        _add(Provider(operator, platform, slot, library, adapter, *function, strided, declines))
        return adapter

    return declare


def _add(provider: Provider) -> None:
    """Anyone may replace a shipped provider, whichever of the two is declared first."""
    place = (provider.operator, provider.platform, provider.slot)
    if holder := PROVIDERS.get(place):
        if provider.is_shipped:
            return
        if not holder.is_shipped or holder in CALLED:
            where = f"slot {provider.slot} of {provider.operator} on {provider.platform}"
            raise ValueError(f"link: {where} is already in use, by {holder.function_name}")
    PROVIDERS[place] = provider
    registry.forget_offers()


def declared() -> list[Provider]:
    load_modules()
    return list(PROVIDERS.values())


@functools.cache
def load_modules() -> dict[str, str]:
    """Imports the modules that declare providers. Returns the entry points that fail, and why."""
    from importlib import metadata

    registry.import_modules(_SHIPPED)
    failures = {}
    for point in metadata.entry_points(group=ENTRY_POINTS):
        try:
            point.load()
        except Exception as error:  # One broken package must not take the other slots with it.
            name = f"{point.name} = {point.value}"
            failures[name] = f"{type(error).__name__}: {error}"
            warnings.warn(f"the providers of `{name}` are left out: {failures[name]}", stacklevel=2)
    return failures


def _contract(operator: str) -> Contract:
    contract = REGISTRY.contract(_check_text("link", "operator", operator))
    if contract is None:
        hint = suggestion(operator, REGISTRY.known_names())
        raise ValueError(f"link: there is no operator {operator!r}{hint}")
    return contract


def _check_place(platform: str, slot: int, library: Library) -> None:
    if _check_text("link", "platform", platform) not in platforms.PLATFORMS:
        names = ", ".join(platforms.PLATFORMS)
        raise ValueError(f"link: `platform` needs one of {names}, got {platform!r}")
    if type(slot) is not int or slot not in SLOTS:
        kind = ValueError if type(slot) is int else TypeError
        raise kind(f"link: `slot` needs an int from {SLOTS[0]} to {SLOTS[-1]}, got {slot!r}")
    if not isinstance(library, Library):
        raise TypeError(f"link: `library` needs an infini.Library, got {library!r}")


def _check_text(owner: str, name: str, text: object) -> str:
    if not isinstance(text, str) or not text.strip():
        kind = ValueError if isinstance(text, str) else TypeError
        raise kind(f"{owner}: `{name}` needs a str that is not empty, got {text!r}")
    return text


def _texts(name: str, texts: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(texts, list | tuple):
        raise TypeError(f"link: `{name}` needs a list of str, got {texts!r}")
    return tuple(_check_text("link", name, text) for text in texts)


def _check_absent(beside: str, **others: object) -> None:
    for name, value in others.items():
        if value:
            raise TypeError(f"link: `{name}` does not go with `{beside}`")


def _check_names(what: str, names: Sequence[str], known: Collection[str], role: str) -> None:
    for name in names:
        if name not in known:
            hint = suggestion(name, known)
            raise ValueError(f"link: {what} names `{name}`, which is not {role}{hint}")


def _check_function(what: str, function: Any, leading: int, contract: Contract, *more: str) -> None:
    if not inspect.isfunction(function):
        raise TypeError(f"link: {what} needs to be a Python function, got {function!r}")
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    if any(p.kind > p.POSITIONAL_OR_KEYWORD for p in parameters.values()):
        raise TypeError(f"link: {what} needs named positional parameters only")
    if len(parameters) < leading:
        raise TypeError(f"link: {what} needs a first parameter, for the library's function")
    known = [*contract.parameter_names, *more]
    _check_names(what, list(parameters)[leading:], known, f"a parameter of {contract.name}")
