"""Calls on which ATen alone would crash, hang, or reach outside a tensor."""

import math
import re

import pytest
import torch

from infini import ops
from tests.backends.aten import mutations, samples
from tests.backends.aten.samples import floats


def whole(value, *shape, dtype=torch.int64):
    return torch.full(shape, value, dtype=dtype)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


LOWEST = {"input": int32(-(2**31)), "rounding_mode": "trunc", "out": int32(0)}
MINUS_ONE = "`other` needs not to be -1"

# The operator, what differs from its valid sample, and part of the message.
SPOILT = [
    ("div", {**LOWEST, "other": int32(-1)}, MINUS_ONE),
    ("div", {**LOWEST, "other": -1.0}, MINUS_ONE),
    ("div", {**LOWEST, "other": 2**32 - 1}, MINUS_ONE),
    ("div", {**LOWEST, "input": whole(2**31), "other": int32(-1)}, MINUS_ONE),
    ("div", {**LOWEST, "input": whole(-(2**63), 1), "other": -1, "out": whole(0, 1)}, MINUS_ONE),
    ("lcm", {"input": int32(-(2**31)), "other": int32(5), "out": int32(0)}, "values above"),
    ("replication_pad2d", {"padding": [2**63 - 1] * 4}, "`padding` needs ints smaller than"),
    ("reflection_pad1d_backward", {"padding": []}, "`padding` needs 2 ints"),
    ("adaptive_avg_pool2d", {"output_size": [10**5] * 2}, "`out` needs shape"),
    ("upsample_nearest1d_backward", {"input_size": [2, 3, 10**9]}, "`grad_input` needs shape"),
    ("adaptive_avg_pool3d_backward", {"input": floats(2, 3, 0, 7, 8)}, "no empty spatial axis"),
    ("max_pool3d_with_indices_backward", {"input": floats(1, 3, 6, 7, 8)}, "`grad_output` needs"),
    ("adaptive_max_pool2d_backward", {"indices": whole(42, 2, 3, 3, 2)}, "less than 42, got 42"),
    ("adaptive_max_pool2d_backward", {"indices": whole(0, 1)}, "`indices` needs shape"),
    ("fractional_max_pool2d_backward", {"output_size": []}, "`output_size` needs 2 ints"),
    ("fractional_max_pool2d", {"random_samples": floats(2, 3, 2) + 1}, "values from 0 to 1"),
    ("slow_conv3d", {"kernel_size": [2, 2, 9]}, "`weight` needs shape (any, any, 2, 2, 9)"),
    ("slow_conv_transpose3d", {"kernel_size": [0, 2, 2]}, "`kernel_size` needs positive ints"),
    ("internal_slow_conv2d_backward", {"stride": []}, "`stride` needs 2 ints"),
    ("internal_slow_conv2d_backward", {"input": floats(37, 3, 6, 7)}, "`grad_output` needs shape"),
    ("native_batch_norm", {"weight": floats(1)}, "`weight` needs 3 elements"),
    ("native_batch_norm", {"running_var": None}, "`running_var` needs a tensor"),
    ("rrelu_with_noise", {"noise": floats(1)}, "`noise` needs shape"),
    ("internal_softmax_backward_data", {"grad_output": floats(37, 4)}, "`grad_output` needs shape"),
    ("internal_compute_linear_combination", {"out": floats(1)}, "`out` needs shape"),
    ("internal_compute_linear_combination", {"coefficients": whole(1, 2, 3)}, "needs the dtype"),
    ("internal_fft_c2c", {"dim": [9]}, "`dim` needs distinct axes"),
    ("internal_fft_c2r", {"last_dim_size": 10**7}, "`last_dim_size` needs 1 to 7"),
    ("internal_convert_indices_from_coo_to_csr", {"size": 2}, "less than 2, got 2"),
    ("internal_convert_indices_from_csr_to_coo", {"crow_indices": int32(0, 3, 1)}, "ascending"),
    ("internal_logcumsumexp", {"input": floats(3, 4).double()}, "`out` needs the dtype float64"),
    ("internal_stack", {"tensors": []}, "`tensors` needs a tensor"),
    ("set", {"source": floats(3, 4).half()}, "`source` needs the dtype float32"),
    ("set", {"storage_offset": 6}, "`source` needs at least 13 elements"),
    ("smooth_l1_loss_backward", {"input": whole(1, 3, 4)}, "`input` needs the dtype"),
    ("multi_margin_loss_backward", {"grad_output": floats(0)}, "`grad_output` needs a size of 1"),
    ("multi_margin_loss_backward", {"grad_output": floats(2), "reduction": 0}, "a size of 3"),
    ("multilabel_margin_loss_backward", {"grad_output": floats(0)}, "needs a size of 1"),
    ("matrix_power", {"n": -(2**63)}, "`n` needs to be above"),
    ("linalg_eigvals", {"input": floats(2, 4, 4) * math.inf}, "`input` needs finite values"),
    ("lu_unpack", {"LU_pivots": int32(1)}, "`LU_pivots` needs shape (2, 4)"),
    ("linalg_ldl_solve", {"B": floats(2, 2, 4, 4)}, "`B` needs a shape that broadcasts"),
    ("linalg_ldl_solve", {"pivots": int32(1, 2, 3, -4).repeat(2, 1)}, "negative values in pairs"),
]


@pytest.mark.parametrize(("name", "changes", "message"), SPOILT, ids=[row[0] for row in SPOILT])
def test_it_is_refused_and_nothing_is_written(name, changes, message):
    valid, written = next(
        (arguments, results)
        for _, arguments, results in samples.overloads(name)
        if changes.keys() <= arguments.keys()
    )
    before = {**valid, **changes}
    passed = samples.copied(before)
    with pytest.raises(
        (IndexError, TypeError, ValueError), match=f"^{name}: .*{re.escape(message)}"
    ):
        getattr(ops, name)(**passed)
    assert all(before[key] is None or torch.equal(passed[key], before[key]) for key in written)


def test_true_division_of_the_lowest_int_is_allowed():
    ops.div(int32(-(2**31)), -1, out := torch.zeros(1))
    assert out == 2**31


def test_the_median_of_an_expanded_tensor():
    values, indices = torch.zeros(3), whole(9, 3)
    ops.median(torch.tensor(2.0).expand(3, 4), 1, False, values, indices)
    assert values.tolist() == [2, 2, 2]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["lu_unpack", "adaptive_max_pool2d_backward", "set"])
def test_any_one_spoilt_argument_gives_a_result_or_an_error_that_names_the_operator(name):
    assert {mutations.attempt(name, *call) for call in mutations.spoilt_calls(name)} == {
        True,
        False,
    }
