"""Every contract's cases, over every slot of our own, against the float64 reference."""

import numpy as np
import pytest

from infini import conformance, ops, samples
from infini.backends import triton
from infini.core import dtypes, platforms
from infini.core.contract import CONTRACTS
from infini.core.errors import RefusedNotImplementedError
from infini.samples import registry
from infini.samples.generators import InputGenerator
from tests.properties.drawing import arrays_in
from tests.support.accelerators import installed
from tests.support.operators import (
    TESTED,
    cases_with_references,
    check_on_arrays,
    cpu_slots,
    own_slots,
    usual_dtype,
)
from tests.support.triton_workers import needs_triton

SMOKE = ("silu_and_mul", "rms_norm", "linear")
EACH_DTYPE = [
    pytest.param(
        name,
        dtype,
        id=f"{name}-{dtype}",
        marks=[pytest.mark.smoke] if name in SMOKE and dtype is dtypes.bfloat16 else [],
    )
    for name, contract in TESTED.items()
    for dtype in contract.tested_dtypes
]


def may_decline(platform, case):
    """An accelerator's kernels need not have float64, nor a dtype that its platform lacks."""
    used = {array.dtype.name for array in arrays_in(case.arguments).values()}
    return platform is not platforms.CPU and bool(used & {"float64", *platform.limits.lacks})


@pytest.mark.parametrize(("name", "dtype"), EACH_DTYPE)
def test_torch_tensors(name, dtype, platform):
    contract = CONTRACTS[name]
    slots = own_slots(name, platform)
    assert slots
    assert not triton.why_missing(platform)
    for case, expected in cases_with_references(name, dtype):
        for slot in slots:
            try:
                actual = conformance.run_on_device(contract, case, slot, platform.device_type)
            except NotImplementedError as error:
                if slot == 0 and conformance.is_declined(error) and may_decline(platform, case):
                    continue
                raise
            conformance.compare(contract, case, dtype, actual, expected)


@needs_triton
def test_an_accelerator_whose_kernels_decline_everything_fails(monkeypatch):
    run, nvidia = conformance.run_on_device, platforms.PLATFORMS["nvidia"]

    def declining(contract, case, slot, device):
        if slot == 0:
            raise RefusedNotImplementedError("silu: no slot accepts this call")
        return run(contract, case, slot, "cpu")

    monkeypatch.setattr(conformance, "run_on_device", declining)
    with installed("nvidia"):
        test_torch_tensors("silu", dtypes.float64, nvidia)
        with pytest.raises(NotImplementedError, match="no slot accepts"):
            test_torch_tensors("silu", dtypes.float32, nvidia)


def test_an_accelerator_without_triton_fails(monkeypatch):
    monkeypatch.setattr(triton, "_import_failure", lambda: "OSError: no driver")
    with installed("nvidia"), pytest.raises(AssertionError, match="no driver"):
        test_torch_tensors("silu", dtypes.float32, platforms.PLATFORMS["nvidia"])


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [("padded", dtypes.bfloat16), ("transposed", dtypes.float32), ("reversed", dtypes.float16)],
    ids=str,
)
@pytest.mark.parametrize("name", TESTED)
def test_strided_arrays_with_guard_bytes(name, layout, dtype):
    for slot in cpu_slots(name):
        check_on_arrays(name, usual_dtype(name, dtype), slot, layout, misalignment=1)


@pytest.mark.parametrize("name", TESTED)
def test_positional_calls_and_returned_outputs_equal_keyword_calls(name):
    contract, function = CONTRACTS[name], getattr(ops, name)
    dtype = usual_dtype(name, dtypes.float32)
    for short in samples.cases(contract, dtype):
        if short.judge:
            continue
        call = conformance.bound(contract, short.arguments)
        full = conformance.with_outputs(contract, short.arguments, InputGenerator(dtype, name))
        named, placed, returning = (
            conformance.map_tensors(np.copy, arguments)
            for arguments in (full, full, short.arguments)
        )
        function(**named)
        function(*[placed.get(parameter.name, parameter.default) for parameter in call.signature])
        returned = function(**returning)
        returned = returned if isinstance(returned, tuple) else (returned,) * bool(call.pending)
        returning.update(zip([out.name for out in call.pending], returned, strict=True))
        for out in call.written + call.pending:
            for other in (placed, returning):
                assert other[out.name].dtype == named[out.name].dtype
                conformance.assert_close(out.name, other[out.name], named[out.name], 0, 0)


def test_every_contract_with_a_slot_has_cases():
    assert {name for name in CONTRACTS if cpu_slots(name)} == set(TESTED)


def test_sample_calls_are_registered_under_the_names_of_operators():
    for table in (registry.cases_of, registry.workloads_of, registry.variation_of):
        assert set(table.by_operator) <= set(CONTRACTS)
