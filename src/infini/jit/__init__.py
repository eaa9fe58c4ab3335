"""The vector language: Python functions traced once into LLVM IR with explicit vectors. Internal.

It knows no operator. docs/vector-language.md is the guide.
"""

from infini.jit.control import Variable, fail, loop, loop_while, otherwise, spans, stop, when
from infini.jit.conversions import rounded
from infini.jit.dots import (
    dot_bytes,
    dot_pairs,
    field_as_float,
    look_up,
    multiply_byte_pairs,
    multiply_pairs,
    pinned,
)
from infini.jit.kernel import ArrayType, Kernel, kernel
from infini.jit.lanes import (
    bits_of,
    concatenate,
    iota,
    lane,
    reduce_max,
    reduce_min,
    reduce_sum,
    split,
    sum_each,
    transpose,
)
from infini.jit.math import erf, erfc, exp, log, sigmoid, tanh
from infini.jit.memory import Array, Span, scratch
from infini.jit.parameters import Const, Struct
from infini.jit.sums import Cell, Stretch, Sum, Total, stretches, summed_spans, summing
from infini.jit.targets import Target, current_target, using_target
from infini.jit.trace import TraceError, lanes_of, target
from infini.jit.values import (
    Index,
    Value,
    ceil_div,
    constant,
    fma,
    index,
    maximum,
    minimum,
    round_to_even,
    select,
    sqrt,
    trailing_zeros,
)

__all__ = [
    "Array",
    "ArrayType",
    "Cell",
    "Const",
    "Index",
    "Kernel",
    "Span",
    "Stretch",
    "Struct",
    "Sum",
    "Target",
    "Total",
    "TraceError",
    "Value",
    "Variable",
    "bits_of",
    "ceil_div",
    "concatenate",
    "constant",
    "current_target",
    "dot_bytes",
    "dot_pairs",
    "erf",
    "erfc",
    "exp",
    "fail",
    "field_as_float",
    "fma",
    "index",
    "iota",
    "kernel",
    "lane",
    "lanes_of",
    "log",
    "look_up",
    "loop",
    "loop_while",
    "maximum",
    "minimum",
    "multiply_byte_pairs",
    "multiply_pairs",
    "otherwise",
    "pinned",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "round_to_even",
    "rounded",
    "scratch",
    "select",
    "sigmoid",
    "spans",
    "split",
    "sqrt",
    "stop",
    "stretches",
    "sum_each",
    "summed_spans",
    "summing",
    "tanh",
    "target",
    "trailing_zeros",
    "transpose",
    "using_target",
    "when",
]
