"""Type variables for the fields of a `Struct`. A field has the first type of its pair in a planner,
and the second in a traced kernel."""

from typing import TypeVar

from infini.core.tensor import Number, Tensor
from infini.jit import Array, Value

TensorT = TypeVar("TensorT", Tensor, Array)
NumberT = TypeVar("NumberT", Number, Value)
IntT = TypeVar("IntT", int, Value)
