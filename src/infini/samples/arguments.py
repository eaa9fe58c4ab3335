"""Binding and converting the arguments of sample calls."""

import itertools
from typing import Any

import numpy as np

from infini.core import dtypes
from infini.core.contract import Arguments, Contract
from infini.dispatch.call import Call
from infini.runtime import readers
from infini.samples.generators import Array


def bound(contract: Contract, arguments: Arguments) -> Call:
    operands = itertools.count()
    values = [readers.describe(value, next(operands)) for value in arguments.values()]
    return Call(contract, contract.match(values, list(arguments)), values, len(values))


def to_torch(array: Array) -> Any:
    """Returns a torch tensor that shares the array's memory."""
    import torch

    if array.dtype.kind == "c":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def to_numpy(tensor: Any) -> Array:
    import torch

    dtype = dtypes.from_torch(tensor.dtype)
    assert dtype is not None
    bits = (
        tensor.resolve_conj()
        if tensor.is_complex()
        else tensor.view(getattr(torch, f"int{dtype.bits}"))
    )
    array: Array = bits.cpu().numpy().view(dtype.numpy)
    return array


def widened(array: Array) -> Array:
    """Returns a copy, in float64 or complex128 unless the array holds integers."""
    if array.dtype.kind == "c":
        return array.astype(np.complex128)
    return array.astype(np.float64) if dtypes.BY_NAME[array.dtype.name].is_float else array.copy()
