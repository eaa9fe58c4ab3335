"""Decides whether a provider can be used, without loading or compiling it, and loads it later."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from enum import Enum, IntEnum
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from infini.backends import REGISTRY
from infini.backends.linked import c_functions, c_prototypes, loader, providers, schema_probe
from infini.backends.linked.library import Library
from infini.backends.linked.location import Location, locate
from infini.backends.linked.prototypes import Prototype
from infini.backends.linked.providers import Inactive, Provider
from infini.backends.linked.symbols import Symbols
from infini.core import memory, platforms
from infini.core.errors import is_installed, missing_extra

if TYPE_CHECKING:
    from infini.backends.linked.glue import Glue


class Kind(Enum):
    C = "C"
    CPP = "C++"
    SCHEMA = "dispatcher"
    PYTHON = "Python"


class Resolution(NamedTuple):
    file: Path | None
    reason: str | None
    """Why the provider is inactive, or `None` if it is active."""
    kind: Kind | None = None
    load: Callable[[], Any] | None = None
    glue: Glue | None = None
    form: Provider | None = None
    """The provider in the form that is installed, if it is active."""


class _Miss(IntEnum):
    """How far the search for one form of a function got before it failed."""

    NO_FILE = 0
    NO_FUNCTION = 1
    OTHER_SCHEMA = 2


class _NotThisForm(Inactive):
    def __init__(self, reason: str, miss: _Miss) -> None:
        super().__init__(reason)
        self.miss = miss


_loading = threading.Lock()
_functions: dict[Provider, Any] = {}


@functools.cache
def resolve(provider: Provider) -> Resolution:
    """Finds the provider's file and installed form, or the reason why it is inactive. The caller
    must already know that the platform is present and the slot is selected."""
    missed: dict[Library | None, tuple[_Miss, Resolution]] = {}
    nearest = _Miss.NO_FILE
    for form in provider.in_each_form():
        # A second file with the same operator is a stale build, and loading both would abort.
        if nearest is _Miss.OTHER_SCHEMA and form.library not in missed:
            break
        found, miss = _resolve_form(form)
        if miss is None:
            return found if found.reason else found._replace(form=form)
        missed.setdefault(form.library, (miss, found))
        nearest = max(nearest, miss)
    best = [found for miss, found in missed.values() if miss is nearest]
    return Resolution(best[0].file, "; ".join(dict.fromkeys(str(each.reason) for each in best)))


def _resolve_form(provider: Provider) -> tuple[Resolution, _Miss | None]:
    file = None
    try:
        if provider.tensors == "torch":
            _require_torch("it")
        if provider.library is None:
            return Resolution(None, None, Kind.PYTHON, lambda: None), None
        location = locate(provider.library)
        file = location.file
        if provider.schema:
            return _resolve_schema(provider, file), None
        if provider.prototype and not _is_c(provider, provider.prototype, _symbols(file)):
            return _resolve_cpp(provider, provider.prototype, location), None
        return _resolve_c(provider, file), None
    except _NotThisForm as error:
        return Resolution(file, str(error)), error.miss
    except (Inactive, OSError) as error:  # Listing slots must survive a broken installation.
        return Resolution(file, str(error)), None if file else _Miss.NO_FILE


def is_expected(provider: Provider) -> bool:
    """Whether the user would expect the provider to be active, having installed it or the package
    that it links.

    The shipped providers for the CPU do not count. They are examples, which a machine with no
    compiler goes without.
    """
    if not provider.is_shipped:
        return True
    if provider.platform == platforms.CPU.name or provider.library is None:
        return False
    return any(metadata.distributions(name=provider.library.distribution))


def function(provider: Provider) -> Any:
    """Returns the library's function. The first request compiles any glue that the cache lacks."""
    resolved = resolve(provider)
    if resolved.load is None:
        raise Inactive(resolved.reason)
    with _loading:  # A second copy of the glue would register its operators twice, and abort.
        if provider not in _functions:
            try:
                _functions[provider] = resolved.load()
            except OSError as error:
                raise Inactive(
                    f"the library cannot be loaded: {error.__cause__ or error}"
                ) from None
            providers.CALLED.add(provider)
        return _functions[provider]


_symbols = functools.lru_cache(maxsize=2)(Symbols)


def _require_torch(what: str) -> None:
    if not is_installed("torch"):
        raise Inactive(str(missing_extra(what, "linked", ImportError(name="torch"))))
    memory.require_for_torch()


def _is_c(provider: Provider, prototype: Prototype, symbols: Symbols) -> bool:
    """Whether to treat the symbol as a C function. A symbol that the file exports as neither C nor
    C++ counts as C if it is valid C."""
    if symbols.mangled(prototype):
        return False
    return bool(provider.interface) or symbols.exports(prototype.name)


def _resolve_c(provider: Provider, file: Path) -> Resolution:
    interface, symbols = provider.interface, _symbols(file)
    if interface is None:
        prototype = provider.prototype
        assert prototype is not None
        try:
            interface = c_prototypes.parse_all(prototype.symbol, prototype.returns)
        except ValueError as error:
            rule = str(error).removeprefix("link: ")
            raise Inactive(f"{provider.function_name} is a C function, so {rule}") from None
    for name in interface.names:
        if not symbols.exports(name):
            if provider.prototype:
                raise _not_exported(file, str(provider.symbol), symbols.nearest(provider.prototype))
            raise _not_exported(file, f"the C function {name}", symbols.nearest_to_c(name))
    # Dependencies are checked only if the device is present, since a container image may be built
    # with no device, and so with no driver.
    if platforms.find(provider.platform) and (missing := loader.missing_dependencies(file)):
        raise Inactive(f"{file.name} needs {', '.join(missing)}, which the loader does not find")
    load = functools.partial(c_functions.bind, file, interface, provider.operator)
    return Resolution(file, None, Kind.C, load)


def _not_exported(file: Path, what: str, nearest: list[str]) -> Inactive:
    hint = f"; the nearest are: {'; '.join(nearest)}" if nearest else ""
    return _NotThisForm(f"{file.name} does not export {what}{hint}", _Miss.NO_FUNCTION)


def _check_abi(file: Path) -> None:
    import torch

    theirs, ours = _symbols(file).cxx11_abi(), torch.compiled_with_cxx11_abi()
    if theirs not in (None, ours):
        built = f"{file.name} was built with _GLIBCXX_USE_CXX11_ABI={int(not ours)}"
        raise Inactive(f"the C++ ABI differs: {built}, and torch with {int(ours)}")


def _siblings(provider: Provider) -> list[Provider]:
    """Returns the provider and the other selected providers of its library, which share one check
    or one compile."""
    return [provider] + [
        form
        for other in providers.declared(provider.platform)
        if REGISTRY.selects(other.operator, other.slot)
        for form in other.in_each_form()
        if form.library == provider.library
    ]


def _resolve_schema(provider: Provider, file: Path) -> Resolution:
    _require_torch("a `schema`")
    from infini.backends.linked import schemas

    def expected(of: Provider) -> schemas.Expected:
        return str(of.schema), str(of.dispatch_key)

    _check_abi(file)
    together = tuple(sorted({expected(other) for other in _siblings(provider) if other.schema}))
    problems = schemas.problems(file, platforms.known()[provider.platform], together)
    if problem := problems[together.index(expected(provider))]:
        if problem.startswith(schema_probe.NOT_REGISTERED):
            raise _NotThisForm(problem, _Miss.NO_FUNCTION)
        if problem.startswith(schema_probe.DIFFERS):
            raise _NotThisForm(problem, _Miss.OTHER_SCHEMA)
        raise Inactive(problem)
    load = functools.partial(schemas.load, file, str(provider.schema))
    return Resolution(file, None, Kind.SCHEMA, load)


def _resolve_cpp(provider: Provider, prototype: Prototype, location: Location) -> Resolution:
    _require_torch("a C++ function")
    from infini.backends.linked.glue import Glue, bind

    file, root = location
    _check_abi(file)
    symbols = _symbols(file)
    mangled = symbols.mangled(prototype)
    if mangled is None:
        raise _not_exported(file, prototype.symbol, symbols.nearest(prototype))
    together = [other.prototype for other in _siblings(provider) if other.prototype]
    exported = [other for other in together if symbols.mangled(other)]
    glue = Glue(exported, platforms.known()[provider.platform], root)
    glue.check_obtainable()
    return Resolution(
        file, None, Kind.CPP, lambda: bind(glue.operator(prototype), file, mangled), glue
    )
