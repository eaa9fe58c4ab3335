"""Slot 8, and 1 and 2 where the C++ InfiniOps has them: PyTorch, on any of its devices."""

import functools
import importlib.util
from collections.abc import Collection, Iterator

from infini.core.contract import Contract
from infini.core.platforms import Platform
from infini.core.registry import Implementation, import_modules
from infini.core.selection import ATEN_SLOT


def first_slot(platform: Platform) -> int | None:
    return 1 if importlib.util.find_spec("torch") else None


def implementations(contract: Contract, platform: Platform) -> Iterator[Implementation]:
    from infini.backends.aten.formulas import FORMULAS

    _load_formulas()
    if formula := FORMULAS.get(contract.name):
        for slot in (*formula.other_slots, ATEN_SLOT):
            yield Implementation(slot, "torch", formula.plan)


@functools.cache
def _load_formulas() -> None:
    import_modules(__name__)


def derived_names() -> Collection[str]:
    return ()


def derive(name: str) -> Contract | None:
    return None
