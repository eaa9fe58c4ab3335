"""Runs code from vendors' packages, and turns a failure there into a warning.

No lock is held here, since one could deadlock against an import's. Two threads may both load a
package, and then get the same object from it.
"""

import functools
import itertools
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from infini.core import memory

_Result = TypeVar("_Result")
_failures: dict[str, object] = {}


class HalfImported(Exception):
    """Raised when loading fails on a module that is still being imported, so a retry may work."""


def attempt(what: str, module: str | None, work: Callable[[], _Result]) -> _Result | None:
    """Runs `work`. If that fails, warns once and returns `None`, now and in later attempts."""
    if what in _failures:
        return None
    try:
        return work()
    except (Exception, SystemExit) as error:
        if memory.shortage(error):
            raise
        if module and _is_being_imported(module):
            raise HalfImported from None
        if _failures.setdefault(what, mark := object()) is mark:
            message = f"InfiniOps cannot load {what}: {type(error).__name__}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None


def _is_being_imported(module: str) -> bool:
    """Whether the module, or a package that holds it, is still being imported."""
    names = itertools.accumulate(module.split("."), "{}.{}".format)
    specs = (getattr(sys.modules.get(name), "__spec__", None) for name in names)
    return any(getattr(spec, "_initializing", False) for spec in specs)


def load_entry_points(group: str, accept: Callable[[object], None]) -> bool:
    """Loads each entry point of `group`, and passes its object to `accept`.

    Returns false if one has to be retried later, because its module is still being imported.
    """
    is_complete = True
    for point in entry_points(group):
        what = f"the entry point `{point.name} = {point.value}` of {group}"
        module = point.value.partition(":")[0].strip()
        try:
            attempt(what, module, lambda: accept(point.load()))  # noqa: B023 - It runs at once.
        except HalfImported:
            is_complete = False
    return is_complete


@functools.cache
def entry_points(group: str) -> list[Any]:
    """Returns the group's entry points, sorted so that no clash is decided by file system order."""
    from importlib import metadata

    points = attempt(f"the entry points {group}", None, lambda: metadata.entry_points(group=group))
    return sorted(points or (), key=lambda point: (point.name, point.value))
