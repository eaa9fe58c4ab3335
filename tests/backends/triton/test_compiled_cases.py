"""Every kernel that the contracts' cases launch compiles for three GPUs, and fits them."""

import functools
import re
import sys

import numpy as np
import pytest

from infini import conformance
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from tests.support.operators import usual_dtype
from tests.support.triton_targets import (
    BY_THE_VENDOR,
    TARGETS,
    compile_launch,
    launches_on,
    planner_name,
    served_operators,
)
from tests.support.triton_workers import compiling, needs_triton

SERVED = served_operators()
OTHER_CALLS = {"copy": [{"src": np.empty((64, 128), np.float16).T, "non_blocking": False}]}
"""For kernels that only other layouts than the cases' reach."""


@functools.cache
def planned(name, target):
    """The launches of the operator's cases, from the least data to the most."""
    cases = conformance.cases(CONTRACTS[name], usual_dtype(name, dtypes.bfloat16))
    calls = [*(case.arguments for case in cases), *OTHER_CALLS.get(name, ())]
    found = [launch for call in calls for launch in launches_on(name, call, target)]
    return sorted(found, key=lambda launch: sum(x.size for x in launch.tensors.values()))


def heaviest_launches(name, target):
    """For each of the operator's kernels, the launch with the most data. An adapter shares those
    of the operator that it adapts to, so only a kernel that it alone reaches costs a compile."""
    found = planned(name, target) + planned(planner_name(name), target)
    return list({launch.kernel: launch for launch in found}.values())


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", SERVED)
@compiling
def test_kernels_compile(name, target):
    found = heaviest_launches(name, target)
    assert found or planner_name(name) in BY_THE_VENDOR
    for launch in found:
        compile_launch(launch, target)


@pytest.mark.slow
@compiling
def test_kernels_compile_for_tensors_at_any_address():
    """Each plan has that form too, and falls back to PyTorch if it does not compile."""
    found = {each.kernel: each for name in SERVED for each in heaviest_launches(name, "sm_90")}
    for launch in found.values():
        code = compile_launch(launch, "sm_90", frozenset()).asm["ttir"]
        aligned = re.findall(r"%(\w+): !tt.ptr<\w+> \{[^}]*tt.divisibility", code)
        assert not any(launch.tensors[name].size for name in aligned), launch.kernel


@needs_triton
def test_at_least_45_operators_have_kernels():
    """Each of `SERVED` is compiled above, and run in `test_interpreted_cases.py`."""
    assert len([name for name in SERVED if planner_name(name) not in BY_THE_VENDOR]) >= 45


@compiling
def test_no_kernel_is_left_out():
    modules = [m for name, m in sys.modules.items() if name.startswith("infini.backends.triton.")]
    members = [member for module in modules for member in vars(module).values()]
    jitted = [member for member in members if type(member).__name__ == "JITFunction"]
    kernels = {function for function in jitted if "first_task" in function.do_not_specialize}
    compiled = {launch.kernel for name in SERVED for launch in heaviest_launches(name, "sm_80")}
    generated = {kernel for kernel in compiled if kernel.__name__ == "_map_elements"}
    assert generated
    assert kernels == compiled - generated, kernels ^ compiled
