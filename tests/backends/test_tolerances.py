"""The cases can fail: each one rejects a result that is scaled by a few units in the last place.

That is 4 ULPs for a 16-bit float. Float32 gets 32, as accelerators approximate `exp` and division.
A float64 reference is no more exact than a float64 result, so that dtype is only held to 38 bits,
which shows any step that ran in float32.
"""

import numpy as np
import pytest
from ml_dtypes import finfo

from infini import conformance
from infini.core import dtypes
from tests.support.operators import TESTED, cases_with_references

ULPS = {dtypes.float16: 4, dtypes.bfloat16: 4, dtypes.float32: 32, dtypes.float64: 2**14}
LONG_SUM_ULPS = 256
"""For float32. A slot may add in any order, and a thousand terms then differ by tens of ULPs."""
LONG_SUMS = (
    "attention",
    "attn",
    "conv",
    "delta_rule",
    "fused_moe",
    "gemm",
    "linear",
    "matmul",
    "norm",
    "scan",
    "softmax",
)
CANCELLING = ("gelu",)
"""These get as many, since `1 + erf(x)` cancels: PyTorch's own float32 result is off by 14 ULPs."""
COMPUTED_IN_FLOAT32 = ("fused_moe", "quantized_embedding", "quantized_linear")


def relative_error(name, dtype):
    if dtype is dtypes.float64 and name in COMPUTED_IN_FLOAT32:
        dtype = dtypes.float32
    is_wide = dtype is dtypes.float32 and (
        name in ("sum", "mean") or any(word in name for word in LONG_SUMS + CANCELLING)
    )
    return (LONG_SUM_ULPS if is_wide else ULPS[dtype]) * float(finfo(dtype.numpy).eps)


def is_accepted(contract, case, dtype, actual, expected):
    try:
        conformance.compare(contract, case, dtype, actual, expected)
    except AssertionError:
        return False
    return True


def float_results(contract, case):
    written = conformance.bound(contract, case.arguments).written
    return [] if case.judge else [out for out in written if out.dtype in ULPS]


EACH_FLOAT_RESULT = [
    pytest.param(name, dtype, id=f"{name}-{dtype}")
    for name, contract in TESTED.items()
    for dtype in contract.tested_dtypes
    if dtype.is_float and name != "zeros_infinilm"
    if float_results(contract, next(conformance.cases(contract, dtype)))
]


@pytest.mark.parametrize(("name", "dtype"), EACH_FLOAT_RESULT)
def test_every_case_rejects_a_scaled_result(name, dtype):
    contract, accepted, tried = TESTED[name], [], 0
    for case, expected in cases_with_references(name, dtype):
        written = conformance.bound(contract, case.arguments).written
        right = case.arguments | {x.name: expected[x.name].astype(x.dtype.numpy) for x in written}
        conformance.compare(contract, case, dtype, right, expected)
        for out in float_results(contract, case):
            values = expected[out.name].astype(np.float64)
            if values.size == 1 or not values[np.isfinite(values)].any():  # These have no scale.
                continue
            error = max(relative_error(name, dtype), relative_error(name, out.dtype))
            scaled = np.asarray(values * (1 + error)).astype(out.dtype.numpy)
            tried += 1
            if is_accepted(contract, case, dtype, right | {out.name: scaled}, expected):
                accepted.append(f"{case.label}: `{out.name}`")
    assert tried
    assert not accepted
