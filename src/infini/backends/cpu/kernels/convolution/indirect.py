"""A convolution as a matrix product that never builds the patches. Each lane holds one filter.

The filters are packed once for all tasks. A task copies the padded input window under a box of
outputs, and broadcasts each input element from there, at the output's offset plus the tap's offset.
So an input element is copied about once, whereas `im2col` copies it once per tap.

`k` runs over `[z tap, y tap, word of channels, x tap]`. In that order, the z and y taps that fall
entirely on padding are whole runs of steps, which a tile can skip.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

from infini import jit
from infini.backends.cpu import microkernels
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.generics import IntT
from infini.backends.cpu.drivers.program import Program
from infini.backends.cpu.gemm import blocked, tuning
from infini.backends.cpu.gemm.epilogue import Epilogue
from infini.backends.cpu.kernels.convolution.geometry import Axis, Problem, even_share, unravel
from infini.backends.cpu.microkernels import Microkernel, tiles
from infini.core.dtypes import bool_, int64, uint32
from infini.jit import Array, Const, Span, Struct, Value

_BOX_POSITIONS = 512, 384, 256, 192, 128, 96, 64, 48
"""The candidate limits on the number of outputs in a box. The planner compares them all."""
_FEWEST_IN_A_BOX = 100
"""If no box with this many outputs fits, fetching the filters for each box would take too long."""
_FEWEST_POSITIONS = 384
"""With fewer output positions in a call, packing the filters costs more than packing the
patches."""
_MOST_PACKED_BYTES = 16 << 20
"""Larger filters would be evicted from L3 between their packing and their use."""
_MOST_COPIED = 0.75
"""The largest window that is worth copying, as a fraction of the size of the patches in it."""
_MOST_PADDED = 1.15
"""How much the filters may grow when they are rounded up to whole vectors."""
_PACKED_CHANNELS = 32
"""How many channels of a vector of filters are packed at once."""
_WORDS_AHEAD = 2
"""How far ahead, in words of channels, the rows of the input are prefetched."""
_MOST_TAPS = 512
"""Bounds the scratch memory of `_pack_filters`."""


class Box(Struct, Generic[IntT]):
    """The outputs of one task, and the window of the input under them, both as `[N, D, H, W]`."""

    outputs: Sequence[IntT]
    counts: Sequence[IntT]
    """How many boxes cover each axis."""
    window: Sequence[IntT]


def boxes_for(problem: Problem, target: jit.Target, microkernel: Microkernel) -> list[Box[int]]:
    """Returns the boxes whose windows fit in L2, or none if `im2col` suits the problem better."""
    axes, (_, filters, k) = problem.axes, problem.weight.shape
    sizes = problem.out.shape[0], *problem.out.shape[3:]
    lanes, taps = microkernel.lanes, math.prod(axis.taps for axis in axes)
    steps = jit.ceil_div(k // taps, microkernel.per_word) * taps
    if (
        microkernel.words_at_once > 1  # Matrix instructions need neighbouring depths in one load.
        or math.prod(sizes) < _FEWEST_POSITIONS
        or max(jit.ceil_div(filters, lanes), 2) * lanes > _MOST_PADDED * filters
        or (k <= filters and axes[2].stride == 1)  # The patches are cheaper to move than the sums.
        or taps > _MOST_TAPS
        or steps > _longest_pass(problem, target, microkernel) * tuning.PASSES_IN_A_STRETCH
        or problem.weight.size * microkernel.element_dtype.size > _MOST_PACKED_BYTES
    ):
        return []
    boxes = []
    for most_outputs in _BOX_POSITIONS:
        outputs: list[int] = []
        for size in reversed(sizes):
            outputs.insert(0, even_share(size, most_outputs // math.prod(outputs)))
        window = outputs[0], *(a.inputs_under(n) for a, n in zip(axes, outputs[1:], strict=True))
        words = steps // taps * math.prod(window)
        fits = words * microkernel.word_dtype.size <= target.tuning.level2_bytes // 2
        if fits and words * microkernel.per_word <= _MOST_COPIED * math.prod(outputs) * k:
            boxes.append(Box(tuple(outputs), tuple(map(jit.ceil_div, sizes, outputs)), window))
    return boxes if any(math.prod(box.outputs) >= _FEWEST_IN_A_BOX for box in boxes) else []


def _longest_pass(problem: Problem, target: jit.Target, microkernel: Microkernel) -> int:
    sizes = tuning.for_output(tuning.blocking(target, microkernel), microkernel, problem.out.dtype)
    return sizes.kc // microkernel.per_word


def plan(
    program: Program, problem: Problem, boxes: list[Box[int]], microkernel: Microkernel, cost: float
) -> None:
    axes, (groups, filters, _) = problem.axes, problem.weight.shape
    words = jit.ceil_div(problem.input.shape[2], microkernel.per_word)
    taps = math.prod(axis.taps for axis in axes)
    steps, panels = words * taps, jit.ceil_div(filters, microkernel.nr)

    def duration(choice: tuple[Box[int], int]) -> float:
        """Estimates the run time, in steps of one tile. Fetching a panel counts as one more tile,
        and a margin is added for a task that ends late."""
        box, share = choice
        tasks = groups * math.prod(box.counts) * jit.ceil_div(panels, share)
        used = min(share, filters / microkernel.nr)
        multiplying = used * steps * (jit.ceil_div(math.prod(box.outputs), microkernel.mr) + 1)
        copying = words * math.prod(box.window[:3]) * (box.window[3] / microkernel.lanes + 2) / 4
        return (jit.ceil_div(tasks, program.threads) + 0.1) * (multiplying + copying)

    shares = sorted({jit.ceil_div(panels, parts) for parts in range(1, panels + 1)})
    box, share = min(((box, share) for box in boxes for share in shares), key=duration)
    plane = tiles.padded(math.prod(box.window) + microkernel.lanes, microkernel.word_dtype)
    staged = program.thread_buffer(microkernel.word_dtype, (words, plane))
    distances, is_finite = program.buffer(int64, (steps,)), program.buffer(int64, (1,))
    program.run(_list_distances, 1, distances, is_finite, axes, box, words, plane, cost=steps)

    packed = program.buffer(microkernel.word_dtype, (groups, panels, steps, microkernel.nr))
    pieces = (
        jit.ceil_div(filters, microkernel.lanes),
        jit.ceil_div(problem.input.shape[2], _PACKED_CHANNELS),
    )
    transposed = program.thread_buffer(
        microkernel.accumulator_dtype,
        (_PACKED_CHANNELS * taps + microkernel.lanes, microkernel.lanes),
    )
    packing = problem.weight.size / 8
    tasks, items = layout.batches(groups * math.prod(pieces), packing)
    run = functools.partial(program.run, flush_denormals=True, microkernel=microkernel)
    arguments = problem.weight, packed, is_finite, axes, pieces, items, transposed
    run(_pack_filters, tasks, *arguments, cost=packing)

    kc = even_share(steps, _longest_pass(problem, program.target, microkernel))
    run(
        _convolve,
        groups * math.prod(box.counts) * jit.ceil_div(panels, share),
        *(problem.input, packed, problem.epilogue(problem.out), axes, box, share, kc),
        *(distances, is_finite, staged),
        cost=cost,
    )


@jit.kernel
def _list_distances(
    task: Value,
    distances: Array,
    is_finite: Array,
    axes: Sequence[Axis[Value]],
    box: Box[Value],
    words: Value,
    plane: Value,
) -> None:
    is_finite[0] = 1  # `_pack_filters` clears this if it finds an infinite or NaN weight.
    step = jit.Variable(0)
    for z in jit.loop(axes[0].taps):
        for y in jit.loop(axes[1].taps):
            row = (z * axes[0].dilation * box.window[2] + y * axes[1].dilation) * box.window[3]
            for word in jit.loop(words):
                for x in jit.loop(axes[2].taps):
                    distances[step.value] = word * plane + row + x * axes[2].dilation
                    step.value += 1


@jit.kernel
def _pack_filters(
    task: Value,
    weight: Array,
    packed: Array,
    is_finite: Array,
    axes: Sequence[Axis[Value]],
    pieces: Sequence[Value],
    items: layout.Batches[Value],
    transposed: Array,
    *,
    microkernel: Const[Microkernel],
) -> None:
    lanes, nr, per_word = microkernel.lanes, microkernel.nr, microkernel.per_word
    widening, span = microkernels.widening(jit.target(), transposed.dtype), Span(0, lanes)
    rows, width = axes[0].taps * axes[1].taps, axes[2].taps
    taps, run = rows * width, packed.shape[2] // rows
    for item in items.of(task):
        group, vector, piece = unravel(item, pieces)
        first, channel = vector * lanes, piece * _PACKED_CHANNELS
        k = jit.minimum(_PACKED_CHANNELS * taps, weight.shape[2] - channel * taps)
        lines = weight.at(group).shifted(first, channel * taps)
        count = jit.minimum(lanes, weight.shape[1] - first)
        as_panels = transposed.restrided((1, *transposed.shape), (0, lanes, 1))
        blocked.pack_by_transposing(lines.at, count, k, as_panels, widening)
        panel = packed.at(group, first // nr).shifted(
            microkernel.words(channel) * width, first % nr
        )
        has_others = jit.Variable(jit.constant(False, bool_, lanes))
        for row in jit.loop(rows):
            for word in jit.loop(microkernel.words(k // taps)):
                for x in jit.loop(width):
                    values = []
                    for part in range(per_word):
                        depth = (word * per_word + part) * taps + row * width + x
                        values.append(jit.select(depth < k, as_panels[0, depth, span], 0.0))
                        has_others.value |= ~(abs(values[-1]) < math.inf)
                    panel[row * run + word * width + x, span] = microkernel.as_word(values)
        with jit.when(jit.bits_of(has_others.value) > 0):
            is_finite[0] = 0


class _Part(NamedTuple):
    """Where a task's box begins in the output, and its sizes, which are smaller at the ends."""

    corner: Sequence[Value]
    sizes: Sequence[Value]

    def rows(self) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Gives each row's first position and its `n`, `z` and `y` in the box. Images are the inner
        loop, so that a tile's positions meet the same padding even if rows are short."""
        position = jit.Variable(0)
        for z in jit.loop(self.sizes[1]):
            for y in jit.loop(self.sizes[2]):
                for n in jit.loop(self.sizes[0]):
                    yield position.value, n, z, y
                    position.value += self.sizes[3]


@jit.kernel
def _convolve(
    task: Value,
    input: Array,
    packed: Array,
    epilogue: Epilogue[Array, Value],
    axes: Sequence[Axis[Value]],
    box: Box[Value],
    share: Value,
    kc: Value,
    distances: Array,
    is_finite: Array,
    staged: Array,
    *,
    microkernel: Const[Microkernel],
) -> None:
    """A task multiplies one box by `share` panels of filters."""
    tile, (_, panels, steps, _), out = microkernel.tile, packed.shape, epilogue.out
    group, band, *numbers = unravel(task, [jit.ceil_div(panels, share), *box.counts])
    corner = [number * size for number, size in zip(numbers, box.outputs, strict=True)]
    ends = zip(corner, box.outputs, (out.shape[0], *out.shape[3:]), strict=True)
    part = _Part(corner, [jit.minimum(size, total - start) for start, size, total in ends])
    _stage(input.shifted(corner[0], group), axes, box, part, staged, microkernel)
    # Leaving out the padding changes no bit, unless a weight is infinite or NaN.
    places, needed = _list_positions(axes, box, part, is_finite[0] > 0, tile.mr)
    run = steps // (axes[0].taps * axes[1].taps)
    sums = jit.scratch(
        microkernel.accumulator_dtype, _BOX_POSITIONS[0] + tile.mr + tile.lanes, tile.nr
    )
    for number in jit.loop(band * share, jit.minimum((band + 1) * share, panels)):
        panel = packed.at(group, number).restrided((steps, tile.nr), (tile.nr, 1))
        filters = jit.minimum(tile.nr, out.shape[2] - number * tile.nr)
        for width in tiles.each_case(jit.ceil_div(filters, tile.lanes), range(1, tile.vectors + 1)):
            for start in jit.loop(0, steps, kc):
                for first in jit.loop(0, math.prod(part.sizes), tile.mr):
                    lines = [
                        staged.at(0).shifted(places[first + n]).pinned() for n in range(tile.mr)
                    ]
                    totals = microkernel.zeros(tile.mr, width)
                    for k in _steps(
                        needed.at(first // tile.mr), axes[1].taps, run, start, start + kc
                    ):
                        distance = distances[k]
                        taps = [line.shifted(distance) for line in lines]
                        microkernel.step(totals, taps, panel.shifted(k), 0)
                    blocked.save_tile(totals, sums.shifted(first), start > 0)
        _store(epilogue, group, number * tile.nr, filters, part, sums)


def _stage(
    input: Array,
    axes: Sequence[Axis[Value]],
    box: Box[Value],
    part: _Part,
    staged: Array,
    microkernel: Microkernel,
) -> None:
    """Copies the window as `[word, n, z, y, x]`. A row's last vector writes zeros past its end."""
    channels, lanes, per_word = input.shape[2], microkernel.lanes, microkernel.per_word
    starts, margins, counts = [], [], []
    for axis, corner, extent in zip(axes, part.corner[1:], box.window[1:], strict=True):
        origin = corner * axis.stride - axis.padding
        starts.append(jit.maximum(origin, 0))
        margins.append(starts[-1] - origin)
        counts.append(jit.maximum(jit.minimum(origin + extent, axis.inputs) - starts[-1], 0))
    strides = [math.prod(box.window[axis:]) for axis in range(1, 4)]
    ahead = _WORDS_AHEAD * per_word * input.strides[2]
    for word in jit.loop(staged.shape[0]):
        tiles.clear_line(staged.at(word), staged.shape[1])
        window = staged.at(word).restrided(tuple(box.window), (*strides, 1)).shifted(0, *margins)
        numbers = [word * per_word + n for n in range(per_word)]
        sources = [input.shifted(0, 0, jit.minimum(n, channels - 1), *starts) for n in numbers]
        # With an odd number of channels, the last one is paired with zeros.
        kept = jit.select(numbers[-1] < channels, -1, 0xFFFF).to(uint32)
        for n in jit.loop(part.sizes[0]):
            for z in jit.loop(counts[0]):
                for y in jit.loop(counts[1]):
                    lines = [source.at(n, 0, 0, z, y) for source in sources]
                    for span in jit.spans(counts[2], lanes):
                        for line in lines:
                            line.restrided((1, 1), (ahead, 1)).prefetch(1, span.start)
                        values = microkernel.interleave(lines, span)
                        window[n, z, y, Span(span.start, lanes)] = (
                            values & kept if per_word > 1 else values
                        )


def _list_positions(
    axes: Sequence[Axis[Value]], box: Box[Value], part: _Part, skips: Value, mr: int
) -> tuple[Array, Array]:
    """Returns each position's offset in the window, and for each tile the start and the stop of the
    z taps and of the y taps that it needs. If `skips` is false, a tile needs all taps."""
    places = jit.scratch(int64, _BOX_POSITIONS[0] + mr)
    needed = jit.scratch(int64, jit.ceil_div(_BOX_POSITIONS[0], mr), 2, 2)
    for first, n, z, y in part.rows():
        row = (n * box.window[1] + z * axes[0].stride) * box.window[2] + y * axes[1].stride
        for x in jit.loop(part.sizes[3]):
            places[first + x] = row * box.window[3] + x * axes[2].stride
        for number, (axis, output) in enumerate(zip(axes, (z, y), strict=False)):
            low, high = axis.taps_inside(part.corner[1 + number] + output)
            low, high = jit.select(skips, low, 0), jit.select(skips, high, axis.taps)
            for tile in jit.loop(first // mr, jit.ceil_div(first + part.sizes[3], mr)):
                taps, is_shared = needed.at(tile, number), tile * mr < first
                taps[0] = jit.select(is_shared, jit.minimum(taps[0], low), low)
                taps[1] = jit.select(is_shared, jit.maximum(taps[1], high), high)
    for extra in range(mr):
        places[math.prod(part.sizes) + extra] = 0
    return places, needed


def _steps(needed: Array, y_taps: Value, run: Value, start: Value, stop: Value) -> Iterator[Value]:
    """Loops over those steps from `start` to `stop` that a tile needs. A y tap has `run` steps."""
    for z in jit.loop(needed[0, 0], needed[0, 1]):
        low, high = ((z * y_taps + needed[1, end]) * run for end in (0, 1))
        yield from jit.loop(jit.maximum(low, start), jit.minimum(high, stop))


def _store(
    epilogue: Epilogue[Array, Value],
    group: Value,
    first: Value,
    count: Value,
    part: _Part,
    sums: Array,
) -> None:
    """Transposes the sums of `count` filters from `first` on into rows of the output."""
    lanes, out, (n0, z0, y0, x0) = jit.lanes_of(sums.dtype), epilogue.out, part.corner
    for vector in jit.loop(0, count, lanes):
        bias = epilogue.addend and epilogue.addend.at(group).shifted(first + vector)
        for position, n, z, y in part.rows():
            rows = out.shifted(n0 + n, group, first + vector, z0 + z, y0 + y, x0)
            rows = rows.restrided((lanes, out.shape[5]), (out.strides[2], out.strides[5]))
            for span in jit.spans(part.sizes[3], lanes):
                square = [
                    sums[position + span.start + i, Span(vector, lanes)] for i in range(lanes)
                ]
                for number, values in enumerate(jit.transpose(square)):
                    with jit.when(vector + number < count):
                        # A sum that has underflowed to -0 gets the sign that padding would give it.
                        Epilogue[Array, Value](rows, bias).store(number, span, values + 0.0)
