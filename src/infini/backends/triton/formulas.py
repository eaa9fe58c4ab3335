"""Turns a formula of `infini.lang` into Triton source, since Triton compiles only source text."""

import functools
import linecache
import zlib
from typing import Any

import triton
import triton.language as tl

from infini.backends.triton import language, layout
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.lang import graphs
from infini.lang.graphs import Formula, Graph

_EXPRESSIONS = {
    "input": "x{detail}",
    "constant": "tl.full(x0.shape, {detail}, {dtype})",
    "convert": "{0}.to({dtype})",
    "round": "rounded({0}, tl.{detail})",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1} if fast_math else divide({0}, {1})",
    "truncated_divide": "{0} // {1}",
    "negative": "-{0}",
    "absolute": "tl.abs({0})",
    "fma": "fma({0}, {1}, {2})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shift_left": "{0} << {1}",
    "shift_right": "{0} >> {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "where": "tl.where({0}, {1}, {2})",
    "floor": "tl.floor({0})",
    "sqrt": "tl.sqrt({0})",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "tanh": "tanh({0})",
    "erf": "tl.erf({0})",
    "normal_cdf": "0.5 + 0.5 * tl.erf({0} * tl.full((), 0.7071067811865476, {dtype}))",
}
_HELPERS = "divide fma from_bits kernel narrow rounded tanh this_task widen"


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype is dtypes.bool_ else f"tl.{dtype}"


def source_of(graph: Graph) -> str:
    """Returns source that defines `formula(x0, x1, ..., fast_math)` for an elementwise graph.

    All values in the function have one shape, because the interpreter cannot broadcast a comparison
    of scalars.
    """
    inputs = "".join(f"x{number}, " for number in range(len(graph.inputs)))
    lines = ["@triton.jit", f"def formula({inputs}fast_math: tl.constexpr):"]
    for place, (primitive, dtype, operands, detail) in graph.leading_to(graph.result):
        # By taking its dtypes from its inputs, a function for float32 serves float64 too.
        is_inherited = dtype in graph.inputs
        name = f"x{graph.inputs.index(dtype)}.dtype" if is_inherited else type_name(dtype)
        if isinstance(detail, float):
            detail = f'float("{detail}")'
        expression = _EXPRESSIONS[primitive].format(
            *[f"v{operand}" for operand in operands], dtype=name, detail=detail
        )
        lines.append(f"    v{place} = {expression}")
    return "\n".join([*lines, f"    return v{graph.result}\n"])


def defined(source: str, name: str) -> Any:
    """Runs the source as a module, and returns the module's member `name`."""
    file = f"<formula {zlib.crc32(source.encode()):08x}-{len(source)}>"
    # Triton reads a function's source through `linecache`, which other code may have cleared.
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    return _run(source, file)[name]


@functools.cache
def _run(source: str, file: str) -> dict[str, Any]:
    members = {"__name__": __name__, "triton": triton, "tl": tl, "offsets": layout.offsets}
    members |= {name: getattr(language, name) for name in _HELPERS.split()}
    exec(compile(source, file, "exec"), members)
    return members


def inlined(formula: Formula, *options: str) -> Any:
    """Returns the formula as a Triton function `f(x, fast_math)` for other kernels to call."""
    return defined(source_of(graphs.trace(formula, dtypes.float32, *options)), "formula")
