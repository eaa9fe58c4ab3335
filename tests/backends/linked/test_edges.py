"""What the other slots get right at the edges, on the linked `silu` of the CPU."""

import pytest

from infini.core import dtypes
from tests.backends import test_elementwise as elementwise
from tests.backends import test_situations as situations
from tests.support.situations import check_every_situation

SLOT = 16


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
def test_special_values(dtype):
    check = elementwise.test_special_values_in_the_body_and_in_the_tail
    check("silu", (), elementwise.silu, dtype, SLOT)


def test_shapes_and_memory():
    check_every_situation("silu", SLOT)
    situations.test_a_tensor_that_cannot_be_used_is_named("silu", SLOT)
