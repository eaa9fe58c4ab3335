"""The type variables of a `Struct`, which holds the first type of each pair when it is planned, and
the second when it is traced."""

from typing import TypeVar

from infini.core.tensor import Number, Tensor
from infini.jit import Array, Value

TensorT = TypeVar("TensorT", Tensor, Array)
NumberT = TypeVar("NumberT", Number, Value)
IntT = TypeVar("IntT", int, Value)
