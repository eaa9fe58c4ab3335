"""Causal convolution with a state. It reads and writes each row once, and may do so in place.

A task has a block of channels of one sequence. Its weights and a ring of its latest inputs stay in
L1, with the channels along the lanes, while the tokens go by.
"""

from collections.abc import Callable, Iterable, Sequence

from infini import jit
from infini.backends.cpu.drivers.formulas import EXP_EFFORT
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.backends.cpu.kernels.recurrent import ragged
from infini.core import dtypes
from infini.core.tensor import Tensor
from infini.jit import Array, Const, Span, Value
from infini.jit.lanes import shuffle
from infini.lang import formulas
from infini.lang.vectors import inlined

_MOST_UNROLLED = 8
"""A filter width or a state length up to this is compiled in."""
_BLOCK_UNIT, _LARGEST_BLOCK = 32, 512
_ROWS_AHEAD = 2


def _interleaving(tensor: Tensor) -> int:
    """Returns the size of the last axis if shuffles can separate its elements, or else 0."""
    count = tensor.shape[-1]
    return count if 1 < count <= _MOST_UNROLLED and tensor.strides[-2:] == (count, 1) else 0


@implements("causal_conv1d", in_place=["x"])
def causal_conv1d(
    program: Program,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    activation: str | None,
    out: Tensor,
    rules: Sequence[Tensor],
) -> None:
    (table,), (tokens, channels), width, length = rules, x.shape, weight.shape[1], state.shape[2]
    sequences, dtype = table.shape[0], dtypes.working_float(x.dtype)
    units = channels // (program.threads * _BLOCK_UNIT)
    block = min(max(units, 1) * _BLOCK_UNIT, _LARGEST_BLOCK)
    taps, ring = (program.thread_buffer(dtype, (rows + 1, block)) for rows in (width, length))
    moved = (2 * tokens + min(sequences, tokens) * (width + 2 * length)) * dtype.size
    program.run(
        _convolve,
        sequences * jit.ceil_div(channels, block),
        *(x, weight.transpose(0, 1), bias, state.transpose(1, 2), table, out, taps, ring),
        cost=channels * (moved / BYTES_PER_NANOSECOND + tokens * EXP_EFFORT),
        flush_denormals=True,
        unrolled_width=width if width <= _MOST_UNROLLED else 0,
        interleavings=(_interleaving(weight), _interleaving(state)),
        has_silu=activation is not None,
    )


@jit.kernel
def _convolve(
    task: Value,
    x: Array,
    weight: Array,
    bias: Array | None,
    state: Array,
    table: Array,
    out: Array,
    taps: Array,
    ring: Array,
    *,
    unrolled_width: Const[int],
    interleavings: Const[tuple[int, int]],
    has_silu: Const[bool],
) -> None:
    dtype, (ring_rows, block) = ring.dtype, ring.shape
    lanes, width, length = jit.lanes_of(dtype), weight.shape[0], state.shape[1]
    blocks = jit.ceil_div(x.shape[1], block)
    sequence, channel = ragged.entry(table, task // blocks), task % blocks * block
    count = jit.minimum(block, x.shape[1] - channel)
    x, out, weight = (array.shifted(0, channel) for array in (x, out, weight))
    kept = state.at(sequence.slot).shifted(0, channel)
    ragged.zero_padding(sequence, out, count)
    with jit.when(sequence.stop.equals(sequence.start)):
        jit.stop()

    _read_lines(weight, taps, count, interleavings[0])
    for span in jit.spans(count, lanes):
        offset = jit.constant(0, dtype) if bias is None else bias[span.moved(channel)].to(dtype)
        taps[width, Span(span.start, lanes)] = offset
    with jit.when(sequence.source >= 0):
        _read_lines(kept, ring, count, interleavings[1])
    with jit.otherwise():
        for line in jit.loop(length):
            for start in jit.loop(0, count, lanes):
                ring[line, Span(start, lanes)] = jit.constant(0, dtype)

    newest = jit.Variable(length)  # The line of the ring that the next input goes to.

    def earlier(distance: jit.Index) -> Array:
        line = newest.value - distance
        return ring.at(jit.select(line < 0, line + ring_rows, line))

    for row in jit.loop(sequence.start, sequence.stop):
        last = (unrolled_width or width) - 1
        for span in jit.spans(count, lanes, 2 if x.has_unit_stride and out.has_unit_stride else 1):
            whole = Span(span.start, span.lanes)
            for array in (x, out):
                array.at(row + _ROWS_AHEAD).prefetch_span(span)
            ring[newest.value, whole] = latest = x[row, span]
            total = jit.Variable(taps[width, whole])
            others: Iterable[jit.Index] = range(last) if unrolled_width else jit.loop(last)
            for tap in others:
                total.value = jit.fma(earlier(last - tap)[whole], taps[tap, whole], total.value)
            y = jit.fma(latest, taps[last, whole], total.value)
            out[row, span] = (
                inlined(formulas.silu, y, fast_math=out.dtype.size < 4) if has_silu else y
            )
        newest.value = jit.select(newest.value < length, newest.value + 1, 0)

    with jit.when(sequence.slot >= 0):
        _write_lines(lambda line: earlier(length - line), kept, count, interleavings[1])


def _regrouped(vectors: list[Value], order: Sequence[int]) -> list[Value]:
    """Returns as many vectors, with the lanes that `order` picks from all of them."""
    padding = (1 << (len(vectors) - 1).bit_length()) - len(vectors)
    joined, lanes = jit.concatenate(vectors + vectors[:padding]), vectors[0].lanes
    return [shuffle(joined, joined, order[i : i + lanes]) for i in range(0, len(order), lanes)]


def _read_lines(source: Array, lines: Array, count: Value, interleaving: int) -> None:
    """Widens `count` channels of each line of `source`, `[lines, channels]`."""
    lanes, done = jit.lanes_of(lines.dtype), jit.index(0)
    if interleaving:
        flat, done = source.restrided((count * interleaving,), (1,)), count & -lanes
        order = [lane * interleaving + n for n in range(interleaving) for lane in range(lanes)]
        for start in jit.loop(0, done, lanes):
            first = Span(start * interleaving, lanes)
            vectors = [flat[first.moved(n * lanes)].to(lines.dtype) for n in range(interleaving)]
            for n, vector in enumerate(_regrouped(vectors, order)):
                lines[n, Span(start, lanes)] = vector
    for line in jit.loop(source.shape[0]):
        for span in jit.spans(count - done, lanes):
            vector = source[line, span.moved(done)].to(lines.dtype)
            lines[line, Span(span.start + done, lanes)] = vector


def _write_lines(
    line_of: Callable[[jit.Index], Array], destination: Array, count: Value, interleaving: int
) -> None:
    lanes, done = jit.lanes_of(dtypes.working_float(destination.dtype)), jit.index(0)
    if interleaving:
        flat, done = destination.restrided((count * interleaving,), (1,)), count & -lanes
        order = [n * lanes + lane for lane in range(lanes) for n in range(interleaving)]
        lines = [line_of(n) for n in range(interleaving)]
        for start in jit.loop(0, done, lanes):
            vectors = _regrouped([each[Span(start, lanes)] for each in lines], order)
            for n, vector in enumerate(vectors):
                flat[Span(start * interleaving + n * lanes, lanes)] = vector
    for line in jit.loop(destination.shape[0]):
        source = line_of(line)
        for span in jit.spans(count - done, lanes):
            destination[line, span.moved(done)] = source[Span(span.start + done, lanes)]
