"""Decides whether a `Scalar` reaches ATen as an int or a double, which sets ATen's compute type.

Signatures call every `Scalar` a float, so `2` and `2.0` have to mean the same.
"""

from collections.abc import Callable

import numpy as np

from infini.backends.aten.derived import exceptions
from infini.core import dtypes
from infini.dispatch.call import Call

Converter = Callable[[float], float]
_WHOLE = (*dtypes.INTEGERS, dtypes.bool_)


def converter(call: Call, parameter: str) -> Converter:
    read = [tensor.dtype for tensor in call.tensors if tensor.argument.is_read]
    if not all(dtype in _WHOLE for dtype in read):
        return float
    if call.name in exceptions.COMPARISONS:
        # ATen would wrap an int that the tensor's type cannot hold.
        limits = np.iinfo(np.int64 if read[0] is dtypes.bool_ else read[0].numpy)
        return _int_within(limits.min, limits.max)
    # ATen wants `alpha` in the type of the inputs, even where the output is a float.
    if parameter == "alpha" or all(tensor.dtype in _WHOLE for tensor in call.written):
        return _int_within(-(2**63), 2**64 - 1)
    return float


def _int_within(low: int, high: int) -> Converter:
    def convert(value: float) -> float:
        if type(value) is bool:
            return value
        return int(value) if low <= value <= high and value % 1 == 0 else float(value)

    return convert
