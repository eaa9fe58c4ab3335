"""The PyTorch slots, which run on any of torch's devices: slot 8, and slots 1 and 2 where the C++
InfiniOps has them."""

import functools
import importlib.util
from collections.abc import Callable, Collection, Iterator

from infini.backends.aten import derived
from infini.core import memory
from infini.core.contract import CONTRACTS, Contract
from infini.core.platforms import Platform
from infini.dispatch.call import Call
from infini.dispatch.registry import Implementation, import_modules
from infini.dispatch.selection import ATEN_SLOT
from infini.runtime.plan import Work


def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def first_slot(platform: Platform) -> int | None:
    return 1 if _has_torch() else None


def implementations(contract: Contract, platform: Platform) -> Iterator[Implementation]:
    memory.require_for_torch()
    if contract.name in derived.names():
        yield Implementation(ATEN_SLOT, "torch", _plan_derived)
        return

    from infini.backends.aten.formulas import formula_of

    load_formulas()
    if formula := formula_of(contract):
        for slot in (*formula.other_slots, ATEN_SLOT):
            yield Implementation(slot, "torch", formula.plan)


def _plan_derived(call: Call) -> Work:
    """Plans a call with ATen's own overload, or with the operator's formula if ATen lacks one."""
    from infini.backends.aten.derived import forms, operators
    from infini.backends.aten.formulas import FORMULAS

    if call.signature in forms.forms_of(call.name):
        return operators.plan(call)
    load_formulas()
    return FORMULAS[call.name].plan(call)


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


def _check_for_providers(own_check: Callable[[Call], None] | None, call: Call) -> None:
    """If torch is installed, lets ATen check the dtypes that a declared operator's contract leaves
    open."""
    if own_check:
        own_check(call)
    if _has_torch():
        memory.require_for_torch()
        from infini.backends.aten.derived import operators

        operators.check_for_providers(call)


for _declared in map(CONTRACTS.__getitem__, derived.names() & CONTRACTS.keys()):
    _declared.check_for_providers = functools.partial(
        _check_for_providers, _declared.check_for_providers
    )
