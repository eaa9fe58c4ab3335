"""The primitives of the language, as the CPU's vector instructions."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from infini import jit
from infini.core.dtypes import DType
from infini.jit import lanes
from infini.lang import graphs
from infini.lang.graphs import Formula, Graph

_EXACT: dict[str, Callable[..., jit.Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "truncated_divide": operator.floordiv,
    "negative": operator.neg,
    "absolute": abs,
    "fma": jit.fma,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": jit.Value.equals,
    "not_equal": jit.Value.differs,
    "where": jit.select,
    "floor": jit.floor,
    "sqrt": jit.sqrt,
    "log": jit.log,
}
_WITH_FAST_MATH: dict[str, Callable[[jit.Value, bool], jit.Value]] = {
    "exp": jit.exp,
    "tanh": jit.tanh,
    "erf": jit.erf,
    "normal_cdf": jit.normal_cdf,
}
SERIES = ("log", *_WITH_FAST_MATH)
"""The primitives that take a dozen instructions or more."""
IDENTITIES = {"sum": 0.0, "max": -math.inf, "min": math.inf}


def emit(
    primitive: str, dtype: DType, operands: Sequence[jit.Value], detail: Any, fast_math: bool
) -> jit.Value:
    """Any primitive but an input or a reduction."""
    if primitive == "constant":
        return jit.constant(detail, dtype)
    if primitive == "convert":
        return operands[0].to(dtype)
    if primitive == "round":
        return jit.rounded(operands[0], detail)
    if primitive in _WITH_FAST_MATH:
        return _WITH_FAST_MATH[primitive](operands[0], fast_math)
    return _EXACT[primitive](*operands)


def combined(reduction: str, first: jit.Value, second: jit.Value) -> jit.Value:
    if reduction == "sum":
        return first + second
    is_better = second > first if reduction == "max" else second < first
    return jit.select(is_better | second.is_nan(), second, first)


def folded(reduction: str, vector: jit.Value, width: int = 1) -> jit.Value:
    return lanes.fold(vector, lambda first, second: combined(reduction, first, second), width)


def evaluate(
    graph: Graph,
    place: int,
    inputs: Callable[[int], jit.Value],
    reduced: Mapping[int, jit.Value],
    fast_math: bool,
) -> jit.Value:
    """Emits the step at `place`. `reduced` has the results of the reductions that it needs."""
    known = dict(reduced)
    for each, (primitive, dtype, operands, detail) in graph.leading_to(place):
        if primitive == "input":
            known[each] = inputs(detail).to(dtype)
        elif each not in known:
            known[each] = emit(primitive, dtype, [known[x] for x in operands], detail, fast_math)
    return known[place]


def inlined(formula: Formula, *operands: Any, fast_math: bool = False) -> jit.Value:
    """An elementwise formula within one of our own kernels."""
    inputs = [x for x in operands if isinstance(x, jit.Value)]
    graph = graphs.trace(formula, *[x.dtype if isinstance(x, jit.Value) else x for x in operands])
    return evaluate(graph, graph.result, inputs.__getitem__, {}, fast_math)
