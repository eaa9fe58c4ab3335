"""The contracts' cases over the Triton kernels, in the interpreter."""

import importlib.util

import pytest

from infini.core import dtypes
from infini.core.contract import CONTRACTS
from tests.support.operators import check_on_arrays
from tests.support.triton_targets import served_operators
from tests.support.triton_workers import SLOT, interpreted

SERVED = served_operators() if importlib.util.find_spec("triton") else []


@pytest.mark.parametrize(
    ("layout", "dtype"), [("dense", dtypes.bfloat16), ("padded", dtypes.float32)], ids=str
)
@pytest.mark.parametrize("name", SERVED)
@interpreted
def test_cases(name, layout, dtype):
    tested = CONTRACTS[name].tested_dtypes
    check_on_arrays(name, dtype if dtype in tested else tested[0], SLOT, layout)
