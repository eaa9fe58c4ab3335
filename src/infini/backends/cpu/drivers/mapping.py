"""The driver of elementwise work. It owns strides, broadcasting, vectors, tails and tasks."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, TASK_COST, Int64Arg, Program
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.tensor import Number, Tensor
from infini.jit import Array, Const, Span, Value

Formula = Callable[..., Value]
_CHUNK_MULTIPLE = 256
_TILE, _BLOCK = 8, 64
"""The sides of the squares of a transposing copy: in registers, and in a task."""


def map_elements(
    program: Program,
    formula: Formula,
    out: Tensor,
    *operands: object,
    effort: float = 0,
    number_dtype: DType | None = None,
) -> None:
    """Sets `out = formula(*operands)`.

    Tensors broadcast to `out` and reach the formula as vectors, widened, and `Number`s as scalars
    of the last one's type or of `number_dtype`. Other operands are compiled in. `effort` is one
    element's arithmetic, in nanoseconds.
    """
    count = out.size
    if not count:
        return
    tensors = [out, *[x.broadcast_to(out.shape) for x in operands if type(x) is Tensor]]
    rank, steps = out.rank, [-abs(step) for step in out.strides]
    if steps != sorted(steps):
        tensors = [t.permute(*sorted(range(rank), key=steps.__getitem__)) for t in tensors]
    out, *inputs = tensors = layout.merge_axes(tensors, rank, minimum=2)

    cost = count * (sum([t.dtype.size for t in tensors]) / BYTES_PER_NANOSECOND + effort)
    width = out.shape[-1]
    chunk = min(
        jit.ceil_div(int(count * TASK_COST / cost), _CHUNK_MULTIPLE) * _CHUNK_MULTIPLE, width
    )
    chunks = jit.ceil_div(width, chunk)
    tasks, rows = layout.batches(count // width, cost)

    arrays, values, fixed = iter(inputs), [], []
    for operand in operands:
        is_fixed = not isinstance(operand, Tensor | Number)
        fixed.append(operand if is_fixed else None)
        if isinstance(operand, Number) and not (number_dtype or out.dtype).is_float:
            operand = Int64Arg(operand)
        values.append(None if is_fixed else next(arrays) if type(operand) is Tensor else operand)
    program.run(
        _map_elements,
        tasks * chunks,
        *(out, tuple(values), rows, chunk, chunks, layout.should_stream(out)),
        cost=cost,
        flush_denormals=effort > 0 and rounds_quickly(out),
        formula=formula,
        fixed=tuple(fixed),
        number_dtype=number_dtype or tensors[-1].dtype,
        registers=4 if effort else 2,  # A long formula needs more chains to hide its latency.
    )


def rounds_quickly(out: Tensor) -> bool:
    """Whether an inexact operator flushes subnormals, as x86 does when it rounds to bfloat16."""
    return out.dtype is dtypes.bfloat16


def register_type(dtype: DType) -> DType:
    """What a load of `dtype` gives."""
    if dtype.is_float:
        return dtypes.working_float(dtype)
    return dtypes.uint8 if dtype is dtypes.bool_ else dtype


def all_bfloat16(*arrays: Array | None) -> bool:
    """Whether paired spans are the quick way through these arrays."""
    return all(x is None or (x.dtype is dtypes.bfloat16 and x.has_unit_stride) for x in arrays)


@jit.kernel
def _map_elements(
    task: Value,
    out: Array,
    operands: Sequence[Array | Value | None],
    rows: layout.Batches[Value],
    chunk: Value,
    chunks: Value,
    streaming: Value,
    *,
    formula: Const[Formula],
    fixed: Const[Sequence[Hashable]],
    number_dtype: Const[DType],
    registers: Const[int],
) -> None:
    arrays = [out, *(x for x in operands if isinstance(x, Array))]
    lanes = min(jit.lanes_of(register_type(array.dtype)) for array in arrays)
    compute_dtype = register_type(number_dtype)
    unroll = registers if all(array.has_unit_stride for array in arrays) else 1
    first = task % chunks * chunk
    width = jit.minimum(chunk, out.shape[-1] - first)
    for row in rows.of(task // chunks):
        lines = [x.row(row).shifted(first) if isinstance(x, Array) else x for x in operands]
        results = out.row(row).shifted(first)
        for span in jit.spans(width, lanes, unroll, paired=all_bfloat16(*arrays)):
            values = [
                line[span]
                if isinstance(line, Array)
                else given
                if line is None
                else line.to(compute_dtype)
                for line, given in zip(lines, fixed, strict=True)
            ]
            results.store(span, formula(*values), streaming > 0)


def identity(value: Value) -> Value:
    return value


def as_bits(tensor: Tensor) -> Tensor:
    return tensor.reinterpret(dtypes.UNSIGNED_OF_BITS[tensor.dtype.bits])


def copy(program: Program, source: Tensor, out: Tensor) -> None:
    """Bit for bit if the dtypes are the same, else converting."""
    if source.dtype is out.dtype:
        source, out = as_bits(source), as_bits(out)
    source = source.broadcast_to(out.shape)
    read, written = _long_dense_axis(source), _long_dense_axis(out)
    if read is None or written is None or read == written or not out.size:
        return map_elements(program, identity, out, source)
    others = [axis for axis in range(out.rank) if axis not in (read, written)]
    tensors = source.permute(*others, written, read), out.permute(*others, read, written)
    down, across = (jit.ceil_div(out.shape[axis], _BLOCK) for axis in (read, written))
    count = math.prod([out.shape[axis] for axis in others]) * down * across
    cost = 2 * out.size * (source.dtype.size + out.dtype.size) / BYTES_PER_NANOSECOND
    tasks, blocks = layout.batches(count, cost)
    merged = layout.merge_axes(tensors, len(others))
    return program.run(_transpose, tasks, *merged, down, across, blocks, cost=cost)


def _long_dense_axis(tensor: Tensor) -> int | None:
    for axis, size in enumerate(tensor.shape):
        if tensor.strides[axis] == 1 and size >= _TILE:
            return axis
    return None


@jit.kernel
def _transpose(
    task: Value,
    source: Array,
    out: Array,
    down: Value,
    across: Value,
    blocks: layout.Batches[Value],
) -> None:
    side = min(_TILE, jit.lanes_of(register_type(source.dtype)))

    def tiles(block: Value, size: jit.Index) -> Iterator[Value]:
        """The last tile moves back to fit, and writes some elements again, so none has a mask."""
        for start in jit.loop(block * _BLOCK, jit.minimum((block + 1) * _BLOCK, size), side):
            yield jit.minimum(start, size - side)

    for number in blocks.of(task):
        sources, results = (x.row(number // (down * across), 2) for x in (source, out))
        for row in tiles(number // across % down, results.shape[0]):
            for column in tiles(number % across, results.shape[1]):
                square = [sources[column + n, Span(row, side)] for n in range(side)]
                for n, vector in enumerate(jit.transpose(square)):
                    results[row + n, Span(column, side)] = vector


def staged(program: Program, tensor: Tensor, dtype: DType | None = None) -> Tensor:
    """A dense copy in scratch memory, made when the steps so far have run."""
    buffer = program.buffer(dtype or tensor.dtype, tensor.shape)
    copy(program, tensor, buffer)
    return buffer
