"""The contracts' cases over the Triton kernels, in the interpreter."""

import pytest

from infini import conformance
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from tests.support.operators import check_on_arrays, usual_dtype
from tests.support.triton_targets import served_operators
from tests.support.triton_workers import SLOT, interpreted

SERVED = served_operators()


def runs(name):
    if CONTRACTS[name].target:  # Its kernel is covered, so it tries a third dtype.
        return [(name, "transposed", dtypes.float16)]
    return [(name, "dense", dtypes.bfloat16), (name, "padded", dtypes.float32)]


@pytest.mark.parametrize(
    ("name", "layout", "dtype"), [run for name in SERVED for run in runs(name)], ids=str
)
@interpreted
def test_cases(name, layout, dtype):
    check_on_arrays(name, usual_dtype(name, dtype), SLOT, layout)


@interpreted
def test_empty_torch_tensors_which_have_no_address():
    contract = CONTRACTS["selective_scan"]
    cases = [case for case in conformance.cases(contract, dtypes.float32) if "no " in case.label]
    assert {"no tokens", "no sequences"} <= {case.label for case in cases}
    for case in cases:
        actual = conformance.run_on_device(contract, case, SLOT, "cpu")
        expected = conformance.reference(contract, case)
        conformance.compare(contract, case, dtypes.float32, actual, expected)
