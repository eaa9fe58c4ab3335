"""Runs elementwise formulas, and handles their strides, broadcasting, vectors, tails and tasks."""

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
"""The side of the square that a transposing copy handles in registers, and of its cache block."""


def map_elements(
    program: Program,
    formula: Formula,
    out: Tensor,
    *operands: object,
    effort: float = 0,
    number_dtype: DType | None = None,
) -> None:
    """Adds a step that sets `out = formula(*operands)`.

    Tensors are broadcast to `out`, and the formula gets them as widened vectors. It gets `Number`s
    as scalars of `number_dtype`, which defaults to the dtype of the last tensor. Other operands are
    compiled in. `effort` is the time of the arithmetic for one element, in nanoseconds.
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
        registers=4 if effort else 2,  # A long formula is unrolled more, to hide its latency.
    )


def rounds_quickly(out: Tensor) -> bool:
    """Whether an inexact operator that writes `out` should flush subnormals to zero. Flushing
    allows x86's fast instruction for rounding to bfloat16, which always flushes them."""
    return out.dtype is dtypes.bfloat16


def register_type(dtype: DType) -> DType:
    """Returns the dtype of the values that a load from an array of `dtype` gives."""
    if dtype.is_float:
        return dtypes.working_float(dtype)
    return dtypes.uint8 if dtype is dtypes.bool_ else dtype


def all_bfloat16(*arrays: Array | None) -> bool:
    """Whether all the arrays are bfloat16 with unit stride, for which paired spans are faster."""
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
    """Adds a step that copies `source` to `out`: bit for bit if their dtypes are the same, and
    otherwise with a conversion."""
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
        """Yields the start of each tile in a block. The last tile is moved back to fit and rewrites
        some elements, so that no tile needs a mask."""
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
    """Adds a step that copies the tensor to contiguous scratch memory, and returns the copy."""
    buffer = program.buffer(dtype or tensor.dtype, tensor.shape)
    copy(program, tensor, buffer)
    return buffer
