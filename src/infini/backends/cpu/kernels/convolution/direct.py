"""A convolution with few filters in a group, computed directly.

A window of the input is widened into scratch memory with its padding, and split by the remainder
of each coordinate over the stride. Every tap is then one fixed distance from an output's place in
the window, so rows run together into whole vectors however narrow the image is. What is computed
in the margins between rows is dropped.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.generics import IntT
from infini.backends.cpu.drivers.program import Program
from infini.backends.cpu.gemm import tuning
from infini.backends.cpu.gemm.epilogue import Epilogue
from infini.backends.cpu.kernels.convolution.geometry import Axis, Problem, unravel
from infini.backends.cpu.microkernels import tiles
from infini.core.dtypes import DType, int64
from infini.jit import Array, Const, Index, Span, Struct, Value

_VECTORS = 8
"""Sums in flight: enough to hide the latency of two FMA units."""


class Side(Struct, Generic[IntT]):
    """A window along one axis."""

    outputs: IntT
    phases: IntT
    """How many remainders over the stride the taps reach."""
    extent: IntT
    """Of each phase."""


Window = tuple[Side[IntT], ...]


def window_for(problem: Problem, target: jit.Target, compute_dtype: DType) -> Window[int] | None:
    """A window that about fills L1, or `None` if the matrix core serves the problem better."""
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
    columns = _even_share(axes[2].outputs, columns)
    rows = max(area // (columns + margins[2]) - margins[1], least_rows)
    sizes = 1, _even_share(axes[1].outputs, rows), columns
    window = tuple(Side(n, p, n + m) for n, p, m in zip(sizes, phases, margins, strict=True))
    staged_bytes = channels * _size(window) * compute_dtype.size
    return window if staged_bytes <= target.tuning.level2_bytes // 2 else None


def _size(window: Window[IntT]) -> IntT:
    """Of one channel."""
    z, y, x = (side.phases * side.extent for side in window)
    return z * y * x


def plan(
    program: Program, problem: Problem, window: Window[int], compute_dtype: DType, cost: float
) -> None:
    input, axes, k = problem.input, problem.axes, problem.weight.shape[2]
    distances = program.buffer(int64, (k,))
    program.run(_list_distances, 1, distances, axes, window, cost=k)
    slack = _VECTORS * program.target.lanes(compute_dtype) + window[2].extent
    staged = program.thread_buffer(compute_dtype, (input.shape[2] * _size(window) + slack,))
    sums = program.thread_buffer(compute_dtype, (window[1].outputs * window[2].extent + slack,))
    blocks = [jit.ceil_div(a.outputs, s.outputs) for a, s in zip(axes, window, strict=True)]
    cost += (input.size + problem.out.size) / 4
    tasks, items = layout.batches(math.prod((*input.shape[:2], *blocks)), cost)
    program.run(
        _convolve,
        tasks,
        *(input, problem.weight, problem.epilogue(problem.out), axes, window, tuple(blocks)),
        *(items, distances, staged, sums),
        cost=cost,
        flush_denormals=True,
        step=axes[2].stride if axes[2].stride <= 2 and input.strides[-1] == 1 else None,
    )


@jit.kernel
def _list_distances(
    task: Value, distances: Array, axes: Sequence[Axis[Value]], window: Window[Value]
) -> None:
    """The window is `[channel, *phases, *extents]`."""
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
    staged: Array,
    sums: Array,
    *,
    step: Const[int | None],
) -> None:
    """`step` is the stride along a dense last axis, where that is compiled in."""
    pitch = window[2].extent
    for item in items.of(task):
        batch, group, *block = unravel(item, [input.shape[1], *blocks])
        z, y, x = corner = [n * side.outputs for n, side in zip(block, window, strict=True)]
        _stage(input.at(batch, group), axes, window, corner, staged, step)
        rows = jit.minimum(window[1].outputs, axes[1].outputs - y)
        columns = jit.minimum(window[2].outputs, axes[2].outputs - x)
        for number in jit.loop(weight.shape[1]):
            _correlate(
                weight.at(group, number), distances, staged, (rows - 1) * pitch + columns, sums
            )
            bias = epilogue.addend and epilogue.addend.at(group, number).restrided((1, 1), (0, 0))
            plane = Epilogue[Array, Value](epilogue.out.at(batch, group, number, z), bias)
            for row in jit.loop(rows):
                plane.store_line(y + row, x, columns, sums.shifted(row * pitch))


def _correlate(filter: Array, distances: Array, staged: Array, count: Value, sums: Array) -> None:
    lanes = jit.lanes_of(sums.dtype)
    for first in jit.loop(0, count, _VECTORS * lanes):
        (totals,) = tiles.zeros(sums.dtype, 1, _VECTORS)
        for stretch in jit.summing(totals, filter.shape[0], tuning.LONGEST_CHAIN):
            for k in jit.loop(stretch.start, stretch.stop):
                factor, source = filter[k].to(sums.dtype), staged.shifted(first + distances[k])
                for n, total in enumerate(totals):
                    total.value = jit.fma(source[Span(n * lanes, lanes)], factor, total.value)
        for n, total in enumerate(totals):
            sums[Span(first + n * lanes, lanes)] = total.value


class _Phase(NamedTuple):
    """Places `low` to `high` of one phase lie in the input, the first of them at `start`."""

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
        # Whole vectors, but never the element after the last one, which may not exist.
        dense, done = source.restrided(source.shape, (1,)), jit.maximum(count - 1, 0) & -lanes
        for start in jit.loop(0, done, lanes):
            pairs = dense[Span(2 * start, 2 * lanes, paired=True)]
            out[Span(start, lanes)] = jit.split(pairs, lanes)[0].to(out.dtype)
        for place in jit.loop(done, count):
            out[place] = source[place].to(out.dtype)
        return
    for span in jit.spans(count, lanes):
        out[span] = source[span].to(out.dtype)


def _even_share(total: int, most: int) -> int:
    """The size of as few equal parts as keep within `most`."""
    return jit.ceil_div(total, jit.ceil_div(total, most))
