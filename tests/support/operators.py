"""Running the contracts' cases."""

import contextlib
import functools

import pytest

from infini import conformance, jit, ops, samples
from infini.backends import REGISTRY
from infini.backends.linked import providers
from infini.core import platforms
from infini.core.contract import CONTRACTS
from infini.dispatch import registry
from infini.dispatch.selection import LINKED_SLOTS
from tests.support.layouts import Guarded

ONLY_LINKED = {"moe_wna16_marlin_gemm"}
TESTED = {
    name: contract
    for name, contract in sorted(CONTRACTS.items())
    if samples.has_cases(contract) and name not in ONLY_LINKED
}


def usual_dtype(name, preferred):
    """`preferred`, unless the operator is not tested in it."""
    tested = CONTRACTS[name].tested_dtypes
    return preferred if preferred in tested else tested[0]


@functools.lru_cache(maxsize=8)
def cases_with_references(name, dtype):
    contract = CONTRACTS[name]
    cases = list(conformance.cases(contract, dtype))
    assert cases
    return [(case, None if case.judge else conformance.reference(contract, case)) for case in cases]


def check_on_arrays(name, dtype, slot=0, layout="dense", misalignment=0):
    for case, expected in cases_with_references(name, dtype):
        guarded = Guarded(layout, misalignment)
        arguments = conformance.map_tensors(guarded, case.arguments)
        assert getattr(ops, name)(**arguments, implementation_index=slot) is None
        conformance.compare(CONTRACTS[name], case, dtype, arguments, expected)
        guarded.check()


def own_slots(name, platform):
    """Linked slots need a C++ compile and may decline, so they have tests of their own."""
    return [slot for slot in REGISTRY.slots(CONTRACTS[name], platform) if slot not in LINKED_SLOTS]


def cpu_slots(name):
    return own_slots(name, platforms.CPU)


def forget_plans():
    for contract in CONTRACTS.values():
        if prepared := vars(ops).get(contract.class_name):
            prepared.clear_cache()


@contextlib.contextmanager
def providers_restored():
    """Undoes what the block links."""
    providers.declared()
    before = dict(providers.PROVIDERS)
    try:
        yield
    finally:
        for name in {place[0] for place in providers.PROVIDERS.keys() - before.keys()}:
            if prepared := vars(ops).get(REGISTRY.contract(name).class_name):
                prepared.clear_cache()
        providers.PROVIDERS.clear()
        providers.PROVIDERS.update(before)
        registry.forget_offers("")
        forget_plans()
        for name in ONLY_LINKED:
            vars(ops).pop(name, None)
            vars(ops).pop(CONTRACTS[name].class_name, None)


@contextlib.contextmanager
def compiled_for(target):
    forget_plans()
    try:
        with jit.using_target(target):
            yield
    finally:
        forget_plans()


def target_with_lanes(lanes, checked=False):
    """The host's instruction set of that float32 width, or else its best one made to use it."""
    hosts = jit.targets.host_targets()
    # The dot instructions of these features have no wider form.
    narrow = {"avxvnni", "neon", "dotprod", "i8mm", "bf16"}
    widened = hosts[0]._replace(features=hosts[0].features - narrow)
    native = next((target for target in hosts if target.vector_bytes == 4 * lanes), widened)
    return native._replace(vector_bytes=4 * lanes, checked=checked)


each_cpu_slot = pytest.mark.parametrize("slot", [0, 8])
