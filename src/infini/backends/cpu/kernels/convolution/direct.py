"""A convolution with few filters in a group, computed directly.

A window of the input is widened into scratch memory with its padding, and split into "phases" by
each coordinate modulo the stride. Every tap (an element of a filter) then reads at a fixed offset
from an output's position in the window. So consecutive rows can fill whole vectors, however narrow
the image is. The results in the margins between rows are discarded.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

from infini import jit
from infini.backends.cpu import microkernels
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.generics import IntT
from infini.backends.cpu.drivers.program import Program
from infini.backends.cpu.gemm import tuning
from infini.backends.cpu.gemm.epilogue import Epilogue
from infini.backends.cpu.kernels.convolution.geometry import Axis, Problem, even_share, unravel
from infini.backends.cpu.microkernels import tiles
from infini.core.dtypes import DType, int64
from infini.jit import Array, Const, Index, Span, Struct, Value

_VECTORS = 8
"""The number of accumulators, which is enough to hide the latency of two FMA units."""
_FILTERS = 4
"""How many filters of a group share each vector that is loaded."""
_SLIDING_ROWS = 7
"""The rows that `_slide` sums at once. Their sums, inputs and one weight fit in 16 registers."""


class Side(Struct, Generic[IntT]):
    """A window along one axis."""

    outputs: IntT
    phases: IntT
    """How many phases, or coordinates modulo the stride, are kept for the taps to read."""
    extent: IntT
    """The length of each phase along this axis."""


Window = tuple[Side[IntT], ...]


def window_for(problem: Problem, target: jit.Target, compute_dtype: DType) -> Window[int] | None:
    """Returns a window that about fills L1, or `None` if a GEMM suits the problem better."""
    channels, axes = problem.input.shape[2], problem.axes
    if problem.weight.shape[1] > tuning.MOST_DIRECT_FILTERS:
        return None
    reaches = [(axis.taps - 1) * axis.dilation for axis in axes]
    phases = [min(axis.stride, reach + 1) for axis, reach in zip(axes, reaches, strict=True)]
    margins = [reach // axis.stride for axis, reach in zip(axes, reaches, strict=True)]
    planes = channels * math.prod(phases) * (1 + margins[0])
    area = target.tuning.level1_bytes // 2 // (compute_dtype.size * planes)
    least_rows = min(axes[1].outputs, max(4, 2 * margins[1]))
    columns = max(area // (least_rows + margins[1]) - margins[2], 64, 2 * margins[2])
    columns = even_share(axes[2].outputs, columns)
    rows = max(area // (columns + margins[2]) - margins[1], least_rows)
    sizes = 1, even_share(axes[1].outputs, rows), columns
    window = tuple(Side(n, p, n + m) for n, p, m in zip(sizes, phases, margins, strict=True))
    staged_bytes = channels * _size(window) * compute_dtype.size
    return window if staged_bytes <= target.tuning.level2_bytes // 2 else None


def _size(window: Window[IntT]) -> IntT:
    """Returns the elements that the window holds for one channel."""
    z, y, x = (side.phases * side.extent for side in window)
    return z * y * x


def _should_slide(y: Axis[int], window: Window[int], lanes: int) -> bool:
    """Whether `_slide` applies, and its fewer loads repay the rounding up of rows and columns."""
    strips = jit.ceil_div(window[1].outputs, _SLIDING_ROWS) * jit.ceil_div(window[2].outputs, lanes)
    runs = jit.ceil_div(window[1].outputs * window[2].extent, _VECTORS * lanes)
    return y.taps > 1 and y.stride == y.dilation == 1 and strips <= 1.5 * runs


def plan(
    program: Program, problem: Problem, window: Window[int], compute_dtype: DType, cost: float
) -> None:
    input, axes, k = problem.input, problem.axes, problem.weight.shape[2]
    distances = program.buffer(int64, (k,))
    program.run(_list_distances, 1, distances, axes, window, cost=k)
    lanes = program.target.lanes(compute_dtype)
    height = _FILTERS if problem.weight.shape[1] >= _FILTERS - 1 else 1
    slides = height == 1 and k <= tuning.LONGEST_CHAIN and _should_slide(axes[1], window, lanes)
    slack = _VECTORS * lanes + (_SLIDING_ROWS if slides else 1) * window[2].extent
    staged = program.thread_buffer(compute_dtype, (input.shape[2] * _size(window) + slack,))
    filters = program.thread_buffer(compute_dtype, (height, k + lanes))
    sums = program.thread_buffer(
        compute_dtype, (height, window[1].outputs * window[2].extent + slack)
    )
    blocks = [jit.ceil_div(a.outputs, s.outputs) for a, s in zip(axes, window, strict=True)]
    cost += (input.size + problem.out.size) / 4
    tasks, items = layout.batches(math.prod((*input.shape[:2], *blocks)), cost)
    program.run(
        _convolve,
        tasks,
        *(input, problem.weight, problem.epilogue(problem.out), axes, window, tuple(blocks)),
        *(items, distances, filters, staged, sums),
        cost=cost,
        flush_denormals=True,
        height=height,
        slides=slides,
        step=axes[2].stride if axes[2].stride <= 2 and input.strides[-1] == 1 else None,
    )


@jit.kernel
def _list_distances(
    task: Value, distances: Array, axes: Sequence[Axis[Value]], window: Window[Value]
) -> None:
    """Computes each tap's offset in the window, whose layout is `[channel, *phases, *extents]`."""
    for k in jit.loop(distances.shape[0]):
        place, *taps = unravel(k, [axis.taps for axis in axes])
        shifts = [tap * axis.dilation for tap, axis in zip(taps, axes, strict=True)]
        for shift, axis, side in zip(shifts, axes, window, strict=True):
            place = place * side.phases + shift % axis.stride
        for shift, axis, side in zip(shifts, axes, window, strict=True):
            place = place * side.extent + shift // axis.stride
        distances[k] = place


@jit.kernel
def _convolve(
    task: Value,
    input: Array,
    weight: Array,
    epilogue: Epilogue[Array, Value],
    axes: Sequence[Axis[Value]],
    window: Window[Value],
    blocks: Sequence[Value],
    items: layout.Batches[Value],
    distances: Array,
    filters: Array,
    staged: Array,
    sums: Array,
    *,
    height: Const[int],
    slides: Const[bool],
    step: Const[int | None],
) -> None:
    """Computes blocks of outputs. `step` is the convolution's stride along the last axis if that
    axis is contiguous and the stride is compiled in, and otherwise `None`."""
    pitch, widening = window[2].extent, microkernels.widening(jit.target(), sums.dtype)
    for item in items.of(task):
        batch, group, *block = unravel(item, [input.shape[1], *blocks])
        z, y, x = corner = [n * side.outputs for n, side in zip(block, window, strict=True)]
        _stage(input.at(batch, group), axes, window, corner, staged, step)
        rows = jit.minimum(window[1].outputs, axes[1].outputs - y)
        columns = jit.minimum(window[2].outputs, axes[2].outputs - x)
        for first in jit.loop(0, weight.shape[1], height):
            count = jit.minimum(height, weight.shape[1] - first)
            for line in jit.loop(height):
                filter = weight.at(group, first + jit.minimum(line, count - 1))
                widening.widen_line(filter, filters.at(line), weight.shape[2])
            if slides:
                _slide(filters.at(0), axes, distances, staged, rows, columns, pitch, sums.at(0))
            else:
                places = (rows - 1) * pitch + columns
                _correlate(tiles.lines_of(filters, height), distances, staged, places, sums)
            for line in jit.loop(count):
                number = first + line
                bias = epilogue.addend and epilogue.addend.at(group, number).restrided(
                    (1, 1), (0, 0)
                )
                plane = Epilogue[Array, Value](epilogue.out.at(batch, group, number, z), bias)
                for row in jit.loop(rows):
                    plane.store_line(y + row, x, columns, sums.at(line).shifted(row * pitch))


def _correlate(
    filters: Sequence[Array], distances: Array, staged: Array, count: Value, sums: Array
) -> None:
    fma = microkernels.widening(jit.target(), sums.dtype)
    vectors = min(_VECTORS, fma.mr * fma.tile.vectors // len(filters))
    for first in jit.loop(0, count, vectors * fma.lanes):
        totals = fma.zeros(len(filters), vectors)
        chains = [total for line in totals for total in line]
        for stretch in jit.summing(chains, distances.shape[0], tuning.LONGEST_CHAIN):
            for k in jit.loop(stretch.start, stretch.stop):
                source = staged.shifted(first + distances[k]).restrided((1, 1), (0, 1))
                fma.step(totals, filters, source, k)
        for line, row in enumerate(totals):
            for n, total in enumerate(row):
                sums[line, Span(first + n * fma.lanes, fma.lanes)] = total.value


def _slide(
    filter: Array,
    axes: Sequence[Axis[Value]],
    distances: Array,
    staged: Array,
    rows: Value,
    columns: Value,
    pitch: Value,
    sums: Array,
) -> None:
    """Does the work of `_correlate` for a single filter, for which `_correlate` would need an
    unaligned load per FMA. Here the accumulators are vertically adjacent outputs, so each further y
    tap finds all but one of its inputs in registers."""
    lanes, (_, y_taps, x_taps) = jit.lanes_of(sums.dtype), (axis.taps for axis in axes)
    for top in jit.loop(0, rows, _SLIDING_ROWS):
        # Go from right to left, because a row's last vector may overwrite the next row's start.
        for strip in jit.loop(jit.ceil_div(columns, lanes)):
            span = Span(top * pitch + (columns - 1 & -lanes) - strip * lanes, lanes)
            (totals,) = tiles.zeros(sums.dtype, 1, _SLIDING_ROWS)
            for first in jit.loop(0, distances.shape[0], y_taps * x_taps):
                for k in jit.loop(first, first + x_taps):
                    source = staged.shifted(distances[k]).restrided((1, 1), (pitch, 1))
                    held = [jit.Variable(source[row, span]) for row in range(_SLIDING_ROWS - 1)]
                    for y in jit.loop(y_taps):
                        inputs = [*(each.value for each in held), source[y + len(held), span]]
                        factor = jit.as_factor(filter[k + y * x_taps], lanes)
                        for total, vector in zip(totals, inputs, strict=True):
                            total.value = jit.fma(factor, vector, total.value)
                        for each, vector in zip(held, inputs[1:], strict=True):
                            each.value = vector
            for row, total in enumerate(totals):
                sums[span.moved(row * pitch)] = total.value


class _Phase(NamedTuple):
    """One phase of a window along an axis. Its positions from `low` to `high` are inside the input
    and not padding, and position `low` is the input's element `start`."""

    number: Value
    low: Value
    high: Value
    start: Value


def _phases(axis: Axis[Value], side: Side[Value], corner: Value) -> Iterator[_Phase]:
    for phase in jit.loop(side.phases):
        origin = corner * axis.stride - axis.padding + phase
        low = jit.ceil_div(jit.maximum(-origin, 0), axis.stride)
        high = jit.ceil_div(jit.maximum(axis.inputs - origin, 0), axis.stride)
        high = jit.minimum(high, side.extent)
        yield _Phase(phase, jit.minimum(low, high), high, origin + low * axis.stride)


def _stage(
    input: Array,
    axes: Sequence[Axis[Value]],
    window: Window[Value],
    corner: Sequence[Value],
    staged: Array,
    step: int | None,
) -> None:
    channels, size = input.shape[0], _size(window)
    tiles.clear_line(staged, channels * size)
    steps = [axis.stride * apart for axis, apart in zip(axes, input.strides[1:], strict=True)]
    strides = input.strides[0], *steps[:2], step or steps[2]
    phase_size = math.prod(side.extent for side in window)
    places = size, window[1].extent * window[2].extent, window[2].extent, 1
    for z in _phases(axes[0], window[0], corner[0]):
        for y in _phases(axes[1], window[1], corner[1]):
            for x in _phases(axes[2], window[2], corner[2]):
                source = input.shifted(0, z.start, y.start, x.start).restrided(input.shape, strides)
                phase = (z.number * window[1].phases + y.number) * window[2].phases + x.number
                out = staged.shifted(phase * phase_size).restrided(input.shape, places)
                counts = [axis.high - axis.low for axis in (z, y, x)]
                _widen_box(source, out.shifted(0, z.low, y.low, x.low), channels, *counts)


def _widen_box(source: Array, out: Array, channels: Index, *counts: Value) -> None:
    for channel in jit.loop(channels):
        for z in jit.loop(counts[0]):
            for y in jit.loop(counts[1]):
                _widen_row(source.at(channel, z, y), out.at(channel, z, y), counts[2])


def _widen_row(source: Array, out: Array, count: Value) -> None:
    lanes, (step,) = jit.lanes_of(out.dtype), source.strides
    if isinstance(step, int) and step == 2:
        # Load whole vectors, but never the element after the last one, which may not exist.
        dense, done = source.restrided(source.shape, (1,)), jit.maximum(count - 1, 0) & -lanes
        for start in jit.loop(0, done, lanes):
            pairs = dense[Span(2 * start, 2 * lanes, paired=True)]
            out[Span(start, lanes)] = jit.split(pairs, lanes)[0].to(out.dtype)
        for place in jit.loop(done, count):
            out[place] = source[place].to(out.dtype)
        return
    for span in jit.spans(count, lanes):
        out[span] = source[span].to(out.dtype)
