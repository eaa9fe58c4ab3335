"""Finds out whether a provider can be used, which loads and compiles nothing, and then loads it."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from infini.backends import REGISTRY
from infini.backends.linked import providers, schemas
from infini.backends.linked.glue import Glue, bind
from infini.backends.linked.location import Location, locate
from infini.backends.linked.prototypes import Prototype
from infini.backends.linked.providers import Inactive, Provider
from infini.backends.linked.symbols import Symbols
from infini.core.platforms import PLATFORMS


class Resolution(NamedTuple):
    file: Path | None
    reason: str | None
    """Why the provider is inactive, if it is."""
    load: Callable[[], Callable[..., Any]] | None = None
    glue: Glue | None = None


_loading = threading.Lock()
_functions: dict[Provider, Callable[..., Any]] = {}


@functools.cache
def resolve(provider: Provider) -> Resolution:
    """Whether its platform is present, and its slot selected, is for the caller to ask first."""
    file = None
    try:
        location = _location(provider.library)
        file = location.file
        _check_abi(file)
        if provider.prototype is None:
            return _resolve_schema(provider, file)
        return _resolve_symbol(provider, provider.prototype, location)
    except (Inactive, OSError) as error:  # Listing slots must survive a broken installation.
        return Resolution(file, str(error))


def function(provider: Provider) -> Callable[..., Any]:
    """What the adapter is passed. The first request compiles any glue that the cache lacks."""
    _, reason, load, _ = resolve(provider)
    if load is None:
        raise Inactive(reason)
    with _loading:  # A second copy of the glue would register its operators twice, and abort.
        if provider not in _functions:
            try:
                _functions[provider] = load()
            except OSError as error:
                raise Inactive(
                    f"the library cannot be loaded: {error.__cause__ or error}"
                ) from None
            providers.CALLED.add(provider)
        return _functions[provider]


_location = functools.cache(locate)
_symbols = functools.lru_cache(maxsize=2)(Symbols)


def _check_abi(file: Path) -> None:
    theirs, ours = _symbols(file).cxx11_abi(), torch.compiled_with_cxx11_abi()
    if theirs not in (None, ours):
        built = f"{file.name} was built with _GLIBCXX_USE_CXX11_ABI={int(not ours)}"
        raise Inactive(f"the C++ ABI differs: {built}, and torch with {int(ours)}")


def _siblings(provider: Provider) -> list[Provider]:
    """It and the selected providers of its library, which share one check or one compile."""
    return [provider] + [
        other
        for other in providers.declared()
        if (other.library, other.platform) == (provider.library, provider.platform)
        and REGISTRY.selects(other.operator, other.slot)
    ]


def _resolve_schema(provider: Provider, file: Path) -> Resolution:
    def expected(of: Provider) -> schemas.Expected:
        return str(of.schema), str(of.dispatch_key)

    together = tuple(sorted({expected(other) for other in _siblings(provider) if other.schema}))
    problems = schemas.problems(file, PLATFORMS[provider.platform], together)
    if problem := problems[together.index(expected(provider))]:
        raise Inactive(problem)
    return Resolution(file, None, functools.partial(schemas.load, file, str(provider.schema)))


def _resolve_symbol(provider: Provider, prototype: Prototype, location: Location) -> Resolution:
    file, root = location
    symbols = _symbols(file)
    mangled = symbols.mangled(prototype)
    if mangled is None:
        nearest = "; ".join(symbols.nearest(prototype))
        hint = nearest and f"; the nearest are: {nearest}"
        raise Inactive(f"{file.name} does not export {prototype.symbol}{hint}")
    together = [other.prototype for other in _siblings(provider) if other.prototype]
    exported = [other for other in together if symbols.mangled(other)]
    glue = Glue(exported, PLATFORMS[provider.platform], root)
    glue.check_obtainable()
    return Resolution(file, None, lambda: bind(glue.operator(prototype), file, mangled), glue)
