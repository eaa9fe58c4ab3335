"""The language in which `infini.operator` takes its functions. docs/kernels.md is the guide."""

from infini.jit.trace import TraceError
from infini.lang.functions import (
    erf,
    exp,
    floor,
    fma,
    log,
    max,
    maximum,
    mean,
    min,
    minimum,
    rsqrt,
    sigmoid,
    sqrt,
    sum,
    tanh,
    where,
)
from infini.lang.kernels import Array, Span, Sum, Variable, loop, spans, when, zeros
from infini.lang.values import Value

__all__ = [
    "Array",
    "Span",
    "Sum",
    "TraceError",
    "Value",
    "Variable",
    "erf",
    "exp",
    "floor",
    "fma",
    "log",
    "loop",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "rsqrt",
    "sigmoid",
    "spans",
    "sqrt",
    "sum",
    "tanh",
    "when",
    "where",
    "zeros",
]
