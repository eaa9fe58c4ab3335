"""Slot 8, and 1 and 2 where the C++ InfiniOps has them: PyTorch, on any of its devices."""

import functools
import importlib.util
from collections.abc import Collection, Iterator

from infini.backends.aten import derived
from infini.core import memory
from infini.core.contract import Contract
from infini.core.platforms import Platform
from infini.dispatch.registry import Implementation, import_modules
from infini.dispatch.selection import ATEN_SLOT


def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def first_slot(platform: Platform) -> int | None:
    return 1 if _has_torch() else None


def implementations(contract: Contract, platform: Platform) -> Iterator[Implementation]:
    memory.require_for_torch()
    if contract.name in derived.names():
        from infini.backends.aten.derived import operators

        yield Implementation(ATEN_SLOT, "torch", operators.plan)
        return

    from infini.backends.aten.formulas import FORMULAS

    load_formulas()
    if formula := FORMULAS.get(contract.name):
        for slot in (*formula.other_slots, ATEN_SLOT):
            yield Implementation(slot, "torch", formula.plan)


@functools.cache
def load_formulas() -> None:
    import_modules(__name__)


def derived_names() -> Collection[str]:
    return derived.names()


def derive(name: str) -> Contract | None:
    if not _has_torch():
        return None
    memory.require_for_torch()
    from infini.backends.aten.derived import operators

    return operators.derive(name)
