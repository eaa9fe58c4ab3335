"""Runs a formula of `infini.lang`: on every element, or row by row if it has reductions."""

import functools
import math
from collections.abc import Sequence

from infini import jit
from infini.backends.cpu.drivers import layout, mapping
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.core.tensor import Number, Tensor
from infini.jit import Array, Const, Span, Value
from infini.lang import graphs, vectors
from infini.lang.graphs import Formula, Graph

EXP_EFFORT = 0.4
"""The nanoseconds that an exponential adds to an element."""
_STEP_EFFORT, _FREE_STEPS = 0.02, 8
"""The nanoseconds that a simple operation adds to an element, and how many such operations are free
because they overlap with the loads and stores."""


def map_formula(formula: Formula, program: Program, out: Tensor, *operands: object) -> None:
    """Traces and runs a formula on tensors of one dtype. `Number`s are converted to the tensors'
    compute dtype, and other operands are compiled in."""
    dtype = mapping.register_type(next(x.dtype for x in operands if isinstance(x, Tensor)))
    kinds = [dtype if isinstance(x, Tensor | Number) else x for x in operands]
    run_graph(program, graphs.trace(formula, *kinds), out, operands)


def run_graph(program: Program, graph: Graph, out: Tensor, operands: Sequence[object]) -> None:
    """Runs a graph on the operands that it was traced for. All its inputs must have one dtype."""
    inputs, dtype = [x for x in operands if isinstance(x, Tensor | Number)], graph.inputs[0]
    fast_math, effort = out.dtype.size < 4, _effort(graph)
    if graph.reductions:
        return _run_rows(program, graph, out, inputs, fast_math, effort)
    return mapping.map_elements(
        program, _result, out, graph, fast_math, *inputs, effort=effort, number_dtype=dtype
    )


@functools.cache
def _effort(graph: Graph) -> float:
    steps = [step.primitive for _, step in graph.leading_to(graph.result, past_reductions=True)]
    plain = [name for name in steps if name not in ("input", "constant")]
    series = sum(name in vectors.SERIES for name in plain)
    return EXP_EFFORT * series + _STEP_EFFORT * max(len(plain) - _FREE_STEPS, 0)


def _result(graph: Graph, fast_math: bool, *inputs: Value) -> Value:
    return vectors.evaluate(graph, graph.result, inputs.__getitem__, {}, fast_math)


def _run_rows(
    program: Program,
    graph: Graph,
    out: Tensor,
    inputs: Sequence[Tensor | Number],
    fast_math: bool,
    effort: float,
) -> None:
    """Runs a graph that has reductions. Each reduction is one pass over a row, and later passes
    find the row in the cache."""
    sizes = [x.shape[-1] if isinstance(x, Tensor) and x.shape else 1 for x in inputs]
    widths = [next((sizes[n] for n in row if sizes[n] != 1), 1) for row in graph.rows]
    tensors = [
        x.broadcast_to((*out.shape[:-1], max(widths) if size == 1 else size))
        for x, size in zip(inputs, sizes, strict=True)
        if isinstance(x, Tensor)
    ]
    out, *merged = layout.as_rows(out, *tensors)
    arrays, count = iter(merged), math.prod(out.shape[:-1])
    operands = tuple(next(arrays) if isinstance(x, Tensor) else x for x in inputs)
    cost = count * sum(widths) * (8 / BYTES_PER_NANOSECOND + effort / len(widths))
    tasks, rows = layout.batches(count, cost)
    program.run(
        _map_rows,
        tasks,
        *(out, operands, tuple(widths), rows, layout.should_stream(out)),
        cost=cost,
        flush_denormals=mapping.rounds_quickly(out),
        graph=graph,
        fast_math=fast_math,
    )


@jit.kernel
def _map_rows(
    task: Value,
    out: Array,
    operands: Sequence[Array | Value],
    widths: Sequence[Value],
    rows: layout.Batches[Value],
    streaming: Value,
    *,
    graph: Const[Graph],
    fast_math: Const[bool],
) -> None:
    for number in rows.of(task):
        row = _Row(
            graph, [x.row(number) if isinstance(x, Array) else x for x in operands], fast_math
        )
        for place, width, read in zip(graph.reductions, widths, graph.rows, strict=False):
            row.reduce(place, width, read)
        results = out.row(number)
        unroll, paired = row.span_options(graph.rows[-1], results)
        for span in jit.spans(widths[-1], jit.lanes_of(graph.float_dtype), unroll, paired):
            results.store(span, row.evaluate(graph.result, span), streaming > 0)


class _Row:
    def __init__(self, graph: Graph, lines: list[Array | Value], fast_math: bool) -> None:
        self._graph, self._lines, self._fast_math = graph, lines, fast_math
        self._reduced: dict[int, Value] = {}

    def span_options(self, read: list[int], *written: Array) -> tuple[int, bool]:
        """Returns the `unroll` and `paired` arguments of `jit.spans` for a pass over these
        arrays."""
        arrays = [
            x for x in (*map(self._lines.__getitem__, read), *written) if isinstance(x, Array)
        ]
        is_quick = all(isinstance(array.strides[-1], int) for array in arrays)
        return 4 if is_quick else 1, mapping.all_bfloat16(*arrays)

    def evaluate(self, place: int, span: Span) -> Value:
        def load(number: int) -> Value:
            line = self._lines[number]
            return line[span] if isinstance(line, Array) else line

        value = vectors.evaluate(self._graph, place, load, self._reduced, self._fast_math)
        return value.broadcast(span.lanes)

    def reduce(self, place: int, width: Value, read: list[int]) -> None:
        reduction, dtype, (operand,), _ = self._graph.steps[place]

        def terms(span: Span) -> Value:
            value, identity = self.evaluate(operand, span), vectors.IDENTITIES[reduction]
            return value if span.length is None else jit.select(span.mask(), value, identity)

        if reduction == "count":
            self._reduced[place] = width.to(dtype)
        elif reduction == "sum":
            total, step = jit.Sum(dtype), self._graph.steps[operand]
            for span in jit.summed_spans([total], width, *self.span_options(read)):
                if step.primitive == "multiply" and span.length is None:
                    total.add_product(*[self.evaluate(factor, span) for factor in step.operands])
                else:
                    total.add(terms(span))
            self._reduced[place] = total.total()
        else:
            lanes = jit.lanes_of(dtype)
            best = jit.Variable(jit.constant(vectors.IDENTITIES[reduction], dtype, lanes))
            for span in jit.spans(width, lanes, *self.span_options(read)):
                latest = vectors.folded(reduction, terms(span), lanes)
                best.value = vectors.combined(reduction, best.value, latest)
            self._reduced[place] = vectors.folded(reduction, best.value)
