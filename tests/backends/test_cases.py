"""Every contract's cases, over every slot of our own, against the float64 reference."""

import numpy as np
import pytest

from infini import conformance, ops, samples
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from infini.samples import registry
from infini.samples.generators import InputGenerator
from tests.support.operators import (
    TESTED,
    cases_with_references,
    check_on_arrays,
    cpu_slots,
    own_slots,
    usual_dtype,
)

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


@pytest.mark.parametrize(("name", "dtype"), EACH_DTYPE)
def test_torch_tensors(name, dtype, platform):
    contract = CONTRACTS[name]
    slots = own_slots(name, platform)
    assert slots
    for case, expected in cases_with_references(name, dtype):
        for slot in slots:
            try:
                actual = conformance.run_on_device(contract, case, slot, platform.device_type)
            except NotImplementedError as error:  # An accelerator's kernels may lack a dtype.
                if platform.name == "cpu" or not conformance.is_declined(error):
                    raise
                continue
            conformance.compare(contract, case, dtype, actual, expected)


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
        assert set(table.by_operator) <= set(TESTED)
