"""torch's type promotion."""

from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.tensor import Number, Tensor


def result_type(first: Tensor | Number, second: Tensor | Number) -> DType | None:
    """Returns `torch.result_type` of the tensors, or `None` for a mix that is left to torch.

    A tensor of rank 0 counts only if it is of a higher kind than the others: a float beside
    integers, or an integer beside bools.
    """
    tensors = [x for x in (first, second) if isinstance(x, Tensor)]
    if any(tensor.dtype not in dtypes.REALS for tensor in tensors):
        return None
    top = max(_kind(tensor.dtype) for tensor in tensors)
    deciding = [tensor for tensor in tensors if _kind(tensor.dtype) == top]
    deciding = [tensor for tensor in deciding if tensor.rank] or deciding
    return _promoted(deciding[0].dtype, deciding[-1].dtype)


def _kind(dtype: DType) -> int:
    return 2 if dtype.is_float else 0 if dtype is dtypes.bool_ else 1


def _promoted(first: DType, second: DType) -> DType | None:
    """Returns the type that holds the values of two types of one kind."""
    narrow, wide = sorted((first, second), key=lambda dtype: (dtype.bits, dtype.is_signed))
    if narrow is wide:
        return wide
    if not wide.is_float and not {narrow, wide} <= {*dtypes.ATEN_INTEGERS}:
        return None
    if narrow.bits < wide.bits:
        return wide
    return dtypes.float32 if wide.is_float else dtypes.int16
