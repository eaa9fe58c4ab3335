"""Every kernel that the contracts' cases launch compiles for three GPUs, and fits them."""

import importlib.util

import pytest

from infini.cli import conformance
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from tests.support.triton_targets import (
    BY_THE_VENDOR,
    TARGETS,
    compile_launch,
    launches,
    planner_name,
    served_operators,
)
from tests.support.triton_workers import compiling, needs_triton

SERVED = served_operators() if importlib.util.find_spec("triton") else []


def heaviest_launches(name, target):
    """For each of the operator's kernels, the launch with the most data."""
    contract = CONTRACTS[name]
    tested = contract.tested_dtypes
    cases = conformance.cases(contract, dtypes.bfloat16 if dtypes.bfloat16 in tested else tested[0])
    found = [x for case in cases for x in launches(name, case.arguments, TARGETS[target].platform)]
    found.sort(key=lambda launch: sum(tensor.size for tensor in launch.tensors.values()))
    return list({launch.kernel: launch for launch in found}.values())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", SERVED)
@compiling
def test_kernels_compile(name, target):
    found = heaviest_launches(name, target)
    assert found or planner_name(name) in BY_THE_VENDOR
    for launch in found:
        compile_launch(launch, target)


@needs_triton
def test_at_least_45_operators_have_kernels():
    """Each of `SERVED` is compiled above, and run in `test_interpreted_cases.py`."""
    assert len([name for name in SERVED if planner_name(name) not in BY_THE_VENDOR]) >= 45
