"""`TRITON_INTERPRET` means to us what it means to Triton."""

import pytest

from tests.support.processes import run_python
from tests.support.triton_workers import needs_triton

pytestmark = needs_triton
CALL = """
import sys
import numpy as np
from infini import ops
x = np.float32([-1, 2])
assert ops.relu(x).tolist() == [0, 2]
assert "triton" not in sys.modules
slots = ops.Relu.active_implementation_indices("cpu")
print(slots, "triton" in sys.modules)
if 10 in slots:
    assert ops.relu(x, implementation_index=10).tolist() == [0, 2]
"""


@pytest.mark.parametrize(
    ("value", "printed"),
    [
        ("true", "[0, 8, 10] True"),
        pytest.param("false", "[0, 8] True", marks=pytest.mark.slow),
        pytest.param("", "[0, 8] False", marks=pytest.mark.slow),
    ],
)
def test_triton_is_asked_only_if_its_variable_is_set(value, printed):
    assert run_python(CALL, TRITON_INTERPRET=value)[0] == printed
