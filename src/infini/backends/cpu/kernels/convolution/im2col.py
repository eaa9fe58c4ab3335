"""A convolution as a matrix product of the filters and the input patch under each output.

Output positions are numbered across the whole batch, so even small images fill the register tile.
Patches are packed directly from the input into the GEMM's panels, one cache block at a time.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Generic

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.generics import IntT, TensorT
from infini.backends.cpu.drivers.program import Program
from infini.backends.cpu.gemm import blocked, tuning
from infini.backends.cpu.gemm.epilogue import Epilogue
from infini.backends.cpu.kernels.convolution.geometry import Axis, Problem, unravel
from infini.backends.cpu.microkernels import Microkernel
from infini.core.dtypes import int64, uint64, working_float
from infini.jit import Array, Const, Index, Span, Struct, Value, conversions

# These are row numbers in the tables of `_Patches`, whose rows 0 to 2 hold spatial coordinates.
_OFFSET, _CHANNEL = 3, 4


class _Image(Struct, Generic[TensorT, IntT]):
    """The input as flat memory and run-time strides, so that one kernel serves every layout."""

    memory: TensorT
    origin: IntT
    strides: Sequence[IntT]
    solid: IntT
    """The size of `memory` if it has no gaps, and otherwise 0. A vector below this offset is safe
    to load even if some of its lanes belong to padding."""


def plan(program: Program, problem: Problem, microkernel: Microkernel, cost: float) -> None:
    input, (groups, filters, k) = problem.input, problem.weight.shape
    low, high = input.reach()
    memory = input.view((high - low + 1,), (1,), low)
    is_solid = memory.size == input.size and min(input.strides) >= 0
    image = _Image(memory, -low, input.strides, memory.size if is_solid else 0)
    (out,) = layout.merge_axes([problem.out.permute(0, 3, 4, 5, 1, 2)], 4, minimum=4)
    positions, sizes = math.prod(out.shape[:4]), tuning.blocking(program.target, microkernel)
    sizes = tuning.for_output(sizes, microkernel, out.dtype)
    cut = tuning.partition(sizes, groups, filters, positions, k, program.threads)
    epilogue = problem.epilogue(out.permute(0, 1, 2, 4, 5, 3))
    program.run(
        _convolve,
        cut.tasks(groups),
        *(image, problem.weight, epilogue, problem.axes, positions, cut),
        cost=cost,
        flush_denormals=True,
        microkernel=microkernel,
        has_whole_words=k % microkernel.per_word == 0,
    )


@jit.kernel
def _convolve(
    task: Value,
    image: _Image[Array, Value],
    weight: Array,
    epilogue: Epilogue[Array, Value],
    axes: Sequence[Axis[Value]],
    positions: Value,
    cut: tuning.Partition[Value],
    *,
    microkernel: Const[Microkernel],
    has_whole_words: Const[bool],
) -> None:
    group, row, column = cut.locate(task)
    rows = jit.minimum(cut.mc, weight.shape[1] - row)
    columns = jit.minimum(cut.nc, positions - column)
    block = blocked.Block(microkernel, rows, columns)
    image.origin += group * image.strides[1]
    patches = _Patches(image, axes, column, columns, block.sizes)
    filters = blocked.Plain(weight.at(group).shifted(row), has_whole_words)
    block.multiply(filters, patches, weight.shape[2], cut.kc)
    bias = epilogue.addend and epilogue.addend.at(group)
    for done, line, along, count in _runs(column, columns, epilogue.out.shape[-1]):
        run = Epilogue[Array, Value](epilogue.out.row(line, 3).at(group), bias)
        for number in jit.loop(rows):
            run.store_line(row + number, along, count, block.sums.at(number).shifted(done))


def _runs(first: Value, count: Value, length: Index) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Splits `count` positions from `first` on into runs that stay within one line of `length`. For
    each run, yields the number of positions before it, its line, its start in that line, and its
    length."""
    for line in jit.loop(first // length, jit.ceil_div(first + count, length)):
        start = jit.maximum(first, line * length)
        end = jit.minimum(first + count, (line + 1) * length)
        yield start - first, line, start - line * length, end - start


class _Patches:
    """The input patches as a `blocked.Packed` operand. As in a filter, `k` runs over the channels,
    and over the taps within each channel."""

    def __init__(
        self,
        image: _Image[Array, Value],
        axes: Sequence[Axis[Value]],
        first: Value,
        count: Value,
        sizes: tuning.Blocking,
    ) -> None:
        self._image, self._axes, lanes = image, axes, sizes.tile.lanes
        self._taps = jit.scratch(int64, _CHANNEL + 1, sizes.kc)
        self._positions = jit.scratch(int64, _OFFSET + 1, sizes.nc + 2 * lanes)
        for done, line, along, length in _runs(first, count, axes[2].outputs):
            batch, z, y = unravel(line, [axis.outputs for axis in axes[:2]])
            # Write one vector past the run, so that every lane of the last vector is initialised.
            for start in jit.loop(0, length + lanes, lanes):
                indices = z, y, jit.iota(lanes, int64) + (along + start)
                corner = [i * a.stride - a.padding for i, a in zip(indices, axes, strict=True)]
                offset = image.origin + batch * image.strides[0] + self._offset(corner)
                for row, values in enumerate((*corner, offset)):
                    self._positions[row, Span(done + start, lanes)] = values

    def _offset(self, coordinates: Sequence[Value]) -> Value:
        terms = map(operator.mul, coordinates, self._image.strides[3:])
        offset: Value = functools.reduce(operator.add, terms)
        return offset

    def _list_taps(self, start: Value, count: Value) -> None:
        for k in jit.loop(count):
            channel, *taps = unravel(start + k, [axis.taps for axis in self._axes])
            shifts = [tap * axis.dilation for tap, axis in zip(taps, self._axes, strict=True)]
            for row, value in enumerate((*shifts, self._offset(shifts), channel)):
                self._taps[row, k] = value

    def pack(
        self, n: Value, start: Value, k: Value, panels: Array, microkernel: Microkernel
    ) -> None:
        # Which lanes meet padding depends on the tap alone, so channels are the inner loop.
        period = jit.index(math.prod(axis.taps for axis in self._axes))
        distinct, lanes, nr = jit.minimum(period, k), microkernel.lanes, microkernel.nr
        self._list_taps(start, distinct)
        # Elements that are adjacent along `k` come from different taps, so they are collected in
        # `singles` and then combined into words.
        singles = None
        if microkernel.per_word > 1:
            singles = jit.scratch(microkernel.element_dtype, int(self._taps.shape[1]), lanes)
        for first in jit.loop(0, n, lanes):
            panel = panels.at(first // nr).shifted(0, first % nr)
            *corner, offsets = (self._positions[i, Span(first, lanes)] for i in range(_OFFSET + 1))
            is_run = _all(offsets.equals(jit.iota(lanes, int64) + jit.lane(offsets, 0)))
            for tap in jit.loop(distinct):
                inside = functools.reduce(
                    operator.and_,
                    [
                        (corner[i] + self._taps[i, tap]).view(uint64) < axis.inputs.view(uint64)
                        for i, axis in enumerate(self._axes)
                    ],
                )
                self._pack_tap(tap, period, k, offsets, is_run, inside, singles or panel)
            if singles:
                for row in jit.loop(0, k, microkernel.per_word):
                    words = microkernel.read_across(singles, row, k, Span(0, lanes))
                    panel[microkernel.word_of(row), Span(0, lanes)] = words

    def _pack_tap(
        self,
        first: Value,
        period: Value,
        k: Value,
        offsets: Value,
        is_run: Value,
        inside: Value,
        panel: Array,
    ) -> None:
        memory, step, lanes = self._image.memory, self._image.strides[2], offsets.lanes
        compute_dtype = working_float(panel.dtype)
        channel, offsets = self._taps[_CHANNEL, first] * step, offsets + self._taps[_OFFSET, first]

        def channels() -> Iterator[tuple[Value, Array]]:
            place = jit.Variable(channel)
            for row in jit.loop(first, k, period):
                yield row, memory.shifted(place.value)
                place.value += step

        def put(row: Value, values: Value) -> None:
            panel[row, Span(0, lanes)] = jit.select(inside, values.to(compute_dtype), 0.0)

        start = jit.lane(offsets, 0)
        end = start + channel + (k - 1 - first) // period * step + lanes
        is_in_memory = (start + channel >= 0) & (end <= self._image.solid) & (self._image.solid > 0)
        with jit.when(is_run & (_all(inside) | is_in_memory)):
            for row, plane in channels():
                put(row, plane[Span(start, lanes)])
        with jit.otherwise():
            # A lane in the padding reads the channel's first element instead.
            places = jit.split(jit.select(inside, offsets, self._image.origin), 1)
            for row, plane in channels():
                bits = plane.view(conversions.stored_as(plane.dtype))
                gathered = jit.concatenate([bits[place] for place in places])
                put(row, conversions.widen(gathered, plane.dtype))


def _all(mask: Value) -> Value:
    return jit.bits_of(mask).equals((1 << mask.lanes) - 1)
