"""The operators on packed weights."""

from infini import jit
from infini.backends.cpu.drivers import layout, mapping
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import Program
from infini.backends.cpu.gemm import panels
from infini.backends.cpu.gemm.records import Header, PackedRecord
from infini.backends.cpu.kernels.linear_epilogue import linear_epilogue
from infini.core.dtypes import float32
from infini.core.tensor import Tensor, dense_strides
from infini.formats.layout import PANEL, RECORD, Layout, Minimum
from infini.formats.packed import PackedWeight
from infini.formats.table import FORMATS
from infini.jit import Array, Const, Span, Value

_Weight = tuple[Tensor, Tensor | None, str, int, int]
"""The fields of a `PackedWeight`."""


def with_dense_data(program: Program, weight: _Weight) -> PackedWeight:
    packed = PackedWeight(*weight)
    if packed.data.strides == dense_strides(packed.data.shape) or not packed.data.size:
        return packed
    return packed._replace(data=mapping.staged(program, packed.data))


@implements("quantized_linear", in_place=("input", "gate", "residual"))
def quantized_linear(
    program: Program,
    input: Tensor,
    weight: _Weight,
    bias: Tensor | None,
    activation: str | None,
    gate: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
) -> None:
    bias = bias and bias.broadcast_to((out.size // out.shape[-1], out.shape[-1]))
    with linear_epilogue(program, bias, activation, gate, residual, out) as epilogue:
        tokens = layout.as_rows(input)[0]
        panels.multiply(program, tokens, with_dense_data(program, weight), epilogue)


@implements("quantized_embedding")
def quantized_embedding(program: Program, input: Tensor, weight: _Weight, out: Tensor) -> None:
    data, order, format, _, columns = with_dense_data(program, weight)
    ids, out = layout.as_rows(input.unsqueeze(-1), out)
    lines = program.thread_buffer(float32, (2, columns + FORMATS[format].layout.block))
    tasks, rows = layout.batches(ids.size, out.size)
    arguments = ids, data, order, lines, out, rows
    program.run(_look_up, tasks, *arguments, cost=out.size, form=FORMATS[format].layout)


@jit.kernel
def _look_up(
    task: Value,
    ids: Array,
    data: Array,
    order: Array | None,
    lines: Array,
    out: Array,
    rows: layout.Batches[Value],
    *,
    form: Const[Layout],
) -> None:
    columns, lanes = out.shape[-1], jit.lanes_of(float32)
    for row in rows.of(task):
        id, line = jit.index(ids.row(row)[0]), lines.at(0)
        _unpack_row(form, data.at(id // PANEL), id % PANEL, line)
        if order:
            unordered, line = line, lines.at(1)
            for k in jit.loop(columns):
                line[k] = 0.0
            for k in jit.loop(columns):
                line[jit.index(order[k])] += unordered[k]
        for span in jit.spans(columns, lanes):
            out.row(row)[span] = line[Span(span.start, lanes)]


def _unpack_row(form: Layout, panel: Array, channel: Value, out: Array) -> None:
    for block in jit.loop(panel.shape[0] // form.block_bytes):
        header = Header(form, panel.shifted(block * form.block_bytes), channel, 1)
        factors = header.factors()
        for number in jit.loop(form.records):
            record = PackedRecord(header, number, factors)
            for group in range(form.groups):
                values = record.codes(group) - form.offset
                minimum = record.minimum(group)
                if minimum is not None and form.minimum is Minimum.ZERO_POINT:
                    values, minimum = values - minimum, None
                if (scale := record.scale(group)) is not None:
                    values *= scale
                if minimum is not None:
                    values -= minimum
                start = (block * form.records + number) * RECORD + group * form.group
                out[Span(start, form.group)] = values
