"""Sample calls of the operators, for tests, `infini check` and `infini bench`. Internal."""

from collections.abc import Iterator

from infini.core.contract import Contract
from infini.core.dtypes import DType
from infini.dispatch.registry import import_modules
from infini.samples import aten as aten
from infini.samples.generators import InputGenerator
from infini.samples.registry import (
    FAMILIES,
    Case,
    Cases,
    Family,
    Variation,
    Workload,
    Workloads,
    cases_of,
    variation_of,
    workloads_of,
)

import_modules(__name__)


def _family(contract: Contract) -> Family | None:
    if contract.name in cases_of.by_operator or contract.target:
        return None
    return FAMILIES.get(contract.check.__module__.removeprefix("infini.contracts."))


def _case_maker(contract: Contract) -> Cases | None:
    if contract.name in cases_of.by_operator:
        return cases_of.by_operator[contract.name]
    if contract.target and contract.signatures is contract.target.signatures:  # An alias.
        return _case_maker(contract.target)
    return family.cases if (family := _family(contract)) else None


def _workload_maker(contract: Contract) -> Workloads | None:
    family = _family(contract)
    return workloads_of.by_operator.get(contract.name, family.workloads if family else None)


def has_cases(contract: Contract) -> bool:
    return _case_maker(contract) is not None or aten.has_cases(contract.name)


def has_workloads(contract: Contract) -> bool:
    return _workload_maker(contract) is not None


def cases(contract: Contract, dtype: DType) -> Iterator[Case]:
    if make := _case_maker(contract):
        yield from make(InputGenerator(dtype, contract.name))
    elif aten.has_cases(contract.name):
        from infini.samples.aten import cases as derived  # It imports torch.

        yield from derived.cases(contract, dtype)


def workloads(
    contract: Contract, dtype: DType, more_rows: tuple[int, ...] = ()
) -> Iterator[Workload]:
    if make := _workload_maker(contract):
        yield from make(InputGenerator(dtype, contract.name, more_rows))


def variation(contract: Contract) -> Variation | None:
    return variation_of.by_operator.get(contract.name)
